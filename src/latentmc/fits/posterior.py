"""Moments and draws of continuous latent values, conditional on the data, at the estimate."""

import math

import numpy as np

from latentmc.likelihood.base import MarginalLikelihood
from latentmc.likelihood.filter import FilterLikelihood
from latentmc.likelihood.monte_carlo import SimulatedLikelihood
from latentmc.likelihood.quadrature import replace_zero_scales_with_epsilon
from latentmc.models.continuous import ContinuousLatent, Proposal
from latentmc.models.markov_state import to_markov_state
from latentmc.numerics import Array, compute_weights_and_log_total

# These sizes give an error of about 1% of an SD. `MAX_SIMULATION_WORK` limits them for large data.
MAX_MOMENT_DRAWS, MAX_MOMENT_LATTICE_POINTS, MAX_SIMULATION_WORK = 4096, 256, 1e8
MAX_LAPLACE_WORK, MIN_PROBE_VECTORS = 2e9, 256
MAX_CHUNK_ENTRIES = 2**21
MAX_SMALL_BLOCK_SIZE, SMALL_BLOCK_MCMC_STEPS, LARGE_BLOCK_MCMC_STEPS = 10, 40, 400


def compute_latent_posterior_mean_and_sd(
    likelihood: MarginalLikelihood, theta: Array, rng: np.random.Generator
) -> Array:
    """Return the conditional means and SDs at `theta`, with shape (2, reported latent values)."""
    problem, scales = likelihood.problem, np.ones(len(theta))
    assert isinstance(problem, ContinuousLatent)
    if isinstance(likelihood, FilterLikelihood):
        state = likelihood.at(theta, scales)
        return np.array([*map(problem.to_reported_latent, (state.latent_mean, state.latent_sd))])
    if isinstance(likelihood, SimulatedLikelihood):
        point = likelihood.at(theta, scales)
        draw_count = min(
            MAX_MOMENT_DRAWS if likelihood.uses_importance_weights else MAX_MOMENT_LATTICE_POINTS,
            MAX_SIMULATION_WORK / problem.cost_per_draw,
        )
        return _compute_weighted_latent_mean_and_sd(
            likelihood.with_tuned_proposal(point, rng).with_larger_sample(draw_count, rng),
            point.proposal,
            rng,
        )
    return _compute_laplace_latent_mean_and_sd(problem.laplace(theta), rng)


def _compute_weighted_latent_mean_and_sd(
    likelihood: SimulatedLikelihood, proposal: Proposal, rng: np.random.Generator
) -> Array:
    block_indices, total = likelihood.problem.reported_block_indices, np.array(-np.inf)
    sums = np.zeros((2, len(block_indices)))
    for draws in likelihood.iter_draw_batches():
        log_weights, *powers = proposal.compute_log_weights_means_and_squares(draws, rng)
        weights, log_total = compute_weights_and_log_total(log_weights)
        total = np.logaddexp(total, log_total)
        sums += np.exp(log_total - total)[block_indices] * (
            np.vecdot(powers, weights[block_indices]) - sums
        )
    return np.array([sums[0], np.sqrt((sums[1] - sums[0] ** 2).clip(0))])


def _compute_laplace_latent_mean_and_sd(proposal: Proposal, rng: np.random.Generator) -> Array:
    """Return the means and SDs of the normal approximation, by transforming unit vectors.

    In a very large block, coordinates share probe vectors with random signs. The variance estimate
    remains unbiased.
    """
    problem = proposal.problem
    blocks, dimension = problem.scalars, int(problem.scalars.sizes.max())
    probe_count = min(
        dimension, max(MIN_PROBE_VECTORS, int(MAX_LAPLACE_WORK / problem.cost_per_draw))
    )
    probe_indices, signs = (
        blocks.within_group_indices % probe_count,
        rng.choice([-1.0, 1.0], (len(blocks.group_indices), 1)),
    )
    mode = problem.to_reported_latent(proposal.latent(0 * signs))
    variance, chunk_size = np.zeros(len(mode)), max(1, MAX_CHUNK_ENTRIES // problem.cost_per_draw)
    for start in range(0, probe_count, chunk_size):
        probes = signs * (
            probe_indices[:, None] == np.arange(start, min(start + chunk_size, probe_count))
        )
        variance += ((problem.to_reported_latent(proposal.latent(probes)) - mode) ** 2).sum(axis=1)
    return np.array([mode[:, 0], np.sqrt(variance)])


def draw_latent_from_posterior(
    problem: ContinuousLatent, theta: Array, rng: np.random.Generator
) -> Array:
    """Draw z from p(z | y; `theta`), by the grid filter or by Metropolis–Hastings.

    The proposal cos a·x + sin a·ε, for a random angle a, leaves the Laplace approximation invariant
    (Neal, 1999). Unlike an independence proposal, it is still accepted in a block of thousands of
    values.
    """
    blocks = problem.scalars
    if state := to_markov_state(problem):
        return state.draw(theta, rng.random((len(blocks.group_indices), 1)))[:, 0]
    x = rng.standard_normal((len(blocks.group_indices), 1))
    if problem.is_laplace_exact:
        return problem.laplace(theta).latent(x)[:, 0]
    theta = replace_zero_scales_with_epsilon(problem, theta)
    proposal = problem.laplace(theta).with_missed_modes_added()

    def compute_log_ratio(standard: Array) -> Array:
        return proposal.compute_log_target_density(standard) + blocks.sum_by_group(standard**2) / 2

    current_ratio, is_small = compute_log_ratio(x), blocks.sizes.max() <= MAX_SMALL_BLOCK_SIZE
    for _ in range(SMALL_BLOCK_MCMC_STEPS if is_small else LARGE_BLOCK_MCMC_STEPS):
        angle = math.pi / 2 * rng.random() ** (0.5 if is_small else 2)
        candidate = math.cos(angle) * x + math.sin(angle) * rng.standard_normal(x.shape)
        ratio = compute_log_ratio(candidate)
        accepted = ratio - current_ratio > -rng.exponential(size=current_ratio.shape)
        current_ratio, x = (
            np.where(accepted, ratio, current_ratio),
            np.where(accepted[blocks.group_indices], candidate, x),
        )
    return proposal.transform_base_draws_to_latent(x, rng)[:, 0]
