"""Measure what layers and unlabeled images add to `auto`, at equal label counts, on five datasets.

    python -m tests.accuracy.adapters OUTPUT_DIRECTORY [--seeds 10]

This prints the ablation table in docs/adapters.md. OUTPUT_DIRECTORY stores a leaderboard for each
dataset and backbone, so a second call resumes. The images are read from VLBENCH_TEST_DATA.
"""

import argparse
import csv
import os
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import vlbench
from tests.plugins.adapters.adapter_factory import SPECS, create_adapter

DATASET_NAMES = ("blood8", "ham7", "kermany3", "nih5_128", "knee5")
SHOTS = (1, 2, 4, 8, 16)
ABLATIONS = ("auto:unlabelled=false", "auto:layers=false", "auto:layers=false,unlabelled=false")


def get_manifest_path(dataset_name):
    return Path(os.environ["VLBENCH_TEST_DATA"], dataset_name, "manifest.csv")


def load_features_and_labels(dataset_name, backbone):
    manifest_path = get_manifest_path(dataset_name)
    with manifest_path.open(newline="") as file:
        labels = np.array([record["label"] for record in csv.DictReader(file)])
    return vlbench.encode(manifest_path, backbone, progress=False).features, labels


def create_skewed_spec(dataset_name, backbone):
    """Create a spec for `auto` with 80% of the unlabeled images in one class, chosen by seed."""
    features, labels = load_features_and_labels(dataset_name, backbone)
    labels_by_vector = {
        vector.tobytes(): label for vector, label in zip(features, labels, strict=True)
    }
    skewed_pools = {}

    class SkewedPoolAdapter(vlbench.Adapter):
        def fit(self, episode):
            majority_class = episode.classes[episode.seed % len(episode.classes)]
            if majority_class not in skewed_pools:
                pool = episode.unlabelled
                is_majority = np.array(
                    [labels_by_vector[vector.tobytes()] == majority_class for vector in pool.pooled]
                )
                minority_count = is_majority.sum() // 4
                indices = np.flatnonzero(is_majority | (np.cumsum(~is_majority) <= minority_count))
                skewed_pools[majority_class] = vlbench.Inputs(
                    pooled=pool.pooled[indices], layers=pool.layers[indices]
                )
            skewed_episode = replace(episode, unlabelled=skewed_pools[majority_class])
            return create_adapter("auto").fit(skewed_episode)

    return replace(SPECS["auto"], name="auto-skewed", target=SkewedPoolAdapter(), default=False)


def run_adapters(output_directory, dataset_name, backbone, adapters, seed_count):
    """Run `adapters` and return the leaderboard as a data frame. Exit if a method fails."""
    leaderboard = vlbench.run(
        dataset=get_manifest_path(dataset_name),
        backbones=backbone,
        adapters=adapters,
        shots=SHOTS,
        seeds=seed_count,
        equal_labels=True,
        out=output_directory,
        progress=False,
    )
    if leaderboard.failures:
        sys.exit(str(leaderboard.failures))
    return leaderboard.to_frame()


def format_markdown_table(header, table_rows):
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    lines = []
    for row in [header, alignments, *table_rows]:
        cells = [f"{value:.1f}" if isinstance(value, float) else str(value) for value in row]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--datasets", nargs="+", default=DATASET_NAMES)
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "siglip"])
    options = parser.parse_args()
    frames = []
    for backbone, dataset_name in product(options.backbones, options.datasets):
        run_directory = options.output_directory / f"{dataset_name}-{backbone}"
        adapters = ["auto", *ABLATIONS, create_skewed_spec(dataset_name, backbone), "gda"]
        frames.append(run_adapters(run_directory, dataset_name, backbone, adapters, options.seeds))
    accuracies = 100 * pd.concat(frames).pivot_table("balanced_accuracy", "adapter", "shots")
    accuracies["Mean"] = accuracies.mean(axis=1)
    accuracies = accuracies.sort_values("Mean", ascending=False, kind="stable")
    table_rows = [[f"`{name}`", *scores] for name, scores in accuracies.iterrows()]
    print(format_markdown_table(["Shots", *SHOTS, "Mean"], table_rows), end="")


if __name__ == "__main__":
    main()
