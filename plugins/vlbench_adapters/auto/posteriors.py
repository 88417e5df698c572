"""Bayesian estimates of the hyperparameters of `auto`.

With few labels the likelihood is nearly flat, so a maximum likelihood estimate would be noisy. A
posterior mean stays near the prior until the labels provide evidence against it.
"""

from itertools import product

import numpy as np

from vlbench import Floats, to_probabilities
from vlbench_adapters.arrays import make_chunk_slices

MIN_VARIANCE = 1e-10
"""A variance of normalized features below this value is treated as rounding error."""

TEXT_CORRELATION_GRID = np.linspace(0, 0.97, 25)
"""Candidate correlations between the text scores and the labels."""
_ZERO_CORRELATION_PRIOR = 1 / 3
"""The prior point mass at zero correlation. The remainder is uniform over the grid."""

RIDGE_GRID = np.geomspace(0.01, 100, 25)
"""Candidate ratios of the label noise variance to the variance that the images explain."""
_RIDGE_LOG_PRIOR = -0.5 * np.log(RIDGE_GRID / 0.3) ** 2

LOGIT_SCALE_GRID = np.geomspace(0.03, 50, 40)
"""Candidate inverse temperatures, relative to the logits of linear discriminant analysis."""
_LOGIT_SCALE_LOG_PRIOR = -0.5 * (np.log(LOGIT_SCALE_GRID / 1.5) / 0.6) ** 2

_KERNEL_WEIGHT_RIDGE = 0.1
_KERNEL_PRIOR_STRENGTH = 4
"""The weight of the prior on the kernel weights, in degrees of freedom."""
_MACKAY_ITERATIONS = 10

_ENSEMBLE_GRID_RESOLUTION = 4
"""Candidate ensemble weights are multiples of the reciprocal of this value."""
_ENSEMBLE_SCALE_GRID = np.geomspace(0.4, 2.5, 7)
"""Candidate factors on a weighted average of calibrated logits."""
_ENSEMBLE_SCALE_LOG_PRIOR = -0.5 * (np.log(_ENSEMBLE_SCALE_GRID) / 0.3) ** 2

TEXT_PRIOR_STRENGTH = 20
"""The log prior odds that the text head alone is best, per unit of squared text correlation.

A few labels cannot show that the images add nothing to accurate prompts, and without this prior
their noise would degrade the zero-shot classifier.
"""


def infer_kernel_weights(kernels: Floats, targets: Floats, prior: Floats) -> Floats:
    """Infer the mixture weights of `kernels` in a Gaussian process model of `targets`.

    This applies MacKay's fixed-point updates for the marginal likelihood: a weight increases if its
    kernel's data fit exceeds its effective degrees of freedom.

    Args:
        kernels: (L, N, N) centered kernel matrices.
        targets: (N, K) targets.
        prior: (L,) prior weights that sum to 1.

    Returns:
        (L,) weights that sum to 1.
    """
    centered_targets = targets - targets.mean(axis=0)
    target_rank = np.linalg.matrix_rank(centered_targets)
    flat_kernels = kernels.reshape(len(kernels), -1)
    weights = prior
    for _ in range(_MACKAY_ITERATIONS):
        covariance = np.tensordot(weights, kernels, 1) + _KERNEL_WEIGHT_RIDGE * np.eye(len(targets))
        precision = np.linalg.inv(covariance)
        coefficients = precision @ centered_targets
        data_fit = weights * (flat_kernels @ (coefficients @ coefficients.T).ravel())
        degrees_of_freedom = weights * (flat_kernels @ precision.ravel()) * target_rank
        data_fit *= degrees_of_freedom.sum() / max(data_fit.sum(), MIN_VARIANCE)
        numerator = weights * (data_fit + _KERNEL_PRIOR_STRENGTH * prior)
        weights = numerator / (degrees_of_freedom + _KERNEL_PRIOR_STRENGTH * weights)
        weights /= weights.sum()
    return weights


def infer_text_correlation_and_ridge(
    eigenvalues: Floats, targets: Floats, text_scores: Floats
) -> tuple[float, float]:
    """Infer the hyperparameters of targets = correlation * text_scores + f(image) + noise.

    `targets` and `text_scores` are centered along both axes, which leaves (N - 1) * (C - 1) degrees
    of freedom, and have unit variance per degree of freedom. Both are in the kernel's eigenbasis.

    Args:
        eigenvalues: (N,) eigenvalues of the centered kernel matrix.
        targets: (N, C) standardized targets.
        text_scores: (N, C) standardized text scores, or zeros if there is no text.

    Returns:
        The posterior mean of the correlation and the posterior geometric mean of the ridge.
    """
    sample_dof = targets.shape[0] - 1
    class_dof = targets.shape[1] - 1
    correlations = TEXT_CORRELATION_GRID if text_scores.any() else TEXT_CORRELATION_GRID[:1]
    prior = np.full(len(correlations), (1 - _ZERO_CORRELATION_PRIOR) / len(correlations))
    prior[0] += _ZERO_CORRELATION_PRIOR

    variances = (eigenvalues + RIDGE_GRID[:, None]) / (1 + RIDGE_GRID[:, None])
    # Centering removes the constant vector, which has eigenvalue 0, from the model.
    log_determinant = np.log(variances).sum(axis=1) - np.log(RIDGE_GRID / (1 + RIDGE_GRID))
    residuals = targets - correlations[:, None, None] * text_scores
    squared_mahalanobis = (1 / variances) @ np.vecdot(residuals, residuals).T
    residual_variance = 1 - correlations**2
    complexity = class_dof * (log_determinant[:, None] + sample_dof * np.log(residual_variance))
    deviance = squared_mahalanobis / residual_variance + complexity

    posterior = _normalize_posterior(np.log(prior) + _RIDGE_LOG_PRIOR[:, None] - deviance / 2)
    correlation = posterior.sum(axis=0) @ correlations
    log_ridge = posterior.sum(axis=1) @ np.log(RIDGE_GRID)
    return float(correlation), float(np.exp(log_ridge))


def infer_logit_scale(logits: Floats, targets: Floats, sample_weights: Floats) -> float:
    """Infer the inverse temperature that calibrates (N, C) held-out `logits` against `targets`."""
    log_likelihoods = _compute_log_likelihoods(logits, targets, sample_weights, LOGIT_SCALE_GRID)
    posterior = _normalize_posterior(log_likelihoods + _LOGIT_SCALE_LOG_PRIOR)
    return float(np.exp(posterior @ np.log(LOGIT_SCALE_GRID)))


def infer_ensemble_weights(
    logits: Floats, targets: Floats, sample_weights: Floats, log_prior: Floats
) -> tuple[Floats, float]:
    """Infer the weights of E classifiers in an ensemble.

    Args:
        logits: (E, N, C) calibrated held-out logits.
        targets: (N, C) one-hot targets.
        sample_weights: (N,) weights of the samples in the likelihood.
        log_prior: (E,) coefficients. The log prior of `weights` is `weights @ log_prior`.

    Returns:
        (E,) weights that sum to 1, and the inverse temperature of the weighted average.
    """
    resolution = _ENSEMBLE_GRID_RESOLUTION
    grid_points = product(range(resolution + 1), repeat=len(logits))
    weight_grid = (
        np.array([point for point in grid_points if sum(point) == resolution]) / resolution
    )
    log_posterior = np.array(
        [
            _compute_log_likelihoods(mixed_logits, targets, sample_weights, _ENSEMBLE_SCALE_GRID)
            for mixed_logits in np.tensordot(weight_grid, logits, 1)
        ]
    )
    log_posterior += (weight_grid @ log_prior)[:, None] + _ENSEMBLE_SCALE_LOG_PRIOR
    posterior = _normalize_posterior(log_posterior)
    log_scale = posterior.sum(axis=0) @ np.log(_ENSEMBLE_SCALE_GRID)
    return posterior.sum(axis=1) @ weight_grid, float(np.exp(log_scale))


def compute_balanced_weights(targets: Floats) -> Floats:
    """Compute (N,) sample weights with mean 1 that balance the classes of one-hot `targets`."""
    sample_weights: Floats = 1 / (targets @ targets.sum(axis=0))
    sample_weights /= sample_weights.mean()
    return sample_weights


def _normalize_posterior(log_posterior: Floats) -> Floats:
    """Return the softmax of `log_posterior` over all of its axes."""
    return to_probabilities(log_posterior.ravel()).reshape(log_posterior.shape)


def _compute_log_likelihoods(
    logits: Floats, targets: Floats, sample_weights: Floats, scales: Floats
) -> Floats:
    """Compute the log-likelihood of one-hot `targets` for `logits` times each of `scales`.

    The result has one sum per scale, in which the samples are weighted by `sample_weights`.
    """
    shifted_logits = logits - logits.max(axis=1, keepdims=True)
    transposed_logits = np.ascontiguousarray(shifted_logits.T)
    normalizers = np.vstack(
        [
            np.exp(scales[chunk, None, None] * transposed_logits).sum(axis=1)
            for chunk in make_chunk_slices(len(scales), shifted_logits.size)
        ]
    )
    true_logit_sum = sample_weights @ np.vecdot(shifted_logits, targets)
    log_likelihoods: Floats = scales * true_logit_sum - np.log(normalizers) @ sample_weights
    return log_likelihoods
