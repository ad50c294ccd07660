"""The likelihood that a fit maximised, for intervals, constrained fits and conditional moments."""

import math

import numpy as np

from latentmc.estimators.auto import Auto
from latentmc.estimators.base import Algorithm
from latentmc.estimators.geyer_thompson import GeyerThompsonRatio, PairedGibbsChains
from latentmc.estimators.laplace import LaplaceAlgorithm
from latentmc.estimators.objectives import LikelihoodRatio
from latentmc.likelihood.base import LikelihoodEvaluation, MarginalLikelihood
from latentmc.likelihood.laplace import LaplaceLikelihood
from latentmc.models.base import Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import Array

SWEEPS_PER_ANCHOR = 1000  # per chain; 32 chains give a Monte Carlo error of about 0.02 SE
ANCHOR_SPACING_SE = 1.0  # a sample retains a third of its effective size over this distance
MAX_NEW_ANCHORS = 8


def get_auto_algorithm_or_default(algorithm: Algorithm) -> Auto:
    """Return `algorithm` if it is `Auto`, else `Auto()`, for its tolerance and draw settings."""
    return algorithm if isinstance(algorithm, Auto) else Auto()


def build_likelihood_for_algorithm(
    algorithm: Algorithm, problem: Problem, rng: np.random.Generator
) -> MarginalLikelihood:
    """Return the Laplace approximation if `algorithm` is `laplace`, else the likelihood."""
    if isinstance(problem, UnnormalisedProblem):
        return GeyerThompsonLikelihood(problem, rng)
    if isinstance(algorithm, LaplaceAlgorithm) and isinstance(problem, ContinuousLatent):
        return LaplaceLikelihood(problem)
    return get_auto_algorithm_or_default(algorithm).build_likelihood(problem, rng).with_finer_grid()


class _AnchorSample:
    """Samples at `theta`, and the log-likelihood `value` relative to the first anchor."""

    def __init__(
        self, chains: PairedGibbsChains, theta: Array, previous: _AnchorSample | None
    ) -> None:
        samples = chains.draw_conditional_and_unconditional(theta, SWEEPS_PER_ANCHOR)
        self.objectives = [
            LikelihoodRatio.build_objective(chains.problem, sample) for sample in samples
        ]
        self.theta, self.value = theta, 0.0
        self.information = GeyerThompsonRatio(self.objectives, theta).derivatives[1]
        if previous:  # average the two anchors' estimates of the difference
            twice_increase = (
                GeyerThompsonRatio(previous.objectives, theta).value
                - GeyerThompsonRatio(self.objectives, previous.theta).value
            )
            self.value = previous.value + twice_increase / 2

    def compute_mahalanobis_distance(self, theta: Array) -> float:
        return math.sqrt(abs((theta - self.theta) @ self.information @ (theta - self.theta)))


class _GeyerThompsonEvaluation(LikelihoodEvaluation):
    def __init__(self, anchor: _AnchorSample, theta: Array) -> None:
        self.ratio, self.theta = GeyerThompsonRatio(anchor.objectives, theta), theta
        self.value = anchor.value + self.ratio.value

    @property
    def gradient(self) -> Array:
        return self.ratio.derivatives[0]

    def information(self) -> Array:
        return self.ratio.derivatives[1]

    def compute_difference_mcse(self, other: LikelihoodEvaluation) -> float:
        step = self.theta - other.theta
        covariance = (
            self.ratio.conditional.gradient_covariance
            + self.ratio.unconditional.gradient_covariance
        )
        return math.sqrt(step @ covariance @ step)


class GeyerThompsonLikelihood(MarginalLikelihood):
    """The likelihood up to a constant, by Geyer and Thompson's ratio at the nearest anchor."""

    problem: UnnormalisedProblem

    def __init__(self, problem: UnnormalisedProblem, rng: np.random.Generator) -> None:
        self.problem, self.chains = problem, PairedGibbsChains(problem, rng)
        self.anchors: list[_AnchorSample] = []

    def at(
        self, theta: Array, scales: Array, warm_start: LikelihoodEvaluation | None = None
    ) -> _GeyerThompsonEvaluation:
        self.anchors = self.anchors or [_AnchorSample(self.chains, theta, None)]
        for _ in range(MAX_NEW_ANCHORS):
            nearest = min(
                self.anchors, key=lambda anchor: anchor.compute_mahalanobis_distance(theta)
            )
            if (distance := nearest.compute_mahalanobis_distance(theta)) < ANCHOR_SPACING_SE * 0.75:
                return _GeyerThompsonEvaluation(nearest, theta)
            anchor_theta = nearest.theta + min(1, ANCHOR_SPACING_SE / distance) * (
                theta - nearest.theta
            )
            self.anchors.append(_AnchorSample(self.chains, anchor_theta, nearest))
        raise FloatingPointError("θ is too far from the samples")
