"""The `layers` features: pooled outputs of a model's blocks, recorded during its forward pass."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlbench.models.inference import ForwardFunction

MAX_BLOCKS = 6


def find_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost `ModuleList` and `Sequential` members of `model` that have submodules.

    These are the blocks of a transformer, or the stages or blocks of a convolutional network.
    """
    is_container = isinstance(model, nn.ModuleList | nn.Sequential)
    for child in model.children():
        is_composite = bool(list(child.children())) and not isinstance(child, nn.ModuleList)
        if is_container and is_composite:
            yield child
        else:
            yield from find_blocks(child)


def get_hidden_states(block_output: Any) -> Tensor:
    """Return `block_output` if it is a tensor, or else its first element."""
    hidden_states: Tensor = block_output if isinstance(block_output, Tensor) else block_output[0]
    return hidden_states


def _to_spatial_grid(hidden_states: Tensor) -> Tensor:
    """Reshape `hidden_states` to (N, H, W, channels), without class and register tokens."""
    if hidden_states.ndim < 4:
        tokens = hidden_states.reshape(len(hidden_states), -1, hidden_states.shape[-1])
        grid_size = math.isqrt(tokens.shape[1])
        return tokens[:, -grid_size * grid_size :].reshape(len(tokens), grid_size, grid_size, -1)
    is_channels_last = hidden_states.shape[1] == hidden_states.shape[2] != hidden_states.shape[3]
    return hidden_states if is_channels_last else hidden_states.movedim(1, -1)


def _pool_block_output(block_output: Any) -> Tensor:
    """Return the (N, 3, channels) spatial mean, central mean and deviation of `block_output`.

    Medical images are often centered on their subject, and the standard deviation measures texture.
    """
    grid = _to_spatial_grid(get_hidden_states(block_output)).float()
    center_rows, center_columns = (slice(size // 4, size - size // 4) for size in grid.shape[1:3])
    mean = grid.mean((1, 2))
    center_mean = grid[:, center_rows, center_columns].mean((1, 2))
    standard_deviation = (grid - mean[:, None, None]).square_().mean((1, 2)).sqrt_()
    return torch.stack([mean, center_mean, standard_deviation], 1)


def _concatenate_blocks(block_features: list[Tensor]) -> Tensor:
    """Concatenate up to `MAX_BLOCKS` evenly spaced `block_features` as (N, L, width).

    The last block is always included.

    Narrower blocks are zero-padded.
    """
    block_count = len(block_features)
    selected_count = min(block_count, MAX_BLOCKS)
    selected_features = [
        block_features[position * block_count // selected_count - 1]
        for position in range(1, selected_count + 1)
    ]
    max_width = max(features.shape[2] for features in selected_features)
    padded_features = [
        functional.pad(features, (0, max_width - features.shape[2]))
        for features in selected_features
    ]
    return torch.cat(padded_features, 1)


@contextmanager
def record_intermediate_features(
    forward: ForwardFunction, blocks: Iterable[nn.Module]
) -> Iterator[ForwardFunction]:
    """Register forward hooks on `blocks`, and yield a `forward` that also returns `"layers"`.

    The yielded function is thread-safe. Blocks that it does not execute are ignored. If it
    executes none, `"layers"` contains only the pooled features.
    """
    thread_state = threading.local()

    def record_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if hasattr(thread_state, "block_features"):
            thread_state.block_features.append(_pool_block_output(output))

    def forward_with_layers(model: Any, pixels: Any) -> Mapping[str, Tensor]:
        thread_state.block_features = []
        outputs = forward(model, pixels)
        block_features = thread_state.block_features or [outputs["pooled"][:, None]]
        return {"layers": _concatenate_blocks(block_features), **outputs}

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(record_output))
        yield forward_with_layers
