import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from vlbench_berthop.training_config import (
    TrainingConfig,
    compute_sampling_probabilities,
    sample_epoch_indices,
)

TARGETS_STRATEGY = arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 4))).map(np.float32)
IMBALANCED_TARGETS = np.float32([[1, 0]] + [[0, 1]] * 3 + [[0, 0]] * 8)


@given(TARGETS_STRATEGY, st.floats(0, 1), st.integers(0, 99))
def test_sample_counts_match_sampling_probabilities(targets, balance, seed):
    probabilities = compute_sampling_probabilities(targets, balance)
    indices = sample_epoch_indices(probabilities, np.random.default_rng(seed))
    sample_counts = np.bincount(indices, minlength=len(targets))
    assert sample_counts.sum() == len(targets)
    assert np.abs(sample_counts - len(targets) * probabilities).max() < 1


def test_zero_balance_draws_all_samples_once():
    probabilities = compute_sampling_probabilities(IMBALANCED_TARGETS, exponent=0)
    assert sorted(sample_epoch_indices(probabilities, np.random.default_rng(0))) == list(range(12))


def test_full_balance_equalizes_class_frequencies():
    probabilities = compute_sampling_probabilities(IMBALANCED_TARGETS, exponent=1)
    assert probabilities @ IMBALANCED_TARGETS == pytest.approx([1 / 3, 1 / 3])


def test_lr_factor_warms_up_then_decays():
    lr_factors = [TrainingConfig().get_lr_factor(step, 100) for step in (0, 9, 55, 99)]
    assert lr_factors == pytest.approx([0.1, 1, 0.5, 1 / 90])


def test_keep_probability_increases_to_one():
    config = TrainingConfig(keep=0.2)
    probabilities = [config.get_keep_probability(step, 100) for step in (0, 79, 89, 99)]
    assert probabilities == pytest.approx([0.2, 0.2, 0.6, 1])
