"""`vlbench leaderboard`: generating and checking the report of stored results."""

import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console
from sklearn.metrics import accuracy_score, roc_auc_score

from tests.report.leaderboard_factory import (
    SimulatedLeaderboard,
    create_example_results,
    make_component,
    make_method,
)
from vlbench import CheckFailed, OutputError, leaderboard
from vlbench.report.file_writer import check_leaderboard_writable
from vlbench.splits.protocol import Protocol

ALL_FORMATS = ["html", "csv", "json", "latex"]
TERMINAL_WIDTH = 80


def read_directory_tree(directory):
    """Return the content of every file below `directory`, by relative path."""
    file_paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in file_paths}


def read_summary_rows(directory):
    with (directory / "summary.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_check_fails(directory, error_pattern):
    """Assert that checking `directory` raises an error that matches, and modifies no file."""
    original_files = read_directory_tree(directory)
    with pytest.raises(CheckFailed, match=error_pattern):
        leaderboard(directory, check=True)
    assert read_directory_tree(directory) == original_files


def render_terminal_text(renderable):
    console = Console(width=TERMINAL_WIDTH, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def test_summary_matches_sklearn_scores_averaged_over_seeds(tmp_path):
    simulation = SimulatedLeaderboard(tmp_path)
    episodes = simulation.add_results(make_method("probe"), 1, shots=[16, "all", 2, "25%"])
    simulation.add_results(make_method("zero", backbone=None), 1, shots=[0])
    frame = leaderboard(tmp_path).to_frame()
    rows = read_summary_rows(tmp_path)
    columns = ("backbone", "selector", "shots", "seeds", "labels")
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("net", "", "2", "5", "12"),
        ("net", "", "16", "5", "96"),
        ("net", "", "25%", "5", "120"),
        ("net", "", "all", "5", "120"),
        ("", "", "0", "1", "0"),
    ]

    y_true = simulation.targets.argmax(axis=1)
    aucs = []
    accuracies = []
    for probabilities in episodes[:5]:  # The five seeds at 16 shots.
        aucs.append(roc_auc_score(y_true, probabilities, multi_class="ovr"))
        accuracies.append(accuracy_score(y_true, probabilities.argmax(axis=1)))
    assert float(rows[1]["auc"]) == pytest.approx(np.mean(aucs), abs=1e-6)
    assert float(rows[1]["auc_sd"]) == pytest.approx(np.std(aucs, ddof=1), abs=1e-6)
    assert float(rows[1]["accuracy"]) == pytest.approx(np.mean(accuracies), abs=1e-6)
    assert list(frame.columns) == list(rows[0])
    assert frame["auc"].tolist() == [float(row["auc"]) for row in rows]


def test_output_is_deterministic_across_directories_and_processes(tmp_path):
    original_directory = tmp_path / "original"
    create_example_results(original_directory, backbones=("a", "b"))
    copied_directory = shutil.copytree(original_directory, tmp_path / "copy")
    leaderboard(original_directory, formats=ALL_FORMATS)
    script = (
        f"import sys, vlbench; vlbench.leaderboard(sys.argv[1], formats={ALL_FORMATS});"
        "print({'torch', 'pandas', 'sklearn', 'matplotlib', 'pluggy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, copied_directory]
    imported_modules = subprocess.check_output(command, text=True).strip()
    assert imported_modules == "{'matplotlib'}"
    assert read_directory_tree(original_directory) == read_directory_tree(copied_directory)


def test_output_is_independent_of_episode_sharding(tmp_path):
    single_file_simulation = SimulatedLeaderboard(tmp_path / "single-file")
    sharded_simulation = SimulatedLeaderboard(tmp_path / "sharded")
    single_file_simulation.add_results(make_method("probe"), 1)
    (result,) = single_file_simulation.store.read_all().results
    for shard in (slice(None, None, -2), slice(0, None, 2), slice(3, 6)):
        header = result.header.model_copy(update={"episodes": result.header.episodes[shard]})
        sharded_simulation.store.add_result(
            replace(result, header=header, log_odds_source=result.log_odds[shard])
        )
    expected_rows = leaderboard(single_file_simulation.directory).rows
    assert leaderboard(sharded_simulation.directory).rows == expected_rows
    assert sharded_simulation.readme == single_file_simulation.readme


@pytest.mark.parametrize(
    "relative_path", ["README.md", "summary.csv", "plots/roc-image.svg", "leaderboard.html"]
)
def test_check_detects_edits_but_ignores_line_endings(tmp_path, relative_path):
    create_example_results(tmp_path)
    leaderboard(tmp_path, formats=["html"])
    path = tmp_path / relative_path
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    leaderboard(tmp_path, check=True)
    path.write_bytes(path.read_bytes().replace(b"0.8", b"0.9"))
    assert_check_fails(tmp_path, f"{relative_path} is out of date")
    leaderboard(tmp_path)
    leaderboard(tmp_path, check=True)


def test_check_fails_until_new_result_is_included(tmp_path):
    simulation = create_example_results(tmp_path)
    assert_check_fails(tmp_path, "README.md is missing")
    leaderboard(tmp_path)
    simulation.add_results(make_method("submission"), 3)
    assert_check_fails(tmp_path, "README.md is out of date")
    leaderboard(tmp_path)
    leaderboard(tmp_path, check=True)
    assert "**net / submission ranks first at 4 shots**" in simulation.readme


def test_result_files_copied_from_another_run_are_ranked(run_benchmark, tmp_path):
    official_directory = run_benchmark().folder
    submission = run_benchmark(
        official_directory / "benchmark.toml", backbones="centred", out=tmp_path / "submission"
    )
    shutil.copytree(
        submission.folder / "results", official_directory / "results", dirs_exist_ok=True
    )
    leaderboard(official_directory)
    rows = leaderboard(official_directory, check=True).rows
    assert [row["backbone"] for row in rows] == ["centred", "centred", "pixels", "pixels"]
    assert [row["auc"] for row in rows[:2]] == [row["auc"] for row in submission.rows]


def test_corrupt_result_file_is_reported_and_not_deleted(tmp_path):
    simulation = create_example_results(tmp_path)
    (result_path,) = tmp_path.glob("results/net_probe-*")
    result_path.write_bytes(result_path.read_bytes()[:-40])
    leaderboard(tmp_path)
    assert result_path.exists()
    assert f"{result_path.name} was excluded" in simulation.readme
    assert "without results:** net / probe." in simulation.readme
    assert_check_fails(tmp_path, result_path.name)


@pytest.mark.parametrize(
    "overrides", [{"key": "b" * 64}, {"protocol": Protocol(val_shots=0)}], ids=["data", "protocol"]
)
def test_results_with_different_comparison_keys_are_not_pooled(tmp_path, overrides):
    simulation = create_example_results(tmp_path)
    original_rows = leaderboard(tmp_path).rows
    SimulatedLeaderboard(tmp_path, **overrides).add_results(
        make_method("probe"), 5, seeds=range(5, 9)
    )
    assert leaderboard(tmp_path).rows == original_rows
    assert re.search("Not ranked.*data or protocol", simulation.readme)
    assert_check_fails(tmp_path, "data or protocol")

    # Without the run manifest, neither comparison key takes precedence.
    (tmp_path / "current.json").unlink()
    rows = leaderboard(tmp_path).rows
    assert [row for row in rows if row["setting"] == original_rows[0]["setting"]] == original_rows
    assert len(rows) == len(original_rows) + 2
    assert simulation.readme.count("\n## simulated, comparison key") == 2
    assert_check_fails(tmp_path, "2 comparison keys")
    assert len(list(tmp_path.glob("plots/roc*"))) == 2


def test_results_with_different_method_keys_are_not_pooled(tmp_path):
    simulation = create_example_results(tmp_path)
    original_rows = leaderboard(tmp_path).rows
    old_probe = make_method(make_component("probe", version="0", key="old"))
    simulation.add_results(old_probe, 5, seeds=range(5, 9))
    assert leaderboard(tmp_path).rows == original_rows
    assert_check_fails(tmp_path, "Not ranked.*version.* net / probe")

    # Without the run manifest, neither version takes precedence.
    (tmp_path / "current.json").unlink()
    probe_rows = [row for row in leaderboard(tmp_path).rows if row["adapter"].startswith("probe#")]
    assert sorted(row["seeds"] for row in probe_rows) == [4, 4, 5, 5]
    assert len({row["adapter"] for row in probe_rows}) == 2
    assert_check_fails(tmp_path, "of probe .*different weights")


def test_conflicting_results_for_one_episode_are_flagged(tmp_path):
    simulation = create_example_results(tmp_path)
    simulation.add_results(make_method("probe"), 2, shots=[4], seeds=[3], salt=1)
    (flagged_row,) = (row for row in leaderboard(tmp_path).rows if row["marks"])
    assert flagged_row["adapter"] == "probe"
    assert flagged_row["seeds"] == 5
    assert flagged_row["marks"] == "disputed at 4 shots"
    assert_check_fails(tmp_path, "net / probe .*conflicting.*shots=4")


@pytest.mark.parametrize(
    "relative_path", ["README.md", "summary.csv", "plots/roc-image.svg", "plots"]
)
def test_leaderboard_does_not_overwrite_user_file(tmp_path, relative_path):
    create_example_results(tmp_path)
    check_leaderboard_writable(tmp_path)
    user_path = tmp_path / relative_path
    user_path.parent.mkdir(exist_ok=True)
    user_path.write_text("backbone,adapter,user notes")
    original_files = read_directory_tree(tmp_path)
    with pytest.raises(OutputError, match=relative_path):
        check_leaderboard_writable(tmp_path)
    with pytest.raises(OutputError, match=relative_path):
        leaderboard(tmp_path)
    assert read_directory_tree(tmp_path) == original_files


def test_leaderboard_updates_and_deletes_only_generated_files(tmp_path):
    create_example_results(tmp_path)
    leaderboard(tmp_path)
    user_paths = [tmp_path / "plots/user.svg", tmp_path / "leaderboard.html"]
    for path in user_paths:
        path.write_text("user content")
    shutil.rmtree(tmp_path / "results")
    assert_check_fails(tmp_path, "roc-image.svg is obsolete")
    leaderboard(tmp_path)
    check_leaderboard_writable(tmp_path)
    with pytest.raises(OutputError, match=r"leaderboard\.html"):
        leaderboard(tmp_path, formats="html")
    assert [path.name for path in tmp_path.glob("plots/*")] == ["user.svg"]
    for path in user_paths:
        assert path.read_text() == "user content"


@pytest.mark.parametrize(
    ("file_name", "content", "expected_cause"),
    [
        ("benchmark.toml", "name = ", "Invalid value"),
        ("benchmark.toml", "[[published]]\nmethod='a'\ncitation='b'\nauc=91", "published.0.auc"),
        ("current.json", "{", "Invalid JSON"),
    ],
)
def test_command_reports_invalid_metadata_file(tmp_path, cli, file_name, content, expected_cause):
    (tmp_path / file_name).write_text(content)
    result = cli("leaderboard", tmp_path)
    assert result.code == 2
    assert file_name in result.err
    assert expected_cause in result.err


def test_command_writes_index_and_checks_every_subdirectory(tmp_path, cli):
    first_simulation = create_example_results(tmp_path / "first run")
    second_simulation = SimulatedLeaderboard(tmp_path / "second")
    second_simulation.add_results(make_method("probe"), 1)
    (tmp_path / "unrelated").mkdir()
    assert cli("leaderboard", tmp_path, "--format", "html,json").code == 0
    index_page = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "[Study](first%20run/README.md)" in index_page
    assert "net / probe is the only method" in index_page
    assert (second_simulation.directory / "leaderboard.html").exists()
    assert cli("leaderboard", tmp_path, second_simulation.directory, "--check").code == 0
    assert set(leaderboard(tmp_path).to_frame()["leaderboard"]) == {"first run", "second"}

    second_simulation.add_results(make_method("submission"), 2)
    result = cli("leaderboard", tmp_path, first_simulation.directory, "--check")
    assert result.code == 1
    assert "second/summary.csv is out of date" in result.err
    assert "first run is up to date" in result.out


@pytest.mark.parametrize(
    ("subdirectory", "options", "expected_text"),
    [
        ("", [], "no benchmark.toml"),
        ("nonexistent", ["--check"], "nonexistent"),
        ("", ["--format", "tex"], "'latex'"),
    ],
)
def test_command_exits_with_status_2_on_invalid_arguments(
    tmp_path, cli, subdirectory, options, expected_text
):
    result = cli("leaderboard", tmp_path / subdirectory, *options)
    assert result.code == 2
    assert expected_text in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shots", [(1,), (1, 2, 4, 8, 16), (*range(1, 12), "25%", "all")])
def test_terminal_output_fits_all_scores_and_failures_in_80_columns(tmp_path, shots):
    backbones = ["hf:model=someone/a-rather-long-name"]
    create_example_results(tmp_path, backbones=backbones, shots=shots, seed_count=2)
    result = replace(leaderboard(tmp_path), failures={"net / [bold]odd": "<ran> out of memory"})
    terminal_text = render_terminal_text(result)
    assert max(map(len, terminal_text.splitlines())) <= TERMINAL_WIDTH
    assert "…" not in terminal_text
    for row in result.rows:
        assert f"{row['auc']:.3f}" in terminal_text
    assert "net / [bold]odd: <ran> out of memory" in terminal_text
    assert "&lt;ran&gt; out of memory" in result._repr_html_()


def test_suite_page_links_datasets_by_directory_name(tmp_path):
    for dataset_name in ("chest", "skin"):
        create_example_results(tmp_path / dataset_name, seed_count=2)
    (tmp_path / "suite.json").write_text('{"datasets": {"chest": "", "skin": ""}}')
    leaderboard(tmp_path)
    report = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "[chest](chest/README.md)" in report
    assert "[skin](skin/README.md)" in report
