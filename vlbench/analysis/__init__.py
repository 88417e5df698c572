"""Scores, confidence intervals and rankings from stored results. `report` turns them into text."""
