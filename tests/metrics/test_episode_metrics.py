import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

from vlbench.metrics import episode_metrics
from vlbench.metrics.definitions import DEFAULT_INTERVAL_METRICS, METRICS
from vlbench.metrics.episode_metrics import score_episodes
from vlbench.metrics.ground_truth import GroundTruth


def create_predictions(*, seed, sample_count, class_count, level_count, multilabel, signal=0):
    """Return random targets, the log-odds of two episodes, and their `GroundTruth`.

    A small `level_count` produces tied scores, and a small `sample_count` produces absent classes.
    """
    rng = np.random.default_rng(seed)
    if multilabel:
        targets = rng.random((sample_count, class_count)) < 0.1 + 0.8 * rng.random(class_count)
    else:
        targets = np.eye(class_count, dtype=bool)[rng.integers(class_count, size=sample_count)]
    levels = rng.integers(level_count + 1, size=(2, sample_count, class_count))
    log_odds = levels / level_count * 6 - 3 + signal * targets
    grades = None if multilabel else rng.permutation(class_count)
    positive_index = seed % 2 if class_count == 2 and not multilabel else None
    ground_truth = GroundTruth(
        targets.T, np.arange(sample_count), multilabel, grades=grades, positive_index=positive_index
    )
    return targets, log_odds.astype("f4"), ground_truth


def compute_macro_average(metric_function, targets, predictions, class_mask):
    class_values = [
        metric_function(targets[:, class_index], predictions[:, class_index])
        for class_index in np.flatnonzero(class_mask)
    ]
    return np.nanmean(class_values) if class_values else np.nan


def compute_reference_ece(outcomes, confidences):
    calibration_error = 0.0
    for bin_index in range(15):
        in_bin = (confidences * 15 > bin_index + 1e-9) & (confidences * 15 <= bin_index + 1 + 1e-9)
        if in_bin.any():
            bin_error = abs(outcomes[in_bin].mean() - confidences[in_bin].mean())
            calibration_error += in_bin.mean() * bin_error
    return calibration_error


def compute_reference_sensitivity(y_true, y_score, specificity):
    fpr, tpr, _ = sklearn_metrics.roc_curve(y_true, y_score, drop_intermediate=False)
    return tpr[1 - fpr >= specificity - 1e-9].max()


def compute_reference_specificity(y_true, y_score, sensitivity):
    fpr, tpr, _ = sklearn_metrics.roc_curve(y_true, y_score, drop_intermediate=False)
    return (1 - fpr)[tpr >= sensitivity - 1e-9].max()


def compute_reference_metrics(targets, log_odds, ground_truth):
    """Compute every metric of one episode, with scikit-learn wherever it has an implementation."""
    class_count = targets.shape[1]
    probabilities = expit(log_odds.astype(float))
    if ground_truth.multilabel:
        y_pred = probabilities > 0.5
    else:
        y_pred = np.eye(class_count, dtype=bool)[probabilities.argmax(1)]
    has_positives = targets.any(0)
    has_auc = has_positives & ~targets.all(0)
    precision = partial(sklearn_metrics.precision_score, zero_division=0)
    has_curve = has_auc
    if ground_truth.positive_index is not None:
        precision = partial(sklearn_metrics.precision_score, zero_division=np.nan)
        has_positives = has_positives & (np.arange(2) == ground_truth.positive_index)
        has_curve = has_auc & has_positives
    sensitivity = partial(compute_reference_sensitivity, specificity=ground_truth.specificity)
    specificity = partial(compute_reference_specificity, sensitivity=ground_truth.sensitivity)

    common_metrics = {
        "auc": compute_macro_average(
            sklearn_metrics.roc_auc_score, targets, probabilities, has_auc
        ),
        "average_precision": compute_macro_average(
            sklearn_metrics.average_precision_score, targets, probabilities, has_positives
        ),
        "sensitivity": compute_macro_average(sensitivity, targets, probabilities, has_curve),
        "specificity": compute_macro_average(specificity, targets, probabilities, has_curve),
        "f1": compute_macro_average(sklearn_metrics.f1_score, targets, y_pred, has_positives),
        "ppv": compute_macro_average(precision, targets, y_pred, has_positives),
        "npv": compute_macro_average(precision, ~targets, ~y_pred, has_positives),
    }
    if ground_truth.multilabel:
        all_classes = np.ones(class_count, bool)
        return common_metrics | {
            "accuracy": 1 - sklearn_metrics.hamming_loss(targets, y_pred),
            "balanced_accuracy": compute_macro_average(
                sklearn_metrics.balanced_accuracy_score, targets, y_pred, has_auc
            ),
            "ece": compute_macro_average(
                compute_reference_ece, targets, probabilities, all_classes
            ),
            "brier": compute_macro_average(
                sklearn_metrics.brier_score_loss, targets, probabilities, all_classes
            ),
            "kappa": np.nan,
        }
    true_labels, predicted_labels = targets.argmax(1), probabilities.argmax(1)
    probabilities /= probabilities.sum(1, keepdims=True)
    return common_metrics | {
        "accuracy": sklearn_metrics.accuracy_score(true_labels, predicted_labels),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(true_labels, predicted_labels),
        "ece": compute_reference_ece(true_labels == predicted_labels, probabilities.max(1)),
        "brier": np.square(probabilities - targets).sum(1).mean() / (2 if class_count == 2 else 1),
        "kappa": sklearn_metrics.cohen_kappa_score(
            ground_truth.grades[true_labels],
            ground_truth.grades[predicted_labels],
            labels=np.arange(class_count),
            weights="quadratic",
        ),
    }


@given(
    predictions=st.builds(
        create_predictions,
        seed=st.integers(0, 2**32),
        sample_count=st.integers(2, 40),
        class_count=st.integers(2, 5),
        level_count=st.sampled_from([2, 7, 10**6]),
        multilabel=st.booleans(),
    ),
    specificity=st.sampled_from([0.5, 0.8, 0.9]),
)
def test_every_metric_matches_scikit_learn(predictions, specificity):
    targets, log_odds, ground_truth = predictions
    ground_truth = replace(ground_truth, specificity=specificity, sensitivity=1.45 - specificity)
    scores = score_episodes(ground_truth, log_odds)
    with warnings.catch_warnings(action="ignore"):
        expected = compute_reference_metrics(targets, log_odds[1], ground_truth)
    actual = {metric: values[1] for metric, values in scores.values.items()}
    assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True)
    assert np.array_equal(np.isnan(scores.by_class["auc"][1]), ~ground_truth.has_auc)


@pytest.mark.parametrize("class_count", [2, 4])
def test_brier_score_matches_scikit_learn_scale(class_count):
    targets, log_odds, ground_truth = create_predictions(
        seed=0, sample_count=50, class_count=class_count, level_count=99, multilabel=False
    )
    probabilities = expit(log_odds[0].astype(float))
    probabilities /= probabilities.sum(1, keepdims=True)
    expected = sklearn_metrics.brier_score_loss(targets.argmax(1), probabilities)
    assert score_episodes(ground_truth, log_odds).values["brier"][0] == pytest.approx(expected)


def test_auc_is_computed_per_fold():
    targets, log_odds, ground_truth = create_predictions(
        seed=0, sample_count=90, class_count=3, level_count=99, multilabel=False, signal=1
    )
    folds = np.arange(90) % 3
    scores = score_episodes(replace(ground_truth, folds=folds), log_odds + 9 * folds[:, None])
    fold_aucs = [
        sklearn_metrics.roc_auc_score(targets[folds == fold], log_odds[0, folds == fold])
        for fold in range(3)
    ]
    assert scores.values["auc"][0] == pytest.approx(np.mean(fold_aucs))


@pytest.mark.parametrize("multilabel", [False, True])
def test_scores_are_independent_of_batch_size(monkeypatch, multilabel):
    _, log_odds, ground_truth = create_predictions(
        seed=1, sample_count=40, class_count=5, level_count=7, multilabel=multilabel
    )
    expected = score_episodes(ground_truth, log_odds)
    monkeypatch.setattr(episode_metrics, "MAX_VALUES_PER_BATCH", 90)
    actual = score_episodes(ground_truth, log_odds)
    assert np.array_equal(actual.by_class["auc"], expected.by_class["auc"], equal_nan=True)
    for metric in DEFAULT_INTERVAL_METRICS:
        assert actual.influence[metric] == pytest.approx(expected.influence[metric])


@pytest.mark.parametrize("multilabel", [False, True])
def test_influence_matches_effect_of_duplicating_a_patient(multilabel):
    targets, log_odds, ground_truth = create_predictions(
        seed=3, sample_count=1500, class_count=3, level_count=50, multilabel=multilabel
    )
    groups = np.arange(1500) // 3
    ground_truth = replace(ground_truth, groups=groups)
    metrics = [*DEFAULT_INTERVAL_METRICS, "brier"]
    if not multilabel:
        metrics.append("kappa")
    scores = score_episodes(ground_truth, log_odds, metrics)
    for patient_index in range(5):
        sample_indices = np.concatenate([np.arange(1500), np.flatnonzero(groups == patient_index)])
        perturbed_ground_truth = replace(
            ground_truth, y_true=targets[sample_indices].T, groups=groups[sample_indices]
        )
        perturbed_scores = score_episodes(
            perturbed_ground_truth, log_odds[:, sample_indices], interval_metrics=()
        )
        for metric in metrics:
            expected = perturbed_scores.values[metric] - scores.values[metric]
            influence = scores.influence[metric][:, patient_index]
            assert influence == pytest.approx(expected, rel=0.03, abs=1e-5)


def test_influence_norm_matches_stratified_bootstrap_std():
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    targets = np.eye(3, dtype=bool)[labels]
    log_odds = (targets + rng.normal(size=(1, 900, 3))).astype("f4")
    ground_truth = GroundTruth(targets.T, np.arange(900), multilabel=False, grades=np.arange(3))
    influence = score_episodes(ground_truth, log_odds, METRICS).influence
    bootstrap_indices = 3 * rng.integers(300, size=(400, 900)) + labels
    bootstrap_scores = score_episodes(
        ground_truth, log_odds[0, bootstrap_indices], interval_metrics=()
    )
    for metric in METRICS:
        expected_std = bootstrap_scores.values[metric].std()
        assert np.linalg.norm(influence[metric]) == pytest.approx(expected_std, rel=0.15), metric


def test_auc_variance_matches_delong_with_one_sample_per_patient():
    targets, log_odds, ground_truth = create_predictions(
        seed=5, sample_count=40, class_count=2, level_count=7, multilabel=True
    )
    y_true, y_score = targets[:, 0], log_odds[0, :, 0]
    concordance = (np.sign(y_score[y_true][:, None] - y_score[~y_true]).astype(float) + 1) / 2
    delong_variance = (
        concordance.mean(1).var(ddof=1) / y_true.sum()
        + concordance.mean(0).var(ddof=1) / (~y_true).sum()
    )
    binary_ground_truth = GroundTruth(y_true[None], ground_truth.groups, multilabel=True)
    scores = score_episodes(binary_ground_truth, y_score[None, :, None])
    assert (scores.influence["auc"] ** 2).sum() == pytest.approx(delong_variance)
