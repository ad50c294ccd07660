"""Rejection samplers: a candidate z ~ q is accepted with probability f(y, z; φ) / (C·q(z)).

C bounds f / q. It is either known, or the largest ratio so far (Caffo, Booth and Davison, 2002).
Every candidate counts as a draw.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from latentmc.models.continuous import LogConcaveProblem, Proposal
from latentmc.numerics import Array
from latentmc.sampling.base import SamplerState
from latentmc.sampling.importance import LaplaceBasedSampler
from latentmc.sampling.proposal import ProposalOptions
from latentmc.sampling.weights import Sample

MAX_VALUES_PER_BATCH = 2**18
MIN_ACCEPTANCE_RATE = 1e-4


class _BaseRejectionSampler(LaplaceBasedSampler):
    requires_independent_points: ClassVar[bool] = True

    @abstractmethod
    def iter_candidates_and_log_acceptance(
        self, laplace: Proposal, batch_size: int, sampler_state: SamplerState
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of candidates indefinitely, with log acceptance probabilities by block."""

    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        blocks = laplace.problem.scalars
        draws = np.empty((len(blocks.group_indices), size))
        accepted_counts, candidate_count = np.zeros(blocks.count, dtype=int), 0
        batch_size = max(1, min(2 * size + 64, MAX_VALUES_PER_BATCH // len(draws)))
        for latent, log_acceptance in self.iter_candidates_and_log_acceptance(
            laplace, batch_size, sampler_state
        ):
            accepted = np.log(sampler_state.rng.random(log_acceptance.shape)) <= log_acceptance
            indices = accepted_counts[:, None] + accepted.cumsum(axis=1) - 1
            accepted &= indices < size
            rows, columns = np.nonzero(accepted[blocks.group_indices])
            draws[rows, indices[blocks.group_indices[rows], columns]] = latent[rows, columns]
            accepted_counts += accepted.sum(axis=1)
            if accepted_counts.min() == size:
                candidate_count += int(columns.max()) + 1
                break
            candidate_count += batch_size
            if candidate_count * MIN_ACCEPTANCE_RATE > accepted_counts.min() + 5:
                raise FloatingPointError(
                    f"the acceptance rate of {self} is below {MIN_ACCEPTANCE_RATE:g}"
                )
        return Sample(
            laplace.theta,
            draws,
            np.zeros((blocks.count, size)),
            discarded_draws=candidate_count - size,
        )


class RejectionSampler(_BaseRejectionSampler):
    """Exact draws, from the prior shifted to the mode. The cost is exponential in the dimension."""

    required_problem_type: ClassVar[type] = LogConcaveProblem

    def iter_candidates_and_log_acceptance(
        self, laplace: Proposal, batch_size: int, sampler_state: SamplerState
    ) -> Iterator[tuple[Array, Array]]:
        problem = laplace.problem
        assert isinstance(problem, LogConcaveProblem)
        envelope, blocks = problem.build_rejection_envelope(laplace), problem.scalars
        log_bound = envelope.log_ratio(envelope.latent(np.zeros((len(blocks.group_indices), 1))))
        while True:
            x = sampler_state.rng.standard_normal((len(blocks.group_indices), batch_size))
            latent = envelope.latent(x)
            yield (latent, envelope.log_ratio(latent) + 0.5 * blocks.sum_by_group(x**2) - log_bound)


class EmpiricalSupremumSampler(_BaseRejectionSampler, ProposalOptions):
    """Caffo, Booth and Davison's sampler: the bound is the largest ratio so far at this θ."""

    def iter_candidates_and_log_acceptance(
        self, laplace: Proposal, batch_size: int, sampler_state: SamplerState
    ) -> Iterator[tuple[Array, Array]]:
        blocks = laplace.problem.scalars
        centre, log_proposal = self.transform_to_draws_and_log_densities(
            blocks, np.full((len(self.get_row_coordinate_and_block_indices(blocks)[0]), 1), 0.5)
        )
        log_bound = laplace.compute_log_target_density(centre) - log_proposal
        while True:
            draws, log_proposal = self.draw_standard_values_with_log_density(
                blocks, batch_size, sampler_state
            )
            latent, log_target = laplace.compute_latent_and_log_target_density(
                draws, sampler_state.rng
            )
            log_ratios = log_target - log_proposal
            log_bounds = np.maximum.accumulate(np.hstack([log_bound, log_ratios]), axis=1)
            log_bound = log_bounds[:, -1:]
            yield latent, log_ratios - log_bounds[:, :-1]
