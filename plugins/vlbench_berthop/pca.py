"""Streaming per-channel PCA, whose memory use is independent of the number of images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr

from vlbench import Floats, track

_ITERATION_COUNT = 5
_OVERSAMPLE_COUNT = 16
_MIN_VARIANCE_RATIO = 1e-6
"""Components below this fraction of the first component's variance are rounding error."""


@dataclass(frozen=True, eq=False)
class ChannelPca:
    """An independent PCA for each of the C channels of one level, whose maps have P pixels.

    The field names are keys of the stored backbone state.
    """

    mean: Floats
    """Mean feature maps, with shape (C, 1, P)."""
    components: Floats
    """Principal axes by decreasing variance, with shape (C, P, k). Axes without variance are 0."""

    def transform(self, maps: Floats) -> Floats:
        """Project `maps` with shape (C, N, P) to scores with shape (N, C, k)."""
        scores: Floats = (maps - self.mean) @ self.components
        return scores.transpose(1, 0, 2)


def fit_channel_pcas(
    iter_batches: Callable[[], Iterable[Sequence[Floats]]], max_components: int
) -> list[ChannelPca]:
    """Fit one `ChannelPca` per level by seeded subspace iteration (Halko et al., 2011).

    The P x P covariance matrices are never materialized.

    Args:
        iter_batches: Returns an iterable over all images. Each batch holds one (C, batch size, P)
            array per level, which is modified in place.
        max_components: Maximum number of components per channel. The numbers of pixels and images
            also limit it.
    """
    means, image_count = _compute_means(iter_batches())
    component_count = min(max_components, image_count - 1)
    rng = np.random.default_rng(0)
    # After each iteration, `products` equals the scatter matrices times `bases`.
    products: list[Floats] = []
    for mean in means:
        channel_count, _, pixel_count = mean.shape
        subspace_size = min(component_count + _OVERSAMPLE_COUNT, pixel_count)
        shape = (channel_count, pixel_count, subspace_size)
        products.append(rng.standard_normal(shape, np.float32))
    bases = [np.empty_like(product) for product in products]
    for _ in track(range(_ITERATION_COUNT), "Fitting PCA for each PixelHop++ channel"):
        for basis, product in zip(bases, products, strict=True):
            for channel, vectors in enumerate(product):
                basis[channel] = _orthonormalize_columns(vectors)
            product.fill(0)
        for batch in iter_batches():
            for maps, mean, basis, product in zip(batch, means, bases, products, strict=True):
                maps -= mean
                for channel, centered_maps in enumerate(maps):
                    product[channel] += centered_maps.T @ (centered_maps @ basis[channel])
    return [
        ChannelPca(mean, _extract_components(basis, product, component_count))
        for mean, basis, product in zip(means, bases, products, strict=True)
    ]


def _compute_means(batches: Iterable[Sequence[Floats]]) -> tuple[list[Floats], int]:
    """Return the (C, 1, P) mean maps of each level in `batches`, and the image count."""
    level_sums: dict[int, Floats] = {}
    image_count = 0
    for batch in batches:
        image_count += batch[0].shape[1]
        for level_index, maps in enumerate(batch):
            batch_sum = maps.sum(axis=1, keepdims=True, dtype=float)
            level_sums[level_index] = level_sums.get(level_index, 0) + batch_sum
    means: list[Floats] = [(sums / image_count).astype(np.float32) for sums in level_sums.values()]
    return means, image_count


def _orthonormalize_columns(vectors: Floats) -> Floats:
    # `np.linalg.qr` would compute in float64.
    basis: Floats
    basis, _ = qr(vectors, mode="economic", check_finite=False)
    return basis


def _extract_components(basis: Floats, product: Floats, component_count: int) -> Floats:
    """Return the leading principal axes in the span of `basis`, by the Rayleigh-Ritz method.

    Args:
        basis: Orthonormal columns, with shape (C, P, subspace size).
        product: The scatter matrices times `basis`, with the same shape.
        component_count: Maximum number of axes per channel.
    """
    variances, rotations = np.linalg.eigh(basis.transpose(0, 2, 1) @ product)
    variances = variances[:, ::-1][:, :component_count]
    rotations = rotations[..., ::-1][..., :component_count]
    components: Floats = basis @ np.ascontiguousarray(rotations)
    signs = np.where(components.max(axis=1) >= -components.min(axis=1), 1, -1)
    has_variance = variances > _MIN_VARIANCE_RATIO * variances[:, :1]
    components *= np.where(has_variance, signs, 0)[:, None]
    return components
