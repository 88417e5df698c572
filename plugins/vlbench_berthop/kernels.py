"""Numba kernels for PixelHop++. Each processes the maps of one image, which fit in CPU cache."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from vlbench import Floats, Ints

_jit: Callable[[Callable[..., Floats]], Any] = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nnan", "nsz"}
)


@_jit
def apply_filters(maps: Floats, parents: Ints, kernels: Floats, offsets: Floats) -> Floats:
    """Cross-correlate each 3 x 3 kernel with its parent channel, and add its offset.

    Args:
        maps: Input feature maps, with shape (parent channels, H, W).
        parents: Index into `maps` of each output channel, with shape (C,).
        kernels: Flattened kernels, with shape (C, 9).
        offsets: Bias of each output channel, with shape (C,).

    Returns:
        The responses, with shape (C, H - 2, W - 2).
    """
    _, height, width = maps.shape
    responses = np.empty((len(parents), height - 2, width - 2), np.float32)
    for channel in range(len(parents)):
        k0, k1, k2, k3, k4, k5, k6, k7, k8 = kernels[channel]
        parent_map = maps[parents[channel]]
        offset = offsets[channel]
        for y in range(height - 2):
            top_row, mid_row, bottom_row = parent_map[y], parent_map[y + 1], parent_map[y + 2]
            output_row = responses[channel, y]
            for x in range(width - 2):
                output_row[x] = (
                    (k0 * top_row[x] + k1 * top_row[x + 1] + k2 * top_row[x + 2])
                    + (k3 * mid_row[x] + k4 * mid_row[x + 1] + k5 * mid_row[x + 2])
                    + (k6 * bottom_row[x] + k7 * bottom_row[x + 1] + k8 * bottom_row[x + 2])
                    + offset
                )
    return responses


@_jit
def apply_max_pooling(maps: Floats) -> Floats:
    """Apply 2 x 2 max pooling to (C, H, W) `maps`, discarding an odd last row or column."""
    channel_count, height, width = maps.shape
    pooled = np.empty((channel_count, height // 2, width // 2), np.float32)
    for channel in range(channel_count):
        for y in range(height // 2):
            top_row, bottom_row = maps[channel, 2 * y], maps[channel, 2 * y + 1]
            output_row = pooled[channel, y]
            for x in range(width // 2):
                output_row[x] = max(
                    max(top_row[2 * x], top_row[2 * x + 1]),
                    max(bottom_row[2 * x], bottom_row[2 * x + 1]),
                )
    return pooled


@_jit
def compute_patch_moments(maps: Floats) -> Floats:
    """Sum the outer product of (p, 1) with itself over the 3 x 3 patches p of `maps`.

    The sums use float64, because the lowest-variance retained kernel explains only 1/20,000 of
    the variance.

    Args:
        maps: Feature maps, with shape (C, H, W).

    Returns:
        One sum per channel, with shape (C, 10, 10).
    """
    channel_count, height, width = maps.shape
    moments = np.empty((channel_count, 10, 10))
    patches = np.ones((10, width - 2))
    for channel in range(channel_count):
        sums = np.zeros((10, 10))
        for y in range(height - 2):
            for i in range(9):
                source_row = maps[channel, y + i // 3, i % 3 :]
                target_row = patches[i]
                for x in range(width - 2):
                    target_row[x] = source_row[x]
            # Five independent accumulators reuse each load and hide the latency of addition.
            for i in range(10):
                for j in range(0, i + 1, 5):
                    sum0 = sum1 = sum2 = sum3 = sum4 = 0.0
                    for x in range(width - 2):
                        value = patches[i, x]
                        sum0 += value * patches[j, x]
                        sum1 += value * patches[j + 1, x]
                        sum2 += value * patches[j + 2, x]
                        sum3 += value * patches[j + 3, x]
                        sum4 += value * patches[j + 4, x]
                    for offset, row_sum in enumerate((sum0, sum1, sum2, sum3, sum4)):
                        sums[i, j + offset] += row_sum
        moments[channel] = np.tril(sums) + np.tril(sums, -1).T
    return moments
