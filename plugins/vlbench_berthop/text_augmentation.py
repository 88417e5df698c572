"""Sentence dropout for training reports, which preserves the evidence for each label.

With about a dozen positive samples, a transformer memorizes the surrounding sentences instead of
learning the one that states the finding. Dropping them prevents this and halves the training cost.
"""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from vlbench import Floats

from .tfidf import fit_tfidf

# A period after a digit may be part of a numbered list, so it does not end a sentence.
_SENTENCE_BOUNDARY = re.compile(r"(?<=[^\d\s][.!?])\s+")


def split_sentences(report: str) -> list[str]:
    """Split `report` into one or more sentences that contain all of its words, in order."""
    return _SENTENCE_BOUNDARY.split(" ".join(report.split()))


class SentenceDropout:
    """A label-preserving augmentation that drops random sentences from training reports.

    The evidence for a label is never dropped. It consists of the sentence with the highest TF-IDF
    logit and every sentence that contains the class name. Only `reports` is used to identify it.

    Args:
        reports: The N training reports.
        targets: Their binary labels, with shape (N, K).
        class_names: The K class names.
        multilabel: Whether a report can have several labels.
    """

    def __init__(
        self, reports: Sequence[str], targets: Floats, class_names: Sequence[str], multilabel: bool
    ) -> None:
        self.report_sentences = [split_sentences(report) for report in reports]
        all_sentences = [sentence for sentences in self.report_sentences for sentence in sentences]
        all_logits = fit_tfidf(reports, targets, multilabel).compute_logits(all_sentences)
        end_offsets = np.cumsum([len(sentences) for sentences in self.report_sentences])
        keywords = [name.replace("_", " ").casefold() for name in class_names]
        self.evidence_masks = []
        for sentences, logits, target in zip(
            self.report_sentences, np.split(all_logits, end_offsets[:-1]), targets, strict=True
        ):
            class_indices = np.flatnonzero(target).tolist()
            is_evidence = np.array(
                [
                    any(keywords[index] in sentence.casefold() for index in class_indices)
                    for sentence in sentences
                ]
            )
            is_evidence[logits[:, class_indices].argmax(axis=0)] = True
            self.evidence_masks.append(is_evidence)

    def augment_report(self, index: int, keep_probability: float, rng: np.random.Generator) -> str:
        """Return report `index` with each non-evidence sentence retained with `keep_probability`.

        At least one sentence is always retained.
        """
        sentences = self.report_sentences[index]
        is_retained = self.evidence_masks[index] | (rng.random(len(sentences)) < keep_probability)
        if not is_retained.any():
            is_retained[rng.integers(len(sentences))] = True
        return " ".join(compress(sentences, is_retained))
