"""The interfaces of integrators, marginal likelihoods and their evaluations."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.numerics.differences import compute_numerical_hessian_of_sum
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.sampling.base import PointSet
from latentmc.sampling.proposal import ProposalOptions
from latentmc.settings.options import Component


class WeightDiagnostics(NamedTuple):
    """The effective sample size of each block, and the Pareto tail index of the weights."""

    block_ess: Array
    pareto_k: float


class LikelihoodEvaluation(ABC):
    """The log-likelihood at one θ, with all constants. Monte Carlo errors are 0 by default."""

    theta: Array
    value: float
    scales: Array = np.empty(0)  # approximate conditional standard errors of the parameters
    warning = ""  # a known reason why `value` may be wrong by more than its Monte Carlo error
    is_multimodal = False  # whether the information needs long difference steps and many draws

    @property
    @abstractmethod
    def gradient(self) -> Array:
        """The score, with shape (parameters,)."""

    @abstractmethod
    def information(self) -> Array:
        """Return the negative Hessian, with shape (parameters, parameters)."""

    def approximate_information(self) -> Array | None:
        """Return an approximation for quasi-Newton steps, if it costs less than the gradient."""
        return None

    @property
    def value_mcse(self) -> float:
        return 0.0

    def compute_difference_mcse(self, other: Any) -> float:
        """Return the Monte Carlo error of `value` − `other.value`, both on the same draws."""
        return 0.0

    @property
    def gradient_covariance(self) -> Array:
        """The Monte Carlo covariance of `gradient`."""
        return np.zeros((len(self.theta), len(self.theta)))

    @property
    def weight_diagnostics(self) -> WeightDiagnostics | None:
        return None


class FiniteDifferenceEvaluation(LikelihoodEvaluation):
    """A sum over independent blocks, with an analytic score for zero or more leading parameters.

    The other derivatives are finite differences, with steps proportional to `scales`.
    """

    block_logliks: Array
    analytic_score: Array = np.empty(0)

    @abstractmethod
    def evaluate_perturbed(self, theta: Array, with_score: bool) -> FiniteDifferenceEvaluation:
        """Evaluate the likelihood at a nearby `theta`, with its analytic score if `with_score`."""

    def build_nonanalytic_step_vectors(self) -> Array:
        """Return a forward-difference step, as a row, for each parameter with no analytic score."""
        return np.diag(TOLERANCES.gradient_step * self.scales)[len(self.analytic_score) :]

    @cached_property
    def gradient(self) -> Array:
        slopes = [
            (
                self.evaluate_perturbed(self.theta + delta, False).block_logliks
                - self.block_logliks
            ).sum()
            / delta.sum()
            for delta in self.build_nonanalytic_step_vectors()
        ]
        return np.append(self.analytic_score, slopes)

    def information(self) -> Array:
        """Return the negative Hessian, by differencing the analytic score and then the values.

        The first k parameters have an analytic score.
        """
        step = TOLERANCES.multimodal_hessian_step if self.is_multimodal else TOLERANCES.hessian_step
        k, steps = len(self.analytic_score), step * self.scales
        hessian = np.zeros((len(steps), len(steps)))
        cache = {self.theta.tobytes(): self.block_logliks}
        for j, delta in enumerate(np.diag(steps) if k else ()):
            perturbed = self.evaluate_perturbed(self.theta + delta, True)
            hessian[j, :k] = (perturbed.analytic_score - self.analytic_score) / steps[j]
            cache[(self.theta + delta).tobytes()] = perturbed.block_logliks
        hessian[:k, :k] = (hessian[:k, :k] + hessian[:k, :k].T) / 2
        hessian[:k, k:] = hessian[k:, :k].T

        def compute_logliks(trailing: Array) -> Array:
            theta = np.append(self.theta[:k], trailing)
            cached = cache.get(theta.tobytes())
            return self.evaluate_perturbed(theta, False).block_logliks if cached is None else cached

        hessian[k:, k:] = compute_numerical_hessian_of_sum(
            compute_logliks, self.theta[k:], steps[k:]
        )
        return -hessian


def compute_capped_conditional_se(information: Array) -> Array:
    """Return each parameter's standard error conditional on the others, capped at 1."""
    return np.maximum(np.abs(information.diagonal()), 1) ** -0.5


class MarginalLikelihood(ABC):
    """A problem's log-likelihood as a smooth function of θ, on fixed draws if it is simulated."""

    # Importance weights can degenerate, and give an error of O(1/√draws).
    uses_importance_weights: bool = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def at(self, theta: Array, scales: Array, warm_start: Any = None) -> LikelihoodEvaluation:
        """Evaluate the log-likelihood at the working parameters `theta`.

        `scales`, with shape (parameters,), sets the finite-difference steps. `warm_start` is an
        earlier evaluation whose latent mode may initialise the mode search. Raise
        `FloatingPointError` if the likelihood cannot be computed at `theta`.
        """

    def compute_loglik(self, theta: Array) -> float:
        return self.at(theta, np.ones(len(theta))).value

    def with_finer_grid(self) -> Self:
        """Return this likelihood on the finer grid that verifies a maximum, if it uses a grid."""
        return self

    @property
    def draws(self) -> int:
        """The number of draws per block. If it is 0, the methods below have no effect."""
        return 0

    def with_tuned_proposal(self, evaluation: Any, rng: np.random.Generator) -> Self:
        """Return this likelihood with its proposal adapted to `evaluation`, near the maximum."""
        return self

    def with_larger_sample(self, draws: float, rng: np.random.Generator) -> Self:
        """Return this likelihood on about `draws` new draws, in enough sets to estimate errors."""
        return self

    def with_thinned_sample(self) -> Self:
        """Return this likelihood on a subset of its draws that suffices for the information."""
        return self


class SimulationSettings(NamedTuple):
    """The proposal options, point set and random generator of a Monte Carlo integrator."""

    proposal_options: ProposalOptions
    points: PointSet
    rng: np.random.Generator


class Integrator(Component):
    """A method of integrating out the latent values, with its options."""

    @abstractmethod
    def serves(self, problem: Problem) -> bool:
        """Return whether this integrator supports `problem`."""

    @abstractmethod
    def likelihood(
        self, problem: Any, simulation_settings: SimulationSettings
    ) -> MarginalLikelihood:
        """Return the marginal likelihood of `problem`, for which `serves` must be true.

        A deterministic integrator ignores `simulation_settings`.
        """


class Deterministic(Integrator):
    """An integrator that defines only `log_likelihood`; derivatives are finite differences."""

    @abstractmethod
    def log_likelihood(self, problem: Any, theta: Array) -> Array:
        """Return the log-likelihood of `problem` at the working parameters `theta`.

        The result includes all constants. It has shape (blocks,), or is the scalar total.
        """

    def likelihood(
        self, problem: Problem, simulation_settings: SimulationSettings
    ) -> MarginalLikelihood:
        return _DeterministicLikelihood(problem, self)


class _DeterministicLikelihood(MarginalLikelihood):
    def __init__(self, problem: Problem, integrator: Deterministic) -> None:
        self.problem, self.integrator = problem, integrator

    def at(
        self, theta: Array, scales: Array, warm_start: LikelihoodEvaluation | None = None
    ) -> _DeterministicEvaluation:
        return _DeterministicEvaluation(self, theta, scales)


class _DeterministicEvaluation(FiniteDifferenceEvaluation):
    def __init__(self, likelihood: _DeterministicLikelihood, theta: Array, scales: Array) -> None:
        self.likelihood, self.theta, self.scales = likelihood, theta, scales
        logliks = likelihood.integrator.log_likelihood(likelihood.problem, theta)
        self.block_logliks = np.atleast_1d(logliks)
        self.value = float(self.block_logliks.sum())

    def evaluate_perturbed(self, theta: Array, with_score: bool) -> _DeterministicEvaluation:
        return _DeterministicEvaluation(self.likelihood, theta, self.scales)
