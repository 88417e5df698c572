import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from vlbench import class_aucs


@pytest.mark.parametrize("leading_shape", [(), (3,), (2, 3)])
def test_class_aucs_matches_scikit_learn_for_any_leading_shape(leading_shape):
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=(30, 4))
    logits = rng.normal(size=(*leading_shape, 30, 4)).round(1)
    aucs = class_aucs(targets, logits)
    assert aucs.shape == (*leading_shape, 4)
    for index in np.ndindex(leading_shape):
        assert aucs[index] == pytest.approx(roc_auc_score(targets, logits[index], average=None))


def test_class_aucs_is_nan_where_undefined():
    targets = [[1, 0, 1, 1], [0, 0, 1, 0]]
    aucs = class_aucs(targets, [[0.9, 0.1, 0.2, np.nan], [0.1, 0.3, 0.4, 0.5]])
    assert aucs == pytest.approx([1, np.nan, np.nan, np.nan], nan_ok=True)
    assert np.isnan(class_aucs(np.empty((0, 3)), np.empty((2, 0, 3)))).all()


def test_class_aucs_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(2, 4\).*\(3, 4\)"):
        class_aucs(np.zeros((2, 4)), np.zeros((3, 4)))


def test_class_aucs_does_not_overflow_on_many_samples():
    targets = np.arange(200_000)[:, None] >= 100_000
    assert class_aucs(targets, np.arange(200_000.0)[:, None]) == [1]
