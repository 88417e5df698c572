"""Tests of the properties that every adapter in the plugin guarantees."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.plugins.adapters.adapter_factory import (
    MULTILABEL_ADAPTERS,
    SPECS,
    TEXT_OPTIONAL_ADAPTERS,
    TUNABLE_ADAPTERS,
    create_adapter,
    create_fast_adapter,
)
from tests.plugins.adapters.synthetic import SyntheticTask
from vlbench import Examples, Inputs, VlbenchError, class_aucs

SIZE_LIMITED_ADAPTERS = [
    "clip-adapter",
    "label-spreading",
    "proker",
    "taskres",
    "tip-adapter",
    "tip-adapter-f",
]


def get_module_name(adapter_name):
    module_name, _, _ = SPECS[adapter_name].target.partition(":")
    return module_name


def assert_valid_probabilities(probabilities, expected_shape):
    assert probabilities.shape == expected_shape
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize("name", SPECS)
def test_fit_many_matches_fit_at_any_thread_count(name):
    task = SyntheticTask()
    shot_counts = [(2, 2), (2, 2), ([4, 3, 2, 1, 0], 2), (2, 0), (5, 2), (2, 2)]
    episodes = [
        task.sample_episode(shots, val_shots, seed=seed)
        for seed, (shots, val_shots) in enumerate(shot_counts)
    ]
    queries = task.sample_examples(4)
    adapter = create_fast_adapter(name)
    for episode, actual in zip(episodes, adapter.fit_many(episodes), strict=True):
        expected = adapter.fit(replace(episode, runtime=replace(episode.runtime, threads=2)))
        np.testing.assert_array_equal(actual.predict(queries), expected.predict(queries))
        assert actual.settings == expected.settings


@pytest.mark.parametrize("name", SPECS)
def test_restore_rebuilds_predictor_from_arrays_and_json(name):
    task = SyntheticTask()
    predictor = create_fast_adapter(name).fit(task.sample_episode(3, 2))
    queries = task.sample_examples(4)
    state = {
        key: value.copy() if isinstance(value, np.ndarray) else json.loads(json.dumps(value))
        for key, value in predictor.state().items()
    }
    restored = create_fast_adapter(name).restore(state)
    np.testing.assert_allclose(restored.predict(queries), predictor.predict(queries), atol=1e-12)
    assert restored.settings == predictor.settings


@pytest.mark.parametrize("name", SPECS)
def test_prediction_is_independent_of_batch(name):
    task = SyntheticTask()
    predictor = create_fast_adapter(name).fit(task.sample_episode(3, 2))
    queries = task.sample_examples(4)
    (single_prediction,) = predictor.predict(Inputs(pooled=queries.pooled[7:8]))
    np.testing.assert_allclose(single_prediction, predictor.predict(queries)[7], atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("shots", [1, [3, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, 0, 1, 0, 0]], ids=str)
@pytest.mark.parametrize("val_shots", [0, 1])
def test_fit_accepts_tiny_or_empty_classes(name, shots, val_shots):
    task = SyntheticTask()
    predictor = create_fast_adapter(name).fit(task.sample_episode(shots, val_shots))
    assert_valid_probabilities(predictor.predict(task.sample_examples(2)), (10, 5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPECS)
def test_fit_accepts_identical_images(name):
    task = SyntheticTask()
    episode = task.sample_episode(2)
    duplicates = Examples(pooled=episode.train.pooled[[0] * 10], targets=episode.train.targets)
    predictor = create_fast_adapter(name).fit(replace(episode, train=duplicates))
    assert_valid_probabilities(predictor.predict(task.sample_examples(2)), (10, 5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPECS)
def test_adapter_learns_100_classes(name):
    task = SyntheticTask(class_count=100, signal=1.5, text_correlation=0.9)
    queries = task.sample_examples(2)
    predictor = create_fast_adapter(name).fit(task.sample_episode(2, 1, logit_scale=100.0))
    assert (predictor.predict(queries).argmax(axis=1) == queries.labels).mean() > 0.5


@pytest.mark.parametrize("name", TEXT_OPTIONAL_ADAPTERS)
def test_adapter_learns_without_text(name):
    task = SyntheticTask(signal=0.8, text_correlation=None)
    queries = task.sample_examples(20)
    predictor = create_fast_adapter(name).fit(task.sample_episode(8, 4))
    assert (predictor.predict(queries).argmax(axis=1) == queries.labels).mean() > 0.85


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MULTILABEL_ADAPTERS)
@pytest.mark.parametrize("val_size", [0, 20])
def test_multilabel_fit_accepts_constant_findings(name, val_size):
    task = SyntheticTask(signal=0.8)
    episode = task.sample_episode(0, val_size, multilabel=True)
    episode = replace(episode, train=task.sample_multilabel_examples(60, [0.3, 0.5, 0.2, 0, 1]))
    queries = task.sample_multilabel_examples(200, [0.3, 0.5, 0.2, 0.1, 0.9])
    probabilities = create_fast_adapter(name).fit(episode).predict(queries)
    assert probabilities.min() >= 0
    assert probabilities.max() <= 1
    assert class_aucs(queries.targets, probabilities)[:3].min() > 0.9


@pytest.mark.parametrize("name", TUNABLE_ADAPTERS)
def test_adapter_ignores_validation_set_when_search_is_disabled(name):
    task = SyntheticTask()
    fixed_adapter = create_fast_adapter(name, search=False)
    tuned_adapter = create_fast_adapter(name, search=True)
    assert "validation" not in fixed_adapter.describe(SPECS[name]).uses
    assert tuned_adapter.describe(SPECS[name]) == SPECS[name]
    episode = task.sample_episode(3, 4)
    queries = task.sample_examples(4)
    expected = tuned_adapter.fit(replace(episode, val=task.sample_examples(0))).predict(queries)
    np.testing.assert_array_equal(fixed_adapter.fit(episode).predict(queries), expected)


@pytest.mark.parametrize("name", TUNABLE_ADAPTERS)
def test_adapter_holds_out_no_validation_set_by_default(name):
    assert "validation" not in create_adapter(name).describe(SPECS[name]).uses


@pytest.mark.parametrize("name", SIZE_LIMITED_ADAPTERS)
def test_run_rejects_oversized_training_set_before_encoding(
    name, run_benchmark, pop_events, monkeypatch
):
    monkeypatch.setattr(f"{get_module_name(name)}.MAX_TRAIN_SAMPLES", 11)
    adapter = f"{name}:search=true" if name in TUNABLE_ADAPTERS else name
    with pytest.raises(VlbenchError, match=r"\b11\b") as error_info:
        run_benchmark(adapters=adapter, shots=[1, 4], equal_labels=False)
    error_info.match(r"\b12\b")
    assert pop_events() == []


@pytest.mark.parametrize(
    "name", [*sorted(SPECS.keys() - SIZE_LIMITED_ADAPTERS), "taskres", "tip-adapter"]
)
def test_adapter_without_size_limit_fits_100_000_images(name):
    """An N x N matrix would not fit in memory. The two added adapters limit only their search."""
    task = SyntheticTask(class_count=2, feature_dim=8, signal=2, text_correlation=0.9)
    params = {"epochs": 20} if name in ("clap", "lp-plus-plus", "wise-ft") else {}
    predictor = create_fast_adapter(name, **params).fit(task.sample_episode(50_000))
    queries = task.sample_examples(50)
    assert class_aucs(queries.targets, predictor.predict(queries)).min() > 0.9


def test_adapter_modules_import_no_large_libraries():
    module_names = sorted({get_module_name(name) for name in SPECS})
    script = f"import sys, {', '.join(module_names)}; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not {"torch", "sklearn", "scipy", "numba", "pandas"} & set(process.stdout.split())
