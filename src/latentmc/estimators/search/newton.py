"""`auto`'s maximisation of a marginal likelihood, and the Monte Carlo error of the estimate.

ℓ̂(θ) is first maximised on a small sample, from several starts (`multistart.py`). Each local
maximum that may be the highest is then refined in iterations:

- `take_newton_or_fallback_step` takes one step, θ ← θ + I⁻¹·∇ℓ̂, with I the computed information;
- `_plan_next_sample_size` requests a larger sample while the error exceeds the tolerance;
- `finalise_mc_error_and_status` assigns the status, once a step is within the tolerance or within
  four Monte Carlo errors.

The maximiser of ℓ̂ differs from the MLE by about I⁻¹·(∇ℓ̂ − ∇ℓ). Its Monte Carlo covariance is
therefore the sandwich I⁻¹·V·I⁻¹ (Geyer, 1994), where V is the covariance of the simulated score;
`likelihood/monte_carlo.py` estimates V from independent sets of draws. The last stage adds the
termination error, with d the last step:

    I⁻¹·V·I⁻¹ + 0.1²·(d·dᵀ + tolerance²·I⁻¹)

The reported `mcse` is the root of its diagonal on the natural scale, and so is never below a tenth
of the tolerance.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from latentmc.estimators.base import Fit, MaximumDefect, Step, compute_next_sample_size
from latentmc.estimators.diagnostics import build_fit_at_maximum
from latentmc.estimators.search.local import (
    SearchState,
    escape_saddle_and_maximise,
    find_equally_likely_boundary_theta,
    has_no_finite_maximum,
    maximise_locally,
)
from latentmc.estimators.search.multistart import LocalMaximum, find_near_best_local_maxima
from latentmc.likelihood.base import LikelihoodEvaluation, MarginalLikelihood, WeightDiagnostics
from latentmc.models.base import Problem
from latentmc.numerics import NUMERICAL_ERRORS, Array
from latentmc.numerics.newton import (
    FailedEvaluation,
    compute_newton_step,
    find_active_bound_mask,
    make_positive_definite,
)
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.progress import log_fit_progress
from latentmc.status import Status

NO_FINITE_MAXIMUM_REASON = (
    "the likelihood appears to have no finite maximum: doubling the estimates does not lower it, "
    "as when covariates and effects predict some responses perfectly, or when a binary row has an "
    "independent row-level effect"
)
MAX_NEWTON_ITERATIONS = 40
MAX_SAMPLE_DOUBLINGS = 2
MIN_MULTIMODAL_DRAWS = 1024  # with fewer draws, standard errors can be wrong by 10%
MCSE_MULTIPLIER = 4  # a new sample may move the maximum by this many Monte Carlo errors
MAX_UNCHECKED_STEP = 0.5  # on the working scale
# A new sample exceeds the required size by this factor, since the error is an estimate.
SAMPLE_SIZE_SAFETY_FACTOR = 1.2
# Sampling stops if the weights are degenerate on this many draws, and the required sample is this
# many times the remaining budget.
MIN_DRAWS_FOR_DEGENERACY, MAX_REQUIRED_TO_BUDGET_RATIO = 4096, 30


class NewtonIterationResult(NamedTuple):
    """The outcome of `take_newton_or_fallback_step`."""

    point: LikelihoodEvaluation
    fit: Fit
    newton_step: Array  # the Newton step that was taken
    relative_mcse: float = 0.0  # the largest Monte Carlo error, in SE
    converged: bool = False  # whether that step was short enough to be the last
    used_fallback_step: bool = False  # whether a fallback replaced the Newton step


def maximise_likelihood(
    likelihood: MarginalLikelihood, phi: Array, budget: float, tolerance: float,
    rng: np.random.Generator,
) -> Fit:  # fmt: skip
    """Return the highest maximum of `likelihood` that the search finds from `phi`.

    `tolerance` is the target Monte Carlo error in standard errors, and `budget` limits the draws.
    """
    first, *others = find_near_best_local_maxima(
        SearchState.from_likelihood(likelihood, budget, tolerance, rng), phi
    )
    best, best_state = _refine_maximum(first), first.search_state
    for maximum in others:
        if (
            gain := _estimate_max_loglik_gain_over_best(maximum, best_state)
        ) < -TOLERANCES.same_maximum_loglik:
            continue
        if best.draws + best_state.likelihood.draws > budget:
            if gain > TOLERANCES.same_maximum_loglik and best.status.is_reliable:
                best.status = Status.UNCONVERGED
                best.reason = f"the budget of {budget:,.0f} draws left another maximum unrefined"
            continue
        maximum.search_state.draws_used = best.draws
        with suppress(*NUMERICAL_ERRORS):
            fit = _refine_maximum(maximum)
            if fit.loglik > best.loglik + _compute_loglik_margin_to_replace_best(
                fit, best, likelihood.problem
            ):
                best, best_state = fit, maximum.search_state
        best.draws = maximum.search_state.draws_used
    return best


def _compute_loglik_margin_to_replace_best(fit: Fit, best: Fit, problem: Problem) -> float:
    """Return the margin by which the log-likelihood of `fit` must exceed `best` to replace it."""
    # An unreliable fit's gain may be noise, but a large gain makes `best` unreliable too.
    if not fit.status.is_reliable:
        return TOLERANCES.loglik_tie + min(
            MCSE_MULTIPLIER * fit.loglik_mcse, TOLERANCES.significant_loglik_difference
        )
    # If a ridge ends on a boundary, as when an effect is white noise, prefer the boundary.
    is_flat = (
        best.defect is MaximumDefect.FLAT
        if best.defect
        else problem.space.flat_likelihood_warning_or_empty
    )
    return (
        -TOLERANCES.loglik_tie
        if is_flat and fit.status is Status.BOUNDARY
        else TOLERANCES.loglik_tie
    )


def _estimate_max_loglik_gain_over_best(maximum: LocalMaximum, best_state: SearchState) -> float:
    """Return by how much `maximum` may exceed the best maximum, on the sample of `best_state`."""
    best = LocalMaximum(best_state.warm_start or best_state.evaluate_current_point(), best_state)
    if best.is_same_maximum(FailedEvaluation(maximum.point.theta)):
        return -math.inf
    if isinstance(point := best_state.evaluate_trial_point(maximum.point.theta), FailedEvaluation):
        return -math.inf
    gain = (
        point.gradient
        @ compute_newton_step(point.gradient, maximum.search_state.information, ~maximum.active_set)
        / 2
    )
    return float(point.value + gain + 2 * point.value_mcse - best.point.value)


def _refine_maximum(maximum: LocalMaximum) -> Fit:
    """Refine `maximum` by Newton iterations on growing samples, to the search's tolerance."""
    state = maximum.search_state
    state.likelihood = state.likelihood.with_tuned_proposal(maximum.point, state.rng)
    state.replace_with_larger_sample(0)
    for _ in range(MAX_NEWTON_ITERATIONS):
        result = take_newton_or_fallback_step(state)
        if result.used_fallback_step:
            continue
        if _has_warning_or_low_ess_fraction(state, result.fit):
            return finalise_mc_error_and_status(state, result)
        draws = _plan_next_sample_size(state, result)
        is_last = (
            result.converged
            or result.relative_mcse > state.tolerance
            or result.fit.covariance is None
        )
        # More draws cannot help if no maximum exists, so test as soon as the error is small enough.
        should_test = result.point.value_mcse < TOLERANCES.loglik_tie if draws else is_last
        if should_test and has_no_finite_maximum(state, result.point):
            result.fit.status, result.fit.reason = Status.UNRELIABLE, NO_FINITE_MAXIMUM_REASON
            result.fit.defect = MaximumDefect.DIVERGENT
            return finalise_mc_error_and_status(state, result)
        if draws:
            state.replace_with_larger_sample(draws)
        elif is_last:
            return finalise_mc_error_and_status(state, result)
    zero_step = np.zeros(len(state.theta))
    return finalise_mc_error_and_status(
        state,
        NewtonIterationResult(
            result.point, _build_fit_from_evaluation(state, result.point, zero_step), zero_step
        ),
    )


def take_newton_or_fallback_step(state: SearchState) -> NewtonIterationResult:
    """Update `state.theta` by a Newton step if that is reliable, and otherwise by a fallback.

    The fallbacks are quasi-Newton maximisation, saddle escape and a move to a boundary.
    """
    likelihood, theta, space = state.likelihood, state.theta, state.likelihood.problem.space
    point = state.evaluate_current_point()
    point.warning = space.describe_degeneracy(theta) or point.warning
    free = ~(
        space.find_boundary_mask(theta)
        | find_active_bound_mask(theta, point.gradient, state.bounds)
    )
    _update_information_if_stale(state, point, free)
    step = compute_newton_step(point.gradient, state.information, free)
    distance = math.sqrt(abs(point.gradient @ step))  # in SE
    fit = _build_fit_from_evaluation(state, point, step)
    error = 0.0 if fit.covariance is None else fit.compute_max_mcse_to_se_ratio(likelihood.problem)
    log_fit_progress("Monte Carlo error %.3f standard errors, on %d draws", error, likelihood.draws)
    if _has_warning_or_low_ess_fraction(state, fit):
        return NewtonIterationResult(point, fit, 0 * step)

    threshold = (
        max(state.tolerance, MCSE_MULTIPLIER * error)
        if likelihood.draws
        else TOLERANCES.deterministic_distance
    )
    fallback: Array | None
    if distance > max(TOLERANCES.max_unchecked_step, 2 * error):
        fallback = maximise_locally(state, point).theta
    elif (fallback := escape_saddle_and_maximise(state, point, free)) is None:
        fallback = find_equally_likely_boundary_theta(
            state, point, 0 if fit.covariance is None else distance
        )
    if fallback is None and _is_converging_slowly(state, distance, threshold):
        fallback = maximise_locally(state, point, threshold / 10).theta
    if fallback is not None and (fallback != theta).any():
        state.theta, state.information_theta, state.last_step_length = fallback, None, math.inf
        return NewtonIterationResult(point, fit, 0 * step, used_fallback_step=True)

    max_step = np.abs(step).max()
    step /= max(1.0, distance / TOLERANCES.max_unchecked_step, max_step / MAX_UNCHECKED_STEP)
    state.theta = fit.theta = (theta + step).clip(*state.bounds)
    state.trace.append(Step(state.theta, state.draws_used))
    state.last_step_length = distance
    if state.information_theta is not None:
        is_flat = (
            np.abs(state.theta - state.information_theta).max() > TOLERANCES.flat_curvature_step
        )
        if is_flat or error > MCSE_MULTIPLIER * state.tolerance:
            state.information_theta = None
    return NewtonIterationResult(point, fit, step, error, converged=distance < threshold)


def _plan_next_sample_size(state: SearchState, result: NewtonIterationResult) -> float:
    """Return the size of the next sample, or 0 if this one suffices or the budget is too small."""
    draws, remaining = state.likelihood.draws, state.draw_budget - state.draws_used
    error = max(result.relative_mcse, result.point.value_mcse / TOLERANCES.loglik_error_ratio)
    error_ratio = error / (TOLERANCES.target_error_fraction * state.tolerance)
    if draws and result.fit.covariance is None and state.doubling_count < MAX_SAMPLE_DOUBLINGS:
        error_ratio = 2.0  # the information may be indefinite only because of noise
        state.information_theta, state.doubling_count = None, state.doubling_count + 1
    if state.likelihood.uses_importance_weights and result.fit.ess < TOLERANCES.min_ess:
        error_ratio = max(error_ratio, math.sqrt(TOLERANCES.min_ess / result.fit.ess))
    if not error_ratio > 1:
        return 0
    # Doubling a lattice reduces its error by much more than half.
    if not state.likelihood.uses_importance_weights:
        return compute_next_sample_size(draws, 2 * draws, remaining, min_growth=2)
    required = SAMPLE_SIZE_SAFETY_FACTOR * draws * error_ratio**2
    degenerate = draws >= MIN_DRAWS_FOR_DEGENERACY and result.fit.status is Status.UNRELIABLE
    if degenerate and required > MAX_REQUIRED_TO_BUDGET_RATIO * remaining:
        return 0
    return compute_next_sample_size(draws, required, remaining)


def finalise_mc_error_and_status(state: SearchState, result: NewtonIterationResult) -> Fit:
    """Add the termination error to the fit; mark it unconverged if it misses the tolerance."""
    fit, fraction = result.fit, TOLERANCES.newton_residual_fraction
    fit.draws, fit.trace = state.draws_used, state.trace
    if state.likelihood.draws and fit.covariance is not None and fit.mc_covariance is not None:
        # The termination error, which dominates on fine lattices.
        fit.mc_covariance += fraction**2 * np.outer(result.newton_step, result.newton_step)
        fit.mc_covariance += (fraction * state.tolerance) ** 2 * fit.covariance
    if not fit.status.is_reliable:
        return fit
    if (error := fit.compute_max_mcse_to_se_ratio(state.likelihood.problem)) > state.tolerance:
        fit.status = Status.UNCONVERGED
        fit.reason = (
            f"the budget of {state.draw_budget:,.0f} draws left a Monte Carlo error of "
            f"{error:.2g} standard errors"
        )
    elif not result.converged:
        fit.status, fit.reason = Status.UNCONVERGED, "the Newton iterations did not converge"
    return fit


def _build_fit_from_evaluation(state: SearchState, point: LikelihoodEvaluation, step: Array) -> Fit:
    """Return the fit at `point`, with its errors and diagnostics, given the Newton `step`."""
    likelihood = state.likelihood
    fit = build_fit_at_maximum(likelihood.problem, point.theta, state.information, True)
    # Extrapolate the log-likelihood if `step` is short enough for a quadratic approximation.
    gain = float(point.gradient @ step) / 2
    is_short = fit.covariance is not None and 2 * gain < TOLERANCES.max_unchecked_step**2
    fit.loglik = point.value + (gain if is_short else 0)
    fit.loglik_mcse = point.value_mcse
    if fit.covariance is not None:
        fit.mc_covariance = fit.covariance @ point.gradient_covariance @ fit.covariance
    if point.warning:
        fit.status, fit.reason, fit.defect = Status.UNRELIABLE, point.warning, None
    if (weights := point.weight_diagnostics) is None:
        return fit
    fit.block_ess, fit.pareto_k = weights
    fit.ess, fit.sampler = float(weights.block_ess.min()), "direct"
    has_low_ess = fit.ess < TOLERANCES.min_ess or _has_warning_or_low_ess_fraction(state, fit)
    degenerate = likelihood.uses_importance_weights and (
        has_low_ess or _has_heavy_tailed_weights(weights, likelihood.draws)
    )
    if degenerate and not point.warning:
        fit.status, fit.defect = Status.UNRELIABLE, None
        fit.reason = (
            f"the weights have degenerated: {likelihood.draws:,} draws have an effective size "
            f"of {fit.ess:.0f} and a Pareto k of {fit.pareto_k:.2f}"
        )
    return fit


def _has_warning_or_low_ess_fraction(state: SearchState, fit: Fit) -> bool:
    """Return whether the evaluation has a warning, or the ESS is too low for more draws to help."""
    min_ess = TOLERANCES.min_ess_fraction * state.likelihood.draws
    has_warning = state.warm_start is not None and bool(state.warm_start.warning)
    return has_warning or (state.likelihood.uses_importance_weights and fit.ess < min_ess)


def _has_heavy_tailed_weights(weights: WeightDiagnostics, draws: int) -> bool:
    is_unbalanced = weights.block_ess.min() < TOLERANCES.balanced_ess_fraction * draws
    return bool(is_unbalanced and weights.pareto_k > TOLERANCES.max_pareto_k)


def _update_information_if_stale(
    state: SearchState, point: LikelihoodEvaluation, free_mask: Array
) -> None:
    """Recompute `state.information` unless it is current, on a thinned sample if possible."""
    if state.information_theta is not None and not point.is_multimodal:
        displacement = point.theta - state.information_theta
        if (
            displacement @ make_positive_definite(state.information) @ displacement
            <= TOLERANCES.information_update_distance**2
        ):
            return
    thinned = state.likelihood.with_thinned_sample()
    is_too_small = point.is_multimodal and thinned.draws < MIN_MULTIMODAL_DRAWS
    if is_too_small or thinned.draws == state.likelihood.draws:
        return state.update_information_and_scales(point)
    # A thinned sample needs a separate evaluation, so make that at the predicted maximum.
    step = compute_newton_step(point.gradient, state.information, free_mask)
    if (
        step @ point.gradient > TOLERANCES.max_unchecked_step**2
        or np.abs(step).max() > MAX_UNCHECKED_STEP
    ):
        step[:] = 0
    state.update_information_and_scales(
        thinned.at((point.theta + step).clip(*state.bounds), state.scales, point)
    )


def _is_converging_slowly(state: SearchState, step_length_se: float, threshold: float) -> bool:
    """Return whether `step_length_se` exceeds both `threshold` and half the last step."""
    return step_length_se > max(threshold, state.last_step_length / 2)
