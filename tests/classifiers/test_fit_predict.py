"""Saving a classifier with `vlbench fit`, and applying it with `vlbench predict`."""

import io
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vlbench
from tests import fakes
from tests.cases.layouts import LAYOUT_CASES, DatasetWriter
from vlbench import ConfigError, ModelError, OutputError, ResultsError
from vlbench.classifiers import training

COMMON_OPTIONS = {"plugins": [fakes.PLUGIN_PATH], "progress": False}
FORMATS_DIRECTORY = Path(__file__).parents[1] / "results/formats"


@pytest.fixture
def classifier_path(scans, tmp_path):
    """The directory of a classifier that was fitted on `scans` with the default adapter."""
    return vlbench.fit(scans, tmp_path / "model", backbone="pixels", **COMMON_OPTIONS)


def read_header(directory):
    return json.loads((directory / "classifier.json").read_text())


def compute_normalized_logits(probabilities):
    """Return logit differences that are invariant to a temperature and a bias for each class."""
    logit_differences = np.diff(np.log(probabilities))
    centered_differences = logit_differences - logit_differences.mean(axis=0)
    return centered_differences / logit_differences.std(axis=0).sum()


@pytest.mark.parametrize(
    ("backbone", "adapter"),
    [("pixels", None), ("centred", "means"), ("pixels", f"cross-modal:{fakes.FAST_PROBE_PARAMS}")],
)
def test_saved_classifier_matches_the_fitted_predictor_in_a_new_process(
    scans, tmp_path, monkeypatch, backbone, adapter
):
    serialize_spy = Mock(wraps=training.serialize_state)
    monkeypatch.setattr(training, "serialize_state", serialize_spy)
    classifier_path = vlbench.fit(
        scans, tmp_path / "model", backbone=backbone, adapter=adapter, **COMMON_OPTIONS
    )
    assert read_header(classifier_path)["labels"] == 72
    (fitted_predictor,) = serialize_spy.call_args_list[0].args
    features = vlbench.encode(scans, "pixels", **COMMON_OPTIONS).features
    if backbone == "centred":
        features = features - features.mean(axis=0)
    expected_probabilities = fitted_predictor.predict(vlbench.Inputs(pooled=features))

    monkeypatch.setenv("VLBENCH_CACHE", str(tmp_path / "new-cache"))
    arguments = ["predict", classifier_path, scans, "--plugin", fakes.PLUGIN_PATH]
    output = subprocess.check_output([sys.executable, "-m", "vlbench", *arguments])
    table = pd.read_csv(io.BytesIO(output), index_col="path")
    assert tuple(table.columns) == (*fakes.CLASSES, "predicted", "set", "unfamiliar")
    assert table.index[0] == "edema/scan0.png"
    np.testing.assert_allclose(
        compute_normalized_logits(table[list(fakes.CLASSES)].to_numpy()),
        compute_normalized_logits(expected_probabilities),
        atol=1e-4,
    )


def test_predict_accepts_moved_weights_but_rejects_modified_weights(scans, tmp_path):
    weights_path = tmp_path / "weights.txt"
    weights_path.write_text("1")
    classifier_path = vlbench.fit(
        scans, tmp_path / "model", backbone=f"pixels:weights={weights_path}", **COMMON_OPTIONS
    )
    expected = vlbench.predict(classifier_path, scans.parent / "edema", **COMMON_OPTIONS)
    assert len(expected.paths) == 24
    moved_path = shutil.copy(weights_path, tmp_path / "moved.txt")
    weights_path.write_text("2")
    with pytest.raises(ModelError, match=r"weights\.txt"):
        vlbench.predict(classifier_path, scans, **COMMON_OPTIONS)
    predictions = vlbench.predict(
        classifier_path, expected.paths, backbone=f"mute:weights={moved_path}", **COMMON_OPTIONS
    )
    np.testing.assert_array_equal(predictions.probabilities, expected.probabilities)


def test_fit_does_not_overwrite_a_classifier(classifier_path, scans):
    with pytest.raises(OutputError, match="model already contains"):
        vlbench.fit(scans, classifier_path, backbone="pixels", **COMMON_OPTIONS)


def test_predict_does_not_overwrite_its_input(classifier_path, scans):
    with pytest.raises(OutputError, match=f"{scans.name}.*inputs"):
        vlbench.predict(classifier_path, scans, out=scans, **COMMON_OPTIONS)


def test_predict_rejects_a_corrupt_classifier(classifier_path, scans):
    (classifier_path / "classifier.safetensors").write_bytes(b"truncated")
    with pytest.raises(ResultsError, match=r"classifier\.safetensors"):
        vlbench.predict(classifier_path, scans, **COMMON_OPTIONS)


def test_to_csv_escapes_spreadsheet_formulas(classifier_path, scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(scans.parent / "edema/scan0.png", "=cmd.png")
    csv_text = vlbench.predict(classifier_path, "=cmd.png", **COMMON_OPTIONS).to_csv()
    assert csv_text.splitlines()[1].startswith("'=cmd.png,")


@pytest.mark.parametrize(
    ("format_version", "has_prediction_set", "expected_ood_cell"),
    [(1, False, ""), (2, True, "true"), (3, True, "true")],
)
def test_predict_loads_every_stored_format(
    tmp_path, format_version, has_prediction_set, expected_ood_cell
):
    """Each fixture was written by the release that introduced its format, and must not change."""
    classifier_path = FORMATS_DIRECTORY / f"classifier-{format_version}"
    Image.linear_gradient("L").save(tmp_path / "ramp.png")
    predictions = vlbench.predict(classifier_path, tmp_path / "ramp.png", **COMMON_OPTIONS)
    expected_probabilities = np.loadtxt(classifier_path / "ramp.txt", ndmin=2)
    np.testing.assert_allclose(predictions.probabilities, expected_probabilities, atol=1e-6)
    *_, predicted_label, prediction_set, ood_cell = predictions.to_csv().splitlines()[1].split(",")
    assert predicted_label == fakes.CLASSES[expected_probabilities.argmax()]
    assert bool(prediction_set) == has_prediction_set
    assert ood_cell == expected_ood_cell


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_only_format_3_classifiers_apply_thresholds(scans, format_version):
    classifier_path = FORMATS_DIRECTORY / f"classifier-{format_version}"
    predictions = vlbench.predict(classifier_path, scans, **COMMON_OPTIONS)
    ratios = predictions.probabilities / read_header(classifier_path).get("thresholds", 1)
    assert predictions.predicted == [(fakes.CLASSES[index],) for index in ratios.argmax(axis=1)]
    is_most_probable = ratios.argmax(axis=1) == predictions.probabilities.argmax(axis=1)
    assert is_most_probable.all() == (format_version < 3)


def test_predict_rejects_prevalence_for_an_uncalibrated_classifier(scans):
    classifier_path = FORMATS_DIRECTORY / "classifier-1"
    with pytest.raises(ConfigError, match="--prevalence"):
        vlbench.predict(classifier_path, scans, prevalence="equal", **COMMON_OPTIONS)


def test_predictions_rename_classes_that_collide_with_fixed_columns(scans, tmp_path):
    dataset = f"{scans}:names=edema:set|effusion:path|normal:set (class)"
    classifier_path = vlbench.fit(dataset, tmp_path / "model", backbone="pixels", **COMMON_OPTIONS)
    predictions = vlbench.predict(classifier_path, scans, **COMMON_OPTIONS)
    expected_columns = ["path (class)", "set (class) (class)", "set (class)", "predicted", "set"]
    table = pd.read_csv(io.StringIO(predictions.to_csv()), index_col="path")
    assert list(table)[:5] == expected_columns
    assert list(predictions.to_frame(decisions=True))[:5] == expected_columns
    assert list(predictions.to_frame()) == ["path", "set", "set (class)"]
    assert list(table.predicted) == list(predictions.to_frame().idxmax(axis=1))


def test_fit_uses_the_dataset_and_best_method_of_a_run(
    run_benchmark, scans, tmp_path, cli, monkeypatch
):
    # The two weight files have the same name, so their backbones differ only in their keys.
    (tmp_path / "nested").mkdir()
    backbones = []
    for relative_path, pixel_offset in (("nested/weights.txt", "3000"), ("weights.txt", "0")):
        (tmp_path / relative_path).write_text(pixel_offset)
        backbones.append(f"pixels:weights={tmp_path / relative_path}")
    leaderboard = run_benchmark(
        dataset=f"{scans}:names=edema:fluid",
        backbones=backbones,
        adapters=["means", "prototype"],
        shots=4,
    )
    best_row = max(leaderboard.rows, key=lambda row: row["auc"])
    monkeypatch.chdir(tmp_path / "nested")
    result = cli("fit", leaderboard.folder, "--coverage", 0.8, "--plugin", fakes.PLUGIN_PATH)
    assert result.code == 0
    assert "AUC" in result.out
    assert "80%" in result.out

    classifier_path = leaderboard.folder / "local/classifier"
    header = read_header(classifier_path)
    assert header["adapter"] == best_row["adapter"]
    assert header["labels"] == 72
    assert best_row["backbone"].endswith(header["method"]["backbone"]["key"][:6])
    model_card = (classifier_path / "model-card.md").read_text()
    assert "fluid" in model_card
    assert "secret" not in model_card  # The prefix of the patient ids in `scans`.
    assert str(tmp_path) not in model_card
    gda_path = vlbench.fit(leaderboard.folder, tmp_path / "gda", adapter="gda", **COMMON_OPTIONS)
    assert read_header(gda_path)["adapter"] == "gda"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "directory of a run"),
        (["--dataset", "x"], "--dataset and --out"),
        (["."], "benchmark.toml"),
        ([".", "--coverage", 90], "(0, 1), got 90"),
    ],
)
def test_fit_command_rejects_invalid_arguments(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("fit", *arguments)
    assert result.code == 2
    assert message in result.err


def test_predict_finds_precomputed_features_by_manifest_or_directory(scans, tmp_path, monkeypatch):
    feature_path = tmp_path / "features.npz"
    vlbench.encode(scans, "pixels", feature_path, **COMMON_OPTIONS)
    backbone = f"precomputed:file={feature_path}"
    classifier_path = vlbench.fit(
        scans.parent, tmp_path / "model", backbone=backbone, **COMMON_OPTIONS
    )

    def predict_images(images):
        return vlbench.predict(classifier_path, images, **COMMON_OPTIONS)

    expected_frame = predict_images(scans).to_frame()
    np.testing.assert_array_equal(predict_images(scans.parent).probabilities, expected_frame)
    monkeypatch.chdir(scans.parent)
    subset = predict_images("edema")
    np.testing.assert_allclose(subset.probabilities, expected_frame.loc[subset.paths], atol=1e-6)
    for class_name in fakes.CLASSES:
        shutil.rmtree(class_name)
    np.testing.assert_array_equal(predict_images(scans).probabilities, expected_frame)


def test_fit_and_predict_accept_registered_dataset_names(scans, tmp_path):
    classifier_path = vlbench.fit(
        "manifest", tmp_path / "model", data=scans, backbone="pixels", **COMMON_OPTIONS
    )
    predictions = vlbench.predict(classifier_path, "manifest", data=scans, **COMMON_OPTIONS)
    assert len(predictions.paths) == 72
    assert len(vlbench.predict(classifier_path, "digits", **COMMON_OPTIONS).paths) == 1797


@pytest.mark.parametrize("layout", LAYOUT_CASES, ids=lambda layout: layout.seed_name)
def test_predict_reads_every_supported_dataset_layout(layout, tmp_path, monkeypatch):
    writer = DatasetWriter(tmp_path / "data")
    layout.write_dataset(writer)
    monkeypatch.chdir(tmp_path / "data")
    classifier_path = FORMATS_DIRECTORY / "classifier-2"
    predictions = vlbench.predict(classifier_path, layout.dataset, **COMMON_OPTIONS)
    written_stems = Counter(Path(path).stem for path in writer.patient_by_path)
    assert written_stems <= Counter(Path(path).stem for path in predictions.paths)
