"""Metric definitions, and their evaluation against ground truth with influence values."""
