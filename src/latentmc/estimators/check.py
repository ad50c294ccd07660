"""The measured distance of an estimate from the MLE, independent of any stopping rule.

The distance is √(2·(ℓ(MLE) − ℓ(θ))) where ℓ has a closed form, and otherwise the Mahalanobis
distance in the MLE's covariance. Both are in standard errors.
"""

import math
from dataclasses import replace

import numpy as np

from latentmc.estimators.base import Fit
from latentmc.estimators.reference import find_reference_fit
from latentmc.likelihood.closed_form import ExactLikelihood, has_closed_form_likelihood
from latentmc.models.base import Problem
from latentmc.models.user.parameter_space import BaseUserProblem
from latentmc.numerics import Array
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.status import Status


def checked(problem: Problem, theta: Array, own_error: Array | None = None) -> Fit:
    """Return the fit of `problem` at the working estimate `theta`, compared with the MLE.

    Its Monte Carlo error is the measured distance from the nearest maximum, and its status is
    `unconverged` if that distance is too large. `own_error` is the Monte Carlo covariance that the
    algorithm reports, with shape (parameters, parameters). Studies evaluate the algorithm, so they
    use `own_error` in place of the measured error.
    """
    fit = replace(find_reference_fit(problem, [theta]), block_ess=None, trace=[])
    if has_closed_form_likelihood(problem):
        offset, loglik = fit.theta - theta, ExactLikelihood(problem).at(theta).value
        distance = math.sqrt(2 * max(fit.loglik - loglik, 0))
    else:
        fit.ess = fit.pareto_k = math.nan
        theta = _snap_to_mle_boundary_if_close(problem, fit, theta)
        offset, distance, loglik = _move_covariances_and_measure_distance(problem, fit, theta)
    fit.mc_covariance = np.outer(offset, offset) + (
        0 if fit.mc_covariance is None else fit.mc_covariance
    )
    fit.theta, fit.loglik = theta, loglik
    fit.own_error = np.full_like(fit.mc_covariance, np.nan) if own_error is None else own_error
    if fit.status.is_reliable and not distance <= TOLERANCES.max_distance_to_mle:
        fit.status = Status.UNCONVERGED
        fit.reason = (
            f"the estimate is over {TOLERANCES.max_distance_to_mle} standard errors from the MLE"
        )
    return fit


def _snap_to_mle_boundary_if_close(problem: Problem, maximum: Fit, theta: Array) -> Array:
    """Move `theta` to the boundary of `maximum` if the log-likelihood changes negligibly.

    EM approaches a boundary only asymptotically.
    """
    if maximum.status is not Status.BOUNDARY or not isinstance(problem, BaseUserProblem):
        return theta
    moved = np.where(problem.space.find_boundary_mask(maximum.theta), maximum.theta, theta)
    gain = (
        problem.laplace(moved).total_log_target_at_mode
        - problem.laplace(theta).total_log_target_at_mode
    )
    return moved if abs(gain) < TOLERANCES.information_update_distance**2 / 2 else theta


def _move_covariances_and_measure_distance(
    problem: Problem, maximum: Fit, theta: Array
) -> tuple[Array, float, float]:
    """Transform the covariances of `maximum`, in place, to the working coordinates at `theta`.

    Return MLE − `theta`, its length in standard errors, and the quadratic approximation to the
    log-likelihood at `theta`, which is NaN far from the MLE.
    """
    if maximum.covariance is None:
        return np.full(len(theta), np.nan), math.inf, math.nan
    # Compare on the natural scale, since working parameters of opposite sign can be equivalent.
    jacobian = problem.natural_jacobian(theta)
    offset = problem.natural(maximum.theta) - problem.natural(theta)
    mle_jacobian = problem.natural_jacobian(maximum.theta)
    covariance = mle_jacobian @ maximum.covariance @ mle_jacobian.T
    # A variance on its boundary has no standard error, so 0.1 working units are used instead.
    padding = np.where(covariance.diagonal() > 0, 0, (0.1 * np.linalg.norm(jacobian, axis=1)) ** 2)
    sds = np.sqrt(covariance.diagonal() + padding + 1e-300)
    inverse = np.linalg.pinv((covariance + np.diag(padding)) / np.outer(sds, sds), hermitian=True)
    distance = math.sqrt(abs((offset / sds) @ inverse @ (offset / sds)))
    loglik = (
        maximum.loglik - distance**2 / 2
        if distance <= 2 * TOLERANCES.max_distance_to_mle
        else math.nan
    )
    to_working = np.linalg.pinv(jacobian / sds[:, None]) / sds
    transform = to_working @ mle_jacobian
    maximum.covariance = transform @ maximum.covariance @ transform.T
    if maximum.mc_covariance is not None:
        maximum.mc_covariance = transform @ maximum.mc_covariance @ transform.T
    return to_working @ offset, distance, loglik
