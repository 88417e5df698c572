"""The predictor of adapters that fine-tune the image encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
lazy import torch
lazy from torch import Tensor

from vlbench.components.adapter import LinearPredictor
from vlbench.components.arrays import Floats
from vlbench.components.episode import Inputs
from vlbench.components.towers import Towers, TowerSource
from vlbench.errors import ModelError

_TUNED_KEY_PREFIX = "tuned:"


@dataclass(frozen=True, eq=False)
class TunedPredictor(LinearPredictor):
    """A linear classifier on the features of a fine-tuned image encoder.

    It stores only the tuned parameters, and applies them to a new copy of the backbone's model to
    predict. Create it with `TunedPredictor.of`.
    """

    tuned: Mapping[str, Floats] = field(default_factory=dict)
    """The values of the tuned parameters, by their names in `Towers.module`."""
    blocks: int | None = None
    """The `blocks` argument that was passed to `Episode.towers`."""

    @classmethod
    def of(cls, head: Tensor, tuned: Mapping[str, Tensor], **fields: Any) -> Self:
        """Create a predictor from torch tensors, which are copied to NumPy arrays.

        Args:
            head: The weights for K classes and D features, of shape (K, D), already multiplied by
                any logit scale.
            tuned: The tuned parameters, by their names in `Towers.module`.
            **fields: Other fields of the predictor, such as `blocks`, `bias` and `settings`.

        Returns:
            The predictor.
        """
        tuned_arrays = {name: np.array(tensor.numpy(force=True)) for name, tensor in tuned.items()}
        return cls(np.array(head.numpy(force=True)), tuned=tuned_arrays, **fields)

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a saved predictor. Call it from `Adapter.restore`.

        Args:
            state: The result of `state()`.

        Returns:
            The predictor.
        """
        tuned_arrays = {}
        field_values = {}
        for key, value in state.items():
            if key.startswith(_TUNED_KEY_PREFIX):
                tuned_arrays[key.removeprefix(_TUNED_KEY_PREFIX)] = value
            else:
                field_values[key] = value
        return cls(**field_values, tuned=tuned_arrays)

    def state(self) -> dict[str, Any]:
        """Return the state that `vlbench fit` saves.

        Returns:
            The dataclass's fields, with `tuned` flattened to one `"tuned:NAME"` key per parameter.
        """
        state = super().state()
        tuned_arrays = state.pop("tuned")
        return state | {_TUNED_KEY_PREFIX + name: array for name, array in tuned_arrays.items()}

    def add_layers(self, towers: Towers) -> None:
        """Add the layers that training added, such as LoRA adapters. The default adds none.

        Args:
            towers: A new copy of the model, to modify in place before `tuned` is loaded into it.
        """

    def towers_from(self, source: TowerSource) -> Towers:
        """Create a copy of the backbone's model, and load the tuned parameters into it.

        Args:
            source: `Episode.towers` or `Inputs.towers`.

        Returns:
            The fine-tuned encoders.

        Raises:
            ModelError: If the model has no parameter for a name in `tuned`.
        """
        towers = source(self.blocks)
        self.add_layers(towers)
        parameters = dict(towers.module.named_parameters())
        unknown_names = self.tuned.keys() - parameters.keys()
        if unknown_names:
            raise ModelError(
                f"The model has no parameter '{min(unknown_names)}', which the classifier tuned. "
                "Install the library versions that it was fitted with, or fit it again."
            )
        for name, array in self.tuned.items():
            parameters[name].data.copy_(torch.tensor(array))
        return towers

    def decision_function(self, inputs: Inputs) -> Floats:
        """Encode the images with the fine-tuned encoder, and apply the linear classifier.

        Args:
            inputs: N samples with `images` and `towers`.

        Returns:
            Logits of shape (N, K).

        Raises:
            ModelError: If the model has no parameter for a name in `tuned`.
        """
        pooled = self.towers_from(inputs.towers).features(inputs.images)
        return super().decision_function(replace(inputs, pooled=pooled))
