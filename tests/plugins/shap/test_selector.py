"""Tests of SHAP selection against its closed form, with all array dimensions different."""

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from vlbench import Adapter, ConfigError, Episode, Examples, LinearPredictor, Predictor, Prompts
from vlbench_shap.selector import ShapSelector, compute_shap_values

WEIGHTS = np.random.default_rng(0).normal(size=(3, 11))


class StubAdapter(Adapter):
    """An adapter that returns `predictor` and records the episode that it receives."""

    def __init__(self, predictor):
        self.predictor = predictor

    def fit(self, episode):
        self.last_episode = episode
        return self.predictor


class UniformPredictor(Predictor):
    def predict(self, inputs):
        return np.full((len(inputs), 3), 1 / 3)


@pytest.fixture
def episode():
    """An episode with pools of 40, 4 and 38 prompts. The last pool has every prompt twice."""
    rng = np.random.default_rng(1)
    pools = [rng.normal(size=(pool_size, 11)) for pool_size in (40, 4, 19)]
    pools[2] = np.concatenate([pools[2], pools[2]])
    examples = Examples(pooled=rng.normal(size=(120, 11)), targets=np.tile(np.eye(3), (40, 1)))
    prompts = Prompts(tuple("abc"), tuple(("",) * len(pool) for pool in pools), tuple(pools))
    return Episode(classes=tuple("abc"), train=examples, val=examples, prompts=prompts)


def test_compute_shap_values_uses_entire_background():
    rng = np.random.default_rng(1)
    background = rng.normal(size=(155, 11))
    features = rng.normal(size=(7, 11))
    expected = WEIGHTS[0] * (features - background.mean(axis=0))
    actual = compute_shap_values(WEIGHTS[0], background, features)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("rank", ["absolute", "signed"])
def test_select_matches_closed_form(episode, rank):
    adapter = StubAdapter(LinearPredictor(WEIGHTS))
    selections = ShapSelector(k=5, rank=rank).select(episode, adapter)
    training_pools = adapter.last_episode.prompts.features
    assert list(map(len, training_pools)) == [15, 4, 15]
    background = normalize(np.concatenate([episode.train.pooled, *training_pools]))
    for weights, pool, indices in zip(WEIGHTS, episode.prompts.features, selections, strict=True):
        if rank == "absolute":
            scores = np.abs(weights * (normalize(pool) - background.mean(axis=0))).mean(axis=1)
        else:
            scores = (normalize(pool) * weights).sum(axis=1)
        assert indices.tolist() == sorted(range(len(pool)), key=lambda i: (-scores[i], i))[:5]


def test_select_rejects_nonlinear_predictor(episode):
    with pytest.raises(ConfigError, match="UniformPredictor"):
        ShapSelector().select(episode, StubAdapter(UniformPredictor()))
