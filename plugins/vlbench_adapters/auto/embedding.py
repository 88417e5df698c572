"""The embedding of `auto`: a weighted concatenation of pooled features and intermediate layers.

L is the number of layers, C the number of components per layer, and W = D + L * C.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from vlbench import Floats, Inputs, LayerProjection, unit
from vlbench_adapters.arrays import normalize_features
from vlbench_adapters.auto.posteriors import MIN_VARIANCE, infer_kernel_weights

_POOLED_PRIOR_FRACTION = 0.25
"""The pooled features' prior fraction of the variance. The layers divide the remainder equally."""


@dataclass(frozen=True, eq=False)
class LayerEmbedding(LayerProjection):
    """A `LayerProjection` whose output is concatenated with the normalized pooled features."""

    _cache: WeakKeyDictionary[Inputs, Floats] = field(default_factory=WeakKeyDictionary)
    """Projected layers, cached because a run's episodes share their unlabeled and test images."""

    def embed_inputs(self, inputs: Inputs) -> Floats:
        """Embed `inputs` as (N, W) float64: normalized pooled features, then projected layers."""
        if inputs not in self._cache:
            self._cache[inputs] = self.project_layers(inputs.layers)
        return np.hstack([normalize_features(inputs), self._cache[inputs]])


def infer_column_scales(
    embeddings: Floats, targets: Floats, projection: LayerProjection
) -> tuple[Floats, Floats]:
    """Infer the weights of the 1 + L column blocks: the pooled features, then each layer.

    Args:
        embeddings: (N, W) unscaled embeddings.
        targets: (N, K) targets.
        projection: The projection that produced the trailing L * C columns.

    Returns:
        The (W,) column scales, and each block's fraction of the variance after scaling, with shape
        (1 + L,). If every block of an embedding has unit norm, so does the scaled embedding.
    """
    layer_count, _, component_count = projection.axes.shape
    pooled_dim = embeddings.shape[1] - layer_count * component_count
    block_widths = [pooled_dim] + [component_count] * layer_count
    blocks = np.split(embeddings - embeddings.mean(axis=0), np.cumsum(block_widths)[:-1], axis=1)
    variances = np.array([np.square(block).sum() / (len(embeddings) - 1) for block in blocks])
    has_variance = variances >= MIN_VARIANCE / len(blocks)
    layer_prior = (1 - _POOLED_PRIOR_FRACTION) / layer_count
    prior = np.array([_POOLED_PRIOR_FRACTION] + [layer_prior] * layer_count)[has_variance]
    kernels = np.stack(
        [blocks[i] @ blocks[i].T / variances[i] for i in np.flatnonzero(has_variance)]
    )
    variance_fractions = np.zeros(len(blocks))
    variance_fractions[has_variance] = infer_kernel_weights(kernels, targets, prior / prior.sum())
    block_scales = unit(np.sqrt(variance_fractions / np.maximum(variances, MIN_VARIANCE)))
    return np.repeat(block_scales, block_widths), variance_fractions
