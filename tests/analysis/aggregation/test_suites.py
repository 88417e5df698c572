from tests.analysis.simulation import measure_suite_coverage


def test_suite_intervals_have_nominal_coverage():
    score_coverage, rank_coverage = measure_suite_coverage(60, [0, 0.01, 0.02, 0.3])
    assert score_coverage >= 0.93
    assert rank_coverage >= 0.93
