"""Time `vlbench leaderboard` on simulated results: `python -m tests.speed.report`.

The baseline scores the episodes with scikit-learn, and bootstraps each AUC interval with 1,000
resamples of patients. It is extrapolated from a few iterations, and renders no page.
"""

import tempfile
import time

import numpy as np
from sklearn import metrics

from tests.report.leaderboard_factory import create_example_results
from tests.speed.common import Measurement, print_measurements, time_command

RESAMPLE_COUNT = 1000
TIMED_ITERATION_COUNT = 20
SHOTS = (1, 2, 4, 8, 16)
CLASS_NAMES = ("a", "b", "c", "d", "e")
SAMPLE_COUNT = 500
EXAMPLE_METHOD_COUNT = 3
"""The number of few-shot methods per backbone that `create_example_results` always adds."""


def simulate_results(directory, backbone_count, methods_per_backbone, seed_count):
    return create_example_results(
        directory,
        backbones=[f"net-{index}" for index in range(backbone_count)],
        extra_adapter_count=methods_per_backbone - EXAMPLE_METHOD_COUNT,
        shots=SHOTS,
        seed_count=seed_count,
        sample_count=SAMPLE_COUNT,
        classes=CLASS_NAMES,
    )


def estimate_baseline_seconds(simulation):
    """Extrapolate the seconds to score all episodes, and the seconds to bootstrap their AUCs."""
    result_files = simulation.store.read_all().results
    episode_count = sum(len(result_file.log_odds) for result_file in result_files)
    targets = simulation.targets
    log_odds = result_files[0].log_odds[0]
    y_true = targets.argmax(axis=1)
    y_pred = log_odds.argmax(axis=1)
    group_ids = np.array(simulation.split.groups)
    indices_by_patient = [np.flatnonzero(group_ids == patient) for patient in np.unique(group_ids)]
    patient_count = len(indices_by_patient)
    rng = np.random.default_rng(0)

    start_time = time.perf_counter()
    for _ in range(TIMED_ITERATION_COUNT):
        metrics.roc_auc_score(targets, log_odds, average=None)
        metrics.average_precision_score(targets, log_odds)
        metrics.accuracy_score(y_true, y_pred)
        metrics.balanced_accuracy_score(y_true, y_pred)
        metrics.f1_score(y_true, y_pred, average="macro")
    seconds_per_episode = (time.perf_counter() - start_time) / TIMED_ITERATION_COUNT

    start_time = time.perf_counter()
    for _ in range(TIMED_ITERATION_COUNT):
        patients = rng.integers(patient_count, size=patient_count)
        sample_indices = np.concatenate([indices_by_patient[patient] for patient in patients])
        metrics.roc_auc_score(targets[sample_indices], log_odds[sample_indices])
    seconds_per_resample = (time.perf_counter() - start_time) / TIMED_ITERATION_COUNT

    return (
        episode_count * seconds_per_episode,
        episode_count * RESAMPLE_COUNT * seconds_per_resample,
    )


def measure_leaderboards(seed_counts=(10, 45), backbone_count=3, methods_per_backbone=15):
    for seed_count in seed_counts:
        with tempfile.TemporaryDirectory() as directory:
            simulation = simulate_results(
                directory, backbone_count, methods_per_backbone, seed_count
            )
            seconds, _ = time_command("leaderboard", directory)
            scoring_seconds, bootstrap_seconds = estimate_baseline_seconds(simulation)
        episode_count = backbone_count * methods_per_backbone * len(SHOTS) * seed_count
        workload = f"Leaderboard of {episode_count:,} episodes, with intervals"
        yield Measurement(workload, "scikit-learn, without intervals", seconds, scoring_seconds)
        yield Measurement(
            workload, "scikit-learn, bootstrapped", seconds, scoring_seconds + bootstrap_seconds
        )


def measure_large_leaderboard(seed_count=50, backbone_count=2, methods_per_backbone=20):
    """Time a large leaderboard, and verify with `--check` that its files are reproducible."""
    with tempfile.TemporaryDirectory() as directory:
        simulate_results(directory, backbone_count, methods_per_backbone, seed_count)
        seconds, _ = time_command("leaderboard", directory)
        time_command("leaderboard", directory, "--check")
    yield Measurement.from_seconds(
        f"Leaderboard of {backbone_count * methods_per_backbone} methods, "
        f"{len(SHOTS)} shot counts and {seed_count} seeds",
        seconds,
    )


if __name__ == "__main__":
    print_measurements(measure_leaderboards())
