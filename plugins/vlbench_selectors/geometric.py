"""Prompt selection by cosine similarity.

Ties go to the prompt with the lower index, and a pool of at most `k` prompts is selected entirely.
Cosines are computed with `vecdot`, which gives duplicate prompts exactly equal values; `@` may not.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from vlbench import Adapter, Episode, Floats, Ints, Selector, unit


@dataclass(frozen=True)
class DiversePrompts(Selector):
    """Farthest-point sampling of each class's prompts, from the prompt nearest to their mean.

    Args:
        k: Number of prompts per class.
    """

    k: PositiveInt = 10

    def select(self, episode: Episode, adapter: Adapter) -> list[Ints]:
        return [
            self._sample_farthest_points(unit(pool.astype(np.float64)))
            for pool in episode.prompts.features
        ]

    def _sample_farthest_points(self, pool: Floats) -> Ints:
        """Return up to `k` indices into the normalized (prompts, D) `pool`, in selection order."""
        selected_indices = [np.vecdot(pool, pool.mean(axis=0)).argmax()]
        max_similarity = np.full(len(pool), -np.inf)
        while len(selected_indices) < min(self.k, len(pool)):
            last_index = selected_indices[-1]
            max_similarity = np.maximum(max_similarity, np.vecdot(pool, pool[last_index]))
            max_similarity[last_index] = np.inf
            selected_indices.append(max_similarity.argmin())
        return np.array(selected_indices)


@dataclass(frozen=True)
class NearestPrompts(Selector):
    """The prompts with the highest mean cosine similarity to their class's training images.

    For a class without training images, the prompts nearest to the mean prompt are selected.

    Args:
        k: Number of prompts per class.
    """

    k: PositiveInt = 10

    def select(self, episode: Episode, adapter: Adapter) -> list[Ints]:
        image_features = unit(episode.train.pooled)
        selections: list[Ints] = []
        for prompt_features, class_targets in zip(
            episode.prompts.features, episode.train.targets.T, strict=True
        ):
            pool = unit(prompt_features.astype(np.float64))
            references = image_features[class_targets > 0] if class_targets.any() else pool
            similarities = np.vecdot(pool, references.mean(axis=0))
            selections.append(np.argsort(-similarities, kind="stable")[: self.k])
        return selections
