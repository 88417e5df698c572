"""Calibration, prediction sets, validation and OOD detection on Gaussian features."""

import json

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import vlbench
from tests import fakes
from vlbench import ConfigError

COMMON_OPTIONS = {"plugins": [fakes.PLUGIN_PATH], "progress": False, "threads": 1}
CLASS_NAMES = "abc"
FEATURE_DIMENSION = 16
CLASS_OFFSET = 2.0
"""The offset of each class's mean along its own axis, in standard deviations."""

NEAREST_NEIGHBOR_PLUGIN = """
import dataclasses, vlbench

@dataclasses.dataclass(frozen=True, eq=False)
class NearestNeighborPredictor(vlbench.Predictor):
    features: vlbench.Floats
    targets: vlbench.Floats

    def predict(self, inputs):
        return self.targets[(vlbench.unit(inputs.pooled) @ self.features.T).argmax(axis=1)]

class NearestNeighborAdapter(vlbench.Adapter):
    def fit(self, episode):
        return NearestNeighborPredictor(vlbench.unit(episode.train.pooled), episode.train.targets)

    def restore(self, state):
        return NearestNeighborPredictor(**state)

@vlbench.hookimpl
def vlbench_adapters():
    yield vlbench.Spec("nearest", NearestNeighborAdapter)
"""

WORKDIR_PLUGIN = """
import vlbench

class WorkdirAdapter(vlbench.Adapter):
    def fit(self, episode):
        episode.workdir.mkdir(parents=True)  # Fails if another fit used the same directory.
        return vlbench.LinearPredictor(episode.train.targets.T @ episode.train.pooled)

@vlbench.hookimpl
def vlbench_adapters():
    yield vlbench.Spec("workdir", WorkdirAdapter)
"""


def write_gaussian_splits(directory, multilabel=False, images_per_patient=1, **splits):
    """Write a manifest for each split, and the features of all splits as `features.npz`.

    Args:
        directory: The output directory.
        multilabel: Whether the classes are independent instead of mutually exclusive.
        images_per_patient: The number of identical images of each patient.
        **splits: (patient count, class prevalences) by split name. The features of a split named
            "shifted" are out of distribution.

    Returns:
        The label indicator matrix of each split, by name.
    """
    rng = np.random.default_rng(0)
    paths = []
    feature_arrays = []
    labels_by_split = {}
    for split_name, (patient_count, prevalences) in splits.items():
        positive_counts = np.rint(np.array(prevalences) * patient_count).astype(int)
        if multilabel:
            y_true = np.column_stack(
                [rng.permutation(patient_count) < threshold for threshold in positive_counts]
            )
        else:
            y_true = np.eye(len(prevalences), dtype=bool).repeat(positive_counts, axis=0)
        features = rng.normal(size=(len(y_true), FEATURE_DIMENSION)) + 3
        if split_name == "shifted":
            features[:, 1::2] += 5
        features[:, : len(prevalences)] += CLASS_OFFSET * y_true
        y_true = y_true.repeat(images_per_patient, axis=0)
        records = [
            {
                "path": f"{split_name}{index}.png",
                "patient_id": f"{split_name}{index // images_per_patient}",
                **build_label_cells(indicators, multilabel),
            }
            for index, indicators in enumerate(y_true)
        ]
        fakes.write_rows(directory / f"{split_name}.csv", records)
        paths += [record["path"] for record in records]
        feature_arrays.append(features.repeat(images_per_patient, axis=0))
        labels_by_split[split_name] = y_true
    np.savez(directory / "features.npz", paths=paths, features=np.concatenate(feature_arrays))
    return labels_by_split


def build_label_cells(indicators, multilabel):
    if multilabel:
        return dict(zip(CLASS_NAMES, indicators.astype(int), strict=False))
    return {"label": CLASS_NAMES[indicators.argmax()]}


def fit_classifier(directory, adapter, **options):
    """Fit `adapter` on the split "train", and return the stored validation metrics."""
    classifier_path = vlbench.fit(
        directory / "train.csv",
        directory / "model",
        backbone=f"precomputed:file={directory / 'features.npz'}",
        adapter=adapter,
        **(COMMON_OPTIONS | options),
    )
    return json.loads((classifier_path / "classifier.json").read_text())["assessment"]


def predict_split(directory, split_name, **options):
    manifest_path = directory / f"{split_name}.csv"
    return vlbench.predict(directory / "model", manifest_path, **(COMMON_OPTIONS | options))


def compute_coverage(predictions, y_true):
    """Return the fraction of images with labels whose prediction set contains all of them."""
    class_names = np.array(predictions.classes)
    return np.mean(
        [
            set(class_names[indicators]) <= set(prediction_set)
            for prediction_set, indicators in zip(predictions.sets, y_true, strict=True)
            if indicators.any()
        ]
    )


def compute_odds(probabilities):
    return probabilities / (1 - probabilities)


@pytest.mark.parametrize(
    ("adapter", "multilabel"),
    [(None, False), (None, True), ("means", True), ("prototype", False), ("tip-adapter", False)],
)
def test_probabilities_match_the_prevalence_of_a_rare_class(tmp_path, adapter, multilabel):
    prevalences = [0.02, 0.3] if multilabel else [0.02, 0.98]
    labels = write_gaussian_splits(
        tmp_path, multilabel, train=(600, prevalences), test=(1500, prevalences)
    )
    fit_classifier(tmp_path, adapter)
    predictions = predict_split(tmp_path, "test")
    np.testing.assert_allclose(predictions.probabilities.mean(axis=0), prevalences, rtol=1 / 3)
    assert (predictions.probabilities[:, 0] > 0.5).sum() < 45
    is_predicted = np.array(["a" in predicted_labels for predicted_labels in predictions.predicted])
    is_positive = labels["test"][:, 0]
    assert is_predicted[is_positive].mean() > 0.5 > is_predicted[~is_positive].mean()
    assert 0.85 < compute_coverage(predictions, labels["test"]) < 0.95

    adjusted_predictions = predict_split(tmp_path, "test", prevalence={"a": 0.04})
    original_odds = compute_odds(predictions.probabilities[:, 0])
    adjusted_odds = compute_odds(adjusted_predictions.probabilities[:, 0])
    expected_ratio = compute_odds(0.04) / compute_odds(0.02)
    assert np.median(adjusted_odds / original_odds) == pytest.approx(expected_ratio, rel=1e-3)


def test_prevalence_option_restores_calibration_and_coverage_under_label_shift(tmp_path):
    train_prevalences = [0.1, 0.3, 0.6]
    test_prevalences = [0.7, 0.1, 0.2]
    labels = write_gaussian_splits(
        tmp_path, train=(1500, train_prevalences), test=(1500, test_prevalences)
    )
    fit_classifier(tmp_path, "gda")
    assert compute_coverage(predict_split(tmp_path, "test"), labels["test"]) < 0.85
    predictions = predict_split(tmp_path, "test", prevalence="a = 70%")
    np.testing.assert_allclose(predictions.probabilities.mean(axis=0), test_prevalences, atol=0.03)
    assert 0.86 < compute_coverage(predictions, labels["test"]) < 0.95


@pytest.mark.parametrize(
    ("prevalence", "message"),
    [
        ("d=0.1", "class 'd'"),
        ("a=2", r"\(0, 1\), got 2"),
        ("a=0,02", "'a=0,02'"),
        ("0.02", "'0.02'"),
        ("a=0.1,a=0.2", "'a=0.1,a=0.2'"),
        ("a=0.6,b=0.6", "sum to 1.2"),
        ("a=0.2,b=0.2,c=0.2", "sum to 0.6"),
    ],
)
def test_predict_rejects_invalid_prevalence(tmp_path, prevalence, message):
    write_gaussian_splits(tmp_path, train=(30, [0.3, 0.3, 0.4]))
    fit_classifier(tmp_path, "prototype")
    with pytest.raises(ConfigError, match=message):
        predict_split(tmp_path, "train", prevalence=prevalence)


def test_validation_auc_matches_the_test_and_bayes_optimal_auc(tmp_path):
    labels = write_gaussian_splits(tmp_path, train=(600, [0.5, 0.5]), test=(2000, [0.5, 0.5]))
    _, lower_bound, upper_bound = fit_classifier(tmp_path, "gda")["scores"]["auc"]
    probabilities = predict_split(tmp_path, "test").probabilities
    test_auc = roc_auc_score(labels["test"][:, 0], probabilities[:, 0])
    assert lower_bound < test_auc < upper_bound
    assert upper_bound - lower_bound < 0.04
    assert test_auc == pytest.approx(norm.cdf(CLASS_OFFSET), abs=0.01)


def test_memorization_does_not_inflate_validation_accuracy(tmp_path):
    """Each patient has three identical images, and the adapter outputs only 0 and 1."""
    plugin_path = tmp_path / "nearest.py"
    plugin_path.write_text(NEAREST_NEIGHBOR_PLUGIN)
    prevalences = [0.3, 0.3, 0.4]
    labels = write_gaussian_splits(
        tmp_path, images_per_patient=3, train=(300, prevalences), test=(600, prevalences)
    )
    validation_metrics = fit_classifier(tmp_path, "nearest", plugins=[plugin_path])
    accuracy, _, _ = validation_metrics["scores"]["accuracy"]
    patient_features = vlbench.unit(np.load(tmp_path / "features.npz")["features"][:900:3])
    patient_labels = labels["train"][::3].argmax(axis=1)
    splitter = StratifiedKFold(5, shuffle=True, random_state=0)
    expected_accuracy = cross_val_score(
        KNeighborsClassifier(1), patient_features, patient_labels, cv=splitter
    ).mean()
    assert accuracy == pytest.approx(expected_accuracy, abs=0.03)
    assert accuracy < 0.85
    predictions = predict_split(tmp_path, "test", plugins=[plugin_path])
    assert predictions.probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.02)


def test_ood_detector_flags_shifted_features(tmp_path):
    prevalences = [0.5, 0.5]
    write_gaussian_splits(
        tmp_path,
        images_per_patient=2,
        train=(300, prevalences),
        test=(600, prevalences),
        shifted=(100, prevalences),
    )
    fit_classifier(tmp_path, "prototype")
    assert 0 < np.mean(predict_split(tmp_path, "test").unfamiliar) < 0.05
    assert np.mean(predict_split(tmp_path, "shifted").unfamiliar) > 0.95


def test_class_with_one_patient_is_excluded_from_validation(tmp_path):
    write_gaussian_splits(tmp_path, train=(41, [20 / 41, 20 / 41, 1 / 41]))
    validation_metrics = fit_classifier(tmp_path, None)
    assert validation_metrics["images"] == 40
    assert validation_metrics["unscored"] == ["c"]
    assert predict_split(tmp_path, "train").probabilities[:, 2].mean() < 0.1


@pytest.mark.parametrize(
    ("patient_count", "expected_sets"), [(2, None), (6, {("a", "b"), ("b", "a")})]
)
def test_prediction_sets_exclude_no_class_with_few_patients(tmp_path, patient_count, expected_sets):
    labels = write_gaussian_splits(tmp_path, train=(patient_count, [0.5, 0.5]))
    fit_classifier(tmp_path, "prototype")
    predictions = predict_split(tmp_path, "train")
    distinct_sets = None if predictions.sets is None else set(predictions.sets)
    assert distinct_sets == expected_sets
    assert predictions.unfamiliar is None
    assert roc_auc_score(labels["train"][:, 0], predictions.probabilities[:, 0]) > 0.8


@pytest.mark.parametrize(
    ("backbone", "held_out_folds", "expected_fold_count"),
    [("pixels", None, 5), ("pixels", 0, 0), ("centred", None, 1)],
)
def test_fit_trains_once_per_held_out_fold(
    scans, tmp_path, pop_events, backbone, held_out_folds, expected_fold_count
):
    options = {"backbone": backbone, "adapter": "means", "held_out_folds": held_out_folds}
    vlbench.fit(scans, tmp_path / "model", **options, **COMMON_OPTIONS)
    events = [event.split()[:2] for event in pop_events()]
    adapter_fit_sizes = [int(size) for event_name, size in events if event_name == "episode"]
    backbone_fit_sizes = [int(size) for event_name, size in events if event_name == "fit"]
    full_size, *fold_sizes = adapter_fit_sizes
    assert full_size == 72
    assert len(fold_sizes) == expected_fold_count
    assert all(50 < size < 64 for size in fold_sizes)
    assert backbone_fit_sizes == (adapter_fit_sizes if backbone == "centred" else [])


def test_each_fold_gets_a_separate_checkpoint_directory(scans, tmp_path):
    plugin_path = tmp_path / "workdir.py"
    plugin_path.write_text(WORKDIR_PLUGIN)
    classifier_path = vlbench.fit(
        scans,
        tmp_path / "model",
        backbone="pixels",
        adapter="workdir",
        plugins=[fakes.PLUGIN_PATH, plugin_path],
    )
    header = json.loads((classifier_path / "classifier.json").read_text())
    assert header["assessment"]["folds"] == 5
