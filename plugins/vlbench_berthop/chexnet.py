"""The `chexnet` backbone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import torch
lazy from PIL.Image import Image
lazy from torch import Tensor, nn
lazy from torchvision import models
lazy from torchvision.transforms import functional

from vlbench import (
    ModelError,
    TorchBackbone,
    cache_folder,
    load_strictly,
    path_digest,
    read_checkpoint,
)

_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]


@dataclass
class CheXNet(TorchBackbone):
    """DenseNet-121 with one token per crop: four corners and the center, and their mirror images.

    weights: Checkpoint of torchvision's DenseNet-121 with three input channels. Its keys may have
        any prefix. Defaults to `weights/chexnet.pth.tar` in the cache directory.
    """

    weights: Path | None = None

    def _get_checkpoint_path(self) -> Path:
        checkpoint_path = self.weights or cache_folder("weights", "chexnet.pth.tar")
        if not checkpoint_path.is_file():
            raise ModelError(
                f"CheXNet checkpoint not found: {checkpoint_path}. The authors released no "
                "weights. Save a DenseNet-121 checkpoint at that path, or use chexnet:weights=FILE."
            )
        return checkpoint_path

    def fingerprint(self) -> str:
        return path_digest(self._get_checkpoint_path())

    def build(self) -> nn.Module:
        checkpoint_path = self._get_checkpoint_path()
        checkpoint = read_checkpoint(checkpoint_path)
        model: nn.Module = models.densenet121().features
        # Legacy checkpoints lack `num_batches_tracked`, which does not affect inference.
        state_dict = {
            key: tensor for key, tensor in model.state_dict().items() if "num_batches" in key
        }
        for key, tensor in checkpoint.get("state_dict", checkpoint).items():
            _, _, parameter_name = key.partition("features.")
            if parameter_name:
                # Legacy torchvision checkpoints use `norm.1` in place of `norm1`.
                state_dict[re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", parameter_name)] = tensor
        load_strictly(model, state_dict, str(checkpoint_path))
        return model

    def prepare(self, image: Image) -> Any:
        pixels = functional.to_tensor(functional.resize(image.convert("RGB"), 256))
        pixels = functional.normalize(pixels, _IMAGENET_MEAN, _IMAGENET_STD)
        return torch.stack(functional.ten_crop(pixels, 224))

    def forward_images(self, model: Any, pixels: Tensor) -> Mapping[str, Tensor]:
        tokens = torch.stack([model(crops).relu().mean((2, 3)) for crops in pixels])
        return {"pooled": tokens.mean(1), "tokens": tokens}
