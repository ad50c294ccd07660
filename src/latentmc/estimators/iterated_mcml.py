"""Iterated MCML (Geyer and Thompson, 1992; Geyer, 1996): each estimate is the next φ.

    φ ← argmax log Σₖ wₖ·f(y, zₖ; θ) / f(y, zₖ; φ)   subject to   ESS(θ) ≥ ess_share·ESS(φ)

ESS(θ) = 1 / Σ w(θ)² is the effective sample size at θ, so the constraint is a trust region.
"""

import numpy as np

from latentmc.estimators.base import Algorithm, Cost, Fit, SamplingAlgorithm, Step
from latentmc.estimators.geyer_thompson import GeyerThompson
from latentmc.estimators.mcml import build_mcml_fit
from latentmc.estimators.objectives import LikelihoodRatio, restrict_to_ess_trust_region
from latentmc.models.base import Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import Array
from latentmc.numerics.newton import maximise_by_newton
from latentmc.settings.options import OpenUnitFloat, PositiveFloat, PositiveInt
from latentmc.status import Status

SAMPLE_GROWTH_FACTOR = 3
MAX_STEPS_PER_TRUST_REGION = 8


class IteratedMCML(SamplingAlgorithm):
    """MCML iterated in the region where the weights keep `ess_share` of their ESS.

    The sample grows whenever the maximum lies inside that region, until the Monte Carlo error is
    below `tolerance` standard errors.
    """

    size: PositiveInt = 32
    ess_share: OpenUnitFloat = 0.25
    tolerance: PositiveFloat = 0.02

    def specialise_for_problem(self, problem: Problem) -> Algorithm:
        if isinstance(problem, UnnormalisedProblem):
            return GeyerThompson(tolerance=self.tolerance)
        return super().specialise_for_problem(problem)

    def cost(self, problem: Problem, s: float) -> Cost:
        problem = self.sampler.convert_to_preferred_blocks(problem)
        return self.validate_sampling_and_estimate_cost(
            problem, s, min(s, self.compute_max_stored_draws(problem))
        )

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        problem, state = (
            self.sampler.convert_to_preferred_blocks(problem),
            self.create_sampler_state(rng),
        )
        max_size, bounds = self.compute_max_stored_draws(problem), (problem.lower, problem.upper)
        trace, target = [Step(phi, 0)], self.size
        while True:
            phi, used = trace[-1]
            # A remainder that is too small for another sample is added to this one.
            is_last = s - used < 2 * target
            size = state.points.round_to_valid_size(
                int(min(s - used if is_last else target, max_size))
            )
            sample = self.sampler.sample(problem, phi, size, state)
            objective = LikelihoodRatio.build_objective(problem, sample)
            used = used + sample.discarded_draws + size
            start = objective(phi)
            restricted = restrict_to_ess_trust_region(objective, self.ess_share * start.ess)
            result = maximise_by_newton(
                restricted, start, bounds, max_iterations=MAX_STEPS_PER_TRUST_REGION, max_halvings=6
            )
            trace.append(Step(result.point.theta, used))
            is_last = is_last or used >= s
            if not (result.converged or is_last):
                continue
            fit = build_mcml_fit(result, size)
            fit.draws, fit.trace = used, trace
            if not result.converged:
                fit.status = Status.UNCONVERGED
                fit.reason = "the draw budget ran out with no maximum inside the trust region"
            if (
                is_last
                or size >= max_size
                or (
                    fit.status.is_reliable
                    and fit.compute_max_mcse_to_se_ratio(problem) <= self.tolerance
                )
            ):
                return fit
            target *= SAMPLE_GROWTH_FACTOR
