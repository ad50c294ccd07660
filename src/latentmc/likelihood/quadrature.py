"""Deterministic quadrature for small blocks: an independent reference for the other integrators.

    L_b(θ) = |det S_b| · Σₖ wₖ·f(y_b, m_b + S_b·xₖ; θ)

The nodes x are a product of trapezoid rules in t, with x = 3·sinh(t/3) to cover heavy tails. For a
smooth integrand the error decreases exponentially in 1/step (Trefethen and Weideman, 2014). The
model supplies only its complete-data density and score, a centre m and a scale S. A wrong centre or
scale slows convergence, but does not change the limit.

For a scalar latent value with several modes, the trapezoid rule is in the sum of the modes' t,
which concentrates nodes around each mode. In more dimensions such a rule is too expensive, and the
evaluation raises `FloatingPointError`.
"""

from collections.abc import Iterator
from functools import cache
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import logsumexp

from latentmc.likelihood.base import (
    FiniteDifferenceEvaluation,
    Integrator,
    MarginalLikelihood,
    SimulationSettings,
)
from latentmc.models.base import Problem
from latentmc.models.continuous import ContinuousLatent, Proposal
from latentmc.models.user.mode_mixture import ModeMixtureProposal
from latentmc.numerics import Array
from latentmc.settings.options import NonNegativeInt

# The step in t, and the node count on each side of zero. Each level is both finer and wider.
STEP_AND_NODE_COUNT_BY_LEVEL = ((1.1, 4), (0.8, 7), (0.55, 12), (0.36, 22), (0.22, 45), (0.12, 100))
MAX_BLOCK_DIMENSION = 4
MAX_QUADRATURE_WORK = 5e7  # nodes × rows × parameters: about a second for the information
MAX_CHUNK_ENTRIES = 2**20  # latent values in memory at once
# Nodes per mode, relative to the unimodal rule, since each t must also span the gaps between modes.
MULTIMODAL_NODE_FACTOR = 3
ZERO_SCALE_REPLACEMENT = 1e-5  # replaces a scale of exactly 0, where effects have no density


def replace_zero_scales_with_epsilon(problem: Problem, theta: Array) -> Array:
    """Return `theta` with each scale of exactly 0 replaced by `ZERO_SCALE_REPLACEMENT`."""
    return np.where(
        problem.space.find_boundary_mask(theta) & (theta == 0), ZERO_SCALE_REPLACEMENT, theta
    )


@cache
def _build_nodes_log_weights_and_log_total(
    level: int, dimension: int
) -> tuple[Array, Array, Array]:
    """Return the nodes and log weights, each (`dimension`, nodes), and one axis's log total."""
    step, count = STEP_AND_NODE_COUNT_BY_LEVEL[level]
    t = step * np.arange(-count, count + 1)
    nodes, log_weights = 3 * np.sinh(t / 3), np.log(step * np.cosh(t / 3))
    indices = np.indices((len(t),) * dimension).reshape(dimension, -1)
    return nodes[indices], log_weights[indices], logsumexp(log_weights)


def _iter_unimodal_nodes_and_log_weights(
    proposal: Proposal, level: int
) -> Iterator[tuple[Array, Array]]:
    blocks = proposal.problem.scalars
    dimension = int(blocks.sizes.max())
    # m and S follow from the proposal's transform of the origin and the unit vectors. Smaller
    # blocks are padded with dimensions that their density ignores, whose total weight is divided
    # out.
    axes = np.column_stack(
        [np.zeros(len(blocks.group_indices)), np.eye(dimension)[blocks.within_group_indices]]
    )
    latent = proposal.latent(axes)
    centre, scale = latent[:, :1], latent[:, 1:] - latent[:, :1]
    padded = np.tile(np.eye(dimension), (blocks.count, 1, 1))
    padded[blocks.group_indices, blocks.within_group_indices] = scale
    nodes, log_weights, log_axis_total = _build_nodes_log_weights_and_log_total(level, dimension)
    constant = np.linalg.slogdet(padded)[1] - (dimension - blocks.sizes) * log_axis_total
    chunk_size = max(1, MAX_CHUNK_ENTRIES // len(blocks.group_indices))
    for start in range(0, nodes.shape[1], chunk_size):
        chunk = slice(start, start + chunk_size)
        yield (
            centre + scale @ nodes[:, chunk],
            constant[:, None] + log_weights[:, chunk].sum(axis=0),
        )


def _iter_multimodal_nodes_and_log_weights(
    proposal: ModeMixtureProposal, level: int
) -> Iterator[tuple[Array, Array]]:
    """Yield nodes evenly spaced in t(z) = Σ_c asinh((z − m_c) / 3S_c), and their log weights.

    The weights are proportional to dz/dt.
    """
    centres, scales = (
        proposal.modes_and_defensive_component.centres,
        3 * proposal.modes_and_defensive_component.cholesky_factors[..., 0],
    )
    if proposal.coverage_warning or centres.shape[2] > 1:
        raise FloatingPointError("quadrature cannot cover all modes of the latent values")
    (step, count), (block_count, component_count, _) = (
        STEP_AND_NODE_COUNT_BY_LEVEL[level],
        centres.shape,
    )

    def compute_t_and_slope(z: Array) -> tuple[Array, Array]:
        x = (z[:, None] - centres) / scales
        return np.arcsinh(x).sum(axis=1), (1 / (scales * np.hypot(1, x))).sum(axis=1)

    # The last component is the wide defensive one, and its rule sets the range.
    ends = centres[:, -1] + scales[:, -1] * np.sinh([-step * count / 3, step * count / 3])
    t_min, t_max = compute_t_and_slope(ends)[0].T
    t = np.linspace(t_min, t_max, MULTIMODAL_NODE_FACTOR * component_count * 2 * count, axis=1)
    # Invert t(z) from a table that is fine near each mode, and then by Newton's method.
    spans = np.arcsinh((ends[:, None] - centres) / scales)
    component_t = np.linspace(spans[..., 0], spans[..., 1], 64, axis=2)
    table = np.sort((centres + scales * np.sinh(component_t)).reshape(block_count, -1))
    z = np.array(
        [
            np.interp(*arguments)
            for arguments in zip(t, compute_t_and_slope(table)[0], table, strict=True)
        ]
    )
    for _ in range(3):
        current_t, slope = compute_t_and_slope(z)
        z += (t - current_t) / slope
    yield z, np.log((t[:, 1:2] - t[:, :1]) / compute_t_and_slope(z)[1])


def iter_quadrature_nodes_and_log_weights(
    proposal: Proposal, level: int
) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of the rule: latent values (scalars, nodes) and log weights (blocks, nodes)."""
    if isinstance(proposal, ModeMixtureProposal) and proposal.defensive_scale is not None:
        return _iter_multimodal_nodes_and_log_weights(proposal, level)
    return _iter_unimodal_nodes_and_log_weights(proposal, level)


class _QuadratureEvaluation(FiniteDifferenceEvaluation):
    def __init__(
        self, likelihood: QuadratureLikelihood, theta: Array, scales: Array,
        warm_start: Proposal | None, with_score: bool, search_modes: bool = False,
    ) -> None:  # fmt: skip
        self.likelihood, self.theta, self.scales = likelihood, theta, scales
        problem = likelihood.problem
        theta = replace_zero_scales_with_epsilon(problem, theta)
        proposal = problem.laplace(theta, warm_start)
        self.proposal = proposal = proposal.with_missed_modes_added() if search_modes else proposal
        totals, scores = [], []
        for latent, log_weights in iter_quadrature_nodes_and_log_weights(
            proposal, likelihood.level
        ):
            terms = problem.block_log_density(theta, latent) + log_weights
            totals.append(np.logaddexp.reduce(terms, axis=1))
            if with_score and problem.analytic_score_count:  # Fisher's identity
                weights = np.nan_to_num(np.exp(terms - totals[-1][:, None]))
                scores.append(
                    (problem.compute_analytic_score_entries(theta, latent) @ weights[:, :, None])[
                        ..., 0
                    ]
                )
        self.block_logliks = total = np.logaddexp.reduce(totals)
        self.value = float(self.block_logliks.sum())
        if not np.isfinite(self.value):
            raise FloatingPointError("the likelihood is not finite")
        if scores:
            self.analytic_score = np.einsum("kb,kbp->p", np.exp(totals - total), np.array(scores))

    def evaluate_perturbed(self, theta: Array, with_score: bool) -> _QuadratureEvaluation:
        return _QuadratureEvaluation(self.likelihood, theta, self.scales, self.proposal, with_score)


class QuadratureLikelihood(MarginalLikelihood):
    problem: ContinuousLatent

    def __init__(self, problem: ContinuousLatent, level: int) -> None:
        self.problem, self.level = problem, level

    def at(
        self, theta: Array, scales: Array, warm_start: _QuadratureEvaluation | None = None
    ) -> _QuadratureEvaluation:
        return _QuadratureEvaluation(
            self,
            theta,
            scales,
            warm_start.proposal if warm_start else None,
            True,
            search_modes=True,
        )


class QuadratureIntegrator(Integrator):
    """Product quadrature. `level` 0 to 5 gives 9, 15, 25, 45, 91 or 201 nodes per dimension."""

    level: Annotated[NonNegativeInt, Field(lt=len(STEP_AND_NODE_COUNT_BY_LEVEL))] = 3

    def serves(self, problem: Problem) -> bool:
        if not isinstance(problem, ContinuousLatent):
            return False
        dimension = int(problem.scalars.sizes.max())
        if dimension > MAX_BLOCK_DIMENSION:
            return False
        node_count = (2 * STEP_AND_NODE_COUNT_BY_LEVEL[self.level][1] + 1) ** dimension
        return node_count * problem.rows * len(problem.lower) <= MAX_QUADRATURE_WORK

    def likelihood(
        self, problem: ContinuousLatent, simulation_settings: SimulationSettings
    ) -> QuadratureLikelihood:
        return QuadratureLikelihood(problem, self.level)


def list_affordable_quadrature_likelihoods(problem: Problem) -> list[QuadratureLikelihood]:
    """Return a likelihood for each level within `MAX_QUADRATURE_WORK`, coarsest first.

    Level 0 is skipped in one or two dimensions, where nodes are cheap.
    """
    if not isinstance(problem, ContinuousLatent):
        return []
    levels = [
        level
        for level in range(len(STEP_AND_NODE_COUNT_BY_LEVEL))
        if QuadratureIntegrator(level=level).serves(problem)
    ]
    coarsest = int(bool(levels) and problem.scalars.sizes.max() <= 2)
    return [QuadratureLikelihood(problem, level) for level in levels[coarsest:]]
