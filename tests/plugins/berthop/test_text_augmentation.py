import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.plugins.berthop.tiny_models import FINDINGS, create_examples
from vlbench_berthop.text_augmentation import SentenceDropout, split_sentences


@given(st.text("ab1.!? \n"))
def test_split_sentences_preserves_all_words(report):
    assert " ".join(split_sentences(report)).split() == report.split()


def test_split_sentences_ignores_periods_after_digits():
    report = "1. A 2.5 cm mass. 2. No effusion."
    assert split_sentences(report) == ["1. A 2.5 cm mass.", "2. No effusion."]


def test_sentence_dropout_finds_evidence_without_class_names():
    examples = create_examples(80, seed=0)
    rng = np.random.default_rng(0)
    dropout = SentenceDropout(
        examples.reports, examples.targets, ["x1", "x2", "x3"], multilabel=True
    )
    for index, report in enumerate(examples.reports):
        assert dropout.augment_report(index, keep_probability=1, rng=rng) == report
        sentences = split_sentences(dropout.augment_report(index, keep_probability=0, rng=rng))
        evidence = [f"There is a {FINDINGS[k]}." for k in np.flatnonzero(examples.targets[index])]
        if evidence:
            assert sorted(sentences) == evidence
        else:
            assert len(sentences) == 1


def test_sentence_dropout_retains_sentence_with_class_name():
    reports = ["Odd shadow. Clear. Pleural thickening.", "Clear. No pleural thickening."]
    targets = np.float32([[1], [0]])
    dropout = SentenceDropout(reports, targets, ["Pleural_Thickening"], multilabel=True)
    augmented_report = dropout.augment_report(0, keep_probability=0, rng=np.random.default_rng(0))
    assert augmented_report == "Odd shadow. Pleural thickening."
