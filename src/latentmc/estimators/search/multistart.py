"""Restarts of `auto`'s search, to find maxima that are higher than the first.

A likelihood in variance parameters often has several maxima: one with a variance of 0 or a
correlation of ±1, and one in the interior. The search therefore restarts from each of the model's
restart points, such as the nearest point on each boundary. A restart stops when it approaches a
known maximum, or when its predicted log-likelihood is below the best. With large data sets almost
all restarts stop immediately.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from latentmc.estimators.search.local import SearchState, maximise_locally
from latentmc.likelihood.base import LikelihoodEvaluation, compute_capped_conditional_se
from latentmc.numerics import NUMERICAL_ERRORS, Array
from latentmc.numerics.newton import FailedEvaluation, ObjectivePoint, make_positive_definite
from latentmc.numerics.tolerances import TOLERANCES

MAX_LOCAL_MAXIMA = 4  # limits the restart rounds, and the maxima refined on the full sample


class LocalMaximum:
    """The end point of a local maximisation, with the search state at that point."""

    def __init__(self, point: LikelihoodEvaluation, state: SearchState) -> None:
        self.point, self.search_state, self.problem = point, state, state.likelihood.problem
        self.active_set = self.problem.space.find_boundary_mask(point.theta)
        # Where the likelihood is flat, one working unit counts as a standard error. An unidentified
        # parameter, such as phi under a variance of 0, is excluded from the distance.
        unidentified = self.active_set & (point.theta != 0)
        if unidentified.any():
            unidentified &= ~self.problem.natural_jacobian(point.theta).any(axis=0)
        self.distance_metric = (
            make_positive_definite(state.information) + np.eye(len(unidentified))
        ) * np.outer(~unidentified, ~unidentified)

    def is_same_maximum(self, point: ObjectivePoint, predicted_gain: float = 0) -> bool:
        """Return whether `point` is near this maximum, and no higher after `predicted_gain`."""
        theta, centre = point.theta, self.point.theta
        if (self.problem.space.find_boundary_mask(theta) & ~self.active_set).any():
            return False  # a local minimum may separate a boundary from a nearby maximum
        offset = self.problem.space.apply_relabelling(theta, centre) - centre
        is_close = offset @ self.distance_metric @ offset < TOLERANCES.same_maximum_distance**2
        return bool(
            is_close
            and point.value + predicted_gain < self.point.value + TOLERANCES.same_maximum_loglik
        )


def find_near_best_local_maxima(state: SearchState, phi: Array) -> list[LocalMaximum]:
    """Maximise from `phi` or the default start, whichever is likelier, and then from restarts.

    Return the maxima that could be the highest on a larger sample. The earliest is first, unless
    another is clearly higher.
    """
    default = state.theta
    starts = [phi] if (phi == default).all() else [phi, default]
    point = max(map(state.evaluate_trial_point, starts), key=lambda trial: trial.value)
    if isinstance(point, FailedEvaluation):
        raise FloatingPointError("the likelihood is not finite at the start")
    state.set_theta_and_warm_start(point)
    if (information := point.approximate_information()) is None:
        state.update_information_and_scales(point)
    else:
        state.information, state.scales = information, compute_capped_conditional_se(information)
    return find_near_best_maxima_by_restarts(LocalMaximum(maximise_locally(state, point), state))


def find_near_best_maxima_by_restarts(maximum: LocalMaximum) -> list[LocalMaximum]:
    """Return those of `maximum` and the maxima from its restart points that tie for the highest."""
    state, maxima = maximum.search_state, [maximum]
    for _ in range(MAX_LOCAL_MAXIMA):
        best = maxima[0]
        for start in _generate_restart_thetas(best):
            with suppress(*NUMERICAL_ERRORS):
                maxima = _maximise_and_insert_if_new(maxima, start)
        if maxima[0] is best:
            break
    min_loglik = max(other.point.value for other in maxima) - _get_loglik_tie_margin(state)
    first, *others = (other for other in maxima if other.point.value >= min_loglik)
    others.sort(key=lambda other: -other.active_set.sum())
    return [first, *others][:MAX_LOCAL_MAXIMA]


def _get_loglik_tie_margin(state: SearchState) -> float:
    """Return the margin by which a maximum must exceed an earlier one to rank before it."""
    return TOLERANCES.coarse_loglik_margin if state.likelihood.draws else TOLERANCES.loglik_tie


def _generate_restart_thetas(maximum: LocalMaximum) -> list[Array]:
    state = maximum.search_state
    covariance = np.linalg.inv(
        make_positive_definite(state.information) + 1e-6 * np.eye(len(state.theta))
    )
    starts = maximum.problem.space.generate_restarts(
        maximum.point.theta, np.sqrt(covariance.diagonal())
    )
    return list({start.tobytes(): start for start in starts}.values())


def _maximise_and_insert_if_new(maxima: list[LocalMaximum], start: Array) -> list[LocalMaximum]:
    """Maximise from `start`, and return `maxima` with the result inserted by rank if it is new."""
    best = maxima[0]
    state = replace(best.search_state, trace=best.search_state.trace.copy())
    point = state.evaluate_trial_point(start.clip(*state.bounds))
    if isinstance(point, FailedEvaluation):
        return maxima

    def should_stop(point: LikelihoodEvaluation, gain: float) -> bool:
        predicted = (
            point.value + TOLERANCES.predicted_gain_factor * gain + TOLERANCES.restart_loglik_margin
        )
        return predicted < best.point.value or any(
            other.is_same_maximum(point, gain) for other in maxima
        )

    changed = np.flatnonzero(start != best.point.theta)
    if len(changed) == 1 and best.problem.has_multimodal_latent(best.point.theta):
        # Optimise the other coordinates first, or the steps would return along a curved ridge.
        point = maximise_locally(
            state, point, should_terminate=should_stop, fixed_index=int(changed[0])
        )
    end = LocalMaximum(maximise_locally(state, point, should_terminate=should_stop), state)
    if should_stop(end.point, 0):
        return maxima
    index = sum(
        other.point.value + _get_loglik_tie_margin(state) >= end.point.value for other in maxima
    )
    return [*maxima[:index], end, *maxima[index:]]
