import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlbench.analysis.statistics.conformal import (
    compute_conformal_threshold,
    compute_label_shift_thresholds,
    evaluate_prediction_sets,
)
from vlbench.components.arrays import convert_logits_to_log_odds


def create_predictions(episode_count, sample_count, class_count=4):
    """Return random log-odds, the label indicator matrix, and non-consecutive patient indices."""
    rng = np.random.default_rng(0)
    y_true = np.eye(class_count, dtype=bool)[rng.integers(class_count, size=sample_count)]
    logits = 9 * (y_true + rng.normal(size=(episode_count, sample_count, class_count)))
    groups = rng.integers(sample_count // 2, size=sample_count) * 3
    return convert_logits_to_log_odds(logits), y_true, groups


@given(st.integers(0, 60), st.sampled_from([50, 80, 90, 95]))
def test_thresholds_use_finite_sample_corrected_rank(sample_count, coverage_percent):
    scores = np.random.default_rng(sample_count).normal(size=sample_count)
    coverage = coverage_percent / 100
    rank = math.ceil((sample_count + 1) * coverage_percent / 100)
    expected = -np.inf if rank > sample_count else sorted(scores, reverse=True)[rank - 1]
    assert compute_conformal_threshold(scores, coverage) == expected
    labels = np.arange(sample_count) % 2
    unshifted_thresholds = compute_label_shift_thresholds(scores, labels, np.ones(2), coverage)
    assert unshifted_thresholds.tolist() == [expected, expected]


@pytest.mark.parametrize("multilabel", [False, True])
def test_evaluate_prediction_sets_matches_reference_loop(multilabel):
    sample_count = 120
    log_odds, y_true, groups = create_predictions(3, sample_count)
    if multilabel:
        y_true = np.random.default_rng(1).random(y_true.shape) < 0.3
    label_sets = [set(np.flatnonzero(indicators)) for indicators in y_true]
    fold_indices = [sorted(set(groups)).index(group) % 5 for group in groups]

    coverages, mean_sizes = evaluate_prediction_sets(log_odds, y_true, groups)

    for episode_log_odds, coverage, mean_size in zip(log_odds, coverages, mean_sizes, strict=True):
        prediction_sets = []
        for test_index in range(sample_count):
            nonconformity_scores = sorted(
                max(-episode_log_odds[sample_index, class_index] for class_index in label_set)
                for sample_index, label_set in enumerate(label_sets)
                if label_set and fold_indices[sample_index] != fold_indices[test_index]
            )
            rank = math.ceil((len(nonconformity_scores) + 1) * 9 / 10)
            is_included = -episode_log_odds[test_index] <= nonconformity_scores[rank - 1]
            prediction_sets.append(set(np.flatnonzero(is_included)))
        is_covered = [
            label_set <= prediction_set
            for label_set, prediction_set in zip(label_sets, prediction_sets, strict=True)
            if label_set
        ]
        assert coverage == pytest.approx(np.mean(is_covered))
        assert mean_size == pytest.approx(np.mean(list(map(len, prediction_sets))))


def test_prediction_sets_reach_target_coverage():
    coverages, mean_sizes = evaluate_prediction_sets(*create_predictions(50, 400))
    assert 0.895 < coverages.mean() < 0.91
    assert 1 < mean_sizes.mean() < 3


def test_prediction_sets_include_every_class_with_few_patients():
    log_odds, y_true, groups = create_predictions(1, 8)
    assert evaluate_prediction_sets(log_odds[0], y_true, groups) == (1, 4)


def test_coverage_is_nan_without_positive_labels():
    log_odds, y_true, groups = create_predictions(1, 8)
    coverage, _ = evaluate_prediction_sets(log_odds[0], np.zeros_like(y_true), groups)
    assert np.isnan(coverage)
