"""Time `vlbench.encode` for MedCLIP and KAD against a PyTorch loop with batch size 32.

    python -m tests.speed.medclip_kad [IMAGE_COUNT]

Both timings start from the image files and the checkpoint on disk, with the libraries already
imported. The checkpoint hash, which vlbench computes once per file, is already cached. The baseline
runs the same modules: the Swin of transformers and the ResNets of torchvision. The weights are
synthetic, and the images are noise.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import vlbench
from tests.plugins.oracles import create_temporary_checkpoint
from vlbench_kad.backbone import Kad
from vlbench_medclip.backbone import MedClip

ORACLE_NAMES = {"medclip": "medclip-vit", "medclip-resnet": "medclip-resnet", "kad": "kad-224"}
BASELINE_BATCH_SIZE = 32


def write_images(image_directory, image_count):
    """Write noise images into two class directories, and return their paths."""
    rng = np.random.default_rng(0)
    image_paths = [
        image_directory / f"class{index % 2}" / f"{index}.jpg" for index in range(image_count)
    ]
    for image_path in image_paths:
        image_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (320, 390), np.uint8)).save(image_path)
    return image_paths


def measure_baseline(backbone_name, checkpoint_path, image_paths):
    """Return the seconds that a PyTorch loop takes to load the model and encode the images."""
    if backbone_name == "kad":
        backbone = Kad(weights=checkpoint_path)
    else:
        variant = "resnet" if backbone_name == "medclip-resnet" else "vit"
        backbone = MedClip(variant, checkpoint_path)
    start_time = time.perf_counter()
    model = backbone.build().eval()
    with torch.inference_mode():
        for start in range(0, len(image_paths), BASELINE_BATCH_SIZE):
            batch_paths = image_paths[start : start + BASELINE_BATCH_SIZE]
            batch = np.stack([backbone.prepare(Image.open(path)) for path in batch_paths])
            backbone.forward_images(model, torch.from_numpy(batch))
    return time.perf_counter() - start_time


def measure_vlbench(backbone_name, checkpoint_path, image_directory):
    """Return the seconds that `vlbench.encode` takes, excluding hashing the checkpoint."""
    vlbench.path_digest(checkpoint_path)
    start_time = time.perf_counter()
    vlbench.encode(
        dataset=str(image_directory),
        backbone=f"{backbone_name}:weights={checkpoint_path}",
        device="cpu",
        progress=False,
    )
    return time.perf_counter() - start_time


def measure(image_count=128):
    """Return (workload, baseline name, vlbench seconds, baseline seconds) for each backbone."""
    results = []
    with tempfile.TemporaryDirectory() as temporary_name:
        work_directory = Path(temporary_name)
        image_directory = work_directory / "images"
        image_paths = write_images(image_directory, image_count)
        for backbone_name, oracle_name in ORACLE_NAMES.items():
            checkpoint_path = work_directory / f"{backbone_name}.bin"
            cache_directory = work_directory / f"{backbone_name}-cache"
            with (
                create_temporary_checkpoint(oracle_name, checkpoint_path),
                mock.patch.dict(os.environ, VLBENCH_CACHE=str(cache_directory)),
            ):
                # Warm up the imports and the page cache.
                measure_baseline(backbone_name, checkpoint_path, image_paths[:1])
                baseline_seconds = measure_baseline(backbone_name, checkpoint_path, image_paths)
                vlbench_seconds = measure_vlbench(backbone_name, checkpoint_path, image_directory)
            workload = f"{backbone_name}: {image_count} files to features"
            baseline_name = f"PyTorch, batch {BASELINE_BATCH_SIZE}"
            results.append((workload, baseline_name, vlbench_seconds, baseline_seconds))
    return results


def main():
    results = measure(int(sys.argv[1])) if len(sys.argv) > 1 else measure()
    for workload, baseline_name, vlbench_seconds, baseline_seconds in results:
        print(
            f"{workload}: {vlbench_seconds:.1f} s; {baseline_name}: {baseline_seconds:.1f} s; "
            f"{baseline_seconds / vlbench_seconds:.2f}x"
        )


if __name__ == "__main__":
    main()
