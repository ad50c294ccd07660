"""Younes's (1988) stochastic approximation for f = exp(θ·T) / Z(θ), with Z unknown.

    θ ← θ + γₜ·I⁻¹·(T(y) − T(xₜ))

xₜ comes from persistent Gibbs chains, which take one sweep at each θ.
"""

import numpy as np

from latentmc.estimators.base import Fit, Step
from latentmc.estimators.check import checked
from latentmc.estimators.diagnostics import compute_second_half_covariance
from latentmc.estimators.geyer_thompson import (
    BURN_IN_SWEEPS,
    CHAIN_COUNT,
    GibbsChainAlgorithm,
    PairedGibbsChains,
)
from latentmc.models.base import Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import Array
from latentmc.numerics.newton import compute_newton_step
from latentmc.settings.options import PositiveInt


class Younes(GibbsChainAlgorithm):
    """θ += γ·I⁻¹·(T(y) − T(x)) on persistent chains, with γ = 2/t and I the information."""

    delay: PositiveInt = 20  # the offset of t

    def get_default_draw_budget(self, problem: Problem) -> float:
        return min(super().get_default_draw_budget(problem), 1e5)

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        assert isinstance(problem, UnnormalisedProblem)
        chains, trace = PairedGibbsChains(problem, rng), [Step(phi, 0)]
        free = np.ones(len(phi), dtype=bool)
        conditional, unconditional = chains.run_chains_and_get_statistic_pair(
            phi, BURN_IN_SWEEPS // 2
        )
        information = np.cov(unconditional.reshape(len(phi), -1))
        while chains.draws_used + CHAIN_COUNT <= s:
            theta, t = trace[-1].theta, len(trace) + self.delay
            conditional, unconditional = (
                statistics[..., 0]
                for statistics in chains.run_chains_and_get_statistic_pair(theta, 1, burn_in=0)
            )
            information += (np.cov(unconditional) - np.cov(conditional) - information) * 2 / t
            step = (
                compute_newton_step((conditional - unconditional).mean(axis=1), information, free)
                * 2
                / t
            )
            theta = (theta + step.clip(-0.02, 0.02)).clip(problem.lower, problem.upper)
            trace.append(Step(theta, chains.draws_used))
        fit = checked(
            problem,
            trace[-1].theta,
            compute_second_half_covariance(np.array([theta for theta, _ in trace])),
        )
        fit.draws, fit.trace = chains.draws_used, trace
        return fit
