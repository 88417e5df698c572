"""A generated plugin of each kind installs with pip, passes its checks and runs in a benchmark."""

import os
import subprocess
import sys

import pytest

import vlbench
from tests import fakes
from vlbench import ConfigError, OutputError

KINDS = ("backbone", "adapter", "dataset", "selector")


def run_module(*arguments):
    """Run `python -m` with `arguments`, assert that it succeeds, and return its standard output."""
    process = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_generated_plugins_run_in_a_benchmark(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    for kind in KINDS:
        assert cli("plugin", "new", f"my-{kind}", "--kind", kind).code == 0

    package_directories = [f"./my-{kind}" for kind in KINDS]
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    run_module("pip", "install", *pip_options, *package_directories)
    assert "4 passed" in run_module("pytest", *package_directories)
    assert "vlbench-my-adapter" in run_module("vlbench", "list", "adapters")

    options = [argument for kind in KINDS for argument in (f"--{kind}", f"my-{kind}")]
    # The selector requires a backbone with a text encoder, and an adapter that trains on prompts.
    options += ["--plugin", fakes.PLUGIN_PATH, "--backbone", "pixels"]
    options += ["--adapter", f"cross-modal:{fakes.FAST_PROBE_PARAMS}"]
    run_module("vlbench", "run", *options, "--shots", "4", "--seeds", "2", "--out", "output")

    summary_rows = fakes.read_rows(tmp_path / "output" / "summary.csv")
    (generated_row,) = (row for row in summary_rows if row["backbone"] == "my-backbone")
    assert generated_row["adapter"] == "my-adapter"
    assert float(generated_row["auc"]) > 0.9
    assert "my-selector" in {row["selector"] for row in summary_rows}
    assert "my-dataset" in (tmp_path / "output" / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "error_type"),
    [
        ("existing", OutputError),
        ("zero-shot", ConfigError),
        ("hub", ConfigError),
        ("two words", ConfigError),
        ("1st", ConfigError),
    ],
)
def test_new_plugin_rejects_conflicting_or_invalid_name(tmp_path, name, error_type):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "notes.txt").touch()
    with pytest.raises(error_type, match=name):
        vlbench.new_plugin(name, "adapter", tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["existing", "notes.txt"]
