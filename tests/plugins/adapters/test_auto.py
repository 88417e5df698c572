"""Tests of `auto` against a reference implementation of its model, and on synthetic tasks."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.spatial.distance import cdist, pdist
from scipy.special import log_softmax, softmax
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import normalize

from tests.plugins.adapters.synthetic import SyntheticTask
from vlbench import Examples
from vlbench_adapters.auto import AutoAdapter, adapter, ensemble
from vlbench_adapters.auto.posteriors import LOGIT_SCALE_GRID, RIDGE_GRID, TEXT_CORRELATION_GRID


def infer_reference_hyperparameters(gram, targets, text_scores):
    """Return the posterior mean text correlation and log ridge, using SciPy's Gaussian density."""
    grid, log_posterior = [], []
    for ridge in RIDGE_GRID:
        distribution = multivariate_normal(cov=(gram + ridge * np.eye(len(gram))) / (1 + ridge))
        for correlation in TEXT_CORRELATION_GRID:
            residual_std = np.sqrt(1 - correlation**2)
            residuals = (targets - correlation * text_scores) / residual_std
            point_mass = 1 / 3 if correlation == 0 else 0
            log_prior = np.log(2 / 3 / 25 + point_mass) - np.log(ridge / 0.3) ** 2 / 2
            log_density = np.sum(distribution.logpdf(residuals.T))
            log_posterior.append(log_prior + log_density - residuals.size * np.log(residual_std))
            grid.append((correlation, np.log(ridge)))
    return softmax(log_posterior) @ grid


def predict_reference_regression(features, labels, prototypes, queries, balance_classes=True):
    """Return the regression head's probabilities, with one refit for each held-out image.

    Every class must occur in `labels`.
    """
    features = normalize(features.astype(float))
    queries = normalize(queries.astype(float))
    sample_count = len(features)
    class_count = len(prototypes)
    sample_indices = np.arange(sample_count)
    targets = np.eye(class_count)[labels]
    balanced_weights = sample_count / class_count / np.bincount(labels)[labels]
    sample_weights = balanced_weights if balance_classes else np.ones(sample_count)
    sample_contrasts = null_space(np.ones((1, sample_count)))
    class_contrasts = null_space(np.ones((1, class_count)))

    gamma = 0.7 / pdist(features, "sqeuclidean").mean()
    gram = np.exp(-gamma * cdist(features, features, "sqeuclidean"))
    kernel_variance = np.trace(sample_contrasts.T @ gram @ sample_contrasts) / (sample_count - 1)
    gram /= kernel_variance
    query_kernel = np.exp(-gamma * cdist(queries, features, "sqeuclidean")) / kernel_variance

    prototypes = prototypes - prototypes.mean(axis=0)
    centered_targets = sample_contrasts.T @ targets @ class_contrasts
    text_scores = sample_contrasts.T @ features @ prototypes.T @ class_contrasts
    target_std = np.sqrt(np.mean(centered_targets**2))
    text_std = np.sqrt(np.mean(text_scores**2))
    correlation, log_ridge = infer_reference_hyperparameters(
        sample_contrasts.T @ gram @ sample_contrasts,
        centered_targets / target_std,
        text_scores / text_std,
    )
    text_weights = correlation * target_std / text_std * prototypes.T

    def predict_logits(train_indices, test_kernel, test_features):
        noise = np.diag(np.exp(log_ridge) / sample_weights[train_indices])
        covariance = gram[np.ix_(train_indices, train_indices)] + noise
        intercept_column = np.ones((len(train_indices), 1))
        system = np.block([[covariance, intercept_column], [intercept_column.T, 0]])
        residuals = (targets - features @ text_weights)[train_indices]
        solution = np.linalg.solve(system, np.vstack([residuals, np.zeros(class_count)]))
        regression = test_kernel[..., train_indices] @ solution[:-1] + solution[-1]
        train_prevalence = np.average(
            targets[train_indices], axis=0, weights=sample_weights[train_indices]
        )
        return test_features @ text_weights + regression - train_prevalence

    held_out_logits = np.array(
        [predict_logits(np.delete(sample_indices, i), gram[i], features[i]) for i in sample_indices]
    )
    offset = np.average(held_out_logits, axis=0, weights=balanced_weights)
    prevalence = np.average(targets, axis=0, weights=sample_weights)
    target_variance = prevalence @ (1 - prevalence) * sample_count / (sample_count - 1)
    scales = LOGIT_SCALE_GRID * (class_count - 1) / target_variance
    log_likelihoods = [
        balanced_weights @ log_softmax(scale * (held_out_logits - offset), axis=1)[targets > 0]
        for scale in scales
    ]
    posterior = softmax(log_likelihoods - np.log(LOGIT_SCALE_GRID / 1.5) ** 2 / 0.72)
    logit_scale = np.exp(posterior @ np.log(scales))
    query_logits = predict_logits(sample_indices, query_kernel, queries) - offset
    return softmax(logit_scale * query_logits, axis=1)


def iter_trials(shots, text_correlation, **task_options):
    """Yield a fitted predictor, its episode and 100 test images per class, for each of 10 seeds."""
    for seed in range(10):
        task = SyntheticTask(text_correlation=text_correlation, seed=seed, **task_options)
        episode = task.sample_episode(shots)
        yield AutoAdapter().fit(episode), episode, task.sample_examples(100)


def predict_zero_shot(episode, inputs):
    return softmax(episode.scale * normalize(inputs.pooled) @ episode.prompts.means().T, axis=1)


def compute_mean_auc(trials):
    return np.mean(
        [
            roc_auc_score(test_set.targets, predictor.predict(test_set))
            for predictor, _, test_set in trials
        ]
    )


def compute_mean_zero_shot_auc(trials):
    return np.mean(
        [
            roc_auc_score(test_set.targets, predict_zero_shot(episode, test_set))
            for _, episode, test_set in trials
        ]
    )


@pytest.fixture
def regression_head_only(monkeypatch):
    """Give all of the ensemble's weight to its first head, the kernel regression."""
    monkeypatch.setattr(
        ensemble, "infer_ensemble_weights", lambda logits, *_: (np.eye(len(logits))[0], 1)
    )


@pytest.mark.usefixtures("regression_head_only")
@pytest.mark.parametrize("shots", [[1, 1], [4, 4, 4], [9, 5, 2, 1]], ids=str)
def test_regression_head_matches_reference(shots):
    task = SyntheticTask(class_count=len(shots))
    episode = task.sample_episode(shots)
    queries = task.sample_examples(10)
    expected = predict_reference_regression(
        episode.train.pooled, episode.train.labels, episode.prompts.means(), queries.pooled
    )
    np.testing.assert_allclose(AutoAdapter().fit(episode).predict(queries), expected, atol=1e-5)


@pytest.mark.usefixtures("regression_head_only")
def test_multilabel_regression_matches_binary_reference_per_finding():
    task = SyntheticTask(class_count=3)
    episode = task.sample_episode(20, multilabel=True)
    queries = task.sample_multilabel_examples(30)
    prototypes = episode.prompts.means() - episode.prompts.means().mean(axis=0)
    actual = AutoAdapter().fit(episode).predict(queries)
    for class_index, labels in enumerate(episode.train.targets.T.astype(int)):
        binary_prototypes = np.stack([-prototypes[class_index], prototypes[class_index]])
        expected = predict_reference_regression(
            episode.train.pooled, labels, binary_prototypes, queries.pooled, balance_classes=False
        )
        np.testing.assert_allclose(actual[:, class_index], expected[:, 1], atol=1e-5)


def test_auto_trains_on_validation_images():
    task = SyntheticTask()
    episode = task.sample_episode(2, 2)
    queries = task.sample_examples(10)
    merged_examples = Examples(
        pooled=np.vstack([episode.val.pooled, episode.train.pooled]),
        targets=np.vstack([episode.val.targets, episode.train.targets]),
    )
    merged_episode = replace(episode, train=merged_examples, val=task.sample_examples(0))
    expected = AutoAdapter().fit(merged_episode).predict(queries)
    np.testing.assert_allclose(AutoAdapter().fit(episode).predict(queries), expected, atol=1e-9)


@pytest.mark.parametrize("shots", [2, 8])
def test_auto_uses_text_only_if_informative(shots):
    no_text_auc = compute_mean_auc(iter_trials(shots, None, signal=0.25))
    random_text_auc = compute_mean_auc(iter_trials(shots, 0.0, signal=0.25))
    assert random_text_auc > no_text_auc - 0.03
    informative_trials = list(iter_trials(shots, 0.9, signal=0.25))
    informative_text_auc = compute_mean_auc(informative_trials)
    assert informative_text_auc > no_text_auc + 0.05
    assert informative_text_auc > compute_mean_zero_shot_auc(informative_trials) - 0.005


@pytest.mark.parametrize("shots", [1, 2, 16])
def test_auto_matches_zero_shot_auc_with_perfect_prompts(shots):
    trials = list(iter_trials(shots, 1.0, class_count=2, signal=0.25))
    assert compute_mean_zero_shot_auc(trials) - compute_mean_auc(trials) < 0.005


def test_inferred_text_correlation_increases_with_true_correlation():
    estimates = {
        correlation: np.mean(
            [predictor.settings["trust"] for predictor, *_ in iter_trials(8, correlation)]
        )
        for correlation in (None, 0.0, 0.5, 0.95)
    }
    assert estimates[None] == 0
    assert 0 < estimates[0.0] < 0.1 < estimates[0.5] < estimates[0.95]
    assert estimates[0.95] > 0.5


@pytest.mark.parametrize("signal", [0.15, 0.35, 0.7])
def test_mean_confidence_matches_accuracy(signal):
    calibration_gaps = []
    for predictor, _, test_set in iter_trials(12, 0.3, signal=signal):
        probabilities = predictor.predict(test_set)
        accuracy = (probabilities.argmax(axis=1) == test_set.labels).mean()
        calibration_gaps.append(probabilities.max(axis=1).mean() - accuracy)
    assert abs(np.mean(calibration_gaps)) < 0.05


@pytest.mark.parametrize(
    ("shots", "text_correlation"), [([30, 10, 3], None), ([6, 6, 6, 0], 0.9)], ids=str
)
def test_auto_predicts_rare_or_absent_class(shots, text_correlation):
    rare_class = len(shots) - 1
    recalls = []
    for predictor, _, test_set in iter_trials(shots, text_correlation, class_count=len(shots)):
        predicted_labels = predictor.predict(test_set).argmax(axis=1)
        recalls.append(np.mean(predicted_labels[test_set.labels == rare_class] == rare_class))
    assert np.mean(recalls) > 0.55


def test_labels_prior_multiplies_odds_by_smoothed_class_ratio():
    task = SyntheticTask(class_count=2)
    episode = task.sample_episode([19, 4])
    queries = task.sample_examples(5)
    odds = {}
    for prior in ("equal", "labels"):
        probabilities = AutoAdapter(prior).fit(episode).predict(queries)
        odds[prior] = probabilities[:, 0] / probabilities[:, 1]
    np.testing.assert_allclose(odds["labels"], 4 * odds["equal"])


def test_auto_falls_back_to_zero_shot_with_one_labeled_class():
    task = SyntheticTask()
    episode = task.sample_episode([3, 0, 0, 0, 0])
    queries = task.sample_examples(5)
    actual = AutoAdapter().fit(episode).predict(queries)
    np.testing.assert_allclose(actual, predict_zero_shot(episode, queries), atol=1e-5)


def test_nystrom_approximation_uses_all_training_images(monkeypatch):
    monkeypatch.setattr(adapter, "MAX_LANDMARKS", 120)
    task = SyntheticTask(class_count=4, signal=0.25, text_correlation=None)
    episode = task.sample_episode([4000, 1000, 300, 100])
    test_set = task.sample_examples(1000)
    predictor = AutoAdapter().fit(episode)
    assert len(predictor.keys) == 120
    # The classes are Gaussian with a shared covariance, so the optimal classifier is linear.
    linear_model = LogisticRegression(class_weight="balanced", max_iter=500)
    linear_model.fit(episode.train.pooled, episode.train.labels)
    accuracy = balanced_accuracy_score(test_set.labels, predictor.predict(test_set).argmax(axis=1))
    linear_accuracy = balanced_accuracy_score(
        test_set.labels, linear_model.predict(test_set.pooled)
    )
    assert accuracy > linear_accuracy - 0.03
