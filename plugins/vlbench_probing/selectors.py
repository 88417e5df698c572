"""Baseline prompt selectors, which use no features."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from vlbench import Adapter, Episode, Ints, Selector


@dataclass(frozen=True)
class RandomPrompts(Selector):
    """A random sample of each class's prompts, without replacement.

    Args:
        k: Number of prompts per class. A pool of at most `k` prompts is selected entirely.
    """

    k: PositiveInt = 10

    def select(self, episode: Episode, adapter: Adapter) -> list[Ints]:
        return episode.draw_prompts(self.k)


class AllPrompts(Selector):
    """The entire prompt pool of each class."""

    def select(self, episode: Episode, adapter: Adapter) -> list[Ints]:
        return [np.arange(len(texts)) for texts in episode.prompts.texts]
