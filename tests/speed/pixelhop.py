"""Time PixelHop++ on the X-rays in VLBENCH_TEST_DATA, against a NumPy reference implementation.

    python -m tests.speed.pixelhop [IMAGES]

The first timing is per image, for fitting three levels and transforming. The second covers the
full backbone with PCA: it encodes IMAGES shifted crops (3,684 by default) after fitting on 79% of
them, as on OpenI. It has no baseline, because the reference would require tens of gigabytes.
Image decoding is excluded.
"""

import os
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.speed.common import time_call
from vlbench import Runtime, parallel_map, read_image
from vlbench_berthop.pixelhop import PixelHop
from vlbench_berthop.saab import apply_tree, fit_tree

ENERGY_THRESHOLD = 5e-5
REFERENCE_IMAGE_COUNT = 32


def load_xray_crops(image_count):
    image_directory = Path(os.environ["VLBENCH_TEST_DATA"], "nih5_256", "images")
    image_paths = sorted(image_directory.glob("*/*.png"))
    source_images = [read_image(path) for path in image_paths[:image_count]]
    crop_offsets = np.random.default_rng(0).integers(0, 24, (image_count, 2)).tolist()
    return [
        PixelHop().prepare(source_images[i % len(source_images)].crop((x, y, x + 232, y + 232)))
        for i, (x, y) in enumerate(crop_offsets)
    ]


def compute_reference_maps(images):
    """Return each level's pooled (channels, N, H, W) maps, materializing a channel's patches."""
    channels = [(np.stack(images) / 255, 1.0)]
    level_maps = []
    for _ in range(3):
        child_channels = []
        for maps, parent_energy in channels:
            windows = sliding_window_view(maps, (3, 3), axis=(1, 2))
            patches = windows.reshape(-1, 9)
            residuals = patches - patches.mean(axis=1, keepdims=True)
            ac_variances, eigenvectors = np.linalg.eigh(np.cov(residuals.T))
            ac_kernels = eigenvectors.T[:0:-1]
            ac_kernels = ac_kernels * np.sign(ac_kernels @ 2.0 ** np.arange(9))[:, None]
            variances = np.r_[(patches.sum(axis=1) / 3).var(), ac_variances[:0:-1]]
            energies = parent_energy * variances / variances.sum()
            is_retained = energies >= ENERGY_THRESHOLD
            kernels = np.vstack([np.full(9, 1 / 3), ac_kernels])[is_retained]
            responses = kernels @ (patches - residuals.mean(axis=0)).T
            image_count, height, width = windows.shape[:3]
            blocks = responses.reshape(-1, image_count, height // 2, 2, width // 2, 2)
            child_channels += zip(blocks.max(axis=(3, 5)), energies[is_retained], strict=True)
        channels = child_channels
        level_maps.append(np.stack([maps for maps, _ in channels]))
    return level_maps


def compute_plugin_maps(images):
    thread_count = Runtime().threads
    levels = fit_tree(images, 3, ENERGY_THRESHOLD, thread_count)
    return list(parallel_map(partial(apply_tree, levels), images, thread_count))


def run_backbone(images):
    backbone = PixelHop()
    backbone.restore(backbone.fit(images[: round(len(images) * 2912 / 3684)]))
    for start in range(0, len(images), 32):
        backbone.encode_images(images[start : start + 32], tokens=True)


def measure(image_count=3684):
    images = load_xray_crops(image_count)
    subset = images[:REFERENCE_IMAGE_COUNT]
    compute_plugin_maps(subset[:2])  # Compiles the kernels.
    backbone_seconds, _ = time_call(run_backbone, images)
    peak_gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    plugin_seconds, maps_by_image = time_call(compute_plugin_maps, subset)
    reference_seconds, maps_by_level = time_call(compute_reference_maps, subset)
    np.testing.assert_allclose(maps_by_image[0][-1], maps_by_level[-1][:, 0], atol=1e-3)
    return [
        (
            "PixelHop++, fit and transform, per image",
            "NumPy reference",
            plugin_seconds / len(subset),
            reference_seconds / len(subset),
        ),
        (
            f"PixelHop++ with PCA, {image_count:,} images, peak {peak_gibibytes:.1f} GiB",
            "none",
            backbone_seconds,
            float("nan"),
        ),
    ]


if __name__ == "__main__":
    for workload, baseline_name, seconds, baseline_seconds in measure(*map(int, sys.argv[1:])):
        print(f"{workload}: {seconds:.4g} s; {baseline_name}: {baseline_seconds:.4g} s")
