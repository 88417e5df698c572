"""Categorical naive Bayes, which has no hyperparameters and needs only one sample per class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlbench import Adapter, Episode, Floats, Inputs, Predictor, to_probabilities

_UNSEEN_VALUE_INDEX = -1


@dataclass(frozen=True, eq=False)
class NaiveBayesPredictor(Predictor):
    """A predictor whose logits are the sum of the weights of a sample's metadata values."""

    values: Mapping[str, Mapping[str, int]]
    """The row index in `weights`, by column name and value."""
    weights: Floats
    """(value count + 1, K) weights. The last row is zero, for values absent from training."""
    multilabel: bool

    def predict(self, inputs: Inputs) -> Floats:
        logits = np.zeros((len(inputs), self.weights.shape[1]))
        for column, value_indices in self.values.items():
            row_indices = [
                value_indices.get(value, _UNSEEN_VALUE_INDEX) for value in inputs.attributes[column]
            ]
            logits += self.weights[row_indices]
        return to_probabilities(logits, self.multilabel)


class MetadataNaiveBayes(Adapter):
    """A baseline that measures how well acquisition and demographic metadata predict the labels.

    The baseline is added to every run whose dataset has metadata columns, and is trained on all
    labels that any method in the run uses.
    """

    def fit(self, episode: Episode) -> NaiveBayesPredictor:
        labeled_sets = [examples for examples in (episode.train, episode.val) if len(examples)]
        targets = np.concatenate([examples.targets for examples in labeled_sets]).astype(np.float64)
        value_indices: dict[str, dict[str, int]] = {}
        weights: list[Floats] = []
        for column in episode.train.attributes:
            values = [value for examples in labeled_sets for value in examples.attributes[column]]
            categories, codes = np.unique(values, return_inverse=True)
            indicators = np.eye(len(categories))[codes].T
            column_weights = _compute_log_likelihoods(indicators @ targets)
            if episode.multilabel:
                column_weights -= _compute_log_likelihoods(indicators @ (1 - targets))
            value_indices[column] = {
                category: row_index
                for row_index, category in enumerate(categories.tolist(), start=len(weights))
            }
            weights.extend(column_weights)
        weights.append(np.zeros(targets.shape[1]))
        return NaiveBayesPredictor(value_indices, np.array(weights), episode.multilabel)

    def restore(self, state: Mapping[str, Any]) -> NaiveBayesPredictor:
        return NaiveBayesPredictor(**state)


def _compute_log_likelihoods(value_counts: Floats) -> Floats:
    """Compute log P(value | class) from (values, K) `value_counts`, with Laplace smoothing."""
    smoothed_counts = value_counts + 1
    log_likelihoods: Floats = np.log(smoothed_counts / smoothed_counts.sum(axis=0))
    return log_likelihoods
