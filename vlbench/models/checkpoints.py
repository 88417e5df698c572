"""Safe reading and strict loading of model weights."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import safetensors.torch
lazy import torch
lazy from torch import Tensor, nn

from vlbench.errors import ModelError, format_bullet_list

_MAX_LISTED_MISMATCHES = 20


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a safetensors or torch checkpoint onto the CPU, without executing pickled code.

    Args:
        path: A `.safetensors` file, or a file written by `torch.save`.

    Returns:
        The checkpoint's dictionary, which contains only tensors and primitive values.

    Raises:
        ModelError: If the file is unreadable, contains other Python objects, or is not a
            dictionary.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # Memory mapping avoids loading the optimizer state of a training checkpoint.
        supports_mmap = zipfile.is_zipfile(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=supports_mmap)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a checkpoint of only tensors and primitive values, so loading it could "
            "run code. If you trust the file, save its state dict in the safetensors format."
        ) from error
    except Exception as error:  # The exception type depends on where the file is truncated.
        raise ModelError(
            f"Cannot read the checkpoint {path}: {error}. Expected a complete safetensors or "
            "torch.save file. Download it again."
        ) from error
    if not isinstance(checkpoint, dict):
        raise ModelError(
            f"Expected a state dict in {path}, got {type(checkpoint).__name__}. Pass a checkpoint "
            "that maps parameter names to tensors."
        )
    return checkpoint


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Load a state dict into a model, and require that all keys and shapes match.

    Args:
        model: The model, which is modified in place.
        state: The tensors, by their names in `model.state_dict()`.
        source: The checkpoint's name, for the error message.

    Raises:
        ModelError: If a key is missing, is unexpected or has the wrong shape. The message lists
            these keys, and `model` is unchanged.
    """
    expected_state = model.state_dict()
    mismatches = [f"missing: {key}" for key in expected_state if key not in state]
    mismatches += [f"unexpected: {key}" for key in state if key not in expected_state]
    mismatches += [
        f"{key} has shape {tuple(state[key].shape)}, expected {tuple(expected_tensor.shape)}"
        for key, expected_tensor in expected_state.items()
        if key in state and state[key].shape != expected_tensor.shape
    ]
    if mismatches:
        raise ModelError(
            f"{source} does not match the model's architecture. Check the file and the model "
            "variant." + format_bullet_list(mismatches, _MAX_LISTED_MISMATCHES)
        )
    model.load_state_dict(state)
