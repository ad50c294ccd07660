"""Rules for the size m of the next sample (Jank's review, Section 3.1.3).

An update has the Monte Carlo covariance C = A⁻¹·V·A⁻¹, where A is minus the Hessian of Q and V the
covariance of its simulated gradient. Booth and Hobert (1999) raise m when the step d satisfies

    dᵀ·C⁻¹·d ≤ χ²(dim θ, 1 − α).

Levine and Casella (2001) and Levine and Fan (2004) take V from a subsample of a chain, and Jank
(2004) from randomised quasi-random sets. Caffo, Jank and Jones (2005) add draws until
ΔQ − z_α·se(ΔQ) > 0. McCulloch (1997) fixes the sizes in advance.
"""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import chdtri, fdtri, ndtri

from latentmc.estimators.em.slots import Amount, EMOptions, EMRun, MStepFunction
from latentmc.estimators.objectives import ExpectedLogDensity
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import OpenUnitFloat, PositiveFloat, PositiveInt


def compute_squared_mahalanobis_norm(vector: Array, covariance: Array) -> float:
    """Return vᵀC⁻¹v for v = `vector` and C = `covariance`, omitting the null space of C."""
    variances, eigenvectors = np.linalg.eigh(covariance)
    varying = variances > 1e-15 * variances[-1]
    return float((vector @ eigenvectors)[varying] ** 2 @ (1 / variances[varying]))


class ScheduledAmount(Amount):
    """McCulloch's sizes, fixed in advance: `size` at first, and `later[k]` from iteration k on."""

    size: PositiveInt = 50
    later: dict[PositiveInt, PositiveInt] = Field(default={20: 200, 40: 5000})

    def review(self, run: EMRun, proposal: Array, maximise: MStepFunction) -> Array:
        run.size = self.later.get(run.iteration + 1, run.size)
        return proposal

    def has_scheduled_size_increase(self, run: EMRun) -> bool:
        return any(k > run.iteration and size > run.size for k, size in self.later.items())


class _AdaptiveAmount(Amount):
    requires_mcse: ClassVar[bool] = True
    size: PositiveInt = 100
    alpha: OpenUnitFloat = 0.25

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        super().check_compatibility(problem, algorithm)
        if algorithm.approximation.blends_samples:
            raise InputError(
                f"has the amount {self}, which tests an update on one sample; "
                f"the approximation {algorithm.approximation} blends many samples"
            )


class BoothHobertAmount(_AdaptiveAmount):
    """A rule that adds size/`k` draws if the last θ is in the update's confidence ellipsoid."""

    k: PositiveFloat = 3.0

    def compute_critical_value(self, run: EMRun) -> float:
        return float(chdtri(len(run.theta), self.alpha))

    def is_step_within_mc_error(self, run: EMRun, proposal: Array, old: Array) -> bool:
        q = run.evaluate_q(proposal)
        return compute_squared_mahalanobis_norm(
            q.complete_information @ (proposal - old), q.gradient_covariance
        ) <= self.compute_critical_value(run)

    def review(self, run: EMRun, proposal: Array, maximise: MStepFunction) -> Array:
        if self.is_step_within_mc_error(run, proposal, run.theta):
            run.size = min(run.size + max(1, run.size // self.k), run.max_stored_draws)
        return proposal


class QuasiMonteCarloAmount(BoothHobertAmount):
    """Jank's QMC-EM: the same test between randomised sets, with Hotelling's quantile."""

    size: PositiveInt = 80
    k: PositiveFloat = 1.0

    def compute_critical_value(self, run: EMRun) -> float:
        dimension = len(run.theta)
        df = max((run.sample.size // run.sample.unit_size - 1) * run.problem.blocks, dimension)
        denominator_df = df - dimension + 1
        return float(
            dimension * df / denominator_df * fdtri(dimension, denominator_df, 1 - self.alpha)
        )


class _SubsamplingAmount(_AdaptiveAmount):
    """A rule on a chain's nearly independent subsample, with spacings 1 + Poisson(nu·k^b)."""

    nu: PositiveFloat = 1.0
    b: Annotated[PositiveFloat, Field(le=1)] = 0.5

    def draw_poisson_spaced_indices(self, chain_length: int, rng: np.random.Generator) -> Array:
        indices = np.cumsum(1 + rng.poisson(self.nu * np.arange(1, chain_length + 1) ** self.b))
        return np.append(0, indices[indices < chain_length])

    def build_subsampled_q(self, run: EMRun) -> Callable[[Array], ExpectedLogDensity]:
        sample, indices = (
            run.sample,
            self.draw_poisson_spaced_indices(run.sample.size, run.sampler_state.rng),
        )
        subsample = Sample(sample.phi, sample.latent[..., indices], sample.log_weights[:, indices])
        return ExpectedLogDensity.build_objective(run.problem, subsample)


class LevineCasellaAmount(BoothHobertAmount, _SubsamplingAmount):
    """A rule that adds size/`k` draws if the change in Q's gradient is within its MCSE."""

    def is_step_within_mc_error(self, run: EMRun, proposal: Array, old: Array) -> bool:
        q = self.build_subsampled_q(run)
        new = q(proposal)
        squared_norm = compute_squared_mahalanobis_norm(
            new.gradient - q(old).gradient, new.gradient_covariance
        )
        return squared_norm <= self.compute_critical_value(run)


class LevineFanAmount(_SubsamplingAmount):
    """A rule that selects the chain length at which the last θ leaves the confidence ellipsoid.

    That length is unbounded as the step tends to 0, so it grows by at most the factor `growth` per
    iteration. It is also limited to the fraction `largest_share` of the budget, which a slow EM
    would otherwise use on a few long chains.
    """

    growth: Annotated[PositiveFloat, Field(gt=1)] = 10.0
    largest_share: Annotated[PositiveFloat, Field(le=1)] = 0.05

    def compute_required_subsample_size(self, q: ExpectedLogDensity, step: Array) -> float:
        squared_norm = compute_squared_mahalanobis_norm(
            q.complete_information @ step, q.gradient_covariance
        )
        return float(q.sample.size * chdtri(len(step), self.alpha) / max(squared_norm, 1e-100))

    def review(self, run: EMRun, proposal: Array, maximise: MStepFunction) -> Array:
        subsample_size = self.compute_required_subsample_size(
            self.build_subsampled_q(run)(proposal), proposal - run.theta
        )
        chain_length = subsample_size + self.nu * subsample_size ** (1 + self.b) / (1 + self.b)
        max_length = min(
            self.growth * run.size, self.largest_share * run.draw_budget, run.max_stored_draws
        )
        run.size = max(run.size, min(chain_length, max_length))
        return proposal


class AscentBasedAmount(_AdaptiveAmount):
    """Caffo, Jank and Jones's rule: add size/`k` draws until ΔQ > 0 with confidence 1 − alpha."""

    beta: OpenUnitFloat = 0.25
    k: PositiveFloat = 3.0

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        super().check_compatibility(problem, algorithm)
        if algorithm.approximation.name == "reweight":
            raise InputError(f"has the amount {self}, which is incompatible with `reweight`")

    def review(self, run: EMRun, proposal: Array, maximise: MStepFunction) -> Array:
        initial_size = run.sample.size
        while True:
            gain, mcse = run.evaluate_q(proposal).compute_gain_with_mcse(run.evaluate_q(run.theta))
            size = run.sample.size
            # Dependent draws are added in complete units.
            extra_count = max(1, size // self.k) if run.sample.unit_size == 1 else initial_size
            exceeds_limit = (
                size + extra_count > run.max_stored_draws
                or run.draws_used + extra_count > run.draw_budget
            )
            if (
                gain + ndtri(self.alpha) * mcse > 0
                or exceeds_limit
                or run.stopping_rule.has_converged(run, run.theta, proposal)
            ):
                break
            run.sample = run.sample.concatenate(run.draw_sample(run.theta, extra_count))
            proposal = maximise(run)
        sd_ratio = (ndtri(self.alpha) + ndtri(self.beta)) * mcse / max(gain, 1e-100)
        run.size = min(max(run.size, math.ceil(size * min(sd_ratio**2, 4))), run.max_stored_draws)
        return proposal
