"""Compiled loops over rows and draws. A loop that calls `row_terms` is compiled per family."""

from collections.abc import Callable
from typing import cast

import numpy as np

from latentmc.models.families.base import Family, RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel, specialise_kernel

DRAWS_PER_CHUNK = 512

row_terms = cast(RowTermsKernel, None)  # bound by `specialise_for_family`


def specialise_for_family[Loop: Callable[..., object]](loop: Loop, family: Family) -> Loop:
    """Return the kernel of `loop` in which the global `row_terms` is that of `family`."""
    return specialise_kernel(loop, "row_terms", family.row_terms)


@kernel
def add_outer_products_by_block(
    out_sums: Array, start: int, blocks: Array, factors: Array, values: Array
) -> None:
    """Add factors[i, p]·values[i, k] to sums[blocks[i], start + p, k]."""
    for i in range(len(blocks)):
        for p in range(factors.shape[1]):
            factor, total = factors[i, p], out_sums[blocks[i], start + p]
            for k in range(values.shape[1] if factor else 0):
                total[k] += factor * values[i, k]


def add_row_terms_and_average_derivatives(
    y: Array, size: Array, blocks: Array, fixed_eta: Array, effect_indices: Array,
    z: Array, latent: Array, x: Array, weights: Array, out_sums: Array,
) -> Array:  # fmt: skip
    """Add the rows' log densities to `out_sums[:, 0]`; `out_sums` is (blocks, columns, draws).

    Any further columns receive x·slope and then the flattened x·xᵀ·curvature. Return each row's
    mean slope and curvature under `weights` (blocks, draws), or zeros if `weights` is empty.
    """
    draw_count, means = latent.shape[1], np.zeros((2, len(y)))
    beta_count = x.shape[1]
    buffer = np.zeros((6, DRAWS_PER_CHUNK))
    chunk_y, chunk_size, eta = buffer[0], buffer[1], buffer[2]
    value, slope, curvature = buffer[3], buffer[4], buffer[5]
    for start in range(0, draw_count, DRAWS_PER_CHUNK):
        count = min(DRAWS_PER_CHUNK, draw_count - start)
        for i in range(len(y)):
            for k in range(count):
                chunk_y[k], chunk_size[k], eta[k] = y[i], size[i], fixed_eta[i]
            for t in range(effect_indices.shape[1]):
                effects, factor = latent[effect_indices[i, t], start:], z[i, t]
                for k in range(count):
                    eta[k] += factor * effects[k]
            row_terms(count, chunk_y, chunk_size, eta, value, slope, curvature)
            for column in range(out_sums.shape[1]):
                total = out_sums[blocks[i], column, start:]
                term, factor = value, 1.0
                if column > beta_count:
                    p, q = divmod(column - 1 - beta_count, beta_count)
                    term, factor = curvature, x[i, p] * x[i, q]
                elif column:
                    term, factor = slope, x[i, column - 1]
                for k in range(count):
                    total[k] += factor * term[k]
            if len(weights):
                draw_weights, mean_slope, mean_curvature = weights[blocks[i], start:], 0.0, 0.0
                for k in range(count):
                    mean_slope += draw_weights[k] * slope[k]
                    mean_curvature += draw_weights[k] * curvature[k]
                means[0, i] += mean_slope
                means[1, i] += mean_curvature
    return means
