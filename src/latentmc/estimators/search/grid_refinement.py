"""`auto`'s search on the grid filter, which verifies each maximum on a finer grid."""

import math

import numpy as np

from latentmc.estimators.base import Fit
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.likelihood.filter import AdaptedGridEvaluation, FilterLikelihood
from latentmc.numerics import Array
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.status import Status

# These reduce the grid step to a quarter. A smooth density needs at most one.
MAX_GRID_REFINEMENTS = 4
PROBE_STEP_SIZE = 0.1  # a short step on the working scale
GRID_TOLERANCE_FRACTION = 0.2  # of `tolerance`, by which a finer grid may move the maximum


def maximise_with_grid_refinement(
    likelihood: FilterLikelihood, phi: Array, tolerance: float, rng: np.random.Generator
) -> Fit:
    """Maximise from `phi`, refining the grid until the maximum is stable within `tolerance`.

    The returned log-likelihood is that of the finer grid.
    """
    for _ in range(MAX_GRID_REFINEMENTS):
        try:
            fit = maximise_likelihood(likelihood, phi, 0, tolerance, rng)
            point = likelihood.at(
                fit.theta, _compute_finite_difference_scales(fit), likelihood.best_evaluation
            )
            if not fit.status.is_reliable:
                _raise_if_filter_fails_uphill(likelihood, point)
            likelihood = likelihood.with_grid_finer_than(point)
            finer = likelihood.at(fit.theta, point.scales, point)
        except FloatingPointError as error:
            return _build_fit_after_filter_error(likelihood, phi, error)
        loglik_change, shift = finer.value - point.value, 0.0
        if fit.covariance is not None:
            gradient_change = finer.gradient - point.gradient
            shift = math.sqrt(abs(gradient_change @ fit.covariance @ gradient_change))
        fit.loglik = finer.value
        if (
            max(shift, abs(loglik_change) / TOLERANCES.loglik_error_ratio)
            <= GRID_TOLERANCE_FRACTION * tolerance
        ):
            return fit
        phi = fit.theta
    fit.status = Status.UNRELIABLE
    fit.reason = (
        f"the filter's grid is too coarse: a finer one still moves the maximum by {shift:.2g} "
        f"standard errors and the log-likelihood by {abs(loglik_change):.2g}"
    )
    return fit


def _compute_finite_difference_scales(fit: Fit) -> Array:
    """Return the scales of the finite-difference steps, from the standard errors of `fit`."""
    variances = np.zeros(len(fit.theta)) if fit.covariance is None else fit.covariance.diagonal()
    return np.where(variances > 0, np.sqrt(np.abs(variances)), PROBE_STEP_SIZE).clip(None, 1)


def _raise_if_filter_fails_uphill(
    likelihood: FilterLikelihood, point: AdaptedGridEvaluation
) -> None:
    """Raise the filter's `FloatingPointError` if a short ascent step from `point` fails."""
    if max_slope := np.abs(point.gradient).max():
        theta = point.theta + PROBE_STEP_SIZE * point.gradient / max_slope
        likelihood.at(
            theta.clip(likelihood.problem.lower, likelihood.problem.upper), point.scales, point
        )


def _build_fit_after_filter_error(
    likelihood: FilterLikelihood, phi: Array, error: FloatingPointError
) -> Fit:
    """Return an unreliable fit at the best evaluation, or at `phi` if none succeeded."""
    if likelihood.best_evaluation is None:
        try:
            likelihood.at(phi, np.ones(len(phi)))
        except FloatingPointError as cause:
            return Fit(phi, Status.UNRELIABLE, 0, f"at the start, {cause}")
        raise error
    warning = likelihood.problem.space.unbounded_warning_or_empty
    reason = f"the search could not continue: {warning or error}"
    return Fit(likelihood.best_evaluation.theta, Status.UNRELIABLE, 0, reason)
