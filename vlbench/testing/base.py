"""The definition of a conformance check, and the array comparison that the checks share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vlbench.components.arrays import Floats
from vlbench.errors import PluginError


@dataclass(frozen=True)
class ConformanceCheck[T]:
    """A named check of one property of a component under test, of type `T`."""

    name: str
    """The documented name that `vlbench plugin check` prints."""
    function: Callable[[T], None]
    """Raises an exception if the check fails, and `SkipTest` if it does not apply."""
    remedy: str
    """The instructions that are appended to the error message."""


def assert_close(actual: Floats, expected: Floats, context: str, tolerance: float = 1e-4) -> None:
    """Check that two arrays are equal up to rounding error.

    Args:
        actual: The array under test.
        expected: The reference array.
        context: The start of the error message, which describes how `actual` was computed.
        tolerance: The maximum difference, relative to the largest absolute value in `expected`.

    Raises:
        PluginError: If the shapes or values differ.
    """
    if np.shape(actual) != np.shape(expected):
        raise PluginError(
            f"{context}: expected shape {np.shape(expected)}, got {np.shape(actual)}."
        )
    max_difference = np.abs(np.subtract(actual, expected)).max(initial=0)
    allowed_difference = tolerance * np.abs(expected).max(initial=0)
    if not max_difference <= allowed_difference:  # Negated so that NaN fails.
        raise PluginError(
            f"{context}: values differ by up to {max_difference:.3g}, expected at most "
            f"{allowed_difference:.3g}."
        )
