"""Cross-validation with `--folds`, and leave-one-site-out evaluation with `--leave-out`."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests import fakes
from tests.commands.helpers import read_report, read_split_table, update_manifest
from vlbench.results.store import ResultStore


def test_folds_are_stratified_and_test_every_patient_once(run_benchmark):
    leaderboard = run_benchmark(shots=2, folds=3)
    split_table = read_split_table(leaderboard.folder)
    assert (split_table.side == "test").all()
    assert (split_table.groupby("group").fold.nunique() == 1).all()
    assert (pd.crosstab(split_table.fold, split_table.label) == 8).all(axis=None)
    assert "from 36 patients" in read_report(leaderboard)


def test_auc_is_averaged_over_folds_and_seeds(run_benchmark):
    leaderboard = run_benchmark(shots=2, folds=3)
    stored_results = ResultStore(leaderboard.folder / "results").read_all()
    aucs = []
    for result in stored_results.results:
        if not result.header.method.baseline:
            y_true = np.eye(3)[np.ravel(stored_results.splits[result.header.split].labels)]
            aucs += [roc_auc_score(y_true, log_odds) for log_odds in result.log_odds]
    assert len(aucs) == 6
    (row,) = leaderboard.rows
    assert row["auc"] == pytest.approx(np.mean(aucs), abs=1e-6)
    assert row["seeds"] == 2
    assert row["labels"] == 12


@pytest.mark.parametrize(("options", "column"), [({"folds": 3}, "fold"), ({}, "side")])
def test_split_seed_changes_assignment(run_benchmark, tmp_path, options, column):
    default_run = run_benchmark(shots=2, **options)
    reseeded_run = run_benchmark(shots=2, split_seed=1, out=tmp_path / "reseeded", **options)
    default_assignment = read_split_table(default_run.folder)[column]
    reseeded_assignment = read_split_table(reseeded_run.folder)[column]
    assert (default_assignment != reseeded_assignment).any()


def test_leave_out_excludes_patients_of_held_out_site_from_training(run_benchmark, scans):
    def assign_site(row_index, row):
        if row_index == 0:  # The second image of this patient is from site A.
            return {"site": "B"}
        if row["label"] != "normal" and row_index % 24 >= 16:
            return {"site": "C"}
        return {"site": "AB"[row_index // 2 % 2]}

    train_sizes = []

    class SpyAdapter(fakes.ClassMeanAdapter):
        def fit(self, episode):
            train_sizes.append(len(episode.train))
            return super().fit(episode)

    update_manifest(scans, assign_site)
    leaderboard = run_benchmark(adapters=SpyAdapter(), leave_out="Site", shots="all", seeds=1)
    # Sites A, B and C have 27, 29 and 16 images. Holding out A or B also excludes the first
    # patient's image from the other site.
    # Each fit is followed by four refits, which cross-validate the operating thresholds.
    assert train_sizes[::5] == [72 - 27 - 1, 72 - 29 - 1, 72 - 16]
    assert sum(train_sizes) == 4 * sum(train_sizes[::5])

    normal_aucs = {row["test_set"]: row["auc:normal"] for row in leaderboard.rows}
    assert list(normal_aucs) == ["", "site=A", "site=B", "site=C"]
    assert normal_aucs["site=C"] is None
    expected_auc = (normal_aucs["site=A"] + normal_aucs["site=B"]) / 2
    assert normal_aucs[""] == pytest.approx(expected_auc, abs=1e-6)
    assert re.search(r"On site=C[^.]* undefined for normal", read_report(leaderboard))
