"""The scikit-learn pipeline that the default baselines must match, and a task that needs it."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

PENALTY_GRID = np.logspace(4, -2, 7)


def fit_pipeline(features, labels):
    """Fit standardization and logistic regression, with the penalty of the lowest held-out loss."""
    folds = StratifiedKFold(min(5, np.bincount(labels).min()), shuffle=True, random_state=0)
    model = LogisticRegressionCV(
        alphas=PENALTY_GRID, cv=folds, scoring="neg_log_loss", max_iter=2000
    )
    return make_pipeline(StandardScaler(), model).fit(features.astype(np.float64), labels)


def compute_pipeline_auc(episode, queries):
    """Fit the pipeline on all labeled images of `episode`, and return its AUC on `queries`."""
    features = np.vstack([episode.train.pooled, episode.val.pooled])
    labels = np.concatenate([episode.train.labels, episode.val.labels])
    probabilities = fit_pipeline(features, labels).predict_proba(queries.pooled)
    return roc_auc_score(queries.targets, probabilities)


def compute_auc(predictor, queries):
    return roc_auc_score(queries.targets, predictor.predict(queries))


def scale_dimensions(episode):
    """Return `episode` in a narrow cone, with dimensions whose scales differ by a factor of 10.

    Most of the variance is in three dimensions that are independent of the labels.
    """

    def scale_features(pooled):
        scaled = pooled + np.float32(20)
        scaled[:, :3] = 10 * np.random.default_rng(len(pooled)).normal(size=(len(pooled), 3))
        return scaled

    pools = tuple(pool + np.float32(20) for pool in episode.prompts.features)
    return replace(
        episode,
        train=replace(episode.train, pooled=scale_features(episode.train.pooled)),
        val=replace(episode.val, pooled=scale_features(episode.val.pooled)),
        prompts=replace(episode.prompts, features=pools),
    )
