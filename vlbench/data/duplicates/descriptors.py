"""Compact descriptors that retrieve an image's rotated, cropped and brightened duplicates."""

from typing import NamedTuple

import numpy as np

from vlbench.components.arrays import Floats, unit
from vlbench.data.duplicates.registration import ORIENTATION_COUNT, apply_orientation
from vlbench.data.duplicates.similarity import (
    THUMBNAIL_SIZE,
    UInt8Array,
    compute_gaussian_weights,
    flatten_to_unit_vectors,
    normalize_local_contrast,
)


class _CropMargins(NamedTuple):
    """The fraction of an image that is removed at each edge."""

    top: float
    bottom: float
    left: float
    right: float


_NO_CROP = _CropMargins(0.0, 0.0, 0.0, 0.0)
_CROPS = (
    _CropMargins(0.08, 0.08, 0.08, 0.08),
    _CropMargins(0.0, 0.07, 0.0, 0.07),
    _CropMargins(0.0, 0.07, 0.07, 0.0),
    _CropMargins(0.07, 0.0, 0.0, 0.07),
    _CropMargins(0.07, 0.0, 0.07, 0.0),
)
_BRIGHTNESS_FACTOR = 1.3

VARIANT_ORIENTATIONS = tuple(range(ORIENTATION_COUNT)) + (0,) * (len(_CROPS) + 1)
"""The orientation of each variant of an image.

The variants are all orientations, then the crops, then the brightened image. Variant 0 is the
unmodified image.
"""

_SAMPLING_GRID = np.linspace(-1, 1, 14)
_DESCRIPTOR_DIMENSION = 64
_MAX_FIT_SAMPLES = 512
_BATCH_SIZE = 512


def compute_descriptors(thumbnails: UInt8Array) -> Floats:
    """Compute a descriptor for each variant of each of `thumbnails`.

    Args:
        thumbnails: (N, S, S) grayscale thumbnails, in pseudorandom order.

    Returns:
        (len(VARIANT_ORIENTATIONS), N, D) unit vectors in float16.
    """
    mean, projection = _fit_projection(normalize_local_contrast(thumbnails[:_MAX_FIT_SAMPLES]))
    shape = (len(VARIANT_ORIENTATIONS), len(thumbnails), projection.shape[1])
    descriptors = np.empty(shape, np.float16)
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        for variant_index, images in enumerate(_create_variants(thumbnails[batch])):
            vectors = flatten_to_unit_vectors(images)
            descriptors[variant_index, batch] = unit((vectors - mean) @ projection)
    return descriptors


def _create_variants(thumbnails: UInt8Array) -> list[Floats]:
    """Return an (N, G, G) array of `thumbnails` for each entry of `VARIANT_ORIENTATIONS`."""
    images = normalize_local_contrast(thumbnails)
    uncropped_images = _resample_crop(images, _NO_CROP)
    variants = [
        apply_orientation(uncropped_images, orientation) for orientation in range(ORIENTATION_COUNT)
    ]
    variants += [_resample_crop(images, margins) for margins in _CROPS]
    brightened_images = np.minimum(thumbnails * np.float32(_BRIGHTNESS_FACTOR), 255)
    variants.append(_resample_crop(normalize_local_contrast(brightened_images), _NO_CROP))
    return variants


def _fit_projection(images: Floats) -> tuple[Floats, Floats]:
    """Fit Fisher's linear discriminant, with the crops of each of `images` as one class.

    Args:
        images: (N, S, S) contrast-normalized thumbnails.

    Returns:
        The (G * G,) mean vector, and a (G * G, D) projection onto the directions that vary most
        between images and least between crops of one image.
    """
    vectors = flatten_to_unit_vectors(_resample_crop(images, _NO_CROP)).astype(np.float64)
    # A Kronecker sequence covers the four margins evenly.
    crop_margins = 0.1 * (np.arange(1, 13)[:, None] * np.sqrt([2, 3, 5, 7]) % 1)
    residuals = np.concatenate(
        [
            flatten_to_unit_vectors(_resample_crop(images, _CropMargins._make(margins))) - vectors
            for margins in crop_margins
        ]
    )
    within_scatter = residuals.T @ residuals / len(residuals)
    within_scatter += (0.2 * within_scatter.diagonal().mean() + 1e-9) * np.eye(len(within_scatter))
    projection = np.linalg.inv(np.linalg.cholesky(within_scatter)).T
    if len(images) > 4 * _DESCRIPTOR_DIMENSION:
        eigenvectors = np.linalg.eigh(np.cov((vectors @ projection).T)).eigenvectors
        projection = projection @ eigenvectors[:, -_DESCRIPTOR_DIMENSION:]
    # Shrink the mean toward zero: with few images, subtracting it would remove most of each one.
    mean = vectors.sum(axis=0) / (len(vectors) + 16)
    return mean.astype(np.float32), projection.astype(np.float32)


def _resample_crop(images: Floats, margins: _CropMargins) -> Floats:
    """Sample the region of (N, S, S) `images` inside `margins` on a G x G grid."""
    y_weights = _compute_axis_weights(margins.top, margins.bottom)
    x_weights = _compute_axis_weights(margins.left, margins.right)
    return y_weights @ images @ x_weights.T


def _compute_axis_weights(start_margin: float, end_margin: float) -> Floats:
    center = (THUMBNAIL_SIZE * (1 + start_margin - end_margin) - 1) / 2
    radius = 13 * (1 - start_margin - end_margin)
    return compute_gaussian_weights(center + radius * _SAMPLING_GRID, 1.1)
