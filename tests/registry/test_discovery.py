"""Tests of plugin discovery and Spec validation."""

import subprocess
import sys

import pytest

import vlbench
from tests import fakes
from vlbench import ConfigError, PluginError, Spec
from vlbench.registry.discovery import Registry, validate_spec

PLUGIN_TEMPLATE = "import vlbench\n@vlbench.hookimpl\ndef {}:\n    yield vlbench.Spec({})\n"
PLUGIN_NAME = "third_party"


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that installs source code as the distribution `PLUGIN_NAME`."""

    def write_distribution(source_code):
        (tmp_path / f"{PLUGIN_NAME}.py").write_text(source_code)
        metadata_directory = tmp_path / f"{PLUGIN_NAME}-1.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {PLUGIN_NAME}\nVersion: 1\n")
        entry_points = f"[vlbench]\n{PLUGIN_NAME} = {PLUGIN_NAME}\n"
        (metadata_directory / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(tmp_path)

    yield write_distribution
    sys.modules.pop(PLUGIN_NAME, None)


@pytest.mark.parametrize(
    ("source_code", "offending_value"),
    [
        ("import absent_module", "absent_module"),
        ("raise SystemExit", "exit"),
        (PLUGIN_TEMPLATE.format("vlbench_adaptors()", "'x', 'a:B'"), "vlbench_adaptors"),
        (PLUGIN_TEMPLATE.format("vlbench_adapters(registry)", "'x', 'a:B'"), "registry"),
        (PLUGIN_TEMPLATE.format("vlbench_adapters()", "'x', 'a:B', needs='text'"), "needs='text'"),
        (PLUGIN_TEMPLATE.format("vlbench_adapters()", "'x', 'a:B', retired=1"), "retired"),
    ],
)
def test_broken_plugin_is_skipped_with_warning(cli, install_plugin, source_code, offending_value):
    install_plugin(source_code)
    result = cli("list", "adapters")
    assert result.code == 0
    assert "linear-probe" in result.out
    assert f"'{PLUGIN_NAME}'" in result.err
    assert offending_value in result.err


def test_duplicate_component_name_reports_both_packages(cli, install_plugin):
    install_plugin(PLUGIN_TEMPLATE.format("vlbench_adapters()", "'zero-shot', 'a:B'"))
    registry = Registry()
    with pytest.raises(PluginError, match=r"(third_party and vlbench|vlbench and third_party)"):
        registry.get_entry("adapter", "zero-shot")
    assert registry.get_entry("adapter", "linear-probe").package == "vlbench"
    assert cli("list").code == 2


def test_registry_loads_all_first_party_plugins():
    assert Registry().load_errors == {}


def test_registry_rejects_missing_plugin_file(tmp_path):
    with pytest.raises(PluginError, match=r"absent\.py"):
        Registry([tmp_path / "absent.py"])


def test_list_components_covers_all_kinds():
    kinds = {entry.kind for entry in vlbench.list_components()}
    assert kinds == {"backbone", "adapter", "dataset", "selector"}
    assert {entry.kind for entry in vlbench.list_components("selector")} == {"selector"}


def test_list_components_rejects_unknown_kind():
    with pytest.raises(ConfigError, match=r"'adaptor'.*'adapter'"):
        vlbench.list_components("adaptor")


@pytest.mark.parametrize(
    ("field_name", "valid_value", "invalid_value"),
    [
        ("needs", "report", "multi-label"),
        ("uses", "validation", "baseline"),
        ("provides", "multi-label", "report"),
    ],
)
def test_validate_spec_checks_inputs_and_capabilities(field_name, valid_value, invalid_value):
    valid_spec = Spec("x", "a:B", **{field_name: (valid_value,)})
    assert validate_spec(valid_spec) is valid_spec
    with pytest.raises(PluginError, match=f"{field_name}=.*{invalid_value}.*{valid_value}"):
        validate_spec(Spec("x", "a:B", **{field_name: (invalid_value,)}))


def test_editing_plugin_file_invalidates_its_results(run_benchmark, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    source_code = fakes.PLUGIN_PATH.read_text()
    plugin_path.write_text(source_code)
    original_rows = run_benchmark(plugins=[plugin_path], shots=2).rows
    plugin_path.write_text(source_code.replace("(30 * ", "(-3 * "))
    edited_rows = run_benchmark(plugins=[plugin_path], shots=2).rows
    assert len(edited_rows) == 1
    assert edited_rows[0]["auc"] < 0.5 < original_rows[0]["auc"]


def get_imported_modules(*arguments):
    """Run `vlbench ARGUMENTS` in a subprocess, and return the names of the modules it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "vlbench", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("command", ["--help", "list"])
def test_help_and_list_import_no_numerical_library(command):
    modules = get_imported_modules(command)
    assert "typer" in modules
    assert not modules & {"numpy", "pandas", "torch"}


def test_cached_run_imports_no_model_library(run_benchmark):
    adapters = ["zero-shot", "auto", f"cross-modal:{fakes.FAST_PROBE_PARAMS}"]
    output_directory = run_benchmark(adapters=adapters, selectors="shap").folder
    benchmark_path = output_directory / "benchmark.toml"
    modules = get_imported_modules(
        "run", benchmark_path, "--out", output_directory, "--plugin", fakes.PLUGIN_PATH
    )
    assert "numpy" in modules
    assert not modules & {"torch", "transformers", "numba", "shap", "sklearn"}


def test_syntax_error_in_plugin_file_names_only_that_file(tmp_path):
    (tmp_path / "broken.py").write_text("def\n")
    with pytest.raises(PluginError, match=r"broken\.py, line 1") as error_info:
        Registry([tmp_path / "broken.py"])
    assert "discovery.py" not in str(error_info.value)
