"""Likelihoods that need no numerical integral.

If log f = η(θ)·T, then ℓ(θ) = K(η(θ)), where K is the cumulant function of T given the data. With
J = dη/dθ the score is JᵀK′, and Louis's (1982) identity gives the information,
−Σ K′ⱼ·∇²ηⱼ − JᵀK″J. Without latent values ℓ is the log density. With a normal response and normal
effects, Laplace's approximation is exact.
"""

import math
from functools import cached_property

from latentmc.likelihood.base import (
    Integrator,
    LikelihoodEvaluation,
    MarginalLikelihood,
    SimulationSettings,
)
from latentmc.likelihood.laplace import LaplaceLikelihood
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.models.capabilities import FullyObservedProblem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import Array


class AnalyticEvaluation(LikelihoodEvaluation):
    """An evaluation with exact derivatives, in the form that `maximise_by_newton` requires."""

    derivatives: tuple[Array, Array]  # the gradient and the negative Hessian

    @property
    def gradient(self) -> Array:
        return self.derivatives[0]

    def information(self) -> Array:
        return self.derivatives[1]


class _ExponentialFamilyEvaluation(AnalyticEvaluation):
    def __init__(self, problem: ExponentialFamily, theta: Array) -> None:
        self.problem, self.theta = problem.single_block_problem, theta
        self.cumulants = self.problem.cumulants(problem.eta(theta))
        self.value = _map_nonfinite_to_negative_inf(float(self.cumulants.log_normaliser[0]))

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:  # type: ignore[override]
        jacobian = self.problem.eta_jacobian(self.theta)
        mean, covariance = self.cumulants.mean[0], self.cumulants.covariance[0]
        complete_information = -self.problem.eta_hessian(self.theta, mean)
        return mean @ jacobian, complete_information - jacobian.T @ covariance @ jacobian


class _FullyObservedEvaluation(AnalyticEvaluation):
    def __init__(self, problem: FullyObservedProblem, theta: Array) -> None:
        value, gradient, information = problem.log_likelihood(theta)
        self.theta, self.value = theta, _map_nonfinite_to_negative_inf(value)
        self.derivatives = gradient, information


def _map_nonfinite_to_negative_inf(value: float) -> float:
    return value if math.isfinite(value) else -math.inf


class ExactLikelihood(MarginalLikelihood):
    """The closed-form likelihood of an exponential family or of a fully observed problem."""

    def at(
        self,
        theta: Array,
        scales: Array | None = None,
        warm_start: LikelihoodEvaluation | None = None,
    ) -> AnalyticEvaluation:
        if isinstance(self.problem, ExponentialFamily):
            return _ExponentialFamilyEvaluation(self.problem, theta)
        assert isinstance(self.problem, FullyObservedProblem)
        return _FullyObservedEvaluation(self.problem, theta)

    def compute_loglik(self, theta: Array) -> float:
        if not isinstance(problem := self.problem, ExponentialFamily):
            return self.at(theta).value
        return float(problem.cumulants(problem.eta(theta), covariance=False).log_normaliser.sum())


def has_closed_form_likelihood(problem: Problem) -> bool:
    return isinstance(problem, ExponentialFamily | FullyObservedProblem)


class ClosedFormIntegrator(Integrator):
    def serves(self, problem: Problem) -> bool:
        return has_closed_form_likelihood(problem)

    def likelihood(
        self, problem: Problem, simulation_settings: SimulationSettings
    ) -> ExactLikelihood:
        return ExactLikelihood(problem)


class ExactLaplaceIntegrator(Integrator):
    """Laplace's approximation, for the problems where it is exact."""

    def serves(self, problem: Problem) -> bool:
        return isinstance(problem, ContinuousLatent) and problem.is_laplace_exact

    def likelihood(
        self, problem: ContinuousLatent, simulation_settings: SimulationSettings
    ) -> LaplaceLikelihood:
        return LaplaceLikelihood(problem)
