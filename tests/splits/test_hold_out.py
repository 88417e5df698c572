"""Stratification of the hold-out split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.task_factories import (
    collect_patients_and_images,
    create_noise_image,
    create_task,
    split_task,
)
from vlbench import Sample, Task


@pytest.mark.parametrize(
    ("test_fraction", "expected_counts"), [(None, [100, 50, 20]), (0.8, [160, 80, 32])]
)
def test_create_split_holds_out_test_fraction_of_each_class(test_fraction, expected_counts):
    split = split_task(create_task([200, 100, 40], patient_count=2000), test_fraction)
    assert split.sample_table.targets[split.test].sum(axis=0).tolist() == expected_counts


@given(st.integers(0, 9999), st.sampled_from([0.1, 0.5, 0.8]))
def test_create_split_puts_each_rare_finding_in_both_sets(seed, test_fraction):
    rng = np.random.default_rng(seed)
    # The first 40 samples are from different patients, so each rare finding has 2 or 3 patients.
    rare_finding_indices = {
        f"rare{index}": rng.choice(40, 2 + index % 2, replace=False) for index in range(6)
    }
    samples = []
    for index, patient_index in enumerate([*range(40), *rng.integers(0, 40, 120)]):
        labels = [name for name in "abc" if rng.random() < 0.4]
        labels += [name for name, indices in rare_finding_indices.items() if index in indices]
        image = create_noise_image(index)
        samples.append(Sample(str(index), tuple(labels), image, f"p{patient_index}"))
    task = Task("synthetic", [*"abc", *rare_finding_indices], samples, multilabel=True)
    split = split_task(task, test_fraction)
    sample_table = split.sample_table
    assert sample_table.targets[split.train].any(axis=0).all()
    assert sample_table.targets[split.test].any(axis=0).all()
    train_keys = collect_patients_and_images(sample_table, split.train)
    assert train_keys.isdisjoint(collect_patients_and_images(sample_table, split.test))
