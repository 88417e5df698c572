"""Measure the prediction sets, out-of-distribution detection and calibration of saved classifiers.

    python -m tests.accuracy.classifiers BACKBONE [ADAPTER]

This prints the table in docs/classifiers.md. Each seed fits on a random half of a dataset's
patients, and predicts the other half and the other datasets. The images are read from
VLBENCH_TEST_DATA.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import vlbench
from tests import fakes

DATASET_NAMES = ("nih5_128", "kermany3", "ham7", "blood8", "knee5")
SEED_COUNT = 5
RARE_PREVALENCE = 0.02
RUNTIME_OPTIONS = {"progress": False, "threads": 1}
# Labels are hashed into the sample ids, so other values would change the folds and the results.
RARE_LABEL = "found"
OTHER_LABEL = "other"


def read_records(dataset_name):
    """Return the path, label and patient of each image. Without ids, each image is a patient."""
    dataset_directory = Path(os.environ["VLBENCH_TEST_DATA"], dataset_name)
    return [
        {
            "path": dataset_directory / record["path"],
            "label": record["label"],
            "patient": record.get("patient_id", record["path"]),
        }
        for record in fakes.read_rows(dataset_directory / "manifest.csv")
    ]


def split_by_patient(records, seed):
    """Return the training records and the test records, each with half of the patients."""
    patients = sorted({record["patient"] for record in records})
    train_patients = set(np.random.default_rng(seed).permutation(patients)[::2])
    train_records = [record for record in records if record["patient"] in train_patients]
    test_records = [record for record in records if record["patient"] not in train_patients]
    return train_records, test_records


def fit_and_predict(train_records, test_sets, method_options):
    """Fit a classifier, and return its `Predictions` for each list of records in `test_sets`."""
    with tempfile.TemporaryDirectory() as directory:
        manifest_path = fakes.write_rows(Path(directory, "train.csv"), train_records)
        classifier_directory = vlbench.fit(
            manifest_path, Path(directory, "classifier"), **method_options, **RUNTIME_OPTIONS
        )
        return [
            vlbench.predict(
                classifier_directory, [record["path"] for record in records], **RUNTIME_OPTIONS
            )
            for records in test_sets
        ]


def evaluate_classifier(dataset_name, seed, method_options):
    """Evaluate the prediction sets and the out-of-distribution (OOD) detector of one classifier.

    Returns:
        A list of the coverage, the mean set size, the OOD false positive rate on the test set, and
        the OOD detection rate on each other dataset.
    """
    train_records, test_records = split_by_patient(read_records(dataset_name), seed)
    ood_sets = [read_records(name) for name in DATASET_NAMES if name != dataset_name]
    test_predictions, *ood_predictions = fit_and_predict(
        train_records, [test_records, *ood_sets], method_options
    )
    is_covered = [
        record["label"] in prediction_set
        for record, prediction_set in zip(test_records, test_predictions.sets, strict=True)
    ]
    set_sizes = [len(prediction_set) for prediction_set in test_predictions.sets]
    false_positive_rate = np.mean(test_predictions.unfamiliar)
    detection_rates = [np.mean(predictions.unfamiliar) for predictions in ood_predictions]
    return [np.mean(is_covered), np.mean(set_sizes), false_positive_rate, *detection_rates]


def compute_calibration_ratio(dataset_name, seed, method_options):
    """Return mean predicted probability divided by prevalence, for one rare class.

    The class is chosen by `seed`, and subsampled to `RARE_PREVALENCE` in the training set. All test
    images are predicted, and are weighted to the same prevalence.
    """
    records = read_records(dataset_name)
    class_names = sorted({record["label"] for record in records})
    rare_class = class_names[seed % len(class_names)]
    binary_records = [
        record | {"label": RARE_LABEL if record["label"] == rare_class else OTHER_LABEL}
        for record in records
    ]
    train_records, test_records = split_by_patient(binary_records, seed)
    negatives = [record for record in train_records if record["label"] == OTHER_LABEL]
    positives = [record for record in train_records if record["label"] == RARE_LABEL]
    positives = positives[: round(len(negatives) * RARE_PREVALENCE / (1 - RARE_PREVALENCE))]
    prevalence = len(positives) / (len(positives) + len(negatives))

    (predictions,) = fit_and_predict(positives + negatives, [test_records], method_options)
    probabilities = predictions.probabilities[:, predictions.classes.index(RARE_LABEL)]
    is_positive = np.array([record["label"] == RARE_LABEL for record in test_records])
    mean_probability = (
        prevalence * probabilities[is_positive].mean()
        + (1 - prevalence) * probabilities[~is_positive].mean()
    )
    return mean_probability / prevalence


def main(backbone, adapter=None):
    method_options = {"backbone": backbone, "adapter": adapter}
    seeds = range(SEED_COUNT)
    print(
        "| Dataset | Coverage | Set size | OOD false positive rate | Minimum OOD detection rate "
        f"| Calibration ratio at {RARE_PREVALENCE:.0%} prevalence |"
    )
    print("| --- | --: | --: | --: | --: | --: |")
    for dataset_name in DATASET_NAMES:
        seed_metrics = [evaluate_classifier(dataset_name, seed, method_options) for seed in seeds]
        coverage, set_size, false_positive_rate, *detection_rates = np.mean(seed_metrics, axis=0)
        ratios = [compute_calibration_ratio(dataset_name, seed, method_options) for seed in seeds]
        print(
            f"| `{dataset_name}` | {coverage:.1%} | {set_size:.2f} | {false_positive_rate:.1%} "
            f"| {min(detection_rates):.1%} "
            f"| {np.mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
