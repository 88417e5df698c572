"""CLIP-Adapter (Gao et al., IJCV 2024): a residual bottleneck MLP before the zero-shot head."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from vlbench import Episode, Floats, Inputs, Predictor, parallel_map, to_probabilities, unit
from vlbench_adapters.arrays import (
    compute_span_basis,
    compute_text_prototypes,
    count_correct,
    normalize_features,
)
from vlbench_adapters.base import MAX_TRAIN_SAMPLES, PerEpisodeAdapter, TunableAdapter
from vlbench_adapters.optimizers import MomentumSGD, compute_cosine_schedule, compute_logit_gradient

_RATIO_GRID = (0.2, 0.4, 0.6, 0.8)
_LEARNING_RATE_GRID = (0.1, 0.01, 0.001)


@dataclass(frozen=True, eq=False)
class ResidualPredictor(Predictor):
    """A linear head on features adapted by a residual MLP.

    For a normalized query q:
    logits = unit(ratio * relu(relu(q @ down) @ up) + (1 - ratio) * q) @ weights.T
    """

    down: Floats
    """(D, H) down-projection."""
    up: Floats
    """(H, D) up-projection."""
    ratio: float
    weights: Floats
    """(K, D) weights of the zero-shot head."""

    def predict(self, inputs: Inputs) -> Floats:
        queries = normalize_features(inputs)
        residual = np.maximum(np.maximum(queries @ self.down, 0) @ self.up, 0)
        adapted_features = self.ratio * residual + (1 - self.ratio) * queries
        return to_probabilities(unit(adapted_features) @ self.weights.T)


@dataclass(frozen=True)
class ClipAdapter(TunableAdapter, PerEpisodeAdapter):
    """A residual two-layer MLP on the image features, trained by full-batch SGD.

    Args:
        ratio: Weight of the MLP's output. The original features have weight 1 - `ratio`.
        rate: Initial learning rate.
        epochs: Number of SGD steps.
        search: Select `ratio` from 0.2 to 0.8 and `rate` from 0.1 to 0.001 by validation accuracy.
    """

    ratio: Annotated[float, Field(gt=0, lt=1)] = 0.2
    rate: PositiveFloat = 0.1
    epochs: PositiveInt = 300

    def max_rows(self, validating: bool) -> int | None:
        return MAX_TRAIN_SAMPLES

    def fit_episode(self, episode: Episode) -> Predictor:
        grid = [(self.ratio, self.rate)]
        if self.should_search(episode):
            grid = list(product(_RATIO_GRID, _LEARNING_RATE_GRID))

        def train_candidate(hyperparameters: tuple[float, float]) -> Predictor:
            ratio, learning_rate = hyperparameters
            return self._train_mlp(episode, ratio, learning_rate)

        def count_val_correct(predictor: Predictor) -> int:
            return int(count_correct(predictor.predict(episode.val), episode.val.labels))

        candidates = parallel_map(train_candidate, grid, episode.runtime.threads)
        return max(candidates, key=count_val_correct)

    def _train_mlp(self, episode: Episode, ratio: float, learning_rate: float) -> Predictor:
        """Train the MLP on `episode` with the residual weight `ratio`, and return its predictor.

        Training is in float32, and starts from PyTorch's default initialization at `learning_rate`.
        """
        features = normalize_features(episode.train)
        feature_dim = features.shape[1]
        hidden_dim = max(1, feature_dim // 4)
        rng = episode.rng("clip-adapter")
        down_weights = rng.uniform(-1, 1, (feature_dim, hidden_dim)) / np.sqrt(feature_dim)
        up_weights = rng.uniform(-1, 1, (hidden_dim, feature_dim)) / np.sqrt(hidden_dim)
        text_weights = episode.scale * unit(compute_text_prototypes(episode))

        # A hidden unit that no training image activates never receives a gradient, and the first
        # layer changes only within the span of the features. Only that subspace is trained.
        active_units = (features @ down_weights > 0).any(axis=0)
        basis = compute_span_basis(features)
        initial_first_layer = basis.T @ down_weights[:, active_units]
        coordinates = (features @ basis).astype(np.float32, order="C")
        first_layer = initial_first_layer.astype(np.float32, order="C")
        second_layer = up_weights[active_units].astype(np.float32, order="C")
        head = text_weights.astype(np.float32, order="C")
        # The adapted features are normalized, so dividing them by `ratio` has no effect.
        skip_connection = ((1 - ratio) / ratio * features).astype(np.float32)
        targets = episode.train.targets.T.copy()
        first_optimizer = MomentumSGD(first_layer)
        second_optimizer = MomentumSGD(second_layer)
        second_gradient = np.empty_like(second_layer)
        for lr_factor in compute_cosine_schedule(self.epochs):
            hidden = np.maximum(coordinates @ first_layer, 0)
            outputs = hidden @ second_layer
            relu_mask = outputs > 0
            outputs *= relu_mask
            outputs += skip_connection
            inverse_norms = 1 / np.sqrt(np.vecdot(outputs, outputs))
            logits = head @ outputs.T * inverse_norms

            logit_gradient = compute_logit_gradient(logits.copy(), targets) * inverse_norms
            # `outputs` is reused for the radial component, which normalization removes.
            outputs *= ((logit_gradient * logits).sum(axis=0) * inverse_norms)[:, None]
            output_gradient = logit_gradient.T @ head
            output_gradient -= outputs
            output_gradient *= relu_mask
            first_gradient = coordinates.T @ (output_gradient @ second_layer.T * (hidden > 0))
            np.matmul(hidden.T, output_gradient, out=second_gradient)
            first_optimizer.step(first_gradient, learning_rate * lr_factor)
            second_optimizer.step(second_gradient, learning_rate * lr_factor)

        down_weights[:, active_units] += basis @ (first_layer - initial_first_layer)
        up_weights[active_units] = second_layer
        settings = {"ratio": ratio, "rate": learning_rate}
        return ResidualPredictor(down_weights, up_weights, ratio, text_weights, settings=settings)

    def restore(self, state: Mapping[str, Any]) -> Predictor:
        return ResidualPredictor(**state)
