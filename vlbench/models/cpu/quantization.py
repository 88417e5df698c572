"""Dynamic int8 quantization of a model's linear layers and convolutions.

Weights are quantized once, with a scale per output channel. Activations are quantized at run time,
with a scale per token, so no calibration is needed and an image's features depend only on that
image. Outlier channels stay in float32 (Dettmers et al., LLM.int8(), 2022), as do layers with few
input channels or rows (such as the stem and the head), attention and normalization.

This module requires torch's private operators `torch.ops.onednn.qconv_prepack` and
`torch.ops.onednn.qconv_pointwise`: a convolution of uint8 activations with prepacked per-channel
int8 weights that returns float32. The float32 output is what allows the per-token scales and the
outlier channels to be applied afterwards. No public API offers this: the quantized operators of
`torch.ao.nn.quantized` requantize their output with a scale that must be known in advance, and its
dynamic modules select one activation scale per tensor internally.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from vlbench.models.cpu import int8_kernels
from vlbench.models.cpu.onednn_operators import ConvolutionGeometry, CpuAccelerator

_MIN_INPUT_CHANNELS = 128
_MIN_ROWS = 16
_OUTLIER_RATIO = 4.0
"""A channel stays in float32 if its maximum magnitude exceeds this multiple of the channel mean."""
_POINTWISE_GEOMETRY = ConvolutionGeometry()


@dataclass(frozen=True)
class _QuantizedConvolution:
    """The prepacked int8 weights of one ungrouped convolution."""

    packed_weight: Tensor
    weight_scales: Tensor
    weight_zero_points: Tensor
    geometry: ConvolutionGeometry
    channel_gains: NDArray[np.float32]
    """The factor for each input channel's activations. Its weights were divided by this factor."""
    weight_sums: NDArray[np.float32]
    """The sum of the dequantized weights of each output channel."""

    @classmethod
    def from_weight(cls, weight: Tensor, geometry: ConvolutionGeometry) -> Self:
        """Quantize a `weight` of shape (out_channels, in_channels, height, width)."""
        # Move the square root of each channel's magnitude from the weights to the activations
        # (Xiao et al., SmoothQuant, 2023).
        channel_rms = weight.square().mean((0, 2, 3)).sqrt()
        channel_gains = (channel_rms + channel_rms.mean() / 4).sqrt().clamp_min(1e-15)
        smoothed_weight = weight / channel_gains[:, None, None]
        # Without VNNI, the products of two adjacent channels are summed in 16 bits. The sum cannot
        # overflow if each such pair of quantized weights sums to at most 128 in magnitude.
        pair_sums = smoothed_weight[:, :-1:2] + smoothed_weight[:, 1::2]
        max_magnitudes = torch.maximum(
            smoothed_weight.abs().amax((1, 2, 3)), pair_sums.abs().amax((1, 2, 3))
        )
        weight_scales = max_magnitudes.clamp_min(1e-30) / 127
        quantized_weight = smoothed_weight.div_(weight_scales[:, None, None, None]).round_()
        packed_weight = torch.ops.onednn.qconv_prepack(
            quantized_weight.to(torch.int8),
            weight_scales,
            1.0,  # Input scale.
            0,  # Input zero point.
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            1,  # Groups.
        )
        return cls(
            packed_weight=packed_weight,
            weight_scales=weight_scales,
            weight_zero_points=torch.zeros(len(weight_scales), dtype=torch.long),
            geometry=geometry,
            channel_gains=channel_gains.numpy(),
            weight_sums=(quantized_weight.sum((1, 2, 3)) * weight_scales).numpy(),
        )

    def forward(
        self, quantized_inputs: Tensor, input_scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        """Convolve uint8 `quantized_inputs` of shape (N, in_channels, H, W), and return float32."""
        outputs: Tensor = torch.ops.onednn.qconv_pointwise(
            quantized_inputs,
            input_scale,
            0,  # Input zero point.
            self.packed_weight,
            self.weight_scales,
            self.weight_zero_points,
            bias,
            self.geometry.stride,
            self.geometry.padding,
            self.geometry.dilation,
            1,  # Groups.
            1.0,  # Output scale.
            0,  # Output zero point.
            torch.float32,
            "none",  # Fused activation, followed by its arguments and algorithm.
            [],
            "",
        )
        return outputs


class Int8Accelerator(CpuAccelerator):
    """A `CpuAccelerator` that computes in int8, in about half the time and with less precision."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._overrides[functional.linear] = self._apply_linear
        self._quantized_layers: dict[int, _QuantizedConvolution] = {}

    def _get_quantized_layer(
        self, weight: Tensor, kernel: Tensor, geometry: ConvolutionGeometry
    ) -> _QuantizedConvolution:
        """Quantize `kernel`, a 4-D view of the parameter `weight`, once per parameter."""
        if id(weight) not in self._quantized_layers:
            self._quantized_layers[id(weight)] = _QuantizedConvolution.from_weight(kernel, geometry)
        return self._quantized_layers[id(weight)]

    def _apply_gelu(self, input: Tensor, approximate: str = "none") -> Tensor | None:
        if input.dtype != torch.float32 or not input.is_contiguous():
            return None
        outputs = torch.empty_like(input)
        int8_kernels.approximate_gelu(input.view(-1).numpy(), outputs.view(-1).numpy())
        return outputs

    def _compute_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.shape[1] < _MIN_INPUT_CHANNELS or inputs.shape[:-1].numel() < _MIN_ROWS:
            return super()._compute_linear(inputs, weight, bias)
        weight_matrix = weight.flatten(1)
        activations = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        kernel = weight_matrix[:, :, None, None]
        layer = self._get_quantized_layer(weight, kernel, _POINTWISE_GEOMETRY)
        if weight.ndim == 4:
            # The channel means dominate a feature map. Batch normalization subtracts them and
            # would amplify their quantization error, so they are folded into the float32 bias.
            channel_means = activations.mean(0)
            activations = activations - channel_means
            bias = functional.linear(channel_means, weight_matrix, bias)
        quantized, scales, offsets, outlier_indices = int8_kernels.quantize_rows(
            activations.numpy(), layer.channel_gains, _OUTLIER_RATIO
        )
        # oneDNN computes this faster as a 1x1 convolution on an image of width 1 than as a
        # linear layer.
        column_image = torch.from_numpy(quantized)[None, :, None].permute(0, 3, 1, 2)
        outputs = layer.forward(column_image).permute(0, 2, 3, 1).view(len(activations), -1)
        bias_array = np.zeros_like(layer.weight_sums) if bias is None else bias.numpy()
        int8_kernels.dequantize_outputs(
            outputs.numpy(), scales, offsets, layer.weight_sums, bias_array
        )
        if len(outlier_indices):
            outlier_activations = int8_kernels.select_columns(activations.numpy(), outlier_indices)
            outlier_weights = int8_kernels.select_columns(weight_matrix.numpy(), outlier_indices)
            outputs.addmm_(
                torch.from_numpy(outlier_activations), torch.from_numpy(outlier_weights).T
            )
        return outputs.view(*inputs.shape[:-1], -1)

    def _compute_convolution(
        self,
        feature_maps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: ConvolutionGeometry,
        groups: int,
    ) -> Tensor:
        """Convolve `feature_maps` with `weight` in int8, with a single activation scale.

        A scale per pixel is impossible, since a window spans several pixels.

        `feature_maps` with a negative value are convolved in float32, for accuracy.
        """
        if groups > 1 or weight.shape[1] < _MIN_INPUT_CHANNELS or feature_maps.amin() < 0:
            return super()._compute_convolution(feature_maps, weight, bias, geometry, groups)
        layer = self._get_quantized_layer(weight, weight, geometry)
        activations = feature_maps * torch.from_numpy(layer.channel_gains)[:, None, None]
        scale = max(float(activations.amax()), 1e-30) / 255
        quantized = activations.mul_(1 / scale).add_(0.5).to(torch.uint8)
        return layer.forward(quantized, scale, bias)
