"""A minimal dual encoder for the conformance checks of fine-tuning adapters.

An input image is one row of pixels that encodes a feature vector, and the word embedding of a class
name is the class centroid. Both towers are close to the identity function.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from vlbench.components.arrays import Floats
from vlbench.components.runtime import Runtime
from vlbench.components.towers import Towers
from vlbench.models.finetuning.torch_towers import TorchTowers
from vlbench.models.torch_backbone import TorchBackbone

_VOCABULARY_SIZE = 512
_CONTEXT_LENGTH = 32
_PADDING_ID = 0


class _AttentionBlock(nn.Module):
    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_dim)
        self.q_proj = nn.Linear(feature_dim, feature_dim)
        self.k_proj = nn.Linear(feature_dim, feature_dim)
        self.v_proj = nn.Linear(feature_dim, feature_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm(tokens)
        attention_output = functional.scaled_dot_product_attention(
            self.q_proj(normalized), self.k_proj(normalized), self.v_proj(normalized)
        )
        return tokens + 0.002 * attention_output


@dataclass
class ToyDualEncoder(TorchBackbone):
    """A backbone with two attention blocks per tower and fixed random weights."""

    class_centroids: Mapping[str, Floats]
    """The centroid of each class in feature space, by class name."""

    def __post_init__(self) -> None:
        self.runtime = Runtime("cpu", threads=1)

    @property
    def feature_dim(self) -> int:
        return len(next(iter(self.class_centroids.values())))

    def build(self) -> nn.Module:
        feature_dim = self.feature_dim
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            embeddings = 0.02 * torch.randn(_VOCABULARY_SIZE, feature_dim)
            for class_name, centroid in self.class_centroids.items():
                embeddings[_hash_word(class_name)] = torch.tensor(centroid)
            towers = {
                modality: nn.Sequential(_AttentionBlock(feature_dim), _AttentionBlock(feature_dim))
                for modality in ("image", "text")
            }
            return nn.ModuleDict({"words": nn.Embedding.from_pretrained(embeddings), **towers})

    def prepare(self, image: Image.Image) -> Floats:
        return (np.asarray(image.resize((self.feature_dim, 1)), np.float32) - 128) / 12

    def forward_images(self, model: Any, pixels: Tensor) -> Mapping[str, Tensor]:
        return {"pooled": model.image(pixels.expand(-1, 2, -1)).mean(1)}

    def forward_texts(self, model: Any, texts: Sequence[str]) -> Tensor:
        token_ids = torch.tensor([_tokenize_text(text) for text in texts])
        features: Tensor = model.text(model.words(token_ids)).sum(1)
        return features

    def word_embedding(self, model: Any) -> nn.Module:
        embedding: nn.Module = model.words
        return embedding

    def create_towers(self, has_text: bool, blocks: int | None = None) -> Towers:
        """Create uncached trainable towers, with a text tower if `has_text` is true."""
        return TorchTowers(self, has_text, lambda _, images, compute: compute(images), blocks)


def _tokenize_text(text: str) -> list[int]:
    """Return the token ids of the words of `text`, truncated or padded to `_CONTEXT_LENGTH`."""
    token_ids = [_hash_word(word) for word in text.split()][:_CONTEXT_LENGTH]
    return token_ids + [_PADDING_ID] * (_CONTEXT_LENGTH - len(token_ids))


def _hash_word(word: str) -> int:
    """Map `word` to a token id other than `_PADDING_ID`."""
    return 1 + zlib.crc32(word.strip(".").encode()) % (_VOCABULARY_SIZE - 1)
