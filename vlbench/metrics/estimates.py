"""Metric values per seed, with the influence values from which their variance is estimated."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vlbench.metrics.ground_truth import Float64Array


def compute_wilson_limits(proportion: Any, relative_pseudo_count: Any) -> tuple[Any, Any]:
    """Compute the lower and upper limits of the Wilson score interval.

    Args:
        proportion: Observed proportion, as a scalar or an array.
        relative_pseudo_count: Squared critical value divided by the number of trials, z² / n.
    """
    wald_variance = np.maximum(relative_pseudo_count * proportion * (1 - proportion), 0)
    half_width = np.sqrt(wald_variance + relative_pseudo_count**2 / 4)
    center = proportion + relative_pseudo_count / 2
    denominator = 1 + relative_pseudo_count
    return (center - half_width) / denominator, (center + half_width) / denominator


@dataclass(frozen=True, eq=False)
class Proportions:
    """Decomposition of a score into a weighted sum of binomial proportions, such as recalls."""

    values: Float64Array
    trial_counts: Float64Array
    """Effective number of independent trials behind each of `values`."""
    weights: Float64Array

    def compute_wilson_corrections(self, z: float) -> tuple[float, float]:
        """Compute how much the squared Wilson margins exceed the squared Wald margin.

        The terms of the proportions are combined as in Zou and Donner's MOVER (Statistics in
        Medicine, 2008).

        Args:
            z: Critical value of the interval.

        Returns:
            The corrections for the lower limit and for the upper limit.
        """
        relative_pseudo_counts = z * z / self.trial_counts
        squared_wald_margins = relative_pseudo_counts * self.values * (1 - self.values)
        lower_terms, upper_terms = (
            (limits - self.values) ** 2 - squared_wald_margins
            for limits in compute_wilson_limits(self.values, relative_pseudo_counts)
        )
        return float(self.weights**2 @ lower_terms), float(self.weights**2 @ upper_terms)


@dataclass(frozen=True, eq=False)
class Estimate:
    """Per-seed values of a metric, or of a linear combination of metrics, on one test set."""

    seeds: tuple[int, ...] | None
    """None if no training images were sampled, in which case one value applies to every seed."""
    values: Float64Array
    """Shape (seeds,)."""
    influence: Float64Array
    """Change in each value when a patient is counted once more, of shape (seeds, patients)."""
    proportions: Proportions | None = None
    """Set only for a score that is a proportion or a mean of proportions."""

    @cached_property
    def mean(self) -> float:
        """Mean of `values` over seeds."""
        return float(self.values.mean())

    @property
    def patient_count(self) -> int:
        return int(self.influence.shape[1])
