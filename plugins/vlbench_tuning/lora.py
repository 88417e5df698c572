"""Injection of separate LoRA updates for the query, key and value of every transformer block.

Submodule attribute names are keys of saved classifiers, and must not change.
"""

import re
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vlbench import ModelError

_BLOCK_MODULE_PATTERN = r".*\.\d+\..*"
_TARGET_MODULE_PATTERN = rf"{_BLOCK_MODULE_PATTERN}\b(q_proj|k_proj|v_proj|query|key|value)"
_PROJECTION_NAMES = ("q_proj", "k_proj", "v_proj")


class UnfusedQkv(nn.Module):
    """A fused QKV projection split into three linear layers, which peft adapts separately."""

    def __init__(self, fused_weight: Tensor, fused_bias: Tensor | None) -> None:
        super().__init__()
        weights = fused_weight.chunk(3)
        biases = (None, None, None) if fused_bias is None else fused_bias.chunk(3)
        for name, weight, bias in zip(_PROJECTION_NAMES, weights, biases, strict=True):
            out_features, in_features = weight.shape
            layer = nn.Linear(in_features, out_features, device="meta")
            layer.register_parameter("weight", _to_frozen_parameter(weight))
            layer.register_parameter("bias", None if bias is None else _to_frozen_parameter(bias))
            self.add_module(name, layer)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([layer(tokens) for layer in self.children()], -1)

    @property
    def weight(self) -> Tensor:
        """The fused weight plus the LoRA updates, for attention modules that bypass `forward`.

        LoRA dropout does not apply to this weight.
        """
        layers: list[Any] = list(self.children())
        return torch.cat([layer.weight + layer.get_delta_weight("default") for layer in layers])


class QkvParametrization(nn.Module):
    """A parametrization that replaces `in_proj_weight` with the weight of an `UnfusedQkv`."""

    def __init__(self, projections: UnfusedQkv) -> None:
        super().__init__()
        self.projections = projections

    def forward(self, _original_weight: Tensor) -> Tensor:
        return self.projections.weight


def _to_frozen_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(), requires_grad=False)


def add_lora(model: nn.Module, rank: int, alpha: int, dropout: float = 0) -> set[nn.Parameter]:
    """Add LoRA layers to `model` in place, and set all but the LoRA dropout to eval mode.

    Args:
        model: A model with transformer blocks.
        rank: Rank of each update.
        alpha: Each update is scaled by `alpha / sqrt(rank)`.
        dropout: Dropout probability on the input of each update.

    Returns:
        The parameters of the added LoRA layers.

    Raises:
        ModelError: If `model` has no supported attention projection.
    """
    in_proj_replacements = {}
    for name, module in list(model.named_modules()):
        if not re.fullmatch(_BLOCK_MODULE_PATTERN, name):
            continue
        fused_layer = getattr(module, "qkv", None)
        fused_weight = getattr(module, "in_proj_weight", None)
        if isinstance(fused_layer, nn.Linear):
            module.qkv = UnfusedQkv(fused_layer.weight, fused_layer.bias)
        elif fused_weight is not None:
            projections = UnfusedQkv(fused_weight, None)
            module.projections = projections
            in_proj_replacements[module] = projections
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        use_rslora=True,
        lora_dropout=dropout,
        target_modules=_TARGET_MODULE_PATTERN,
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise ModelError(
            f"Cannot apply LoRA to {type(model).__name__}: expected query, key and value "
            "projections in its blocks, found none. Use a transformer backbone or another adapter."
        ) from error
    for module, projections in in_proj_replacements.items():
        parametrization = QkvParametrization(projections)
        parametrize.register_parametrization(module, "in_proj_weight", parametrization)
    for name, module in model.named_modules():
        module.training = "lora_dropout" in name
    return {parameter for name, parameter in model.named_parameters() if ".lora_" in name}
