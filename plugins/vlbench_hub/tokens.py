"""Operations on the token sequences of image encoders."""

from typing import Any

from torch import Tensor, nn


class FirstTokenPooler(nn.Module):
    """Pooling layer that maps tokens (N, T, width) to the class token (N, width)."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


def flatten_to_tokens(features: Tensor, model: Any) -> Tensor:
    """Convert the last hidden state of `model` to a token sequence.

    Args:
        features: Tokens (N, T, width), or a feature map. A feature map has shape (N, width, H, W),
            or (N, H, W, width) if timm's `output_fmt` attribute is "NHWC".
        model: The model that computed `features`.

    Returns:
        Tokens of shape (N, T, width), in row-major order.
    """
    if features.ndim < 4:
        return features
    if getattr(model, "output_fmt", None) == "NHWC":
        return features.flatten(1, 2)
    return features.flatten(2).transpose(1, 2)
