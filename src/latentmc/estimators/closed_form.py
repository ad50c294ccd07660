"""The exact MLE, for models whose likelihood has a closed form.

Newton's method finds the local maximum nearest to a start. A mixture or a hidden Markov model has
many, so `fit_exact_by_global_search` first ranks random starts by short EM runs (Biernacki, Celeux
and Govaert, 2003).
"""

import math
from functools import partial

import numpy as np

from latentmc.estimators.base import Fit, Step
from latentmc.estimators.diagnostics import build_fit_at_maximum
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.likelihood.closed_form import AnalyticEvaluation, ExactLikelihood
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.newton import (
    OptimisationResult,
    make_bounds_fixing_coordinates,
    maximise_by_newton,
)
from latentmc.progress import log_fit_progress
from latentmc.status import Status

SHORT_EM_STEP_COUNT = 25  # enough to rank the starts, though not to converge
GLOBAL_SEARCH_WORK_BUDGET = 2e7  # starts × scalars × parameters
MAX_SPURIOUS_LOGLIK_GAIN = 10  # more than a spurious component on a few observations gains
REFINED_RUN_FRACTION = 0.15  # of the short EM runs, which Newton's method refines
MAX_REARRANGEMENT_ROUNDS = 3  # of dispersed starts; a round with no improvement is the last
LOGLIK_TIE_TOLERANCE = 1e-4  # ascents towards the same boundary differ by this much
MAX_ACTIVE_SET_UPDATES = 3  # per ascent, since probabilities may vanish one after another
# The gradient in the logit of a vanishing probability equals the remaining log-likelihood gain.
STALLED_GRADIENT_TOLERANCE = 1e-6


def _maximise_exact_likelihood(
    problem: Problem, start: Array
) -> OptimisationResult[AnalyticEvaluation]:
    """Maximise the closed-form likelihood by Newton's method from `start`."""
    objective, bounds = ExactLikelihood(problem).at, (problem.lower, problem.upper)
    point, converged = maximise_by_newton(objective, objective(start), bounds, tolerance=1e-12)
    # The logit of a vanishing probability diverges, so fix it and optimise the other coordinates.
    for _ in range(MAX_ACTIVE_SET_UPDATES):
        on_boundary = problem.space.find_boundary_mask(point.theta)
        if converged or not on_boundary.any() or problem.space.describe_degeneracy(point.theta):
            break
        near_bound = point.theta > problem.upper - 1  # a step of about 1 would be clipped
        stalled = on_boundary & (
            near_bound | (np.abs(point.derivatives[0]) < STALLED_GRADIENT_TOLERANCE)
        )
        fixed_bounds = make_bounds_fixing_coordinates(point.theta, stalled, bounds)
        point, converged = maximise_by_newton(objective, point, fixed_bounds, tolerance=1e-12)
    return OptimisationResult(point, converged)


def _build_exact_fit(problem: Problem, result: OptimisationResult[AnalyticEvaluation]) -> Fit:
    point, converged = result
    fit = build_fit_at_maximum(problem, point.theta, point.information(), converged)
    fit.loglik, fit.loglik_mcse = point.value, 0.0
    return fit


def _compute_nondegeneracy_and_loglik(
    problem: Problem, result: OptimisationResult[AnalyticEvaluation]
) -> tuple[bool, float]:
    """Return a key that ranks non-degenerate maxima first, and then by log-likelihood."""
    return not problem.space.describe_degeneracy(result.point.theta), round(result.point.value, 8)


def fit_exact_from_starts(problem: Problem, starts: list[Array]) -> Fit:
    """Return the highest maximum that Newton's method reaches, preferring non-degenerate ones."""
    return _build_exact_fit(
        problem,
        max(
            (_maximise_exact_likelihood(problem, start) for start in starts),
            key=partial(_compute_nondegeneracy_and_loglik, problem),
        ),
    )


def fit_fully_observed(problem: Problem, phi: Array) -> Fit:
    """Fit a GLM from `phi` or the default start, whichever has the higher likelihood."""
    with ignore_overflow():  # `phi` or a trial step may be extreme
        start = max([phi, problem.start()], key=ExactLikelihood(problem).compute_loglik)
        candidates = problem.space.find_boundary_candidates(start, 0 * start)
        if candidates or problem.space.propose_point_on_divergence_ray(start) is not None:
            # Newton's method alone converges slowly to a boundary, and cannot detect divergence.
            return maximise_likelihood(
                ExactLikelihood(problem), start, 0, 1, np.random.default_rng(0)
            )
        fit = fit_exact_from_starts(problem, [start])
    fit.mc_covariance = np.zeros((len(phi), len(phi)))
    fit.trace = [Step(start, 0), Step(fit.theta, 0)]
    return fit


def _compute_short_em_loglik_and_theta(
    problem: ExponentialFamily, theta: Array
) -> tuple[float, Array]:
    """Return the log-likelihood before the last of a few EM steps from `theta`, and the final θ."""
    for _ in range(SHORT_EM_STEP_COUNT):
        log_total, mean, _ = problem.cumulants(problem.eta(theta), covariance=False)
        if not np.isfinite(mean).all():
            return -math.inf, theta
        theta = problem.complete_mle(mean[0])
    return float(log_total[0]), theta


def _refine_best_em_runs(
    problem: Problem, runs: list[tuple[float, Array]], degenerate: bool
) -> list[OptimisationResult[AnalyticEvaluation]]:
    """Run Newton's method from the best of `runs`, which are (log-likelihood, θ) pairs.

    Runs with tied log-likelihoods count once. Degenerate points can exceed every proper maximum, so
    only the runs whose degeneracy equals `degenerate` are ranked.
    """
    degeneracy = problem.space.describe_degeneracy
    thetas = {
        round(value, 2): theta for value, theta in runs if bool(degeneracy(theta)) == degenerate
    }
    logliks = [value for value in sorted(thetas, reverse=True) if math.isfinite(value)]
    count = 2 if degenerate else math.ceil(REFINED_RUN_FRACTION * len(runs))
    return [_maximise_exact_likelihood(problem, thetas[value]) for value in logliks[:count]]


def fit_exact_by_global_search(
    problem: ExponentialFamily, phi: Array, starts: int | None, rng: np.random.Generator
) -> Fit:
    """Return the best maximum from short EM runs, each refined by Newton's method if promising.

    Three stages share `starts` random starts; the last two perturb the best maximum so far. Rounds
    of more dispersed starts follow while they improve on it.
    """
    joint, key = problem.single_block_problem, partial(_compute_nondegeneracy_and_loglik, problem)
    starts = starts or int(
        np.clip(GLOBAL_SEARCH_WORK_BUDGET / len(joint.coordinates) / len(phi), 12, 300)
    )
    maxima = [
        _maximise_exact_likelihood(problem, _compute_short_em_loglik_and_theta(joint, phi)[1])
    ]
    trace, start_indices = [Step(phi, 0)], range(-(-starts // 3))
    for stage in range(3 if len(phi) > 1 else 0):
        centre = max(maxima, key=key).point.theta if stage else None
        runs = [
            _compute_short_em_loglik_and_theta(joint, problem.space.draw_random_start(rng, centre))
            for _ in start_indices
        ]
        maxima += _refine_best_em_runs(problem, runs, degenerate=False) + _refine_best_em_runs(
            problem, runs, degenerate=True
        )
        trace.append(Step(max(maxima, key=key).point.theta, 0))
        log_fit_progress("stage %d of 3 of the global search", stage + 1)
    best = max(maxima, key=key)
    for _ in range(MAX_REARRANGEMENT_ROUNDS if len(phi) > 1 else 0):
        dispersed = (
            problem.space.draw_large_random_perturbation(rng, best.point.theta)
            for _ in start_indices
        )
        runs = [_compute_short_em_loglik_and_theta(joint, start) for start in dispersed]
        candidate = max([best, *_refine_best_em_runs(problem, runs, degenerate=False)], key=key)
        if key(candidate) <= (key(best)[0], best.point.value + LOGLIK_TIE_TOLERANCE):
            break
        best = candidate
    fit = _build_exact_fit(problem, best)
    fit.trace = [*trace, Step(fit.theta, 0)]
    if fit.covariance is not None:
        fit.mc_covariance = 0 * fit.covariance
    if higher := [result for result in maxima if result.point.value > fit.loglik + 1e-6]:
        _add_degenerate_maximum_to_reason(problem, fit, higher)
    return fit


def _add_degenerate_maximum_to_reason(
    problem: ExponentialFamily, fit: Fit, higher: list[OptimisationResult[AnalyticEvaluation]]
) -> None:
    """Add the best of the degenerate maxima `higher` to `fit.reason`.

    Mark `fit` as unreliable if that maximum does not appear to be spurious.
    """

    def rank(result: OptimisationResult[AnalyticEvaluation]) -> tuple[bool, bool, float]:
        interior = result.converged and not problem.space.is_at_search_bound(result.point.theta)
        supported = interior and problem.space.has_enough_data_per_component(result.point.theta)
        return supported, interior, result.point.value

    best = max(higher, key=rank)
    cause = problem.space.describe_degeneracy(best.point.theta)
    reason = f"a higher log-likelihood, {best.point.value:.2f}, was excluded because {cause}"
    if rank(best)[0] and best.point.value > fit.loglik + MAX_SPURIOUS_LOGLIK_GAIN:
        fit.status, reason = Status.UNRELIABLE, f"{reason}; it may be valid, so lower sd_ratio"
    fit.reason = "; ".join(filter(None, [fit.reason, reason]))
