"""Profile likelihood intervals, and likelihood-ratio tests of 0, with their Monte Carlo errors.

Let ℓₚ(v) be the maximum of ℓ where a parameter equals v. An interval ends where

    r(v) = √(2·(ℓ(θ̂) − ℓₚ(v)))

reaches the normal quantile, or else at the parameter's bound. r is almost linear in v, and the
Lagrange multiplier gives ℓₚ′, so Newton's method finds an endpoint in two or three maximisations.

All log-likelihoods come from one sample, so their errors largely cancel. The error of an endpoint
is that of ℓ̂(θ̂) − ℓ̂ₚ(v), divided by |ℓₚ′(v)|. The sample grows until it is within the tolerance.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtri

from latentmc.estimators.base import (
    Algorithm,
    Fit,
    compute_natural_estimates,
    compute_next_sample_size,
)
from latentmc.estimators.search.local import SearchState, maximise_locally
from latentmc.estimators.search.multistart import LocalMaximum, find_near_best_maxima_by_restarts
from latentmc.estimators.search.newton import SAMPLE_SIZE_SAFETY_FACTOR
from latentmc.fits.asymptotics import compute_lrt_p_value
from latentmc.fits.fitted_likelihood import (
    build_likelihood_for_algorithm,
    get_auto_algorithm_or_default,
)
from latentmc.likelihood.constrained import (
    ConstrainedEvaluation,
    ConstrainedLikelihood,
    ParameterConstraint,
    drop_unidentified_parameters,
)
from latentmc.models.base import Problem
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.newton import FailedEvaluation, make_positive_definite
from latentmc.progress import log_fit_progress

# The remaining log-likelihood gain, 0.0002, moves an endpoint by 0.0001 SE.
MAXIMISATION_TOLERANCE_SE = 0.02
# Within this distance in r, the Newton step is taken unchecked; its error is about the square.
LIKELIHOOD_ROOT_TOLERANCE = 0.03
MAX_PROFILE_POINTS = 40
MAX_DISTANCE_GROWTH = 3  # per step, as a multiple of the distance from the estimate
BOUND_APPROACH_FRACTION, AT_BOUND_FRACTION = 0.1, 1e-3  # of the remaining distance to a bound
# Distances from 0 in standard errors. Below the first, the profile of a variance may have several
# branches. Above the second, 0 is not tested.
MIN_Z_FOR_SINGLE_BRANCH, MAX_Z_FOR_ZERO_TEST = 4, 8
# An interval that extends beyond this multiple of the axis's step size is unbounded.
UNBOUNDED_DISTANCE_FACTOR = 1e4


class IntervalEndpoint(NamedTuple):
    value: float
    mcse: float = 0.0


class ProfileAxis(NamedTuple):
    """A coordinate for the distance from `estimate` in `direction`, which is −1 or 1.

    If `is_reciprocal`, the parameter may be infinite and distances are measured in 1/value.
    """

    estimate: float
    direction: int
    bound: float  # of the parameter's range
    distance_to_bound: float
    step_size: float  # about a standard error
    is_reciprocal: bool = False

    def convert_distance_to_value(self, distance: float) -> float:
        if self.is_reciprocal:
            return 1 / (1 / self.estimate - self.direction * distance)
        return self.estimate + self.direction * distance

    def convert_value_to_distance(self, value: float) -> float:
        return abs(1 / value - 1 / self.estimate if self.is_reciprocal else value - self.estimate)


@dataclass
class ProfilePoint:
    """The constrained maximum at which the profiled parameter equals `parameter_value`."""

    parameter_value: float
    maximum: ConstrainedEvaluation
    information: Array


class ProfileLikelihood:
    """The profile likelihoods of `fit`. `fixed` has the values that the fit itself fixed."""

    def __init__(
        self, algorithm: Algorithm, problem: Problem, fit: Fit, fixed: Mapping[str, float],
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.problem, self.space = problem, problem.space
        self.fixed_values = drop_unidentified_parameters(problem, fixed)
        self.estimates, self.standard_errors, _ = compute_natural_estimates(problem, fit, fit.theta)
        self.estimates = np.where(
            np.isinf(self.estimates), problem.natural(fit.theta), self.estimates
        )
        bounds = self.space.natural_bounds
        bounded = np.isfinite(bounds).any(axis=1) & ~np.isin(problem.names, list(fixed))
        is_scale = bounded & (bounds[:, 0] == 0)
        far_from_zero = (
            self.estimates[is_scale] > MIN_Z_FOR_SINGLE_BRANCH * self.standard_errors[is_scale]
        )
        self.may_have_branches = bounded.sum() > 1 and not far_from_zero.all()
        auto = get_auto_algorithm_or_default(algorithm)
        likelihood = ConstrainedLikelihood(
            build_likelihood_for_algorithm(algorithm, problem, rng),
            ParameterConstraint(problem, self.fixed_values),
        )
        self.search_state = state = SearchState.from_likelihood(
            likelihood, auto.get_default_draw_budget(problem), auto.tolerance, rng
        )
        state.theta, self.coarse_likelihood = fit.theta, likelihood
        with ignore_overflow():
            state.update_information_and_scales(
                point := cast(ConstrainedEvaluation, state.evaluate_current_point())
            )
            state.likelihood = likelihood.with_tuned_proposal(point, rng)
            self._enlarge_sample_and_refit(0)

    def _enlarge_sample_and_refit(self, draws: float) -> None:
        state, information = self.search_state, self.search_state.information
        state.replace_with_larger_sample(draws)
        self.maximum: ConstrainedEvaluation = maximise_locally(
            state,
            cast(ConstrainedEvaluation, state.evaluate_current_point()),
            MAXIMISATION_TOLERANCE_SE,
        )
        state.information = information

    def _maximise_under_constraint(
        self, constraint: ParameterConstraint, starts: list[Array], previous: ProfilePoint
    ) -> ProfilePoint | None:
        """Return the best non-degenerate maximum from `starts` under `constraint`, or None.

        The last parameter in `constraint` is the profiled one. `previous` is the warm start.
        """
        likelihood = replace(self.search_state.likelihood, constraint=constraint)  # type: ignore[type-var]
        maxima = []
        for start in starts:
            state = replace(
                self.search_state, likelihood=likelihood, trace=[], warm_start=previous.maximum
            )
            if isinstance(initial := state.evaluate_trial_point(start), ConstrainedEvaluation):
                state.information = initial.project_and_regularise_information(previous.information)
                end = maximise_locally(state, initial, MAXIMISATION_TOLERANCE_SE)
                information = state.information
                # The signs of Λ are arbitrary, but errors cancel only with the signs of the MLE.
                signs = self.space.find_relabelling_matrix(end.theta, self.maximum.theta)
                if signs is not None and likelihood.draws:
                    state.information = signs @ information @ signs
                    if isinstance(
                        flipped := state.evaluate_trial_point(signs @ end.theta),
                        ConstrainedEvaluation,
                    ):
                        end = maximise_locally(state, flipped, MAXIMISATION_TOLERANCE_SE)
                        information = state.information
                maxima.append((end, information))
        maxima = [pair for pair in maxima if not self.space.describe_degeneracy(pair[0].theta)]
        if not maxima:
            return None
        best, information = max(maxima, key=lambda pair: pair[0].value)
        return ProfilePoint(list(constraint.values.values())[-1], best, information)

    def _restart_for_higher_maximum(self, point: ProfilePoint) -> ProfilePoint:
        """Return `point`, or a higher maximum under its constraint that a restart reaches.

        A profile has several branches if variances can substitute for each other. Restarts use the
        initial small sample, and only the best is refined on the full sample.
        """
        if not self.may_have_branches:
            return point
        constraint = point.maximum.constraint
        likelihood = replace(self.coarse_likelihood, constraint=constraint)
        state = replace(
            self.search_state, likelihood=likelihood, trace=[], warm_start=point.maximum
        )
        state.information = point.information
        if isinstance(initial := state.evaluate_trial_point(point.maximum.theta), FailedEvaluation):
            return point
        current = LocalMaximum(maximise_locally(state, initial), state)
        best = max(
            find_near_best_maxima_by_restarts(current), key=lambda maximum: maximum.point.value
        )
        candidate = (
            None
            if best is current
            else self._maximise_under_constraint(constraint, [best.point.theta], point)
        )
        return candidate if candidate and candidate.maximum.value > point.maximum.value else point

    def _is_sd_with_zero_in_interval(self, index: int, quantile: float) -> bool:
        """Return whether parameter `index` is a standard deviation whose interval contains 0."""
        is_far_from_zero = self.estimates[index] > MAX_Z_FOR_ZERO_TEST * self.standard_errors[index]
        if is_far_from_zero or not self.space.zero_allowed_mask[index]:
            return False
        constraint, origin, tangent = self._build_constraint_origin_and_tangent(index)
        point = self._compute_profile_point(constraint, 0, origin, tangent)
        return (
            point is not None
            and self._compute_sqrt_lrt_statistic(self._restart_for_higher_maximum(point)) < quantile
        )

    def _compute_profile_point(
        self, constraint: ParameterConstraint, value: float, previous: ProfilePoint, tangent: Array
    ) -> ProfilePoint | None:
        """Maximise with the profiled parameter at `value`, or return None if that fails.

        The start is extrapolated from `previous` along `tangent`, an estimate of dθ/d`value`.
        """
        constraint = constraint.with_parameter_value(list(constraint.values)[-1], value)
        delta = tangent * (value - previous.parameter_value)
        start = (previous.maximum.theta + delta / max(1, np.abs(delta).max() / 2)).clip(
            *self.search_state.bounds
        )
        start = np.where(
            self.space.find_boundary_mask(previous.maximum.theta), previous.maximum.theta, start
        )
        return self._maximise_under_constraint(
            constraint, constraint.find_feasible_starts(start), previous
        )

    def _build_constraint_origin_and_tangent(
        self, index: int
    ) -> tuple[ParameterConstraint, ProfilePoint, Array]:
        """Return the constraint for parameter `index`, and the MLE's profile point and tangent."""
        name, estimate = self.problem.names[index], float(self.estimates[index])
        information, theta = self.search_state.information, self.maximum.theta
        free = self.maximum.tangent_projector * ~self.space.find_boundary_mask(theta)
        normal = self.problem.natural_jacobian(theta)[index] @ free
        tangent = free.T @ np.linalg.solve(make_positive_definite(information), normal)
        tangent = tangent / (tangent @ normal) if tangent @ normal > 0 else 0 * tangent
        constraint = ParameterConstraint(self.problem, {**self.fixed_values, name: estimate})
        return constraint, ProfilePoint(estimate, self.maximum, information), tangent

    def _compute_sqrt_lrt_statistic(self, point: ProfilePoint) -> float:
        """Return r, the square root of the likelihood-ratio statistic at `point`."""
        return math.sqrt(2 * max(self.maximum.value - point.maximum.value, 0))

    def _build_profile_axis(self, index: int, direction: int) -> ProfileAxis:
        estimate, error = float(self.estimates[index]), float(self.standard_errors[index])
        start = float(self.problem.natural(self.problem.start())[index])
        bound = float(self.space.natural_bounds[index][max(direction, 0)])
        if self.space.infinity_allowed_mask[index]:
            max_distance = math.inf if direction < 0 else 1 / estimate if error > 0 else 0
            return ProfileAxis(
                estimate,
                direction,
                bound,
                max_distance,
                error / estimate**2 if error > 0 else 0.1 / start,
                True,
            )
        # On a boundary there is no standard error, and the model's start gives the scale.
        step_size = error if error > 0 else abs(start - estimate) / 4 or 0.1
        return ProfileAxis(estimate, direction, bound, abs(bound - estimate), step_size)

    def _find_endpoint_and_profile_point(
        self, index: int, direction: int, quantile: float, warm_start: ProfilePoint | None
    ) -> tuple[IntervalEndpoint, ProfilePoint | None]:
        """Return the endpoint of parameter `index` in `direction`, and its profile point if any.

        `warm_start` is the profile point of this endpoint on a smaller sample.
        """
        constraint, origin, tangent = self._build_constraint_origin_and_tangent(index)
        axis, name = self._build_profile_axis(index, direction), self.problem.names[index]
        max_distance, step_size = axis.distance_to_bound, axis.step_size
        # The bracket, as distances from the estimate: `inner` is in the interval, `outer` is not.
        inner, outer, previous, outer_failed = 0.0, math.inf, warm_start or origin, False
        distance = (
            axis.convert_value_to_distance(warm_start.parameter_value)
            if warm_start
            else quantile * step_size
        )
        for _ in range(MAX_PROFILE_POINTS):
            if (
                max_distance - inner <= AT_BOUND_FRACTION * min(max_distance, step_size)
                or inner > UNBOUNDED_DISTANCE_FACTOR * step_size
            ):
                return IntervalEndpoint(axis.bound), None
            if outer - inner < 1e-4 * min(step_size, inner):  # the profile jumps, or is undefined
                break
            if max_distance < math.inf:
                distance = min(
                    distance, max_distance - BOUND_APPROACH_FRACTION * (max_distance - inner)
                )
            point = self._compute_profile_point(
                constraint, axis.convert_distance_to_value(distance), previous, tangent
            )
            if point is None:
                outer, distance, outer_failed = distance, (inner + distance) / 2, True
                continue
            if (
                not warm_start
                and self._compute_sqrt_lrt_statistic(point) > quantile - LIKELIHOOD_ROOT_TOLERANCE
            ):
                point = self._restart_for_higher_maximum(point)
            root = self._compute_sqrt_lrt_statistic(point)
            delta = axis.convert_distance_to_value((1 - 1e-6) * distance) - point.parameter_value
            slope = point.maximum.compute_profile_slope(name, delta)
            decline = slope * delta / (1e-6 * distance)
            step = (quantile - root) * root / decline if decline > 0 and root else math.inf
            if abs(quantile - root) < LIKELIHOOD_ROOT_TOLERANCE and abs(step) < min(
                0.03 * distance, max_distance - distance
            ):
                error = point.maximum.compute_difference_mcse(self.maximum) / abs(slope)
                return (
                    IntervalEndpoint(axis.convert_distance_to_value(distance + step), error),
                    point,
                )
            if root < quantile:
                inner = distance
            else:
                outer, outer_failed = distance, False
            if point.parameter_value != previous.parameter_value:
                tangent = (point.maximum.theta - previous.maximum.theta) / (
                    point.parameter_value - previous.parameter_value
                )
            previous, distance = point, min(distance + step, MAX_DISTANCE_GROWTH * distance)
            if not inner < distance < outer:
                distance = (inner + outer) / 2
        # If a flat profile reaches the working bounds, the interval extends to the natural bound.
        at_bound = (
            outer_failed
            and np.isclose(np.abs(previous.maximum.theta), self.problem.upper, rtol=0.01).any()
        )
        return (
            IntervalEndpoint(axis.bound) if at_bound else IntervalEndpoint(math.nan, math.nan)
        ), None

    @ignore_overflow()
    def compute_intervals(self, level: float) -> list[tuple[IntervalEndpoint, IntervalEndpoint]]:
        """Return each named parameter's interval at `level`, with NaN if it was not estimated."""
        quantile, space = float(ndtri((1 + level) / 2)), self.space
        names, free = space.names, space.list_free_parameters(self.fixed_values)
        zero_sds = [
            name for name in free if self._is_sd_with_zero_in_interval(names.index(name), quantile)
        ]
        # A correlation is unidentified if its variance is 0, so its interval is its full range.
        unidentified = {
            other for name in zero_sds for other in space.list_unidentified_at_zero(name)
        }
        endpoints: dict[tuple[int, int], tuple[IntervalEndpoint, ProfilePoint | None]] = {}
        for index, name in enumerate(names):
            for direction, bound in zip((-1, 1), space.natural_bounds[index], strict=True):
                if name not in free:
                    endpoints[index, direction] = IntervalEndpoint(math.nan, math.nan), None
                elif name in unidentified or (name in zero_sds and direction < 0):
                    endpoints[index, direction] = IntervalEndpoint(bound), None
        pending = [key for key in product(range(len(names)), (-1, 1)) if key not in endpoints]
        while pending:
            for index, direction in pending:
                log_fit_progress(
                    "the interval of %s, on %d draws",
                    names[index],
                    self.search_state.likelihood.draws,
                )
                warm_start = endpoints.get((index, direction), (None, None))[1]
                endpoints[index, direction] = self._find_endpoint_and_profile_point(
                    index, direction, quantile, warm_start
                )
            ratios = {
                key: self._compute_mcse_to_tolerance_ratio(key[0], endpoints[key][0], quantile)
                for key in pending
            }
            if not (draws := self._plan_next_sample_size(max(ratios.values()))):
                break
            pending = [key for key in pending if ratios[key] > 1]
            self._enlarge_sample_and_refit(draws)
        return [
            self._round_negligible_lower_sd_to_zero(
                index, endpoints[index, -1][0], endpoints[index, 1][0]
            )
            for index in range(len(names))
        ]

    def _round_negligible_lower_sd_to_zero(
        self, index: int, lower: IntervalEndpoint, upper: IntervalEndpoint
    ) -> tuple[IntervalEndpoint, IntervalEndpoint]:
        """Return the endpoints, with a negligible `lower` of a standard deviation set to 0.

        For example, only the working bounds keep sd_innov above 0 where phi may be 1.
        """
        if (
            self.space.zero_allowed_mask[index]
            and lower.value < AT_BOUND_FRACTION * upper.value < math.inf
        ):
            lower = IntervalEndpoint(0.0)
        return lower, upper

    def _compute_mcse_to_tolerance_ratio(
        self, index: int, endpoint: IntervalEndpoint, quantile: float
    ) -> float:
        """Return the Monte Carlo error of `endpoint`, in standard errors, over the tolerance.

        The standard error is the distance of `endpoint` from the estimate, divided by `quantile`.
        """
        if not endpoint.mcse > 0:
            return 0
        return (
            quantile
            * endpoint.mcse
            / abs(endpoint.value - self.estimates[index])
            / self.search_state.tolerance
        )

    def _plan_next_sample_size(self, error_ratio: float) -> float:
        """Return the next sample size, or 0 if this sample suffices or the budget is too small."""
        state, draws = self.search_state, self.search_state.likelihood.draws
        growth = (
            SAMPLE_SIZE_SAFETY_FACTOR * error_ratio**2
            if state.likelihood.uses_importance_weights
            else 2
        )
        remaining = state.draw_budget - state.draws_used
        return compute_next_sample_size(draws, growth * draws, remaining) if error_ratio > 1 else 0

    def compute_p_values_for_zero(self) -> Array:
        """Return each named parameter's likelihood-ratio p-value for 0, or NaN if it has no test.

        Coefficients are tested, and variances that leave no other parameter unidentified at 0.
        """
        space, p_values = self.space, np.full(len(self.estimates), math.nan)
        for index, name in enumerate(space.names):
            is_variance = space.zero_allowed_mask[index] and not space.list_unidentified_at_zero(
                name
            )
            if space.wald_testable_mask[index] or is_variance:
                constraint, origin, tangent = self._build_constraint_origin_and_tangent(index)
                with ignore_overflow():
                    point = self._compute_profile_point(constraint, 0, origin, tangent)
                if point:
                    statistic = (
                        self._compute_sqrt_lrt_statistic(point) ** 2
                        if origin.parameter_value
                        else 0
                    )
                    p_values[index] = compute_lrt_p_value(statistic, 1, int(is_variance))
        return p_values
