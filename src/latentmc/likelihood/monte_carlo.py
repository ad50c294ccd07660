"""The simulated likelihood of `auto`, and its Monte Carlo errors.

Each independent block b has R independent sets of fixed standard draws x. Laplace's approximation
at θ transforms them, z = T_θ(x), so the proposal follows θ and the estimate is smooth in θ, as in
Durbin and Koopman (1997). Set r gives an unbiased estimate of the block's likelihood,

    L_br(θ) = mean over its draws of  f(y_b, T_θ(x); θ)·|det T′_θ| / q(x),

and the estimate of the log-likelihood is  ℓ̂(θ) = Σ_b log (mean_r L_br).

The draws within a set are quasi-random, and so not independent. All errors are therefore estimated
from the variation between sets. With the weights p_br = L_br / Σ_r L_br and the set scores
g_br = ∇ log L_br, the score is Σ_b ḡ_b, where ḡ_b = Σ_r p_br·g_br. By the delta method

    Var ℓ̂  ≈ R/(R − 1) · Σ_b Σ_r (p_br − 1/R)²                       (`value_mcse`)
    V = Var ∇ℓ̂ ≈ R/(R − 1) · Σ_b Σ_r p_br²·(g_br − ḡ_b)(g_br − ḡ_b)ᵀ   (`gradient_covariance`)

g_br is the weighted mean of the derivatives of the set's log weights. These are analytic for a
mixed model (`models/mixed/integration/weights.py`); any others are finite differences.
`estimators/search/newton.py` turns V into the Monte Carlo covariance of the estimate, I⁻¹·V·I⁻¹.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from latentmc.likelihood.base import (
    FiniteDifferenceEvaluation,
    MarginalLikelihood,
    WeightDiagnostics,
)
from latentmc.models.continuous import BaseDraws, ContinuousLatent, Proposal
from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.sampling.point_sets import build_korobov_lattice
from latentmc.sampling.weights import sum_outer_products

# Error estimates pool the sets of all blocks, so more blocks need fewer sets each.
MIN_SET_COUNT, MAX_SET_COUNT, TARGET_TOTAL_SET_COUNT = 2, 32, 512
THINNING_FACTOR = 8  # the information is computed from one set in this many
# Rows × nodes × draws at which the arithmetic of an evaluation costs as much as its Python
# overhead.
INITIAL_SAMPLE_WORK = 2**17
# Memory limits, in array elements.
MAX_LATTICE_SIZE, MAX_VALUES_PER_SET = 2**14, 2**21
MAX_BATCH_VALUES = 2**17  # in the largest array of a batch, so that it fits the CPU cache
# The cache limit for a group's rows × lattice points × draws, an array that has six copies.
MAX_BATCH_LATTICE_VALUES = 2**13
MIN_BATCH_SIZE = 32  # takes priority over the cache limits, for SIMD and less Python overhead
MAX_CACHED_VALUES = 1.5e7  # further sets are regenerated from their seeds
MAX_DIAGNOSTIC_LOG_WEIGHTS = 4e6


@dataclass
class SimulatedLikelihood(MarginalLikelihood):
    """A likelihood on fixed draws, with one of `seeds` for each set of `set_size` draws.

    Within a draw, a rule of `lattice_size` points integrates out each group.
    """

    problem: ContinuousLatent
    seeds: Array
    set_size: int
    lattice_size: int
    cached_draws: dict[int, BaseDraws] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def generate_base_draw_set(self, rng: np.random.Generator) -> BaseDraws:
        """Generate one set of `set_size` standard draws."""

    @abstractmethod
    def compute_weight_diagnostics(self, evaluation: SimulatedEvaluation) -> WeightDiagnostics: ...

    def at(
        self, theta: Array, scales: Array, warm_start: SimulatedEvaluation | None = None
    ) -> SimulatedEvaluation:
        proposal = self.problem.laplace(
            theta, warm_start.proposal if warm_start else None
        ).with_missed_modes_added()
        return SimulatedEvaluation(self, proposal, scales, True)

    def compute_loglik(self, theta: Array) -> float:
        return SimulatedEvaluation(
            self, self.problem.laplace(theta).with_missed_modes_added(), np.ones(len(theta)), False
        ).value

    @property
    def min_set_count(self) -> int:
        """The minimum number of sets, from the effective number of blocks.

        A block's error grows with its size, so a large block among small ones counts as the only
        one.
        """
        sizes = self.problem.sampled_scalar_blocks.sizes.astype(float)
        block_count = (sizes**2).sum() ** 2 / (sizes**4).sum() if sizes.any() else len(sizes)
        return min(MAX_SET_COUNT, max(MIN_SET_COUNT, TARGET_TOTAL_SET_COUNT // round(block_count)))

    def with_new_seeds(self, set_count: float, rng: np.random.Generator, **changes: int) -> Self:
        """Return a copy with `set_count` new seeds, at least `min_set_count`, and `changes`."""
        seeds = rng.integers(2**63, size=max(self.min_set_count, int(set_count)))
        return replace(self, seeds=seeds, cached_draws={}, **changes)  # type: ignore[arg-type]

    def with_thinned_sample(self) -> Self:
        count = max(MIN_SET_COUNT, len(self.seeds) // THINNING_FACTOR)
        return (
            self
            if count >= len(self.seeds)
            else replace(self, seeds=self.seeds[:count], cached_draws={})
        )

    def is_lattice_within_memory_limits(self, size: int) -> bool:
        """Return whether a lattice of `size` points is within the memory limits."""
        group_count = self.problem.integrated_shape[0]
        return (
            size <= MAX_LATTICE_SIZE
            and size * self.problem.rows / group_count <= MAX_VALUES_PER_SET
        )

    def build_draws_with_shifted_lattices(
        self, values: Array, log_density: Array, rng: np.random.Generator
    ) -> BaseDraws:
        """Return `values` as base draws, with an independent lattice shift per group and draw."""
        groups, dimension = self.problem.integrated_shape
        shifts = rng.random((groups, values.shape[1], dimension)).transpose(0, 2, 1).copy()
        return BaseDraws(
            values, log_density, build_korobov_lattice(self.lattice_size, dimension), shifts
        )

    @property
    def batch_size(self) -> int:
        """The number of draws that are weighted at once: a power of two, like `set_size`."""
        problem = self.problem
        row_values = max(problem.rows, problem.scalars.count * len(problem.lower))
        lattice_values = problem.max_group_size * self.lattice_size
        limit = max(
            min(MAX_BATCH_VALUES // row_values, MAX_BATCH_LATTICE_VALUES // lattice_values),
            MIN_BATCH_SIZE,
        )
        return 2 ** max(
            min(limit, MAX_VALUES_PER_SET // max(row_values, lattice_values)).bit_length() - 1, 0
        )

    def iter_draw_batches(self) -> Iterator[BaseDraws]:
        """Yield all draws in order. A batch contains complete sets, or an equal part of one set."""
        batch_size = self.batch_size
        sets_per_batch = max(1, batch_size // self.set_size)
        values_per_set = self.set_size * len(self.problem.scalars.group_indices)
        for start in range(0, len(self.seeds), sets_per_batch):
            if (draws := self.cached_draws.get(start)) is None:
                seeds = self.seeds[start : start + sets_per_batch]
                draws = BaseDraws.concatenate_draws(
                    [self.generate_base_draw_set(np.random.default_rng(seed)) for seed in seeds]
                )
                if (start + sets_per_batch) * values_per_set <= MAX_CACHED_VALUES:
                    self.cached_draws[start] = draws
            yield from draws.iter_batches(batch_size)


def choose_initial_sample_size(unit_cost: int, min_size: int, max_size: int) -> int:
    """Return the largest power of two within `INITIAL_SAMPLE_WORK`, clipped to the size limits."""
    return min(max(2 ** (INITIAL_SAMPLE_WORK // unit_cost).bit_length() // 2, min_size), max_size)


def _pool_log_weights_and_scores(
    log_weights: Array, scores: Array, draws_per_pool: int
) -> tuple[Array, Array]:
    """Return the log total weight and the weighted mean score of each `draws_per_pool` draws."""
    if draws_per_pool == 1:
        return log_weights, scores
    weights, log_totals = compute_weights_and_log_total(
        log_weights.reshape(len(log_weights), -1, draws_per_pool)
    )
    runs = scores.reshape(*scores.shape[:2], *weights.shape[1:])
    return log_totals, np.einsum("bprk,brk->bpr", runs, weights)


class SimulatedEvaluation(FiniteDifferenceEvaluation):
    """ℓ̂ at the θ of `proposal`, with an analytic score and diagnostics only if `with_score`."""

    def __init__(
        self, likelihood: SimulatedLikelihood, proposal: Proposal, scales: Array, with_score: bool
    ) -> None:
        self.likelihood, self.proposal = likelihood, proposal
        self.theta, self.scales = proposal.theta, scales
        self.warning, self.is_multimodal = proposal.coverage_warning, proposal.is_multimodal
        self.log_weights: list[Array] = []  # of the first batches, for the diagnostics
        self.lattice_ess: Array | float = 0.0  # of each group, summed over the draws
        run_size, pooled = min(likelihood.set_size, likelihood.batch_size), []
        for draws in likelihood.iter_draw_batches():
            batch = proposal.compute_log_weights_scores_and_ess(draws, with_score)
            pooled.append(_pool_log_weights_and_scores(batch.log_weights, batch.scores, run_size))
            if with_score:
                self.lattice_ess += batch.lattice_ess
                if len(self.log_weights) * batch.log_weights.size < MAX_DIAGNOSTIC_LOG_WEIGHTS:
                    self.log_weights.append(batch.log_weights)
        log_totals, scores = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*pooled, strict=True)
        )
        log_totals, self._analytic_set_scores = _pool_log_weights_and_scores(
            log_totals, scores, likelihood.set_size // run_size
        )
        self._set_logliks = log_totals - math.log(likelihood.set_size)  # log L_br
        self._set_weights, block_totals = compute_weights_and_log_total(self._set_logliks)  # p_br
        self.block_logliks = block_totals - math.log(len(likelihood.seeds))
        self.value = float(self.block_logliks.sum())
        self.analytic_score = np.einsum("bps,bs->p", self._analytic_set_scores, self._set_weights)

    def approximate_information(self) -> Array | None:
        return self.proposal.compute_average_information(self.gradient)

    def evaluate_perturbed(self, theta: Array, with_score: bool) -> SimulatedEvaluation:
        return SimulatedEvaluation(
            self.likelihood, self.proposal.build_perturbed_proposal(theta), self.scales, with_score
        )

    @cached_property
    def _scores_by_block_and_set(self) -> Array:
        """g_br, with shape (blocks, parameters, sets)."""
        slopes = []
        for delta in self.build_nonanalytic_step_vectors():
            proposal = self.proposal.build_proposal_for_weight_difference(self.theta + delta)
            perturbed = SimulatedEvaluation(self.likelihood, proposal, self.scales, False)
            slopes.append((perturbed._set_logliks - self._set_logliks) / delta.sum())
        return np.concatenate(
            [self._analytic_set_scores, *(slope[:, None] for slope in slopes)], axis=1
        )

    @cached_property
    def gradient(self) -> Array:
        return np.einsum("bps,bs->p", self._scores_by_block_and_set, self._set_weights)

    @property
    def _bessel_correction(self) -> float:
        """R / (R − 1)."""
        return 1 + 1 / max(len(self.likelihood.seeds) - 1, 1)

    @property
    def gradient_covariance(self) -> Array:
        scores, weights = self._scores_by_block_and_set, self._set_weights[:, None, :]
        centred = scores - (scores * weights).sum(axis=2, keepdims=True)
        return sum_outer_products(centred * weights) * self._bessel_correction

    @property
    def value_mcse(self) -> float:
        excess = self._set_weights - 1 / len(self.likelihood.seeds)
        return math.sqrt((excess**2).sum() * self._bessel_correction)

    def compute_difference_mcse(self, other: SimulatedEvaluation) -> float:
        return math.sqrt(
            ((self._set_weights - other._set_weights) ** 2).sum() * self._bessel_correction
        )

    @cached_property
    def weight_diagnostics(self) -> WeightDiagnostics:
        return self.likelihood.compute_weight_diagnostics(self)
