"""Densities with an unknown constant, f = exp(θ·T) / Z(θ): the MCML of Geyer and Thompson (1992).

    ℓ(θ) − ℓ(φ) ≈ log mean exp((θ − φ)·T_conditional) − log mean exp((θ − φ)·T_unconditional)

Both samples are drawn at φ by separate chains, one conditional on the data and one unconditional. A
draw is one sweep of one unconditional chain. Errors are estimated from the independent chains.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from latentmc.estimators.base import Algorithm, Cost, Fit, Step, compute_next_sample_size
from latentmc.estimators.diagnostics import build_fit_at_maximum
from latentmc.estimators.objectives import LikelihoodRatio, restrict_to_ess_trust_region
from latentmc.models.base import Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import Array
from latentmc.numerics.newton import maximise_by_newton
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.progress import log_fit_progress
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import PositiveFloat
from latentmc.status import Status

CHAIN_COUNT = 32
BURN_IN_SWEEPS = 20  # at each new θ
SITE_UPDATE_BUDGET = 2e10  # single-site Gibbs updates
MAX_STORED_DRAWS = 4e6
PATH_NODE_COUNT, INITIAL_PATH_SWEEPS = 12, 16


class PairedGibbsChains:
    """Persistent Gibbs chains, conditional on the data and unconditional."""

    def __init__(self, problem: UnnormalisedProblem, rng: np.random.Generator) -> None:
        self.problem, self.rng, self.draws_used = problem, rng, 0
        self.states = [
            problem.initialise_chains(CHAIN_COUNT, conditional, rng)
            for conditional in (True, False)
        ]

    def run_chains_and_get_statistic_pair(
        self, theta: Array, sweeps: int, burn_in: int = BURN_IN_SWEEPS
    ) -> list[Array]:
        """Return the conditional and unconditional T, each as (parameters, chains, `sweeps`)."""
        self.draws_used += CHAIN_COUNT * (burn_in + sweeps)
        return [
            self.problem.advance_chains_and_record_statistics(
                theta, state, burn_in + sweeps, self.rng
            )[..., burn_in:]
            for state in self.states
        ]

    def draw_conditional_and_unconditional(self, theta: Array, sweeps: int) -> list[Sample]:
        """Return the conditional and the unconditional sample at `theta`."""
        log_weights = np.zeros((1, CHAIN_COUNT * sweeps))
        runs = (
            run.reshape(1, len(theta), -1)
            for run in self.run_chains_and_get_statistic_pair(theta, sweeps)
        )
        return [Sample(theta, run, log_weights, unit_size=sweeps) for run in runs]


class GeyerThompsonRatio:
    """ℓ(θ) − ℓ(φ), as the difference of two simulated log ratios of normalising constants."""

    def __init__(self, objectives: list[Callable[[Array], LikelihoodRatio]], theta: Array) -> None:
        self.conditional, self.unconditional = (objective(theta) for objective in objectives)
        self.theta, self.problem = theta, self.unconditional.problem
        self.value = self.conditional.value - self.unconditional.value
        self.ess = min(self.conditional.ess, self.unconditional.ess)

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:
        gradient = self.conditional.gradient - self.unconditional.gradient
        return (
            gradient,
            self.unconditional.missing_information - self.conditional.missing_information,
        )


class GibbsChainAlgorithm(Algorithm):
    """An algorithm for an `UnnormalisedProblem` that uses `PairedGibbsChains`."""

    def get_default_draw_budget(self, problem: Problem) -> float:
        return float(
            np.clip(round(SITE_UPDATE_BUDGET / problem.cost_per_draw, -3), 2e4, MAX_STORED_DRAWS)
        )

    def cost(self, problem: Problem, s: float) -> Cost:
        if not isinstance(problem, UnnormalisedProblem):
            raise InputError("needs a model with an unknown normalising constant")
        if not 2 * CHAIN_COUNT * BURN_IN_SWEEPS <= s <= 10 * MAX_STORED_DRAWS:
            raise InputError(
                f"needs {2 * CHAIN_COUNT * BURN_IN_SWEEPS:,} to {10 * MAX_STORED_DRAWS:.0e} draws, "
                f"not {s:g}"
            )
        return Cost(0.02 + 3e-9 * min(s, 5e5) * problem.cost_per_draw, 300)


class GeyerThompson(GibbsChainAlgorithm):
    """MCML iterated in a trust region, on growing samples, until the error is within `tolerance`.

    Without `iterate` it uses one sample at φ. The log-likelihood is estimated by path sampling.
    """

    iterate: bool = True
    tolerance: PositiveFloat = 0.01

    def get_default_draw_budget(self, problem: Problem) -> float:
        return min(super().get_default_draw_budget(problem), math.inf if self.iterate else 1e5)

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        assert isinstance(problem, UnnormalisedProblem)
        chains, trace = PairedGibbsChains(problem, rng), [Step(phi, 0)]
        sweeps = 32.0 if self.iterate else s
        while True:
            remaining = (
                int(min(s - chains.draws_used, MAX_STORED_DRAWS)) // CHAIN_COUNT - BURN_IN_SWEEPS
            )
            is_last = remaining < 2 * sweeps + BURN_IN_SWEEPS
            fit, converged = _fit_in_trust_region(
                chains, trace[-1].theta, remaining if is_last else int(sweeps)
            )
            trace.append(Step(fit.theta, chains.draws_used))
            error = fit.compute_max_mcse_to_se_ratio(problem)
            log_fit_progress(
                "Monte Carlo error %.3f standard errors, on %d draws", error, chains.draws_used
            )
            if is_last or (converged and error <= self.tolerance) or len(trace) > 100:
                break
            if converged:
                required = sweeps * (1.3 * (error / self.tolerance) ** 2)
                sweeps = compute_next_sample_size(sweeps, required, max_growth=8)
            else:
                sweeps *= 1.2
        if self.iterate and fit.status.is_reliable:
            if error > self.tolerance:
                fit.status = Status.UNCONVERGED
                fit.reason = f"the budget left a Monte Carlo error of {error:.2g} standard errors"
            target_mcse = TOLERANCES.loglik_error_ratio * self.tolerance
            if s - chains.draws_used > CHAIN_COUNT * PATH_NODE_COUNT * (
                BURN_IN_SWEEPS + INITIAL_PATH_SWEEPS + 2
            ):
                fit.loglik, fit.loglik_mcse = estimate_path_sampling_loglik_and_mcse(
                    chains, fit.theta, target_mcse, s
                )
        fit.draws, fit.trace, fit.sampler = chains.draws_used, trace, "direct"
        return fit


def _fit_in_trust_region(chains: PairedGibbsChains, phi: Array, sweeps: int) -> tuple[Fit, bool]:
    """Return the fit from one sample pair at `phi`, and whether the maximiser converged."""
    problem = chains.problem
    objectives = [
        LikelihoodRatio.build_objective(problem, sample)
        for sample in chains.draw_conditional_and_unconditional(phi, sweeps)
    ]
    objective = restrict_to_ess_trust_region(
        lambda theta: GeyerThompsonRatio(objectives, theta), 0.25 * CHAIN_COUNT * sweeps
    )
    point, converged = maximise_by_newton(
        objective, objective(phi), (problem.lower, problem.upper), 1e-8, 10, 12
    )
    fit = build_fit_at_maximum(problem, point.theta, point.derivatives[1], converged)
    fit.ess = point.ess
    if fit.covariance is not None:
        gradient_covariance = (
            point.conditional.gradient_covariance + point.unconditional.gradient_covariance
        )
        fit.mc_covariance = fit.covariance @ gradient_covariance @ fit.covariance
        # A chain that does not mix counts as one draw, whatever its length.
        variances = np.maximum(point.unconditional.gradient_covariance.diagonal(), 1e-300)
        fit.ess = min(
            fit.ess, float((point.unconditional.missing_information.diagonal() / variances).min())
        )
    if fit.ess < 2 * TOLERANCES.min_ess:
        fit.status, fit.reason = Status.UNRELIABLE, "the chains have not mixed"
    elif not converged:
        fit.status, fit.reason = Status.UNRELIABLE, "the maximum is outside the trust region"
    return fit, converged


def estimate_path_sampling_loglik_and_mcse(
    chains: PairedGibbsChains, theta: Array, target_mcse: float, budget: float
) -> tuple[float, float]:
    """Return the log-likelihood at `theta` and its Monte Carlo error.

    The score is integrated along a line from the independence model, whose log-likelihood is known.
    Sampling stops at `target_mcse`, or when `chains` has used `budget` draws.
    """
    origin, loglik = chains.problem.compute_independence_mle_and_loglik()
    nodes, weights = np.polynomial.legendre.leggauss(PATH_NODE_COUNT)
    path = origin + np.outer((1 - nodes) / 2, theta - origin)
    totals, total_sweeps, sweeps = np.zeros(CHAIN_COUNT), 0, INITIAL_PATH_SWEEPS
    while sweeps > 0:
        for weight, point in zip(weights, path, strict=True):
            conditional, unconditional = chains.run_chains_and_get_statistic_pair(
                point, max(2, round(sweeps * weight * PATH_NODE_COUNT / 2))
            )
            totals += (
                sweeps * weight / 2 * (theta - origin) @ (conditional - unconditional).mean(axis=2)
            )
            log_fit_progress("path sampling, after %d draws", chains.draws_used)
        total_sweeps += sweeps
        mcse = float(totals.std(ddof=1)) / total_sweeps / math.sqrt(CHAIN_COUNT)
        remaining = (
            (budget - chains.draws_used) // (CHAIN_COUNT * PATH_NODE_COUNT) - BURN_IN_SWEEPS - 2
        )
        required = max(total_sweeps * (1.1 * (mcse / target_mcse) ** 2 - 1), total_sweeps / 4)
        sweeps = int(min(required, 15 * total_sweeps, remaining)) if mcse > target_mcse else 0
    return loglik + float(totals.mean()) / total_sweeps, mcse
