"""The state of `auto`'s search, and local maximisation of ℓ̂(θ) by quasi-Newton steps.

Fallbacks cover the cases where a Newton step is uninformative: a saddle point, a maximum on a
boundary, and a likelihood with no finite maximum.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import cast

import numpy as np

from latentmc.estimators.base import Step
from latentmc.likelihood.base import (
    LikelihoodEvaluation,
    MarginalLikelihood,
    compute_capped_conditional_se,
)
from latentmc.numerics import NUMERICAL_ERRORS, Array
from latentmc.numerics.newton import (
    FailedEvaluation,
    SecantInformation,
    compute_bfgs_updated_matrix,
    invert_information,
    make_bounds_fixing_coordinates,
    make_positive_definite,
    maximise_by_newton,
)
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.progress import log_fit_progress

# The initial guess of the standard errors; working parameters are of order one.
INITIAL_PARAMETER_SCALE = 0.1
MAX_INFORMATION_EVALUATIONS = 4
PROFILE_TOLERANCE_SE = 0.005  # small enough to follow an almost flat ridge
# Limits on the secant corrections of an approximate information. Older or longer steps measure the
# curvature at other points.
SECANT_HISTORY_LENGTH, MAX_SECANT_STEP_SE = 2, 5
MIN_CURVATURE = 0.01  # an approximate information is 0 in an unidentified parameter
SADDLE_STEP_SIZES = (0.5, -0.5, 0.1, -0.1, 0.02, -0.02)  # on the working scale
MAX_RAY_LENGTH_SE = 3  # over a longer ray the likelihood is assumed to decrease
WEAK_IDENTIFICATION_SE = 5  # a standard error on the working scale, where θ is of order one


@dataclass(slots=True)
class SearchState:
    """The mutable state of `auto`'s search."""

    likelihood: MarginalLikelihood
    draw_budget: float
    tolerance: float
    rng: np.random.Generator
    theta: Array
    draws_used: float
    scales: Array  # conditional standard errors of the parameters
    trace: list[Step] = field(default_factory=list)
    # The last accepted point, whose latent mode initialises the next mode search.
    warm_start: LikelihoodEvaluation | None = None
    warm_start_likelihood: MarginalLikelihood | None = None  # the source of `warm_start`
    information: Array = field(default_factory=lambda: np.empty((0, 0)))
    information_theta: Array | None = None  # where `information` was computed; None if stale
    # Sample doublings that were caused by an indefinite information.
    doubling_count: int = 0
    last_step_length: float = math.inf  # of the last Newton step on this sample, in SE

    @classmethod
    def from_likelihood(
        cls, likelihood: MarginalLikelihood, budget: float, tolerance: float,
        rng: np.random.Generator,
    ) -> SearchState:  # fmt: skip
        start = likelihood.problem.start()
        scales = np.full(len(start), INITIAL_PARAMETER_SCALE)
        return cls(likelihood, budget, tolerance, rng, start, likelihood.draws, scales)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.likelihood.problem.lower, self.likelihood.problem.upper

    def set_theta_and_warm_start(self, point: LikelihoodEvaluation) -> None:
        self.warm_start, self.warm_start_likelihood = point, self.likelihood
        self.theta = point.theta

    def evaluate_current_point(self) -> LikelihoodEvaluation:
        """Return the evaluation at `theta`, reusing `warm_start` if it is up to date."""
        point = self.warm_start
        if (
            point is None
            or self.warm_start_likelihood is not self.likelihood
            or (point.theta != self.theta).any()
        ):
            point = self.likelihood.at(self.theta, self.scales, point)
            self.set_theta_and_warm_start(point)
        return point

    def evaluate_trial_point(self, theta: Array) -> LikelihoodEvaluation | FailedEvaluation:
        """Evaluate at `theta` without updating `warm_start`, as a rejected point may be distant."""
        try:
            return self.likelihood.at(theta, self.scales, self.warm_start)
        except NUMERICAL_ERRORS:
            return FailedEvaluation(theta)

    def update_information_and_scales(self, point: LikelihoodEvaluation) -> None:
        """Compute the information at `point`, and repeat if the difference steps were too long."""
        for _ in range(MAX_INFORMATION_EVALUATIONS):
            previous_scales, self.information = self.scales, point.information()
            point.scales = self.scales = compute_capped_conditional_se(self.information)
            if (self.scales > previous_scales / 10).all():
                break
        self.information_theta = point.theta

    def replace_with_larger_sample(self, draws: float) -> None:
        """Replace the sample by a new one of about `draws` draws, and count them as used."""
        self.likelihood = self.likelihood.with_larger_sample(draws, self.rng)
        self.draws_used += self.likelihood.draws
        self.last_step_length = math.inf


class _QuasiNewtonInformation:
    """The approximation to the information during a local maximisation.

    By default it is the BFGS matrix, initialised from the last computed information. If the
    likelihood has an approximate information, it is that of the current point, corrected by the
    last few short steps.
    """

    def __init__(self, information: Array) -> None:
        self.secant = SecantInformation(make_positive_definite(information))
        self.secant_history: list[tuple[Array, Array]] = []  # θ and the gradient

    def update_and_get_information(self, point: LikelihoodEvaluation) -> Array:
        if (matrix := point.approximate_information()) is None:
            return self.secant.update_matrix(point.theta, point.gradient)
        matrix = matrix + MIN_CURVATURE * np.eye(len(matrix))
        self.secant_history = [
            *self.secant_history[-SECANT_HISTORY_LENGTH:],
            (point.theta, point.gradient),
        ]
        for (start, before), (end, after) in pairwise(self.secant_history):
            step = end - start
            if step @ matrix @ step < MAX_SECANT_STEP_SE**2:
                matrix = compute_bfgs_updated_matrix(matrix, step, before - after)
        return matrix


def maximise_locally[E: LikelihoodEvaluation](
    state: SearchState, point: E, tolerance_se: float = TOLERANCES.coarse_distance,
    max_steps: int = 200,
    should_terminate: Callable[[LikelihoodEvaluation, float], bool] | None = None,
    fixed_index: int | None = None,
) -> E:  # fmt: skip
    """Take quasi-Newton steps from `point` to within `tolerance_se` of a maximum; update `state`.

    `should_terminate(point, predicted_gain)` may stop the steps early. Coordinates that start on a
    boundary are fixed, as is coordinate `fixed_index`.
    """
    problem, curvature = state.likelihood.problem, _QuasiNewtonInformation(state.information)

    def accept_and_differentiate(iterate: LikelihoodEvaluation) -> tuple[Array, Array]:
        information = curvature.update_and_get_information(iterate)
        state.set_theta_and_warm_start(iterate)
        state.information, state.information_theta = information, None
        state.scales = compute_capped_conditional_se(information)
        state.trace.append(Step(iterate.theta, state.draws_used))
        log_fit_progress("log-likelihood %.3f, on %d draws", iterate.value, state.likelihood.draws)
        free = ~problem.space.find_boundary_mask(iterate.theta)
        return iterate.gradient * free, information * (free[:, None] == free)

    def should_stop(iterate: LikelihoodEvaluation, gain: float) -> bool:
        return bool(
            (should_terminate and should_terminate(iterate, gain))
            or problem.space.describe_degeneracy(iterate.theta)
        )

    fixed = problem.space.find_boundary_mask(point.theta) | (
        np.arange(len(point.theta)) == fixed_index
    )
    bounds = make_bounds_fixing_coordinates(point.theta, fixed, state.bounds)
    # A failed evaluation has the value −∞, and is never accepted.
    objective = cast(Callable[[Array], E], state.evaluate_trial_point)
    end = maximise_by_newton(
        objective,
        point,
        bounds,
        tolerance_se**2,
        max_steps,
        10,
        accept_and_differentiate,
        should_terminate=should_stop,
    ).point
    state.set_theta_and_warm_start(end)
    return end


def maximise_profile_at_offset(
    state: SearchState, point: LikelihoodEvaluation, delta: Array
) -> LikelihoodEvaluation | FailedEvaluation:
    """Maximise from `point.theta` + `delta`, with the largest coordinate of `delta` fixed.

    `state` is not modified.
    """
    branch = replace(state, trace=[])
    start = branch.evaluate_trial_point((point.theta + delta).clip(*state.bounds))
    if isinstance(start, FailedEvaluation):
        return start

    def should_terminate(iterate: LikelihoodEvaluation, gain: float) -> bool:
        return (
            iterate.value + TOLERANCES.predicted_gain_factor * gain
            < point.value - TOLERANCES.coarse_loglik_margin
        )

    return maximise_locally(
        branch, start, PROFILE_TOLERANCE_SE, 20, should_terminate, int(np.abs(delta).argmax())
    )


def escape_saddle_and_maximise(
    state: SearchState, point: LikelihoodEvaluation, free_mask: Array
) -> Array | None:
    """Maximise from a higher point along a direction of positive curvature in `free_mask`.

    Return the resulting θ, or None if there is no such point.
    """
    free_mask = free_mask | (point.theta == 0)  # a standard deviation of 0 is a saddle or a maximum
    curvatures, axes = np.linalg.eigh(state.information[np.ix_(free_mask, free_mask)])
    if not len(curvatures) or curvatures[0] >= 0:
        return None
    axis = np.eye(len(free_mask))[:, free_mask] @ axes[:, 0]
    # Without noise a much smaller increase is accepted, unless the step leaves a boundary.
    coarse = state.likelihood.draws or point.theta[np.abs(axis).argmax()] == 0
    min_loglik = point.value + TOLERANCES.negligible_loglik_change * (3 if coarse else 0.1)
    distance = TOLERANCES.coarse_distance if coarse else TOLERANCES.deterministic_distance
    direct = (
        state.evaluate_trial_point((point.theta + h * axis).clip(*state.bounds))
        for h in SADDLE_STEP_SIZES
    )
    profiled = (maximise_profile_at_offset(state, point, h * axis) for h in SADDLE_STEP_SIZES[:2])
    for trial in chain(direct, profiled):
        if not isinstance(trial, FailedEvaluation) and trial.value >= min_loglik:
            return maximise_locally(state, trial, distance).theta
    return None


def find_equally_likely_boundary_theta(
    state: SearchState, point: LikelihoodEvaluation, newton_step_length_se: float
) -> Array | None:
    """Return a boundary θ as likely as a step of `newton_step_length_se` would be, or None."""
    space = state.likelihood.problem.space
    candidates = space.find_boundary_candidates(point.theta, state.information.diagonal())
    min_loglik = point.value + newton_step_length_se**2 / 2 - TOLERANCES.negligible_loglik_change
    return next(
        (theta for theta in candidates if state.evaluate_trial_point(theta).value >= min_loglik),
        None,
    )


def has_no_finite_maximum(state: SearchState, point: LikelihoodEvaluation) -> bool:
    """Return whether the likelihood is as high twice as far along a divergent direction.

    On such a plateau the optimiser's convergence test also passes.
    """
    for delta in _iter_divergence_directions(state, point.theta):
        if delta @ state.information @ delta > MAX_RAY_LENGTH_SE**2:
            continue
        if not isinstance(
            trial := maximise_profile_at_offset(state, point, delta), FailedEvaluation
        ):
            index = np.abs(delta).argmax()
            requested = (point.theta + delta).clip(*state.bounds)[index] - point.theta[index]
            if (trial.theta - point.theta)[index] * requested < requested**2 / 2:
                continue  # a constraint has reversed the step
            noise = min(
                2 * math.hypot(point.value_mcse, trial.value_mcse), TOLERANCES.same_maximum_loglik
            )
            if trial.value > point.value - TOLERANCES.loglik_tie - noise:
                return True
    return False


def _iter_divergence_directions(state: SearchState, theta: Array) -> Iterator[Array]:
    """Yield steps along the model's ray, and outwards in each weakly identified coordinate."""
    problem = state.likelihood.problem
    if (extrapolated := problem.space.propose_point_on_divergence_ray(theta)) is not None:
        yield extrapolated - theta
    covariance = invert_information(state.information, problem.space.find_boundary_mask(theta))
    if covariance is not None:
        imprecise = covariance.diagonal() > WEAK_IDENTIFICATION_SE**2
        for j in np.flatnonzero(problem.space.find_possibly_divergent_mask(theta) & imprecise):
            displacement = theta[j] - problem.start()[j]
            yield (
                covariance[j]
                / covariance[j, j]
                * math.copysign(max(abs(displacement), 1), displacement)
            )
