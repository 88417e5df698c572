import csv

import numpy as np
import pytest
from PIL import Image

from tests.plugins.berthop.tiny_models import FINDINGS, create_examples
from vlbench.testing import assert_conforms

PIXELHOP_BACKBONE = "pixelhop:size=30,vectors=2,width=512"


@pytest.fixture
def manifest_path(tmp_path):
    """Noise images whose class is the position of a bright band, with reports that name it."""
    examples = create_examples(48, seed=0, multilabel=False)
    rng = np.random.default_rng(0)
    with (tmp_path / "manifest.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "report"])
        for index, label in enumerate(examples.labels):
            pixels = rng.integers(100, size=(30, 30), dtype=np.uint8)
            pixels[10 * label : 10 * label + 10] += 100
            Image.fromarray(pixels).save(tmp_path / f"{index}.png")
            writer.writerow([f"{index}.png", FINDINGS[label], examples.reports[index]])
    return tmp_path / "manifest.csv"


@pytest.fixture
def berthop_adapter(bert_path):
    return f"berthop:init={bert_path},epochs=15,min_steps=0,lr=0.003"


def read_csv_records(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_components_pass_conformance_checks(berthop_adapter):
    for component in (PIXELHOP_BACKBONE, "tfidf", berthop_adapter):
        assert_conforms(component)


def test_run_evaluates_manifest_with_reports(cli, berthop_adapter, manifest_path, tmp_path):
    arguments = ["run", "--dataset", manifest_path, "--backbone", PIXELHOP_BACKBONE]
    for adapter in (berthop_adapter, f"{berthop_adapter},inputs=image", "tfidf", "linear-probe"):
        arguments += ["--adapter", adapter]
    arguments += ["--shots", "all", "--seeds", 1, "--threads", 1, "--out", tmp_path / "out"]
    result = cli(*arguments)
    assert result.code == 0, result.err
    aucs = [float(record["auc"]) for record in read_csv_records(tmp_path / "out/summary.csv")]
    assert len(aucs) == 4
    assert all(auc > 0.9 for auc in aucs)


def test_saved_multimodal_classifier_predicts_labels(cli, berthop_adapter, manifest_path, tmp_path):
    classifier_directory = tmp_path / "model"
    predictions_path = tmp_path / "predictions.csv"
    options = ["--backbone", PIXELHOP_BACKBONE, "--adapter", berthop_adapter, "--threads", 1]
    fit_result = cli("fit", "--dataset", manifest_path, *options, "--out", classifier_directory)
    assert fit_result.code == 0, fit_result.err
    predict_result = cli("predict", classifier_directory, manifest_path, "--out", predictions_path)
    assert predict_result.code == 0, predict_result.err
    predicted_labels = {
        record["path"]: max(FINDINGS, key=lambda finding: float(record[finding]))
        for record in read_csv_records(predictions_path)
    }
    expected = {record["path"]: record["label"] for record in read_csv_records(manifest_path)}
    assert predicted_labels == expected
