"""The input transforms of the probes. N is samples, K classes and D the feature dimension."""

from collections.abc import Sequence

import numpy as np

from vlbench import Floats, unit

_PRIOR_SAMPLE_COUNT = 10
"""Each variance is shrunk toward the median variance, with the weight of this many samples."""
_MAX_ROUNDING_VARIANCE = 1e-20


class Normalizer:
    """The paper's transform: L2 normalization, for a head without a bias."""

    def transform_images(self, pooled: Floats) -> Floats:
        """Return the head's inputs for the (N, D) image features `pooled`."""
        return unit(pooled)

    def transform_prompts(self, pools: Sequence[Floats]) -> list[Floats]:
        """Return the head's inputs for each class's prompt features in `pools`."""
        return [unit(pool) for pool in pools]

    def convert_head(self, weights: Floats) -> tuple[Floats, Floats | float]:
        """Convert `weights` to the equivalent weights and bias on L2-normalized features."""
        return weights, 0.0


class Standardizer(Normalizer):
    """Standardization of the L2-normalized features, followed by a constant input for the bias.

    The standardized features are divided by sqrt(D), so that their length stays near 1, which the
    learning rates assume.

    Args:
        pooled: (N, D) features of the images from which the means and variances are estimated.
        is_isotropic: Whether to preserve the relative scales of the dimensions. If true, the
            features are also rotated, because AdamW would amplify low-variance dimensions.
    """

    def __init__(self, pooled: Floats, is_isotropic: bool) -> None:
        features = unit(pooled.astype(np.float64))
        variances = features.var(axis=0)
        if is_isotropic:
            variances[:] = variances.mean()
        nonzero_variances = variances[variances > _MAX_ROUNDING_VARIANCE]
        prior_variance = np.median(nonzero_variances) if len(nonzero_variances) else 1.0
        prior_weight = _PRIOR_SAMPLE_COUNT / (len(features) + _PRIOR_SAMPLE_COUNT)
        variances = (1 - prior_weight) * variances + prior_weight * prior_variance
        self._is_isotropic = is_isotropic
        self._mean = features.mean(axis=0)
        self._scales = np.sqrt(len(variances) * variances)

    def transform_images(self, pooled: Floats) -> Floats:
        return _append_constant(self._scale_features(unit(pooled) - self._mean))

    def transform_prompts(self, pools: Sequence[Floats]) -> list[Floats]:
        # Texts are far from all images (the modality gap), so they are centered on their own mean.
        pools = super().transform_prompts(pools)
        text_mean = np.mean([pool.mean(axis=0) for pool in pools], axis=0)
        return [_append_constant(unit(self._scale_features(pool - text_mean))) for pool in pools]

    def convert_head(self, weights: Floats) -> tuple[Floats, Floats | float]:
        feature_weights = self._scale_features(weights[:, :-1])
        return feature_weights, weights[:, -1] - feature_weights @ self._mean

    def _scale_features(self, vectors: Floats) -> Floats:
        """Apply the transform's symmetric linear part to `vectors` (features or weights)."""
        scaled_vectors: Floats = vectors / self._scales
        if self._is_isotropic:
            # The Hartley transform is orthogonal, and spreads each dimension over all others.
            spectrum = np.fft.fft(scaled_vectors, norm="ortho")
            scaled_vectors = spectrum.real - spectrum.imag
        return scaled_vectors


def _append_constant(features: Floats) -> Floats:
    return np.pad(features.astype(np.float32), ((0, 0), (0, 1)), constant_values=1)
