"""The reference MLE, from which the errors of other fits are measured.

The reference should be independent of the algorithms that it evaluates. It uses the first of these
methods that applies:

    exact        Newton's method on a closed form;
    enumeration  for a narrow lattice, Newton's method on a sum over all states;
    filter       for a scalar Markov state, the grid filter on a finer grid than `auto`'s;
    quadrature   `likelihood/quadrature.py`, refined until the maximum converges;
    auto         only if the blocks are too large for quadrature. Tables report the method.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from latentmc.estimators.auto import Auto
from latentmc.estimators.base import Fit
from latentmc.estimators.closed_form import fit_exact_from_starts
from latentmc.estimators.diagnostics import build_fit_at_maximum
from latentmc.estimators.search.grid_refinement import maximise_with_grid_refinement
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.likelihood.base import compute_capped_conditional_se
from latentmc.likelihood.closed_form import has_closed_form_likelihood
from latentmc.likelihood.filter import GridFilterIntegrator
from latentmc.likelihood.lattice import LatticeIntegrator
from latentmc.likelihood.quadrature import list_affordable_quadrature_likelihoods
from latentmc.models.base import Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import NUMERICAL_ERRORS, Array
from latentmc.numerics.differences import (
    compute_numerical_hessian_of_sum,
    differentiate_by_central_differences,
)
from latentmc.numerics.newton import (
    ObjectiveValue,
    SecantInformation,
    make_bounds_fixing_coordinates,
    maximise_by_newton,
)
from latentmc.numerics.tolerances import TOLERANCES

_CACHED_FITS: dict[int, Fit] = {}  # keyed by the id of a live problem, which may be unhashable


def find_reference_fit(problem: Problem, starts: Sequence[Array] = ()) -> Fit:
    """Return the reference MLE of `problem`.

    With a closed form it is the highest maximum that Newton's method reaches from `starts`.
    Otherwise it depends only on the data, and is cached for each problem.
    """
    if has_closed_form_likelihood(problem):
        return replace(
            fit_exact_from_starts(problem, list(starts) or [problem.start()]),
            reference_method="exact",
        )
    if (key := id(problem)) not in _CACHED_FITS:
        fit = None
        if not problem.reference_by_auto:
            with suppress(*NUMERICAL_ERRORS), np.errstate(all="ignore"):
                fit = (
                    _fit_by_enumeration(problem)
                    or _fit_by_grid_filter(problem)
                    or _fit_by_quadrature(problem)
                )
        _CACHED_FITS[key] = fit or _fit_by_auto_algorithm(problem)
        weakref.finalize(problem, _CACHED_FITS.pop, key)
    return _CACHED_FITS[key]


def _fit_by_enumeration(problem: Problem) -> Fit | None:
    """Return the exact MLE, or None if the lattice is too large or the fit is not reliable."""
    if not (isinstance(problem, UnnormalisedProblem) and problem.supports_exact_likelihood):
        return None

    def evaluate(theta: Array) -> ObjectiveValue:
        return ObjectiveValue(theta, problem.exact_log_likelihood(theta))

    def compute_derivatives(point: ObjectiveValue) -> tuple[Array, Array]:
        def compute_loglik(theta: Array) -> Array:
            return np.array(evaluate(theta).value)

        steps = np.full(len(point.theta), 1e-4)
        gradient = differentiate_by_central_differences(compute_loglik, point.theta, steps)
        return gradient, -compute_numerical_hessian_of_sum(compute_loglik, point.theta, 10 * steps)

    bounds = problem.lower, problem.upper
    maximum, converged = maximise_by_newton(
        evaluate, evaluate(problem.start()), bounds, 1e-9, 12, derivatives=compute_derivatives
    )
    fit = build_fit_at_maximum(problem, maximum.theta, compute_derivatives(maximum)[1], converged)
    fit.loglik, fit.loglik_mcse, fit.reference_method = maximum.value, 0.0, "enumeration"
    return fit if fit.status.is_reliable else None


def _fit_by_grid_filter(problem: Problem) -> Fit | None:
    """Return the filter's MLE, or None if the filter does not support `problem`.

    An unreliable fit is returned too, because `auto` would fail in the same way.
    """
    if not GridFilterIntegrator().serves(problem):
        return None
    likelihood = GridFilterIntegrator().likelihood(problem).with_finer_grid()
    rng = np.random.default_rng(0)
    fit = maximise_with_grid_refinement(
        likelihood, problem.start(), TOLERANCES.reference_lattices, rng
    )
    return replace(fit, reference_method="filter")


def _fit_by_quadrature(problem: Problem) -> Fit | None:
    """Return the MLE, or None if no affordable rule converges or there is no strict maximum."""
    if len(rules := list_affordable_quadrature_likelihoods(problem)) < 2:
        return None
    # The coarsest rule locates the maximum and any boundary. Finer rules then refine it.
    coarse = maximise_likelihood(rules[0], problem.start(), 0, 1, np.random.default_rng(0))
    if not coarse.status.is_reliable or coarse.covariance is None:
        return None
    theta, previous_loglik = coarse.theta, coarse.loglik
    bounds = make_bounds_fixing_coordinates(
        theta, problem.space.find_boundary_mask(theta), (problem.lower, problem.upper)
    )
    information = np.linalg.pinv(coarse.covariance, hermitian=True)
    scales = compute_capped_conditional_se(information)
    for rule in rules[1:]:
        evaluate = partial(rule.at, scales=scales)
        start, secant = evaluate(theta), SecantInformation(information)
        point, converged = maximise_by_newton(
            evaluate,
            start,
            bounds,
            TOLERANCES.reference_quadrature**2,
            derivatives=secant.update_and_get_derivatives,
        )
        if (
            converged
            and point is start
            and abs(point.value - previous_loglik) < TOLERANCES.reference_quadrature
        ):
            fit = build_fit_at_maximum(problem, theta, point.information(), True)
            fit.loglik, fit.loglik_mcse, fit.reference_method = point.value, 0.0, "quadrature"
            return fit if fit.status.is_reliable else None
        theta, previous_loglik = point.theta, point.value
    return None


def _fit_by_auto_algorithm(problem: Problem) -> Fit:
    uses_lattices = LatticeIntegrator().serves(problem)
    tolerance = TOLERANCES.reference_lattices if uses_lattices else TOLERANCES.reference_draws
    auto = Auto(tolerance=tolerance).specialise_for_problem(problem)
    fit = auto.fit(
        problem, problem.start(), auto.get_default_draw_budget(problem), np.random.default_rng(0)
    )
    return replace(fit, reference_method="auto")
