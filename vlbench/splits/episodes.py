"""Samples each episode's training and validation indices from the seed and the data's content."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlbench.components.arrays import Ints
from vlbench.errors import SplitError
from vlbench.splits.hold_out import NO_INDICES, Split, hold_out_groups
from vlbench.splits.protocol import Protocol, Shots

MAX_VAL_SHOTS = 4
VAL_FRACTION = 0.1


class EpisodeKey(NamedTuple):
    """The identifier of an episode within one method and fold."""

    shots: Shots
    seed: int


@dataclass(frozen=True, eq=False)
class EpisodeIndices:
    """The sample indices of one episode. No patient or image is in both `train` and `val`."""

    train: Ints
    val: Ints = field(default_factory=NO_INDICES.copy)
    is_val_from_train: bool = False
    """Whether `val` was taken from samples that were all requested for training."""

    @cached_property
    def merged(self) -> EpisodeIndices:
        """An `EpisodeIndices` whose `train` is this `train` and `val` concatenated."""
        return EpisodeIndices(np.concatenate([self.train, self.val]))


class EpisodeSampler:
    """A memoizing sampler of the episodes of one split.

    With the default validation size, a seed's balanced episodes are nested by shot count.
    """

    def __init__(self, split: Split, protocol: Protocol) -> None:
        self._split = split
        self._protocol = protocol
        self._sample_table = split.sample_table
        self._group_ids = split.grouping.group_ids
        self._episodes: dict[EpisodeKey, EpisodeIndices] = {}

    def sample_episode(self, key: EpisodeKey, uses_validation: bool = True) -> EpisodeIndices:
        """Return the indices that a method receives in the episode `key`.

        Args:
            key: The shots and seed.
            uses_validation: Whether the method has a validation set. If not, it trains on the
                validation samples too, unless the protocol disables `equal_labels`.

        Raises:
            SplitError: If the training set is empty, or a class has too few samples.
        """
        if key not in self._episodes:
            self._episodes[key] = self._sample_indices(key.shots, key.seed)
        episode = self._episodes[key]
        if uses_validation:
            return episode
        if self._protocol.equal_labels or episode.is_val_from_train:
            return episode.merged
        return EpisodeIndices(episode.train)

    def _sample_indices(self, shots: Shots, seed: int) -> EpisodeIndices:
        if shots == 0:
            return EpisodeIndices(NO_INDICES)
        if not len(self._split.train):
            raise SplitError(
                f"The training set of '{self._sample_table.task.name}' is empty, but shots={shots} "
                "requires training images. Assign samples to the 'train' split."
            )
        if isinstance(shots, int):
            return self._sample_few_shot(shots, seed)
        return self._sample_fraction(1 if shots == "all" else float(shots[:-1]) / 100, seed)

    def _sample_fraction(self, fraction: float, seed: int) -> EpisodeIndices:
        sample_table, group_ids = self._sample_table, self._group_ids
        indices, val_shots = self._split.train, self._protocol.val_shots
        has_val_split = len(self._split.val) > 0
        if fraction < 1:
            singleton_ids = np.arange(len(sample_table))
            _, indices = hold_out_groups(
                sample_table, indices, singleton_ids, fraction, "share", seed
            )
            # Training and validation each need one patient of every class.
            min_patient_count = 1 if val_shots == 0 or has_val_split else 2
            indices = self._ensure_min_patients(indices, min_patient_count, seed)
        if val_shots == 0:
            return EpisodeIndices(indices)
        if val_shots is None and has_val_split:
            return EpisodeIndices(indices, self._split.val)
        if val_shots is None:
            _, val = hold_out_groups(sample_table, indices, group_ids, VAL_FRACTION, "val", seed)
            val_mask = self._ensure_class_coverage(indices, np.isin(indices, val), seed)
        else:
            val_counts = np.where(self._strata[indices].any(axis=0), val_shots, 0)
            val = self._sample_stratified(indices, np.zeros_like(val_counts), val_counts, seed).val
            if has_val_split:
                return EpisodeIndices(indices, val)
            # Validation takes whole patients, so methods that train on both parts lose no sample.
            val_mask = np.isin(group_ids[indices], group_ids[val])
        return EpisodeIndices(indices[~val_mask], indices[val_mask], is_val_from_train=True)

    def _ensure_min_patients(self, indices: Ints, min_patient_count: int, seed: int) -> Ints:
        """Add training samples to `indices` until each stratum has `min_patient_count` patients."""
        selected_indices: list[int] = indices.tolist()
        pool = self._sample_table.shuffle_indices(self._split.train, "share", seed)
        for stratum_mask in self._strata.T:
            patients = {self._group_ids[index] for index in selected_indices if stratum_mask[index]}
            for index in pool[stratum_mask[pool]].tolist():
                if len(patients) >= min_patient_count:
                    break
                if self._group_ids[index] not in patients:
                    patients.add(self._group_ids[index])
                    selected_indices.append(index)
        return np.array(sorted(selected_indices), np.int64)

    def _ensure_class_coverage(
        self, indices: Ints, val_mask: NDArray[np.bool_], seed: int
    ) -> NDArray[np.bool_]:
        """Return `val_mask` adjusted so that both subsets of `indices` have every stratum."""
        strata, group_ids = self._strata[indices], self._group_ids[indices]
        shuffled_indices = self._sample_table.shuffle_indices(indices, "val", seed)
        shuffled_groups = dict.fromkeys(self._group_ids[shuffled_indices].tolist())
        for to_val, stratum in itertools.product((False, True), range(strata.shape[1])):
            if strata[val_mask == to_val, stratum].any():
                continue
            stratum_groups = set(group_ids[strata[:, stratum]].tolist())
            for group_id in filter(stratum_groups.__contains__, shuffled_groups):
                source_mask, group_mask = val_mask != to_val, group_ids == group_id
                remaining_strata = strata[source_mask & ~group_mask].any(axis=0)
                # Training has priority, so validation may lose the only patient of a stratum.
                if not to_val or (remaining_strata == strata[source_mask].any(axis=0)).all():
                    val_mask = np.where(group_mask, to_val, val_mask)
                    break
        return val_mask

    def _sample_few_shot(self, shots: int, seed: int) -> EpisodeIndices:
        support, val_shots = self._protocol.support, self._protocol.val_shots
        available_counts = self._strata[self._split.train].sum(axis=0)
        if support != "balanced":
            train_counts = compute_prevalence_counts(available_counts, shots, support == "relaxed")
        elif self._sample_table.task.multilabel:
            # A finding may have no positive sample, and the "no finding" stratum is optional.
            train_counts = np.where(available_counts > 0, shots, 0)
            train_counts[-1] = min(shots, available_counts[-1] // 2)
        else:
            train_counts = np.full(len(available_counts), shots)
        if val_shots is None:
            val_counts = np.minimum(train_counts, MAX_VAL_SHOTS)
        else:
            val_counts = np.where(train_counts > 0, val_shots, 0)
        return self._sample_stratified(self._split.train, train_counts, val_counts, seed)

    @cached_property
    def _strata(self) -> NDArray[np.bool_]:
        """(N, strata) membership in each class, and in "no finding" for a multi-label task."""
        class_mask = self._sample_table.targets > 0
        if self._sample_table.task.multilabel:
            return np.column_stack([class_mask, ~class_mask.any(axis=1)])
        return class_mask

    def _sample_stratified(
        self, indices: Ints, train_counts: Ints, val_counts: Ints, seed: int
    ) -> EpisodeIndices:
        """Sample `train_counts` and `val_counts` images per stratum from `indices`."""
        train_pool, val_pool = (
            self._sample_table.shuffle_indices(pool, "episode", seed)
            for pool in (indices, self._split.val if len(self._split.val) else indices)
        )
        try:
            return self._sample_round_robin([train_pool, val_pool], train_counts, val_counts)
        except SplitError:
            if len(self._split.val):
                raise
        # A random order spreads each subset over many patients, which can leave too few images
        # for the other. Exhaust one patient at a time, with the smallest patients for validation.
        _, first_positions, patient_indices, patient_sizes = np.unique(
            self._group_ids[val_pool], return_index=True, return_inverse=True, return_counts=True
        )
        order = np.lexsort([first_positions[patient_indices], patient_sizes[patient_indices]])
        pools = [val_pool[order[::-1]], val_pool[order]]
        return self._sample_round_robin(pools, train_counts, val_counts)

    def _sample_round_robin(
        self, pools: Sequence[Ints], train_counts: Ints, val_counts: Ints
    ) -> EpisodeIndices:
        """Take samples from `pools` in order, one per stratum and subset in each round.

        Subset 0 is the training set, and subset 1 is the validation set. A patient is in only one.
        """
        sample_table = self._sample_table
        queues = [[iter(pool[mask]) for mask in self._strata[pool].T] for pool in pools]
        selected_indices: tuple[list[int], list[int]] = ([], [])
        selected_counts = np.zeros((2, len(train_counts)), np.int64)
        subset_by_group: dict[int, int] = {}
        used_sample_ids: set[str] = set()
        for round_index in range(max(train_counts.max(), val_counts.max())):
            for subset, required_counts in enumerate((train_counts, val_counts)):
                for stratum in np.flatnonzero(required_counts > round_index).tolist():
                    if selected_counts[subset, stratum] > round_index:
                        continue  # A sample with several findings has already filled it.
                    for index in queues[subset][stratum]:
                        if (
                            sample_table.sample_ids[index] not in used_sample_ids
                            and subset_by_group.setdefault(self._group_ids[index], subset) == subset
                        ):
                            used_sample_ids.add(sample_table.sample_ids[index])
                            selected_indices[subset].append(index)
                            selected_counts[subset] += self._strata[index]
                            break
                    else:
                        if stratum < len(sample_table.classes):
                            raise self._build_class_size_error(
                                stratum,
                                pools[subset],
                                "validation" if subset and len(self._split.val) else "training",
                                train_counts[stratum],
                                val_counts[stratum],
                            )
        train, val = selected_indices
        return EpisodeIndices(np.array(train, np.int64), np.array(val, np.int64))

    def _build_class_size_error(
        self, class_index: int, pool: Ints, pool_name: str, train_count: int, val_count: int
    ) -> SplitError:
        sample_table = self._sample_table
        indices = pool[sample_table.targets[pool, class_index] > 0]
        options = "--shots or --val-shots"
        if sample_table.samples[0].split is None:
            options = "--shots, --val-shots or --test-fraction"
        return SplitError(
            f"The class '{sample_table.classes[class_index]}' is too small: the {pool_name} set "
            f"has {len(indices)} images of {len(set(self._group_ids[indices]))} patients, but an "
            f"episode needs {train_count} training images, and {val_count} validation images from "
            f"other patients. Decrease {options}, or add images."
        )


def compute_prevalence_counts(available_counts: Ints, shots: int, at_least_one: bool) -> Ints:
    """Return class sizes proportional to `available_counts`, with a mean of at most `shots`.

    These are the relaxed (`at_least_one`) and realistic scenarios of Silva-Rodríguez et al.,
    MICCAI 2025.
    """
    budget = len(available_counts) * shots
    class_counts: Ints = np.rint(budget * available_counts / available_counts.sum()).astype(
        np.int64
    )
    if at_least_one:
        class_counts = np.maximum(class_counts, available_counts > 0)
    while class_counts.sum() > budget:
        class_counts[class_counts.argmax()] -= 1
    return class_counts
