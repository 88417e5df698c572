"""Time suites on precomputed or cached features: `python -m tests.speed suites`."""

import os
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import normalize

import vlbench
from tests.speed.common import (
    Measurement,
    create_temporary_workspace,
    measure_api_and_cli,
    preload_functions,
    time_call,
    time_command,
)
from tests.speed.grouping import REAL_DATASET_NAMES
from tests.speed.synthetic_features import read_dataset, write_datasets

SYNTHETIC_SUITE_SHOTS = (1, 4, 16)
SYNTHETIC_SUITE_ADAPTER = "logistic-regression:search=false"
REAL_SUITE_BACKBONES = ("siglip", "dinov2", "resnet50")
REAL_SUITE_ADAPTERS = ("auto", "prototype", "logistic-regression")


def repeat_option(option_name, values):
    """Return the CLI arguments that pass `option_name` once for each of `values`."""
    return [argument for value in values for argument in (option_name, value)]


def run_baseline_suite(manifest_paths, seed_count):
    """Fit each episode with scikit-learn and score it on half of the samples, without intervals."""
    for manifest_path in manifest_paths:
        manifest, features = read_dataset(manifest_path)
        train_count = len(manifest) // 2
        train_set = manifest[:train_count]
        test_set = manifest[train_count:]
        features = normalize(features)
        for shots, seed in product(SYNTHETIC_SUITE_SHOTS, range(seed_count)):
            support_set = train_set.groupby("label").sample(shots, random_state=seed)
            model = LogisticRegression().fit(features[support_set.index], support_set.label)
            probabilities = model.predict_proba(features[test_set.index])
            predicted_labels = model.classes_[np.argmax(probabilities, axis=1)]
            roc_auc_score(test_set.label, probabilities, multi_class="ovr")
            balanced_accuracy_score(test_set.label, predicted_labels)


def measure_synthetic_suite(dataset_count=2, sample_count=400, seed_count=5):
    preload_functions("run")
    with create_temporary_workspace() as directory:
        manifest_paths, backbone = write_datasets(directory, sample_count, dataset_count)
        cli_arguments = ["run", *repeat_option("--dataset", manifest_paths)]
        cli_arguments += ["--backbone", backbone, "--adapter", SYNTHETIC_SUITE_ADAPTER]
        cli_arguments += ["--shots", ",".join(map(str, SYNTHETIC_SUITE_SHOTS)), "--val-shots", 0]
        cli_arguments += ["--seeds", seed_count, "--out", directory / "cli"]
        baseline_seconds, _ = time_call(run_baseline_suite, manifest_paths, seed_count)
        episode_count = dataset_count * len(SYNTHETIC_SUITE_SHOTS) * seed_count
        yield from measure_api_and_cli(
            f"A suite of {dataset_count} datasets, {episode_count:,} episodes",
            call_api=lambda: vlbench.run(
                dataset=manifest_paths,
                backbones=backbone,
                adapters=SYNTHETIC_SUITE_ADAPTER,
                shots=SYNTHETIC_SUITE_SHOTS,
                val_shots=0,
                seeds=seed_count,
                out=directory / "api",
                progress=False,
            ),
            cli_arguments=cli_arguments,
            baseline_name="scikit-learn, without intervals",
            baseline_seconds=baseline_seconds,
            baseline_modules=["pandas", "sklearn.linear_model", "sklearn.metrics"],
        )


def measure_large_suite():
    return measure_synthetic_suite(dataset_count=10, sample_count=1000, seed_count=30)


def time_real_run(output_directory, dataset_names, *extra_arguments):
    """Return the seconds of `vlbench run` on the datasets `dataset_names` in VLBENCH_TEST_DATA."""
    data_root = Path(os.environ["VLBENCH_TEST_DATA"])
    manifest_paths = [data_root / dataset_name / "manifest.csv" for dataset_name in dataset_names]
    arguments = repeat_option("--dataset", manifest_paths)
    arguments += repeat_option("--backbone", REAL_SUITE_BACKBONES)
    arguments += repeat_option("--adapter", REAL_SUITE_ADAPTERS)
    seconds, _ = time_command("run", *arguments, *extra_arguments, "--out", output_directory)
    return seconds


def measure_real_suite():
    """Time a suite with the default episodes. Encoding uncached images first takes about 1 hour."""
    with tempfile.TemporaryDirectory() as directory:
        time_real_run(Path(directory, "warmup"), REAL_DATASET_NAMES, "--shots", 1, "--seeds", 1)
        seconds = time_real_run(Path(directory, "suite"), REAL_DATASET_NAMES)
    yield Measurement.from_seconds(
        f"A suite of {len(REAL_DATASET_NAMES)} real datasets, {len(REAL_SUITE_BACKBONES)} "
        f"backbones and {len(REAL_SUITE_ADAPTERS)} adapters, command",
        seconds,
    )


def measure_separate_runs(seed_count=10):
    """Time the real suite against one run per dataset, and assert that their scores are equal."""
    with tempfile.TemporaryDirectory() as directory:
        suite_directory = Path(directory, "suite")
        suite_seconds = time_real_run(suite_directory, REAL_DATASET_NAMES, "--seeds", seed_count)
        separate_seconds = 0
        for dataset_name in REAL_DATASET_NAMES:
            run_directory = Path(directory, dataset_name)
            separate_seconds += time_real_run(run_directory, [dataset_name], "--seeds", seed_count)
            pd.testing.assert_frame_equal(
                pd.read_csv(run_directory / "summary.csv"),
                pd.read_csv(suite_directory / dataset_name / "summary.csv"),
            )
    yield Measurement(
        f"The real suite with {seed_count} seeds, command",
        "One run per dataset",
        suite_seconds,
        separate_seconds,
    )
