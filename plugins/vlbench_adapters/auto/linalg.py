"""Inverses of positive definite matrices, for which NumPy has no fast routine."""

import numpy as np

from vlbench import Floats

_MAX_BASE_CASE_SIZE = 48


def invert_positive_definite(matrix: Floats) -> Floats:
    """Invert a symmetric positive definite `matrix` by matrix products, which is faster than LU."""
    inverse_factor = compute_inverse_cholesky(matrix)
    return inverse_factor.T @ inverse_factor


def compute_inverse_cholesky(matrix: Floats) -> Floats:
    """Compute the inverse of the lower Cholesky factor of `matrix`.

    The recursion is on the upper left block and its Schur complement.
    """
    if len(matrix) <= _MAX_BASE_CASE_SIZE:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    upper = slice(len(matrix) // 2)
    lower = slice(len(matrix) // 2, None)
    inverse = np.zeros_like(matrix)
    inverse[upper, upper] = compute_inverse_cholesky(matrix[upper, upper])
    off_diagonal = matrix[lower, upper] @ inverse[upper, upper].T
    schur_complement = matrix[lower, lower] - off_diagonal @ off_diagonal.T
    inverse[lower, lower] = compute_inverse_cholesky(schur_complement)
    inverse[lower, upper] = -inverse[lower, lower] @ off_diagonal @ inverse[upper, upper]
    return inverse
