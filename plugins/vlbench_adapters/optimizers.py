"""NumPy optimizers that update a parameter array in place, with PyTorch's update rules."""

import math

import numpy as np

from vlbench import Floats


def compute_cosine_schedule(step_count: int) -> list[float]:
    """Compute `step_count` learning rate factors, with cosine decay from 1 toward 0."""
    return [(1 + math.cos(math.pi * step / step_count)) / 2 for step in range(step_count)]


def compute_logit_gradient(logits: Floats, targets: Floats) -> Floats:
    """Compute the gradient of the mean cross-entropy with respect to `logits`, in place.

    The class axis precedes the sample axis because NumPy reduces slowly over a short last axis.

    Args:
        logits: (..., K, N) logits. They are overwritten with the gradient.
        targets: One-hot targets that broadcast to the shape of `logits`.

    Returns:
        The array `logits`.
    """
    logits -= logits.max(axis=-2, keepdims=True)
    # Lower values would underflow to subnormal numbers, which slow down every later product.
    np.exp(np.maximum(logits, -50, out=logits), out=logits)
    logits /= logits.sum(axis=-2, keepdims=True)
    logits -= targets
    logits /= logits.shape[-1]
    return logits


class MomentumSGD:
    """Stochastic gradient descent with momentum 0.9."""

    def __init__(self, parameter: Floats) -> None:
        self.parameter = parameter
        self.velocity = np.zeros_like(parameter)

    def step(self, gradient: Floats, learning_rate: Floats | float) -> None:
        """Apply one step of size `learning_rate` to `parameter`, overwriting `gradient`."""
        self.velocity *= 0.9
        self.velocity += gradient
        self.parameter -= np.multiply(self.velocity, learning_rate, out=gradient)


class AdamW:
    """AdamW with betas 0.9 and 0.999 and weight decay 0.01."""

    def __init__(self, parameter: Floats, epsilon: float = 1e-8) -> None:
        self.parameter = parameter
        self.epsilon = epsilon
        self.first_moment = np.zeros_like(parameter)
        self.second_moment = np.zeros_like(parameter)
        self.step_count = 0

    def step(self, gradient: Floats, learning_rate: float) -> None:
        """Update the moments with `gradient`, then update `parameter` at `learning_rate`."""
        self.step_count += 1
        self.first_moment += 0.1 * (gradient - self.first_moment)
        self.second_moment += 0.001 * (gradient**2 - self.second_moment)
        denominator = np.sqrt(self.second_moment / (1 - 0.999**self.step_count)) + self.epsilon
        step_size = learning_rate / (1 - 0.9**self.step_count)
        self.parameter *= 1 - 0.01 * learning_rate
        self.parameter -= step_size * self.first_moment / denominator
