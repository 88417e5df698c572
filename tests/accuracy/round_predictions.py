"""Copy a suite with rounded predictions, so that it is small enough to commit.

    python -m tests.accuracy.round_predictions SOURCE_DIRECTORY OUTPUT_DIRECTORY

SOURCE_DIRECTORY is the output directory of a run. OUTPUT_DIRECTORY receives the pages, and the
results in the same format at about a third of the size. Its existing results are replaced. No
predicted label changes, so accuracy is preserved. The script prints the maximum absolute change of
each metric over the rows of summary.csv.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import vlbench
from vlbench.analysis.aggregation.loader import (
    RUN_MANIFEST_NAME,
    SUITE_MANIFEST_NAME,
    load_leaderboard,
    read_suite_manifest,
)
from vlbench.metrics.definitions import METRICS, predict_labels
from vlbench.results.store import ResultStore

MIN_STEPS_PER_IQR = 32
"""The approximate minimum number of distinct values in a class's interquartile range."""
EXTRA_THRESHOLD_BITS = 3
"""Additional precision near the operating points, where ties change sensitivity or specificity."""


def round_to_significant_bits(values, bit_counts):
    mantissas, exponents = np.frexp(values)
    rounded_mantissas = np.rint(mantissas * 2**bit_counts) / 2**bit_counts
    return np.ldexp(rounded_mantissas, exponents).astype(np.float32)


def compute_operating_thresholds(log_odds, ground_truth):
    """Return the log-odds just below and above both operating points, of shape (4, classes).

    A single tie at one of these values can change the sensitivity or specificity of a rare class.
    """
    thresholds = np.zeros((4, log_odds.shape[1]), np.float32)
    for class_index, is_positive in enumerate(ground_truth.y_true):
        if is_positive.any() and not is_positive.all():
            negative_scores = log_odds[~is_positive, class_index]
            positive_scores = log_odds[is_positive, class_index]
            thresholds[:, class_index] = [
                np.quantile(negative_scores, ground_truth.specificity, method="lower"),
                np.quantile(negative_scores, ground_truth.specificity, method="higher"),
                np.quantile(positive_scores, 1 - ground_truth.sensitivity, method="lower"),
                np.quantile(positive_scores, 1 - ground_truth.sensitivity, method="higher"),
            ]
    return thresholds


def round_episode(log_odds, ground_truth):
    """Round one episode's (samples, classes) `log_odds` without changing its predicted labels."""
    lower_quartile, upper_quartile = np.quantile(log_odds, [0.25, 0.75], axis=0)
    interquartile_range = np.maximum(upper_quartile - lower_quartile, 1e-9)
    relative_magnitude = np.abs(log_odds).mean(axis=0) / interquartile_range
    bit_counts = np.ceil(np.log2(MIN_STEPS_PER_IQR * np.maximum(relative_magnitude, 1)))
    rounded_log_odds = round_to_significant_bits(log_odds, bit_counts)

    thresholds = compute_operating_thresholds(log_odds, ground_truth)
    rounded_thresholds = round_to_significant_bits(thresholds, bit_counts)
    is_near_threshold = (rounded_log_odds == rounded_thresholds[:, None]).any(axis=0)
    precise_log_odds = round_to_significant_bits(log_odds, bit_counts + EXTRA_THRESHOLD_BITS)
    rounded_log_odds = np.where(is_near_threshold, precise_log_odds, rounded_log_odds)

    expected_labels, labels = predict_labels(ground_truth, np.stack([log_odds, rounded_log_odds]))
    is_changed = (labels != expected_labels).any(axis=0)
    return np.where(is_changed[:, None], log_odds, rounded_log_odds)


def copy_metadata(source_directory, output_directory, manifest_name):
    """Copy the file `manifest_name`, and benchmark.toml unless `output_directory` has one."""
    shutil.copy(source_directory / manifest_name, output_directory)
    if not (output_directory / "benchmark.toml").exists():
        shutil.copy(source_directory / "benchmark.toml", output_directory)


def write_rounded_results(source_directory, output_directory):
    """Replace one dataset's results in `output_directory` with rounded ones."""
    (comparison_group,) = load_leaderboard(source_directory).primary_groups
    source_results = ResultStore(source_directory / "results").read_all()
    output_store = ResultStore(output_directory / "results")
    for existing_path in output_store.list_files():
        existing_path.unlink()
    for split in source_results.split_files.values():
        output_store.add_split(split)
    for result in source_results.results:
        # A zero-shot method has one episode: it is small, and no seeds average out rounding errors.
        episode_log_odds = [
            round_episode(log_odds, comparison_group.ground_truth) if episode.shots else log_odds
            for episode, log_odds in zip(result.header.episodes, result.log_odds, strict=True)
        ]
        output_store.add_result(replace(result, log_odds_source=np.stack(episode_log_odds)))
    copy_metadata(source_directory, output_directory, RUN_MANIFEST_NAME)


def main(source_directory, output_directory):
    if source_directory.resolve() == output_directory.resolve():
        sys.exit(
            f"OUTPUT_DIRECTORY must differ from SOURCE_DIRECTORY, got {output_directory} twice."
        )
    suite_manifest = read_suite_manifest(source_directory)
    if suite_manifest is None:
        sys.exit(
            f"SOURCE_DIRECTORY must contain {SUITE_MANIFEST_NAME}, got {source_directory}. Pass "
            "the output directory of a run on several datasets."
        )
    for dataset_name in suite_manifest.datasets:
        write_rounded_results(source_directory / dataset_name, output_directory / dataset_name)
    copy_metadata(source_directory, output_directory, SUITE_MANIFEST_NAME)
    source_scores = vlbench.leaderboard(source_directory).to_frame()[list(METRICS)]
    rounded_scores = vlbench.leaderboard(output_directory).to_frame()[list(METRICS)]
    print((rounded_scores - source_scores).abs().max().round(5).to_string())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
