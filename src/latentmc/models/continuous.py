"""Models whose latent values are real numbers, with a normal approximation given the data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI
from latentmc.progress import exclude_from_timing


class Grouping:
    """An assignment of rows to `count` groups, with fast sums by group."""

    def __init__(self, group_indices: Array, count: int) -> None:
        with exclude_from_timing():
            from scipy.sparse import csr_array  # planning does not load scipy.sparse

        self.group_indices, self.count = group_indices, count
        self.sizes = np.bincount(group_indices, minlength=count)
        self._is_identity = np.array_equal(group_indices, np.arange(count))
        self._sort_order = np.argsort(group_indices, kind="stable")
        self._group_starts = np.append(0, self.sizes.cumsum())
        self._indicator_matrix = csr_array(
            (np.ones(len(group_indices)), self._sort_order, self._group_starts),
            (count, len(group_indices)),
        )

    def sum_by_group(self, values: Array, weights: Array | None = None) -> Array:
        """Sum the rows of `values` within each group, multiplied by `weights` if given."""
        if weights is None and self._is_identity:
            return values.astype(float)
        if weights is None and values.ndim == 1:  # avoids the overhead of a sparse product
            return np.bincount(self.group_indices, values, self.count).astype(float, copy=False)
        if weights is not None and self.count == 1:
            return (weights @ values)[None]
        matrix = self._indicator_matrix
        if weights is not None:
            matrix = type(matrix)(
                (weights[self._sort_order], matrix.indices, matrix.indptr), matrix.shape
            )
        return matrix @ values

    @cached_property
    def within_group_indices(self) -> Array:
        """The index of each row within its group."""
        return np.argsort(self._sort_order) - self._group_starts[self.group_indices]


class BaseDraws(NamedTuple):
    """Draws before a proposal transforms them: approximately N(0, 1), with heavier tails."""

    values: Array  # (scalars, draws)
    log_density: Array  # (blocks, draws)
    lattice_points: Array  # a lattice in the unit cube, for the groups that are integrated out
    lattice_shifts: Array  # (groups, dimension, draws) uniforms that randomise the lattice

    @classmethod
    def concatenate_draws(cls, batches: list[BaseDraws]) -> BaseDraws:
        values, log_density, lattices, shifts = zip(*batches, strict=True)
        return cls(np.hstack(values), np.hstack(log_density), lattices[0], np.dstack(shifts))

    def iter_batches(self, batch_size: int) -> Iterator[BaseDraws]:
        for first in range(0, self.values.shape[1], batch_size):
            batch = slice(first, first + batch_size)
            shifts = np.ascontiguousarray(self.lattice_shifts[..., batch])
            yield BaseDraws(
                self.values[:, batch], self.log_density[:, batch], self.lattice_points, shifts
            )


class WeightedBatch(NamedTuple):
    """The importance weights of a batch of draws at one θ."""

    log_weights: Array  # (blocks, draws); the mean weight estimates the block's likelihood
    scores: Array  # (blocks, parameters, draws) derivatives of the log weights, where available
    lattice_ess: Array  # of the lattice in each integrated group, summed over the draws


class Proposal(ABC):
    """A normal approximation to p(z | y; θ), as a map from base values to latent values."""

    problem: ContinuousLatent
    theta: Array
    log_jacobian: Array  # the log determinant of that map in each block
    coverage_warning = ""  # why the proposal may miss much of p(z | y; θ); otherwise empty
    is_multimodal = False  # if so, the weights oscillate in θ and their curvature is noisy

    @abstractmethod
    def latent(self, base_values: Array) -> Array:
        """Map `base_values` (scalars, draws) to latent values of the same shape."""

    def build_perturbed_proposal(self, theta: Array) -> Proposal:
        """Return the proposal at a nearby `theta`, for use in a finite difference."""
        return self.problem.laplace(theta, self)

    def build_proposal_for_weight_difference(self, theta: Array) -> Proposal:
        """Return the proposal at a nearby `theta`, for a first difference of the weights only."""
        return self.build_perturbed_proposal(theta)

    def with_missed_modes_added(self) -> Proposal:
        """Return a proposal that adds any modes missed so far. It need not be smooth in θ."""
        return self

    # A multimodal proposal maps each base value to several latent values, and overrides these.
    def compute_log_target_density(self, base_values: Array) -> Array:
        """Return the log density that the model implies for `base_values`, as (blocks, draws)."""
        return self.log_ratio(self.latent(base_values))

    def transform_base_draws_to_latent(self, base_values: Array, rng: np.random.Generator) -> Array:
        """Map `base_values` that follow the target density to draws from p(z | y; θ)."""
        return self.latent(base_values)

    def compute_latent_and_log_target_density(
        self, base_values: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the latent draws and the log target density of `base_values`."""
        latent = self.latent(base_values)
        return latent, self.log_ratio(latent)

    def log_ratio(self, latent: Array) -> Array:
        """Return log f(y, `latent`; θ) as a density of the base values, as (blocks, draws)."""
        return self.problem.block_log_density(self.theta, latent) + self.log_jacobian[:, None]

    def compute_log_weights_scores_and_ess(
        self, draws: BaseDraws, with_derivatives: bool
    ) -> WeightedBatch:
        """Return the log weights of `draws`. The default gives no derivatives."""
        log_weights = self.compute_log_target_density(draws.values) - draws.log_density
        blocks, draw_count = log_weights.shape
        return WeightedBatch(log_weights, np.empty((blocks, 0, draw_count)), np.empty(0))

    def compute_log_weights_means_and_squares(
        self, draws: BaseDraws, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return each draw's log weights, and the reported values' mean and mean square."""
        latent, log_densities = self.compute_latent_and_log_target_density(draws.values, rng)
        reported = self.problem.to_reported_latent(latent)
        return log_densities - draws.log_density, reported, reported**2

    @property
    def total_log_target_at_mode(self) -> float:
        """The log weight at the modes: the Laplace approximation, up to a constant."""
        origin = np.zeros((len(self.problem.scalars.group_indices), 1))
        return float(self.compute_log_target_density(origin).sum())

    def compute_laplace_block_logliks(self) -> Array:
        """Return log f(y, ẑ; θ) − log q(ẑ) by block, where ẑ is the mode of the proposal q."""
        blocks = self.problem.scalars
        mode = self.latent(np.zeros((len(blocks.group_indices), 1)))
        return self.log_ratio(mode)[:, 0] + blocks.sizes * LOG_SQRT_2PI

    def compute_analytic_laplace_score_entries(self) -> Array:
        """Return the Laplace log-likelihood's gradient in the leading parameters that have one."""
        return np.empty(0)

    def compute_average_information(self, gradient: Array) -> Array | None:
        """Return a cheap approximation to the observed information, or None if there is none."""
        return None

    def compute_mean_log_weight_base_gradient(self, draws: BaseDraws) -> Array:
        """Return the mean gradient of the log weights in the base values, or 0 if unavailable."""
        return np.zeros(len(draws.values))


class ContinuousLatent(Problem):
    """A problem whose latent values are (scalars, draws), and whose density has all constants."""

    scalars: Grouping  # the independent blocks, which `single_block_problem` does not merge
    analytic_score_count = 0  # how many leading parameters have an exact complete-data score
    is_laplace_exact = False  # whether the approximation equals the conditional distribution
    integrated_shape = (0, 0)  # the count and dimension of groups that the weights integrate out
    max_group_size = 1  # the row count of the largest integrated group
    proposal_df: float | None = None  # the t proposal's degrees of freedom; None for the default
    rows: int  # the number of terms in the log density

    @abstractmethod
    def block_log_density(self, theta: Array, latent: Array) -> Array:
        """Return log f(y, `latent`; `theta`) for each block of `scalars`, as (blocks, draws)."""

    @abstractmethod
    def laplace(self, theta: Array, warm_start: Any = None) -> Proposal:
        """Return the proposal centred at the mode of p(z | y; `theta`), scaled by its curvature.

        `warm_start` is a proposal at another θ, from which the search for the mode starts.
        """

    @abstractmethod
    def latent_labels(self) -> list[tuple[str, str, str]]:
        """Return the term, the level and the effect of each reported latent value."""

    def to_reported_latent(self, latent: Array) -> Array:
        return latent

    @property
    def reported_block_indices(self) -> Array:
        """The block of each reported latent value."""
        return self.scalars.group_indices

    @property
    def sampled_scalar_blocks(self) -> Grouping:
        """The blocks of the scalars that are still sampled after groups are integrated out."""
        return self.scalars

    def compute_analytic_score_entries(self, theta: Array, latent: Array) -> Array:
        """Return the score of the first `analytic_score_count` parameters, shaped like `score`."""
        return self.score(theta, latent)[:, : self.analytic_score_count]

    @property
    def coordinates(self) -> Array:
        return self.scalars.within_group_indices

    @property
    def cost_per_draw(self) -> int:
        return self.rows + 8 * len(self.scalars.group_indices)

    def sum_blocks_if_joint(self, values: Array) -> Array:
        """Sum `values` over the independent blocks if this is a `single_block_problem`."""
        return values if len(values) == self.blocks else values.sum(axis=0, keepdims=True)

    def log_density(self, theta: Array, latent: Array) -> Array:
        return self.sum_blocks_if_joint(self.block_log_density(theta, latent))


class LogConcaveProblem(ContinuousLatent):
    """A problem with a normal prior, and row log densities concave in a linear predictor."""

    @abstractmethod
    def build_rejection_envelope(self, laplace: Any) -> Proposal:
        """Return the prior shifted to the mode of `laplace`, where by concavity f over it peaks."""

    @abstractmethod
    def refit_proposal_by_least_squares(self, approximation: Any, base_values: Array) -> Proposal:
        """Refit `approximation`, with least-squares row quadratics over `base_values`."""
