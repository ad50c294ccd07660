"""Standard normal samples of any size, represented by about a thousand weighted points.

A collapsed sample stores its extreme order statistics individually. Between them it stores only the
count and the mean of each cell of a fine grid. Both can be drawn without generating the sample.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel

TAIL_POINT_COUNT = 200
CELL_WIDTH = 1 / 32
MIN_COLLAPSED_SIZE = 1025  # a smaller sample has no more points than its collapsed form
MAX_STORED_DRAWS = 2**20
HISTOGRAM_BIN_WIDTH = 2.0**-12
HISTOGRAM_HALF_WIDTH = 16  # no generator of doubles returns a normal value beyond this
MAX_MULTINOMIAL_SIZE = 1e10
MAX_POISSON_MEAN = 1e10


class CountedPoints(NamedTuple):
    """Points, with the number of draws that each represents."""

    values: Array
    counts: Array


def draw_normal_sample_binned_if_large(size: int, rng: np.random.Generator) -> CountedPoints:
    """Generate all `size` draws. Above `MAX_STORED_DRAWS`, bin them finely, in constant memory."""
    if size <= MAX_STORED_DRAWS:
        return CountedPoints(rng.standard_normal(size), np.ones(size))
    cell_count = int(2 * HISTOGRAM_HALF_WIDTH / HISTOGRAM_BIN_WIDTH)
    counts, sums = np.zeros(cell_count), np.zeros(cell_count)
    for offset in range(0, size, MAX_STORED_DRAWS):
        draws = rng.standard_normal(min(MAX_STORED_DRAWS, size - offset))
        cell_indices = ((draws + HISTOGRAM_HALF_WIDTH) / HISTOGRAM_BIN_WIDTH).astype(np.intp)
        counts += np.bincount(cell_indices, minlength=cell_count)
        sums += np.bincount(cell_indices, draws, minlength=cell_count)
    nonempty = counts > 0
    return CountedPoints(sums[nonempty] / counts[nonempty], counts[nonempty])


def draw_collapsed_normal_sample(size: float, rng: np.random.Generator) -> CountedPoints:
    """Return a collapsed sample of `size` draws, in a time almost independent of `size`."""
    # Uniform order statistics are partial sums of size + 1 exponentials over their total.
    partial_sums = rng.standard_exponential((2, TAIL_POINT_COUNT)).cumsum(axis=1)
    total = (
        partial_sums[0, -1]
        + partial_sums[1, -1]
        + rng.standard_gamma(size + 1 - 2 * TAIL_POINT_COUNT)
    )
    tails = ndtri(partial_sums / total)
    tails[1] *= -1

    edges = compute_cell_edges(tails[0, -1], tails[1, -1])
    probabilities, means = _compute_normal_cell_masses_and_means(edges, ndtr(-np.abs(edges)))
    counts = draw_multinomial_counts(size - 2 * TAIL_POINT_COUNT, probabilities, rng)
    means = _add_sampling_error_to_cell_means(
        means, edges, counts, rng.standard_normal(len(counts))
    )
    return CountedPoints(*build_points_and_counts_from_cells(tails.ravel(), edges, counts, means))


@kernel
def compute_cell_edges(lower: float, upper: float) -> Array:
    """Return equally spaced edges from `lower` to `upper`, at most `CELL_WIDTH` apart."""
    return np.linspace(lower, upper, math.ceil((upper - lower) / CELL_WIDTH) + 1)


@kernel
def _compute_normal_cell_masses_and_means(edges: Array, tail_masses: Array) -> tuple[Array, Array]:
    """Return each cell's probability and mean. `tail_masses` is Φ(−|`edges`|)."""
    mass = np.abs(tail_masses[1:] - tail_masses[:-1])
    for cell in range(len(mass)):
        if edges[cell] < 0 < edges[cell + 1]:
            mass[cell] = 1 - tail_masses[cell] - tail_masses[cell + 1]
    density = np.exp(-0.5 * edges**2) / math.sqrt(2 * math.pi)
    return mass / mass.sum(), (density[:-1] - density[1:]) / mass


def draw_multinomial_counts(size: float, probabilities: Array, rng: np.random.Generator) -> Array:
    """Return multinomial counts of `size` draws in cells with the given `probabilities`."""
    if size <= MAX_MULTINOMIAL_SIZE:
        return rng.multinomial(int(size), probabilities).astype(float)
    # Poisson counts are multinomial given their total, and no estimate depends on that total.
    expected_counts = size * probabilities
    normal = expected_counts + np.sqrt(expected_counts) * rng.standard_normal(len(expected_counts))
    poisson = rng.poisson(np.minimum(expected_counts, MAX_POISSON_MEAN))
    return np.where(expected_counts > MAX_POISSON_MEAN, normal, poisson)


@kernel
def _add_sampling_error_to_cell_means(
    means: Array, edges: Array, counts: Array, noise: Array
) -> Array:
    """Return each cell's sample mean under its normal limit, given standard normal `noise`."""
    return means + noise * (edges[1] - edges[0]) / np.sqrt(12 * np.maximum(counts, 1.0))


@kernel
def build_points_and_counts_from_cells(
    tails: Array, edges: Array, counts: Array, means: Array
) -> tuple[Array, Array]:
    """Return values and counts: `tails`, and two points per non-empty cell.

    The two points match the cell's mean and its expected variance.
    """
    values = np.empty(len(tails) + 2 * len(counts))
    point_counts = np.ones(len(values))
    values[: len(tails)] = tails
    point_count = len(tails)
    for cell in range(len(counts)):
        if counts[cell] > 0:
            cell_sd = (edges[1] - edges[0]) * math.sqrt((1 - 1 / counts[cell]) / 12)
            values[point_count], values[point_count + 1] = (
                means[cell] - cell_sd,
                means[cell] + cell_sd,
            )
            point_counts[point_count] = point_counts[point_count + 1] = counts[cell] / 2
            point_count += 2
    return values[:point_count], point_counts[:point_count]
