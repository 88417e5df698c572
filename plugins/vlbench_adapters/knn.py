"""The weighted k-nearest-neighbor classifier of Wu et al. (CVPR 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from vlbench import Episode, Floats, Inputs, Predictor, unit
from vlbench_adapters.arrays import compute_feature_scales, make_chunk_slices, normalize_features
from vlbench_adapters.base import PerEpisodeAdapter


@dataclass(frozen=True, eq=False)
class KnnPredictor(Predictor):
    """A predictor in which the `k` nearest `keys` vote, with weight exp(cosine / `temperature`)."""

    feature_mean: Floats
    feature_scales: Floats
    keys: Floats
    """(N, D) standardized features of the training images, with unit length."""
    positive_votes: Floats
    """(N, K) vote of each training image for each class."""
    negative_votes: Floats
    """(N, K) vote of each training image against each class."""
    k: int
    temperature: float

    def predict(self, inputs: Inputs) -> Floats:
        queries = unit((normalize_features(inputs) - self.feature_mean) / self.feature_scales)
        probabilities = np.empty((len(queries), self.positive_votes.shape[1]))
        for chunk in make_chunk_slices(len(queries), len(self.keys)):
            cosines = queries[chunk] @ self.keys.T
            # All keys that tie with the k-th vote, so the result is independent of their order.
            min_cosines = np.partition(cosines, -self.k, axis=1)[:, -self.k, None]
            weights = np.exp((cosines - cosines.max(axis=1, keepdims=True)) / self.temperature)
            weights *= cosines >= min_cosines
            positive_totals = weights @ self.positive_votes
            negative_totals = weights @ self.negative_votes
            probabilities[chunk] = positive_totals / (positive_totals + negative_totals)
        return probabilities


@dataclass(frozen=True)
class Knn(PerEpisodeAdapter):
    """A vote of the training images with the highest cosine similarity, on standardized features.

    Votes are divided by the size of their class, so that every class has the same total weight.

    Args:
        k: Number of neighbors. All training images vote if there are fewer than `k`.
        temperature: A neighbor's weight is exp(cosine similarity / `temperature`).
    """

    k: PositiveInt = 50
    temperature: PositiveFloat = 0.15

    def fit_episode(self, episode: Episode) -> Predictor:
        features = normalize_features(episode.train)
        feature_scales = compute_feature_scales(episode)
        targets = episode.train.targets.astype(np.float64)
        positive_votes = _divide_by_class_size(targets)
        if episode.multilabel:
            negative_votes = _divide_by_class_size(1 - targets)
            feature_mean = features.mean(axis=0)
        else:
            negative_votes = positive_votes.sum(axis=1, keepdims=True) - positive_votes
            # Centering on the mean of all images would remove the direction of a dominant class.
            feature_mean = np.average(features, axis=0, weights=positive_votes.sum(axis=1))
        return KnnPredictor(
            feature_mean=feature_mean,
            feature_scales=feature_scales,
            keys=unit((features - feature_mean) / feature_scales),
            positive_votes=positive_votes,
            negative_votes=negative_votes,
            k=min(self.k, len(features)),
            temperature=self.temperature,
        )

    def restore(self, state: Mapping[str, Any]) -> Predictor:
        return KnnPredictor(**state)


def _divide_by_class_size(targets: Floats) -> Floats:
    votes: Floats = targets / np.maximum(targets.sum(axis=0), 1)
    return votes
