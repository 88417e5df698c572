"""The PixelHop++ tree of channel-wise Saab transforms: 3 x 3 windows, stride 1, no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlbench import ConfigError, Floats, Ints, parallel_map

from . import kernels

_PATCH_PIXEL_COUNT = 9
_DC_KERNEL = np.full(_PATCH_PIXEL_COUNT, 1 / 3)
# An eigenvector's sign is arbitrary, but max pooling depends on it. Each AC kernel is oriented to
# have a nonnegative dot product with this vector.
_SIGN_REFERENCE = 2.0 ** np.arange(_PATCH_PIXEL_COUNT)
# The rows are an orthonormal basis of the zero-mean patches, which contain all AC kernels.
_AC_BASIS = np.linalg.svd(_DC_KERNEL[None]).Vh[1:]

type GrayscaleImage = NDArray[np.uint8]
"""Pixel values with shape (H, W)."""


@dataclass(frozen=True, eq=False)
class SaabLevel:
    """The C retained channels of one tree level, ordered by parent and then by kernel.

    The field names are keys of the stored backbone state.
    """

    parents: Ints
    """Index of each channel's input in the previous level, with shape (C,)."""
    kernels: Floats
    """Flattened kernels of unit norm, with shape (C, 9)."""
    offsets: Floats
    """Biases that subtract the response to the mean residual patch, with shape (C,)."""
    energies: Floats
    """Each channel's explained variance ratio times its parent's energy, with shape (C,)."""

    def transform(self, maps: Floats) -> Floats:
        """Return the (C, H - 2, W - 2) responses to the float32 (parents, H, W) `maps`."""
        responses: Floats = kernels.apply_filters(maps, self.parents, self.kernels, self.offsets)
        return responses


def apply_tree(levels: Sequence[SaabLevel], image: GrayscaleImage) -> list[Floats]:
    """Return `image` scaled to [0, 1] with shape (1, H, W), then each level's max-pooled output."""
    level_maps: list[Floats] = [np.asarray(image)[None] / np.float32(255)]
    for level in levels:
        level_maps.append(kernels.apply_max_pooling(level.transform(level_maps[-1])))
    return level_maps


def fit_tree(
    images: Iterable[GrayscaleImage], depth: int, threshold: float, thread_count: int = 1
) -> list[SaabLevel]:
    """Fit a tree of Saab transforms from patch moments, without storing any patches.

    Args:
        images: Training images. They are iterated once per level.
        depth: Maximum number of levels.
        threshold: Minimum energy of a retained channel.
        thread_count: Number of worker threads.

    Returns:
        The levels that precede the first one without a retained channel.

    Raises:
        ConfigError: If no channel of the first level reaches `threshold`.
    """
    levels: list[SaabLevel] = []

    def compute_moments(image: GrayscaleImage) -> Floats:
        image_moments: Floats = kernels.compute_patch_moments(apply_tree(levels, image)[-1])
        return image_moments

    parent_energies: Floats = np.ones(1)
    for _ in range(depth):
        moments = np.asarray(sum(parallel_map(compute_moments, images, thread_count)))
        level = _fit_level(moments, parent_energies, threshold)
        if len(level.energies) == 0:
            break
        levels.append(level)
        parent_energies = level.energies
    if not levels:
        raise ConfigError(
            f"No PixelHop++ channel reaches the energy threshold={threshold:g}. Expected at "
            "least one channel. Decrease 'threshold', and check that the training images are not "
            "blank."
        )
    return levels


def _fit_level(moments: Floats, parent_energies: Floats, threshold: float) -> SaabLevel:
    """Fit one Saab transform per parent channel from the (parents, 10, 10) patch `moments`."""
    patch_count = moments[0, -1, -1]
    mean_moments = moments / patch_count
    mean_patch = mean_moments[:, -1, :-1]
    covariance = mean_moments[:, :-1, :-1] - mean_patch[:, :, None] * mean_patch[:, None, :]

    ac_variances, eigenvectors = np.linalg.eigh(_AC_BASIS @ covariance @ _AC_BASIS.T)
    ac_kernels = eigenvectors.transpose(0, 2, 1)[:, ::-1] @ _AC_BASIS
    ac_kernels *= np.where(ac_kernels @ _SIGN_REFERENCE < 0, -1, 1)[..., None]
    dc_kernels = np.broadcast_to(_DC_KERNEL, (len(ac_kernels), 1, _PATCH_PIXEL_COUNT))
    filters = np.concatenate([dc_kernels, ac_kernels], axis=1)

    # The reference implementation applies Bessel's correction to the AC variances only.
    ac_variances *= patch_count / (patch_count - 1)
    variances = np.column_stack([covariance @ _DC_KERNEL @ _DC_KERNEL, ac_variances[:, ::-1]])
    total_variance = variances.sum(axis=1, keepdims=True)
    variance_ratios = np.divide(
        variances, total_variance, out=np.zeros_like(variances), where=total_variance > 1e-12
    )
    energies = variance_ratios * parent_energies[:, None]
    mean_residual = mean_patch - mean_patch.mean(axis=1, keepdims=True)
    offsets = -np.einsum("pkd,pd->pk", filters, mean_residual)

    is_retained = energies >= threshold
    parent_indices, _ = is_retained.nonzero()
    return SaabLevel(
        parents=np.ascontiguousarray(parent_indices),
        kernels=filters[is_retained].astype(np.float32),
        offsets=offsets[is_retained].astype(np.float32),
        energies=energies[is_retained],
    )
