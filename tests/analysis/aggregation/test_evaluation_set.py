import pytest

from vlbench.analysis.aggregation.evaluation_set import infer_class_grades


@pytest.mark.parametrize(
    ("class_names", "expected_grades"),
    [(["kl0_normal", "kl1_doubtful", "kl2_mild"], [0, 1, 2]), (["1", "10", "2"], [0, 2, 1])],
)
def test_infer_class_grades_orders_numbered_names(class_names, expected_grades):
    assert infer_class_grades(class_names).tolist() == expected_grades


@pytest.mark.parametrize(
    "class_names", [["covid19", "h1n1", "normal"], ["a1", "b2", "c3"], ["0", "1"]]
)
def test_infer_class_grades_returns_none_for_unordered_names(class_names):
    assert infer_class_grades(class_names) is None
