"""A numba kernel that trains a bias-free linear head with AdamW, selected by validation AUC.

Training is one compiled call that releases the GIL, and its state fits in one core's cache.
Features and weights are contiguous float32, with rows zero-padded to a multiple of `BLOCK_SIZE`.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from vlbench_probing.simd import (
    LANE_COUNT,
    broadcast,
    divide,
    fma,
    load,
    multiply,
    sqrt,
    store,
    sum_lanes,
)

type Float32Array = NDArray[np.float32]
type Int64Array = NDArray[np.int64]
type SimdVector = Any

BLOCK_SIZE = 4 * LANE_COUNT
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8
AUC_TOLERANCE = 1e-12
"""AUCs that differ by less than this are equal up to rounding, as ratios of small integers."""
LOSS_TOLERANCE = 1e-6
"""Mean losses that differ by less than this are treated as equal."""

_CACHE_LINE_BYTES = 64
_MIN_MAGNITUDE = 1e-18
"""The initial value of gradient accumulators, and the threshold below which errors become 0.

This value is too small to change a float32 weight. It keeps the AdamW moments from becoming
subnormal numbers, on which arithmetic is very slow.
"""


def _compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function`, which must not allocate arrays, for inlining without reference counts."""
    return cast(F, numba.njit(error_model="numpy", _nrt=False, forceinline=True)(function))


def _compile_with_runtime[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with numba's runtime, so that it can allocate arrays."""
    return cast(F, numba.njit(error_model="numpy")(function))


@_compile_inline
def _compute_four_dot_products(
    x: Float32Array, i: int, y: Float32Array, j0: int, j1: int, j2: int, j3: int
) -> tuple[float, ...]:
    """Compute the dot products of `x[i]` with `y[j0]`, `y[j1]`, `y[j2]` and `y[j3]`.

    Four independent accumulators hide the latency of the multiply-add instruction.
    """
    feature_dim = x.shape[1]
    sum0 = sum1 = sum2 = sum3 = broadcast(0)
    for offset in range(0, feature_dim, LANE_COUNT):
        x_vector = load(x, i * feature_dim + offset)
        sum0 = fma(x_vector, load(y, j0 * feature_dim + offset), sum0)
        sum1 = fma(x_vector, load(y, j1 * feature_dim + offset), sum1)
        sum2 = fma(x_vector, load(y, j2 * feature_dim + offset), sum2)
        sum3 = fma(x_vector, load(y, j3 * feature_dim + offset), sum3)
    return sum_lanes(sum0), sum_lanes(sum1), sum_lanes(sum2), sum_lanes(sum3)


@_compile_inline
def _compute_logits(
    weights: Float32Array, features: Float32Array, indices: Int64Array, logits: Float32Array
) -> None:
    """Write `features[indices] @ weights.T` to `logits`."""
    class_count = len(weights)
    remainder_start = len(indices) // 4 * 4
    for i in range(0, remainder_start, 4):
        for k in range(class_count):
            dot_products = _compute_four_dot_products(
                weights, k, features, indices[i], indices[i + 1], indices[i + 2], indices[i + 3]
            )
            logits[i, k], logits[i + 1, k], logits[i + 2, k], logits[i + 3, k] = dot_products
    # The remaining samples are processed four classes at a time, repeating the last class.
    for i in range(remainder_start, len(indices)):
        for k in range(0, class_count, 4):
            k1 = min(k + 1, class_count - 1)
            k2 = min(k + 2, class_count - 1)
            k3 = min(k + 3, class_count - 1)
            dot_products = _compute_four_dot_products(features, indices[i], weights, k, k1, k2, k3)
            logits[i, k], logits[i, k1], logits[i, k2], logits[i, k3] = dot_products


@_compile_inline
def _apply_activation(scores: Float32Array, logit_scale: np.float32, multilabel: bool) -> None:
    """Convert `scores` from unscaled logits to sigmoid or softmax probabilities, in place."""
    for i in range(len(scores)):
        class_indices = range(scores.shape[1])
        if multilabel:
            for k in class_indices:
                scores[i, k] = np.float32(1) / (np.float32(1) + np.exp(-logit_scale * scores[i, k]))
            continue
        max_logit = scores[i, 0]
        normalizer = np.float32(0)
        for k in class_indices:
            max_logit = max(max_logit, scores[i, k])
        for k in class_indices:
            scores[i, k] = np.exp(logit_scale * (scores[i, k] - max_logit))
            normalizer += scores[i, k]
        for k in class_indices:
            scores[i, k] /= normalizer


@_compile_inline
def _apply_adamw(
    state: Float32Array,
    offset: int,
    gradient: SimdVector,
    decay_factor: SimdVector,
    step_size: SimdVector,
    bias_correction: SimdVector,
) -> None:
    """Update the `LANE_COUNT` weights and moments at flat `offset` in `state` with `gradient`.

    The moments are stored without their factors 1 - beta, which are folded into `step_size` and
    `bias_correction`.
    """
    weight_count = state.shape[1] * state.shape[2]
    first_offset = weight_count + offset
    second_offset = 2 * weight_count + offset
    first_moment = fma(broadcast(BETA1), load(state, first_offset), gradient)
    second_moment = fma(broadcast(BETA2), load(state, second_offset), multiply(gradient, gradient))
    store(state, first_offset, first_moment)
    store(state, second_offset, second_moment)
    update = divide(first_moment, fma(sqrt(second_moment), bias_correction, broadcast(EPSILON)))
    store(state, offset, fma(step_size, update, multiply(decay_factor, load(state, offset))))


@_compile_inline
def _update_weights(
    state: Float32Array,
    features: Float32Array,
    indices: Int64Array,
    logit_gradient: Float32Array,
    decay_factor: SimdVector,
    step_size: SimdVector,
    bias_correction: SimdVector,
) -> None:
    """Apply one AdamW step to `state`, for the gradient `logit_gradient.T @ features[indices]`.

    The weight gradient of each block of `BLOCK_SIZE` columns stays in registers.
    """
    feature_dim = features.shape[1]
    for block_start in range(0, feature_dim, BLOCK_SIZE):
        for k in range(state.shape[1]):
            grad0 = grad1 = grad2 = grad3 = broadcast(_MIN_MAGNITUDE)
            for i in range(len(indices)):
                error = broadcast(logit_gradient[i, k])
                offset = indices[i] * feature_dim + block_start
                grad0 = fma(error, load(features, offset), grad0)
                grad1 = fma(error, load(features, offset + LANE_COUNT), grad1)
                grad2 = fma(error, load(features, offset + 2 * LANE_COUNT), grad2)
                grad3 = fma(error, load(features, offset + 3 * LANE_COUNT), grad3)
            offset = k * feature_dim + block_start
            _apply_adamw(state, offset, grad0, decay_factor, step_size, bias_correction)
            offset += LANE_COUNT
            _apply_adamw(state, offset, grad1, decay_factor, step_size, bias_correction)
            offset += LANE_COUNT
            _apply_adamw(state, offset, grad2, decay_factor, step_size, bias_correction)
            offset += LANE_COUNT
            _apply_adamw(state, offset, grad3, decay_factor, step_size, bias_correction)


@_compile_inline
def _count_below(
    sorted_scores: Float32Array, length: int, score: np.float32, inclusive: bool
) -> int:
    """Count the values in `sorted_scores[:length]` below `score`, by branchless binary search.

    If `inclusive` is true, values equal to `score` are counted too.
    """
    start = 0
    while length > 1:
        half_length = length // 2
        pivot = sorted_scores[start + half_length - 1]
        # Multiplying by the comparison avoids a branch, which would often be mispredicted.
        start += half_length * (pivot <= score if inclusive else pivot < score)
        length -= half_length
    pivot = sorted_scores[start]
    return int(start + (pivot <= score if inclusive else pivot < score))


@_compile_with_runtime
def compute_macro_auc(
    scores: Float32Array, targets: Float32Array, positive_scores: Float32Array
) -> float:
    """Compute the mean AUC of `scores` over the classes with both values in `targets`.

    Args:
        scores: (N, K) predicted scores.
        targets: (N, K) binary targets.
        positive_scores: (N,) scratch buffer, which is overwritten.

    Returns:
        The macro-averaged AUC, or 0 if it is undefined for every class.
    """
    auc_sum = 0.0
    defined_count = 0
    for k in range(scores.shape[1]):
        positive_count = 0
        for i in range(len(scores)):
            if targets[i, k]:
                positive_scores[positive_count] = scores[i, k]
                positive_count += 1
        if 0 < positive_count < len(scores):
            positive_scores[:positive_count].sort()
            # Pair counts are doubled so that a tie, which counts as half a pair, is an integer.
            doubled_pair_count = 2 * positive_count * (len(scores) - positive_count)
            doubled_concordant_count = doubled_pair_count
            for i in range(len(scores)):
                if not targets[i, k]:
                    score = scores[i, k]
                    below_count = _count_below(positive_scores, positive_count, score, False)
                    inclusive_count = below_count
                    if below_count < positive_count and positive_scores[below_count] == score:
                        inclusive_count = _count_below(positive_scores, positive_count, score, True)
                    doubled_concordant_count -= below_count + inclusive_count
            auc_sum += doubled_concordant_count / doubled_pair_count
            defined_count += 1
    return auc_sum / max(defined_count, 1)


@_compile_inline
def _compute_cross_entropy(scores: Float32Array, targets: Float32Array, multilabel: bool) -> float:
    """Compute the mean cross-entropy of the (N, K) probabilities `scores` against `targets`.

    If `multilabel` is true, the loss is the binary cross-entropy, also averaged over the classes.
    """
    loss = 0.0
    for i in range(len(scores)):
        for k in range(scores.shape[1]):
            if targets[i, k] or multilabel:
                likelihood = scores[i, k] if targets[i, k] else np.float32(1) - scores[i, k]
                loss -= math.log(max(likelihood, 1e-30))
    return loss / (scores.size if multilabel else len(scores))


def is_better(auc: float, loss: float, best_auc: float, best_loss: float) -> bool:
    """Return whether `auc` exceeds `best_auc`, or equals it with `loss` below `best_loss`."""
    if auc > best_auc + AUC_TOLERANCE:
        return True
    return auc >= best_auc - AUC_TOLERANCE and loss < best_loss - LOSS_TOLERANCE


def is_optimal(auc: float, loss: float) -> bool:
    """Return whether `auc` is 1 and `loss` is 0, within `AUC_TOLERANCE` and `LOSS_TOLERANCE`."""
    return auc > 1 - AUC_TOLERANCE and loss <= LOSS_TOLERANCE


_is_better_compiled = _compile_inline(is_better)
_is_optimal_compiled = _compile_inline(is_optimal)


def _train_head(
    state: Float32Array,
    features: Float32Array,
    targets: Float32Array,
    batch_indices: Int64Array,
    val_features: Float32Array,
    val_targets: Float32Array,
    learning_rates: NDArray[np.float64],
    weight_decay: float,
    logit_scale: np.float32,
    multilabel: bool,
    validation_interval: int,
    break_ties_by_loss: bool,
    grid_index: int,
    max_grid_index: Int64Array,
    best_weights: Float32Array,
) -> tuple[float, float, int]:
    """Train one head, and write the checkpoint with the best validation AUC to `best_weights`.

    Training stops early at a checkpoint that satisfies `is_optimal`.

    Args:
        state: (3, K, D) initial weights, followed by zeros for the two AdamW moments.
        features: (N, D) training features.
        targets: (N, K) training targets.
        batch_indices: (steps, batch size) indices into `features`.
        val_features: (V, D) validation features.
        val_targets: (V, K) validation targets.
        learning_rates: The learning rate of each step.
        weight_decay: AdamW's weight decay.
        logit_scale: The factor applied to the logits.
        multilabel: Whether to use a sigmoid instead of a softmax.
        validation_interval: The number of steps between validations.
        break_ties_by_loss: Whether ties in AUC go to the lower validation loss. If false, every
            loss is reported as 0. Remaining ties go to the earlier checkpoint.
        grid_index: The index of this head in its hyperparameter grid.
        max_grid_index: (1,) array shared between threads. Training stops at the next validation
            once `max_grid_index[0]` is below `grid_index`.
        best_weights: (K, D) output array.

    Returns:
        The validation AUC, validation loss and step of the best checkpoint.
    """
    weights = state[0]
    class_count = targets.shape[1]
    batch_size = batch_indices.shape[1]
    # This buffer holds the logits, then the probabilities, then the gradient of the logits.
    outputs = np.empty((batch_size, class_count), np.float32)
    val_scores = np.empty_like(val_targets)
    positive_scores = np.empty(len(val_targets), np.float32)
    val_indices = np.arange(len(val_targets))
    gradient_scale = logit_scale / np.float32(outputs.size if multilabel else batch_size)
    best_auc, best_loss, best_step = -1.0, 0.0, 0
    beta1_power = beta2_power = 1.0
    for step in range(len(batch_indices)):
        indices = batch_indices[step]
        learning_rate = learning_rates[step]
        _compute_logits(weights, features, indices, outputs)
        _apply_activation(outputs, logit_scale, multilabel)
        for i in range(len(indices)):
            for k in range(class_count):
                error = outputs[i, k] - targets[indices[i], k]
                is_significant = abs(error) > _MIN_MAGNITUDE
                outputs[i, k] = error * gradient_scale if is_significant else np.float32(0)
        beta1_power = max(beta1_power * BETA1, _MIN_MAGNITUDE)
        beta2_power = max(beta2_power * BETA2, _MIN_MAGNITUDE)
        decay_factor = broadcast(1 - learning_rate * weight_decay)
        step_size = broadcast(-learning_rate * (1 - BETA1) / (1 - beta1_power))
        bias_correction = broadcast(math.sqrt((1 - BETA2) / (1 - beta2_power)))
        _update_weights(state, features, indices, outputs, decay_factor, step_size, bias_correction)
        if step % validation_interval == 0:
            _compute_logits(weights, val_features, val_indices, val_scores)
            _apply_activation(val_scores, logit_scale, multilabel)
            auc = compute_macro_auc(val_scores, val_targets, positive_scores)
            loss = 0.0
            if break_ties_by_loss and auc >= best_auc - AUC_TOLERANCE:
                loss = _compute_cross_entropy(val_scores, val_targets, multilabel)
            if _is_better_compiled(auc, loss, best_auc, best_loss):
                best_auc, best_loss, best_step = auc, loss, step
                for offset in range(0, best_weights.size, LANE_COUNT):
                    store(best_weights, offset, load(weights, offset))
            if _is_optimal_compiled(best_auc, best_loss) or max_grid_index[0] < grid_index:
                break
    return best_auc, best_loss, best_step


train_head = numba.njit(nogil=True, cache=True, error_model="numpy")(_train_head)


def pad_and_align(array: NDArray[Any]) -> Float32Array:
    """Return a float32 copy of `array` in the kernel's layout.

    The last axis is zero-padded to a multiple of `BLOCK_SIZE`, and the data starts on a cache line.
    """
    feature_dim = array.shape[-1]
    shape = (*array.shape[:-1], math.ceil(feature_dim / BLOCK_SIZE) * BLOCK_SIZE)
    buffer = np.zeros(math.prod(shape) + LANE_COUNT, np.float32)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    aligned_array = buffer[start : start + math.prod(shape)].reshape(shape)
    aligned_array[..., :feature_dim] = array
    return aligned_array
