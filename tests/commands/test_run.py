"""`vlbench run`: the pipeline from a manifest to a leaderboard."""

import logging
import shutil
import tomllib
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, roc_auc_score

import vlbench
from tests import fakes
from tests.commands.helpers import (
    CROSS_MODAL_PROBE,
    LINEAR_PROBE,
    compute_reference_features,
    filter_events,
    read_report,
    update_manifest,
)
from vlbench import ConfigError, DatasetError, OutputError, Spec, SplitError
from vlbench.results.store import ResultStore

PROBES = [LINEAR_PROBE, CROSS_MODAL_PROBE]


@dataclass(frozen=True)
class BrokenAdapter(vlbench.Adapter):
    defect: str

    def fit(self, episode):
        weights_by_defect = {
            "nan": np.full((3, 36), np.nan),
            "shape": np.ones((2, 36)),
            "crash": None,
        }
        return vlbench.LinearPredictor(weights_by_defect[self.defect])


def read_summary_csv(leaderboard):
    return (leaderboard.folder / "summary.csv").read_text()


def assign_alternating_split(manifest_path):
    """Assign odd-numbered patients to the test set, and the others to the training set."""
    update_manifest(
        manifest_path, lambda index, _: {"split": "test" if index // 2 % 2 else "train"}
    )


def test_scores_match_reference_computed_from_image_files(run_benchmark, scans):
    assign_alternating_split(scans)
    leaderboard = run_benchmark(shots="all", seeds=1)
    (result,) = leaderboard.rows

    rows = fakes.read_rows(scans)
    features = compute_reference_features(scans.parent / row["path"] for row in rows)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    labels = np.array([fakes.CLASSES.index(row["label"]) for row in rows])
    test_mask = np.array([row["split"] == "test" for row in rows])
    centroids = np.stack([features[~test_mask & (labels == k)].mean(axis=0) for k in range(3)])
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
    probabilities = np.exp(30 * features[test_mask] @ centroids.T)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    expected_auc = roc_auc_score(labels[test_mask], probabilities, multi_class="ovr")
    expected_accuracy = accuracy_score(labels[test_mask], probabilities.argmax(axis=1))

    assert result["auc"] == pytest.approx(expected_auc, abs=1e-6)
    assert result["accuracy"] == pytest.approx(expected_accuracy, abs=1e-6)
    assert result["labels"] == 36
    assert "same number of training images" not in read_report(leaderboard)


def test_run_logs_dataset_summary(run_benchmark, caplog):
    caplog.set_level(logging.INFO, "vlbench")
    run_benchmark()
    for expected in ("edema (24)", "column 'label'", "36 patients", "36 training and 36 test"):
        assert expected in caplog.text


def test_run_exports_split_with_one_group_per_patient(run_benchmark, scans):
    local_directory = run_benchmark().folder / "local"
    split_rows = fakes.read_rows(local_directory / "split.csv")
    assert list(split_rows[0]) == ["path", "label", "group", "side"]
    assignments = set()
    for manifest_row, split_row in zip(fakes.read_rows(scans), split_rows, strict=True):
        assert split_row["path"] == manifest_row["path"]
        assert split_row["label"] == manifest_row["label"]
        assignments.add((manifest_row["patient_id"], split_row["group"], split_row["side"]))
    assert len(assignments) == 36
    assert (local_directory / ".gitignore").read_text() == "*\n"


def test_zero_val_shots_reduces_labels_and_skips_validating_adapters(
    run_benchmark, tmp_path, caplog
):
    assert run_benchmark(shots=2).rows[0]["labels"] == 12
    leaderboard = run_benchmark(
        adapters=["means", LINEAR_PROBE], shots=2, val_shots=0, out=tmp_path / "no-validation"
    )
    assert [(row["adapter"], row["labels"]) for row in leaderboard.rows] == [("means", 6)]
    assert "Skipping linear-probe" in caplog.text
    assert "--val-shots" in caplog.text


def test_rerun_computes_only_missing_episodes(run_benchmark, pop_events):
    original_summary = read_summary_csv(run_benchmark())
    batch_sizes = [int(event.split()[1]) for event in filter_events(pop_events(), "images")]
    assert sum(batch_sizes) < 72
    assert read_summary_csv(run_benchmark()) == original_summary
    assert pop_events() == []
    run_benchmark(seeds=3)
    assert sorted(filter_events(pop_events(), "episode")) == ["episode 12 2", "episode 6 2"]


def test_log_odds_are_independent_of_row_order_path_threads_and_other_methods(
    run_benchmark, scans, tmp_path, monkeypatch
):
    expected_log_odds = fakes.read_log_odds(run_benchmark(adapters=PROBES, threads=2).folder)
    monkeypatch.setenv("VLBENCH_CACHE", str(tmp_path / "empty-cache"))
    copied_manifest = shutil.copytree(scans.parent, tmp_path / "copy") / scans.name
    fakes.write_rows(copied_manifest, fakes.read_rows(copied_manifest)[::-1])
    rerun = run_benchmark(
        dataset=copied_manifest,
        adapters=CROSS_MODAL_PROBE,
        shots=2,
        threads=1,
        out=tmp_path / "rerun",
    )
    actual_log_odds = fakes.read_log_odds(rerun.folder)
    assert len(actual_log_odds) == 2
    for episode_key, log_odds in actual_log_odds.items():
        np.testing.assert_array_equal(log_odds, expected_log_odds[episode_key])


def test_saved_config_reproduces_run_from_another_directory(run_benchmark, tmp_path, monkeypatch):
    (tmp_path / "weights.txt").write_text("1")
    (tmp_path / "prompts.json").write_text('{"edema": ["a"], "effusion": ["b"], "normal": ["c"]}')
    monkeypatch.chdir(tmp_path)
    options = {"backbones": "pixels:weights=weights.txt", "prompts": "prompts.json", "val_shots": 1}
    run_benchmark(**options, by="sex")
    original = run_benchmark(**options, adapters=["zero-shot", CROSS_MODAL_PROBE])
    monkeypatch.chdir(tmp_path / "scans")
    rerun = vlbench.run(
        original.folder / "benchmark.toml", out=tmp_path / "rerun", plugins=[fakes.PLUGIN_PATH]
    )
    assert len(rerun.rows) == 5
    assert read_summary_csv(rerun) == read_summary_csv(original)


def test_published_files_contain_no_patient_id_path_or_report(run_benchmark, scans, tmp_path):
    weights_path = tmp_path / "weights.txt"
    weights_path.write_text("1")
    update_manifest(scans, lambda *_: {"report": "secret words"})
    output_directory = run_benchmark(
        backbones=f"pixels:weights={weights_path}", adapters=["means", "tfidf"]
    ).folder
    published_content = (output_directory / "README.md").read_bytes()
    for result_path in ResultStore(output_directory / "results").list_files():
        with zipfile.ZipFile(result_path) as archive:
            published_content += archive.read("header.json")
    assert b"weights=weights.txt" in published_content
    for private_text in ("secret", "scan0", str(tmp_path)):
        assert private_text.encode() not in published_content


def test_run_preserves_user_benchmark_file(run_benchmark, tmp_path):
    config_path = tmp_path / "out" / "benchmark.toml"
    config_text = "# A user's comment.\ndataset = '../scans/manifest.csv'\n"
    config_path.parent.mkdir()
    config_path.write_text(config_text)
    run_benchmark(config_path, dataset=None)
    assert config_path.read_text() == config_text
    assert tomllib.loads(config_path.with_name("benchmark.resolved.toml").read_text())["methods"]


def test_run_preserves_user_readme(run_benchmark, scans):
    readme_path = scans.parent / "README.md"
    readme_path.write_text("user content")
    with pytest.raises(OutputError, match=r"README\.md"):
        run_benchmark(out=scans.parent)
    assert readme_path.read_text() == "user content"


def test_output_subdirectory_of_dataset_is_not_read_as_data(run_benchmark, scans):
    scans.unlink()
    options = {"dataset": scans.parent, "out": scans.parent / "board"}
    original_rows = run_benchmark(**options).rows
    assert run_benchmark(**options).rows == original_rows


def test_output_files_in_dataset_root_are_not_read_as_data(run_benchmark, tmp_path):
    rng = np.random.default_rng(0)
    directory = tmp_path / "dataset"
    for index in range(24):
        # The class "paper" has the name of an output subdirectory.
        image_path = directory / ("cat", "paper")[index % 2] / f"{index}.png"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16), dtype=np.uint8)).save(image_path)
    original_rows = run_benchmark(dataset=directory, out=directory).rows
    vlbench.leaderboard(directory, formats=["csv", "json", "html"])
    assert run_benchmark(dataset=directory, out=directory).rows == original_rows
    with pytest.raises(OutputError, match=r"--sheet .*sheet\.png"):
        vlbench.inspect(directory, sheet=directory / "cat" / "sheet.png")


@pytest.mark.parametrize(
    ("defect", "expected_text"), [("nan", "NaN"), ("shape", "shape"), ("crash", "line")]
)
def test_broken_adapter_is_reported_and_others_finish(run_benchmark, defect, expected_text):
    leaderboard = run_benchmark(adapters=[BrokenAdapter(defect), "means"])
    assert expected_text in leaderboard.failures[f"pixels / broken-adapter:defect={defect}"]
    assert {row["adapter"] for row in leaderboard.rows} == {"means"}


@pytest.mark.parametrize(
    "corrupt_features",
    [
        pytest.param(lambda features: features * np.nan, id="nan"),
        pytest.param(lambda features: features[:-1], id="missing-row"),
        pytest.param(lambda features: features[:, None], id="extra-axis"),
    ],
)
def test_broken_backbone_is_reported_and_not_cached(run_benchmark, corrupt_features):
    class BrokenBackbone(fakes.PixelBackbone):
        def encode_images(self, images, tokens=False):
            return {"pooled": corrupt_features(np.stack(images))}

    leaderboard = run_benchmark(backbones=[BrokenBackbone(), "pixels"])
    assert "pooled" in leaderboard.failures["broken-backbone"]
    assert {row["backbone"] for row in leaderboard.rows} == {"pixels"}
    assert len(list(vlbench.cache_folder("features").glob("*/pooled"))) == 1


def test_backbone_with_missing_weights_is_reported_and_others_finish(run_benchmark):
    leaderboard = run_benchmark(backbones=["pixels:weights=missing.txt", "mute"])
    assert "does not exist" in leaderboard.failures["pixels:weights=missing.txt"]
    assert [row["backbone"] for row in leaderboard.rows] == ["mute", "mute"]


@pytest.mark.parametrize(
    ("options", "error_type", "error_pattern"),
    [
        (
            {"backbones": "mute", "adapters": ["means", "zero-shot"]},
            ConfigError,
            r"'zero-shot'.*text encoder.*'mute'",
        ),
        ({"shots": [1, 16]}, SplitError, r"too small.*16"),
        (
            {"adapters": {"name": "means", "delay_seconds": list(range(1001))}},
            ConfigError,
            "1,001 combinations",
        ),
        ({"shots": range(1, 200), "seeds": 10_000}, ConfigError, "1,990,000 episodes"),
        ({"folds": 51}, ConfigError, r"folds.*51"),
    ],
    ids=["no-text-encoder", "shot-count", "sweep-limit", "episode-limit", "fold-limit"],
)
def test_run_rejects_infeasible_options_before_encoding(
    run_benchmark, pop_events, options, error_type, error_pattern
):
    with pytest.raises(error_type, match=error_pattern):
        run_benchmark(**options)
    assert pop_events() == []


def test_run_skips_backbone_that_is_incompatible_with_adapter(run_benchmark):
    rows = run_benchmark(backbones=["mute", "pixels"], adapters="zero-shot").rows
    assert [row["backbone"] for row in rows] == ["pixels"]


def test_backbone_override_skips_incompatible_adapters_of_benchmark(run_benchmark, tmp_path):
    config_path = tmp_path / "custom.toml"
    config_path.write_text("dataset = 'digits'\nadapters = ['zero-shot', 'means']")
    leaderboard = run_benchmark(config_path, backbones="mute", adapters=None)
    assert {row["adapter"] for row in leaderboard.rows} == {"means"}
    assert not leaderboard.failures
    assert "zero-shot" not in (leaderboard.folder / "benchmark.toml").read_text()


def test_invalid_images_are_all_listed_and_excluded_only_with_skip_bad(run_benchmark, scans):
    (scans.parent / "edema/scan0.png").unlink()
    (scans.parent / "edema/scan1.png").write_text("not an image")
    Image.new("L", (9, 9), 255).save(scans.parent / "normal/scan2.png")
    with pytest.raises(DatasetError, match=r"(?s)3 of 72.*scan0.*scan1.*scan2.png: blank"):
        run_benchmark()
    assert "--skip-bad: 3" in read_report(run_benchmark(skip_bad=True))


def test_multilabel_auc_excludes_finding_without_test_positives(run_benchmark, scans):
    def add_findings(row_index, row):
        findings = [row["label"]]
        if row_index % 12 == 0:  # These rows are all in the training set.
            findings.append("rare")
        if row_index % 3 == 0:
            findings.append("common")
        return {"label": "|".join(findings)}

    assign_alternating_split(scans)
    update_manifest(scans, add_findings)
    rows = run_benchmark(adapters=["zero-shot", *PROBES], shots=1).rows
    assert {(row["auc_classes"], row["auc_undefined"]) for row in rows} == {(4, "rare")}
    with pytest.raises(ConfigError, match=r"'clap'.*multi-label"):
        run_benchmark(adapters="clap")


def test_adapter_receives_only_declared_inputs_as_read_only_arrays(run_benchmark):
    episodes = []

    class SpyAdapter(fakes.ClassMeanAdapter):
        def fit(self, episode):
            episodes.append(episode)
            return super().fit(episode)

    full_spec = Spec("all", SpyAdapter(), needs=("pooled", "tokens", "text", "validation"))
    run_benchmark(adapters=[SpyAdapter(), full_spec], shots=2, seeds=1, equal_labels=False)
    minimal_episode, full_episode = episodes

    assert len(minimal_episode.val) == 0
    assert not minimal_episode.has_text
    assert len(minimal_episode.train.tokens) == 0
    assert not minimal_episode.train.pooled.flags.writeable

    assert len(full_episode.val) == 6
    assert full_episode.has_text
    assert full_episode.train.tokens.shape == (6, 6, 6)
    flattened_tokens = full_episode.train.tokens[:].reshape(6, 36)
    np.testing.assert_array_equal(flattened_tokens, minimal_episode.train.pooled)


def test_trainable_backbone_is_fitted_once_on_training_set(run_benchmark, pop_events, tmp_path):
    run_benchmark(backbones="centred", test_fraction=0.75)
    assert filter_events(pop_events(), "fit") == ["fit 18"]
    run_benchmark(backbones="centred", test_fraction=0.75, out=tmp_path / "rerun")
    rerun_events = pop_events()
    assert filter_events(rerun_events, "episode") == rerun_events


def test_encoded_features_replace_backbone_and_images(run_benchmark, scans, tmp_path):
    features_path = tmp_path / "features.npz"
    vlbench.encode(scans, "pixels", features_path, plugins=[fakes.PLUGIN_PATH])
    image_paths = [row["path"] for row in fakes.read_rows(scans)]
    expected_features = compute_reference_features(scans.parent / path for path in image_paths)
    with np.load(features_path) as arrays:
        assert arrays["paths"].tolist() == image_paths
        np.testing.assert_allclose(arrays["features"], expected_features, atol=1e-6)

    backbones = ["pixels", f"precomputed:file={features_path}"]
    first_row, second_row = run_benchmark(backbones=backbones, shots=2).rows
    assert first_row["auc"] == second_row["auc"]

    for class_name in fakes.CLASSES:
        shutil.rmtree(scans.parent / class_name)
    leaderboard = run_benchmark(backbones=backbones, out=tmp_path / "no-images")
    assert "missing" in leaderboard.failures["pixels"]
    assert len(leaderboard.rows) == 2
