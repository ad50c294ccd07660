"""Safeguarded Newton and BFGS ascent (Nocedal and Wright, 2006, §3.4 and §6.1).

    θ ← θ + t·|I|⁻¹·g

g is the gradient, and |I| is minus the Hessian with its eigenvalues made positive, so the step is
always an ascent direction. t is halved until the objective increases, and θ is clipped to its
bounds. For BFGS, a `SecantInformation` replaces I. `backtrack_block_steps_in_place` halves the step
separately in each block of an objective that is a sum over independent blocks.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentmc.numerics import Array

INITIAL_MAX_STEP = 2.0  # working parameters are of order 1; a step at the limit doubles it
# Newton's method converges quadratically, so such a step leaves a gain of about 10⁻⁷.
MAX_UNCHECKED_GAIN, MAX_UNCHECKED_STEP = 5e-4, 0.05


class ObjectivePoint(Protocol):
    """An objective's value at one θ."""

    theta: Array
    value: float


class FirstOrderPoint(ObjectivePoint, Protocol):
    @property
    def gradient(self) -> Array: ...


class SecondOrderPoint(ObjectivePoint, Protocol):
    @property
    def derivatives(self) -> tuple[Array, ...]: ...


@dataclass
class FailedEvaluation:
    """A θ at which the objective cannot be computed."""

    theta: Array
    value: float = -math.inf


@dataclass
class ObjectiveValue:
    """An objective at `theta`. `derivatives` is (g, I), or empty if computed separately."""

    theta: Array
    value: float
    derivatives: tuple[Array, ...] = ()


class OptimisationResult[P: ObjectivePoint](NamedTuple):
    point: P
    converged: bool


def maximise_by_newton[P: ObjectivePoint](
    objective: Callable[[Array], P],
    point: P,
    bounds: tuple[Array, Array],
    tolerance: float = 1e-10,
    max_iterations: int = 100,
    max_halvings: int = 20,
    derivatives: Callable[[P], tuple[Array, Array]] = attrgetter("derivatives"),
    initial_max_step: float = INITIAL_MAX_STEP,
    should_terminate: Callable[[P, float], bool] | None = None,
) -> OptimisationResult[P]:
    """Maximise `objective` from `point`, until the predicted gain is below `tolerance` / 2.

    `derivatives` returns g and I. It is called once for each accepted point, and for no other.
    `should_terminate` receives an accepted point and its predicted gain, and may stop the search.
    """
    (lower, upper), max_step = bounds, initial_max_step
    for _ in range(max_iterations):
        gradient, information = derivatives(point)
        step = compute_newton_step(
            gradient, information, ~find_active_bound_mask(point.theta, gradient, bounds)
        )
        decrement = gradient @ step  # the Newton decrement: twice the predicted gain
        if decrement < tolerance:
            return OptimisationResult(point, True)
        if should_terminate and should_terminate(point, decrement / 2):
            break
        step *= min(1.0, max_step / np.abs(step).max())
        for _ in range(max_halvings):
            with suppress(FloatingPointError):  # e.g. at a standard deviation of exactly 0
                trial = objective((point.theta + step).clip(lower, upper))
                if trial.value > point.value:
                    break
            step /= 2
        else:
            # A gain below the objective's rounding error is undetectable.
            return OptimisationResult(point, bool(decrement < 1e-12 * max(abs(point.value), 1e4)))
        point, max_step = trial, max(initial_max_step, 2 * float(np.abs(step).max()))
    return OptimisationResult(point, False)


def find_argmax_by_newton[P: SecondOrderPoint](
    objective: Callable[[Array], P], point: P, bounds: tuple[Array, Array], iterations: int
) -> Array:
    """Return only the θ of `maximise_by_newton`, without evaluating a short final step."""
    final_steps: list[Array] = []

    def should_terminate(point: P, gain: float) -> bool:
        if gain < MAX_UNCHECKED_GAIN:
            gradient, information = point.derivatives
            step = compute_newton_step(
                gradient, information, ~find_active_bound_mask(point.theta, gradient, bounds)
            )
            if np.abs(step).max() < MAX_UNCHECKED_STEP:
                final_steps.append(step)
        return bool(final_steps)

    final_point = maximise_by_newton(
        objective, point, bounds, 1e-14, iterations, 12, should_terminate=should_terminate
    ).point
    return (final_point.theta + sum(final_steps)).clip(*bounds)


def find_active_bound_mask(theta: Array, gradient: Array, bounds: tuple[Array, Array]) -> Array:
    """Return a mask of the coordinates that are at a bound with `gradient` pointing outwards."""
    return np.where(gradient < 0, theta <= bounds[0], theta >= bounds[1])


def make_bounds_fixing_coordinates(
    theta: Array, fixed_mask: Array, bounds: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return `bounds` with both limits set to `theta` in the `fixed_mask` coordinates."""
    return np.where(fixed_mask, theta, bounds[0]), np.where(fixed_mask, theta, bounds[1])


def compute_newton_step(gradient: Array, information: Array, free_mask: Array) -> Array:
    """Return an ascent direction in the `free_mask` coordinates, even where not concave."""
    if np.count_nonzero(free_mask) < len(free_mask):
        step = np.zeros(len(gradient))
        if free_mask.any():
            step[free_mask] = compute_newton_step(
                gradient[free_mask], information[np.ix_(free_mask, free_mask)], free_mask[free_mask]
            )
        return step
    curvatures, axes = np.linalg.eigh(information)
    min_curvature = 1e-12 * max(-curvatures[0], curvatures[-1]) + 1e-100
    return axes @ (gradient @ axes / np.maximum(np.abs(curvatures), min_curvature))


def invert_information(information: Array, fixed_mask: Array) -> Array | None:
    """Return the covariance given the `fixed_mask` coordinates; None if not positive definite."""
    free: Any = np.ix_(~fixed_mask, ~fixed_mask) if fixed_mask.any() else ...
    covariance = np.zeros(information.shape)
    if not fixed_mask.all():
        curvatures, axes = np.linalg.eigh(information[free])
        if not curvatures[0] > 1e-13 * curvatures[-1] > 0:
            return None
        covariance[free] = (axes / curvatures) @ axes.T
    return covariance


def compute_sandwich_covariance(information: Array, gradient_covariance: Array) -> Array:
    """Return I⁻¹·V·I⁻¹, the covariance of a maximiser whose gradient has covariance V."""
    inverse = np.linalg.pinv(information, hermitian=True)
    return inverse @ gradient_covariance @ inverse


def compute_bfgs_updated_matrix(matrix: Array, change: Array, image: Array) -> Array:
    """Return the minimal update of the positive definite `matrix` that maps `change` to `image`.

    With a step and the decrease in the gradient, this is BFGS on minus the Hessian. With the two
    swapped it is DFP on the inverse. `matrix` is unchanged if the curvature condition fails.
    """
    mapped = matrix @ change
    if not change @ image > 1e-10 * (change @ mapped) > 0:
        return matrix
    return (
        matrix
        - np.outer(mapped, mapped) / (change @ mapped)
        + np.outer(image, image) / (change @ image)
    )


def make_positive_definite(information: Array) -> Array:
    """Return `information` with each eigenvalue replaced by its absolute value, bounded below."""
    curvatures, axes = np.linalg.eigh(information)
    return (axes * np.maximum(np.abs(curvatures), 1e-12 * np.abs(curvatures).max())) @ axes.T


@dataclass
class SecantInformation:
    """A quasi-Newton estimate of the information, updated from the gradients at accepted points."""

    matrix: Array
    update_rule: Callable[[Array, Array, Array], Array] = compute_bfgs_updated_matrix
    last_theta_and_gradient: tuple[Array, Array] | None = None

    def update_matrix(self, theta: Array, gradient: Array) -> Array:
        """Update `matrix` with the `gradient` at `theta`, and return it."""
        if self.last_theta_and_gradient is not None:
            self.matrix = self.update_rule(
                self.matrix,
                theta - self.last_theta_and_gradient[0],
                self.last_theta_and_gradient[1] - gradient,
            )
        self.last_theta_and_gradient = theta, gradient
        return self.matrix

    def update_and_get_derivatives(self, point: FirstOrderPoint) -> tuple[Array, Array]:
        """Return g and the updated I at `point`, as `derivatives` for `maximise_by_newton`."""
        return point.gradient, self.update_matrix(point.theta, point.gradient)


def backtrack_block_steps_in_place[T: tuple[Any, ...]](
    evaluate: Callable[[Array], T],
    min_values: Array | float,
    point: Array,
    step: Array,
    block_indices: Array | EllipsisType = ...,
    max_halvings: int = 60,
) -> tuple[T, bool]:
    """Halve `step` in place, in each block whose value at `point + step` is below `min_values`.

    The first item from `evaluate` holds the blocks' values, and `block_indices` gives the block of
    each coordinate. By default there is one block. Return the last evaluation, and whether every
    block accepted it.
    """
    for _ in range(max_halvings):
        trial = evaluate(point + step)
        if (accepted := trial[0] >= min_values).all():
            return trial, True
        step[~accepted[block_indices]] /= 2
    return trial, False
