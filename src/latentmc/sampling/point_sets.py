"""Randomised quasi-random point sets and classical variance reductions (Jank's review, §3.1.2).

    stratified   (k − 1 + Uₖ) / m, permuted in each coordinate
    halton       radical inverses from a random start (Wang and Hickernell, 2000)
    sobol        Sobol's points, scrambled
    lattice      {k·(1, g, g², …) / m + U}

Each point is marginally uniform. Each block and each set is randomised independently.

Antithetic pairs are (U, 1 − U). A control variate g with mean zero replaces the mean of h by
mean(h) − b·mean(g), with b the slope of h on g; here that is implemented as a reweighting.
"""

import math
from abc import abstractmethod
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from latentmc.numerics import Array
from latentmc.progress import exclude_from_timing
from latentmc.sampling.base import PointSet
from latentmc.settings.options import PositiveInt

MAX_SOBOL_DIMENSION = 21_201


class ReplicatedPointSet(PointSet):
    """`sets` independent replicates: by default one, or as many as the error estimate requires."""

    sets: PositiveInt | None = None

    def with_default_set_count(self, set_count: int) -> PointSet:
        return self if self.sets else self.model_copy(update={"sets": set_count})

    def get_independent_unit_size(self, size: int) -> int:
        return max(1, size // (self.sets or 1))

    def round_to_valid_size(self, size: int) -> int:
        return size - size % self.get_independent_unit_size(size)

    @abstractmethod
    def generate_randomised_set(
        self, coordinates: Array, size: int, rng: np.random.Generator
    ) -> Array:
        """Return one set of `size` points, (len(`coordinates`), `size`), randomised by row."""

    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        unit_size = self.get_independent_unit_size(size)
        return self.generate_randomised_set(
            coordinates.repeat(size // unit_size), unit_size, rng
        ).reshape(-1, size)


class _PowerOfTwoPointSet(ReplicatedPointSet):
    def round_to_valid_size(self, size: int) -> int:
        set_count = min(size, self.sets or 1)
        return set_count << ((size // set_count).bit_length() - 1)


class StratifiedPoints(ReplicatedPointSet):
    """A Latin hypercube."""

    def generate_randomised_set(
        self, coordinates: Array, size: int, rng: np.random.Generator
    ) -> Array:
        strata = rng.permuted(np.tile(np.arange(size), (len(coordinates), 1)), axis=1)
        return (strata + rng.random(strata.shape)) / size


class SobolPoints(_PowerOfTwoPointSet):
    """Sobol's points under Owen's nested scrambling, whose errors are nearly normal."""

    def generate_randomised_set(
        self, coordinates: Array, size: int, rng: np.random.Generator
    ) -> Array:
        row_count = len(coordinates)
        permutations = np.zeros((row_count, 1), dtype=np.int32)
        # Each node of a binary tree swaps its children at random.
        while permutations.shape[1] < size:
            swaps = rng.integers(2, size=permutations.shape, dtype=bool)
            permutations = np.stack(
                [2 * permutations + swaps, 2 * permutations + ~swaps], axis=2
            ).reshape(row_count, -1)
        coordinates = coordinates % MAX_SOBOL_DIMENSION
        strata = _compute_sobol_stratum_indices(int(coordinates.max()) + 1, size)[coordinates]
        return (
            np.take_along_axis(permutations, strata, axis=1) + rng.random((row_count, size))
        ) / size


@lru_cache(maxsize=4)
def _compute_sobol_stratum_indices(dimension: int, size: int) -> Array:
    """Return ⌊`size`·u⌋ for the unscrambled Sobol points u, as (`dimension`, `size`)."""
    if dimension == 1:
        return np.arange(size)[None]
    with exclude_from_timing():
        from scipy.stats import qmc  # a slow import, which `dimension` 1 does not need

    return (qmc.Sobol(dimension, scramble=False).random(size).T * size).astype(np.int32, order="C")


class HaltonPoints(ReplicatedPointSet):
    """Wang and Hickernell's random start: radical inverses of N + k, with N random and large."""

    def generate_randomised_set(
        self, coordinates: Array, size: int, rng: np.random.Generator
    ) -> Array:
        bases = _generate_primes(int(coordinates.max()) + 1)[coordinates, None]
        digit_counts = np.ceil(math.log(size) / np.log(bases)).astype(int)
        # Higher digits change at most once in a set, and are then uniform anyway.
        indices = rng.integers(bases ** (digit_counts + 1)) + np.arange(size)
        points, digit_scale = np.zeros(indices.shape), np.ones(bases.shape)
        for level in range(digit_counts.max() + 1):
            active = level <= digit_counts
            digit_scale = np.where(active, digit_scale / bases, digit_scale)
            points += active * (indices % bases) * digit_scale
            indices //= bases
        return points + digit_scale * rng.random(bases.shape)


def _generate_primes(count: int) -> Array:
    is_prime = np.ones(30 + int(1.5 * count * math.log(count + 1)), dtype=bool)
    for factor in range(2, math.isqrt(len(is_prime)) + 1):
        is_prime[factor * factor :: factor] = False
    return np.flatnonzero(is_prime)[2 : count + 2]


class LatticePoints(_PowerOfTwoPointSet):
    """A randomly shifted Korobov lattice."""

    def generate_randomised_set(
        self, coordinates: Array, size: int, rng: np.random.Generator
    ) -> Array:
        points = build_korobov_lattice(size, int(coordinates.max()) + 1).T[coordinates]
        return (points + rng.random((len(coordinates), 1))) % 1


@lru_cache(maxsize=16)
def build_korobov_lattice(size: int, dimension: int) -> Array:
    """Return the points k·(1, g, g², …) / `size` modulo 1, as (`size`, `dimension`).

    The generator g minimises the worst-case error among up to 64 evenly distributed odd numbers.
    """

    def build_points(generator: int, dimension: int) -> Array:
        powers = np.array([pow(generator, j, size) for j in range(dimension)], dtype=int)
        return np.outer(np.arange(size), powers) % size / size

    def compute_worst_case_error(generator: int) -> float:
        x = build_points(generator, min(dimension, 8))
        return float(
            (1 + 2 * math.pi**2 / max(dimension - 1, 1) * (x * x - x + 1 / 6)).prod(1).sum()
        )

    generators = {
        int(size / 2 * (k * 0.6180339887 % 1)) | 1 for k in range(64 if dimension > 1 else 1)
    }
    return build_points(min(sorted(generators), key=compute_worst_case_error), dimension)


class AntitheticPoints(PointSet):
    """Pairs U and 1 − U. They cancel a function's odd part, and double its even part's variance."""

    def round_to_valid_size(self, size: int) -> int:
        return max(1, size - size % 2)

    def get_independent_unit_size(self, size: int) -> int:
        return min(2, size)

    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        uniforms = rng.random((len(coordinates), (size + 1) // 2))
        return np.stack([uniforms, 1 - uniforms], axis=2).reshape(len(uniforms), -1)[:, :size]


class ControlVariatePoints(PointSet):
    """Independent points, with each coordinate's normal score as a control of known mean.

    The weights are tilted so that the controls have that mean. To first order this is the
    regression estimate, for all functions at once. Reported errors ignore the variance reduction.
    """

    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        return rng.random((len(coordinates), size))

    def compute_log_weight_terms_by_row(self, uniforms: Array) -> Array:
        controls = ndtri(uniforms)
        return -controls * controls.mean(axis=1, keepdims=True)
