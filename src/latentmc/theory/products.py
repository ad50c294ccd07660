"""Integrals of products of complete-data densities, for continuous latent values.

    Z = log ∫ Π f(y, z; θ)^power dz,   with powers that sum to 1

With one factor, Z is the log-likelihood. With f(θ)² / f(φ) it gives the second moment of MCML's
weights. Independent blocks use the nodes of `likelihood/quadrature.py`. For a scalar Markov state
the integrand is again a chain, so the grid filter integrates it.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from latentmc.likelihood.quadrature import (
    QuadratureIntegrator,
    iter_quadrature_nodes_and_log_weights,
)
from latentmc.models.base import Problem
from latentmc.models.continuous import ContinuousLatent
from latentmc.models.markov_state import to_markov_state
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.grid_filter.chain import FilterGrid, GridSmoother, ScalarMarkovState
from latentmc.settings.errors import InputError

DensityProduct = Sequence[tuple[Array, float]]  # each factor's θ and power

QUADRATURE_LEVELS = (3, 2, 1)  # in order of preference
# An integral diverges if its outermost nodes, at about 20 standard deviations, have more mass.
MAX_OUTER_NODE_MASS = 0.01


def compute_log_integrals_of_products(
    problem: Problem, products: Sequence[DensityProduct]
) -> Array:
    """Return Z for each of `products`, or all +inf if any integral diverges.

    The products must be close to the first, since they share a grid so that the results can be
    differenced. Raise `FloatingPointError` if the integration rule fails.
    """
    with ignore_overflow():
        if state := to_markov_state(problem):
            return _compute_log_integrals_by_grid_filter(state, products)
        for level in QUADRATURE_LEVELS:
            if QuadratureIntegrator(level=level).serves(problem):
                assert isinstance(problem, ContinuousLatent)
                return _compute_log_integrals_by_quadrature(problem, products, level)
    raise InputError(
        "the theory needs an exact likelihood, a scalar Markov state, or independent "
        "blocks that are small enough for quadrature"
    )


def _compute_log_integrals_by_grid_filter(
    state: ScalarMarkovState, products: Sequence[DensityProduct]
) -> Array:
    values, grid = [], None
    for product in products:
        if (chain := state.build_product_chain(*product)) is None:
            return np.full(len(products), math.inf)
        smoother = (
            GridSmoother(chain, grid) if grid else chain.smooth_on_adaptive_grid(FilterGrid())
        )
        values.append(smoother.log_likelihood)
        grid = smoother.grid
    return np.array(values)


def _compute_log_integrals_by_quadrature(
    problem: ContinuousLatent, products: Sequence[DensityProduct], level: int
) -> Array:
    thetas = {theta.tobytes(): theta for product in products for theta, _ in product}
    proposal = problem.laplace(products[0][0][0]).with_missed_modes_added()
    chunk_integrals, edge_terms = [], []
    for latent, log_weights in iter_quadrature_nodes_and_log_weights(proposal, level):
        log_densities = {
            key: problem.block_log_density(theta, latent) for key, theta in thetas.items()
        }
        integrals = []
        for product in products:
            terms = log_weights + sum(
                power * log_densities[theta.tobytes()] for theta, power in product
            )
            terms[np.isnan(terms)] = -np.inf  # where every factor's density is 0
            integrals.append(logsumexp(terms, axis=1))
        chunk_integrals.append(integrals)
        edge_terms += [terms[:, 0], terms[:, -1]]
    block_integrals = logsumexp(chunk_integrals, axis=0)
    if (
        np.maximum(edge_terms[0], edge_terms[-1]) - block_integrals[-1]
        > math.log(MAX_OUTER_NODE_MASS)
    ).any():
        return np.full(len(products), math.inf)
    return np.array([math.fsum(values) for values in block_integrals])


def log_second_moment(problem: Problem, phi: Array, theta: Array) -> float:
    """Return log E_φ[w²] for w = f(y, z; `theta`) / f(y, z; `phi`), on the working scale."""
    (log_integral,) = compute_log_integrals_of_products(problem, [[(theta, 2), (phi, -1)]])
    return float(log_integral - compute_log_integrals_of_products(problem, [[(phi, 1)]])[0])
