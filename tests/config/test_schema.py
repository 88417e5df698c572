"""Loading, validating and overriding benchmark files."""

from pathlib import Path

import pytest

from vlbench import ConfigError
from vlbench.components.runtime import Runtime
from vlbench.config.schema import load_config
from vlbench.planning.method_grid import build_method_grids
from vlbench.registry.discovery import Registry

BENCHMARK_TOML = """
dataset = "digits"
data = "images"
shots = [1, "25 %", "ALL"]
selectors = [{ name = "shap", k = [10, 12], rank = ["signed", "absolute"] }]
[[methods]]
adapters = "cross-modal"
[[methods]]
adapters = ["zero-shot"]
seeds = 3
"""


def load_toml_config(directory, toml_text, **overrides):
    """Load `toml_text` from a file with a byte-order mark and CRLF line endings, as on Windows."""
    config_path = directory / "pilot.toml"
    config_path.write_text(toml_text, encoding="utf-8-sig", newline="\r\n")
    return load_config(Registry(), config_path, overrides)


def test_method_grids_inherit_top_level_keys_and_expand_lists(tmp_path):
    config = load_toml_config(tmp_path, BENCHMARK_TOML)
    first_grid, second_grid = build_method_grids(Registry(), config, Runtime())
    assert first_grid.shots == (1, "25%", "all")
    assert first_grid.seed_count is None
    assert second_grid.seed_count == 3
    expected_labels = ["shap:rank=signed", "shap", "shap:k=12,rank=signed", "shap:k=12"]
    assert [selector.label for selector in second_grid.selectors] == expected_labels
    assert config.name == "pilot"
    assert config.data == tmp_path / "images"


def test_overrides_apply_to_every_method_grid(tmp_path):
    config = load_toml_config(tmp_path, BENCHMARK_TOML, seeds=2, shots=["1,4"])
    assert {(grid.seeds, grid.shots) for grid in config.iter_method_grids()} == {(2, (1, 4))}


def test_overridden_paths_are_relative_to_the_working_directory(tmp_path):
    assert load_toml_config(tmp_path, BENCHMARK_TOML, data="scans").data == Path("scans")


@pytest.mark.parametrize(
    ("toml_text", "message"),
    [
        ("dataset = 'digits'\nseed = 3", "seed: unknown key.*'seeds'"),
        ("dataset = 'digits'\n[[methods]]\nadapter = 'x'", "adapter: unknown key.*'adapters'"),
        ("dataset = 'digits'\nshots = [0]", "shots: .*got '0'"),
        ("dataset = 'digits'\nshots = [1.5]", "shots: .*got '1.5'"),
        ("dataset = 'digits'\ntest_fraction = 50", "test_fraction: .*got 50"),
        ("dataset = 'digits'\nplugins = ['plugin.py']", "plugins: unknown key"),
        ("dataset = 'digits'\ntrust_remote_code = true", "trust_remote_code: unknown key"),
        ("seeds = 3", "dataset: Field required"),
        ('data = "C:\\Users"', "TOML.*line 1"),
    ],
)
def test_load_config_rejects_invalid_files(tmp_path, toml_text, message):
    with pytest.raises(ConfigError, match=message):
        load_toml_config(tmp_path, toml_text)


def test_benchmark_file_cannot_reference_import_paths(tmp_path):
    config = load_toml_config(tmp_path, "dataset = 'digits'\nadapters = ['os:system']")
    with pytest.raises(ConfigError, match="adapter 'os:system'"):
        build_method_grids(Registry(), config, Runtime())


@pytest.mark.parametrize("benchmark_name", Registry().get_benchmarks())
def test_registered_benchmarks_use_valid_components(benchmark_name):
    config = load_config(Registry(), benchmark_name, {})
    assert all(grid.adapters for grid in build_method_grids(Registry(), config, Runtime()))


@pytest.mark.parametrize(
    ("dataset", "expected_params"),
    [
        ("biomedcoop-busi", {"split": "clean"}),
        ("biomedcoop-busi:split=published", {"split": "published"}),
        ("digits", {}),
    ],
)
def test_dataset_override_inherits_the_suite_parameters(dataset, expected_params):
    config = load_config(Registry(), "biomedcoop-11-clean", {"dataset": dataset})
    assert dict(config.dataset.params) == expected_params
