"""Importance samplers for continuous latent values: zₖ ~ q, with wₖ ∝ f(y, zₖ; φ) / q(zₖ).

q is a t distribution at the mode (Booth and Hobert, 1999), a normal at the mode (Sandmann and
Koopman, 1998), or a normal fitted by least squares (Danielsson and Richard, 1993).
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from latentmc.models.base import Problem
from latentmc.models.continuous import ContinuousLatent, LogConcaveProblem, Proposal
from latentmc.numerics import Array
from latentmc.sampling.base import (
    IndependentPoints,
    PointSet,
    Sampler,
    SamplerState,
    raise_if_points_are_mcmc_only,
)
from latentmc.sampling.point_sets import AntitheticPoints
from latentmc.sampling.proposal import ProposalOptions
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import PositiveInt


@dataclass
class LaplaceSamplerCache:
    """The state that a `LaplaceBasedSampler` retains between samples."""

    proposal: Proposal | None = None  # the warm start of the next mode search
    standard_draws: Array | None = None  # the paths of `EfficientImportanceSampler`
    chain_state: Array | None = None  # of an MCMC sampler: (scalars, chains)


class LaplaceBasedSampler(Sampler):
    """A sampler that is based on the Laplace approximation, and samples each block separately."""

    required_problem_type: ClassVar[type] = ContinuousLatent
    requires_independent_points: ClassVar[bool] = False

    def check(self, problem: Problem, points: PointSet) -> None:
        if not isinstance(problem, self.required_problem_type):
            requirement = (
                "a latent Gaussian model"
                if self.required_problem_type is LogConcaveProblem
                else "continuous latent values"
            )
            raise InputError(f"has the sampler {self}, which needs {requirement}")
        if self.requires_independent_points and type(points) is not IndependentPoints:
            raise InputError(
                f"has the sampler {self}, which needs independent points, not {points}"
            )
        self.validate_point_set(points)

    def validate_point_set(self, points: PointSet) -> None:
        """Raise `InputError` if the sampler does not support `points`."""
        raise_if_points_are_mcmc_only(points)

    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        assert isinstance(problem, ContinuousLatent)
        cache = sampler_state.memory.of(LaplaceSamplerCache)
        cache.proposal = problem.laplace(phi, cache.proposal).with_missed_modes_added()
        sample = self.sample_with_proposal(cache.proposal, size, sampler_state)
        sample.log_weights = problem.sum_blocks_if_joint(sample.log_weights)
        return sample

    @abstractmethod
    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        """Return `size` weighted draws per block, given the Laplace approximation `laplace`."""


class LaplaceSampler(LaplaceBasedSampler, ProposalOptions):
    """Booth and Hobert's proposal: a t or a normal at the mode, scaled by the curvature."""

    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        draws, log_proposal = self.draw_standard_values_with_log_density(
            laplace.problem.scalars, size, sampler_state
        )
        latent, log_target = laplace.compute_latent_and_log_target_density(draws, sampler_state.rng)
        return Sample(
            laplace.theta,
            latent,
            log_target - log_proposal,
            unit_size=sampler_state.points.get_independent_unit_size(size),
        )


class DurbinKoopmanSampler(LaplaceBasedSampler):
    """Smoothed paths of the linear Gaussian model that matches the mode, in antithetic pairs.

    Iterating the smoother on pseudo-observations is Newton's method for the mode, so that model's
    posterior is the normal Laplace approximation. Sandmann and Koopman apply it to volatility.
    """

    required_problem_type: ClassVar[type] = LogConcaveProblem

    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        if type(sampler_state.points) is IndependentPoints:
            sampler_state = replace(sampler_state, points=AntitheticPoints())
        return LaplaceSampler(proposal="normal").sample_with_proposal(laplace, size, sampler_state)


class EfficientImportanceSampler(DurbinKoopmanSampler):
    """Danielsson and Richard's sampler: each row's quadratic is fitted by least squares on paths.

    Their backward recursion only factorises the normal defined by these quadratics and the prior.
    """

    passes: PositiveInt = 4
    paths: PositiveInt = 25  # antithetic pairs, the same in every pass and at every θ

    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        problem = cast(LogConcaveProblem, laplace.problem)  # validated by `check`
        cache = sampler_state.memory.of(LaplaceSamplerCache)
        if cache.standard_draws is None:
            normal_draws = sampler_state.rng.standard_normal(
                (len(problem.scalars.group_indices), self.paths + 1)
            )
            cache.standard_draws = np.hstack([normal_draws, -normal_draws])
        for _ in range(self.passes):
            laplace = problem.refit_proposal_by_least_squares(laplace, cache.standard_draws)
        return super().sample_with_proposal(laplace, size, sampler_state)
