"""The two objectives on a weighted sample drawn at φ, each evaluated at one θ.

    MCML's   log Σₖ wₖ·f(y, zₖ; θ) / f(y, zₖ; φ)       `LikelihoodRatio`
    EM's     Σₖ wₖ·log f(y, zₖ; θ)                     `ExpectedLogDensity`

Both have the gradient Σ w·S, with S the complete-data score. MCML's weights depend on θ, and EM's
are fixed. Louis (1982) gives the observed information, −Σ w·H − Cov_w(S).
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from latentmc.models.base import CompleteDataEvaluation, Problem
from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.numerics.newton import ObjectivePoint
from latentmc.sampling.weights import (
    Sample,
    compute_effective_sample_size_by_block,
    estimate_covariance_of_summed_block_means,
    sum_outer_products,
)


class _WeightedObjective:
    """An objective whose gradient is a weighted mean of complete-data scores."""

    problem: Problem
    sample: Sample
    weights: Array
    theta: Array
    draw_evaluation: CompleteDataEvaluation

    @cached_property
    def gradient_and_centred_scores(self) -> tuple[Array, Array]:
        """The gradient, and the scores minus their block means as (blocks, parameters, draws)."""
        scores = self.draw_evaluation.score()
        means = scores @ self.weights[:, :, None]
        scores -= means
        return means.sum(axis=0)[:, 0], scores

    @property
    def gradient(self) -> Array:
        return self.gradient_and_centred_scores[0]

    @cached_property
    def gradient_covariance(self) -> Array:
        """The Monte Carlo covariance of the gradient: for MCML, V / s of Theorem 2."""
        return estimate_covariance_of_summed_block_means(
            self.sample, self.weights, self.gradient_and_centred_scores[1]
        )

    @cached_property
    def complete_information(self) -> Array:
        return -self.draw_evaluation.hessian(self.weights)

    @property
    def observed_information(self) -> Array:
        """The observed information, by Louis's identity."""
        return self.complete_information - self.missing_information

    @cached_property
    def missing_information(self) -> Array:
        return sum_outer_products(
            self.gradient_and_centred_scores[1] * np.sqrt(self.weights)[:, None, :]
        )


class LikelihoodRatio(_WeightedObjective):
    """Σ over blocks of log Σ w·f(θ)/f(φ): equation 2 for one block, Lee's objective for many."""

    def __init__(self, problem: Problem, sample: Sample, offset: Array, theta: Array) -> None:
        self.problem, self.sample, self.theta = problem, sample, theta
        self.draw_evaluation = problem.build_complete_data_evaluation(theta, sample.latent)
        self.weights, log_totals = compute_weights_and_log_total(
            offset + self.draw_evaluation.log_density
        )
        self.value = float(log_totals.sum())

    @classmethod
    def build_objective(
        cls, problem: Problem, sample: Sample
    ) -> Callable[[Array], LikelihoodRatio]:
        offset = sample.log_weights - problem.log_density(sample.phi, sample.latent)
        return partial(cls, problem, sample, offset)

    @property
    def derivatives(self) -> tuple[Array, Array]:
        return self.gradient, self.observed_information

    @cached_property
    def ess(self) -> float:
        """The smallest effective sample size of any block."""
        return float(compute_effective_sample_size_by_block(self.weights, self.sample.counts).min())


class WeightedPoint(ObjectivePoint, Protocol):
    """A simulated likelihood at one θ, with its effective sample size."""

    problem: Problem

    @property
    def ess(self) -> float: ...


def restrict_to_ess_trust_region[P: WeightedPoint](
    likelihood: Callable[[Array], P], min_ess: float
) -> Callable[[Array], P]:
    """Wrap `likelihood` so that it is −∞ where the ESS is below `min_ess` or θ is degenerate."""

    def evaluate_restricted(theta: Array) -> P:
        point = likelihood(theta)
        if point.ess < min_ess or point.problem.space.describe_degeneracy(theta):
            point.value = -math.inf
        return point

    return evaluate_restricted


class ExpectedLogDensity(_WeightedObjective):
    """EM's Q function, Σ w·log f(θ), with fixed weights."""

    def __init__(self, problem: Problem, sample: Sample, weights: Array, theta: Array) -> None:
        self.problem, self.sample, self.weights, self.theta = problem, sample, weights, theta
        self.draw_evaluation = problem.build_complete_data_evaluation(theta, sample.latent, weights)
        self.log_density = self.draw_evaluation.log_density
        value = float(np.vdot(weights, self.log_density))
        self.value = value if math.isfinite(value) else -math.inf

    @classmethod
    def build_objective(
        cls, problem: Problem, sample: Sample
    ) -> Callable[[Array], ExpectedLogDensity]:
        return partial(cls, problem, sample, sample.weights)

    @property
    def derivatives(self) -> tuple[Array, Array]:
        return self.gradient, self.complete_information

    def compute_gain_with_mcse(self, baseline: ExpectedLogDensity) -> tuple[float, float]:
        """Return ΔQ = `value` − `baseline.value`, and its Monte Carlo error."""
        gains = self.log_density - baseline.log_density
        centred = gains - (self.weights * gains).sum(axis=1, keepdims=True)
        variance = estimate_covariance_of_summed_block_means(
            self.sample, self.weights, centred[:, None]
        )[0, 0]
        return self.value - baseline.value, math.sqrt(variance)


class QuadraticApproximation(NamedTuple):
    """The expansion of an earlier Q about `centre`: gᵀd − ½·dᵀAd, with d = θ − centre."""

    centre: Array
    gradient: Array
    information: Array


class BlendedExpectedLogDensity(ExpectedLogDensity):
    """(1 − γ)·Q_previous + γ·Q_current, with γ = `step_size` and a quadratic Q_previous.

    Only Q_current contributes to the Monte Carlo errors.
    """

    def __init__(
        self, current: ExpectedLogDensity, step_size: float, previous: QuadraticApproximation
    ) -> None:
        self.problem, self.sample, self.theta = current.problem, current.sample, current.theta
        self.weights, self.log_density = current.weights, step_size * current.log_density
        self.current_q, self.step_size, self.previous_q = current, step_size, previous
        step = current.theta - previous.centre
        self._previous_q_gradient = previous.gradient - previous.information @ step
        self.value = (
            step_size * current.value
            + (1 - step_size) * float((previous.gradient + self._previous_q_gradient) @ step) / 2
        )

    @cached_property
    def gradient_and_centred_scores(self) -> tuple[Array, Array]:
        gradient, centred = self.current_q.gradient_and_centred_scores
        blended = self.step_size * gradient + (1 - self.step_size) * self._previous_q_gradient
        return blended, self.step_size * centred

    @cached_property
    def complete_information(self) -> Array:
        return (
            self.step_size * self.current_q.complete_information
            + (1 - self.step_size) * self.previous_q.information
        )
