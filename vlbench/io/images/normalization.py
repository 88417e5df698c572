"""Conversion of pixel values of any bit depth to 8-bit intensities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type PixelArray = NDArray[Any]
type IntensityTransform = Callable[[PixelArray], PixelArray]
"""An elementwise function of pixel values."""

_CHUNK_PIXELS = 1 << 20
_OUTLIER_GAP_RATIO = 3
"""An extreme value is an outlier if its gap to the others exceeds this multiple of their range."""


def clip_outliers(values: PixelArray) -> PixelArray:
    """Clip the minimum or maximum of integer `values` if it is far from all other values.

    Otherwise, text burned in at 65,535 would compress a 12-bit radiograph into 16 gray levels.
    Floating-point values are returned unchanged.
    """
    if values.dtype.kind not in "iu" or not values.size:
        return values
    minimum = int(values.min())
    maximum = int(values.max())
    is_interior = (values > minimum) & (values < maximum)
    interior_minimum = int(values.min(where=is_interior, initial=maximum))
    interior_maximum = int(values.max(where=is_interior, initial=minimum))
    interior_range = interior_maximum - interior_minimum
    if interior_range <= 255:
        return values
    max_gap = _OUTLIER_GAP_RATIO * interior_range
    lower_bound = interior_minimum if interior_minimum - minimum > max_gap else minimum
    upper_bound = interior_maximum if maximum - interior_maximum > max_gap else maximum
    if (lower_bound, upper_bound) == (minimum, maximum):
        return values
    return np.asarray(np.clip(values, lower_bound, upper_bound))


def fit_min_max_scaling(values: PixelArray) -> IntensityTransform:
    """Return the linear transform that maps the range of the finite `values` to [0, 255]."""
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    minimum = float(values.min()) if values.size else 0.0
    maximum = float(values.max()) if values.size else 0.0
    scale = 255 / ((maximum - minimum) or 1)
    return lambda pixels: (pixels.astype(np.float64) - minimum) * scale


def convert_to_uint8(
    values: PixelArray, transform: IntensityTransform, invert: bool = False
) -> NDArray[np.uint8]:
    """Apply `transform` and round to 8 bits, in chunks to limit memory use.

    Args:
        values: Pixel values of any shape and numeric type.
        transform: Maps pixel values to intensities, which are clipped to [0, 255].
        invert: Whether to subtract the intensities from 255.

    Returns:
        An array of the same shape as `values`. NaN becomes 0.
    """

    def quantize_pixels(pixels: PixelArray) -> NDArray[np.uint8]:
        intensities = np.clip(transform(pixels), 0, 255)
        # Rounding twice makes an image and its stored negative round the same way at a tie.
        intensities = np.round(255 - intensities if invert else intensities, 6)
        quantized_pixels: NDArray[np.uint8] = np.rint(np.nan_to_num(intensities)).astype(np.uint8)
        return quantized_pixels

    convert_chunk: IntensityTransform = quantize_pixels
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        # Evaluate the transform once per value, not per pixel. Negative values index from the end.
        value_range = np.arange(int(values.min()), int(values.max()) + 1)
        lookup_table = np.zeros(1 << 16, np.uint8)
        lookup_table[value_range] = quantize_pixels(value_range)
        convert_chunk = lookup_table.take
    flat_values = values.reshape(-1)
    output = np.empty(flat_values.shape, np.uint8)
    for start in range(0, flat_values.size, _CHUNK_PIXELS):
        chunk = slice(start, start + _CHUNK_PIXELS)
        output[chunk] = convert_chunk(flat_values[chunk])
    return output.reshape(values.shape)
