"""Blockwise importance sampling from Laplace's approximation (Booth and Hobert, 1999).

The standard draws x of `monte_carlo.py` are multivariate t, from quasi-random points. In a mixed
model they cover only the outer effects; conditional on those, lattice rules integrate out the
largest factor.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from latentmc.likelihood.base import Integrator, SimulationSettings, WeightDiagnostics
from latentmc.likelihood.monte_carlo import (
    MAX_VALUES_PER_SET,
    SimulatedEvaluation,
    SimulatedLikelihood,
    choose_initial_sample_size,
)
from latentmc.models.base import Problem
from latentmc.models.continuous import BaseDraws, ContinuousLatent
from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.sampling.base import PointSet, SamplerState
from latentmc.sampling.proposal import ProposalOptions
from latentmc.sampling.weights import compute_effective_sample_size_by_block, estimate_pareto_k

MIN_SET_SIZE, MAX_INITIAL_DRAWS = 16, 128
# Initial draws without lattice rules. With several modes and few draws, the optimiser can gain
# several units of log-likelihood by moving an uncovered mode onto a single draw.
UNIMODAL_INITIAL_DRAWS, MAX_MULTIMODAL_INITIAL_DRAWS = 32, 256
# The variance that the mean gradient may add to a block's log weight.
MEAN_GRADIENT_TOLERANCE = 0.003
# The variance that the lattices may add to a block's log weight, by their dimension. Refinement
# gains less in higher dimensions, so the limit is larger there.
MAX_LATTICE_VARIANCE_BY_DIMENSION = (0, 0.015, 0.1, 0.1)
# Small lattices suffice: each draw has independent shifts, so the lattice errors average out.
MIN_LATTICE_SIZE_BY_DIMENSION = (1, 4, 8, 32)
PARETO_FIT_BLOCK_COUNT = 4  # the Pareto tail is fitted in this many blocks of lowest ESS


@dataclass
class ImportanceLikelihood(SimulatedLikelihood):
    """A simulated likelihood whose draws come from a shifted Laplace proposal."""

    proposal_options: ProposalOptions
    points: PointSet
    proposal_shift: Array  # added to the standard draws; from the mode towards the mean
    uses_importance_weights = True

    @property
    def draws(self) -> int:
        return len(self.seeds) * self.set_size

    def with_larger_sample(self, draws: float, rng: np.random.Generator) -> Self:
        set_size = self.set_size if len(self.seeds) > 1 else MIN_SET_SIZE
        while (
            2 * set_size * self.min_set_count <= draws
            and 2 * set_size * len(self.proposal_shift) <= MAX_VALUES_PER_SET
        ):
            set_size *= 2
        return self.with_new_seeds(draws / set_size, rng, set_size=set_size)

    def _build_shifted_draws(
        self, values: Array, log_density: Array, rng: np.random.Generator
    ) -> BaseDraws:
        return self.build_draws_with_shifted_lattices(
            values + self.proposal_shift[:, None], log_density, rng
        )

    def generate_base_draw_set(self, rng: np.random.Generator) -> BaseDraws:
        sampler_state = SamplerState(rng, self.points)
        values, log_density = self.proposal_options.draw_standard_values_with_log_density(
            self.problem.sampled_scalar_blocks, self.set_size, sampler_state
        )
        return self._build_shifted_draws(values, log_density, rng)

    def with_tuned_proposal(
        self, evaluation: SimulatedEvaluation, rng: np.random.Generator
    ) -> Self:
        """Refine the lattices, and shift the proposal until the mean log-weight gradient is zero.

        The shift removes the term of the log weights that is linear in the draws, which often
        dominates their variance.
        """
        tuned, dimension = self, self.problem.integrated_shape[1]
        log_density = np.zeros((self.problem.scalars.count, 1))
        while dimension and self.is_lattice_within_memory_limits(2 * tuned.lattice_size):
            draws = tuned._build_shifted_draws(
                np.zeros((len(self.proposal_shift), max(4, min(MIN_SET_SIZE, tuned.batch_size)))),
                log_density,
                rng,
            )
            log_weights = evaluation.proposal.compute_log_weights_scores_and_ess(
                draws, False
            ).log_weights
            if (
                log_weights.var(axis=1, ddof=1).mean()
                < MAX_LATTICE_VARIANCE_BY_DIMENSION[dimension]
            ):
                break
            tuned = replace(tuned, lattice_size=2 * tuned.lattice_size)
        pair_count = min(self.set_size, tuned.batch_size)
        for damping in (1.0, 0.7, 0.5):
            normal = rng.standard_normal((len(self.proposal_shift), pair_count))
            gradient = evaluation.proposal.compute_mean_log_weight_base_gradient(
                tuned._build_shifted_draws(np.hstack([normal, -normal]), log_density, rng)
            )
            tuned = replace(
                tuned,
                proposal_shift=(tuned.proposal_shift + damping * gradient.clip(-1, 1)).clip(-2, 2),
            )
            if (
                self.problem.sampled_scalar_blocks.sum_by_group(gradient**2).max()
                < MEAN_GRADIENT_TOLERANCE
            ):
                break
        return replace(tuned, cached_draws={})

    def compute_weight_diagnostics(self, evaluation: SimulatedEvaluation) -> WeightDiagnostics:
        log_weights = np.hstack(evaluation.log_weights)
        ess = compute_effective_sample_size_by_block(compute_weights_and_log_total(log_weights)[0])
        tail_indices = [
            estimate_pareto_k(log_weights[block])
            for block in np.argsort(ess)[:PARETO_FIT_BLOCK_COUNT]
        ]
        return WeightDiagnostics(ess * self.draws / log_weights.shape[1], max(tail_indices))


class ImportanceSamplingIntegrator(Integrator):
    def serves(self, problem: Problem) -> bool:
        return isinstance(problem, ContinuousLatent) and bool(
            len(problem.sampled_scalar_blocks.group_indices)
        )

    def likelihood(
        self, problem: ContinuousLatent, simulation_settings: SimulationSettings
    ) -> ImportanceLikelihood:
        options, points, rng = simulation_settings
        options = options.model_copy(update={"df": options.df or problem.proposal_df})
        dimension = problem.integrated_shape[1]
        lattice_size = MIN_LATTICE_SIZE_BY_DIMENSION[dimension]
        seeds = rng.integers(2**63, size=1)
        shift = np.zeros(len(problem.sampled_scalar_blocks.group_indices))
        set_size = (
            choose_initial_sample_size(problem.rows * lattice_size, MIN_SET_SIZE, MAX_INITIAL_DRAWS)
            if dimension
            else UNIMODAL_INITIAL_DRAWS
        )
        if problem.has_multimodal_latent(problem.start()):
            set_size = choose_initial_sample_size(
                problem.rows, UNIMODAL_INITIAL_DRAWS, MAX_MULTIMODAL_INITIAL_DRAWS
            )
        return ImportanceLikelihood(problem, seeds, set_size, lattice_size, options, points, shift)
