"""Selectors, which select the prompts that an adapter trains on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from vlbench.components.adapter import Adapter
from vlbench.components.arrays import Ints
from vlbench.components.episode import Episode
from vlbench.components.spec import Component


class Selector(Component, ABC):
    """Base class of prompt selection methods, which choose the prompts that an adapter trains on.

    Implement `select`. An adapter that declares the `prompts` input runs once per selector, and
    receives only the selected prompts.
    """

    @abstractmethod
    def select(self, episode: Episode, adapter: Adapter) -> Sequence[Ints]:
        """Select a subset of each class's prompt pool.

        Args:
            episode: The complete prompt pools, and every input that the `Spec` of the selector or
                of the adapter declares.
            adapter: The adapter that will train on the selection. The selector may call its `fit`
                to evaluate candidate prompts.

        Returns:
            For each class in `episode.classes`, a non-empty array of unique indices into its pool.
        """

    def select_many(
        self, episodes: Sequence[Episode], adapter: Adapter
    ) -> Iterable[Sequence[Ints]]:
        """Select prompts for each episode. Override it to batch the work of several episodes.

        Args:
            episodes: Episodes of the same task and backbone.
            adapter: The adapter that will train on the selections.

        Returns:
            The selection that `select` would return for each episode, in order.
        """
        return (self.select(episode, adapter) for episode in episodes)

    def own_shots(self) -> int | None:
        """Return the number of labeled images per class to select prompts on.

        These images are counted in the leaderboard's `labels` column.

        Returns:
            A fixed shot count, or None (the default) to use the adapter's training samples.
        """
        return None
