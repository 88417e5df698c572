"""A run adds compatible results to its output directory, and rejects conflicting ones."""

import tomllib
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
lazy import torch

import vlbench
from tests import fakes
from vlbench import ResultsError

PROMPTS = {name: [f"{name}!", f"{name}?"] for name in fakes.CLASSES}


@pytest.fixture
def weights_path(tmp_path):
    path = tmp_path / "w.txt"
    path.write_text("1")
    return path


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def expect_conflict(output_directory, cause_pattern):
    """Assert that the block raises a conflict error, and modifies nothing in `output_directory`."""
    expected_files = read_all_files(output_directory)
    with pytest.raises(ResultsError, match=f"(?s){cause_pattern}.*--replace"):
        yield
    assert read_all_files(output_directory) == expected_files


def get_adapter_names(leaderboard):
    return {row["adapter"] for row in leaderboard.rows}


def test_changed_weights_conflict_unless_replace_is_set(run_benchmark, weights_path):
    backbone = f"pixels:weights={weights_path}"
    output_directory = run_benchmark(backbones=[backbone, "mute"]).folder
    weights_path.write_text("2")
    with expect_conflict(output_directory, "weights or files.*pixels:weights=w.txt"):
        run_benchmark(backbones=backbone, adapters="prototype")

    leaderboard = run_benchmark(backbones=backbone, adapters="prototype", replace=True)
    assert {(row["backbone"], row["adapter"]) for row in leaderboard.rows} == {
        ("mute", "means"),
        ("pixels:weights=w.txt", "prototype"),
    }
    assert len(list(output_directory.glob("local/replaced/pixels_means-*"))) == 1
    vlbench.leaderboard(output_directory, check=True)


def test_changed_precomputed_features_conflict(run_benchmark, scans, tmp_path):
    features_path = tmp_path / "f.npz"
    paths, features = vlbench.encode(scans, "pixels", features_path, plugins=[fakes.PLUGIN_PATH])
    backbone = f"precomputed:file={features_path}"
    output_directory = run_benchmark(backbones=backbone).folder
    np.savez(features_path, paths=paths, features=np.random.default_rng(0).random(features.shape))
    with expect_conflict(output_directory, "weights or files.*f.npz"):
        run_benchmark(backbones=backbone, adapters="prototype")


def test_leaderboard_check_rejects_merged_results_of_different_weights(
    run_benchmark, weights_path, tmp_path
):
    backbone = f"pixels:weights={weights_path}"
    merged_directory = run_benchmark(backbones=backbone, out=tmp_path / "first").folder
    weights_path.write_text("2")
    run_benchmark(backbones=backbone, adapters="prototype", out=tmp_path / "second")
    for path in (tmp_path / "second/results").iterdir():
        path.replace(merged_directory / "results" / path.name)
    assert len({row["backbone"] for row in vlbench.leaderboard(merged_directory).rows}) == 2
    with pytest.raises(vlbench.CheckFailed, match="different weights"):
        vlbench.leaderboard(merged_directory, check=True)


@pytest.mark.parametrize(
    ("options", "cause_pattern"),
    [
        ({"prompts": PROMPTS}, "prompts is a table .* not set"),
        ({"val_shots": 1}, "val_shots is 1 .* not set"),
        ({"test_fraction": 0.4}, "test_fraction is 0.4 .* not set"),
        ({"support": "relaxed"}, "support is relaxed .* balanced"),
    ],
    ids=["prompts", "val_shots", "test_fraction", "support"],
)
def test_omitted_option_conflicts_unless_the_stored_config_is_used(
    run_benchmark, options, cause_pattern
):
    output_directory = run_benchmark(adapters=["zero-shot", "means"], **options).folder
    with expect_conflict(output_directory, cause_pattern):
        run_benchmark(adapters=f"cross-modal:{fakes.FAST_PROBE_PARAMS}")

    leaderboard = vlbench.run(
        output_directory, adapters="prototype", out=output_directory, plugins=[fakes.PLUGIN_PATH]
    )
    assert get_adapter_names(leaderboard) == {"zero-shot", "means", "prototype"}
    assert not leaderboard.problems


def test_image_only_method_does_not_conflict_with_stored_prompts(run_benchmark):
    run_benchmark(adapters="zero-shot", prompts=PROMPTS)
    leaderboard = run_benchmark(adapters="means")
    assert get_adapter_names(leaderboard) == {"zero-shot", "means"}
    stored_config = tomllib.loads((leaderboard.folder / "benchmark.toml").read_text())
    assert stored_config["prompts"] == PROMPTS


def test_changed_label_conflicts_unless_replace_is_set(run_benchmark, scans):
    output_directory = run_benchmark().folder
    rows = fakes.read_rows(scans)
    rows[0]["label"] = "normal"
    fakes.write_rows(scans, rows)
    with expect_conflict(output_directory, "labels or reports"):
        run_benchmark()
    assert not run_benchmark(replace=True).problems
    assert len(list(output_directory.glob("results/split-*"))) == 1


def test_edited_plugin_replaces_only_the_results_that_are_recomputed(run_benchmark, tmp_path):
    plugin_source = fakes.PLUGIN_PATH.read_text()
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(plugin_source)
    first_run = run_benchmark(plugins=[plugin_path])
    plugin_path.write_text(plugin_source.replace("30 *", "-30 *"))  # Negates the logits.
    with expect_conflict(first_run.folder, "code"):
        run_benchmark(plugins=[plugin_path], adapters="prototype")

    second_run = run_benchmark(plugins=[plugin_path])
    assert second_run.rows[0]["auc"] < 0.5 < first_run.rows[0]["auc"]
    assert not second_run.problems


def test_report_reflects_changed_attribute_values_and_origin(run_benchmark, scans):
    backbone = vlbench.Spec("pretrained", fakes.PixelBackbone(), trained_on=("nih",))
    # The second and third runs inherit `by` from the stored configuration.
    for origin, categories, subgroup_column in [
        ("chexpert", "AB", "sex"),
        ("nih", "CD", None),
        ("openi", "EF", None),
        ("chexpert", "AB", "sex"),
    ]:
        rows = fakes.read_rows(scans)
        for index, row in enumerate(rows):
            row["sex"] = categories[index % 2]
        fakes.write_rows(scans, rows)
        leaderboard = run_benchmark(
            dataset=f"{scans}:origin={origin}", backbones=backbone, by=subgroup_column
        )
        readme = (leaderboard.folder / "README.md").read_text()
        reported_categories = {category for category in "ABCDEF" if f"| {category} (n=" in readme}
        assert reported_categories == set(categories)
        has_pretraining_overlap = leaderboard.rows[0]["marks"] == "trained on this data"
        assert has_pretraining_overlap == (origin == "nih")
        assert not leaderboard.problems


def test_results_record_the_effective_precision(run_benchmark, tmp_path, monkeypatch, pop_events):
    def run_with_bf16(is_supported, output_directory):
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_supported)
        (row,) = run_benchmark(precision="bf16", device="cpu", shots=1, out=output_directory).rows
        return row

    (float32_row,) = run_benchmark(shots=1).rows
    pop_events()

    fallback_row = run_with_bf16(is_supported=False, output_directory=tmp_path / "fallback")
    assert fallback_row["method_key"] == float32_row["method_key"]
    assert fallback_row["marks"] == ""
    assert not any(event.startswith("images") for event in pop_events())

    bf16_row = run_with_bf16(is_supported=True, output_directory=tmp_path / "native")
    assert bf16_row["method_key"] != float32_row["method_key"]
    assert bf16_row["marks"] == "bf16"
    assert any(event.startswith("images") for event in pop_events())

    with expect_conflict(tmp_path / "native", "precision is bf16 .* float32"):
        run_benchmark(out=tmp_path / "native")


def test_result_header_omits_the_directory_of_a_preset_path(run_benchmark, weights_path, tmp_path):
    spec = vlbench.Spec("preset", fakes.PixelBackbone, params={"weights": weights_path})
    (result_path,) = run_benchmark(backbones=spec).folder.glob("results/preset_*")
    with zipfile.ZipFile(result_path) as archive:
        header_json = archive.read("header.json").decode()
    assert '"w.txt"' in header_json
    assert str(tmp_path) not in header_json
