"""Classical classifiers on frozen features: nearest prototype and GDA."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from vlbench import Episode, Floats, LinearPredictor, Predictor, unit
from vlbench_adapters.arrays import (
    MAX_ROUNDING_VARIANCE,
    compute_span_basis,
    compute_text_prototypes,
    count_correct,
    normalize_features,
)
from vlbench_adapters.base import (
    ABSENT_CLASS_LOGIT,
    CLIP_LOGIT_SCALE,
    PerEpisodeAdapter,
    TunableAdapter,
)

_GDA_ALPHA_GRID = (1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0)


def _compute_class_means(features: Floats, targets: Floats) -> Floats:
    """Compute the (K, D) means of `features` per column of `targets`; zeros for an empty class."""
    class_means: Floats = targets.T @ features / np.maximum(targets.sum(axis=0), 1)[:, None]
    return class_means


@dataclass(frozen=True)
class NearestPrototype(PerEpisodeAdapter):
    """A nearest class mean classifier: logit_k = -logit_scale * |x - mean_k|^2 / 2.

    In a multi-label task, each finding's logit compares the distances to the means of its positive
    and its negative training images.
    """

    def fit_episode(self, episode: Episode) -> Predictor:
        features = normalize_features(episode.train)

        def compute_head(targets: Floats) -> tuple[Floats, Floats]:
            class_means = _compute_class_means(features, targets)
            bias = -episode.scale * np.vecdot(class_means, class_means) / 2
            is_present = targets.any(axis=0)
            return episode.scale * class_means, np.where(is_present, bias, ABSENT_CLASS_LOGIT)

        weights, bias = compute_head(episode.train.targets)
        if episode.multilabel:
            negative_weights, negative_bias = compute_head(1 - episode.train.targets)
            weights = weights - negative_weights
            bias = bias - negative_bias
        return LinearPredictor(weights, bias, episode.multilabel)


@dataclass(frozen=True)
class Gda(TunableAdapter, PerEpisodeAdapter):
    """Zero-shot logits plus Gaussian discriminant analysis with a shared shrinkage covariance.

    Args:
        alpha: Weight of the discriminant.
        search: Select `alpha` from 0.0001 to 100 by validation accuracy.
    """

    alpha: PositiveFloat = 1.0

    def fit_episode(self, episode: Episode) -> Predictor:
        weights, bias = _fit_gaussian_discriminant(episode)
        text_weights = CLIP_LOGIT_SCALE * unit(compute_text_prototypes(episode))
        alpha = self.alpha
        if self.should_search(episode):
            val_features = normalize_features(episode.val)
            gda_logits = np.multiply.outer(_GDA_ALPHA_GRID, val_features @ weights.T + bias)
            val_logits = val_features @ text_weights.T + gda_logits
            alpha = _GDA_ALPHA_GRID[count_correct(val_logits, episode.val.labels).argmax()]
        return LinearPredictor(
            text_weights + alpha * weights, alpha * bias, settings={"alpha": alpha}
        )


def _fit_gaussian_discriminant(episode: Episode) -> tuple[Floats, Floats]:
    """Return the (K, D) weights and (K,) bias of the discriminant for `episode.train`."""
    features = normalize_features(episode.train)
    targets = episode.train.targets
    basis = compute_span_basis(features)
    class_means = _compute_class_means(features, targets)
    deviations = (features - class_means[episode.train.labels]) @ basis
    scatter = deviations.T @ deviations
    weights = np.zeros_like(class_means)
    variance = np.trace(scatter) / max(len(features) - 1, 1)
    if variance <= MAX_ROUNDING_VARIANCE:
        # With one image per class the scatter is zero, and the total variance replaces its trace.
        variance = features.var(axis=0).sum()
    if variance > MAX_ROUNDING_VARIANCE:
        scatter += variance * np.eye(len(scatter))
        weights = len(basis) * np.linalg.solve(scatter, (class_means @ basis).T).T @ basis.T
    bias = -np.vecdot(weights, class_means) / 2
    # A class without images gets the average logit, so only its zero-shot logit distinguishes it.
    is_absent = ~targets.any(axis=0)
    weights[is_absent] = weights[~is_absent].mean(axis=0)
    bias[is_absent] = bias[~is_absent].mean()
    return weights, bias
