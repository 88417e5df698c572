"""MedCLIP's image and text encoders. State dict keys match those of the released checkpoints."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel
from transformers.initialization import no_init_weights
lazy from torchvision.models import resnet50
lazy from transformers import SwinConfig, SwinModel

from vlbench import Ints, ModelError, load_strictly, read_checkpoint

_PROJECTION_SIZE = 512
_MAX_LOG_SCALE = 4.6052
_TEXT_BATCH_SIZE = 64
_POOLED_TEXT_LAYERS = (1, 2, 12)
# Index buffers that transformers 4 saved with the weights. The architecture determines them.
_BUFFER_KEY_SUFFIXES = (".embeddings.position_ids", ".attention.self.relative_position_index")
_FIRST_WEIGHT_KEYS = {
    "vit": "vision_model.model.embeddings.patch_embeddings.projection.weight",
    "resnet": "vision_model.model.conv1.weight",
}
_BACKBONE_NAMES = {"vit": "medclip", "resnet": "medclip-resnet"}
# Swin key fragments, from transformers 4 (the checkpoints) to transformers 5. They are replaced
# in order, so "attention.output.dense" must precede "output.dense".
_SWIN_KEY_MAP = {
    "attention.self.query": "attention.q_proj",
    "attention.self.key": "attention.k_proj",
    "attention.self.value": "attention.v_proj",
    "attention.self.relative_position_bias_table": (
        "attention.relative_position_bias.relative_position_bias_table"
    ),
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


class SwinImageEncoder(nn.Module):
    """Swin-Tiny (Liu et al., 2021) that maps pixels (N, 3, 224, 224) to embeddings (N, 512).

    Hooks translate its state dict keys, so that loading errors name the checkpoint's keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self.model = SwinModel(SwinConfig(), add_pooling_layer=False)
        self.projection_head = nn.Linear(768, _PROJECTION_SIZE, bias=False)
        self.register_state_dict_post_hook(_to_checkpoint_keys)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_from_checkpoint_keys)  # type: ignore[no-untyped-call]

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.model(pixels).last_hidden_state
        features: Tensor = self.projection_head(tokens.mean(dim=1))
        return features


def _to_checkpoint_keys(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any) -> None:
    _rename_keys(state_dict, prefix, {new: old for old, new in _SWIN_KEY_MAP.items()})


def _from_checkpoint_keys(
    _: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any
) -> None:
    _rename_keys(state_dict, prefix, _SWIN_KEY_MAP)


def _rename_keys(state_dict: dict[str, Tensor], prefix: str, key_map: Mapping[str, str]) -> None:
    """Apply the replacements in `key_map` in place to the keys that start with `prefix`."""
    for key in list(state_dict):
        if key.startswith(prefix):
            new_key = key
            for fragment, replacement in key_map.items():
                new_key = new_key.replace(fragment, replacement)
            state_dict[new_key] = state_dict.pop(key)


class ResNetImageEncoder(nn.Module):
    """ResNet-50 that maps pixels (N, 3, 224, 224) to embeddings (N, 512)."""

    def __init__(self) -> None:
        super().__init__()
        self.model = resnet50()
        self.model.fc = nn.Linear(2048, _PROJECTION_SIZE, bias=False)

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixels)
        return features


class MedClipNetwork(nn.Module):
    """MedCLIP's dual encoder, with the image encoder that `variant` selects."""

    clamped_scale: float
    """The exponential of the clamped `logit_scale`, as a Python float that no dtype cast rounds."""

    def __init__(self, variant: str) -> None:
        super().__init__()
        self.logit_scale = nn.Parameter(torch.zeros(()))
        self.vision_model = SwinImageEncoder() if variant == "vit" else ResNetImageEncoder()
        self.text_model = nn.ModuleDict(
            {
                "model": BertModel(BertConfig(vocab_size=28996)),
                "projection_head": nn.Linear(768, _PROJECTION_SIZE, bias=False),
            }
        )

    def embed_texts(self, token_ids: Ints, attention_mask: Ints, use_pooler: bool) -> Tensor:
        """Compute unnormalized text embeddings.

        Args:
            token_ids: Token ids of shape (N, L), padded to the longest text.
            attention_mask: Mask of shape (N, L), with 0 at padding positions.
            use_pooler: Whether to use BERT's pooler instead of the mean of layers 1, 2 and 12.

        Returns:
            Embeddings of shape (N, 512).
        """
        device = self.logit_scale.device
        # The authors' mean includes padding positions, so an embedding depends on the padded
        # length. Splitting after padding gives every batch the same length.
        id_batches = torch.as_tensor(token_ids, device=device).split(_TEXT_BATCH_SIZE)
        mask_batches = torch.as_tensor(attention_mask, device=device).split(_TEXT_BATCH_SIZE)
        pooled_batches = []
        for batch_ids, batch_mask in zip(id_batches, mask_batches, strict=True):
            output = self.text_model["model"](batch_ids, batch_mask, output_hidden_states=True)
            if use_pooler:
                pooled_batches.append(output.pooler_output)
            else:
                hidden_states = [output.hidden_states[index] for index in _POOLED_TEXT_LAYERS]
                pooled_batches.append(torch.stack(hidden_states).mean(dim=(0, 2)))
        features: Tensor = self.text_model["projection_head"](torch.cat(pooled_batches))
        return features


def load_network(checkpoint_path: Path, variant: str) -> MedClipNetwork:
    """Build the network and load all of its weights from a checkpoint.

    Args:
        checkpoint_path: MedCLIP's pytorch_model.bin.
        variant: Image encoder, "vit" or "resnet".

    Raises:
        ModelError: If the checkpoint is for the other variant, or has missing or unexpected keys.
    """
    state_dict = {
        key: tensor
        for key, tensor in read_checkpoint(checkpoint_path).items()
        if not key.endswith(_BUFFER_KEY_SUFFIXES)
    }
    for checkpoint_variant, key in _FIRST_WEIGHT_KEYS.items():
        if checkpoint_variant != variant and key in state_dict:
            raise ModelError(
                f"{checkpoint_path} contains MedCLIP's {checkpoint_variant} weights, but got "
                f"variant={variant}. Use the backbone {_BACKBONE_NAMES[checkpoint_variant]}."
            )
    with no_init_weights():
        network = MedClipNetwork(variant)
    load_strictly(network, state_dict, str(checkpoint_path))
    network.clamped_scale = math.exp(network.logit_scale.clamp(0, _MAX_LOG_SCALE).item())
    return network
