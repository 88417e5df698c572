"""KAD's image and text encoders. Attribute names match the keys of the released checkpoints."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from transformers import BertConfig, BertModel
from transformers.initialization import no_init_weights

from vlbench import Ints, ModelError, load_strictly, read_checkpoint
from vlbench_kad.query_network import HIDDEN_SIZE, QueryNetwork

# The other entries of a checkpoint hold training state, such as the optimizer's.
_STATE_DICT_NAMES = ("image_encoder", "text_encoder", "model")
# An index buffer that transformers 4 saved with the weights.
_POSITION_IDS_KEY = "text_encoder.bert_model.embeddings.position_ids"
_TEXT_BATCH_SIZE = 64


class KadImageEncoder(nn.Module):
    """ResNet-50 that maps pixels (N, 3, H, W) to patch tokens (N, T, 768) in row-major order."""

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.resnet = resnet50()
        # The 224 px model omits the last ResNet stage.
        module_count = 7 if resolution == 224 else 8
        channel_count = 1024 if resolution == 224 else 2048
        self.res_features = nn.Sequential(*list(self.resnet.children())[:module_count])
        self.res_l1 = nn.Linear(channel_count, channel_count)
        self.res_l2 = nn.Linear(channel_count, HIDDEN_SIZE)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.res_features(pixels).flatten(2).transpose(1, 2)
        tokens: Tensor = self.res_l2(self.res_l1(patches).relu_())
        return tokens


class KadTextEncoder(nn.Module):
    """BERT that maps token ids and an attention mask, both (N, L), to embeddings (N, 768)."""

    def __init__(self) -> None:
        super().__init__()
        self.logit_scale = nn.Parameter(torch.zeros(()))  # Present in checkpoints, but unused.
        self.bert_model = BertModel(BertConfig())
        self.mlp_embed = nn.Sequential(
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        )

    def forward(self, token_ids: Ints, attention_mask: Ints) -> Tensor:
        device = self.logit_scale.device
        id_batches = torch.as_tensor(token_ids, device=device).split(_TEXT_BATCH_SIZE)
        mask_batches = torch.as_tensor(attention_mask, device=device).split(_TEXT_BATCH_SIZE)
        pooled_batches = [
            self.bert_model(batch_ids, batch_mask).pooler_output
            for batch_ids, batch_mask in zip(id_batches, mask_batches, strict=True)
        ]
        features: Tensor = self.mlp_embed(torch.cat(pooled_batches))
        return features


class KadNetwork(nn.Module):
    """Container of KAD's image encoder, text encoder and disease query network (`model`)."""

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.image_encoder = KadImageEncoder(resolution)
        self.text_encoder = KadTextEncoder()
        self.model = QueryNetwork()


def load_network(checkpoint_path: Path, resolution: int) -> KadNetwork:
    """Build the network and load all of its weights from a checkpoint.

    Args:
        checkpoint_path: KAD's best_valid.pt.
        resolution: Input size in pixels: 224, 512 or 1024.

    Raises:
        ModelError: If the checkpoint is for another resolution, or has missing or unexpected keys.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    state_dict: dict[str, Tensor] = {}
    for name in _STATE_DICT_NAMES:
        if not isinstance(checkpoint.get(name), dict):
            raise ModelError(
                f"The checkpoint {checkpoint_path} has no '{name}' state dict. Set weights= to "
                "KAD's best_valid.pt; the knowledge encoder's epoch_latest.pt is not used."
            )
        state_dict |= {f"{name}.{key}": tensor for key, tensor in checkpoint[name].items()}
    state_dict.pop(_POSITION_IDS_KEY, None)
    projection_weight = state_dict.get("image_encoder.res_l1.weight")
    if projection_weight is not None:
        valid_resolutions = (224,) if len(projection_weight) == 1024 else (512, 1024)
        if resolution not in valid_resolutions:
            valid_options = " or ".join(f"resolution={size}" for size in valid_resolutions)
            raise ModelError(
                f"The weight shapes in {checkpoint_path} do not match KAD with "
                f"resolution={resolution}. Set {valid_options}."
            )
    with no_init_weights():
        network = KadNetwork(resolution)
    load_strictly(network, state_dict, str(checkpoint_path))
    # The checkpoint stores these modules under two names. Only strict loading needs the aliases.
    del network.image_encoder.resnet, network.model.decoder_norm
    return network
