"""Prompt selection by SHAP values: Algorithm 2 of Wu and Zhou."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import PositiveInt
lazy import shap

from vlbench import Adapter, ConfigError, Episode, Floats, Ints, LinearPredictor, Selector, unit


def compute_shap_values(weights: Floats, background: Floats, features: Floats) -> Floats:
    """Compute the SHAP values of `features` for the logit of `weights`.

    The feature dimensions are assumed to be independent.

    Args:
        weights: (D,) weights of the class.
        background: (M, D) samples that define the expected logit.
        features: (N, D) samples to explain.

    Returns:
        (N, D) SHAP values.
    """
    # By default, shap would subsample the background to 100 rows.
    masker = shap.maskers.Independent(background, max_samples=len(background))
    shap_values: Floats = shap.LinearExplainer((weights, 0.0), masker).shap_values(features)
    return shap_values


@dataclass(frozen=True)
class ShapSelector(Selector):
    """The prompts with the largest SHAP values in a linear head trained on random prompts.

    Args:
        k: Number of prompts per class to select. Ties go to the prompt with the lower index.
        shots: Images per class for training the head. Defaults to the episode's shot count. The
            paper always uses 16. These images are counted in the `labels` column.
        texts: Random prompts per class for training the head.
        rank: How a prompt's SHAP values for its class are aggregated over the feature dimensions.
            `absolute` is the mean magnitude. `signed` is the sum, which gives the same ranking
            as the class's logit.
    """

    k: PositiveInt = 10
    shots: PositiveInt | None = None
    texts: PositiveInt = 15
    rank: Literal["absolute", "signed"] = "absolute"

    def own_shots(self) -> int | None:
        return self.shots

    def select(self, episode: Episode, adapter: Adapter) -> list[Ints]:
        (selection,) = self.select_many([episode], adapter)
        return selection

    def select_many(self, episodes: Sequence[Episode], adapter: Adapter) -> Iterator[list[Ints]]:
        training_episodes = [
            replace(episode, prompts=episode.prompts.take(episode.draw_prompts(self.texts)))
            for episode in episodes
        ]
        predictors = adapter.fit_many(training_episodes)
        for predictor, training_episode, episode in zip(
            predictors, training_episodes, episodes, strict=True
        ):
            if not isinstance(predictor, LinearPredictor):
                raise ConfigError(
                    "Selector 'shap' requires an adapter that returns a LinearPredictor, but "
                    f"{type(adapter).__name__} returned {type(predictor).__name__}. Use an adapter "
                    "with a linear head, such as cross-modal, or another selector."
                )
            background = unit(
                np.concatenate([training_episode.train.pooled, *training_episode.prompts.features])
            )
            yield [
                self._select_top_k(compute_shap_values(weights, background, unit(pool)))
                for weights, pool in zip(predictor.weights, episode.prompts.features, strict=True)
            ]

    def _select_top_k(self, shap_values: Floats) -> Ints:
        scores: Floats
        if self.rank == "absolute":
            scores = np.abs(shap_values).mean(axis=1)
        else:
            scores = shap_values.sum(axis=1)
        return np.argsort(-scores, kind="stable")[: self.k]
