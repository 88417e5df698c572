"""Confidence intervals, paired comparisons and rankings."""
