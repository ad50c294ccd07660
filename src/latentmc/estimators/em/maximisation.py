"""M-steps (Jank's review, Section 3.3): θ ← argmax Q(θ), or any θ that raises Q.

With sufficient statistics T that is the complete-data MLE at Σ w·T. Otherwise Newton's method
applies θ ← θ − (Σ w·H)⁻¹·Σ w·S, with S and H the gradient and Hessian of log f: repeatedly, once
(Lange, 1995), or one parameter at a time (Meng and Rubin, 1993; Liu and Rubin, 1994).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentmc.estimators.em.slots import EMOptions, EMRun, Maximisation
from latentmc.estimators.objectives import LikelihoodRatio, restrict_to_ess_trust_region
from latentmc.likelihood.closed_form import (
    AnalyticEvaluation,
    ExactLikelihood,
    has_closed_form_likelihood,
)
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.numerics import Array
from latentmc.numerics.newton import (
    SecantInformation,
    compute_bfgs_updated_matrix,
    find_argmax_by_newton,
    make_bounds_fixing_coordinates,
    maximise_by_newton,
)
from latentmc.settings.errors import InputError
from latentmc.settings.options import NonNegativeInt, PositiveInt

# On a nearly quadratic Q, further steps only fit the noise in the Hessian.
MAX_STEPS_ON_QUADRATIC_Q = 2


def _get_problem_and_expected_statistics(run: EMRun) -> tuple[ExponentialFamily, Array]:
    problem = run.problem
    assert isinstance(problem, ExponentialFamily)
    if run.sample.log_weights.size == 1:  # SEM's one draw, which needs no weight
        return problem, run.sample.latent[0, :, 0]
    return problem, problem.sum_weighted_statistics(run.sample.latent, run.sample.weights)


class ClosedFormMaximisation(Maximisation):
    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        if not isinstance(problem, ExponentialFamily):
            raise InputError(f"has the M-step {self}, which needs sufficient statistics")

    def step(self, run: EMRun) -> Array:
        problem, statistics = _get_problem_and_expected_statistics(run)
        return problem.complete_mle(statistics)


class PosteriorDrawMaximisation(ClosedFormMaximisation):
    """A posterior draw of θ instead of the M-step, which turns SEM into a Gibbs sampler."""

    def step(self, run: EMRun) -> Array:
        problem, statistics = _get_problem_and_expected_statistics(run)
        return problem.posterior_draw(statistics, run.sampler_state.rng)


class NewtonMaximisation(Maximisation):
    """Newton–Raphson, from the current θ or from the best of `grid` points along each axis."""

    grid: NonNegativeInt = 0
    steps: PositiveInt = 100

    def find_argmax_of_q(self, run: EMRun, start: Array, bounds: tuple[Array, Array]) -> Array:
        steps = (
            min(self.steps, MAX_STEPS_ON_QUADRATIC_Q)
            if run.problem.is_q_nearly_quadratic
            else self.steps
        )
        return find_argmax_by_newton(run.evaluate_q, run.evaluate_q(start), bounds, steps)

    def step(self, run: EMRun) -> Array:
        bounds, best = (run.problem.lower, run.problem.upper), run.evaluate_q(run.theta)
        for axis in np.eye(len(run.theta)) if self.grid else ():
            candidates = [
                (best.theta + t * axis).clip(*bounds) for t in np.linspace(-1, 1, self.grid)
            ]
            best = max([best, *map(run.evaluate_q, candidates)], key=lambda q: q.value)
        return self.find_argmax_of_q(run, best.theta, bounds)


class LangeMaximisation(NewtonMaximisation):
    """The EM gradient algorithm: one Newton step, halved until Q increases."""

    steps: PositiveInt = 1


@dataclass
class SecantMatrixCache:
    matrix: Array | None = None


class BFGSMaximisation(Maximisation):
    """Quasi-Newton steps, which need only Q's gradient."""

    def apply_secant_update(self, information: Array, step: Array, gradient_change: Array) -> Array:
        return compute_bfgs_updated_matrix(information, step, gradient_change)

    def step(self, run: EMRun) -> Array:
        """Maximise Q, starting from the previous M-step's secant matrix since Q changes little."""
        cache = run.memory.of(SecantMatrixCache)
        initial = np.eye(len(run.theta)) * run.problem.cost_per_draw
        secant = SecantInformation(
            initial if cache.matrix is None else cache.matrix, self.apply_secant_update
        )
        bounds = run.problem.lower, run.problem.upper
        maximum = maximise_by_newton(
            run.evaluate_q,
            run.evaluate_q(run.theta),
            bounds,
            1e-7,
            derivatives=secant.update_and_get_derivatives,
        ).point
        cache.matrix = secant.matrix
        return maximum.theta


class DFPMaximisation(BFGSMaximisation):
    def apply_secant_update(self, information: Array, step: Array, gradient_change: Array) -> Array:
        return np.linalg.inv(
            compute_bfgs_updated_matrix(np.linalg.inv(information), gradient_change, step)
        )


def _build_bounds_fixing_unless_free(
    run: EMRun, theta: Array, free_mask: Array
) -> tuple[Array, Array]:
    return make_bounds_fixing_coordinates(theta, ~free_mask, (run.problem.lower, run.problem.upper))


class ECMMaximisation(NewtonMaximisation):
    """Meng and Rubin's ECM, which maximises Q over one parameter at a time."""

    def step(self, run: EMRun) -> Array:
        theta = run.theta
        for axis in np.eye(len(theta), dtype=bool):
            theta = self.find_argmax_of_q(
                run, theta, _build_bounds_fixing_unless_free(run, theta, axis)
            )
        return theta


class ECMEMaximisation(ECMMaximisation):
    """Liu and Rubin's ECME: ECM, then a likelihood step in the first `actual` parameters."""

    actual: PositiveInt = 1

    def step(self, run: EMRun) -> Array:
        theta, likelihood = super().step(run), build_exact_or_simulated_loglik(run)
        if (start := likelihood(theta)).value == -np.inf:
            return theta
        bounds = _build_bounds_fixing_unless_free(run, theta, np.arange(len(theta)) < self.actual)
        return maximise_by_newton(likelihood, start, bounds, 1e-7, max_iterations=10).point.theta


def build_exact_or_simulated_loglik(
    run: EMRun,
) -> Callable[[Array], AnalyticEvaluation | LikelihoodRatio]:
    """Return the exact likelihood, or else the latest sample's within an ESS trust region."""
    if has_closed_form_likelihood(run.problem):
        return ExactLikelihood(run.problem).at
    simulated = LikelihoodRatio.build_objective(run.problem, run.latest_sample)
    return restrict_to_ess_trust_region(simulated, 0.25 * simulated(run.latest_sample.phi).ess)


class AutoMaximisation(NewtonMaximisation):
    """The closed form where the model has one, and otherwise Newton–Raphson."""

    def step(self, run: EMRun) -> Array:
        if isinstance(run.problem, ExponentialFamily):
            return run.problem.complete_mle(_get_problem_and_expected_statistics(run)[1])
        return super().step(run)
