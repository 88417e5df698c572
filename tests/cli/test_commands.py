"""Exit statuses, output and help text of the commands."""

import subprocess
import sys

import pytest
import typer

from tests import fakes
from vlbench.cli.app import app


@pytest.fixture
def invoke_run(cli, scans, tmp_path, monkeypatch):
    """Return a function that invokes `vlbench run` on `scans` with additional options."""
    monkeypatch.chdir(tmp_path)
    default_options = ["--dataset", scans, "--plugin", fakes.PLUGIN_PATH, "--backbone", "pixels"]
    default_options += ["--shots", "1,2", "--seeds", 2]
    return lambda *options: cli("run", *default_options, *options)


def iter_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_commands(subcommand)


def test_run_prints_leaderboard_and_writes_output_files(invoke_run, tmp_path):
    result = invoke_run("--adapter", "means")
    assert result.code == 0
    assert "pixels / means" in result.out
    assert "Encoding" in result.err
    (output_directory,) = (tmp_path / "vlbench-results").iterdir()
    file_names = {path.name for path in output_directory.iterdir()}
    assert {"benchmark.toml", "results", "README.md", "summary.csv"} <= file_names
    expected_columns = "backbone adapter selector shots seeds labels accuracy balanced_accuracy auc"
    first_row = fakes.read_rows(output_directory / "summary.csv")[0]
    assert list(first_row)[:9] == expected_columns.split()


def test_run_exits_with_status_1_if_a_method_fails(invoke_run):
    result = invoke_run("--adapter", "means", "--backbone", "mute:weights=absent")
    assert result.code == 1
    assert "pixels / means" in result.out
    assert "does not exist" in result.err


@pytest.mark.parametrize(
    ("options", "expected_terms"),
    [
        (["--adapter", "mean"], ["Did you mean 'means'"]),
        (["--test-on", "absent.csv"], ["absent.csv"]),
        (["--rank-by", "auroc"], ["Did you mean 'auc'"]),
        (["--folds", "3", "--leave-out", "sex"], ["folds", "leave"]),
        (["--prompts", "absent.json"], ["Cannot read", "absent.json"]),
        (["--shots", "many"], ["shots", "'many'"]),
        (["--seeds", "0"], ["seeds"]),
        (["--device", "gpu"], ["gpu", "cuda"]),
        (["--precision", "half"], ["bf16"]),
        (["--cluster", "pbs"], ["pbs", "slurm"]),
        (["--plugin", "absent.py"], ["Cannot read", "absent.py"]),
        (["dmeo"], ["Did you mean 'demo'"]),
    ],
)
def test_run_exits_with_status_2_on_invalid_option(invoke_run, tmp_path, options, expected_terms):
    result = invoke_run(*options)
    assert result.code == 2
    for term in expected_terms:
        assert term in result.err
    assert not result.out
    assert not (tmp_path / "vlbench-results").exists()


def test_list_prints_component_metadata(cli):
    description = cli("list", "siglip").out
    for term in ("model=google/siglip-base-patch16-224", "Apache-2.0", "WebLI", "Zhai", "vlbench"):
        assert term in description


def test_list_marks_unknown_training_data_and_required_parameters(cli):
    description = cli("list", "hf").out
    assert "unknown" in description
    assert "model (required)" in description


def test_every_parameter_has_help_text():
    undocumented = [
        (command.name, parameter.name)
        for command in iter_commands(typer.main.get_command(app))
        for parameter in command.params
        if not parameter.help
    ]
    assert undocumented == []


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_do_not_import_slow_libraries(argument):
    command = [sys.executable, "-X", "importtime", "-m", "vlbench", argument]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in module_names
    assert not module_names & {"numpy", "pandas", "rich.console", "torch"}
