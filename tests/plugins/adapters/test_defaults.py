"""Tests of the default hyperparameters, which adapters select inside the episode's labels."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from tests.plugins.adapters.adapter_factory import create_adapter
from tests.plugins.adapters.reference_implementations import (
    TensorEpisode,
    predict_knn,
    standardize_features,
)
from tests.plugins.adapters.scikit_learn_pipeline import (
    compute_auc,
    compute_pipeline_auc,
    scale_dimensions,
)
from tests.plugins.adapters.synthetic import SyntheticTask
from vlbench import Examples
from vlbench.components.layer_features import get_layer_transform
from vlbench_adapters.logistic_solver import fit_softmax_regression
from vlbench_probing.probes import LinearProbe


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("shots", [8, 20, 150])
def test_logistic_regression_matches_cross_validated_pipeline(class_count, shots):
    task = SyntheticTask(class_count=class_count)
    episode = scale_dimensions(task.sample_episode(shots))
    queries = scale_dimensions(task.sample_episode(300)).train
    expected = compute_pipeline_auc(episode, queries)
    assert expected > 0.8
    assert (
        compute_auc(create_adapter("logistic-regression").fit(episode), queries) > expected - 0.02
    )


@pytest.mark.parametrize("signal", [0.05, 0.35, 1.0])
def test_logistic_regression_selects_lowest_held_out_loss(signal):
    task = SyntheticTask(class_count=3, signal=signal)
    episode = task.sample_episode(20)
    queries = task.sample_examples(10)
    features, query_features = standardize_features(episode, queries.pooled)
    labels = episode.train.labels
    indices = np.argsort(labels, kind="stable")
    folds = [(np.setdiff1d(indices, indices[fold::5]), indices[fold::5]) for fold in range(5)]

    def create_model(penalty):
        return LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-10, max_iter=500)

    def compute_loss(c):
        # A fold trains on 4/5 of the samples, which keep the total weight of all samples.
        model = create_model(0.8 / c)
        return log_loss(
            labels, cross_val_predict(model, features, labels, cv=folds, method="predict_proba")
        )

    expected_c = min(np.logspace(-1, 3, 5) / task.feature_dim, key=compute_loss)
    expected = create_model(1 / expected_c).fit(features, labels).predict_proba(query_features)
    predictor = create_adapter("logistic-regression").fit(episode)
    assert predictor.settings["c"] == pytest.approx(expected_c)
    np.testing.assert_allclose(predictor.predict(queries), expected, atol=1e-4)


def test_logistic_regression_uses_fixed_penalty_below_five_images_per_class():
    predictor = create_adapter("logistic-regression").fit(SyntheticTask().sample_episode(4))
    assert predictor.settings["c"] == pytest.approx(10 / 48)


def test_multilabel_logistic_regression_standardizes_and_selects_penalty():
    selected_values = []
    for signal in (0, 1):
        task = SyntheticTask(signal=signal)
        episode = task.sample_episode(120, multilabel=True)
        queries = task.sample_multilabel_examples(20)
        features, query_features = standardize_features(episode, queries.pooled)
        predictor = create_adapter("logistic-regression").fit(episode)
        selected_values.append(predictor.settings["c"])
        model = LogisticRegression(alpha=1 / selected_values[-1], solver="newton-cg", tol=1e-10)
        model = OneVsRestClassifier(model).fit(features, episode.train.targets)
        expected = model.predict_proba(query_features)
        np.testing.assert_allclose(predictor.predict(queries), expected, atol=1e-4)
    assert selected_values[1] >= 100 * selected_values[0]


@pytest.mark.parametrize(
    "adapter",
    [create_adapter("logistic-regression"), create_adapter("knn"), LinearProbe(steps=300)],
    ids=["logistic-regression", "knn", "linear-probe"],
)
def test_adapter_does_not_whiten_principal_components_of_layers(adapter):
    task = SyntheticTask(class_count=3, feature_dim=64, signal=0, layer_signals=(0.35,) * 4)
    episode = replace(task.sample_episode(2, 1), unlabelled=task.sample_unlabeled(100))
    transform = get_layer_transform(episode)
    queries = transform.transform_inputs(task.sample_examples(100), ())
    episode = transform.transform_episode(episode, ())
    expected = compute_auc(create_adapter("prototype").fit(episode), queries)
    whitened_auc = compute_auc(adapter.fit(replace(episode, is_standardized=False)), queries)
    actual = compute_auc(adapter.fit(episode), queries)
    assert actual > expected - 0.02
    assert actual > whitened_auc + 0.01


def test_fit_softmax_regression_applies_sample_weights():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(40, 6)), np.arange(40) % 3
    sample_weights = rng.integers(3, size=(2, 40)).astype(float)
    heads = fit_softmax_regression(features, np.eye(3)[labels], np.ones(2), sample_weights)
    for head, weights in zip(heads, sample_weights, strict=True):
        model = LogisticRegression(alpha=1, solver="newton-cholesky", tol=1e-12)
        expected = model.fit(features, labels, weights).predict_proba(features)
        actual = softmax(features @ head[:, :-1].T + head[:, -1], axis=1)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gda_is_nearest_class_mean_with_one_image_per_class():
    task = SyntheticTask(text_correlation=None)
    episode = task.sample_episode(1)
    queries = task.sample_examples(20)
    features = normalize(episode.train.pooled.astype(float))
    squared_distances = np.square(normalize(queries.pooled)[:, None] - features).sum(axis=2)
    logits = -task.feature_dim / features.var(axis=0).sum() * squared_distances / 2
    expected = softmax(logits, axis=1) @ episode.train.targets
    actual = create_adapter("gda").fit(episode).predict(queries)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["tip-adapter", "tip-adapter-f", "knn"])
def test_kernel_vote_does_not_favor_the_largest_class(name):
    task = SyntheticTask(class_count=3, signal=0.6, text_correlation=None)
    episode = task.sample_episode([150, 15, 8])
    queries = task.sample_examples(100)
    model = NearestCentroid().fit(normalize(episode.train.pooled), episode.train.labels)
    expected = model.score(normalize(queries.pooled), queries.labels)
    predicted_labels = create_adapter(name).fit(episode).predict(queries).argmax(axis=1)
    assert (predicted_labels == queries.labels).mean() > expected - 0.1


@pytest.mark.parametrize(("shots", "betas"), [(3, [1]), ([12, 6, 3], [1, 2, 5, 10, 20, 50])])
def test_tip_adapter_selects_lowest_leave_one_out_loss(shots, betas):
    task = SyntheticTask(class_count=3, text_correlation=0.2)
    episode = task.sample_episode(shots)
    tensors = TensorEpisode(episode, episode.train.pooled)
    features, labels = tensors.features.numpy(), episode.train.labels

    def compute_loss(hyperparameters):
        alpha, beta = hyperparameters
        loss = 0
        for index, query in enumerate(features):
            kernel = np.delete(np.exp(beta * (features @ query - 1)), index)
            class_means = [kernel[np.delete(labels, index) == k].mean() for k in range(3)]
            logits = 100 * tensors.unit_prototypes.numpy() @ query
            logits += alpha * len(labels) / 3 * np.array(class_means)
            sample_loss = np.logaddexp.reduce(logits) - logits[labels[index]]
            loss += sample_loss / (labels == labels[index]).sum()
        return loss

    alpha, beta = min(product(np.geomspace(0.01, 1000, 16), betas), key=compute_loss)
    settings = create_adapter("tip-adapter").fit(episode).settings
    assert settings == pytest.approx({"alpha": alpha, "beta": beta})


@pytest.mark.parametrize("text_correlation", [None, 0.9])
def test_proker_selects_highest_leave_one_out_correlation(text_correlation):
    task = SyntheticTask(class_count=3, text_correlation=text_correlation)
    episode = task.sample_episode(6)
    tensors = TensorEpisode(episode, episode.train.pooled)
    features, targets = tensors.features.numpy(), episode.train.targets
    zero_shot_scores = features @ tensors.unit_prototypes.numpy().T

    def compute_correlation(hyperparameters):
        beta, ridge = hyperparameters
        model = KernelRidge(alpha=ridge, kernel="rbf", gamma=beta / 2)
        residuals = targets - zero_shot_scores
        corrections = cross_val_predict(model, features, residuals, cv=LeaveOneOut())
        scores = zero_shot_scores + ridge * corrections
        scores -= scores.mean(axis=1, keepdims=True)
        return np.corrcoef(scores.ravel(), targets.ravel())[0, 1]

    grid = product([1, 2, 5, 10, 20], [0.01, 0.03, 0.1, 0.3, 1])
    beta, ridge = max(grid, key=compute_correlation)
    assert create_adapter("proker").fit(episode).settings == {"beta": beta, "ridge": ridge}


@pytest.mark.parametrize("text_correlation", [0, 0.95])
def test_wise_ft_selects_highest_held_out_correlation(text_correlation):
    task = SyntheticTask(class_count=3, text_correlation=text_correlation)
    episode = task.sample_episode(6)
    train = episode.train
    indices = np.argsort(train.labels, kind="stable")

    def select_examples(indices):
        return Examples(pooled=train.pooled[indices], targets=train.targets[indices])

    def compute_correlation(ratio):
        logits = np.zeros(train.targets.shape)
        for fold in range(3):
            held_out = select_examples(indices[fold::3])
            remaining = select_examples(np.setdiff1d(indices, indices[fold::3]))
            adapter = create_adapter("wise-ft", ratio=ratio, epochs=100)
            predictor = adapter.fit(replace(episode, train=remaining))
            logits[indices[fold::3]] = predictor.decision_function(held_out)
        logits -= logits.mean(axis=1, keepdims=True)
        return np.corrcoef(logits.ravel(), train.targets.ravel())[0, 1]

    expected = max([0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9], key=compute_correlation)
    assert create_adapter("wise-ft", epochs=100).fit(episode).settings == {"ratio": expected}


def test_multilabel_knn_matches_one_binary_vote_per_finding():
    task = SyntheticTask()
    episode = task.sample_episode(80, multilabel=True)
    queries = task.sample_multilabel_examples(20)
    actual = create_adapter("knn").fit(episode).predict(queries)
    for class_index, is_positive in enumerate(episode.train.targets.T):
        targets = np.column_stack([1 - is_positive, is_positive])
        binary_episode = replace(episode, train=replace(episode.train, targets=targets))
        expected = predict_knn(binary_episode, queries.pooled)[:, 1]
        np.testing.assert_allclose(actual[:, class_index], expected, atol=1e-6)


def test_knn_counts_all_neighbors_in_a_tie():
    task = SyntheticTask(class_count=2)
    episode = task.sample_episode(1)
    duplicates = Examples(pooled=episode.train.pooled[[0, 0]], targets=episode.train.targets)
    predictor = create_adapter("knn", k=1).fit(replace(episode, train=duplicates))
    np.testing.assert_allclose(predictor.predict(task.sample_examples(2)), 0.5)
