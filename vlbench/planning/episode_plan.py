"""The samples that one method sees in one episode."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlbench.components.arrays import Ints
from vlbench.errors import ConfigError
from vlbench.planning.method_grid import MethodConfig
from vlbench.splits.episodes import EpisodeIndices, EpisodeKey, EpisodeSampler
from vlbench.utils.cache_paths import cache_folder
from vlbench.utils.hashing import hash_values


@dataclass(frozen=True, eq=False)
class EpisodePlan:
    """The sample indices of a method's adapter and selector in one episode."""

    key: EpisodeKey
    adapter_indices: EpisodeIndices
    selector_indices: EpisodeIndices
    checkpoint_scope: tuple[str, ...]
    """The comparison key, split key and method key, which make `key` globally unique."""

    @property
    def checkpoint_directory(self) -> Path:
        return cache_folder("work", hash_values(*self.checkpoint_scope, self.key))


def plan_episodes(
    method_config: MethodConfig,
    sampler: EpisodeSampler,
    keys: Iterable[EpisodeKey],
    checkpoint_scope: tuple[str, ...],
) -> tuple[EpisodePlan, ...]:
    """Return an `EpisodePlan` for each of `keys`, with indices drawn by `sampler`.

    Raises:
        SplitError: If a class has too few samples for an episode.
    """
    episodes = []
    for key in keys:
        adapter_indices = sampler.sample_episode(key, "validation" in method_config.adapter_inputs)
        selector_indices = adapter_indices
        if method_config.selector:
            selector_shots = method_config.selector.component.own_shots() or key.shots
            selector_indices = sampler.sample_episode(
                EpisodeKey(selector_shots, key.seed), "validation" in method_config.selector_inputs
            )
        episodes.append(EpisodePlan(key, adapter_indices, selector_indices, checkpoint_scope))
    return tuple(episodes)


def collect_labeled_indices(episodes: Iterable[EpisodePlan]) -> Ints:
    """Return the sorted indices of all samples whose labels the method sees in `episodes`."""
    index_arrays = [
        array
        for episode in episodes
        for indices in {episode.adapter_indices, episode.selector_indices}
        for array in (indices.train, indices.val)
    ]
    return np.unique(np.concatenate(index_arrays))


def check_training_size(method_config: MethodConfig, episodes: Iterable[EpisodePlan]) -> None:
    """Raise `ConfigError` if any of `episodes` exceeds the adapter's `max_rows`."""
    limit = method_config.adapter.component.max_rows("validation" in method_config.adapter_inputs)
    train_count = max(
        len(indices.train)
        for episode in episodes
        for indices in (episode.adapter_indices, episode.selector_indices)
    )
    if limit is not None and train_count > limit:
        raise ConfigError(
            f"{method_config.adapter.label} supports at most {limit:,} training images, but an "
            f"episode has {train_count:,}. Decrease --shots, or choose another adapter."
        )
