"""The likelihood of a scalar Markov state, by the grid filter of `numerics/grid_filter/`.

Each evaluation widens and refines its grid until the smoothing distributions have negligible edge
mass and discretisation error. `estimators/search/grid_refinement.py` then verifies the maximum on a
finer grid.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from latentmc.likelihood.base import (
    FiniteDifferenceEvaluation,
    Integrator,
    MarginalLikelihood,
    SimulationSettings,
)
from latentmc.models.base import Problem
from latentmc.models.markov_state import to_markov_state
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.grid_filter.chain import FilterGrid, GridSmoother, ScalarMarkovState

# A search with this many truncated steps is making slow, costly progress along the grid's limit.
MAX_TRUNCATED_STEPS = 8


class FilterEvaluation(FiniteDifferenceEvaluation):
    """A filtered log-likelihood. It has no per-node array, as a search keeps many evaluations."""

    def __init__(
        self,
        state: ScalarMarkovState,
        theta: Array,
        scales: Array,
        smoother: GridSmoother,
        warm_start: Any,
    ) -> None:
        self.state, self.theta, self.scales = state, theta, scales
        self.grid, self.warm_start = smoother.grid, warm_start
        self.value = smoother.log_likelihood
        self.block_logliks = np.array([self.value])
        if (score := state.compute_marginal_score(theta, smoother)) is not None:
            self.analytic_score = score

    def evaluate_perturbed(self, theta: Array, with_score: bool) -> FilterEvaluation:
        with ignore_overflow():
            smoothed = GridSmoother(
                self.state.build_perturbed_chain(theta, self.warm_start), self.grid
            )
            return FilterEvaluation(self.state, theta, self.scales, smoothed, self.warm_start)


class AdaptedGridEvaluation(FilterEvaluation):
    """An evaluation on a grid that has passed the edge-mass and discretisation checks."""

    def __init__(
        self,
        likelihood: FilterLikelihood,
        theta: Array,
        scales: Array,
        previous: AdaptedGridEvaluation | None,
    ):
        state, min_grid = likelihood.state, likelihood.min_grid
        grid = (
            min_grid if previous is None else previous.next_grid.combine_finest_and_widest(min_grid)
        )
        chain = state.build_chain(theta, previous.warm_start if previous else None)
        smoothed = chain.smooth_on_adaptive_grid(
            grid if chain.is_within_node_limit(grid) else min_grid
        )
        super().__init__(state, theta, scales, smoothed, chain.make_warm_start(smoothed))
        self.next_grid: FilterGrid = smoothed.propose_next_grid()
        self.latent_mean = state.get_latent_to_state_ratio(theta) * smoothed.mean
        self.latent_sd = abs(state.get_latent_to_state_ratio(theta)) * smoothed.sd


@dataclass
class FilterLikelihood(MarginalLikelihood):
    """The grid filter's likelihood, with the progress of the search that evaluates it."""

    problem: Problem
    state: ScalarMarkovState
    min_grid: FilterGrid = field(default_factory=FilterGrid)  # no grid is coarser or narrower
    best_evaluation: AdaptedGridEvaluation | None = None  # the highest so far
    last_error: FloatingPointError | None = None  # the last error since `best_evaluation`
    truncated_step_count: int = 0  # how often a new best evaluation followed an error

    def at(
        self, theta: Array, scales: Array, warm_start: AdaptedGridEvaluation | None = None
    ) -> AdaptedGridEvaluation:
        if self.last_error and self.truncated_step_count >= MAX_TRUNCATED_STEPS:
            raise self.last_error
        try:
            if reason := self.problem.space.describe_degeneracy(theta):  # stops a divergent search
                raise FloatingPointError(reason)
            with ignore_overflow():
                point = AdaptedGridEvaluation(self, theta, scales, warm_start)
        except FloatingPointError as error:
            # Copy the error, so that its traceback's arrays can be freed.
            self.last_error = FloatingPointError(str(error))
            raise
        if self.best_evaluation is None or point.value > self.best_evaluation.value:
            self.truncated_step_count += self.last_error is not None
            self.best_evaluation, self.last_error = point, None
        return point

    def with_finer_grid(self) -> Self:
        return replace(self, min_grid=FilterGrid().refine_and_widen())

    def with_grid_finer_than(self, point: AdaptedGridEvaluation) -> Self:
        """Return a copy whose minimum grid is finer and wider than the grid of `point`."""
        return replace(self, min_grid=point.grid.refine_and_widen(), truncated_step_count=0)


class GridFilterIntegrator(Integrator):
    def serves(self, problem: Problem) -> bool:
        return to_markov_state(problem) is not None

    def likelihood(
        self, problem: Problem, simulation_settings: SimulationSettings | None = None
    ) -> FilterLikelihood:
        state = to_markov_state(problem)
        assert state is not None
        return FilterLikelihood(problem, state)
