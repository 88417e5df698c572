import warnings
from dataclasses import replace

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from tests.plugins.berthop.tiny_models import create_episode, create_examples
from vlbench import DatasetError
from vlbench_berthop.tfidf import TfIdf


def replace_train_fields(episode, **overrides):
    return replace(episode, train=replace(episode.train, **overrides))


@pytest.mark.parametrize("task_type", ["multi-label", "three classes", "two of three classes"])
def test_tfidf_matches_scikit_learn_pipeline(task_type):
    episode = create_episode(60, multilabel=task_type == "multi-label")
    if task_type == "two of three classes":
        episode = replace_train_fields(episode, targets=np.eye(3)[2 * (episode.train.labels > 0)])
    classifier = LogisticRegression(alpha=1 / 3, class_weight="balanced", tol=1e-8)
    if episode.multilabel:
        classifier = OneVsRestClassifier(classifier)
    y_train = episode.train.targets if episode.multilabel else episode.train.labels
    pipeline = make_pipeline(TfidfVectorizer(sublinear_tf=True), classifier)
    pipeline.fit(episode.train.reports, y_train)
    test_set = create_examples(20, seed=1)
    expected = np.zeros((20, 3))
    expected[:, pipeline.classes_] = pipeline.predict_proba(test_set.reports)
    restored = TfIdf().restore(TfIdf(c=3).fit(episode).state())
    np.testing.assert_allclose(restored.predict(test_set), expected, atol=1e-3)


@pytest.mark.parametrize("c", [1, 3])
@pytest.mark.parametrize("multilabel", [True, False])
def test_tfidf_emits_no_warnings(multilabel, c):
    """scikit-learn attributes its deprecation warnings to itself, so no module filter sees them."""
    episode = create_episode(30, multilabel=multilabel)
    with warnings.catch_warnings(action="error"):
        TfIdf(c=c).fit(episode).predict(episode.train)


def test_tfidf_predicts_constant_classes_with_certainty():
    episode = create_episode(30)
    targets = episode.train.targets * [1, 0, 0] + [0, 0, 1]
    predictor = TfIdf().fit(replace_train_fields(episode, targets=targets))
    probabilities = predictor.predict(create_examples(5, seed=1))
    np.testing.assert_allclose(probabilities[:, 1:], [[0, 1]] * 5, atol=1e-9)


def test_tfidf_accepts_single_nonempty_report():
    episode = replace_train_fields(create_episode(4), reports=["", "", "", "mass"])
    assert TfIdf().fit(episode).words == ["mass"]


def test_tfidf_rejects_empty_vocabulary():
    episode = replace_train_fields(create_episode(4), reports=["", ".", "", ""])
    with pytest.raises(DatasetError, match="4 training reports"):
        TfIdf().fit(episode)
