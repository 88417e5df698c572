"""Time the adapters on nih5_128 with cached SigLIP features: 5 shot counts x 10 seeds.

    python -m tests.speed.adapters [SEEDS]

vlbench is timed as a complete `vlbench run` in a new process, with an empty output directory. The
baseline is the autograd reference implementations: only fitting and prediction are timed, on one
synthetic episode per shot count, and then extrapolated. The images are read from
VLBENCH_TEST_DATA, and are encoded first if they are not cached.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import vlbench
from tests.plugins.adapters.adapter_factory import PUBLISHED_ADAPTERS, TUNABLE_ADAPTERS
from tests.plugins.adapters.reference_implementations import REFERENCE_IMPLEMENTATIONS
from tests.plugins.adapters.synthetic import SyntheticTask
from tests.speed.common import print_measurements

SHOTS = (1, 2, 4, 8, 16)

REDUCED_SEARCHES = {
    "clip-adapter": ({"epochs": 15}, 300 / 15),
    "taskres": ({"epochs": 30}, 300 / 30),
    "tip-adapter": ({"steps": 40}, (200 / 40) ** 2),
}
"""Parameters that shorten a reference search, and the factor that extrapolates its run time."""


def time_cli_run(manifest_path, adapter_names, seed_count):
    """Return the seconds of one `vlbench run`. As in the baseline, tunable adapters search."""
    command = [sys.executable, "-m", "vlbench", "run"]
    command += ["--dataset", manifest_path, "--backbone", "siglip"]
    command += ["--shots", ",".join(map(str, SHOTS)), "--seeds", str(seed_count)]
    for name in adapter_names:
        command += ["--adapter", f"{name}:search=true" if name in TUNABLE_ADAPTERS else name]
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        subprocess.run([*command, "--out", output_directory], check=True, capture_output=True)
        return time.perf_counter() - start_time


def time_reference(adapter_name):
    """Return the reference implementation's estimated seconds for one episode per shot count."""
    task = SyntheticTask(feature_dim=768, signal=0.05, text_correlation=0.1)
    queries = task.sample_examples(95).pooled
    params, extrapolation_factor = REDUCED_SEARCHES.get(adapter_name, ({}, 1))
    episodes = [task.sample_episode(shots, min(shots, 4), logit_scale=117.0) for shots in SHOTS]
    start_time = time.perf_counter()
    for episode in episodes:
        REFERENCE_IMPLEMENTATIONS[adapter_name](episode, queries, **params)
    return extrapolation_factor * (time.perf_counter() - start_time)


def measure_adapters(seed_count=10):
    manifest_path = Path(os.environ["VLBENCH_TEST_DATA"], "nih5_128", "manifest.csv")
    vlbench.encode(manifest_path, "siglip", progress=False)
    time_cli_run(manifest_path, ["ss-text-plus"], 1)  # Cache the prompt features.
    time_reference("wise-ft")  # torch.optim imports modules on first use.
    baseline_seconds = seed_count * sum(map(time_reference, PUBLISHED_ADAPTERS))
    episode_count = len(SHOTS) * seed_count
    measurements = [
        (
            f"12 published adapters and auto, {episode_count} episodes each",
            "Autograd reference, without auto",
            time_cli_run(manifest_path, [*PUBLISHED_ADAPTERS, "auto"], seed_count),
            baseline_seconds,
        )
    ]
    for name in ("auto", "logistic-regression"):
        seconds = time_cli_run(manifest_path, [name], seed_count)
        measurements.append((f"{name}, {episode_count} episodes", "", seconds, 0))
    return measurements


if __name__ == "__main__":
    print_measurements(measure_adapters(*map(int, sys.argv[1:])))
