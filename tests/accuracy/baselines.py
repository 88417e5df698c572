"""Compare the default `logistic-regression` with a cross-validated scikit-learn pipeline.

    python -m tests.accuracy.baselines OUTPUT_DIRECTORY [--seeds 5]

Both are fitted on the same episodes of the five datasets in leaderboards/five-sets, and scored on
their test sets, so do not use this script to select a default. It prints the AUC differences in
percentage points, and the CPU time of 50 episodes. It fails if the mean difference is below -0.5,
if any is below -2, or if the episodes take more than 5 s.

OUTPUT_DIRECTORY stores the results, so a second call resumes. The images are read from
VLBENCH_TEST_DATA.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import vlbench
from tests.accuracy.adapters import DATASET_NAMES, format_markdown_table, get_manifest_path
from tests.plugins.adapters.adapter_factory import create_adapter
from tests.plugins.adapters.scikit_learn_pipeline import fit_pipeline
from tests.plugins.adapters.synthetic import SyntheticTask

MIN_MEAN_DIFFERENCE = -0.5
MIN_DIFFERENCE = -2
MAX_SECONDS = 5


@dataclass(frozen=True, eq=False)
class PipelinePredictor(vlbench.Predictor):
    pipeline: object

    def predict(self, inputs):
        return self.pipeline.predict_proba(inputs.pooled.astype(np.float64))


class PipelineAdapter(vlbench.Adapter):
    def fit(self, episode):
        return PipelinePredictor(fit_pipeline(episode.train.pooled, episode.train.labels))


def compute_auc_differences(dataset_name, backbone, options):
    """Return the adapter's AUC minus the pipeline's at each shot count, in percentage points."""
    differences = {}
    for shots, seed_count in {4: options.seeds, 16: options.seeds, "all": 1}.items():
        leaderboard = vlbench.run(
            dataset=get_manifest_path(dataset_name),
            backbones=backbone,
            adapters=["logistic-regression", vlbench.Spec("scikit-learn", PipelineAdapter())],
            shots=shots,
            seeds=seed_count,
            baseline="none",
            out=options.output_directory / f"{dataset_name}-{backbone}-{shots}",
            progress=False,
        )
        if leaderboard.failures:
            sys.exit(str(leaderboard.failures))
        results = leaderboard.to_frame()
        is_adapter = results.adapter == "logistic-regression"
        difference = results.auc[is_adapter].item() - results.auc[~is_adapter].item()
        differences[shots] = 100 * difference
    return differences


def measure_cpu_seconds():
    """Return the CPU time of 50 episodes of 8 classes, with 16 + 4 images per class."""
    task = SyntheticTask(class_count=8, feature_dim=768, signal=0.15)
    episodes = [task.sample_episode(20) for _ in range(50)]
    start_time = time.process_time()
    list(create_adapter("logistic-regression").fit_many(episodes))
    return time.process_time() - start_time


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--datasets", nargs="+", default=DATASET_NAMES)
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "resnet50"])
    options = parser.parse_args()
    differences = pd.DataFrame(
        {
            f"{backbone}, {dataset_name}": compute_auc_differences(dataset_name, backbone, options)
            for backbone, dataset_name in product(options.backbones, options.datasets)
        }
    ).T
    table_rows = [[name, *row] for name, row in differences.iterrows()]
    print(format_markdown_table(["Shots", *differences.columns], table_rows))
    mean_difference, min_difference = differences.mean(axis=None), differences.min(axis=None)
    seconds = measure_cpu_seconds()
    print(f"Mean difference: {mean_difference:+.2f}. Lowest: {min_difference:+.2f}.")
    print(f"CPU time of 50 episodes: {seconds:.1f} s.")
    sys.exit(
        int(
            mean_difference < MIN_MEAN_DIFFERENCE
            or min_difference < MIN_DIFFERENCE
            or seconds > MAX_SECONDS
        )
    )


if __name__ == "__main__":
    main()
