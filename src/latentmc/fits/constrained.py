"""Maximum likelihood with named parameters fixed at given values."""

import copy
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from latentmc.estimators.auto import Auto
from latentmc.estimators.base import Algorithm, Fit
from latentmc.estimators.laplace import LaplaceAlgorithm
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.fits.fitted_likelihood import (
    build_likelihood_for_algorithm,
    get_auto_algorithm_or_default,
)
from latentmc.likelihood.constrained import (
    ConstrainedLikelihood,
    ParameterConstraint,
    compute_tangent_projector,
)
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.newton import make_bounds_fixing_coordinates
from latentmc.settings.errors import InputError
from latentmc.status import Status

RANDOM_START_COUNT = 10  # for a mixture or hidden Markov model, besides the unconstrained MLE


def fit_with_fixed_parameters(
    algorithm: Algorithm, problem: Problem, values: Mapping[str, float], phi: Array, s: float,
    rng: np.random.Generator,
) -> Fit:  # fmt: skip
    if not isinstance(algorithm, Auto | LaplaceAlgorithm):
        raise InputError("needs the algorithm auto or laplace")
    constraint = ParameterConstraint.from_user_values(problem, values)
    if isinstance(problem, UnnormalisedProblem):
        return _fit_fixing_values_by_equal_bounds(algorithm, problem, values, phi, s, rng)
    fits: list[Fit] = []
    with ignore_overflow():
        starts = [
            feasible
            for start in _generate_starts(algorithm, problem, phi, rng)
            for feasible in constraint.find_feasible_starts(start)
        ]
        if not starts:
            raise InputError("the model cannot have these values")
        for start in starts:
            likelihood = ConstrainedLikelihood(
                build_likelihood_for_algorithm(algorithm, problem, rng), constraint
            )
            with suppress(*([FloatingPointError] if fits else [])):
                fits.append(
                    maximise_likelihood(
                        likelihood,
                        start,
                        s,
                        get_auto_algorithm_or_default(algorithm).tolerance,
                        rng,
                    )
                )
    degeneracy = problem.space.describe_degeneracy
    fit = max(
        fits, key=lambda candidate: (not degeneracy(candidate.theta), round(candidate.loglik, 6))
    )
    fit.theta, normals = constraint.compute_projected_theta_and_jacobian(fit.theta)
    projector = compute_tangent_projector(normals)
    if fit.covariance is not None and fit.mc_covariance is not None:
        fit.covariance, fit.mc_covariance = (
            projector @ matrix @ projector for matrix in (fit.covariance, fit.mc_covariance)
        )
    if fit.status is Status.BOUNDARY:
        _set_ok_if_only_fixed_on_boundary(fit, problem, constraint)
    return (
        algorithm.append_reason_if_approximate(fit, problem)
        if isinstance(algorithm, LaplaceAlgorithm)
        else fit
    )


def _generate_starts(
    algorithm: Algorithm, problem: Problem, phi: Array, rng: np.random.Generator
) -> list[Array]:
    """Return the starting points. A continuous model needs only `phi`: its search restarts."""
    if not isinstance(problem, ExponentialFamily) or len(phi) == 1:
        return [phi]
    unconstrained = algorithm.fit(problem, phi, 1, rng).theta
    random_starts = [
        problem.space.draw_random_start(rng, unconstrained) for _ in range(RANDOM_START_COUNT)
    ]
    return [phi, *map(problem.space.apply_relabelling, [unconstrained, *random_starts])]


def _set_ok_if_only_fixed_on_boundary(
    fit: Fit, problem: Problem, constraint: ParameterConstraint
) -> None:
    """Set the status of `fit` to `ok` if `constraint` accounts for every boundary parameter."""
    start = constraint.compute_projected_theta_and_jacobian(problem.start())[0]
    fixed_at_boundary = problem.space.find_boundary_mask(start)
    if not (problem.space.find_boundary_mask(fit.theta) & ~fixed_at_boundary).any():
        fit.status, fit.reason = Status.OK, problem.space.flat_likelihood_warning_or_empty


def _fit_fixing_values_by_equal_bounds(
    algorithm: Algorithm, problem: UnnormalisedProblem, values: Mapping[str, float], phi: Array,
    s: float, rng: np.random.Generator,
) -> Fit:  # fmt: skip
    """Fix `values` by equal lower and upper bounds; the working scale is the natural scale."""
    fixed = np.isin(problem.names, list(values))
    phi = problem.working(
        np.array(
            [values.get(*name_and_start) for name_and_start in zip(problem.names, phi, strict=True)]
        )
    )
    restricted = copy.copy(problem)
    restricted.lower, restricted.upper = make_bounds_fixing_coordinates(
        phi, fixed, (problem.lower, problem.upper)
    )
    return algorithm.specialise_for_problem(restricted).fit(restricted, phi, s, rng)
