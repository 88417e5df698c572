"""`vlbench run --by`: subgroup scores, and the attribute values that may be published."""

import re
import zipfile

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import vlbench
from tests.commands.helpers import read_report, update_manifest
from tests.report.leaderboard_factory import SimulatedLeaderboard, make_method
from vlbench import ConfigError
from vlbench.results.store import ResultStore


def add_extra_column(manifest_path, get_value):
    """Add the column "extra" with `get_value(row_index)`, and give each patient eight images."""
    update_manifest(
        manifest_path, lambda index, _: {"extra": get_value(index), "patient_id": f"p{index // 8}"}
    )


def read_published_content(output_directory):
    """Return the lowercase content of the files outside `local/`, with headers for archives."""
    content = b""
    for path in output_directory.rglob("*.*"):
        if path.is_dir() or "local" in path.relative_to(output_directory).parts:
            continue
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                content += archive.read("header.json")
        else:
            content += path.read_bytes()
    return content.lower()


def test_numeric_attribute_is_binned_and_compared(run_benchmark, scans):
    update_manifest(scans, lambda index, _: {"age": f"0{20 + index % 24 // 2 * 5}Y"})
    report = read_report(run_benchmark(by="Age"))
    assert "| below 34 (n=" in report
    assert "below 34 minus 61 and above" in report


def test_numeric_attribute_with_censored_and_text_values_is_binned(run_benchmark, scans):
    ages = ["90+", ">89", "withheld", *map(str, range(20, 80, 7))]
    update_manifest(scans, lambda index, _: {"age": ages[index // 2 % len(ages)]})
    (split,) = ResultStore(run_benchmark(by="age").folder / "results").read_all().splits.values()
    for age_group in split.attributes["age"]:
        assert re.search(r"below|above|withheld", age_group)


def test_subgroup_difference_matches_sklearn_auc(tmp_path):
    female_mask = np.arange(600) // 6 % 2 == 0
    attributes = {"sex": np.where(female_mask, "F", "M").tolist()}
    simulation = SimulatedLeaderboard(tmp_path, sample_count=600, attributes=attributes)
    signal_by_sample = np.where(female_mask, 2, 0.7)[:, None]
    (probabilities,) = simulation.add_results(make_method("zero"), signal_by_sample, shots=[0])
    simulation.write_config(by=["sex"])
    vlbench.leaderboard(tmp_path)
    female_auc = roc_auc_score(simulation.targets[female_mask], probabilities[female_mask])
    male_auc = roc_auc_score(simulation.targets[~female_mask], probabilities[~female_mask])
    assert f"| 0 | **{100 * (female_auc - male_auc):+.2f}**<br><sub>+" in simulation.readme


def test_run_rejects_unknown_attribute(run_benchmark):
    with pytest.raises(ConfigError, match=r"'sx'.*'sex'"):
        run_benchmark(by="sx")


@pytest.mark.parametrize(
    "get_value",
    [
        pytest.param(lambda index: f"MRN-secret-{index // 8}", id="patient-id"),
        pytest.param(
            lambda index: f"Seen by Dr Secret on the ward, who thinks that it is {'ab'[index % 2]}",
            id="free-text",
        ),
        pytest.param(lambda index: "secret remark" if index < 2 else "", id="sparse-remark"),
    ],
)
def test_run_rejects_identifying_attribute(run_benchmark, scans, tmp_path, get_value):
    add_extra_column(scans, get_value)
    with pytest.raises(ConfigError, match=r"'extra'.*publish"):
        run_benchmark(by="extra", shots=1)
    assert b"secret" not in read_published_content(tmp_path / "out")


def test_rare_attribute_value_is_not_published(run_benchmark, scans):
    add_extra_column(scans, lambda index: "secret clinic" if index < 2 else "AB"[index // 2 % 2])
    output_directory = run_benchmark(by="extra", shots=1).folder
    assert b"secret" not in read_published_content(output_directory)


def test_summary_names_only_significant_subgroup_gaps(tmp_path):
    """Each patient has two samples. The labels of M are shuffled relative to the scores."""
    sex = ["F"] * 300 + ["M"] * 300
    view = [("AP", "PA")[index // 30 % 2] for index in range(600)]
    simulation = SimulatedLeaderboard(
        tmp_path, sample_count=600, attributes={"sex": sex, "view": view}
    )
    y_true = simulation.targets.copy()
    simulation.targets[300:] = np.random.default_rng(0).permutation(y_true[300:])
    (probabilities,) = simulation.add_results(make_method("probe"), 2, shots=[4], seeds=[0])
    simulation.write_config(by=["Sex", "view"])
    summary = read_report(vlbench.leaderboard(tmp_path)).partition("<details>")[0]
    female_auc = roc_auc_score(y_true[:300], probabilities[:300])
    male_auc = roc_auc_score(y_true[300:], probabilities[300:])
    assert "Does it differ by sex? | Yes, significantly worse for M" in summary
    assert f"F minus M is {100 * (female_auc - male_auc):+.2f} (" in summary
    assert "differ by view" not in summary
