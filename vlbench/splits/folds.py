"""Cross-validation: stratified folds by patient, and leave-one-site-out folds."""

from collections.abc import Sequence

import numpy as np

from vlbench.components.arrays import Ints
from vlbench.data.attributes import get_publishable_values, require_column
from vlbench.data.grouping import Grouping
from vlbench.data.sample_table import SampleTable
from vlbench.errors import SplitError
from vlbench.splits.hold_out import NO_INDICES, Split, check_patients_unambiguous, hold_out_groups


def partition_into_folds(
    sample_table: SampleTable, grouping: Grouping, indices: Ints, salts: Sequence[Sequence[int]]
) -> list[Ints]:
    """Partition `indices` into `len(salts) + 1` stratified folds of whole groups.

    Each salt seeds one fold, and the last fold is the remainder. A fold may be empty.
    """
    folds = []
    for fold_index, salt in enumerate(salts):
        fraction = 1 / (len(salts) + 1 - fold_index)
        indices, fold = hold_out_groups(
            sample_table, indices, grouping.group_ids, fraction, "fold", *salt
        )
        folds.append(fold)
    return [*folds, indices]


def exclude_required_patients(
    sample_table: SampleTable, grouping: Grouping, indices: Ints, fold: Ints
) -> Ints:
    """Return `fold` without the patients without whom a class has no other sample in `indices`."""
    targets, group_ids = sample_table.targets, grouping.group_ids
    exclusive_class_mask = targets[fold].sum(axis=0) == targets[indices].sum(axis=0)
    required_indices = fold[targets[fold][:, exclusive_class_mask].any(axis=1)]
    held_out_indices = fold[~np.isin(group_ids[fold], group_ids[required_indices])]
    return held_out_indices if len(held_out_indices) < len(indices) else NO_INDICES


def create_patient_folds(
    sample_table: SampleTable, grouping: Grouping, fold_count: int, seed: int
) -> list[Split]:
    """Return `fold_count` stratified splits whose test sets contain every patient once.

    Raises:
        SplitError: If a fold would be empty.
    """
    check_patients_unambiguous(grouping)
    indices = np.arange(len(sample_table))
    salts = [(fold_index, seed) for fold_index in range(fold_count - 1)]
    folds = partition_into_folds(sample_table, grouping, indices, salts)
    if not all(map(len, folds)):
        raise SplitError(
            f"'{sample_table.task.name}' has too few patients for {fold_count} folds: its "
            f"{len(np.unique(grouping.group_ids))} patients leave a stratified fold empty. "
            "Decrease --folds."
        )
    notes = _build_notes(
        sample_table,
        f"Stratified {fold_count}-fold cross-validation by patient: every patient is tested once.",
    )
    return [
        Split(sample_table, grouping, np.setdiff1d(indices, fold), test=fold, notes=notes)
        for fold in folds
    ]


def create_site_folds(
    sample_table: SampleTable, grouping: Grouping, column_name: str
) -> dict[str, Split]:
    """Return a split for each value of the attribute `column_name`, keyed by `column=value`.

    A patient who also has images at the held-out site is excluded from that fold's training set.

    Raises:
        ConfigError: If the column is absent or cannot be published.
        SplitError: If the column has fewer than two values.
    """
    column = require_column(sample_table, column_name)
    values = np.array(get_publishable_values(sample_table, grouping, column, bin_numbers=False))
    sites = sorted(set(values.tolist()) - {""})
    if len(sites) < 2:
        raise SplitError(
            f"--leave-out requires at least 2 distinct values in the column '{column}', but it has "
            f"only one value or none: {sites}. Choose another column."
        )
    check_patients_unambiguous(grouping)
    note = (
        f"Each value of the column '{column}' is the test set of one fold. Other images of its "
        "patients, and duplicates of its images, are excluded from that fold's training set."
    )
    if missing_count := np.count_nonzero(values == ""):
        note += f" Images without a value, which are never tested: {missing_count}."
    notes = _build_notes(sample_table, note)
    splits = {}
    for site in sites:
        test = np.flatnonzero(values == site)
        train = np.flatnonzero(~np.isin(grouping.group_ids, grouping.group_ids[test]))
        splits[f"{column}={site}"] = Split(sample_table, grouping, train, test=test, notes=notes)
    return splits


def _build_notes(sample_table: SampleTable, note: str) -> tuple[str, ...]:
    if sample_table.samples[0].split is None:
        return (note,)
    return note, "The dataset's predefined split was not used."
