"""Selection and application of operating thresholds."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression

from vlbench.analysis.statistics.thresholds import choose_thresholds
from vlbench.metrics.decisions import apply_thresholds, find_collapsed_classes
from vlbench.metrics.ground_truth import GroundTruth
from vlbench.results.compression import round_log_odds


@pytest.mark.parametrize("multilabel", [False, True])
def test_binary_threshold_matches_class_balanced_logistic_regression(multilabel):
    rng = np.random.default_rng(0)
    is_positive = np.arange(10_000) < 500
    scores = 3 * (rng.normal(size=10_000) + 2 * is_positive) - 11
    model = LogisticRegression(class_weight="balanced").fit(scores[:, None], is_positive)
    expected = -model.intercept_[0] / model.coef_[0, 0]
    thresholds = choose_thresholds(
        np.column_stack([-scores, scores]), np.column_stack([~is_positive, is_positive]), multilabel
    )
    np.testing.assert_allclose(thresholds, [-expected, expected], atol=0.05)


def test_multiclass_thresholds_of_calibrated_probabilities_are_the_prevalences():
    rng = np.random.default_rng(0)
    prevalences, means = np.array([0.7, 0.25, 0.05]), np.array([-1.5, 0, 1.5])
    labels = rng.choice(3, 20_000, p=prevalences)
    features = rng.normal(means[labels])[:, None]
    posteriors = softmax(np.log(prevalences) - (features - means) ** 2 / 2, axis=1)
    thresholds = choose_thresholds(logit(posteriors), np.eye(3, dtype=bool)[labels], False)
    np.testing.assert_allclose(expit(thresholds), prevalences, rtol=0.1)
    y_pred = apply_thresholds(logit(posteriors), thresholds, False)
    expected_labels = (posteriors / expit(thresholds)).argmax(axis=1)
    np.testing.assert_array_equal(y_pred.argmax(axis=1), expected_labels)


def test_threshold_separates_unsaturated_scores_among_saturated_ones():
    scores = np.array([-744.4] * 90 + [-3] * 5 + [-1] * 5)
    y_true = np.column_stack([scores < -2, scores > -2])
    log_odds = np.column_stack([-scores, scores])
    y_pred = apply_thresholds(log_odds, choose_thresholds(log_odds, y_true, False), False)
    assert y_pred[-5:, 1].all()
    assert not y_pred[:90, 1].any()


def test_rounding_preserves_the_decisions_at_the_thresholds():
    log_odds = np.random.default_rng(0).normal(size=(200, 100)).astype(np.float32)
    thresholds = log_odds[0] - 1e-6
    ground_truth = GroundTruth(np.zeros((100, 200), bool), np.arange(200), multilabel=True)
    rounded = round_log_odds(log_odds, ground_truth, thresholds)
    assert (rounded != log_odds).mean() > 0.5
    np.testing.assert_array_equal(rounded > thresholds, log_odds > thresholds)


def test_class_without_held_out_positives_keeps_the_default_threshold():
    log_odds = np.array([[1.0, 5], [3, 6]])
    thresholds = choose_thresholds(log_odds, np.array([[False, False], [True, False]]), True)
    np.testing.assert_allclose(thresholds, [2, 0], atol=1e-3)
    assert choose_thresholds(log_odds, np.array([[True, False]] * 2), False) is None


@pytest.mark.parametrize(
    ("predicted_positives", "multilabel", "expected"),
    [
        (slice(0), False, [True, False]),
        (slice(None), False, [False, True]),
        (slice(0), True, [True, True]),
        # 98% of the predictions are one class, and all are correct.
        (slice(2), False, [False, False]),
        (slice(2), True, [False, False]),
    ],
)
def test_collapse_is_independent_of_prevalence(predicted_positives, multilabel, expected):
    is_positive, is_predicted = np.arange(100) < 2, np.zeros(100, bool)
    is_predicted[predicted_positives] = True
    y_pred, y_true = (np.column_stack([~mask, mask]) for mask in (is_predicted, is_positive))
    assert find_collapsed_classes(y_pred, y_true, multilabel).tolist() == expected
