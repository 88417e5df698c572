"""Log-odds preserve the ranking of predictions whose probabilities saturate."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax

import vlbench
from tests import fakes
from vlbench.components.arrays import convert_logits_to_log_odds, convert_probabilities_to_log_odds
from vlbench.runner.prediction import predict_log_odds


@pytest.mark.parametrize("multilabel", [False, True])
@given(seed=st.integers(0, 2**32), class_count=st.integers(2, 6))
def test_log_odds_conversions_match_scipy(multilabel, seed, class_count):
    logits = 3 * np.random.default_rng(seed).normal(size=(20, class_count))
    probabilities = expit(logits) if multilabel else softmax(logits, axis=1)
    expected = logit(probabilities)
    np.testing.assert_allclose(convert_logits_to_log_odds(logits, multilabel), expected, atol=1e-6)
    np.testing.assert_allclose(
        convert_probabilities_to_log_odds(probabilities, multilabel), expected, atol=1e-6
    )


@dataclass(frozen=True)
class ScaledLogitAdapter(fakes.ClassMeanAdapter):
    logit_scale: float = 1

    def fit(self, episode):
        weights = super().fit(episode).weights.astype(float) * self.logit_scale
        return vlbench.LinearPredictor(weights, multilabel=episode.multilabel)


@pytest.mark.parametrize("multilabel", [False, True])
def test_auc_is_invariant_to_the_logit_scale(run_benchmark, scans, multilabel):
    fakes.write_rows(scans, [row for row in fakes.read_rows(scans) if row["label"] != "normal"])
    specs = [
        vlbench.Spec("scaled", ScaledLogitAdapter(logit_scale=scale), provides=("multi-label",))
        for scale in (0.01, 100, 1e5)
    ]
    leaderboard = run_benchmark(dataset=f"{scans}:multilabel={multilabel}", adapters=specs, shots=1)
    (auc,) = {row["auc"] for row in leaderboard.rows}
    assert 0.55 < auc < 1


def test_predict_log_odds_ignores_inherited_logits_if_predict_is_overridden():
    class InvertedPredictor(vlbench.LinearPredictor):
        def predict(self, inputs):
            return 1 - super().predict(inputs)

    predictor = InvertedPredictor(np.array([[90.0]]), multilabel=True)
    batches = [vlbench.Inputs(pooled=np.ones((1, 1)))]
    assert predict_log_odds(predictor, batches, class_count=1, multilabel=True) < 0
