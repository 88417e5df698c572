"""The digits dataset."""

import numpy as np
from sklearn.datasets import load_digits

from vlbench_digits.dataset import CLASS_NAMES, Digits


def test_digits_match_scikit_learn():
    samples = Digits().load(None).samples
    expected = load_digits()
    assert [CLASS_NAMES.index(sample.labels[0]) for sample in samples] == expected.target.tolist()
    images = [sample.image / 255 for sample in samples]
    np.testing.assert_allclose(images, expected.images / 16, atol=0.002)


def test_per_class_limits_sample_count():
    assert len(Digits(per_class=3).load(None).samples) == 30
