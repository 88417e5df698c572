"""Compare the balanced accuracy of `auto` in int8 and float32, on the same episodes.

    python -m tests.accuracy.int8 OUTPUT_DIRECTORY [BACKBONE [DATASET ...]]

OUTPUT_DIRECTORY stores a leaderboard for each dataset and precision, so a second call resumes. Each
score is a mean over 1 to 16 shots and 10 seeds. The images are read from VLBENCH_TEST_DATA.
"""

import sys
from pathlib import Path

import numpy as np

import vlbench
from tests.accuracy.adapters import DATASET_NAMES, SHOTS, get_manifest_path

SEED_COUNT = 10


def compute_balanced_accuracy(output_directory, backbone, dataset_name, precision):
    """Run `auto`, and return its mean balanced accuracy in percent."""
    leaderboard = vlbench.run(
        dataset=get_manifest_path(dataset_name),
        backbones=backbone,
        adapters="auto",
        shots=SHOTS,
        seeds=SEED_COUNT,
        precision=precision,
        device="cpu",
        out=Path(output_directory, f"{backbone}-{dataset_name}-{precision}"),
    )
    assert not leaderboard.failures, leaderboard.failures
    return 100 * leaderboard.to_frame().balanced_accuracy.mean()


def print_table_row(row_name, float32_score, int8_score):
    difference = int8_score - float32_score
    print(
        f"| {row_name} | {float32_score:.2f} | {int8_score:.2f} | {difference:+.2f} |", flush=True
    )


def main(output_directory, backbone="siglip", *dataset_names):
    if vlbench.Runtime("cpu", "int8").resolved().precision != "int8":
        sys.exit("This CPU does not support precision='int8'. Use an x86 CPU with AVX2 or newer.")
    print("| Dataset | float32 | int8 | Change |\n| --- | --: | --: | --: |")
    float32_scores = []
    int8_scores = []
    for dataset_name in dataset_names or DATASET_NAMES:
        float32_score, int8_score = (
            compute_balanced_accuracy(output_directory, backbone, dataset_name, precision)
            for precision in ("float32", "int8")
        )
        print_table_row(dataset_name, float32_score, int8_score)
        float32_scores.append(float32_score)
        int8_scores.append(int8_score)
    print_table_row("Mean", np.mean(float32_scores), np.mean(int8_scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
