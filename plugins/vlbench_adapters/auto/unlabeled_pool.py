"""Cached similarities to the unlabeled images, which are most of the kernel centers.

The layer weights differ between episodes, but the cosine of two images' pooled features does not.
That term is the most expensive part of the dot products, so it is computed once per run.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from vlbench import Floats, Inputs, Ints
from vlbench_adapters.arrays import normalize_features
from vlbench_adapters.auto.embedding import LayerEmbedding

MAX_CACHED_SAMPLES = 2000
"""Inputs with more images than this bypass the cosine cache, to bound its memory use."""


@dataclass(frozen=True, eq=False)
class UnlabeledPool:
    """The U unlabeled images of a run, with a cache of their cosines to other images."""

    projection: LayerEmbedding
    features: Floats
    """(U, D) normalized pooled features."""
    _cache: WeakKeyDictionary[Inputs, tuple[Floats, Floats]] = field(
        default_factory=WeakKeyDictionary
    )

    def get_embeddings_and_cosines(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """Return the (N, W) embeddings of `inputs`, and (N, U) pooled cosines with `features`."""
        if inputs not in self._cache:
            embeddings = self.projection.embed_inputs(inputs)
            self._cache[inputs] = (embeddings, normalize_features(inputs) @ self.features.T)
        return self._cache[inputs]

    def compute_kernel_centers(
        self, pool_inputs: Inputs, indices: Ints, scales: Floats
    ) -> tuple[Floats, Floats]:
        """Compute the scaled embeddings of `pool_inputs` at `indices`, and their Gram matrix.

        Args:
            pool_inputs: The unlabeled images from which this pool was built.
            indices: (M,) indices into `pool_inputs`.
            scales: (W,) column scales.

        Returns:
            A `(centers, gram)` tuple: the (M, W) kernel centers and their (M, M) dot products.
        """
        embeddings, cosines = self.get_embeddings_and_cosines(pool_inputs)
        centers = embeddings[indices]
        centers *= scales
        layer_centers = centers[:, self.features.shape[1] :]
        gram = layer_centers @ layer_centers.T
        gram += scales[0] ** 2 * cosines[indices].take(indices, axis=1)
        return centers, gram

    def compute_dot_products(
        self, inputs: Inputs, centers: Floats, indices: Ints, scales: Floats
    ) -> Floats:
        """Compute the (N, M) dot products of the scaled embeddings of `inputs` with `centers`.

        `centers` must come from `compute_kernel_centers` with the same `indices` and `scales`.
        """
        embeddings, cosines = self.get_embeddings_and_cosines(inputs)
        layer_columns = slice(self.features.shape[1], None)
        scaled_layers = embeddings[:, layer_columns] * scales[layer_columns]
        dot_products: Floats = scaled_layers @ centers[:, layer_columns].T
        dot_products += scales[0] ** 2 * cosines.take(indices, axis=1)
        return dot_products
