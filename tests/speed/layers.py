"""Time the overhead of intermediate layers in encoding, and 50 episodes of `auto` that use them.

    python -m tests.speed.layers [BACKBONE ...]

Both are CPU times on one thread. The episodes are a complete `vlbench run` on nih5_128 in a new
process, with cached features. The images are read from VLBENCH_TEST_DATA.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.speed.common import time_command
from vlbench import Runtime
from vlbench.planning.method_grid import build_single_backbone
from vlbench.registry.component_config import parse_component_configs
from vlbench.registry.discovery import Registry
from vlbench.testing.synthetic_data import create_images

PAIR_COUNT = 30
SHOTS = (1, 2, 4, 8, 16)
SEED_COUNT = 10


def measure_encoding_overhead(backbone_name):
    """Return the median relative overhead of layers, over pairs of calls in alternating order."""
    backbone_configs = parse_component_configs(backbone_name)
    runtime = Runtime("cpu", threads=1)
    backbone = build_single_backbone(Registry(()), backbone_configs, runtime).component
    images = [backbone.prepare(image) for image in create_images(2)]

    def time_encoding(feature_type):
        start_time = time.process_time()
        backbone.encode_kinds(images, ["pooled", feature_type])
        return time.process_time() - start_time

    time_encoding("layers")  # Warmup.
    time_ratios = []
    for call_order in [("pooled", "layers"), ("layers", "pooled")] * (PAIR_COUNT // 2):
        seconds = {feature_type: time_encoding(feature_type) for feature_type in call_order}
        time_ratios.append(seconds["layers"] / seconds["pooled"])
    return statistics.median(time_ratios) - 1


def get_subprocess_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_episodes(backbone_name, seed_count):
    """Return the CPU seconds and wall seconds of a run of `auto` into an empty directory."""
    manifest_path = Path(os.environ["VLBENCH_TEST_DATA"], "nih5_128", "manifest.csv")
    arguments = ["--dataset", manifest_path, "--backbone", backbone_name, "--adapter", "auto"]
    arguments += ["--shots", ",".join(map(str, SHOTS)), "--seeds", seed_count, "--threads", 1]
    with tempfile.TemporaryDirectory() as output_directory:
        initial_cpu_seconds = get_subprocess_cpu_seconds()
        wall_seconds, _ = time_command("run", *arguments, "--out", output_directory)
    return get_subprocess_cpu_seconds() - initial_cpu_seconds, wall_seconds


def main():
    for backbone_name in sys.argv[1:] or ["dinov2", "siglip"]:
        time_episodes(backbone_name, seed_count=1)  # Cache the features.
        cpu_seconds, wall_seconds = time_episodes(backbone_name, SEED_COUNT)
        print(
            f"{backbone_name}: {len(SHOTS) * SEED_COUNT} episodes take {cpu_seconds:.1f} s of CPU "
            f"time ({wall_seconds:.1f} s of wall time)."
        )
        overhead = measure_encoding_overhead(backbone_name)
        print(f"{backbone_name}: intermediate layers add {overhead:.1%} to the encoding time.")


if __name__ == "__main__":
    main()
