"""A search of each block's density for mass that a proposal at a single mode would miss.

The search scans the coordinate axes through the known modes, and runs Newton's method from every
other peak on them. In more than one dimension it also starts from points as dispersed as the
blocks' modes, and from reflections of the modes. It repeats until a round finds no new mode.

No black-box search can prove that it has found every mode. So if it finds a second mode, or mass
that the first mode's proposal does not cover, it also requests a wide defensive component.
"""

import math
from typing import NamedTuple

import numpy as np

from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.numerics.local_modes import (
    BlockLogDensity,
    NormalComponents,
    evaluate_log_density,
    find_modes,
)

MAX_MODE_COUNT = 16  # per block; each mode costs as much as a unimodal proposal
MAX_ROUND_COUNT = 5
# This fraction of a block's mass stays negligible until θ has moved enough for a new search.
NEGLIGIBLE_MASS_FRACTION = 1e-5
SIGNIFICANT_MASS_FRACTION = 2e-3  # omitting this could shift an estimate by 0.01 standard errors
UNCOVERED_DENSITY_RATIO = 30  # where f / proposal is larger, draws are too rare to show their error
MAX_ADDED_WEIGHT_VARIANCE = 3  # from uncovered mass; more justifies a defensive component
T_DF_PER_DIMENSION = 4  # of the t distribution that approximates a proposal's shape
# A line scan has geometrically spaced points around the mode, and uniformly spaced points over the
# range of all blocks' modes. The latter are two standard deviations apart, if MAX_SCAN_COST allows.
GEOMETRIC_POINT_COUNT, MIN_UNIFORM_POINT_COUNT, MAX_UNIFORM_POINT_COUNT = 32, 48, 4096
MAX_SCAN_COST = 2e7
MAX_PEAKS_PER_LINE = 2 * MAX_MODE_COUNT
# The number of dispersed starts, before and after any block is found to be multimodal.
UNIMODAL_START_COUNT, MULTIMODAL_START_COUNT = 8, 48
HIGH_DIMENSION_THRESHOLD = 6  # higher dimensions get fewer starts, since a step costs dimension²
PROBE_SCALES, PROBE_POINTS_PER_SCALE = (1, 2, 4, 8), 96  # scales are in a mode's SDs
NEWTON_STEPS_PER_MERGE, MAX_MERGE_COUNT = 4, 10  # duplicate iterates are merged at this interval


class ModeSearchResult(NamedTuple):
    modes: NormalComponents  # by decreasing mass; a block with fewer modes is padded with repeats
    defensive_scale: Array | None  # (blocks, dimension): the defensive component's extra SD, if any
    is_unimodal: Array  # a mask of the blocks with one mode and no uncovered mass
    is_complete: bool  # whether `modes` includes every detected mode of significant mass


def compute_log_t_kernel(squared_distances: Array, dimension: int) -> Array:
    """Return the log t density, relative to its centre, at `squared_distances`."""
    return (
        -(T_DF_PER_DIMENSION + 1)
        * dimension
        / 2
        * np.log1p(squared_distances / (T_DF_PER_DIMENSION * dimension))
    )


@np.errstate(all="ignore")
def search_modes(
    density: BlockLogDensity, known_modes: NormalComponents, origin: Array, row_count: int
) -> ModeSearchResult:
    """Return the modes of `density` in each block, starting from `known_modes`.

    `origin` (blocks, dimension) is the model's starting z, often the centre of its prior.
    `row_count`, the number of data rows, measures the cost of one evaluation of `density`.
    """
    log_densities = evaluate_log_density(density, known_modes.centres[..., None])[..., 0]
    mode_set = _select_distinct_modes_by_mass(known_modes, log_densities, NEGLIGIBLE_MASS_FRACTION)
    prior_sd, dimension = _estimate_prior_sd(mode_set.modes, origin), origin.shape[1]
    for round_index in range(MAX_ROUND_COUNT):
        scans = _scan_coordinate_axes(density, mode_set.modes, prior_sd, row_count)
        starts = _select_starts_at_peaks(scans, mode_set.modes)
        if dimension > 1:
            count = (
                MULTIMODAL_START_COUNT if mode_set.mode_counts.max() > 1 else UNIMODAL_START_COUNT
            )
            count //= 4 if dimension > HIGH_DIMENSION_THRESHOLD else 1
            starts = starts.concatenate(
                _generate_dispersed_starts(mode_set.modes, origin, prior_sd, count, round_index)
            )
        previous, mode_set = mode_set, _add_modes_from_starts(density, mode_set, starts)
        converged = (mode_set.mode_counts <= previous.mode_counts).all()
        if converged or mode_set.mode_counts.max() > MAX_MODE_COUNT:
            break
    fractions = compute_weights_and_log_total(mode_set.log_masses)[0]
    truncated = fractions[:, MAX_MODE_COUNT:].sum(axis=1).max() > SIGNIFICANT_MASS_FRACTION
    log_mass_gain = (mode_set.log_total_mass - previous.log_total_mass).max()
    growing = log_mass_gain > SIGNIFICANT_MASS_FRACTION and not converged
    modes = NormalComponents(*(array[:, :MAX_MODE_COUNT] for array in mode_set.modes))
    uncovered = _compute_uncovered_distance_on_axes(scans, previous)
    if dimension > 1:
        uncovered = np.maximum(
            uncovered, _compute_uncovered_distance_off_axes(density, mode_set, prior_sd)
        )
    is_unimodal = (mode_set.mode_counts == 1) & ~uncovered.any(axis=1)
    mode_range = np.abs(modes.centres - modes.centres[:, :1]).max(axis=1)
    scale = np.where(
        uncovered.max(axis=1, keepdims=True) > 0, uncovered, np.maximum(mode_range, prior_sd)
    )
    return ModeSearchResult(
        modes, None if is_unimodal.all() else scale, is_unimodal, not (truncated or growing)
    )


class _ModeSet(NamedTuple):
    modes: NormalComponents
    log_densities: Array  # (blocks, components); −∞ for padding
    mode_counts: Array  # the number of distinct modes in each block

    @property
    def log_masses(self) -> Array:
        """Laplace's approximation of each mode's log mass, up to a constant."""
        return self.log_densities + self.modes.log_cholesky_determinants

    @property
    def log_total_mass(self) -> Array:
        return np.logaddexp.reduce(self.log_masses, axis=1)


def _select_distinct_modes_by_mass(
    normals: NormalComponents, log_f: Array, min_mass_fraction: float
) -> _ModeSet:
    """Sort `normals` by decreasing mass, and drop those within 1 SD of a higher mode.

    Modes with less than `min_mass_fraction` of the largest mass are dropped too.
    """
    squares = normals.compute_squared_mahalanobis(normals.centres.mT)
    ranks = np.argsort(np.argsort(-log_f, axis=1, kind="stable"), axis=1)
    is_duplicate = (np.maximum(squares, squares.mT) < 1) & (ranks[:, :, None] > ranks[:, None, :])
    log_masses = np.where(
        is_duplicate.any(axis=2), -np.inf, log_f + normals.log_cholesky_determinants
    )
    log_fractions = log_masses - log_masses.max(axis=1, keepdims=True)
    counts = (log_fractions > np.log(min_mass_fraction)).sum(axis=1).clip(1)
    indices = np.arange(counts.max())
    order = np.take_along_axis(np.argsort(-log_masses, axis=1), indices % counts[:, None], axis=1)
    log_f = np.where(indices < counts[:, None], np.take_along_axis(log_f, order, axis=1), -np.inf)
    return _ModeSet(normals.select_components(order), log_f, counts)


def _add_modes_from_starts(
    density: BlockLogDensity, mode_set: _ModeSet, starts: NormalComponents
) -> _ModeSet:
    """Return `mode_set` merged with the modes that Newton's method reaches from `starts`."""
    if not starts.centres.size:
        return mode_set
    normals = mode_set.modes.concatenate(starts)
    for _ in range(MAX_MERGE_COUNT):
        normals, previous, _ = find_modes(density, normals, NEWTON_STEPS_PER_MERGE)
        log_densities = evaluate_log_density(density, normals.centres[..., None])[..., 0]
        normals = (mode_set := _select_distinct_modes_by_mass(normals, log_densities, 0)).modes
        if not (log_densities - previous > SIGNIFICANT_MASS_FRACTION).any():
            break
    return _select_distinct_modes_by_mass(normals, mode_set.log_densities, NEGLIGIBLE_MASS_FRACTION)


def _compute_conditional_sds(normals: NormalComponents) -> Array:
    """Return each coordinate's SD given the others, as (blocks, components, dimension)."""
    return (np.linalg.inv(normals.cholesky_factors) ** 2).sum(axis=2) ** -0.5


def _estimate_prior_sd(modes: NormalComponents, origin: Array) -> Array:
    """Estimate each coordinate's prior SD from the dispersion of the main modes about `origin`."""
    variances = (modes.cholesky_factors[:, 0] ** 2).sum(axis=2)
    return np.sqrt(((modes.centres[:, 0] - origin) ** 2 + variances).mean(axis=0))


class _LineScans(NamedTuple):
    """The log density along each coordinate axis through each mode."""

    offsets: Array  # (blocks, components, axes, points), increasing
    points: Array  # (blocks, components, axes, dimension, points)
    log_densities: Array  # (blocks, components, axes, points)


def _scan_coordinate_axes(
    density: BlockLogDensity, modes: NormalComponents, prior_sd: Array, row_count: int
) -> _LineScans:
    block_count, mode_count, dimension = modes.centres.shape
    sds = _compute_conditional_sds(modes)
    span = 4 * prior_sd + np.abs(modes.centres - np.median(modes.centres[:, 0], axis=0))
    max_count = min(
        MAX_UNIFORM_POINT_COUNT, MAX_SCAN_COST / (row_count * mode_count * dimension**2)
    )
    count = 2 * math.ceil(max(MIN_UNIFORM_POINT_COUNT, min((span / sds).max(), max_count)) / 2)
    geometric = sds[..., None] * (30 * span / sds)[..., None] ** np.linspace(
        0, 1, GEOMETRIC_POINT_COUNT
    )
    uniform = span[..., None] * np.linspace(-0.999, 0.999, count)
    segments = [-geometric, np.zeros((block_count, mode_count, dimension, 1)), geometric, uniform]
    offsets = np.sort(np.concatenate(segments, axis=3))
    points = (
        modes.centres[:, :, None, :, None] + np.eye(dimension)[..., None] * offsets[..., None, :]
    )
    log_f = evaluate_log_density(
        density, points.reshape(block_count, mode_count * dimension, dimension, -1)
    )
    return _LineScans(offsets, points, log_f.reshape(offsets.shape))


def _select_starts_at_peaks(scans: _LineScans, modes: NormalComponents) -> NormalComponents:
    """Return starts at the highest peaks of `scans`, excluding the modes that they pass through."""
    block_count, _, dimension = modes.centres.shape
    left, middle, right = (
        scans.log_densities[..., i : scans.log_densities.shape[3] - 2 + i] for i in range(3)
    )
    is_peak = (middle > left) & (middle >= right) & (scans.offsets[..., 1:-1] != 0)
    count = min(
        int(is_peak.reshape(block_count, -1).sum(axis=1).max()), MAX_PEAKS_PER_LINE * dimension
    )
    highest = np.argsort(np.where(is_peak, -middle, np.inf).reshape(block_count, -1), axis=1)[
        :, :count
    ]
    points = scans.points[..., 1:-1].swapaxes(3, 4).reshape(block_count, -1, dimension)
    spacings = (scans.offsets[..., 2:] - scans.offsets[..., :-2]).reshape(block_count, -1)
    rows = np.arange(block_count)[:, None]
    # A block with fewer than `count` peaks is padded with its main mode.
    is_start = is_peak.reshape(block_count, -1)[rows, highest][..., None]
    sds = np.minimum(spacings[rows, highest][..., None], _compute_conditional_sds(modes)[:, :1])
    centres = np.where(is_start, points[rows, highest], modes.centres[:, :1])
    roots = np.where(
        is_start[..., None], sds[..., None] * np.eye(dimension), modes.cholesky_factors[:, :1]
    )
    return NormalComponents(centres, roots)


def _generate_dispersed_starts(
    modes: NormalComponents, origin: Array, prior_sd: Array, count: int, round_index: int
) -> NormalComponents:
    """Return starts: `origin`, reflections of `modes` in it, other blocks' modes, random points."""
    main_modes, (block_count, dimension) = modes.centres[:, 0], origin.shape
    rng = np.random.default_rng(round_index)
    random_starts = origin[:, None] + 1.5 * prior_sd * rng.standard_normal((count, dimension))
    other_modes = main_modes[rng.integers(block_count, size=(block_count, count // 2))]
    centres = np.concatenate(
        [origin[:, None], 2 * origin[:, None] - modes.centres, other_modes, random_starts], 1
    )
    return NormalComponents(centres, modes.cholesky_factors[:, :1].repeat(centres.shape[1], axis=1))


def _compute_log_ratio_to_proposal(mode_set: _ModeSet, points: Array, log_f: Array) -> Array:
    """Return log(f / q) at `points` (blocks, dimension, points); q is a t mixture at the modes."""
    log_t = compute_log_t_kernel(
        mode_set.modes.compute_squared_mahalanobis(points), points.shape[1]
    )
    return log_f - np.logaddexp.reduce(mode_set.log_densities[..., None] + log_t, axis=1)


def _compute_uncovered_rms_offset(masses: Array, log_ratios: Array, offsets: Array) -> Array:
    """Return the uncovered mass's root mean square offset by coordinate, or 0 if insignificant."""
    masses = masses * (log_ratios > math.log(UNCOVERED_DENSITY_RATIO))
    total, variance = masses.sum(axis=2), (masses * np.exp(log_ratios.clip(0, 100))).sum(axis=2)
    distance = np.sqrt((masses * offsets**2).sum(axis=2) / total)
    return np.where(
        (total > SIGNIFICANT_MASS_FRACTION) & (variance > MAX_ADDED_WEIGHT_VARIANCE), distance, 0
    )


def _compute_uncovered_distance_on_axes(scans: _LineScans, mode_set: _ModeSet) -> Array:
    """Return the distance of the uncovered mass from the main mode along each axis."""
    offsets, points, log_f = (array[:, 0] for array in scans)
    block_count, dimension, _ = offsets.shape
    points = points.swapaxes(1, 2).reshape(block_count, dimension, -1)
    log_ratios = _compute_log_ratio_to_proposal(
        mode_set, points, log_f.reshape(block_count, -1)
    ).reshape(log_f.shape)
    fractions = compute_weights_and_log_total(log_f + np.log(np.gradient(offsets, axis=2)))[0]
    return _compute_uncovered_rms_offset(fractions, log_ratios, offsets)


def _compute_uncovered_distance_off_axes(
    density: BlockLogDensity, mode_set: _ModeSet, prior_sd: Array
) -> Array:
    """Return the uncovered mass's distance by coordinate, by importance sampling at wide scales."""
    centre, root = (array[:, :1] for array in mode_set.modes)
    block_count, _, dimension = centre.shape
    widest = np.broadcast_to(np.diag(prior_sd), root.shape)
    roots = np.hstack([*(scale * root for scale in PROBE_SCALES), widest])
    probes = NormalComponents(centre.repeat(roots.shape[1], axis=1), roots)
    draws = np.random.default_rng(0).standard_normal(
        (roots.shape[1], dimension, PROBE_POINTS_PER_SCALE)
    )
    points = probes.transform_draws(draws).swapaxes(1, 2).reshape(block_count, dimension, -1)
    log_f = evaluate_log_density(density, points[:, None])[:, 0]
    log_proposal = np.logaddexp.reduce(
        -probes.compute_squared_mahalanobis(points) / 2
        - probes.log_cholesky_determinants[..., None],
        axis=1,
    )
    masses = compute_weights_and_log_total(log_f - log_proposal)[0]
    log_ratios = _compute_log_ratio_to_proposal(mode_set, points, log_f)
    return _compute_uncovered_rms_offset(masses[:, None], log_ratios[:, None], points - centre.mT)
