"""Label spreading (Zhou et al., NeurIPS 2003), the semi-supervised baseline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from vlbench import Episode, Floats, Inputs, Ints, Predictor
from vlbench_adapters.arrays import find_unlabeled_indices, make_chunk_slices, normalize_features
from vlbench_adapters.base import MAX_TRAIN_SAMPLES, PerEpisodeAdapter


def _find_nearest_neighbors(cosines: Floats, neighbor_count: int) -> Ints:
    """Return the column indices of up to `neighbor_count` largest `cosines` in each row."""
    return np.argsort(-cosines, axis=1, kind="stable")[:, :neighbor_count]


@dataclass(frozen=True, eq=False)
class NearestNeighborPredictor(Predictor):
    """A predictor that averages the `values` of the `neighbours` nearest `keys` of each query."""

    keys: Floats
    """(N, D) normalized features of the graph's nodes."""
    values: Floats
    """(N, K) class probabilities of the nodes."""
    neighbours: int

    def predict(self, inputs: Inputs) -> Floats:
        queries = normalize_features(inputs)
        neighbor_indices = [
            _find_nearest_neighbors(queries[chunk] @ self.keys.T, self.neighbours)
            for chunk in make_chunk_slices(len(queries), len(self.keys))
        ]
        probabilities: Floats = self.values[np.concatenate(neighbor_indices)].mean(axis=1)
        return probabilities


@dataclass(frozen=True)
class LabelSpreading(PerEpisodeAdapter):
    """Label propagation on a nearest-neighbor graph: F = (I - alpha * S)^-1 Y.

    S is the symmetrically normalized adjacency matrix of the labeled and unlabeled images. Y holds
    the labels, scaled so that each class has the same total. The prediction for a test image is
    the mean of its nearest neighbors' normalized rows of F.

    Args:
        neighbours: Number of nearest neighbors of each image.
        alpha: Weight of the neighbors' labels relative to the initial labels.
    """

    neighbours: PositiveInt = 7
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.8

    def max_rows(self, validating: bool) -> int:
        return MAX_TRAIN_SAMPLES

    def fit_episode(self, episode: Episode) -> Predictor:
        features = normalize_features(episode.train)
        targets = episode.train.targets
        if len(episode.unlabelled):
            unlabeled_features = normalize_features(episode.unlabelled)
            features = np.vstack([features, unlabeled_features[find_unlabeled_indices(episode)]])
        node_count = len(features)
        # If all images were neighbors, all predictions would be equal.
        neighbor_count = min(self.neighbours, node_count // 2)

        cosines = features @ features.T
        np.fill_diagonal(cosines, -np.inf)
        adjacency = np.zeros_like(cosines)
        np.put_along_axis(adjacency, _find_nearest_neighbors(cosines, neighbor_count), 1, axis=1)
        adjacency = np.maximum(adjacency, adjacency.T)
        sqrt_degrees = np.sqrt(np.maximum(adjacency.sum(axis=1), 1))

        initial_labels = np.zeros((node_count, targets.shape[1]))
        initial_labels[: len(targets)] = targets / np.maximum(targets.sum(axis=0), 1)
        system = np.eye(node_count) - self.alpha * adjacency / np.outer(sqrt_degrees, sqrt_degrees)
        # The lower bound gives uniform probabilities to nodes with no path to a labeled node.
        class_scores = np.maximum(np.linalg.solve(system, initial_labels), 1e-12)
        probabilities = class_scores / class_scores.sum(axis=1)[:, None]
        return NearestNeighborPredictor(features, probabilities, max(neighbor_count, 1))

    def restore(self, state: Mapping[str, Any]) -> Predictor:
        return NearestNeighborPredictor(**state)
