"""Conformal prediction sets: the classes that cannot be excluded at a target coverage.

The conformity score is that of LAC (Sadinle, Lei and Wasserman, JASA 2019), expressed as log-odds
so that it never saturates. A prediction set covers an image if it contains all of its labels.
Images with no positive label are excluded from both calibration and coverage.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlbench.components.arrays import Floats, Ints
from vlbench.metrics.ground_truth import compute_dense_ranks

DEFAULT_COVERAGE = 0.9
_FOLD_COUNT = 5
_ROUNDING_TOLERANCE = 1e-9


def compute_conformity_scores(log_odds: Floats, y_true: NDArray[Any]) -> Floats:
    """Return the log-odds of each sample's least probable true label, or infinity if it has none.

    Args:
        log_odds: Predictions of shape (..., samples, classes).
        y_true: Label indicator matrix of shape (samples, classes).

    Returns:
        Conformity scores of shape (..., samples).
    """
    conformity_scores: Floats = np.where(y_true, log_odds, np.inf).min(axis=-1)
    return conformity_scores


def compute_conformal_threshold(conformity_scores: Floats, coverage: float) -> Floats:
    """Compute the minimum log-odds at which a class is included in a prediction set.

    Args:
        conformity_scores: Scores of n calibration samples, of shape (..., n).
        coverage: Target coverage, in (0, 1).

    Returns:
        The ceil((n + 1) * coverage)-th largest score, of shape (...). If n is too small for that
        rank, the threshold is -inf, which includes every class.
    """
    sample_count = conformity_scores.shape[-1]
    rank = min(int((sample_count + 1) * (1 - coverage) + _ROUNDING_TOLERANCE), sample_count)
    if rank == 0:
        return np.full(conformity_scores.shape[:-1], -np.inf)
    return np.partition(conformity_scores, rank - 1, axis=-1)[..., rank - 1]


def compute_label_shift_thresholds(
    conformity_scores: Floats, labels: Ints, class_weights: Floats, coverage: float
) -> Floats:
    """Compute a conformal threshold for each class under label shift.

    This is the correction of Podkopaev and Ramdas (UAI 2021).

    Args:
        conformity_scores: Scores of the calibration samples, of shape (samples,).
        labels: Class index of each calibration sample.
        class_weights: Target prevalence divided by calibration prevalence, of shape (classes,).
        coverage: Target coverage, in (0, 1).

    Returns:
        Thresholds of shape (classes,).
    """
    sort_indices = np.argsort(conformity_scores)
    cumulative_weights = np.concatenate([[0], np.cumsum(class_weights[labels[sort_indices]])])
    total_weights = cumulative_weights[-1] + class_weights
    max_excluded_weights = (1 - coverage) * total_weights - class_weights + _ROUNDING_TOLERANCE
    ranks = np.searchsorted(cumulative_weights, max_excluded_weights, side="right")
    candidate_thresholds = np.concatenate([[-np.inf], conformity_scores[sort_indices]])
    thresholds: Floats = candidate_thresholds[ranks.clip(max=len(conformity_scores))]
    return thresholds


def evaluate_prediction_sets(
    log_odds: Floats, y_true: NDArray[Any], groups: Ints, coverage: float = DEFAULT_COVERAGE
) -> tuple[Floats, Floats]:
    """Compute the empirical coverage and mean size of cross-validated prediction sets.

    Patients are assigned to five folds in round-robin order, without randomness. The prediction
    sets of each fold are calibrated on the other four.

    Args:
        log_odds: Test predictions of shape (..., samples, classes).
        y_true: Label indicator matrix of shape (samples, classes).
        groups: Patient index of each sample.
        coverage: Target coverage, in (0, 1).

    Returns:
        The coverage and the mean set size, both of shape (...). The coverage is NaN if no sample
        has a positive label.
    """
    conformity_scores = compute_conformity_scores(log_odds, y_true)
    has_label = np.any(y_true, axis=1)
    fold_indices = compute_dense_ranks(groups) % _FOLD_COUNT
    fold_thresholds = [
        compute_conformal_threshold(
            conformity_scores[..., has_label & (fold_indices != fold_index)], coverage
        )
        for fold_index in range(_FOLD_COUNT)
    ]
    thresholds = np.stack(fold_thresholds, axis=-1)[..., fold_indices]
    covered_counts = (conformity_scores >= thresholds)[..., has_label].sum(axis=-1)
    total_set_sizes = (log_odds >= thresholds[..., None]).sum(axis=(-2, -1))
    return covered_counts / (has_label.sum() or np.nan), total_set_sizes / len(groups)
