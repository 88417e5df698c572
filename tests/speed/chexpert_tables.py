"""Time the CheXpert5x200 benchmarks with cached features, on substitute images and weights.

    python -m tests.speed.chexpert_tables DIRECTORY [--per-class N] [--ablations] [run options]

DIRECTORY receives the NIH images of VLBENCH_TEST_DATA in CheXpert's layout, synthetic weights
(1.2 GB), a cache and the results. The scores are meaningless and must not be published.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image, ImageOps

from tests.plugins.chexpert.dataset_factory import (
    CLASS_NAMES,
    create_record,
    get_image_name,
    write_table,
)

BENCHMARK_BACKBONES = {
    "chexpert5x200": ("medclip", "kad"),
    "chexpert5x200-prompts": ("medclip",),
    "chexpert5x200-shap": ("medclip",),
}
REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
# The same episodes with minimal training, which caches all features that the benchmarks need.
WARMUP_ARGUMENTS = [
    "--adapter=zero-shot",
    "--adapter=cross-modal:steps=100",
    "--selector=random",
]


def write_dataset(root, per_class):
    """Write JPEGs of CheXpert-small's typical size, padding small classes with flipped images."""
    source_directory = Path(os.environ["VLBENCH_TEST_DATA"], "nih5_128")
    with (source_directory / "manifest.csv").open(newline="") as file:
        manifest = list(csv.DictReader(file))
    records = []
    for finding in CLASS_NAMES:
        entries = [entry for entry in manifest if finding.endswith(entry["label"])]
        candidates = [(entry, is_flipped) for is_flipped in (False, True) for entry in entries]
        for entry, is_flipped in candidates[:per_class]:
            record = create_record(int(entry["patient_id"]), {finding: 1.0}, study=len(records) + 1)
            records.append(record)
            image = Image.open(source_directory / entry["path"]).resize((390, 320))
            if is_flipped:
                image = ImageOps.mirror(image)
            image_path = root / "train" / get_image_name(record["Path"])
            image_path.parent.mkdir(parents=True, exist_ok=True)
            image.save(image_path)
    write_table(root / "train.csv", records)


def create_synthetic_backbones(weights_directory):
    """Write synthetic checkpoints if they are missing, and return the `--backbone` values."""
    medclip_path = weights_directory / "pytorch_model.bin"
    kad_path = weights_directory / "best_valid.pt"
    for model_name, checkpoint_path in {"medclip-vit": medclip_path, "kad-224": kad_path}.items():
        if not checkpoint_path.exists():
            # Use a subprocess, since a child's peak memory starts at that of its parent.
            script_path = REFERENCE_DIRECTORY / "fill.py"
            manifest_path = REFERENCE_DIRECTORY / f"{model_name}.keys.json"
            subprocess.run(
                [sys.executable, script_path, manifest_path, checkpoint_path], check=True
            )
    return {
        "medclip": f"medclip:weights={medclip_path}",
        "kad": f"kad:weights={kad_path},tokenizer=google-bert/bert-base-uncased,"
        "check_vocabulary=false",
    }


def measure_run(title, output_directory, arguments):
    """Run `vlbench run` into an empty directory, and return a line with its time and memory."""
    shutil.rmtree(output_directory, ignore_errors=True)
    command = [sys.executable, "-m", "vlbench", "run", *arguments, "--out", str(output_directory)]
    start_time = time.perf_counter()
    _, exit_status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    wall_seconds = time.perf_counter() - start_time
    if exit_status:
        sys.exit(f"The run '{title}' failed with wait status {exit_status}.")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    peak_bytes = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
    return (
        f"{title}: {wall_seconds:.0f} s, {cpu_seconds:.0f} s of CPU time, "
        f"{peak_bytes / 1e9:.2f} GB peak memory"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--per-class", type=int, default=200)
    parser.add_argument("--ablations", action="store_true", help="also run Tables 4 and 5")
    options, extra_arguments = parser.parse_known_args()
    work_directory = options.directory.resolve()
    data_root = work_directory / f"5x{options.per_class}" / "CheXpert-v1.0-small"
    if not (data_root / "train.csv").exists():
        write_dataset(data_root, options.per_class)
    backbones = create_synthetic_backbones(work_directory / "weights")
    os.environ["VLBENCH_CACHE"] = str(work_directory / "cache")

    def build_arguments(benchmark):
        dataset = f"chexpert5x200:per_class={options.per_class}"
        arguments = [benchmark, "--dataset", dataset, "--data", str(data_root)]
        for backbone_name in BENCHMARK_BACKBONES[benchmark]:
            arguments += ["--backbone", backbones[backbone_name]]
        return arguments + extra_arguments

    output_root = work_directory / "out"
    warmup_arguments = build_arguments("chexpert5x200") + WARMUP_ARGUMENTS
    summaries = [measure_run("encoding", output_root / "encoding", warmup_arguments)]
    benchmarks = list(BENCHMARK_BACKBONES) if options.ablations else ["chexpert5x200"]
    for benchmark in benchmarks:
        summaries.append(
            measure_run(benchmark, output_root / benchmark, build_arguments(benchmark))
        )
    print("\n".join(summaries))


if __name__ == "__main__":
    main()
