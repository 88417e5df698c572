"""Saved classifiers: training, cross-validation, calibration, storage and prediction."""
