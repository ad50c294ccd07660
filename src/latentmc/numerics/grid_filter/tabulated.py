"""A chain that is defined only by its log densities, with transitions tabulated between nodes.

Laplace's approximation, from finite differences, sets the step: a fraction of the state's standard
deviation given its neighbours. The grid has one of two layouts.

- Shared: all times have the same nodes, over the range of the states both with and without the
  data. No mode is then missed, and a transition without covariates is tabulated once.
- Centred: if a shared grid would be too large, each time's nodes are centred at its mode.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_banded

from latentmc.numerics import Array, compute_scaled_exp_and_log_max
from latentmc.numerics.grid_filter.chain import (
    FilterGrid,
    GridNodes,
    GridSmoother,
    StateChain,
    TransitionChunk,
    convert_precision_to_rho_and_variance,
)
from latentmc.numerics.grid_filter.recursion import compute_quantile_as_node_index
from latentmc.numerics.kernels import kernel
from latentmc.numerics.newton import backtrack_block_steps_in_place

STENCIL = 0.2 * np.array([-1.0, 0.0, 1.0])  # in SDs; wide, to tolerate non-differentiable points
MAX_NEWTON_STEPS = 100
MODE_TOLERANCE = 0.05  # in standard deviations
NODE_SPACING_FACTOR = 1.5  # a step of 0.5 is then ¾ SD, with an error of 10⁻¹⁵ for a normal density
MAX_NODE_COUNT = 1500
MAX_ENTRY_COUNT = 1.2e7  # nodes × times; two such arrays are stored
MAX_DENSITY_EVALUATIONS = 5e7  # per pass, about half a second
MIN_NODE_LIMIT = 160  # nodes, regardless of MAX_DENSITY_EVALUATIONS
ENTRIES_PER_CHUNK = 2**18  # densities in memory at once
NEGLIGIBLE_EVALUATION_COUNT = 3e6  # this many densities take negligible time
RELATIVE_RECURSION_COST = 1 / 30  # a transition's cost in the recursion / its density's in NumPy
MAX_LOG_DENSITY_RANGE = 200.0  # a shared grid would lose a mode this far below the other times'
PROBE_COUNT = 256  # times, and states, at which the observation density is tested for multimodality


@dataclass
class StateSpaceDensities:
    """A model's log densities, as functions of row indices and arrays of states.

    The first axis of each array of states matches the rows, or has length 1.
    """

    log_initial: Callable[[Array, Array], Array]
    log_transition: Callable[[Array, Array, Array], Array]  # of zₜ given zₜ₋₁, in that order
    log_observation: Callable[[Array, Array], Array]
    series_indices: Array  # the series of each time: 0, 1, …, non-decreasing
    observed_times: Array  # the times whose observation is not missing

    def __post_init__(self) -> None:
        starts = np.diff(self.series_indices, prepend=-1) > 0
        self.start_times, self.transition_times = np.flatnonzero(starts), np.flatnonzero(~starts)

    def sum_initial_and_observation_log_density(self, z: Array) -> Array:
        """Return the initial and observation log densities at `z`, as (times, points)."""
        log_f = np.zeros((len(self.series_indices), z.shape[1]))
        for rows, density in [
            (self.observed_times, self.log_observation),
            (self.start_times, self.log_initial),
        ]:
            if len(rows):
                log_f[rows] += density(rows, z[rows] if len(z) > 1 else z)
        return log_f

    def compute_log_density_by_time(self, z: Array) -> Array:
        """Return each time's term of the log density of the paths `z` (times, paths)."""
        log_f = self.sum_initial_and_observation_log_density(z)
        log_f[self.transition_times] += self.log_transition(
            self.transition_times, z[self.transition_times], z[self.transition_times - 1]
        )
        return log_f


class NormalChainApproximation(NamedTuple):
    """Laplace's approximation: z = mode + δ, with δₜ = ρₜ·δₜ₋₁ + N(0, qₜ)."""

    mode: Array
    rho: Array
    q: Array
    conditional_sd: Array  # the standard deviation of a state given its neighbours
    transition_slopes: Array  # (2, times): of the transition to t at the mode, in zₜ and in zₜ₋₁

    def apply_ar1_recursion(
        self, innovations: Array, power: int = 1, backwards: bool = False
    ) -> Array:
        """Return δ for `innovations`. With `power` 2, propagate their variances instead.

        If `backwards`, apply the transposed recursion.
        """
        band = np.array([np.ones(len(self.q)), -(np.roll(self.rho, -1) ** power)])
        if backwards:
            return solve_banded((0, 1), [np.roll(band[1], 1), band[0]], innovations)
        return solve_banded((1, 0), band, innovations)

    @property
    def sd(self) -> Array:
        return np.sqrt(self.apply_ar1_recursion(self.q, 2))


def _compute_normal_chain_and_gradient(
    densities: StateSpaceDensities, z: Array, scale: Array
) -> tuple[NormalChainApproximation, Array]:
    """Return the approximation and the gradient at `z`, making each term's curvature positive."""
    times, h, points = densities.transition_times, STENCIL[2], z[:, None] + scale[:, None] * STENCIL
    single = densities.sum_initial_and_observation_log_density(points)
    pair = densities.log_transition(times, points[times, :, None], points[times - 1, None, :])
    slopes, coupling = np.zeros((2, len(z))), np.zeros(len(z))
    slopes[0, times] = (pair[:, 2, 1] - pair[:, 0, 1]) / (2 * h * scale[times])
    slopes[1, times] = (pair[:, 1, 2] - pair[:, 1, 0]) / (2 * h * scale[times - 1])
    gradient = (single[:, 2] - single[:, 0]) / (2 * h * scale) + slopes[0] + np.roll(slopes[1], -1)
    a, c = (np.diff(profile, 2)[:, 0] / h**2 for profile in (pair[:, :, 1], pair[:, 1, :]))
    b = (pair[:, 2, 2] - pair[:, 2, 0] - pair[:, 0, 2] + pair[:, 0, 0]) / (4 * h**2)
    # The matrix absolute value of H = [[a, b], [b, c]] is (H² + |det H|·I) / norm.
    determinant = np.abs(a * c - b * b)
    norm = np.sqrt(a * a + 2 * b * b + c * c + 2 * determinant) + 1e-300
    diagonal = np.abs(np.diff(single, 2)[:, 0]) / h**2 + 1e-10
    diagonal[times] += (a * a + b * b + determinant) / norm
    diagonal[times - 1] += (c * c + b * b + determinant) / norm
    coupling[times] = b * (a + c) / norm / (scale[times] * scale[times - 1])
    rho, q = convert_precision_to_rho_and_variance(diagonal / scale**2, coupling)
    return NormalChainApproximation(z, rho, q, scale / np.sqrt(diagonal), slopes), gradient


def fit_laplace_approximation(
    densities: StateSpaceDensities, z: Array, scale: Array, tolerance: float = MODE_TOLERANCE
) -> NormalChainApproximation:
    """Run Newton's method from `z`, with step halving per series and a stencil of width `scale`.

    Return the last valid approximation, even if it has not converged.
    """

    def sum_by_series(path: Array) -> tuple[Array]:
        return (
            np.bincount(
                densities.series_indices, densities.compute_log_density_by_time(path[:, None])[:, 0]
            ),
        )

    if not np.isfinite(log_densities := sum_by_series(z)[0]).all():
        raise FloatingPointError("the log density is not finite at the start of the mode search")
    result = None
    for _ in range(MAX_NEWTON_STEPS):
        normal, gradient = _compute_normal_chain_and_gradient(densities, z, scale)
        not_finite = ~np.isfinite(gradient + normal.conditional_sd)
        if not_finite.any() or not (normal.q > 0).all():  # the stencil is too wide
            scale = np.where(not_finite | ~not_finite.any(), scale / 10, scale)
            continue
        result = normal
        innovations = normal.q * normal.apply_ar1_recursion(gradient, backwards=True)
        step = normal.apply_ar1_recursion(innovations)
        scale_factor = (normal.conditional_sd / scale).clip(0.01, 10)
        distance = np.abs(step / normal.sd).max()
        if max(distance, np.abs(np.log(scale_factor)).max()) < tolerance:
            break
        if distance > MODE_TOLERANCE:
            min_values = log_densities - 1e-10 * np.abs(log_densities)
            trial, accepted = backtrack_block_steps_in_place(
                sum_by_series, min_values, z, step, densities.series_indices, 40
            )
        else:  # a short step skips the line search, so that the result is a smooth function of θ
            trial, accepted = sum_by_series(z + step), True
        if accepted:
            z, (log_densities,) = z + step, trial
        scale = scale * scale_factor
    if result is None:
        raise FloatingPointError("the mode of the latent values was not found")
    return result


@kernel
def _fill_band_and_get_bandwidth(key: float, table: Array, x: Array, band: Array) -> int:
    """Fill `band` from the matrix `table[key]`, and return its bandwidth."""
    matrix, size, bandwidth = table[int(key)], len(x), 0
    for i in range(size):
        for j in range(size):
            if matrix[i, j] > 0:
                bandwidth = max(bandwidth, abs(j - i))
    for d in range(2 * bandwidth + 1):
        for i in range(max(0, bandwidth - d), min(size, size + bandwidth - d)):
            band[(1 + d) * size + i] = matrix[i, i + d - bandwidth]
    return bandwidth


class TabulatedChain(StateChain):
    fill_band = _fill_band_and_get_bandwidth
    max_half_width = 250.0  # heavy tails decay over many standard deviations
    grid_size_hint = "the state's noise is near 0 or a density is discontinuous"

    def __init__(self, densities: StateSpaceDensities, normal: NormalChainApproximation) -> None:
        self.densities, self.normal, self.time_count = densities, normal, len(normal.q)
        self.path = normal.mode  # the start of the next mode search

    def make_warm_start(self, smoother: GridSmoother) -> Self:
        """Return this chain; on a shared grid, first set `path` to the smoothed marginal modes.

        Newton's method may have converged to an inferior local mode.
        """
        if self.normals_covered_by_shared_grid:
            indices = (
                smoother.predicted_weights_and_lag_products[0] * smoother.backward_messages
            ).argmax(1)
            self.path = smoother.nodes.centre + smoother.nodes.scale * smoother.nodes.x[indices]
        return self

    @cached_property
    def is_time_homogeneous(self) -> bool:
        """Whether the transition is free of covariates, as the shape of its result indicates."""
        z = self.normal.mode[:1, None]
        return len(self.densities.log_transition(self.densities.transition_times, z, z)) == 1

    @cached_property
    def normals_covered_by_shared_grid(self) -> list[NormalChainApproximation]:
        """The approximations that a shared grid must cover, at any step; empty if it is centred."""
        densities, normal, grid = self.densities, self.normal, FilterGrid()
        unobserved = replace(densities, observed_times=densities.observed_times[:0])
        candidates = [
            normal,
            fit_laplace_approximation(unobserved, normal.mode, normal.conditional_sd),
        ]
        z = np.linspace(*_compute_state_range(candidates, grid), PROBE_COUNT)
        log_observations = densities.log_observation(
            densities.observed_times[:: 1 + self.time_count // PROBE_COUNT], z[None]
        )
        if _is_multimodal(log_observations):
            return candidates
        if _has_convex_region(log_observations) and _has_convex_region(
            self._evaluate_first_log_transition(z)
        ):
            return [normal, self._centre_at_observation_modes(z)]
        if (
            np.ptp(densities.compute_log_density_by_time(normal.mode[:, None]))
            > MAX_LOG_DENSITY_RANGE
        ):
            return []
        max_cost = max(
            self._count_nodes_of_centred_grid(grid) ** 2,
            NEGLIGIBLE_EVALUATION_COUNT / self.time_count,
        )
        for normals in (candidates, [normal]):
            count = self._count_nodes_of_shared_grid(grid, normals)
            cost = count**2 * (
                RELATIVE_RECURSION_COST + 1 / self.time_count if self.is_time_homogeneous else 1
            )
            if cost <= max_cost and count <= MAX_NODE_COUNT / 3:  # allows refinement
                return normals
        return []

    def _evaluate_first_log_transition(self, z: Array) -> Array:
        row = self.densities.transition_times[:1]
        return self.densities.log_transition(row, z[None], self.normal.mode[row - 1, None])

    def _centre_at_observation_modes(self, z: Array) -> NormalChainApproximation:
        """Return `normal` centred at each observation density's mode among the states `z`.

        If both densities have heavy tails, a jump of the state to an outlier is a second mode.
        """
        rows, mode = self.densities.observed_times, self.normal.mode.copy()
        peaks = self.densities.log_observation(rows, z[None]).argmax(axis=1)
        mode[rows] = np.where((peaks > 0) & (peaks < len(z) - 1), z[peaks], mode[rows])
        return self.normal._replace(mode=mode)

    def _count_nodes_of_shared_grid(
        self, grid: FilterGrid, normals: list[NormalChainApproximation]
    ) -> float:
        # If the step under-resolves a few narrow states, the error checks refine it.
        sd = self.normal.conditional_sd
        step = NODE_SPACING_FACTOR * grid.step * min(float(np.median(sd)), 2.5 * sd.min())
        return np.ptp(_compute_state_range(normals, grid)) / step

    def _count_nodes_of_centred_grid(self, grid: FilterGrid) -> float:
        return (
            2
            * grid.half_width
            / (NODE_SPACING_FACTOR * grid.step)
            * (self.normal.sd / self.normal.conditional_sd).max()
        )

    @property
    def _has_single_table(self) -> bool:
        return bool(self.normals_covered_by_shared_grid) and self.is_time_homogeneous

    def _count_times_per_chunk(self, node_count: int) -> int:
        """Return the number of times that one transition table covers."""
        return self.time_count if self._has_single_table else 1 + ENTRIES_PER_CHUNK // node_count**2

    def count_required_and_max_nodes(self, grid: FilterGrid) -> tuple[float, float]:
        cost = RELATIVE_RECURSION_COST if self._has_single_table else 1
        limit = math.sqrt(max(MAX_DENSITY_EVALUATIONS / self.time_count, MIN_NODE_LIMIT**2) / cost)
        max_count = min(MAX_NODE_COUNT, MAX_ENTRY_COUNT / self.time_count, limit)
        if self.normals_covered_by_shared_grid:
            return self._count_nodes_of_shared_grid(
                grid, self.normals_covered_by_shared_grid
            ) + 1, max_count
        return self._count_nodes_of_centred_grid(grid) + 1, max_count

    def build_nodes_and_fill_scaled_emissions(
        self, grid: FilterGrid, emissions: Array
    ) -> GridNodes:
        normal, (time_count, node_count) = self.normal, emissions.shape
        centre, width = normal.mode, 2 * grid.half_width * normal.sd
        if self.normals_covered_by_shared_grid:
            low, high = _compute_state_range(self.normals_covered_by_shared_grid, grid)
            centre, width = np.full(time_count, (low + high) / 2), np.full(time_count, high - low)
        x, scale = np.arange(node_count) - (node_count - 1) / 2, width / (node_count - 1)
        keys = (
            (np.arange(time_count) - 1.0)
            % self._count_times_per_chunk(node_count)
            * (not self._has_single_table)
        )
        keys[self.densities.start_times] = -1
        nodes = GridNodes(x, centre, scale, keys, np.ones(node_count), 0.0)
        log_f = self.densities.sum_initial_and_observation_log_density(
            self._compute_states_at_nodes(nodes, np.arange(time_count))
        )
        if not self.normals_covered_by_shared_grid:
            log_f += (
                (normal.transition_slopes[0] + np.roll(normal.transition_slopes[1], -1)) * scale
            )[:, None] * x
        emissions[:], peaks = _compute_scaled_densities_and_log_max(log_f)
        return nodes._replace(log_constant=peaks.sum() + np.log(scale).sum())

    def _compute_states_at_nodes(self, nodes: GridNodes, rows: Array) -> Array:
        rows = rows[:1] if self.normals_covered_by_shared_grid else rows
        return nodes.centre[rows, None] + nodes.scale[rows, None] * nodes.x

    def iter_transition_chunks(
        self, nodes: GridNodes, backwards: bool
    ) -> Iterator[TransitionChunk]:
        """Yield transition tables. On a centred grid, their slopes at the mode are in `emissions`.

        The slopes cancel in `emissions`, whereas each alone could overflow at a θ that fits badly.
        """
        count, chunk_size = len(nodes.x), self._count_times_per_chunk(len(nodes.x))
        for start in range(0, self.time_count, chunk_size)[:: -1 if backwards else 1]:
            stop = min(start + chunk_size, self.time_count)
            rows = start + 1 + np.flatnonzero(nodes.transition_keys[start + 1 : stop + 1] >= 0)
            if not len(rows):
                yield TransitionChunk(start, stop, np.empty((0, count, count)))
                continue
            z, previous_z = (self._compute_states_at_nodes(nodes, t) for t in (rows, rows - 1))
            log_f = self.densities.log_transition(rows, z[:, None, :], previous_z[:, :, None])
            if not self.normals_covered_by_shared_grid:
                tilts = self.normal.transition_slopes[:, rows] * nodes.scale[[rows, rows - 1]]
                log_f = log_f - tilts[0, :, None, None] * nodes.x
                log_f -= tilts[1, :, None, None] * nodes.x[:, None]
            weights, peaks = _compute_scaled_densities_and_log_max(log_f)
            keys = nodes.transition_keys[rows[: len(weights)]].astype(int)
            table = np.empty((keys[-1] + 1, count, count))
            table[keys] = weights
            yield TransitionChunk(start, stop, table, peaks.mean() * len(rows))

    def draw_paths(self, smoother: GridSmoother, uniforms: Array) -> Array:
        densities, nodes, paths = self.densities, smoother.nodes, np.empty(uniforms.shape)
        log_messages = np.log(np.maximum(smoother.backward_messages, np.finfo(float).tiny))
        if not self.normals_covered_by_shared_grid:
            log_messages -= (self.normal.transition_slopes[0] * nodes.scale)[:, None] * nodes.x
        batch_size = 1 + ENTRIES_PER_CHUNK // (uniforms.shape[1] * len(nodes.x))
        has_next, times = np.append(nodes.transition_keys[1:] >= 0, False), densities.start_times
        while len(times):  # the first time of every series, then the second, and so on
            for rows in (times[k : k + batch_size] for k in range(0, len(times), batch_size)):
                log_f = log_messages[rows, None, :]
                if times is not densities.start_times:
                    z = self._compute_states_at_nodes(nodes, rows)[:, None, :]
                    log_f = log_f + densities.log_transition(rows, z, paths[rows - 1, :, None])
                positions = (
                    _compute_quantiles_as_node_indices(np.maximum(log_f, -1e100), uniforms[rows])
                    + nodes.x[0]
                )
                paths[rows] = nodes.centre[rows, None] + nodes.scale[rows, None] * positions
            times = times[has_next[times]] + 1
        return paths


def _is_multimodal(log_f: Array) -> bool:
    """Return whether any row of `log_f` increases after it has decreased."""
    has_decreased = np.logical_or.accumulate(np.diff(log_f) < -1e-6, axis=1)
    return bool((has_decreased & (np.diff(log_f) > 1e-6)).any())


def _has_convex_region(log_f: Array) -> bool:
    """Return whether any row of `log_f` is not concave."""
    return bool((np.diff(log_f, 2) > 1e-6 * (1 + np.abs(log_f[:, 1:-1]))).any())


def _compute_state_range(
    normals: list[NormalChainApproximation], grid: FilterGrid
) -> tuple[float, float]:
    """Return the lower and upper limits of a shared grid that covers `normals`.

    The median SD is used, since a locally steep transition makes some SDs very large.
    """
    limits = [
        normal.mode + sign * grid.half_width * np.median(normal.sd)
        for normal in normals
        for sign in (-1, 1)
    ]
    return float(np.min(limits)), float(np.max(limits))


def _compute_scaled_densities_and_log_max(log_f: Array) -> tuple[Array, Array]:
    """Return each row's densities divided by their maximum, and the logarithm of that maximum."""
    return compute_scaled_exp_and_log_max(
        log_f, tuple(range(1, log_f.ndim)), "the likelihood is not finite"
    )


@kernel
def _compute_quantiles_as_node_indices(log_f: Array, uniforms: Array) -> Array:
    """Return fractional node indices (rows, draws) for `log_f` (rows, draws or 1, nodes)."""
    positions, workspace = np.empty(uniforms.shape), np.empty((3, len(log_f[0, 0])))
    for t in range(len(positions)):
        for k in range(len(positions[t])):
            positions[t, k] = compute_quantile_as_node_index(
                log_f[t, k % len(log_f[t])], uniforms[t, k], workspace
            )
    return positions
