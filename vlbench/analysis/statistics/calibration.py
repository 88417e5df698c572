"""Calibration of an adapter's log-odds to the class prevalence of the training set.

Two fits of the same adapter may select different hyperparameters, and therefore produce logits on
different scales. Each fit's logits are first standardized on its own training images. A single
calibrator, fitted on the held-out images of cross-validation, then also applies to the final fit.

Shapes use N for samples and K for classes. The dataclass field names are stored in classifiers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import minimize
lazy from scipy.special import log_softmax

from vlbench.components.arrays import Floats

_SATURATED_LOG_ODDS = 744
"""The magnitude of the log-odds that represent a probability of exactly 0 or 1."""
_MIN_STANDARD_DEVIATION = 1e-9
_MIN_SCALE = 0.01
"""Positive, so that calibration preserves the adapter's ranking of the images."""
_SCALE_PRIOR_STD = 3.0
"""Standard deviation of the scale's normal prior with mean 1. It matters only with few labels."""


@dataclass(frozen=True, eq=False)
class LogitStandardizer:
    """A transform that gives the logits of one fit zero mean and unit training-set variance."""

    limit: Floats
    """The scalar that replaces saturated log-odds, slightly larger than all unsaturated ones."""
    centre: Floats
    """The mean logit of each class, of shape (K,)."""
    spread: Floats
    """Standard deviations of shape (K,), which are equal in a single-label task."""

    @classmethod
    def fit(cls, log_odds: Floats, multilabel: bool) -> LogitStandardizer:
        """Estimate the transform from the training set's `log_odds`, of shape (N, K)."""
        magnitudes = np.abs(log_odds)
        limit = np.array(magnitudes[magnitudes < _SATURATED_LOG_ODDS].max(initial=0) + 2)
        logits = _convert_to_logits(log_odds, limit, multilabel)
        variance = logits.var(axis=0)
        std = np.sqrt(variance if multilabel else np.full_like(variance, variance.mean()))
        return cls(limit, logits.mean(axis=0), np.where(std > _MIN_STANDARD_DEVIATION, std, 1))

    def __call__(self, log_odds: Floats, multilabel: bool) -> Floats:
        """Return standardized logits for `log_odds`, both of shape (N, K)."""
        return (_convert_to_logits(log_odds, self.limit, multilabel) - self.centre) / self.spread


def _convert_to_logits(log_odds: Floats, limit: Floats, multilabel: bool) -> Floats:
    """Return sigmoid logits or zero-mean softmax logits, with saturated values set to ±`limit`."""
    is_unsaturated = np.abs(log_odds) < _SATURATED_LOG_ODDS
    clipped_log_odds = np.where(is_unsaturated, log_odds, np.sign(log_odds) * limit)
    if multilabel:
        return clipped_log_odds
    log_probabilities = -np.logaddexp(0, -clipped_log_odds)
    logits: Floats = log_probabilities - log_probabilities.mean(axis=1, keepdims=True)
    return logits


@dataclass(frozen=True, eq=False)
class LogitCalibrator:
    """The affine map `logits * scale + bias`, with both parameters of shape (K,).

    It is Platt scaling of each class in a multi-label task, and temperature scaling with a bias
    for each class in a single-label task.
    """

    scale: Floats
    bias: Floats

    @classmethod
    def fit(cls, logits: Floats, y_true: NDArray[Any], multilabel: bool) -> LogitCalibrator:
        """Fit by maximum likelihood, so that each class's mean probability matches its prevalence.

        Args:
            logits: Standardized logits of held-out samples, of shape (N, K).
            y_true: Boolean label indicator matrix of shape (N, K).
            multilabel: Whether to calibrate each class independently.
        """
        if not multilabel:
            scale, biases = fit_softmax_regression(logits, _smooth_labels(y_true))
            return cls(np.full(len(biases), scale), biases)
        class_scales = []
        class_biases = []
        for class_logits, is_positive in zip(logits.T, y_true.T, strict=True):
            # A sigmoid is a two-class softmax whose negative class has the logit 0.
            scale, (negative_bias, positive_bias) = fit_softmax_regression(
                np.column_stack([np.zeros_like(class_logits), class_logits]),
                _smooth_labels(np.column_stack([~is_positive, is_positive])),
            )
            class_scales.append(scale)
            class_biases.append(positive_bias - negative_bias)
        return cls(np.array(class_scales), np.array(class_biases))

    def __call__(self, logits: Floats) -> Floats:
        """Return calibrated logits for standardized `logits`, both of shape (N, K)."""
        return logits * self.scale + self.bias


def _smooth_labels(y_true: NDArray[Any]) -> Floats:
    """Return `y_true` with Platt's label smoothing, which bounds the fit on separable data."""
    smoothing = (y_true @ (1 / (y_true.sum(axis=0) + 2)))[:, None]
    targets: Floats = np.where(y_true, 1 - smoothing, smoothing / (y_true.shape[1] - 1))
    return targets


def fit_softmax_regression(logits: Floats, targets: Floats) -> tuple[float, Floats]:
    """Fit `softmax(scale * logits + biases)`, and return the scale and the (K,) biases.

    `targets` holds soft labels of shape (N, K). The sum of a row is the weight of its sample.
    """
    class_count = targets.shape[1]
    sample_weights = targets.sum(axis=1, keepdims=True)

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        scale = parameters[0]
        biases = parameters[1:]
        log_probabilities = log_softmax(scale * logits + biases, axis=1)
        residuals = sample_weights * np.exp(log_probabilities) - targets
        prior_z_score = (scale - 1) / _SCALE_PRIOR_STD
        loss = prior_z_score**2 / 2 - (targets * log_probabilities).sum()
        scale_gradient = (residuals * logits).sum() + prior_z_score / _SCALE_PRIOR_STD
        return loss, np.array([scale_gradient, *residuals.sum(axis=0)])

    initial_parameters = np.array([1, *np.log(targets.sum(axis=0) + 1)])
    bounds = [(_MIN_SCALE, None)] + [(None, None)] * class_count
    result = minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds
    )
    return float(result.x[0]), result.x[1:]


def compute_prevalence_shift(
    source_prevalence: Floats, target_prevalence: Floats, multilabel: bool
) -> Floats:
    """Compute the logit offsets that adjust `source_prevalence` to `target_prevalence`.

    The offsets are added to calibrated logits. All arrays have shape (K,).
    """
    logit_shift: Floats = np.log(target_prevalence / source_prevalence)
    if multilabel:
        logit_shift = logit_shift - np.log((1 - target_prevalence) / (1 - source_prevalence))
    return logit_shift
