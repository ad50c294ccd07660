"""Exact draws from the conditional distribution p(z | y; φ), their counts, and its mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from latentmc.models.base import ExactDraws, ExponentialFamily, Problem
from latentmc.models.capabilities import CategoricalLatent
from latentmc.models.continuous import ContinuousLatent
from latentmc.models.markov_state import to_markov_state
from latentmc.numerics import Array
from latentmc.numerics.grid_filter.chain import ScalarMarkovState
from latentmc.sampling.base import (
    IndependentPoints,
    PointSet,
    Sampler,
    SamplerState,
    raise_if_points_are_mcmc_only,
)
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError

MAX_UNIFORMS_PER_CHUNK = 2**17


class ExactSampler(Sampler):
    """A sampler that maps uniforms through the model's exact conditional sampler."""

    def check(self, problem: Problem, points: PointSet) -> None:
        if not isinstance(problem, ExactDraws):
            raise InputError("needs a model with exact conditional draws; try the sampler laplace")
        raise_if_points_are_mcmc_only(points)

    def convert_to_preferred_blocks(self, problem: Problem) -> Problem:
        return problem.single_block_problem  # equal weights need no blocks

    def get_uniforms_to_latent_function(
        self, problem: Problem, sampler_state: SamplerState
    ) -> Callable[[Array, Array], Array]:
        """Return the function that maps θ and uniforms to latent values."""
        return problem.draw  # type: ignore[attr-defined]  # validated by `check`

    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        draw = self.get_uniforms_to_latent_function(problem, sampler_state)
        coordinates, points = problem.coordinates, sampler_state.points
        log_weights = np.zeros((problem.blocks, size))
        if type(points) is IndependentPoints and len(coordinates) * size > MAX_UNIFORMS_PER_CHUNK:
            # Draw in chunks, so that memory scales with the stored values, not with the uniforms.
            chunk_size = max(1, MAX_UNIFORMS_PER_CHUNK // len(coordinates))
            sizes = [min(chunk_size, size - offset) for offset in range(0, size, chunk_size)]
            chunks = [
                draw(phi, points.uniforms(coordinates, count, sampler_state.rng)) for count in sizes
            ]
            return Sample(phi, np.concatenate(chunks, axis=-1), log_weights)
        uniforms = points.uniforms(coordinates, size, sampler_state.rng)
        if (weight_terms := points.compute_log_weight_terms_by_row(uniforms)) is not None:
            if isinstance(problem, ContinuousLatent):  # whose blocks may differ in size
                log_weights += problem.sum_blocks_if_joint(
                    problem.scalars.sum_by_group(weight_terms)
                )
            else:
                log_weights += weight_terms.reshape(problem.blocks, -1, size).sum(axis=1)
        return Sample(
            phi, draw(phi, uniforms), log_weights, unit_size=points.get_independent_unit_size(size)
        )


@dataclass
class _MarkovStateCache:
    state: ScalarMarkovState | None = None


class GridFilterSampler(ExactSampler):
    """Exact draws of a scalar Markov state, from the backward messages of the grid filter.

    Given the data the states are still a Markov chain: p(zₜ | zₜ₋₁, y) ∝ p(zₜ | zₜ₋₁)·fₜ(zₜ), where
    fₜ is the density of the data from time t on. Each uniform inverts one such distribution.
    """

    def check(self, problem: Problem, points: PointSet) -> None:
        if to_markov_state(problem) is None:
            raise InputError(
                f"has the sampler {self}, which needs volatility, a state-space model, or ar1 as "
                "the only latent term of a response that is not Gaussian"
            )
        raise_if_points_are_mcmc_only(points)

    def get_uniforms_to_latent_function(
        self, problem: Problem, sampler_state: SamplerState
    ) -> Callable[[Array, Array], Array]:
        cache = sampler_state.memory.of(_MarkovStateCache)
        cache.state = cache.state or to_markov_state(problem)
        assert cache.state is not None
        return cache.state.draw


class ConditionalMeanSampler(Sampler):
    """The exact E-step: one point, the conditional mean of the sufficient statistics."""

    is_stochastic: ClassVar[bool] = False

    def check(self, problem: Problem, points: PointSet) -> None:
        if not isinstance(problem, ExponentialFamily):
            raise InputError("needs a model with an exact E-step")

    def convert_to_preferred_blocks(self, problem: Problem) -> Problem:
        return problem.single_block_problem

    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        assert isinstance(problem, ExponentialFamily)
        mean = problem.cumulants(problem.eta(phi), covariance=False).mean
        return Sample(phi, mean[:, :, None], np.zeros((problem.blocks, 1)))


def sample_latent_states_with_counts(
    problem: CategoricalLatent, phi: Array, size: int, rng: np.random.Generator
) -> Sample:
    """Draw `size` independent exact states per block at `phi`, and store only their counts."""
    latent, probabilities = problem.compute_states_and_posterior_probabilities(phi)
    counts = rng.multinomial(size, probabilities).astype(float)
    with np.errstate(divide="ignore"):
        return Sample(phi, latent, np.log(counts), counts)
