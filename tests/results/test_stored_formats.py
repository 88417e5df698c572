"""Compatibility with result files of every released format. The files in `formats` never change.

When `FORMAT_VERSION` is incremented, add a small results directory in the new format, with its
expected scores.
"""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import vlbench
from vlbench.analysis.aggregation.loader import load_leaderboard

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
FORMAT_1_METRICS = ("auc", "accuracy", "balanced_accuracy", "f1", "average_precision", "ece")


def format_row_key(summary_row):
    """Return the key of `summary_row` in `auc.json`."""
    test_set_suffix = f" on {summary_row['test_set']}" if summary_row["test_set"] else ""
    return f"{summary_row['adapter']} at {summary_row['shots']}{test_set_suffix}"


@pytest.mark.parametrize("format_version", ["1", "2", "3"])
def test_stored_format_reproduces_recorded_aucs(format_version, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / format_version, tmp_path / "leaderboard")
    leaderboard = vlbench.leaderboard(directory)
    assert leaderboard.problems == []
    assert load_leaderboard(directory).grouped_results.missing_methods == []
    aucs = {format_row_key(summary_row): summary_row["auc"] for summary_row in leaderboard.rows}
    # scikit-learn computed these values when the files were written.
    expected_aucs = json.loads((directory / "auc.json").read_text(encoding="utf-8"))
    assert aucs == pytest.approx(expected_aucs, abs=1e-6)


@pytest.mark.parametrize(
    ("format_version", "decision_rule"), [("2", "Default"), ("3", "Threshold")]
)
def test_stored_format_selects_the_decision_rule(format_version, decision_rule, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / format_version, tmp_path / "leaderboard")
    vlbench.leaderboard(directory)
    report = (directory / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\| (Default|Threshold) \|", report)) == {decision_rule}


def test_format_1_leaderboard_reproduces_released_scores(tmp_path):
    """The fixture has four methods of the kermany3 leaderboard, and their `summary.csv` rows."""
    directory = shutil.copytree(FORMATS_DIRECTORY / "1-kermany3", tmp_path / "leaderboard")
    expected = pd.read_csv(directory / "released.csv", dtype={"method_key": str, "setting": str})
    actual = vlbench.leaderboard(directory).to_frame()
    column_names = ["method_key", "setting", "shots", "seeds", "labels", *FORMAT_1_METRICS]
    column_names += [f"{metric}_sd" for metric in FORMAT_1_METRICS]
    column_names += list(expected.filter(like="auc:"))
    assert len(expected) == 10
    pd.testing.assert_frame_equal(actual[column_names], expected[column_names], atol=1e-6, rtol=0)
