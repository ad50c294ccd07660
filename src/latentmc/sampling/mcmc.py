"""Markov chains in the standard coordinates of the Laplace approximation, one per block.

A candidate z′ ~ q(· | z) is accepted with probability

    min(1, f(y, z′)·q(z | z′) / (f(y, z)·q(z′ | z)))

as in McCulloch (1997). A chain continues from one sample to the next, so only the first sample has
a burn-in. Monte Carlo errors are estimated by batch means.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from scipy.special import ndtri

from latentmc.models.continuous import Proposal
from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel
from latentmc.sampling.base import IndependentPoints, PointSet, SamplerState
from latentmc.sampling.importance import LaplaceBasedSampler, LaplaceSamplerCache
from latentmc.sampling.proposal import ProposalOptions
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import NonNegativeInt, PositiveInt

DEFAULT_BURN_IN = 10
# Primes, each with a primitive root, so that the generator has full period.
PRIMITIVE_ROOTS = {251: 33, 1021: 65, 4093: 209, 16381: 572, 65521: 17364}


class CompletelyUniformPoints(PointSet):
    """Owen and Tribble's driving sequence: a small generator's full period, split into tuples."""

    supports_mcmc: ClassVar[bool] = True

    def round_to_valid_size(self, size: int) -> int:
        return max((prime for prime in PRIMITIVE_ROOTS if prime <= size), default=size)

    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        if size not in PRIMITIVE_ROOTS:
            return rng.random((len(coordinates), size))
        period, dimension = size - 1, int(coordinates.max()) + 1
        values = (
            np.array([pow(PRIMITIVE_ROOTS[size], power, size) for power in range(period)]) / size
        )
        # When the tuples wrap around to their start, an offset of 1 selects the unused tuples.
        starts = np.arange(period) * dimension + np.arange(period) // (
            period // math.gcd(dimension, period)
        )
        points = np.pad(values[(starts + coordinates[:, None]) % period], ((0, 0), (1, 0)))
        return (points + rng.random((len(coordinates), 1))) % 1


class _MCMCSampler(LaplaceBasedSampler):
    burn_in: NonNegativeInt | None = None

    def validate_point_set(self, points: PointSet) -> None:
        if not points.supports_mcmc:
            raise InputError(f"drives a chain with {points} points, which is inconsistent; try cud")

    def validate_draw_count(self, draw_count: float) -> None:
        if (self.burn_in or 0) >= draw_count:
            raise InputError(
                f"has a burn-in of {self.burn_in} in a chain of {draw_count:.0f} draws"
            )

    @abstractmethod
    def simulate_chain_paths(
        self, laplace: Proposal, state: Array, step_count: int, sampler_state: SamplerState
    ) -> Array:
        """Return the states (scalars, chains, `step_count`) after `state` (scalars, chains)."""

    @property
    def chain_count(self) -> int:
        return 1

    def sample_with_proposal(
        self, laplace: Proposal, size: int, sampler_state: SamplerState
    ) -> Sample:
        blocks, rng, discarded = laplace.problem.scalars, sampler_state.rng, 0
        cache = sampler_state.memory.of(LaplaceSamplerCache)
        if cache.chain_state is None:
            cache.chain_state = rng.standard_normal((len(blocks.group_indices), self.chain_count))
            if burn_in := DEFAULT_BURN_IN if self.burn_in is None else self.burn_in:
                iid_state = replace(sampler_state, points=IndependentPoints())
                path = self.simulate_chain_paths(laplace, cache.chain_state, burn_in, iid_state)
                cache.chain_state[:] = path[..., -1]
                discarded = burn_in * self.chain_count
        state = cache.chain_state[:, :size]
        step_count = -(-size // state.shape[1])
        path = self.simulate_chain_paths(laplace, state, step_count, sampler_state)
        state[:] = path[..., -1]
        latent = laplace.transform_base_draws_to_latent(path.reshape(len(state), -1)[:, :size], rng)
        log_weights = np.zeros((blocks.count, size))
        unit_size = step_count if self.chain_count > 1 else math.isqrt(size)
        return Sample(
            laplace.theta, latent, log_weights, unit_size=unit_size, discarded_draws=discarded
        )


class MetropolisSampler(_MCMCSampler, ProposalOptions):
    """Metropolis–Hastings with independent Laplace proposals, or with a normal random walk."""

    moves: Literal["independent", "random_walk"] = "independent"

    def simulate_chain_paths(
        self, laplace: Proposal, state: Array, step_count: int, sampler_state: SamplerState
    ) -> Array:
        blocks, is_random_walk = laplace.problem.scalars, self.moves == "random_walk"
        coordinates, row_blocks = (
            (blocks.within_group_indices, blocks.group_indices)
            if is_random_walk
            else self.get_row_coordinate_and_block_indices(blocks)
        )
        uniforms = sampler_state.points.uniforms(
            np.append(coordinates, np.bincount(row_blocks)), step_count, sampler_state.rng
        )
        uniforms, thresholds = uniforms[: len(row_blocks)], np.log(uniforms[len(row_blocks) :])
        if is_random_walk:
            increments = ndtri(uniforms) * 2.4 / np.sqrt(blocks.sizes[blocks.group_indices, None])
            chain = _MetropolisChain(laplace, state)
            path = [
                chain.update_and_get_state(chain.state + increments[:, [k]], thresholds[:, [k]])
                for k in range(step_count)
            ]
            return np.stack(path, axis=2)
        z = np.hstack(
            [state, self.transform_to_draws_and_log_densities(blocks, uniforms)[0]]
        )  # the candidates
        log_weights = laplace.compute_log_target_density(z) - self.compute_block_log_densities(
            blocks, z
        )
        state_indices = _compute_independence_chain_indices(log_weights, thresholds)
        return np.take_along_axis(z, state_indices[blocks.group_indices], axis=1)[:, None]


class MetropolisWithinGibbsSampler(_MCMCSampler):
    """Metropolis within Gibbs: one coordinate at a time, in `chains` parallel chains."""

    requires_independent_points: ClassVar[bool] = True
    chains: PositiveInt = 16

    @property
    def chain_count(self) -> int:
        return self.chains

    def simulate_chain_paths(
        self, laplace: Proposal, state: Array, step_count: int, sampler_state: SamplerState
    ) -> Array:
        blocks, chain, path = laplace.problem.scalars, _MetropolisChain(laplace, state), []
        for _ in range(step_count):
            for coordinate in range(blocks.sizes.max()):
                t_draws = sampler_state.rng.standard_t(4, state.shape)
                candidate = np.where(
                    (blocks.within_group_indices == coordinate)[:, None], t_draws, chain.state
                )
                log_q_ratio = 2.5 * blocks.sum_by_group(
                    np.log(4 + chain.state**2) - np.log(4 + candidate**2)
                )
                chain.update_and_get_state(
                    candidate, log_q_ratio - sampler_state.rng.exponential(size=log_q_ratio.shape)
                )
            path.append(chain.state)
        return np.stack(path, axis=2)


class _MetropolisChain:
    def __init__(self, laplace: Proposal, state: Array) -> None:
        self.laplace, self.state = laplace, state
        self.log_density = laplace.compute_log_target_density(state)

    def update_and_get_state(self, candidate: Array, log_ratio_threshold: Array) -> Array:
        """Accept `candidate` in blocks whose log density ratio exceeds `log_ratio_threshold`."""
        log_target = self.laplace.compute_log_target_density(candidate)
        accepted = log_target - self.log_density > log_ratio_threshold
        self.log_density = np.where(accepted, log_target, self.log_density)
        self.state = np.where(
            accepted[self.laplace.problem.scalars.group_indices], candidate, self.state
        )
        return self.state


@kernel
def _compute_independence_chain_indices(log_weights: Array, log_uniforms: Array) -> Array:
    """Return an independence chain's candidate index after each step, as (blocks, steps).

    Candidate 0 is the initial state. `log_uniforms` holds the logarithms of uniforms.
    """
    state_indices = np.empty(log_uniforms.shape, np.int64)
    for block in range(len(state_indices)):
        current = 0
        for step in range(log_uniforms.shape[1]):
            if (
                log_weights[block, step + 1] - log_weights[block, current]
                > log_uniforms[block, step]
            ):
                current = step + 1
            state_indices[block, step] = current
    return state_indices
