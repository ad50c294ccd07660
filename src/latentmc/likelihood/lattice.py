"""Randomly shifted lattice rules that integrate out the effects of a single grouping factor.

    L_br = (1/m) Σₖ f(y_b, T(xₖ))·|det T′| / q(xₖ),   xₖ = Q⁻¹({k·(1, g, g², …)/m + U_br})

q has the tails of t₄, Q is its distribution function and U_br is uniform (Cranley and Patterson,
1976). The integrand is then smooth and periodic, and the error falls faster than any power of m.
"""

import math
from typing import Self

import numpy as np

from latentmc.likelihood.base import Integrator, SimulationSettings, WeightDiagnostics
from latentmc.likelihood.monte_carlo import (
    SimulatedEvaluation,
    SimulatedLikelihood,
    choose_initial_sample_size,
)
from latentmc.models.base import Problem
from latentmc.models.continuous import BaseDraws, ContinuousLatent

# The dimension is that of one level's effects.
MIN_LATTICE_SIZE_BY_DIMENSION = (1, 8, 64, 256)


class LatticeLikelihood(SimulatedLikelihood):
    """A simulated likelihood in which each set is one random shift of the lattice."""

    @property
    def draws(self) -> int:
        return len(self.seeds) * self.lattice_size

    def with_larger_sample(self, draws: float, rng: np.random.Generator) -> Self:
        size = (
            self.lattice_size
            if len(self.seeds) > 1
            else MIN_LATTICE_SIZE_BY_DIMENSION[self.problem.integrated_shape[1]]
        )
        while size * self.min_set_count < draws and self.is_lattice_within_memory_limits(2 * size):
            size *= 2
        return self.with_new_seeds(draws / size, rng, lattice_size=size)

    def generate_base_draw_set(self, rng: np.random.Generator) -> BaseDraws:
        return self.build_draws_with_shifted_lattices(
            np.zeros((0, 1)), np.zeros((self.problem.scalars.count, 1)), rng
        )

    def compute_weight_diagnostics(self, evaluation: SimulatedEvaluation) -> WeightDiagnostics:
        # The weights are bounded, so they have no tail index.
        return WeightDiagnostics(np.asarray(evaluation.lattice_ess), math.nan)


class LatticeIntegrator(Integrator):
    def serves(self, problem: Problem) -> bool:
        return isinstance(problem, ContinuousLatent) and not len(
            problem.sampled_scalar_blocks.group_indices
        )

    def likelihood(
        self, problem: ContinuousLatent, simulation_settings: SimulationSettings
    ) -> LatticeLikelihood:
        seeds = simulation_settings.rng.integers(2**63, size=1)
        min_size = MIN_LATTICE_SIZE_BY_DIMENSION[problem.integrated_shape[1]]
        return LatticeLikelihood(
            problem, seeds, 1, choose_initial_sample_size(problem.rows, min_size, 8 * min_size)
        )
