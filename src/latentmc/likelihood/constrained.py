"""A likelihood with some named parameters fixed at given values.

The fixed values define a manifold c(θ) = 0 in the working space, with the Jacobian N = ∂c/∂θ. Each
θ is first projected onto the manifold. With the projector Π onto its tangent space, and the
Lagrange multipliers λ from ∇ℓ ≈ Nᵀλ, the tangential gradient and information are

    Π·∇ℓ    and    Π·(I + Σₖ λₖ·∇²cₖ)·Π.

In the normal directions the information is set to an arbitrary positive value, so that an
unconstrained optimiser can be used.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from latentmc.likelihood.base import LikelihoodEvaluation, MarginalLikelihood, WeightDiagnostics
from latentmc.models.base import Problem
from latentmc.models.parameter_space import validate_parameter_name
from latentmc.numerics import Array
from latentmc.numerics.differences import (
    compute_numerical_hessian_of_sum,
    differentiate_by_central_differences,
)
from latentmc.settings.errors import InputError

DIFFERENCE_STEP = 1e-6  # on the working scale
PROJECTION_TOLERANCE = 1e-11  # the distance from the manifold, on the working scale
MAX_PROJECTION_STEPS = 100
# A coordinate is released from a boundary by this fraction of the distance to its default start.
BOUNDARY_RELEASE_FRACTION = 0.5


class InfeasibleConstraintError(FloatingPointError):
    """No nearby θ satisfies the constraint."""


def drop_unidentified_parameters(problem: Problem, values: Mapping[str, float]) -> dict[str, float]:
    """Return `values` without unidentified parameters, which would make the manifold non-smooth."""
    unidentified = problem.space.list_unidentified_parameters(values)
    return {name: value for name, value in values.items() if name not in unidentified}


class ParameterConstraint:
    """The constraint c(θ) = 0 that fixes the named parameters at the natural-scale `values`."""

    def __init__(self, problem: Problem, values: Mapping[str, float]) -> None:
        self.problem, self.space, self.values = problem, problem.space, dict(values)
        # A parameter depends on few coordinates. Find them at a generic θ, and difference only
        # those.
        generic = problem.start() + 0.1 * np.cos(np.arange(len(problem.lower)))
        residuals, deltas = self.compute_residuals(generic), 0.1 * np.eye(len(generic))
        self.involved_indices = np.flatnonzero(
            [(self.compute_residuals(generic + delta) != residuals).any() for delta in deltas]
        )

    @classmethod
    def from_user_values(cls, problem: Problem, values: Mapping[str, float]) -> Self:
        """Validate the names and ranges of `values`, and return their constraint."""
        for name, value in values.items():
            validate_parameter_name(name, problem.names)
            index = problem.names.index(name)
            lower, upper = problem.space.natural_bounds[index]
            if not (
                lower < value < upper or (value == 0 and problem.space.zero_allowed_mask[index])
            ):
                raise InputError(
                    f"{name} must lie strictly between {lower:g} and {upper:g}, not {value:g}"
                )
        return cls(problem, drop_unidentified_parameters(problem, values))

    def with_parameter_value(self, name: str, value: float) -> ParameterConstraint:
        """Return a copy in which the already fixed parameter `name` equals `value`."""
        constraint = object.__new__(ParameterConstraint)
        vars(constraint).update(vars(self), values=self.values | {name: value})
        return constraint

    def compute_residuals(self, theta: Array) -> Array:
        """Return c(`theta`), concatenated over the fixed parameters."""
        residuals = (
            self.space.compute_constraint_residuals(theta, name, value)
            for name, value in self.values.items()
        )
        return np.concatenate([np.empty(0), *residuals])

    def compute_residuals_with_coordinates(
        self, theta: Array, indices: Array, replacement_values: Array
    ) -> Array:
        """Return c at a copy of `theta` whose `indices` are set to `replacement_values`."""
        theta = theta.copy()
        theta[indices] = replacement_values
        return self.compute_residuals(theta)

    def compute_jacobian(self, theta: Array) -> Array:
        """Return N at `theta`, with zero columns for the coordinates that stay on a boundary."""
        free = self.involved_indices[~self.space.find_boundary_mask(theta)[self.involved_indices]]
        steps = DIFFERENCE_STEP * np.maximum(1.0, np.abs(theta[free]))
        jacobian = np.zeros((len(self.compute_residuals(theta)), len(theta)))
        residuals = partial(self.compute_residuals_with_coordinates, theta, free)
        jacobian[:, free] = differentiate_by_central_differences(residuals, theta[free], steps).T
        return jacobian

    def compute_projected_theta_and_jacobian(self, theta: Array) -> tuple[Array, Array]:
        """Project `theta` onto the manifold by Gauss–Newton steps; return the point and its N."""
        for _ in range(MAX_PROJECTION_STEPS):
            residuals, jacobian = self.compute_residuals(theta), self.compute_jacobian(theta)
            norms = np.linalg.norm(jacobian, axis=1)
            if not np.isfinite(norms).all() or (np.abs(residuals[norms == 0]) > 1e-12).any():
                break
            norms[norms == 0] = 1
            distance = np.linalg.norm(residuals / norms)
            if distance < PROJECTION_TOLERANCE * max(1.0, np.abs(theta).max()):
                return theta, jacobian
            step = np.linalg.lstsq(jacobian / norms[:, None], -residuals / norms, 1e-8)[0]
            for _ in range(60):
                trial = (theta + step).clip(self.problem.lower, self.problem.upper)
                if np.linalg.norm(self.compute_residuals(trial) / norms) < distance:
                    break
                step /= 2
            else:
                break
            # A standard deviation counts as a boundary only if it is exactly 0.
            theta = np.where((np.abs(trial) < 1e-9 * np.abs(step)) & (step != 0), 0, trial)
        raise InfeasibleConstraintError("the fixed parameter values are jointly infeasible")

    def move_off_boundary(self, theta: Array) -> Array:
        """Return `theta` with each boundary coordinate moved towards the default start."""
        start = self.problem.start()
        return np.where(
            self.space.find_boundary_mask(theta),
            theta + BOUNDARY_RELEASE_FRACTION * (start - theta),
            theta,
        )

    def find_feasible_starts(self, theta: Array) -> list[Array]:
        """Return the feasible projections of `theta` and of `theta` moved off its boundaries."""
        starts = []
        for start in {x.tobytes(): x for x in (theta, self.move_off_boundary(theta))}.values():
            with suppress(InfeasibleConstraintError):
                starts.append(self.compute_projected_theta_and_jacobian(start)[0])
        return starts


def compute_tangent_projector(jacobian: Array) -> Array:
    """Return Π, the orthogonal projector onto the null space of `jacobian`."""
    norms = np.linalg.norm(jacobian, axis=1, keepdims=True)
    directions = jacobian / np.where(norms, norms, 1)
    return np.eye(jacobian.shape[1]) - np.linalg.pinv(directions, 1e-8) @ directions


class ConstrainedEvaluation(LikelihoodEvaluation):
    """An evaluation on the manifold, with derivatives projected onto its tangent space."""

    def __init__(
        self, inner: LikelihoodEvaluation, constraint: ParameterConstraint, jacobian: Array
    ) -> None:
        self.unconstrained, self.constraint, self.constraint_jacobian = inner, constraint, jacobian
        self.theta, self.value, self.scales = inner.theta, inner.value, inner.scales
        self.warning, self.is_multimodal = inner.warning, inner.is_multimodal

    @cached_property
    def tangent_projector(self) -> Array:
        return compute_tangent_projector(self.constraint_jacobian)

    @cached_property
    def gradient(self) -> Array:
        """The unconstrained gradient, projected onto the constraint's tangent space."""
        return self.tangent_projector @ self.unconstrained.gradient

    @cached_property
    def lagrange_multipliers(self) -> Array:
        norms = np.linalg.norm(self.constraint_jacobian, axis=1) + 1e-300
        return (
            np.linalg.lstsq(self.constraint_jacobian.T / norms, self.unconstrained.gradient, 1e-8)[
                0
            ]
            / norms
        )

    def compute_profile_slope(self, name: str, step: float) -> float:
        """Return −λ·∂c/∂value, the slope of the profile log-likelihood in the parameter `name`.

        `step` is the finite-difference step in the parameter's fixed value.
        """
        shifted = self.constraint.with_parameter_value(name, self.constraint.values[name] + step)
        change = shifted.compute_residuals(self.theta) - self.constraint.compute_residuals(
            self.theta
        )
        return float(-self.lagrange_multipliers @ change / step)

    def project_and_regularise_information(self, information: Array) -> Array:
        """Return Π·`information`·Π plus a positive multiple of the normal-space projector."""
        normal = np.eye(len(self.theta)) - self.tangent_projector
        penalty = max(1.0, float(np.abs(np.sum(normal * information))))
        return self.tangent_projector @ information @ self.tangent_projector + penalty * normal

    def information(self) -> Array:
        self.unconstrained.scales, involved = self.scales, self.constraint.involved_indices

        residuals = partial(
            self.constraint.compute_residuals_with_coordinates, self.theta, involved
        )
        information = self.unconstrained.information().copy()
        steps = np.full(len(involved), 1e-4)
        information[np.ix_(involved, involved)] += compute_numerical_hessian_of_sum(
            lambda x: self.lagrange_multipliers * residuals(x), self.theta[involved], steps
        )
        return self.project_and_regularise_information(information)

    def approximate_information(self) -> Array | None:
        information = self.unconstrained.approximate_information()
        return None if information is None else self.project_and_regularise_information(information)

    @property
    def value_mcse(self) -> float:
        return self.unconstrained.value_mcse

    def compute_difference_mcse(self, other: ConstrainedEvaluation) -> float:
        return self.unconstrained.compute_difference_mcse(other.unconstrained)

    @property
    def gradient_covariance(self) -> Array:
        return (
            self.tangent_projector @ self.unconstrained.gradient_covariance @ self.tangent_projector
        )

    @property
    def weight_diagnostics(self) -> WeightDiagnostics | None:
        return self.unconstrained.weight_diagnostics


@dataclass
class ConstrainedLikelihood(MarginalLikelihood):
    """The likelihood `unconstrained`, restricted to the manifold of `constraint`."""

    unconstrained: MarginalLikelihood
    constraint: ParameterConstraint

    def __post_init__(self) -> None:
        self.problem = self.unconstrained.problem
        self.uses_importance_weights = self.unconstrained.uses_importance_weights

    def at(
        self, theta: Array, scales: Array, warm_start: ConstrainedEvaluation | None = None
    ) -> ConstrainedEvaluation:
        theta, jacobian = self.constraint.compute_projected_theta_and_jacobian(theta)
        inner = self.unconstrained.at(
            theta, scales, warm_start.unconstrained if warm_start else None
        )
        inner.scales = scales
        return ConstrainedEvaluation(inner, self.constraint, jacobian)

    @property
    def draws(self) -> int:
        return self.unconstrained.draws

    def with_tuned_proposal(
        self, evaluation: ConstrainedEvaluation, rng: np.random.Generator
    ) -> Self:
        return replace(
            self,
            unconstrained=self.unconstrained.with_tuned_proposal(evaluation.unconstrained, rng),
        )

    def with_larger_sample(self, draws: float, rng: np.random.Generator) -> Self:
        return replace(self, unconstrained=self.unconstrained.with_larger_sample(draws, rng))

    def with_thinned_sample(self) -> Self:
        return replace(self, unconstrained=self.unconstrained.with_thinned_sample())
