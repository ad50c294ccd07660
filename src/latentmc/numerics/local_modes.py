"""Laplace's approximation from a log density alone, for blocks of equal, small dimension.

The approximation is N(ẑ, H⁻¹), where ẑ maximises log f(y, z; θ) and H is minus the Hessian at ẑ
(Booth and Hobert, 1999). Both come from finite differences in standard coordinates, in which the
current approximation is N(0, I).
"""

from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from latentmc.numerics import Array, ignore_overflow

# In standard deviations of the approximation; large, to tolerate a non-differentiable density.
STENCIL_STEP = 0.2
MAX_NEWTON_STEPS = 200
BACKTRACKING_FACTORS = 0.25 ** np.arange(6)
# A smaller change, actual or predicted, is undetectable even in finite differences of a likelihood.
CONVERGENCE_TOLERANCE = 1e-8
ROUNDING_TOLERANCE = 1e-5  # a smaller change that does not decrease is rounding error
CURVATURE_BOUNDS = (0.1, 1e4)  # each step clips the curvatures to this range
# At a flat maximum the differenced curvature depends on the stencil, and full steps oscillate. A
# step stalls if it exceeds STALL_STEP_RATIO of the previous step and gains less than
# MIN_LOG_DENSITY_INCREASE. Repeated stalls halve later steps, and MAX_STALL_COUNT stalls stop the
# component.
STALL_STEP_RATIO, MIN_LOG_DENSITY_INCREASE, MAX_STALL_COUNT = 0.7, 0.01, 5

BlockLogDensity = Callable[[Array], Array]  # latent (scalars, draws) to (blocks, draws)


class NormalComponents(NamedTuple):
    """An equal number of normal distributions in each block."""

    centres: Array  # (blocks, components, dimension)
    cholesky_factors: Array  # of the covariances: (blocks, components, dimension, dimension)

    @property
    def log_cholesky_determinants(self) -> Array:
        return np.log(self.cholesky_factors.diagonal(axis1=2, axis2=3)).sum(axis=2)

    def transform_draws(self, standard_values: Array) -> Array:
        """Map standard values (…, dimension, points) to (blocks, components, dimension, points)."""
        return self.centres[..., None] + self.cholesky_factors @ standard_values

    def compute_squared_mahalanobis(self, points: Array) -> Array:
        """Return (blocks, components, points) for `points` of shape (blocks, dimension, points)."""
        deviations = points[:, None] - self.centres[..., None]
        return ((np.linalg.inv(self.cholesky_factors) @ deviations) ** 2).sum(axis=2)

    def select_components(self, indices: Array) -> NormalComponents:
        """Return the components at `indices` (blocks, count) in each block."""
        blocks = np.arange(len(indices))[:, None]
        return NormalComponents(
            self.centres[blocks, indices], self.cholesky_factors[blocks, indices]
        )

    def concatenate(self, other: NormalComponents) -> NormalComponents:
        return NormalComponents(
            *(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True))
        )


def evaluate_log_density(density: BlockLogDensity, points: Array) -> Array:
    """Return `density` at `points` (blocks, components, dimension, points), without axis 2."""
    block_count, component_count, dimension, _ = points.shape
    return density(points.swapaxes(1, 2).reshape(block_count * dimension, -1)).reshape(
        block_count, component_count, -1
    )


@cache
def _build_stencil_and_axis_pairs(dimension: int) -> tuple[Array, Array, Array]:
    """Return the stencil (dimension, points), and the two axis indices of each pair of axes.

    The stencil is the origin, a step along each axis and each pair of axes, and their negatives.
    """
    axes = np.eye(dimension)
    offsets = np.array([*axes, *(a + b for a, b in combinations(axes, 2))])
    first, second = np.triu_indices(dimension, 1)
    return STENCIL_STEP * np.vstack([np.zeros(dimension), offsets, -offsets]).T, first, second


def _compute_value_gradient_and_curvature(
    density: BlockLogDensity, normals: NormalComponents
) -> tuple[Array, Array, Array]:
    """Return the log density, its gradient and minus its Hessian, in standard coordinates."""
    dimension = normals.centres.shape[2]
    stencil, first, second = _build_stencil_and_axis_pairs(dimension)
    log_f = evaluate_log_density(density, normals.transform_draws(stencil))
    differences, count = log_f[..., 1:] - log_f[..., :1], dimension + len(first)
    forward, backward = differences[..., :count], differences[..., count:]
    curvatures = -(forward + backward) / STENCIL_STEP**2
    curvature = curvatures[..., :dimension, None] * np.eye(dimension)
    mixed = (curvatures[..., dimension:] - curvatures[..., first] - curvatures[..., second]) / 2
    curvature[..., first, second] = curvature[..., second, first] = mixed
    gradient = (forward - backward)[..., :dimension] / (2 * STENCIL_STEP)
    not_finite = ~np.isfinite(curvatures).all(axis=2)  # the stencil is too wide
    gradient[not_finite], curvature[not_finite] = 0, 100 * np.eye(dimension)
    return log_f[..., 0], gradient, curvature


class ModeEstimate(NamedTuple):
    normals: NormalComponents
    log_densities: Array  # before the last step
    converged: Array  # a mask; a converged component is a smooth function of θ


@ignore_overflow()
def find_modes(
    density: BlockLogDensity,
    normals: NormalComponents,
    max_steps: int = MAX_NEWTON_STEPS,
    active_mask: Array | bool = True,
) -> ModeEstimate:
    """Run Newton's method from all components of `normals` in `active_mask` simultaneously.

    The result is a valid proposal even if it has not converged.
    """
    stalls = np.where(active_mask, 0, np.full(normals.centres.shape[:2], MAX_STALL_COUNT))
    converged = np.zeros(stalls.shape, dtype=bool)
    last_change, last_log_f = np.full(stalls.shape, np.inf), np.full(stalls.shape, -np.inf)
    for _ in range(max_steps):
        log_f, gradient, curvature = _compute_value_gradient_and_curvature(density, normals)
        if not np.isfinite(log_f).any(axis=1).all():
            raise FloatingPointError("the log density is not finite at any start of the search")
        step, curvatures, axes = _compute_newton_step_and_eigenpairs(gradient, curvature)
        # Short steps skip the line search, so that the result is a smooth function of θ.
        active = stalls < MAX_STALL_COUNT
        if (is_long := (np.abs(step).max(axis=(2, 3)) > STENCIL_STEP) & active).any():
            trials = normals.transform_draws(step * BACKTRACKING_FACTORS)
            gains = evaluate_log_density(density, trials) - log_f[..., None]
            factors = np.where(gains.max(axis=2) > 0, BACKTRACKING_FACTORS[gains.argmax(axis=2)], 0)
            step[is_long] *= factors[is_long][:, None, None]

        change = np.maximum(np.abs(step[..., 0]), np.abs(np.log(curvatures))).max(axis=2)
        improved = log_f > last_log_f + MIN_LOG_DENSITY_INCREASE
        stalled = (change > STALL_STEP_RATIO * last_change) & ~improved
        clipped = (curvatures <= CURVATURE_BOUNDS[0]) | (curvatures >= CURVATURE_BOUNDS[1])
        rescaling = clipped.any(axis=2) & (change == last_change)
        next_change = change * np.where(np.isinf(last_change), 1, change / (last_change + 1e-300))
        converged |= (
            (np.minimum(change, next_change) < CONVERGENCE_TOLERANCE)
            | (stalled & (change < ROUNDING_TOLERANCE))
        ) & active
        stalls += stalled & ~converged & ~(rescaling & np.isfinite(log_f))
        damping = np.where(stalls < MAX_STALL_COUNT, 0.5 ** np.maximum(stalls - 1, 0), 0)[..., None]
        root = np.linalg.cholesky((axes / (curvatures**damping)[..., None, :]) @ axes.mT)
        normals = NormalComponents(
            normals.transform_draws(step * damping[..., None])[..., 0],
            normals.cholesky_factors @ root,
        )
        if (converged | (stalls >= MAX_STALL_COUNT)).all():
            break
        last_change, last_log_f = change, log_f
    return ModeEstimate(normals, log_f, converged)


def _compute_newton_step_and_eigenpairs(
    gradient: Array, curvature: Array
) -> tuple[Array, Array, Array]:
    """Return the step, and the eigenvalues and eigenvectors of the safeguarded `curvature`."""
    eigenvalues, axes = np.linalg.eigh(curvature)
    curvatures = np.abs(eigenvalues).clip(*CURVATURE_BOUNDS)
    step = (axes.mT @ gradient[..., None])[..., 0] / curvatures  # in the basis of `axes`
    # The gradient may vanish between modes, so step at least 1 SD along negative curvature.
    step = np.where(eigenvalues < 0, np.copysign(np.maximum(np.abs(step), 1), step), step)
    return axes @ step[..., None], curvatures, axes
