"""Numba kernels for int8 inference. Each fuses what torch would do in several memory passes."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

_SIGN_BIT = np.int32(-(2**31))


def _compile_kernel[F: Callable[..., Any]](function: F) -> F:
    decorator = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
    return cast(F, decorator(function))


@_compile_kernel
def quantize_rows(
    activations: Any, channel_gains: Any, outlier_ratio: float
) -> tuple[Any, Any, Any, Any]:
    """Quantize `activations * channel_gains` to uint8, with a scale and an offset per row.

    Args:
        activations: A C-contiguous float32 array of shape (rows, channels).
        channel_gains: float32 factors of shape (channels,).
        outlier_ratio: A channel is an outlier if its maximum magnitude exceeds this multiple of
            the mean over all channels. Outlier channels are quantized as zero.

    Returns:
        `(quantized, scales, offsets, outlier_indices)`, such that `quantized[i] * scales[i] +
        offsets[i]` approximates `activations[i] * channel_gains` in the other channels.
    """
    row_count, channel_count = activations.shape
    # LLVM vectorizes the maximum of integers but not of floats. Among floats of one sign, the
    # order of the bit patterns is the order of the magnitudes.
    activation_bits = activations.view(np.int32)
    max_magnitude_bits = np.zeros(channel_count, np.int32)
    for i in range(row_count):
        for k in range(channel_count):
            magnitude_bits = np.int32(activation_bits[i, k] & ~_SIGN_BIT)
            max_magnitude_bits[k] = max(max_magnitude_bits[k], magnitude_bits)
    max_magnitudes = max_magnitude_bits.view(np.float32) * channel_gains
    # The comparison is false for NaN, which therefore stays in float32 and propagates.
    is_inlier = max_magnitudes <= outlier_ratio * max_magnitudes.mean()
    inlier_gains = channel_gains * is_inlier
    quantized = np.empty(activations.shape, np.uint8)
    scales = np.empty(row_count, np.float32)
    offsets = np.empty(row_count, np.float32)
    row = np.empty(channel_count, np.float32)
    row_bits = row.view(np.int32)
    for i in range(row_count):
        for k in range(channel_count):
            row[k] = activations[i, k] * inlier_gains[k]
        max_positive_bits = np.int32(0)
        max_negative_bits = np.int32(0)
        for k in range(channel_count):
            max_positive_bits = max(max_positive_bits, row_bits[k])
            max_negative_bits = max(max_negative_bits, np.int32(row_bits[k] ^ _SIGN_BIT))
        minimum = -np.int32(max_negative_bits).view(np.float32)
        maximum = np.int32(max_positive_bits).view(np.float32)
        scale = max(maximum - minimum, np.float32(1e-30)) / np.float32(255)
        inverse_scale = np.float32(1) / scale
        # An integer zero point represents 0 exactly. Otherwise the many zeros after a ReLU would
        # all have the same rounding error.
        zero_point = np.rint(-minimum * inverse_scale)
        rounding_shift = zero_point + np.float32(0.5)
        for k in range(channel_count):
            quantized[i, k] = min(np.int32(row[k] * inverse_scale + rounding_shift), np.int32(255))
        scales[i] = scale
        offsets[i] = -zero_point * scale
    return quantized, scales, offsets, np.flatnonzero(~is_inlier)


@_compile_kernel
def select_columns(matrix: Any, column_indices: Any) -> Any:
    """Return `matrix[:, column_indices]` as a C-contiguous float32 array."""
    columns = np.empty((len(matrix), len(column_indices)), np.float32)
    for i in range(len(matrix)):
        for k in range(len(column_indices)):
            columns[i, k] = matrix[i, column_indices[k]]
    return columns


@_compile_kernel
def dequantize_outputs(
    outputs: Any, scales: Any, offsets: Any, weight_sums: Any, bias: Any
) -> None:
    """Dequantize `outputs` in place with the result of `quantize_rows`, and add `bias`.

    Args:
        outputs: The product of the quantized rows and the weights, of shape (rows, out_channels).
        scales: The scale of each row.
        offsets: The offset of each row.
        weight_sums: The sum of the weights of each output channel.
        bias: The bias of each output channel.
    """
    for i in range(len(outputs)):
        scale = scales[i]
        offset = offsets[i]
        for k in range(len(bias)):
            outputs[i, k] = outputs[i, k] * scale + (weight_sums[k] * offset + bias[k])


@_compile_kernel
def approximate_gelu(inputs: Any, outputs: Any) -> None:
    """Write GELU of the 1-D `inputs` to `outputs`, within 0.001 of the exact and tanh forms.

    tanh(u) is approximated by Lambert's continued fraction.
    """
    f32 = np.float32
    for i in range(len(inputs)):
        x = inputs[i]
        u = x * (f32(0.79788456) + f32(0.035677408) * x * x)
        u = min(max(u, f32(-4.9718)), f32(4.9718))  # The fraction reaches 1 at this bound.
        u_squared = u * u
        numerator = u * (
            f32(135135) + u_squared * (f32(17325) + u_squared * (f32(378) + u_squared))
        )
        denominator = f32(135135) + u_squared * (
            f32(62370) + u_squared * (f32(3150) + u_squared * f32(28))
        )
        outputs[i] = f32(0.5) * x * (f32(1) + numerator / denominator)
