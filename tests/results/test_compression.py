"""Rounding of log-odds preserves the metrics, and reduces the size of result files."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from vlbench.components.arrays import convert_logits_to_log_odds
from vlbench.metrics.episode_metrics import score_episodes
from vlbench.metrics.ground_truth import GroundTruth
from vlbench.results.compression import round_log_odds
from vlbench.results.records import ResultFile
from vlbench.results.store import ResultStore


def simulate_predictions(rng, sample_count, class_count, multilabel, logit_scale=1):
    """Return (samples, classes) log-odds that correlate with the labels, and the ground truth."""
    if multilabel:
        targets = rng.random((sample_count, class_count)) < np.geomspace(0.003, 0.25, class_count)
        # An AUC requires a negative and a positive sample of each class.
        targets[0] = False
        targets[1] = True
    else:
        targets = np.eye(class_count, dtype=bool)[np.arange(sample_count) % class_count]
    logits = logit_scale * (targets + rng.normal(size=targets.shape)) - 2
    ground_truth = GroundTruth(targets.T, np.arange(sample_count), multilabel)
    return convert_logits_to_log_odds(logits, multilabel), ground_truth


@given(
    st.integers(0, 2**32), st.integers(5000, 8000), st.booleans(), st.sampled_from([0.05, 1, 99])
)
def test_round_log_odds_preserves_all_metrics(seed, sample_count, multilabel, logit_scale):
    rng = np.random.default_rng(seed)
    log_odds, ground_truth = simulate_predictions(rng, sample_count, 4, multilabel, logit_scale)
    exact_scores = score_episodes(ground_truth, [log_odds])
    rounded_scores = score_episodes(ground_truth, [round_log_odds(log_odds, ground_truth)])
    for metric_name, expected in exact_scores.values.items():
        assert rounded_scores.values[metric_name] == pytest.approx(expected, abs=1e-4, nan_ok=True)
    expected_aucs = roc_auc_score(ground_truth.y_true.T, log_odds, average=None)
    assert rounded_scores.by_class["auc"][0] == pytest.approx(expected_aucs, abs=1e-4)


@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([2, 8]))
def test_round_log_odds_preserves_order_and_ignores_labels(seed, multilabel, decimal_count):
    rng = np.random.default_rng(seed)
    log_odds, ground_truth = simulate_predictions(rng, 5000, 4, multilabel)
    log_odds = log_odds.round(decimal_count).astype(np.float32)
    rounded = round_log_odds(log_odds, ground_truth)
    assert not np.array_equal(rounded, log_odds)
    assert np.array_equal(rankdata(rounded, axis=0), rankdata(log_odds, axis=0))
    permuted = replace(ground_truth, y_true=rng.permutation(ground_truth.y_true, axis=1))
    assert np.array_equal(round_log_odds(log_odds, permuted), rounded)


@pytest.mark.parametrize("multilabel", [False, True])
def test_fifty_chestxray14_episodes_take_less_than_41_megabytes(
    run_benchmark, tmp_path, multilabel
):
    template_directory = run_benchmark(shots=1, seeds=2, baseline="none").folder
    (template,) = ResultStore(template_directory / "results").read_all().results
    rng = np.random.default_rng(0)
    episode_log_odds = []
    for _ in range(2):
        log_odds, ground_truth = simulate_predictions(rng, 25_596, 14, multilabel)
        episode_log_odds.append(round_log_odds(log_odds, ground_truth))
    store = ResultStore(tmp_path / "results")
    store.add_result(ResultFile(template.header, np.stack(episode_log_odds)))
    (result_path,) = store.list_files()
    # Format 1 requires 66 MB, and the order of the samples alone about 30 MB.
    assert 25 * result_path.stat().st_size < 41e6
