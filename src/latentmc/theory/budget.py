"""The number of draws that MCML requires for a given Monte Carlo error.

Theorem 2 of Douc et al. gives Var(θ̂ − MLE) ≈ Γ / s. `compute_log10_required_draws` corrects that
for the draws that are too rare to occur in a sample of size s.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from latentmc.models import MODELS
from latentmc.numerics import NORMAL_QUARTILE, Array
from latentmc.settings.errors import InputError
from latentmc.theory.moments import WeightMoments, compute_expected_moments_per_observation

SEARCH_GRID_INDICES = np.arange(1, 33)[:, None]  # the grid in each round of the search for s


class RequiredDraws(NamedTuple):
    """log₁₀ of the required number of draws, for each parameter."""

    log10_planned: Array
    log10_theorem2: Array  # from the normal limit alone


def compute_log10_required_draws(moments: WeightMoments, accuracy: float) -> RequiredDraws:
    """Return the s at which the median of |estimate − MLE| is `accuracy` standard errors.

    Theorem 2 gives s = Γ·(0.674 / (accuracy·SE))². When log t is large, most of Γ comes from draws
    too rare to occur among s, so the theorem overstates s. The plan therefore treats the log
    weights as normal with variance log t, truncated at the largest of s draws. Truncation reduces
    the variance, biases the estimate towards φ, and increases the curvature at the maximum.
    """
    covariance = moments.mle_covariance
    max_squared_error = np.abs(covariance.diagonal()) * accuracy**2
    log_s_theorem2 = np.maximum(
        moments.compute_exact_gamma().compute_log_absolute_diagonal()
        - np.log(max_squared_error / NORMAL_QUARTILE**2),
        0,
    )
    log_weight_sd = math.sqrt(max(moments.log_t, 1e-12))
    second_moment = (covariance @ moments.A @ covariance).diagonal()
    slope = covariance @ moments.b / log_weight_sd  # of the estimate on the standardised log weight
    missing_ratio = abs(moments.b @ slope) / log_weight_sd

    def compute_squared_median_error(log_s: Array) -> Array:
        cutoff = -ndtri_exp(-log_s - math.log(2))
        tilted_cutoff = cutoff - 2 * log_weight_sd  # under the squared weights
        truncated_moment = np.maximum(
            second_moment - slope**2 * _compute_inverse_mills_ratio(tilted_cutoff) * cutoff, 0
        )
        variance = truncated_moment * np.exp(
            np.minimum(moments.log_t + log_ndtr(tilted_cutoff) - log_s, 300)
        )
        mean_shift = _compute_inverse_mills_ratio(cutoff - log_weight_sd)
        curvature_ratio = 1 + missing_ratio * mean_shift * (cutoff - log_weight_sd + mean_shift)
        return NORMAL_QUARTILE**2 * variance + (slope * mean_shift / curvature_ratio) ** 2

    lower, upper = np.zeros(len(log_s_theorem2)), log_s_theorem2 + 1
    while (upper - lower).max() > 1e-3 * max(1, 1e-3 * upper.max()):
        step = (upper - lower) / len(SEARCH_GRID_INDICES)
        insufficient = (
            compute_squared_median_error(lower + SEARCH_GRID_INDICES * step)[:-1]
            > max_squared_error
        )
        lower = lower + step * (insufficient * SEARCH_GRID_INDICES[:-1]).max(axis=0)
        upper = lower + step
    return RequiredDraws(upper / math.log(10), log_s_theorem2 / math.log(10))


def _compute_inverse_mills_ratio(cutoff: Array) -> Array:
    """Return −E[X | X < `cutoff`] for a standard normal X."""
    return np.exp(-0.5 * cutoff**2 - log_ndtr(cutoff)) / math.sqrt(2 * math.pi)


def plan_draws(
    model: Any, theta: Mapping[str, float], phi: Mapping[str, float], n: int, accuracy: float = 0.02
) -> dict[str, float]:
    """Return the number of draws that MCML requires for each parameter, keyed by its name.

    `model` is a model's name or settings, as in a config file. The plan is for a typical data set
    of size `n` whose MLE is `theta`, with draws simulated at `phi`. Both map parameter names to
    values on the natural scale. `accuracy` is the target median of |estimate − MLE|, in standard
    errors.

    A count that overflows a float is `inf`. Raise `InputError` if the weights have an infinite
    variance, or if the theory does not support the model.

    >>> model = {"name": "gaussian", "rho": 0.9}
    >>> f"{plan_draws(model, {'theta': 0}, {'theta': -0.1}, n=120)['theta']:.0e}"
    '4e+06'
    """
    if not (1 <= n < math.inf and 0 < accuracy < math.inf):
        raise InputError(
            f"n and accuracy must be positive and finite, with n ≥ 1; got {n=}, {accuracy=}"
        )
    built_model = MODELS.build(model)
    moments = compute_expected_moments_per_observation(
        built_model, built_model.to_parameter_vector(phi), built_model.to_parameter_vector(theta)
    ).scale_by_sample_size(n)
    with np.errstate(over="ignore"):
        draws = np.ceil(10 ** compute_log10_required_draws(moments, accuracy).log10_planned)
    return dict(zip(built_model.names, draws.tolist(), strict=True))


def format_draw_count(log10_draws: float) -> str:
    """Format 10^`log10_draws` to two significant digits, even if it overflows a float."""
    if log10_draws < 6:
        return f"{float(f'{10**log10_draws:.2g}'):,.0f}"
    return f"{10 ** (log10_draws % 1):.1f}e{int(log10_draws)}"
