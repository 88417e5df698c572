"""A Newton-CG solver that fits softmax regression for a grid of G penalties at once.

scikit-learn solves the same problem, but with a few dozen samples its run time is mostly overhead.
"""

from collections.abc import Callable

import numpy as np

from vlbench import Floats

_MAX_NEWTON_STEPS = 100
_MAX_CG_ITERATIONS = 200
_MAX_LINE_SEARCH_STEPS = 30


def fit_softmax_regression(
    features: Floats,
    targets: Floats,
    penalties: Floats,
    sample_weights: Floats | None = None,
    tolerance: float = 1e-9,
) -> Floats:
    """Minimize the summed cross-entropy + penalty * |weights|^2 / 2 for each of `penalties`.

    Args:
        features: (N, R) features.
        targets: (N, K) one-hot targets.
        penalties: (G,) L2 penalties.
        sample_weights: (G, N) weights of the samples in each problem. The default is 1.
        tolerance: Stop when a Newton step would reduce the loss by less than this fraction.

    Returns:
        (G, K, R + 1) heads. The last column is the intercept, which is not penalized.
    """
    # In the principal axes of the features, the Hessian is nearly diagonal.
    principal_axes = np.linalg.eigh(features.T @ features).eigenvectors
    design = np.column_stack([features @ principal_axes, np.ones(len(features))])
    design_transposed = np.ascontiguousarray(design.T)
    design_squared = np.square(design)
    y_true = targets.T
    loss_weights = np.ones(1) if sample_weights is None else sample_weights[:, None]
    weighted_targets = loss_weights * y_true[None]
    is_penalized = np.arange(design.shape[1]) < features.shape[1]
    ridge = np.multiply.outer(penalties, is_penalized)[:, None]

    def compute_loss_and_probabilities(heads: Floats) -> tuple[Floats, Floats]:
        logits = _multiply_batch(heads, design_transposed)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        penalty = _compute_inner_products(ridge * heads, heads) / 2
        return penalty - _compute_inner_products(logits, weighted_targets), np.exp(logits)

    def apply_hessian(direction: Floats) -> Floats:
        probability_change = weighted_probabilities * _multiply_batch(direction, design_transposed)
        probability_change -= probabilities * probability_change.sum(axis=1, keepdims=True)
        return np.asarray(_multiply_batch(probability_change, design) + ridge * direction)

    heads = np.zeros((len(penalties), len(y_true), design.shape[1]))
    loss, probabilities = compute_loss_and_probabilities(heads)
    for _ in range(_MAX_NEWTON_STEPS):
        weighted_probabilities = loss_weights * probabilities
        gradient = (
            _multiply_batch(weighted_probabilities - weighted_targets, design) + ridge * heads
        )
        variances = weighted_probabilities * (1 - probabilities)
        hessian_diagonal = _multiply_batch(variances, design_squared) + ridge + 1e-12
        newton_step = _solve_conjugate_gradient(apply_hessian, gradient, hessian_diagonal)
        decrement = _compute_inner_products(gradient, newton_step)
        if (decrement <= tolerance * loss).all():
            heads -= newton_step
            break
        step_size = np.ones_like(loss)
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            new_heads = heads - step_size * newton_step
            new_loss, probabilities = compute_loss_and_probabilities(new_heads)
            violates_armijo = new_loss > loss * (1 + 1e-12) - 1e-4 * step_size * decrement
            if not violates_armijo.any():
                break
            step_size[violates_armijo] /= 2
        heads = heads - step_size * newton_step
        loss = new_loss
    return np.concatenate([heads[..., :-1] @ principal_axes.T, heads[..., -1:]], axis=-1)


def _solve_conjugate_gradient(
    apply_matrix: Callable[[Floats], Floats], rhs: Floats, diagonal: Floats
) -> Floats:
    """Solve the G linear systems `apply_matrix(x) = rhs` for x, to a relative residual of 0.1.

    `diagonal` is the Jacobi preconditioner.
    """
    solution = np.zeros_like(rhs)
    residual = rhs.copy()
    direction = residual / diagonal
    squared_norm = _compute_inner_products(residual, direction)
    tolerance = np.maximum(1e-2 * squared_norm, 1e-24)
    for _ in range(_MAX_CG_ITERATIONS):
        is_unconverged = squared_norm > tolerance
        if not is_unconverged.any():
            break
        matrix_product = apply_matrix(direction)
        curvature = np.maximum(_compute_inner_products(direction, matrix_product), 1e-300)
        step_size = np.where(is_unconverged, squared_norm, 0) / curvature
        solution += step_size * direction
        residual -= step_size * matrix_product
        preconditioned_residual = residual / diagonal
        previous_squared_norm = np.maximum(squared_norm, 1e-300)
        squared_norm = _compute_inner_products(residual, preconditioned_residual)
        direction = preconditioned_residual + squared_norm / previous_squared_norm * direction
    return solution


def _multiply_batch(batch: Floats, matrix: Floats) -> Floats:
    """Return `batch @ matrix` from one 2-D product, which is faster than a batched product."""
    return (batch.reshape(-1, len(matrix)) @ matrix).reshape(*batch.shape[:2], -1)


def _compute_inner_products(x: Floats, y: Floats) -> Floats:
    """Compute the Frobenius inner products of the matrix batches `x` and `y`, as (G, 1, 1)."""
    return np.asarray(np.vecdot(x.reshape(len(x), 1, 1, -1), y.reshape(len(y), 1, 1, -1)))
