"""Detection of images that are out of distribution for a classifier's training set.

The score is the Mahalanobis distance at several layers of the backbone (Lee et al., NeurIPS 2018),
with one Gaussian for all classes. Deep layers distinguish a photograph from a radiograph, and
shallow layers distinguish sources of radiographs. An image is flagged if any layer flags it.

Shapes use N for samples, V for feature vectors per image, and D for the feature dimension.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.linalg import cholesky, solve_triangular

from vlbench.analysis.statistics.conformal import compute_conformal_threshold
from vlbench.components.arrays import Floats, Ints

FALSE_POSITIVE_RATE = 0.025
"""The target fraction of flagged images among those of held-out, in-distribution patients."""
MIN_SAMPLE_COUNT = 10
_SHRINKAGE = 0.1
"""The fraction of the mean variance that is added to the diagonal of the covariance."""
_MAX_FEATURE_DIMENSION = 1024
"""Larger features are randomly projected, which bounds the fitting time and the file size."""
_EPSILON = 1e-12


@dataclass(frozen=True, eq=False)
class OutOfDistributionDetector:
    """One Gaussian and distance threshold per feature vector. The field names are stored."""

    centres: Floats
    """The means, of shape (V, D)."""
    whitening: Floats
    """The whitening matrices, of shape (V, D, min(D, `_MAX_FEATURE_DIMENSION`))."""
    limits: Floats
    """The largest in-distribution log distances, of shape (V,)."""

    @classmethod
    def fit(cls, features: Floats, folds: Sequence[Ints]) -> OutOfDistributionDetector:
        """Fit the Gaussians on all samples, and the thresholds on cross-validated distances.

        Args:
            features: Training features of shape (N, V, D).
            folds: The sample indices of each fold. Together they partition the N samples.
        """
        gaussians = [
            _fit_gaussian(layer_features, folds) for layer_features in features.swapaxes(0, 1)
        ]
        means, whitening, log_distances = map(np.stack, zip(*gaussians, strict=True))
        lower_quartile, median, upper_quartile = np.quantile(
            log_distances, [0.25, 0.5, 0.75], axis=1
        )
        interquartile_range = upper_quartile - lower_quartile + _EPSILON
        outlier_scores = ((log_distances.T - median) / interquartile_range).max(axis=1)
        # The conformal threshold is infinite if there are too few samples for the target rate.
        threshold = min(
            -compute_conformal_threshold(-outlier_scores, 1 - FALSE_POSITIVE_RATE),
            outlier_scores.max(),
        )
        return cls(means, whitening, median + threshold * interquartile_range)

    def detect(self, features: Floats) -> NDArray[np.bool_]:
        """Return an out-of-distribution mask of shape (N,) for `features` of shape (N, V, D)."""
        centered_features = features.swapaxes(0, 1) - self.centres[:, None]
        log_distances = _compute_log_norms(centered_features @ self.whitening).T
        return np.asarray((log_distances > self.limits).any(axis=1))


def _fit_gaussian(features: Floats, folds: Sequence[Ints]) -> tuple[Floats, Floats, Floats]:
    """Fit a Gaussian to `features` of shape (N, D).

    Returns:
        The mean and whitening matrix of all samples, and the log Mahalanobis distance of each
        sample to the Gaussian of the other `folds`.
    """
    sample_count, feature_dimension = features.shape
    mean = features.mean(axis=0)
    points = (features - mean).astype(np.float64)
    if feature_dimension > _MAX_FEATURE_DIMENSION:
        rng = np.random.default_rng(0)
        projection = rng.normal(size=(feature_dimension, _MAX_FEATURE_DIMENSION))
        points = points @ projection
    else:
        projection = np.eye(feature_dimension)
    points_by_fold = [points[fold_indices] for fold_indices in folds]
    scatter_matrices = [fold_points.T @ fold_points for fold_points in points_by_fold]
    total_scatter = np.sum(scatter_matrices, axis=0)

    log_distances = np.empty(sample_count)
    for fold_indices, fold_points, fold_scatter in zip(
        folds, points_by_fold, scatter_matrices, strict=True
    ):
        train_count = sample_count - len(fold_points)
        train_mean = (points.sum(axis=0) - fold_points.sum(axis=0)) / train_count
        covariance = (total_scatter - fold_scatter) / train_count - np.outer(train_mean, train_mean)
        whitened_points = _apply_whitening(fold_points - train_mean, covariance)
        log_distances[fold_indices] = _compute_log_norms(whitened_points)
    whitening = _apply_whitening(projection, total_scatter / sample_count)
    return mean, whitening.astype(np.float32), log_distances


def _apply_whitening(vectors: Floats, covariance: Floats) -> Floats:
    """Whiten the rows of `vectors` with the Cholesky factor of the regularized `covariance`."""
    ridge = _SHRINKAGE * covariance.diagonal().mean() + _EPSILON
    factor = cholesky(covariance + ridge * np.eye(len(covariance)), lower=True, check_finite=False)
    return np.asarray(solve_triangular(factor, vectors.T, lower=True, check_finite=False).T)


def _compute_log_norms(vectors: Floats) -> Floats:
    log_norms: Floats = np.log(np.linalg.norm(vectors, axis=-1) + _EPSILON)
    return log_norms
