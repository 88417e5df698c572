"""Inference of the positive class of a binary task from the class names."""

import pytest

from vlbench.components.class_names import find_positive_class


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("normal", "tuberculosis"),
        ("NORMAL", "abnormal"),
        ("normal", "not normal"),
        ("benign", "malignant"),
        ("normal, benign", "malignant"),
        ("colon_benign_tissue", "colon_adenocarcinoma"),
        ("healthy", "unhealthy"),
        ("control", "case"),
        ("Uninfected", "Parasitized"),
        ("1_normal", "0_tumor"),
        ("normal", "non-small cell carcinoma"),
        ("normal", "normal pressure hydrocephalus"),
        ("No Finding", "nodule"),
        ("no_tumor", "glioma"),
        ("notumor", "tumor"),
        ("non-COVID", "COVID-19"),
        ("non triple negative", "triple negative"),
        ("HER2-", "HER2+"),
        ("tb_negative", "tb_positive"),
        ("negative", "positive"),
        ("no", "yes"),
        ("False", "True"),
        ("0", "1"),
        ("0.0", "1.0"),
        ("-1", "1"),
        ("class_0", "class_1"),
    ],
)
def test_infers_the_class_that_is_not_plainly_negative(negative: str, positive: str) -> None:
    assert find_positive_class([negative, positive]) == 1
    assert find_positive_class([positive, negative]) == 0


@pytest.mark.parametrize(
    "class_names",
    [
        ["adenocarcinoma", "squamous"],
        ["normal", "benign"],
        ["triple negative", "luminal"],
        ["non-small cell", "mesothelioma"],
        ["nodule", "mass"],
        ["1", "2"],
        ["10", "20"],
        ["normal"],
        ["normal", "bacterial", "viral"],
    ],
)
def test_infers_no_class_from_inconclusive_names(class_names: list[str]) -> None:
    assert find_positive_class(class_names) is None


@pytest.mark.parametrize(
    ("class_names", "positive", "expected_index"),
    [
        (["normal", "tumor"], "normal", 0),
        (["lung_aca", "lung_scc"], "Lung SCC", 1),
        (["HER2+", "HER2-"], "her2-", 1),
        (["normal", "tumor"], "cancer", None),
        (["normal", "bacterial", "viral"], "viral", None),
    ],
)
def test_explicit_class_overrides_inference(
    class_names: list[str], positive: str, expected_index: int | None
) -> None:
    assert find_positive_class(class_names, positive) == expected_index
