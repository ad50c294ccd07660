"""The filter's interface to a model, and the adaptation of the grid's width and step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.grid_filter import recursion
from latentmc.numerics.kernels import kernel, specialise_kernel

# Each limit approximates the resulting error in the log-likelihood, summed over all times.
MAX_EDGE_MASS = 1e-4  # the smoothed mass on the outermost nodes
# See `GridSmoother.discretisation_error`, which is conservative since errors of both signs cancel.
MAX_DISCRETISATION_ERROR = 1e-3
# For longer series that limit grows as √times, which keeps its effect constant in standard errors.
LONG_SERIES_LENGTH = 10_000
GRID_REDUCTION_THRESHOLD = 1e-3  # an error this far below its limit shrinks the next θ's grid
GRID_GROWTH_FACTOR = 2**0.5


class CoarseGridError(FloatingPointError):
    """Negative interpolation weights outweigh the positive weights on this grid."""


class FilterGrid(NamedTuple):
    """Equally spaced nodes, in the units of the Laplace approximation at each time."""

    step: float = 0.5
    half_width: float = 7.75
    # Multiplies the node limit, so that any permitted grid can be checked against a finer grid.
    node_limit_factor: float = 1.0

    def refine_and_widen(self) -> FilterGrid:
        """Return a finer and wider grid. A wide grid implies heavy tails, so it is widened more."""
        return FilterGrid(
            self.step / GRID_GROWTH_FACTOR,
            self.half_width + max(0.55, (self.half_width - 6) / 4),
            2.0,
        )

    def combine_finest_and_widest(self, other: FilterGrid) -> FilterGrid:
        """Return a grid that is at least as fine and as wide as both this grid and `other`."""
        return FilterGrid(
            min(self.step, other.step),
            max(self.half_width, other.half_width),
            other.node_limit_factor,
        )


class GridNodes(NamedTuple):
    """A chain on one grid. At time t the state at node j is centre[t] + scale[t]·x[j]."""

    x: Array
    centre: Array
    scale: Array
    transition_keys: Array  # this and `initial_weights` are defined in `recursion.py`
    initial_weights: Array
    log_constant: float  # the logarithm of the factor divided out of the weights


class TransitionChunk(NamedTuple):
    """The `table` for the transitions out of the times `start_time` to `stop_time` − 1."""

    start_time: int
    stop_time: int
    table: Array
    log_constant: float = 0.0


class StateChain(ABC):
    """The joint density of the data and the states at one θ, with its Laplace approximation."""

    time_count: int
    fill_band: ClassVar[recursion.FillBandKernel]
    max_half_width: ClassVar[float]  # the limit on `FilterGrid.half_width`
    grid_size_hint: ClassVar[str]  # the usual cause of too large a grid, for the error message

    @abstractmethod
    def count_required_and_max_nodes(self, grid: FilterGrid) -> tuple[float, float]:
        """Return the number of nodes per time that `grid` requires, and the maximum allowed."""

    def is_within_node_limit(self, grid: FilterGrid) -> bool:
        node_count, max_node_count = self.count_required_and_max_nodes(grid)
        return node_count <= grid.node_limit_factor * max_node_count

    @abstractmethod
    def build_nodes_and_fill_scaled_emissions(
        self, grid: FilterGrid, emissions: Array
    ) -> GridNodes:
        """Return the nodes of `grid`; fill `emissions` (times, nodes) with the densities gₜ."""

    @abstractmethod
    def iter_transition_chunks(
        self, nodes: GridNodes, backwards: bool
    ) -> Iterable[TransitionChunk]:
        """Yield the transitions in chunks that fit in memory, last chunk first if `backwards`."""

    @abstractmethod
    def draw_paths(self, smoother: GridSmoother, uniforms: Array) -> Array:
        """Return paths (times, draws) by inverting each p(zₜ | zₜ₋₁, y) at `uniforms`."""

    def estimate_extra_discretisation_error(self, smoother: GridSmoother) -> float:
        """Return the discretisation error that the smoothed distributions do not reveal."""
        return 0.0

    @abstractmethod
    def make_warm_start(self, smoother: GridSmoother) -> Any:
        """Return the `warm_start` from which `build_chain` positions the nodes at the next θ."""

    def smooth_on_adaptive_grid(self, grid: FilterGrid) -> GridSmoother:
        """Refine or widen `grid` until both error limits hold, and return the smoother on it."""
        while True:
            try:
                smoother = GridSmoother(self, grid)
                error, edge_mass = smoother.discretisation_error, smoother.edge_mass
                if error <= MAX_DISCRETISATION_ERROR and edge_mass <= MAX_EDGE_MASS:
                    return smoother
                del smoother  # free its large arrays before the next attempt
            except CoarseGridError:
                error, edge_mass = math.inf, 0.0
            # Each error inflates the estimate of the other, so reduce the larger first.
            if error > max(MAX_DISCRETISATION_ERROR, edge_mass):
                grid = grid._replace(step=grid.step / GRID_GROWTH_FACTOR)
            elif grid.half_width < self.max_half_width:
                grid = grid._replace(
                    half_width=min(grid.half_width * GRID_GROWTH_FACTOR, self.max_half_width)
                )
            else:
                raise FloatingPointError(
                    "the state's distribution is too wide for the filter's grid, "
                    f"whose half-width is limited to {self.max_half_width:g} standard deviations"
                )


@dataclass
class GridSmoother:
    """A chain's backward and forward recursions on one grid. The forward recursion runs lazily."""

    chain: StateChain
    grid: FilterGrid
    chain_cache: dict[str, Any] = field(default_factory=dict)  # for use by `chain`

    def __post_init__(self) -> None:
        node_count = self.chain.count_required_and_max_nodes(self.grid)[0]
        if not self.chain.is_within_node_limit(self.grid):
            raise FloatingPointError(
                f"the filter would need {node_count:,.0f} nodes at each time, which exceeds its "
                f"limit; this can occur when {self.chain.grid_size_hint}"
            )
        # The allocator retains a single block, which avoids page faults at every θ.
        self.backward_messages, self._emissions = np.empty(
            (2, self.chain.time_count, math.ceil(node_count))
        )
        self.nodes = nodes = self.chain.build_nodes_and_fill_scaled_emissions(
            self.grid, self._emissions
        )
        log_normalisers = np.empty(self.chain.time_count)
        log_constant = self._run_recursion_and_sum_log_constants(
            recursion.run_backward_recursion, log_normalisers
        )
        self.log_likelihood = float(log_normalisers.sum()) + log_constant + nodes.log_constant
        if np.isnan(log_normalisers).any() and not np.isneginf(log_normalisers).any():
            raise CoarseGridError("the filter's grid is too coarse")
        if not math.isfinite(self.log_likelihood):
            raise FloatingPointError("the likelihood is not finite")

    def _run_recursion_and_sum_log_constants(self, template: Any, *outputs: Array) -> float:
        """Run the recursion `template` over all chunks, and return their total log constant."""
        recursion_kernel = specialise_kernel(template, "fill_band", type(self.chain).fill_band)
        nodes, log_constant = self.nodes, 0.0
        for chunk in self.chain.iter_transition_chunks(
            nodes, template is recursion.run_backward_recursion
        ):
            recursion_kernel(
                chunk.start_time, chunk.stop_time, nodes.transition_keys, chunk.table, nodes.x,
                nodes.initial_weights, self._emissions, self.backward_messages, *outputs,
            )  # fmt: skip
            log_constant += chunk.log_constant
        return log_constant

    @cached_property
    def predicted_weights_and_lag_products(self) -> tuple[Array, Array]:
        """The predicted weights (times, nodes), and E[xₜ₋₁·xₜ] at each time."""
        products = np.empty(self.chain.time_count)
        self._run_recursion_and_sum_log_constants(
            recursion.run_forward_recursion, np.empty(len(self.nodes.x)), products
        )
        if not np.isfinite(products).all():
            raise FloatingPointError("the filter's forward recursion is not finite")
        return self._emissions, products

    @cached_property
    def node_moments_and_errors(self) -> Array:
        """E[x], E[x²], the trapezoid rule's error and the end nodes' mass, as (4, times)."""
        return _compute_node_moments_and_errors(
            self.predicted_weights_and_lag_products[0], self.backward_messages, self.nodes.x
        )

    @property
    def mean(self) -> Array:
        return self.nodes.centre + self.nodes.scale * self.node_moments_and_errors[0]

    @property
    def sd(self) -> Array:
        return np.abs(self.nodes.scale) * np.sqrt(
            np.abs(self.node_moments_and_errors[1] - self.node_moments_and_errors[0] ** 2)
        )

    @property
    def edge_mass(self) -> float:
        return float(self.node_moments_and_errors[3].sum())

    @cached_property
    def discretisation_error(self) -> float:
        """The estimated error due to the step, summed over times and scaled for a long series."""
        total = float(
            self.node_moments_and_errors[2].sum()
        ) + self.chain.estimate_extra_discretisation_error(self)
        return total / math.sqrt(max(1, self.chain.time_count / LONG_SERIES_LENGTH))

    def propose_next_grid(self) -> FilterGrid:
        """Return the initial grid for a nearby θ."""
        coarser = self.discretisation_error < GRID_REDUCTION_THRESHOLD * MAX_DISCRETISATION_ERROR
        narrower = self.edge_mass < GRID_REDUCTION_THRESHOLD**1.5 * MAX_EDGE_MASS
        return FilterGrid(
            self.grid.step * GRID_GROWTH_FACTOR**coarser,
            self.grid.half_width / GRID_GROWTH_FACTOR**narrower,
        )


@kernel
def _compute_node_moments_and_errors(predicted: Array, messages: Array, x: Array) -> Array:
    """Return `GridSmoother.node_moments_and_errors` from `predicted` and `messages`.

    The trapezoid rule's error is the smoothed distribution's Fourier transform at one cycle per
    step. It is extrapolated from a half and a quarter of a cycle, assuming exponential decay.
    """
    moments, last = np.empty((4, len(messages))), len(x) - 1
    for t in range(len(messages)):
        mean, square, a, b, c, d = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        for j in range(len(x)):
            mass = predicted[t, j] * messages[t, j]
            mean, square = mean + mass * x[j], square + mass * x[j] ** 2
            a, b, c, d = b, c, d, a + mass  # the sums over every fourth node
        half, quarter = a - b + c - d, (a - c) ** 2 + (b - d) ** 2
        error = abs(half) * (half**2 / (4 * quarter) if half**2 < 4 * quarter else 1.0)
        edges = abs(predicted[t, 0] * messages[t, 0]) + abs(predicted[t, last] * messages[t, last])
        moments[0, t], moments[1, t], moments[2, t], moments[3, t] = mean, square, error, edges
    return moments


@kernel
def convert_precision_to_rho_and_variance(
    diagonal: Array, subdiagonal: Array
) -> tuple[Array, Array]:
    """Return ρ and q of vₜ = ρₜ·vₜ₋₁ + N(0, qₜ) from its tridiagonal precision matrix.

    `subdiagonal[t]` is entry (t, t − 1). All q > 0 only if the matrix is positive definite.
    """
    rho, q, schur_term = np.empty(len(diagonal)), np.empty(len(diagonal)), 0.0
    for t in range(len(diagonal) - 1, -1, -1):
        q[t] = 1 / (diagonal[t] - schur_term)
        rho[t] = -subdiagonal[t] * q[t]
        schur_term = subdiagonal[t] ** 2 * q[t]
    return rho, q


class ScalarMarkovState(ABC):
    """A problem whose latent values are a scalar Markov state."""

    @abstractmethod
    def build_chain(self, theta: Array, warm_start: Any = None) -> StateChain:
        """Return the chain at `theta`. `warm_start` is from `make_warm_start` at an earlier θ."""

    def build_perturbed_chain(self, theta: Array, warm_start: Any) -> StateChain:
        """Return the chain at `theta` for a finite difference from the θ of `warm_start`."""
        return self.build_chain(theta, warm_start)

    @abstractmethod
    def build_product_chain(self, *factors: tuple[Array, float]) -> StateChain | None:
        """Return the chain of Π f(y, z; θ)^power, or None if its integral is found to diverge.

        Each of `factors` is a θ and its power. The powers sum to 1, as in f(θ)² / f(φ).
        """

    def get_latent_to_state_ratio(self, theta: Array) -> float:
        """Return the ratio of the problem's latent values to the chain's states at `theta`."""
        return 1.0

    def compute_marginal_score(self, theta: Array, smoother: GridSmoother) -> Array | None:
        """Return the log-likelihood's gradient at `theta`, or None to use finite differences."""
        return None

    _smoother_cache: tuple[bytes, Any] = b"", None

    def draw(self, theta: Array, uniforms: Array) -> Array:
        """Map `uniforms` to draws from p(z | y; `theta`). The smoother is cached between chunks."""
        key, smoother = self._smoother_cache
        if key != theta.tobytes():
            with ignore_overflow():
                smoother = self.build_chain(theta).smooth_on_adaptive_grid(
                    FilterGrid().refine_and_widen()
                )
            self._smoother_cache = theta.tobytes(), smoother
        return self.get_latent_to_state_ratio(theta) * smoother.chain.draw_paths(
            smoother, np.ascontiguousarray(uniforms)
        )
