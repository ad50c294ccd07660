"""The status of a fit, and Monte Carlo covariances computed from a run's iterates."""

import math

import numpy as np

from latentmc.estimators.base import Fit, MaximumDefect
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.numerics.newton import invert_information
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.status import Status

BATCH_COUNT = 10  # small, because the iterates of a slow EM have long autocorrelation
AT_BOUNDS_REASON = "the maximum is at a bound of the parameter space"


def build_fit_at_maximum(
    problem: Problem, theta: Array, information: Array, converged: bool
) -> Fit:
    """Return a fit at `theta`, with its covariance and status derived from `information`."""
    space = problem.space
    on_boundary, reason = space.find_boundary_mask(theta), space.describe_boundary(theta)
    fit = Fit(theta, Status.BOUNDARY if reason else Status.OK, 0, reason)
    fit.covariance = invert_information(information, on_boundary)
    if degeneracy := space.describe_degeneracy(theta):
        fit.status, fit.reason = Status.UNRELIABLE, degeneracy
    elif space.is_at_search_bound(theta):
        fit.status, fit.reason = Status.UNRELIABLE, AT_BOUNDS_REASON
    elif fit.covariance is None:
        fit.status, fit.reason = Status.UNRELIABLE, "the likelihood has no strict maximum here"
        fit.defect = MaximumDefect.FLAT
    elif not converged:
        fit.status, fit.reason = Status.UNCONVERGED, "the maximiser did not converge"
    fit.reason = "; ".join(filter(None, [fit.reason, space.flat_likelihood_warning_or_empty]))
    return fit


def derive_status_and_reason_from_weights(
    draws: float, ess: float, sd: float, sd_mcse: float, missing_ratio: float
) -> tuple[Status, str]:
    """Return the status and reason of an interior maximum of a simulated likelihood.

    `ess` alone is insufficient. From a distant φ the estimate is biased towards φ, where the
    weights are nearly uniform and the reported error is small. So `draws` must also suffice for the
    weights a few Monte Carlo errors further from φ.

    `sd` is the standard deviation of log f(θ)/f(φ) over the draws, and `sd_mcse` is its Monte Carlo
    error through θ. `missing_ratio` is the largest ratio of missing to observed information, which
    magnifies the noise in the curvature.
    """
    if ess < TOLERANCES.min_ess:
        return Status.UNRELIABLE, f"the effective sample size is below {TOLERANCES.min_ess}"
    # A variance estimate uses squared weights, whose ESS is at most s·exp(−2·sd²).
    max_sd = sd + TOLERANCES.mcse_margin * sd_mcse
    log_required = (
        math.log(max(TOLERANCES.min_squared_weight_ess, 10 * missing_ratio**2)) + 2 * max_sd**2
    )
    if not math.log(draws) >= log_required:
        return Status.UNRELIABLE, "the sample is too small for the variance of its weights"
    return Status.OK, ""


def estimate_mean_covariance_by_batches(iterates: Array) -> Array | None:
    """Return the batch-means covariance of the mean of `iterates` (rows), or None if too few."""
    count = min(BATCH_COUNT, len(iterates))
    if count < 2:
        return None
    means = np.array([batch.mean(axis=0) for batch in np.array_split(iterates, count)])
    return np.atleast_2d(np.cov(means, rowvar=False)) / count


def compute_second_half_covariance(iterates: Array) -> Array | None:
    """Return the covariance of the second half of `iterates` (rows), or None if too few.

    It estimates the Monte Carlo covariance of the last iterate.
    """
    half = iterates[len(iterates) // 2 :]
    return np.atleast_2d(np.cov(half, rowvar=False)) if len(half) > 1 else None
