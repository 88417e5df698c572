"""The `pixelhop` backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
lazy from PIL.Image import Image, Resampling

from vlbench import Backbone, ConfigError, Floats

lazy from .encoder import PixelHopEncoder


@dataclass
class PixelHop(Backbone):
    """PixelHop++ followed by a PCA of each channel, fitted on the unlabeled training images.

    size: Side length of the square grayscale input, resized with bicubic interpolation.
    levels: Depth of the tree of Saab transforms.
    threshold: Minimum energy of a retained channel.
    vectors: Maximum number of tokens into which the concatenated components are split.
    width: Dimension of each token. The pooled features are the leading components of each
        channel, about `width` in total.
    """

    size: PositiveInt = 206
    levels: Annotated[int, Field(gt=0, le=8)] = 3
    threshold: Annotated[float, Field(gt=0, lt=1)] = 5e-5
    vectors: PositiveInt = 15
    width: PositiveInt = 2048

    def __post_init__(self) -> None:
        # Each level removes a one-pixel border, then halves the resolution.
        min_size = 3 * 2**self.levels - 2
        if self.size < min_size:
            raise ConfigError(
                f"pixelhop size must be at least {min_size} for levels={self.levels}, got "
                f"{self.size}. Increase 'size' or decrease 'levels'."
            )

    def prepare(self, image: Image) -> NDArray[np.uint8]:
        return np.asarray(image.convert("L").resize((self.size, self.size), Resampling.BICUBIC))

    def fit(self, images: Sequence[Any]) -> Mapping[str, NDArray[Any]]:
        encoder = PixelHopEncoder.fit(
            images,
            depth=self.levels,
            threshold=self.threshold,
            max_features=self.vectors * self.width,
            thread_count=self.runtime.threads,
        )
        return encoder.to_state()

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        self._encoder = PixelHopEncoder.from_state(state)

    def encode_images(self, images: Sequence[Any], tokens: bool = False) -> Mapping[str, Floats]:
        level_scores = self._encoder.encode_images(images, self.runtime.threads)
        channel_count = sum(scores.shape[1] for scores in level_scores)
        pooled_component_count = max(1, self.width // channel_count)
        leading_scores = [scores[..., :pooled_component_count] for scores in level_scores]
        features = {"pooled": _concatenate_levels(leading_scores)}
        if tokens:
            all_scores = _concatenate_levels(level_scores)
            padding = -all_scores.shape[1] % self.width
            padded_scores = np.pad(all_scores, ((0, 0), (0, padding)))
            features["tokens"] = padded_scores.reshape(len(images), -1, self.width)
        return features


def _concatenate_levels(level_scores: Sequence[Floats]) -> Floats:
    return np.concatenate([scores.reshape(len(scores), -1) for scores in level_scores], axis=1)
