"""Select each published adapter's `search` default, and the best adapters, without test images.

    python -m tests.accuracy.published_adapters OUTPUT_DIRECTORY [--seeds 5]

The training set of each dataset in leaderboards/five-sets is split again by patient, and 30% of it
is held out for evaluation. The metric is mean AUC over datasets, 1, 4 and 16 shots, and seeds:

1. An adapter defaults to `search=true` only if that outperforms training on the validation images,
   averaged over the backbones in SELECTION_BACKBONES that it supports.
2. With those defaults, the two best adapters for each backbone are included in the suite.

This prints the tables in docs/adapters.md. OUTPUT_DIRECTORY stores the results, so a second call
resumes. The images are read from VLBENCH_TEST_DATA.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import vlbench
from tests.accuracy.adapters import DATASET_NAMES, format_markdown_table, get_manifest_path
from tests.plugins.adapters.adapter_factory import (
    PUBLISHED_ADAPTERS,
    TEXT_OPTIONAL_ADAPTERS,
    TUNABLE_ADAPTERS,
)
from vlbench.data.grouping import group_samples
from vlbench.data.sample_table import build_sample_table
from vlbench.planning.dataset_resolution import resolve_dataset
from vlbench.registry.component_config import ComponentConfig
from vlbench.registry.discovery import Registry
from vlbench.splits.hold_out import create_split

SELECTION_BACKBONES = ("siglip", "dinov2", "resnet50")
BACKBONES = (*SELECTION_BACKBONES, "siglip2")
TEXT_BACKBONES = ("siglip", "siglip2")
ADAPTERS = (*PUBLISHED_ADAPTERS, "label-spreading")
SUITE_ADAPTER_COUNT = 2


def write_training_manifest(dataset_name, output_directory):
    """Write a manifest of the suite's training set for `dataset_name`, and return its path."""
    dataset = resolve_dataset(Registry(), ComponentConfig(str(get_manifest_path(dataset_name))))
    sample_table = build_sample_table(dataset.load_task(), threads=1)
    grouping = group_samples(sample_table)
    records = []
    for index in create_split(sample_table, grouping).train:
        sample = sample_table.samples[index]
        records.append((sample.image, *sample.labels, f"p{grouping.group_ids[index]}"))
    manifest_path = output_directory / "data" / dataset_name / "manifest.csv"
    manifest_path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(records, columns=["path", "label", "patient_id"])
    frame.to_csv(manifest_path, index=False)
    return manifest_path


def compute_mean_aucs(manifest_paths, backbone, adapter_names, search, options):
    """Compute the mean AUC in percent of each adapter that supports `backbone`."""
    if backbone not in TEXT_BACKBONES:
        adapter_names = [name for name in adapter_names if name in TEXT_OPTIONAL_ADAPTERS]
    if not adapter_names:
        return {}
    leaderboard = vlbench.run(
        datasets=manifest_paths,
        backbones=backbone,
        adapters=[
            f"{name}:search={search}" if name in TUNABLE_ADAPTERS else name
            for name in adapter_names
        ],
        shots=(1, 4, 16),
        seeds=options.seeds,
        test_fraction=0.3,
        out=options.output_directory / f"{backbone}-search-{search}",
        progress=False,
    )
    if leaderboard.failures:
        sys.exit(str(leaderboard.failures))
    results = leaderboard.to_frame()
    mean_aucs = 100 * results.auc.groupby(results.adapter.str.partition(":")[0]).mean()
    return dict(mean_aucs[list(adapter_names)])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    manifest_paths = [
        write_training_manifest(name, options.output_directory) for name in DATASET_NAMES
    ]

    def compute_auc_table(backbones, adapter_names, search):
        """Return a data frame with one row per adapter and one column per backbone."""
        return pd.DataFrame(
            {
                backbone: compute_mean_aucs(
                    manifest_paths, backbone, adapter_names, search, options
                )
                for backbone in backbones
            }
        )

    fixed_aucs = compute_auc_table(SELECTION_BACKBONES, ADAPTERS, "false").mean(axis=1)
    tuned_aucs = compute_auc_table(SELECTION_BACKBONES, TUNABLE_ADAPTERS, "true").mean(axis=1)
    tuned_names = [name for name in TUNABLE_ADAPTERS if tuned_aucs[name] > fixed_aucs[name]]
    table_rows = [
        [
            f"`{name}`",
            tuned_aucs[name],
            fixed_aucs[name],
            "`true`" if name in tuned_names else "`false`",
        ]
        for name in TUNABLE_ADAPTERS
    ]
    header = ["Adapter", "`search=true`", "`search=false`", "Default"]
    print(format_markdown_table(header, table_rows), flush=True)

    fixed_names = [name for name in ADAPTERS if name not in tuned_names]
    aucs = compute_auc_table(BACKBONES, tuned_names, "true")
    aucs = aucs.combine_first(compute_auc_table(BACKBONES, fixed_names, "false"))
    aucs = aucs.sort_values(BACKBONES[0], ascending=False)[list(BACKBONES)]
    cells = aucs.map(lambda auc: f"{auc:.1f}", na_action="ignore")
    is_in_suite = aucs.rank(ascending=False) <= SUITE_ADAPTER_COUNT
    cells = cells.mask(is_in_suite, "**" + cells + "**").fillna("")
    table_rows = [[f"`{name}`", *row] for name, row in cells.iterrows()]
    print(format_markdown_table(["Adapter", *BACKBONES], table_rows), end="")


if __name__ == "__main__":
    main()
