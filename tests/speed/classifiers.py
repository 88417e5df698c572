"""Time `fit` and `predict` on precomputed features: `python -m tests.speed classifiers`.

The baseline does the same with scikit-learn: 5-fold cross-validation by patient, a logistic
regression calibrated on those folds, and a Mahalanobis distance.
"""

import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

import vlbench
from tests.speed.common import (
    create_temporary_workspace,
    measure_api_and_cli,
    preload_functions,
    time_call,
)
from tests.speed.synthetic_features import read_dataset, write_datasets

BASELINE_MODULES = ("pandas", "sklearn.calibration", "sklearn.covariance", "sklearn.linear_model")


def fit_baseline(manifest_path):
    """Return a calibrated classifier and a covariance estimator, after cross-validating both."""
    manifest, features = read_dataset(manifest_path)
    labels = manifest.label
    folds = list(StratifiedGroupKFold(5).split(features, labels, manifest.patient_id))
    estimator = LogisticRegression(max_iter=1000)
    cross_val_predict(estimator, features, labels, cv=folds, method="predict_proba")
    classifier = CalibratedClassifierCV(estimator, cv=folds, ensemble=False).fit(features, labels)
    for train_indices, test_indices in folds:
        LedoitWolf().fit(features[train_indices]).mahalanobis(features[test_indices])
    return classifier, LedoitWolf().fit(features)


def write_baseline_predictions(manifest_path, output_path, classifier, covariance):
    manifest, features = read_dataset(manifest_path)
    predictions = pd.DataFrame(classifier.predict_proba(features), manifest.path)
    predictions.assign(distance=covariance.mahalanobis(features)).to_csv(output_path)


def measure_classifier(sample_count=1000):
    preload_functions("fit", "predict")
    with create_temporary_workspace() as directory:
        (manifest_path,), backbone = write_datasets(directory, sample_count)
        classifier_directory = directory / "api"

        fit_seconds, (classifier, covariance) = time_call(fit_baseline, manifest_path)
        fit_arguments = ["fit", "--dataset", manifest_path, "--backbone", backbone]
        yield from measure_api_and_cli(
            f"`fit` on {sample_count:,} precomputed features",
            call_api=lambda: vlbench.fit(
                manifest_path, classifier_directory, backbone=backbone, progress=False
            ),
            cli_arguments=[*fit_arguments, "--out", directory / "cli"],
            baseline_name="scikit-learn",
            baseline_seconds=fit_seconds,
            baseline_modules=BASELINE_MODULES,
        )

        baseline_path = directory / "baseline.csv"
        predict_seconds, _ = time_call(
            write_baseline_predictions, manifest_path, baseline_path, classifier, covariance
        )
        predict_arguments = ["predict", classifier_directory, manifest_path]
        yield from measure_api_and_cli(
            f"`predict` on {sample_count:,} precomputed features",
            call_api=lambda: vlbench.predict(
                classifier_directory, manifest_path, directory / "api.csv", progress=False
            ),
            cli_arguments=[*predict_arguments, "--out", directory / "cli.csv"],
            baseline_name="scikit-learn",
            baseline_seconds=predict_seconds,
            baseline_modules=BASELINE_MODULES,
        )


def measure_large():
    return measure_classifier(sample_count=20_000)
