"""The RBF kernel on L2-normalized features, and the predictor of the kernel methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlbench import Floats, Inputs, Predictor, to_probabilities
from vlbench_adapters.arrays import make_chunk_slices, normalize_features
from vlbench_adapters.base import PerEpisodeAdapter


def compute_rbf_kernel(cosines: Floats, beta: float) -> Floats:
    """Compute exp(-beta * (1 - cosines)), the RBF kernel of unit vectors with these `cosines`."""
    kernel: Floats = np.exp(beta * (cosines - 1))
    return kernel


@dataclass(frozen=True, eq=False)
class KernelPredictor(Predictor):
    """A linear head plus an RBF kernel expansion.

    For a normalized query q:
    logits = q @ weights.T + exp(-beta * (1 - q @ keys.T)) @ values + bias
    """

    weights: Floats
    """(K, D) weights of the linear head."""
    keys: Floats
    """(N, D) kernel centers, which are features of training images."""
    values: Floats
    """(N, K) kernel coefficients."""
    beta: float
    bias: Floats | float = 0.0
    multilabel: bool = False

    def compute_logits(self, queries: Floats) -> Floats:
        """Compute the (Q, K) logits of (Q, D) normalized `queries`."""
        logits = queries @ self.weights.T + self.bias
        for chunk in make_chunk_slices(len(queries), len(self.keys)):
            kernel = compute_rbf_kernel(queries[chunk] @ self.keys.T, self.beta)
            logits[chunk] += kernel @ self.values
        return logits

    def decision_function(self, inputs: Inputs) -> Floats:
        return self.compute_logits(normalize_features(inputs))

    def predict(self, inputs: Inputs) -> Floats:
        return to_probabilities(self.decision_function(inputs), self.multilabel)


class KernelAdapter(PerEpisodeAdapter):
    """An adapter that returns a `KernelPredictor`."""

    def restore(self, state: Mapping[str, Any]) -> Predictor:
        return KernelPredictor(**state)
