"""Finite differences of a function with array values, such as a log density over many draws."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from latentmc.numerics import Array


def differentiate_by_central_differences(
    function: Callable[[Array], Array], point: Array, steps: Array
) -> Array:
    """Return the derivatives of `function` at `point`, with the coordinates on the first axis."""
    pairs = zip(np.diag(steps), steps, strict=True)
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h, step in pairs])


def compute_numerical_hessian_of_sum(
    function: Callable[[Array], Array], point: Array, steps: Array
) -> Array:
    """Return the Hessian of the sum of `function`'s values at `point`.

    The values are differenced before they are summed, to limit rounding error.
    """
    centre, offsets = function(point), np.diag(steps)

    def compute_second_difference(offset: Array) -> float:
        return float(
            ((function(point + offset) - centre) + (function(point - offset) - centre)).sum()
        )

    differences = np.diag([compute_second_difference(offset) for offset in offsets])
    for i, j in combinations(range(len(point)), 2):
        differences[i, j] = differences[j, i] = (
            compute_second_difference(offsets[i] + offsets[j])
            - differences[i, i]
            - differences[j, j]
        ) / 2
    return differences / np.outer(steps, steps)
