"""The weighted sample that every estimator uses, and the diagnostics of its weights."""

import math
from dataclasses import dataclass, replace

import numpy as np

from latentmc.numerics import Array, compute_weights_and_log_total


@dataclass(slots=True)
class Sample:
    """Points whose weighted average in each block estimates an expectation under p(z | y; φ)."""

    phi: Array
    latent: Array
    log_weights: Array  # (blocks, points), up to a constant in each block
    counts: Array | None = None  # the number of draws that each point represents; None means 1
    unit_size: int = 1  # consecutive dependent points, as in one quasi-random set
    discarded_draws: int = 0  # rejected candidates, or burn-in draws

    @property
    def weights(self) -> Array:
        """The weights (blocks, points), normalised in each block."""
        if self.log_weights.shape[1] == 1:
            return np.ones(self.log_weights.shape)
        return compute_weights_and_log_total(self.log_weights)[0]

    @property
    def size(self) -> int:
        return self.log_weights.shape[1]

    def concatenate(self, other: Sample) -> Sample:
        """Return this sample followed by `other`, whose log weights must have the same constant."""
        latent = np.concatenate([self.latent, other.latent], axis=-1)
        return replace(
            self, latent=latent, log_weights=np.hstack([self.log_weights, other.log_weights])
        )


def compute_effective_sample_size_by_block(
    normalised_weights: Array, counts: Array | None = None
) -> Array:
    """Return 1 / Σw² for each block, from `normalised_weights` of points with `counts` draws."""
    squares = (
        normalised_weights**2 if counts is None else normalised_weights**2 / np.maximum(counts, 1)
    )
    return 1 / squares.sum(axis=-1)


def estimate_covariance_of_summed_block_means(
    sample: Sample, weights: Array, centred: Array
) -> Array:
    """Return the Monte Carlo covariance of a weighted mean, summed over blocks: Σ w²·h·hᵀ.

    `centred` holds h minus its weighted mean, as (blocks, dimension, points).
    """
    if sample.counts is not None:
        weights = weights / np.sqrt(np.maximum(sample.counts, 1))
    terms = centred * weights[:, None, :]
    if sample.unit_size == 1:
        return sum_outer_products(terms)
    unit_sums = np.add.reduceat(terms, np.arange(0, terms.shape[2], sample.unit_size), axis=2)
    return sum_outer_products(unit_sums) * unit_sums.shape[2] / max(unit_sums.shape[2] - 1, 1)


def sum_outer_products(values: Array) -> Array:
    """Return Σ h·hᵀ over the blocks and points of `values` (blocks, dimension, points)."""
    return (values @ values.transpose(0, 2, 1)).sum(axis=0)


def estimate_pareto_k(log_weights: Array) -> float:
    """Return the tail index k̂ of one block's weights, whose variance is infinite if k > ½.

    This is Zhang and Stephens's (2009) fit to the largest weights, shrunk as in Vehtari et al.
    (2024). The result is NaN if the tail is too short or degenerate.
    """
    tail_size = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    tail = np.exp(np.sort(log_weights)[-tail_size - 1 :] - log_weights.max())
    exceedances = tail[1:] - tail[0]
    if tail_size < 5 or not exceedances[tail_size // 4] > 1e-200:
        return math.nan
    grid_size = 30 + math.isqrt(tail_size)
    spacing = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / exceedances[-1] + spacing / (3 * exceedances[tail_size // 4])
    shapes = np.log1p(-rates[:, None] * exceedances).mean(axis=1)
    posterior = compute_weights_and_log_total(tail_size * (np.log(-rates / shapes) - shapes - 1))[0]
    shape = float(np.log1p(-(posterior @ rates) * exceedances).mean())
    return (tail_size * shape + 5) / (tail_size + 10)
