"""Model-independent numerical routines. This module holds shared constants and log-scale sums."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
NORMAL_QUARTILE = 0.6744897501960817
NORMAL_95 = 1.959963984540054
# Raised where an objective cannot be evaluated, so that a search rejects the point.
NUMERICAL_ERRORS = (FloatingPointError, np.linalg.LinAlgError)
# A context manager or decorator for code whose trial steps may overflow.
ignore_overflow = partial(np.errstate, over="ignore", invalid="ignore")


@cache
def compute_normal_nodes_and_weights(size: int) -> tuple[Array, Array]:
    """Return `size` Gauss–Hermite nodes and weights for an expectation under N(0, 1)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    return nodes, weights / weights.sum()


def compute_scaled_exp_and_log_max(
    log_values: Array, axis: int | tuple[int, ...], error_message: str = ""
) -> tuple[Array, Array]:
    """Return exp(`log_values` − m) and m, their maximum over `axis`, which keeps its dimensions.

    If there is an `error_message`, a maximum that is not finite raises `FloatingPointError`.
    """
    maximum = log_values.max(axis=axis, keepdims=True)
    if not np.isfinite(maximum).all():
        if error_message:
            raise FloatingPointError(error_message)
        maximum = np.nan_to_num(maximum)
    return np.exp(log_values - maximum), maximum


@np.errstate(divide="ignore")
def log_sum_exp(log_values: Array, axis: int) -> Array:
    """Return log Σ exp(`log_values`) over `axis`, which is −∞ where every term is."""
    values, maximum = compute_scaled_exp_and_log_max(log_values, axis)
    return maximum.squeeze(axis) + np.log(values.sum(axis=axis))


def compute_weights_and_log_total(log_weights: Array) -> tuple[Array, Array]:
    """Return weights that sum to 1 over the last axis, and the logarithm of their original sum."""
    message = "the importance weights are all zero, or not finite"
    weights, maximum = compute_scaled_exp_and_log_max(log_weights, -1, message)
    total = weights.sum(axis=-1, keepdims=True)
    weights /= total
    return weights, (maximum + np.log(total))[..., 0]
