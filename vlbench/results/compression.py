"""Order-preserving rounding of log-odds, which makes result files compressible."""

import numpy as np

from vlbench.components.arrays import Floats
from vlbench.metrics.decisions import apply_thresholds
from vlbench.metrics.definitions import (
    compute_calibration_bins,
    compute_probabilities,
    predict_labels,
)
from vlbench.metrics.ground_truth import BoolArray, GroundTruth, IndexArray

_MAX_ERROR = 2.0**-9
"""Maximum change of a log-odds value. It is scaled down by an interquartile range below 1."""
_MIN_VALUE_COUNT = 20_000
"""Smaller arrays are not rounded, since that would save only kilobytes."""


def round_log_odds(
    log_odds: Floats, ground_truth: GroundTruth, thresholds: Floats | None = None
) -> Floats:
    """Round `log_odds`, keeping each class's order of samples, predictions and calibration bins.

    Every metric that depends only on those is unchanged, for any labels and any subset of samples.

    Args:
        log_odds: Predictions of one episode, of shape (samples, classes).
        ground_truth: Provides the task type. Its labels are not read.
        thresholds: Operating thresholds, at which the decisions are preserved too.

    Returns:
        A float32 array of the same shape, which is unrounded if it is small.
    """
    exact_log_odds = log_odds.astype(np.float32)
    if exact_log_odds.size < _MIN_VALUE_COUNT:
        return exact_log_odds
    rounded = np.column_stack([_round_class_log_odds(column) for column in exact_log_odds.T])
    expected_outcomes = _compute_discrete_outcomes(exact_log_odds, ground_truth, thresholds)

    def find_changed_samples() -> BoolArray:
        outcomes = _compute_discrete_outcomes(rounded, ground_truth, thresholds)
        return np.asarray((outcomes != expected_outcomes).any(0))

    # Equal values are restored together, which can in turn change the outcomes of other samples.
    while (is_changed := find_changed_samples()).any():
        for exact_column, rounded_column in zip(exact_log_odds.T, rounded.T, strict=True):
            restored_mask = np.isin(exact_column, exact_column[is_changed])
            rounded_column[restored_mask] = exact_column[restored_mask]
    return rounded


def _round_class_log_odds(log_odds: Floats) -> Floats:
    """Round each of `log_odds` to a short binary fraction, preserving the order and ties."""
    distinct_values, inverse_indices = np.unique(log_odds.astype(float), return_inverse=True)
    lower_quartile, upper_quartile = np.quantile(log_odds, [0.25, 0.75])
    max_error = _MAX_ERROR * min(upper_quartile - lower_quartile, 1)
    margins = np.minimum(np.diff(distinct_values, prepend=-np.inf, append=np.inf) / 2, max_error)
    lower_limits, upper_limits = distinct_values - margins[:-1], distinct_values + margins[1:]
    # An open interval contains a multiple of the largest power of two that is below its width.
    _, exponents = np.frexp(upper_limits - lower_limits)
    rounded = distinct_values
    for exponent_offset in (-1, 0):
        step_sizes = np.ldexp(1.0, exponents + exponent_offset)
        multiples = np.rint((lower_limits + upper_limits) / 2 / step_sizes) * step_sizes
        candidates = multiples.astype(np.float32)
        is_valid = (lower_limits < candidates) & (candidates < upper_limits)
        rounded = np.where(is_valid, candidates, rounded)
    return rounded.astype(np.float32)[inverse_indices]


def _compute_discrete_outcomes(
    log_odds: Floats, ground_truth: GroundTruth, thresholds: Floats | None
) -> IndexArray:
    """Return the predicted labels and calibration bins of `log_odds`, of shape (M, samples)."""
    confidences = compute_probabilities(ground_truth, log_odds[None])[0]
    if not ground_truth.multilabel:
        confidences = confidences.max(0, keepdims=True)
    y_pred = predict_labels(ground_truth, log_odds[None])[0]
    decisions = apply_thresholds(log_odds, thresholds, ground_truth.multilabel).T
    return np.concatenate([y_pred, decisions, compute_calibration_bins(confidences)])
