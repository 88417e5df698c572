"""Partitioning of samples into cross-validation folds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.task_factories import (
    TASK_STRATEGY,
    collect_patients_and_images,
    create_task,
    group_task,
)
from vlbench import SplitError
from vlbench.splits.folds import create_patient_folds, partition_into_folds


def build_salts(fold_count, seed):
    return [(fold_index, seed) for fold_index in range(fold_count - 1)]


@given(TASK_STRATEGY, st.integers(1, 6), st.sampled_from([0.3, 1]), st.integers(0, 99))
def test_partition_into_folds_is_disjoint_complete_and_keeps_groups_intact(
    task, fold_count, subset_fraction, seed
):
    sample_table, grouping = group_task(task)
    rng = np.random.default_rng(seed)
    indices = np.flatnonzero(rng.random(len(sample_table)) < subset_fraction)
    folds = partition_into_folds(sample_table, grouping, indices, build_salts(fold_count, seed))
    assert len(folds) == fold_count
    assert sorted(np.concatenate(folds)) == indices.tolist()
    key_counts = [len(collect_patients_and_images(sample_table, fold)) for fold in folds]
    assert sum(key_counts) == len(collect_patients_and_images(sample_table, indices))


def test_partition_into_folds_is_stratified():
    sample_table, grouping = group_task(create_task([40, 20, 8]))
    folds = partition_into_folds(sample_table, grouping, np.arange(68), build_salts(4, seed=0))
    assert [sample_table.targets[fold].sum(axis=0).tolist() for fold in folds] == [[10, 5, 2]] * 4


def test_partition_into_folds_is_determined_by_the_salts():
    sample_table, grouping = group_task(create_task([30, 30], patient_count=40))

    def list_folds(seed):
        folds = partition_into_folds(sample_table, grouping, np.arange(60), build_salts(3, seed))
        return [fold.tolist() for fold in folds]

    assert list_folds(seed=0) == list_folds(seed=0)
    assert list_folds(seed=0) != list_folds(seed=1)


def test_create_patient_folds_rejects_more_folds_than_patients():
    sample_table, grouping = group_task(create_task([10, 10], patient_count=3))
    with pytest.raises(SplitError, match=r"5 folds.*--folds"):
        create_patient_folds(sample_table, grouping, fold_count=5, seed=0)
