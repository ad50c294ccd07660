"""Standard normal or multivariate t draws for each block, from uniform points.

    x = Φ⁻¹(u)·√(df / c),   c the χ²(df) quantile of one more uniform

This is the inversion of Jank (2004), which preserves the structure of quasi-random points.
"""

import math
from typing import Literal

import numpy as np
from scipy.special import gammaincinv, gammaln, ndtri, stdtrit

from latentmc.models.continuous import Grouping
from latentmc.numerics import Array
from latentmc.sampling.base import SamplerState
from latentmc.settings.options import Options, PositiveFloat

DF_PER_DIMENSION = 4


class ProposalOptions(Options):
    """The proposal's family: by default a t with 4 degrees of freedom per dimension of the block.

    Normal tails can give the weights an infinite variance, and errors that are underestimated.
    """

    proposal: Literal["t", "normal"] = "t"
    df: PositiveFloat | None = None

    def get_row_coordinate_and_block_indices(self, blocks: Grouping) -> tuple[Array, Array]:
        """Return the coordinate and the block of each row of the uniforms."""
        if self.proposal == "normal" or blocks.sizes.max() == 1:
            return blocks.within_group_indices, blocks.group_indices
        radius_blocks = np.arange(blocks.count)  # the radius takes coordinate 0, the most uniform
        return np.append(blocks.within_group_indices + 1, 0 * radius_blocks), np.append(
            blocks.group_indices, radius_blocks
        )

    def _get_degrees_of_freedom_by_block(self, blocks: Grouping) -> Array:
        return (
            np.full((blocks.count, 1), self.df)
            if self.df
            else DF_PER_DIMENSION * blocks.sizes[:, None]
        )

    def compute_block_log_densities(self, blocks: Grouping, values: Array) -> Array:
        """Return the log density (blocks, draws) of the standard `values` (scalars, draws)."""
        dimension, squared_norms = blocks.sizes[:, None], blocks.sum_by_group(values**2)
        if self.proposal == "normal":
            return -0.5 * (squared_norms + dimension * math.log(2 * math.pi))
        df = self._get_degrees_of_freedom_by_block(blocks)
        power = (df + dimension) / 2
        constant = gammaln(power) - gammaln(df / 2) - dimension / 2 * np.log(df * math.pi)
        return constant - power * np.log1p(squared_norms / df)

    def transform_to_draws_and_log_densities(
        self, blocks: Grouping, uniforms: Array
    ) -> tuple[Array, Array]:
        """Return standard values from `uniforms`, and their log density in each block."""
        df = self._get_degrees_of_freedom_by_block(blocks)
        if self.proposal == "normal":
            values = ndtri(uniforms)
        elif blocks.sizes.max() == 1:
            values = _compute_t4_quantile(uniforms) if df[0] == 4 else stdtrit(df[0], uniforms)
        else:
            chi_squared = 2 * gammaincinv(df / 2, uniforms[len(blocks.group_indices) :])
            values = (
                ndtri(uniforms[: len(blocks.group_indices)])
                * np.sqrt(df / chi_squared)[blocks.group_indices]
            )
        return values, self.compute_block_log_densities(blocks, values)

    def draw_standard_values_with_log_density(
        self, blocks: Grouping, size: int, sampler_state: SamplerState
    ) -> tuple[Array, Array]:
        """Return `size` standard draws, and the log density to subtract from their log weights."""
        coordinates, block_indices = self.get_row_coordinate_and_block_indices(blocks)
        uniforms = sampler_state.points.uniforms(coordinates, size, sampler_state.rng)
        values, log_density = self.transform_to_draws_and_log_densities(blocks, uniforms)
        if (
            weight_terms := sampler_state.points.compute_log_weight_terms_by_row(uniforms)
        ) is not None:
            np.subtract.at(log_density, block_indices, weight_terms)
        return values, log_density


def _compute_t4_quantile(uniforms: Array) -> Array:
    """Return the t₄ quantiles of `uniforms` in closed form, 20 times faster than SciPy."""
    root = np.sqrt(4 * uniforms * (1 - uniforms))
    excess = np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)
    return np.copysign(2 * np.sqrt(excess), uniforms - 0.5)
