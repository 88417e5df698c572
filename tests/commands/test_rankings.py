"""Label budgets, seed counts, ranking metrics and the conclusions that a report draws."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import vlbench
from tests import fakes
from tests.commands.helpers import LINEAR_PROBE, read_report, update_manifest
from tests.report.leaderboard_factory import SimulatedLeaderboard, make_method
from vlbench import Spec


@pytest.mark.parametrize("shots", [1, 4, "5%", "30%", "all"])
@pytest.mark.parametrize("has_predefined_split", [False, True])
def test_trained_methods_use_equal_label_counts(run_benchmark, scans, shots, has_predefined_split):
    if has_predefined_split:
        split_names = ("train", "val", "test")
        update_manifest(scans, lambda index, _: {"split": split_names[index // 2 % 3]})
    leaderboard = run_benchmark(adapters=["means", "auto", LINEAR_PROBE], shots=shots, seeds=4)
    assert not leaderboard.failures
    assert len(leaderboard.rows) == 3
    assert len({row["labels"] for row in leaderboard.rows}) == 1
    assert "Protocol variant" not in read_report(leaderboard)


def test_percentage_shots_include_every_class_in_training_and_validation(run_benchmark):
    episodes = []

    class SpyAdapter(fakes.ClassMeanAdapter):
        def fit(self, episode):
            episodes.append(episode)
            return super().fit(episode)

    spy_spec = Spec("spy", SpyAdapter(), needs=("pooled", "validation"))
    run_benchmark(adapters=spy_spec, shots="10%", seeds=20)
    assert len(episodes) == 20
    for episode in episodes:
        assert episode.train.targets.any(axis=0).all()
        assert episode.val.targets.any(axis=0).all()


def test_methods_with_unequal_label_counts_are_ranked_separately(run_benchmark):
    leaderboard = run_benchmark(
        adapters=["means", "prototype", LINEAR_PROBE], shots=2, seeds=3, equal_labels=False
    )
    worst_ranks_by_label_count = {6: [], 12: []}
    for row in leaderboard.rows:
        worst_ranks_by_label_count[row["labels"]].append(row["rank_high"])
    assert worst_ranks_by_label_count[12] == [1]
    assert max(worst_ranks_by_label_count[6]) <= 2
    report = read_report(leaderboard)
    assert "2 shots, 6 labels" in report
    assert "2 shots, 12 labels" in report
    assert "Protocol variant: equal_labels = false" in report


def test_default_seed_count_is_30_for_pooled_features_and_10_for_tokens(run_benchmark):
    token_spec = Spec("token-head", fakes.ClassMeanAdapter(), needs=("pooled", "tokens"))
    leaderboard = run_benchmark(adapters=["means", token_spec], shots=1, seeds=None)
    seed_counts = {row["adapter"]: row["seeds"] for row in leaderboard.rows}
    assert seed_counts == {"means": 30, "token-head": 10}
    assert "incomplete" not in read_report(leaderboard)


def test_report_names_no_best_method_if_none_is_above_chance(tmp_path):
    simulation = SimulatedLeaderboard(tmp_path)
    for adapter_name in ("a", "b", "c"):
        simulation.add_results(make_method(adapter_name), 0)
    rows = vlbench.leaderboard(tmp_path).rows
    assert not any(row["above_chance"] for row in rows)
    assert "**No method is significantly above chance at 4 shots.**" in simulation.readme
    assert "ranks first" not in simulation.readme
    assert "**0." not in simulation.readme  # No score is bold.


def test_marginal_means_use_only_fully_crossed_components(tmp_path):
    simulation = SimulatedLeaderboard(tmp_path, sample_count=400)
    for backbone, backbone_signal in (("strong", 1.2), ("weak", 0.5)):
        for adapter, adapter_signal in (("plain", 0), ("clever", 0.5)):
            method = make_method(adapter, backbone=backbone)
            simulation.add_results(method, backbone_signal + adapter_signal)
    simulation.add_results(make_method("uncrossed", backbone="weak"), 5)
    scores = vlbench.leaderboard(tmp_path).to_frame().query("shots == 4 and adapter != 'uncrossed'")
    strong_auc, weak_auc = scores.groupby("backbone").auc.mean()[["strong", "weak"]]
    evidence = f"AUC {strong_auc:.3f} for strong versus {weak_auc:.3f} for weak, averaged over 2"
    assert f"| Which backbone is best? | strong | {evidence}" in simulation.readme
    assert "| Which adapter is best? | clever |" in simulation.readme


def test_headline_uses_largest_label_budget_among_counts_and_percentages(run_benchmark):
    assert "only method at 4 shots" in read_report(run_benchmark(shots=[4, "20%"]))


@pytest.mark.parametrize(
    ("rank_by", "select_best"), [("Brier", min), ("kappa", max), ("sensitivity", max)]
)
def test_rank_by_selects_metric_and_persists_across_runs(run_benchmark, rank_by, select_best):
    leaderboard = run_benchmark(
        adapters=["means", "prototype"], shots=2, rank_by=rank_by, ordered="normal,edema,effusion"
    )
    metric = rank_by.lower()
    best_row = select_best(leaderboard.rows, key=lambda row: row[metric])
    assert best_row["rank"] == 1
    assert best_row[f"{metric}_low"] < best_row[metric] < best_row[f"{metric}_high"]
    assert {row["ranked_by"] for row in run_benchmark(shots=2).rows} == {metric}


def test_patient_level_scores_use_mean_probability(tmp_path):
    simulation = SimulatedLeaderboard(tmp_path)
    (probabilities,) = simulation.add_results(make_method("zero"), 1, shots=[0])
    simulation.write_config(level="patient")
    (row,) = vlbench.leaderboard(tmp_path).rows
    patient_probabilities = probabilities.reshape(60, 2, 3).mean(axis=1)
    patient_targets = simulation.targets[::2]
    expected_auc = roc_auc_score(patient_targets, patient_probabilities)
    expected_brier = np.square(patient_probabilities - patient_targets).sum(axis=1).mean()
    assert row["auc"] == pytest.approx(expected_auc, abs=1e-6)
    assert row["brier"] == pytest.approx(expected_brier, abs=1e-6)


def test_metadata_baseline_triggers_warning_but_is_not_ranked(run_benchmark, scans):
    def get_confounded_columns(row_index, row):
        class_index = fakes.CLASSES.index(row["label"])
        scanner_index = class_index + 1 if row_index % 12 == 0 else class_index
        return {"scanner": "XYZ"[scanner_index % 3], "label_id": class_index}

    update_manifest(scans, get_confounded_columns)
    leaderboard = run_benchmark(shots=2, seeds=5)
    warning = read_report(leaderboard).split("\n\n")[3]
    assert warning.startswith("**No method significantly outperforms the metadata-only baseline")
    assert "columns scanner and sex " in warning
    assert "AUC 0.9" in warning
    assert [row["adapter"] for row in leaderboard.rows] == ["means"]
    assert "Metadata only: sex |" in read_report(run_benchmark(shots=2, seeds=5, baseline="sex"))


def test_default_linear_probe_converges_on_separable_features(run_benchmark, scans, tmp_path):
    rows = fakes.read_rows(scans)
    rng = np.random.default_rng(0)
    centroids = dict(zip(fakes.CLASSES, 0.5 * rng.normal(size=(3, 256)), strict=True))
    features = [centroids[row["label"]] + rng.normal(size=256) for row in rows]
    features_path = tmp_path / "features.npz"
    np.savez(features_path, paths=[row["path"] for row in rows], features=features)
    paper_probe = "linear-probe:init=random,refit=false,standardize=false,ties=earliest"
    leaderboard = run_benchmark(
        backbones=f"precomputed:file={features_path}",
        adapters=["linear-probe", paper_probe, "logistic-regression"],
        shots=4,
        seeds=3,
    )
    default_accuracy, random_init_accuracy, reference_accuracy = leaderboard.to_frame().accuracy
    assert reference_accuracy > 0.98
    assert default_accuracy >= reference_accuracy - 0.02 > random_init_accuracy
