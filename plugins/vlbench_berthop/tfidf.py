"""The report-only baseline: logistic regression on unigram TF-IDF features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression

from vlbench import Adapter, DatasetError, Episode, Floats, Inputs, Predictor, to_probabilities

_CONSTANT_CLASS_LOGIT = 30.0
"""Magnitude of the logit of a class that is always or never positive in the training set."""


@dataclass(frozen=True, eq=False)
class TfIdfPredictor(Predictor):
    """A linear classifier on reports: logits = tfidf(report) @ weights.T + bias."""

    words: Sequence[str]
    idf: Floats
    weights: Floats
    bias: Floats
    multilabel: bool

    def compute_logits(self, texts: Sequence[str]) -> Floats:
        """Return the logits of `texts`, with shape (len(texts), K)."""
        if not self.words:
            return np.tile(self.bias, (len(texts), 1))
        vectorizer = _create_vectorizer(self.words)
        vectorizer.idf_ = self.idf
        logits: Floats = vectorizer.transform(texts) @ self.weights.T + self.bias
        return logits

    def predict(self, inputs: Inputs) -> Floats:
        return to_probabilities(self.compute_logits(inputs.reports), self.multilabel)


@dataclass(frozen=True)
class TfIdf(Adapter):
    """Class-balanced logistic regression on the unigram TF-IDF features of a report.

    c: Inverse strength of the L2 regularization.
    """

    c: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0

    def fit(self, episode: Episode) -> TfIdfPredictor:
        reports = episode.train.reports
        predictor = fit_tfidf(reports, episode.train.targets, episode.multilabel, alpha=1 / self.c)
        if not predictor.words:
            raise DatasetError(
                f"tfidf has an empty vocabulary: none of the {len(reports)} training reports "
                "contains a word. Expected at least one non-empty report. Check the report "
                "column, or increase --shots."
            )
        return predictor

    def restore(self, state: Mapping[str, Any]) -> TfIdfPredictor:
        return TfIdfPredictor(**state)


def fit_tfidf(
    reports: Sequence[str], targets: Floats, multilabel: bool, alpha: float = 1.0
) -> TfIdfPredictor:
    """Fit a TF-IDF vectorizer and a class-balanced logistic regression.

    Args:
        reports: The N training reports.
        targets: Their binary labels, with shape (N, K).
        multilabel: Whether to fit one binary regression per class instead of a multinomial one.
        alpha: Strength of the L2 regularization.

    Returns:
        The predictor. If no report contains a word, it has an empty vocabulary and only a bias.
    """
    prevalence = targets.mean(axis=0)
    bias = np.zeros(len(prevalence))
    bias[prevalence == 1] = _CONSTANT_CLASS_LOGIT
    bias[prevalence == 0] = -_CONSTANT_CLASS_LOGIT
    nonconstant_classes = np.flatnonzero(bias == 0)

    vectorizer = _create_vectorizer()
    if not any(map(vectorizer.build_analyzer(), reports)):
        return TfIdfPredictor([], np.empty(0), np.empty((len(bias), 0)), bias, multilabel)
    features = vectorizer.fit_transform(reports)
    weights = np.zeros((len(bias), features.shape[1]))

    def fit_classes(class_indices: Sequence[int], labels: Any) -> None:
        model = LogisticRegression(alpha=alpha, class_weight="balanced", max_iter=1000, tol=1e-6)
        model.fit(features, labels)
        weights[class_indices] = model.coef_
        bias[class_indices] = model.intercept_

    if multilabel:
        for class_index in nonconstant_classes.tolist():
            fit_classes([class_index], targets[:, class_index])
    elif len(nonconstant_classes) == 2:
        # For two classes, scikit-learn fits only the log-odds of the second.
        fit_classes([nonconstant_classes[1]], targets.argmax(axis=1))
    elif len(nonconstant_classes) > 0:
        fit_classes(list(nonconstant_classes), targets.argmax(axis=1))
    vocabulary = vectorizer.get_feature_names_out().tolist()
    return TfIdfPredictor(vocabulary, vectorizer.idf_, weights, bias, multilabel)


def _create_vectorizer(vocabulary: Sequence[str] | None = None) -> Any:
    return TfidfVectorizer(sublinear_tf=True, vocabulary=vocabulary)
