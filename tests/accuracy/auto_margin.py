"""Measure the margin of `auto` over the best published adapter that has the same inputs.

    python -m tests.accuracy.auto_margin OUTPUT_DIRECTORY [--training-sets] [--seeds 5]

Every published adapter that the backbone supports runs with `features=layers`, on the same labeled
images as `auto`. The metric is mean AUC over five datasets, 1, 4 and 16 shots, and seeds. Use
`--training-sets` during development: it evaluates on 30% of each training set, and reads no test
image.

This prints the tables in docs/adapters.md. OUTPUT_DIRECTORY stores the results, so a second call
resumes. The images are read from VLBENCH_TEST_DATA.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import vlbench
from tests.accuracy.adapters import DATASET_NAMES, format_markdown_table, get_manifest_path
from tests.accuracy.published_adapters import TEXT_BACKBONES, write_training_manifest
from tests.plugins.adapters.adapter_factory import SPECS, TEXT_OPTIONAL_ADAPTERS

SHOTS = (1, 4, 16)
POOLED_BASELINE = "gda"
"""An adapter that also runs without `features=layers`, to show what the layers add."""


def list_published_adapters(backbone):
    names = SPECS if backbone in TEXT_BACKBONES else TEXT_OPTIONAL_ADAPTERS
    return [f"{name}:features=layers" for name in names if name != "auto"]


def compute_mean_aucs(backbone, directory, seed_count, dataset_options):
    """Compute the mean AUC in percent of each adapter, as a series."""
    leaderboard = vlbench.run(
        backbones=backbone,
        adapters=["auto", POOLED_BASELINE, *list_published_adapters(backbone)],
        shots=SHOTS,
        seeds=seed_count,
        equal_labels=True,
        out=directory,
        progress=False,
        **dataset_options,
    )
    if leaderboard.failures:
        sys.exit(str(leaderboard.failures))
    return 100 * leaderboard.to_frame().groupby("adapter").auc.mean()


def format_margin(interval):
    value, low, high = (100 * bound for bound in interval)
    return f"{value:+.2f} ({low:+.2f} to {high:+.2f})"


def build_margin_row(backbone, directory, mean_aucs):
    """Return the paired differences between `auto` and the best published adapter."""
    best_adapter = mean_aucs[list_published_adapters(backbone)].idxmax()
    comparison = vlbench.compare(directory, "auto", best_adapter)
    return [
        backbone,
        f"`{best_adapter}`",
        *(f"{100 * comparison.by_shots[shots].value:+.2f}" for shots in SHOTS),
        format_margin((comparison.difference, comparison.low, comparison.high)),
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--training-sets", action="store_true")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--datasets", nargs="+", default=DATASET_NAMES)
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "resnet50"])
    options = parser.parse_args()
    output_directory = options.output_directory
    if options.training_sets:
        output_directory /= "training-sets"
        paths = [write_training_manifest(name, output_directory) for name in options.datasets]
        dataset_options = {"datasets": paths, "test_fraction": 0.3}
    else:
        dataset_options = {"datasets": list(map(get_manifest_path, options.datasets))}

    aucs_by_backbone = {}
    margin_rows = []
    for backbone in options.backbones:
        directory = output_directory / backbone
        mean_aucs = compute_mean_aucs(backbone, directory, options.seeds, dataset_options)
        aucs_by_backbone[backbone] = mean_aucs
        margin_rows.append(build_margin_row(backbone, directory, mean_aucs))
    aucs = pd.DataFrame(aucs_by_backbone).sort_values(options.backbones[0], ascending=False)
    auc_rows = [[f"`{name}`", *row] for name, row in aucs.iterrows()]
    print(format_markdown_table(["Adapter", *options.backbones], auc_rows))
    shot_headers = [f"{shots}-shot" for shots in SHOTS]
    header = ["Backbone", "Best published adapter", *shot_headers, "Mean (95% CI)"]
    print(format_markdown_table(header, margin_rows), end="")


if __name__ == "__main__":
    main()
