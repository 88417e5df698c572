import numpy as np
import pytest
from scipy import stats

from tests.analysis.simulation import SELECTION_SCENARIOS, Scenario, measure_selection_rates
from vlbench.analysis.statistics.multiple_comparisons import BEST_SET_ALPHA, MultipleComparison
from vlbench.metrics.estimates import Estimate


def compare_seed_values(method_values, sign=1):
    """Compare methods from their per-seed values, with no variance from patients."""
    estimates = [
        Estimate(tuple(range(len(values))), np.array(values), np.zeros((len(values), 500)))
        for values in method_values
    ]
    return MultipleComparison(estimates, sign)


def get_best_set_mask(comparison):
    return [rank_estimate.is_in_best_set for rank_estimate in comparison.rank_estimates]


@pytest.mark.parametrize(
    ("method_count", "scenario_name", "trial_count"),
    [
        (2, "correlated", 400),
        (8, "independent", 100),
        (8, "in families", 100),
        (40, "correlated", 25),
    ],
)
def test_rank_estimates_have_nominal_coverage(method_count, scenario_name, trial_count):
    exclusion_rate, rank_coverage, gap_coverage = measure_selection_rates(
        SELECTION_SCENARIOS[scenario_name], trial_count, np.zeros(method_count)
    )
    assert exclusion_rate <= 0.06
    assert rank_coverage >= 0.93
    assert gap_coverage >= 0.93


def test_best_set_excludes_inferior_method():
    scenario = Scenario(signal_std=0.05)
    estimates = scenario.sample_auc_estimates(np.random.default_rng(0), [-0.8, 0, 0])
    comparison = MultipleComparison(estimates)
    assert get_best_set_mask(comparison) == [False, True, True]
    rank_estimate = comparison.rank_estimates[0]
    assert (rank_estimate.rank_low, rank_estimate.rank_high) == (3, 3)
    true_gap = scenario.compute_true_score("auc") - scenario.compute_true_score("auc", -0.8)
    assert 0 < rank_estimate.max_gap_to_best - true_gap < 0.1


@pytest.mark.parametrize(("offset", "expected"), [(1e-4, [True, False]), (-1e-4, [True, True])])
def test_best_set_of_two_methods_matches_one_sided_paired_t_test(offset, expected):
    first_values, second_values = np.random.default_rng(0).normal(0.7, 0.02, (2, 12))
    t_test = stats.ttest_rel(first_values, second_values, alternative="greater")
    lower_limit = t_test.confidence_interval(1 - BEST_SET_ALPHA).low
    comparison = compare_seed_values([first_values - lower_limit + offset, second_values])
    assert get_best_set_mask(comparison) == expected


def test_critical_values_of_independent_methods_match_dunnett():
    method_values = np.random.default_rng(0).normal(0.7, 0.02, (10, 3000))
    critical_values = stats.norm.isf(compare_seed_values(method_values)._tail_probabilities)
    dunnett_distribution = stats.multivariate_normal(cov=(np.eye(9) + 1) / 2, seed=0)
    probability = dunnett_distribution.cdf(np.full(9, critical_values.mean()))
    assert probability == pytest.approx(1 - BEST_SET_ALPHA, abs=0.006)


def test_duplicate_methods_do_not_widen_gap_bound():
    best_values, inferior_values = np.random.default_rng(0).normal(0.7, 0.02, (2, 10))

    def compute_gap_bound(duplicate_count):
        comparison = compare_seed_values([inferior_values - 0.02, *[best_values] * duplicate_count])
        return comparison.rank_estimates[0].max_gap_to_best

    assert compute_gap_bound(30) == pytest.approx(compute_gap_bound(1), rel=0.02)


def test_negative_sign_ranks_lower_scores_first():
    comparison = compare_seed_values([[0.1, 0.11, 0.12], [0.5, 0.52, 0.53]], sign=-1)
    assert get_best_set_mask(comparison) == [True, False]


def test_estimated_seed_count_shrinks_best_set():
    def create_comparison(seed_count):
        noise = stats.zscore(np.random.default_rng(0).normal(size=seed_count), ddof=1)
        return compare_seed_values([0.71 + 0.05 * noise, [0.7] * seed_count])

    sample_size = create_comparison(10).estimate_sample_size()
    assert sample_size.patient_count is None
    assert get_best_set_mask(create_comparison(10)) == [True, True]
    assert get_best_set_mask(create_comparison(sample_size.seed_count * 2 // 3)) == [True, True]
    assert get_best_set_mask(create_comparison(sample_size.seed_count)) == [True, False]


def test_estimate_sample_size_adds_patients_if_their_variance_dominates():
    first_influence, second_influence = np.random.default_rng(0).normal(0, 0.002, (2, 1, 100))
    estimates = [
        Estimate(None, np.array([0.7]), first_influence),
        Estimate(None, np.array([0.72]), second_influence),
    ]
    sample_size = MultipleComparison(estimates).estimate_sample_size()
    variance = np.square(first_influence - second_influence).sum()
    expected_count = 100 * variance * (stats.norm.isf(BEST_SET_ALPHA) / 0.02) ** 2
    assert sample_size.seed_count is None
    assert expected_count <= sample_size.patient_count <= 1.4 * expected_count
