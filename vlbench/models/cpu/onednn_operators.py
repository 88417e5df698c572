"""Faster CPU implementations of the linear, convolution and GELU operators.

They override functions of `torch.nn.functional`, not modules, so they apply to any model without
modification or compilation. Each computes the same function up to floating-point rounding.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vlbench.components.runtime import has_onednn

type OperatorOverrides = Mapping[Any, Callable[..., Tensor | None]]
"""The replacement for each torch function. A replacement returns None to use the original."""

_GELU_COEFFICIENT = 2 * math.sqrt(2 / math.pi)


class ConvolutionGeometry(NamedTuple):
    """The stride, padding and dilation of a 2-D convolution."""

    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)


class OperatorOverrideMode(TorchFunctionMode):
    """A context manager that applies operator overrides on the current thread."""

    def __init__(self, overrides: OperatorOverrides) -> None:
        self.overrides = overrides

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        override = self.overrides.get(function)
        result = override(*args, **kwargs) if override else None
        return function(*args, **kwargs) if result is None else result


class CpuAccelerator:
    """The operator overrides for one frozen model, with a cache of its prepacked weights.

    The overrides have the parameter names of the torch functions, which models may pass by keyword.
    """

    def __init__(self, model: nn.Module) -> None:
        # The references prevent the reuse of an id by a temporary tensor.
        self._parameters_by_id = {id(parameter): parameter for parameter in model.parameters()}
        self._packed_weights: dict[int, Tensor] = {}
        self._overrides: dict[Any, Callable[..., Tensor | None]] = {
            functional.gelu: self._apply_gelu,
            functional.conv2d: self._apply_conv2d,
        }
        dtype = next(model.parameters(), torch.empty(0)).dtype
        self._use_packed_linear = is_packed_linear_faster(dtype)
        if self._use_packed_linear:
            self._overrides[functional.linear] = self._apply_linear

    def create_mode(self) -> TorchFunctionMode:
        """Return a context manager in which the current thread uses the overrides."""
        return OperatorOverrideMode(self._overrides)

    def _get_packed_weight(self, weight: Tensor, pack_weight: Callable[[], Tensor]) -> Tensor:
        if id(weight) not in self._packed_weights:
            self._packed_weights[id(weight)] = pack_weight()
        return self._packed_weights[id(weight)]

    def _apply_gelu(self, input: Tensor, approximate: str = "none") -> Tensor | None:
        """Compute the tanh GELU of `input` by (1 + tanh(u)) / 2 = sigmoid(2u).

        That form is twice as fast in torch.
        """
        if approximate != "tanh" or input.dtype != torch.float32:
            return None
        polynomial = (input * input).mul_(_GELU_COEFFICIENT * 0.044715).add_(_GELU_COEFFICIENT)
        return polynomial.mul_(input).sigmoid_().mul_(input)

    def _apply_linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        if id(weight) not in self._parameters_by_id or input.ndim < 2 or weight.ndim != 2:
            return None
        return self._compute_linear(input, weight, bias)

    def _compute_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return `inputs @ weight.flatten(1).T + bias`, for a linear or convolution `weight`."""
        weight_matrix = weight.flatten(1)
        if not self._use_packed_linear:
            return functional.linear(inputs, weight_matrix, bias)
        row_count = inputs.numel() // inputs.shape[-1]
        packed_weight = self._get_packed_weight(
            weight, lambda: torch.ops.mkldnn._reorder_linear_weight(weight_matrix, row_count)
        )
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, packed_weight, bias, "none", [], ""
        )
        return outputs

    def _apply_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """Convolve `input` with `weight` in channels-last layout.

        That layout also speeds up pooling and normalization.
        """
        padding = (0, 0) if padding == "valid" else padding
        geometry = ConvolutionGeometry(stride, padding, dilation)
        has_tuple_geometry = all(type(argument) is tuple for argument in geometry)
        if id(weight) not in self._parameters_by_id or input.ndim != 4 or not has_tuple_geometry:
            return None
        is_dense = groups == 1 and padding == (0, 0) and dilation == (1, 1)
        if is_dense and weight.shape[2:] in ((1, 1), stride):
            return self._convolve_disjoint_patches(input, weight, bias, stride)
        if not has_onednn():
            return None
        feature_maps = input.contiguous(memory_format=torch.channels_last)
        return self._compute_convolution(feature_maps, weight, bias, geometry, groups)

    def _compute_convolution(
        self,
        feature_maps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: ConvolutionGeometry,
        groups: int,
    ) -> Tensor:
        stride, padding, dilation = geometry
        packed_weight = self._get_packed_weight(
            weight,
            lambda: torch.ops.mkldnn._reorder_convolution_weight(
                weight, padding, stride, dilation, groups, feature_maps.shape
            ),
        )
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise(
            feature_maps, packed_weight, bias, padding, stride, dilation, groups, "none", [], ""
        )
        return outputs

    def _convolve_disjoint_patches(
        self, feature_maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]
    ) -> Tensor:
        """Convolve non-overlapping windows of `feature_maps` with `weight` as one matmul."""
        kernel_height, kernel_width = weight.shape[2:]
        windows = feature_maps.unfold(2, kernel_height, stride[0]).unfold(
            3, kernel_width, stride[1]
        )
        patches = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()
        return self._compute_linear(patches, weight, bias).permute(0, 3, 1, 2)


def is_packed_linear_faster(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's prepacked linear operator is faster than torch's BLAS for `dtype`.

    On AMD CPUs with AVX-512, the BLAS runs at half speed. With AVX2, it is faster in float32.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_onednn() and (has_avx512 or dtype == torch.bfloat16)
