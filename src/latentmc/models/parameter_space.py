"""A problem's parameter space: its boundaries, label symmetries and restart points.

`theta` is on the working scale, and `values` are the named parameters on the natural scale.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Protocol

import numpy as np

from latentmc.numerics import Array
from latentmc.settings.errors import InputError, suggest_allowed_names


class Parameterisation(Protocol):
    """The members of `Problem` that the default parameter space uses."""

    names: tuple[str, ...]
    lower: Array
    upper: Array

    def natural(self, theta: Array) -> Array: ...

    def start(self) -> Array: ...


def validate_parameter_name(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise InputError(f"unknown parameter '{name}'; {suggest_allowed_names(name, names)}")


class ParameterSpace[P: Parameterisation]:
    """A stateless view of `problem`. The default has no boundary and no label symmetry."""

    def __init__(self, problem: P) -> None:
        self.problem, self.names = problem, problem.names

    @property
    def flat_likelihood_warning_or_empty(self) -> str:
        """Why the design makes the likelihood nearly flat in some direction; otherwise empty."""
        return ""

    @property
    def unbounded_warning_or_empty(self) -> str:
        """Why the data make the likelihood unbounded; otherwise empty."""
        return ""

    @property
    def natural_bounds(self) -> Array:
        """The lower and upper bound of each named parameter, with shape (parameters, 2)."""
        return np.tile([-np.inf, np.inf], (len(self.names), 1))

    @property
    def wald_testable_mask(self) -> Array:
        """The named parameters to which a Wald test of 0 applies."""
        return np.isinf(self.natural_bounds).all(axis=1)

    @property
    def zero_allowed_mask(self) -> Array:
        """The standard deviations that may be fixed at 0, which removes their effects."""
        return np.zeros(len(self.names), dtype=bool)

    @property
    def infinity_allowed_mask(self) -> Array:
        """The named parameters for which infinity is a valid boundary value."""
        return np.zeros(len(self.names), dtype=bool)

    def validate_within_bounds(self, theta: Array) -> None:
        if not ((self.problem.lower <= theta) & (theta <= self.problem.upper)).all():
            raise InputError("is outside the model's parameter set")

    def list_unidentified_at_zero(self, name: str) -> list[str]:
        """Return the parameters that are not identified when the standard deviation `name` is 0."""
        return []

    def list_unidentified_parameters(self, fixed: Mapping[str, float]) -> list[str]:
        """Return the parameters that are not identified under the `fixed` values."""
        zeros = [sd for sd in compress(self.names, self.zero_allowed_mask) if fixed.get(sd) == 0]
        return [name for sd in zeros for name in self.list_unidentified_at_zero(sd)]

    def list_free_parameters(self, fixed: Mapping[str, float]) -> list[str]:
        """Return the named parameters that are neither in `fixed` nor unidentified under it."""
        excluded = {*fixed, *self.list_unidentified_parameters(fixed)}
        return [name for name in self.names if name not in excluded]

    def compute_constraint_residuals(self, theta: Array, name: str, value: float) -> Array:
        """Return c(`theta`), which is smooth, and 0 if and only if `name` equals `value`."""
        return self.problem.natural(theta)[[self.names.index(name)]] - value

    def generate_restarts(self, theta: Array, standard_errors: Array) -> list[Array]:
        """Return starts that may reach a higher maximum than `theta`, given `standard_errors`."""
        return self.find_boundary_candidates(theta, 0 * standard_errors)

    def propose_point_on_divergence_ray(self, theta: Array) -> Array | None:
        """Return a point beyond `theta` on a ray where the likelihood may have no maximum."""
        return None

    def find_possibly_divergent_mask(self, theta: Array) -> Array:
        """Return a mask of the coordinates that can tend to infinity without meeting a boundary."""
        return np.zeros(len(theta), dtype=bool)

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        """Return boundary points near `theta`, whose information has the diagonal `curvatures`."""
        return []

    def draw_random_start(self, rng: np.random.Generator, centre: Array | None = None) -> Array:
        """Return a random start for a global search, as a perturbation of `centre` if given."""
        centre = self.problem.start() if centre is None else centre
        start = centre + rng.normal(0, 0.3, len(centre))
        return start.clip(self.problem.lower, self.problem.upper)

    def draw_large_random_perturbation(self, rng: np.random.Generator, centre: Array) -> Array:
        """Return a larger perturbation of `centre`, for the last stage of a global search."""
        return self.draw_random_start(rng, centre)

    def find_relabelling_matrix(self, theta: Array, reference: Array | None) -> Array | None:
        """Return the matrix that gives `theta` the labels of `reference`; None is the identity."""
        return None

    def apply_relabelling(self, theta: Array, reference: Array | None = None) -> Array:
        """Return `theta` with the labels of `reference`, by default in canonical order."""
        relabelling = self.find_relabelling_matrix(theta, reference)
        return theta if relabelling is None else relabelling @ theta

    def align_labels_to_last_row(self, thetas: Array) -> Array:
        """Give each row of `thetas` the labels of the last, so that rows can be averaged."""
        return thetas

    def find_boundary_mask(self, theta: Array) -> Array:
        """Return a mask of the coordinates that are fixed because `theta` is on a boundary."""
        return self.problem.lower == self.problem.upper

    def describe_boundary(self, theta: Array) -> str:
        """Return a message that names the boundary that `theta` is on; otherwise empty."""
        return ""

    def find_natural_boundary_mask(self, values: Array) -> Array:
        """Return a mask of the `values` that are on a boundary up to rounding error."""
        return np.zeros(len(values), dtype=bool)

    def snap_to_boundary(self, values: Array) -> Array:
        """Return `values`, with each that is on a boundary set exactly to its bound."""
        return values

    def describe_degeneracy(self, theta: Array) -> str:
        """Return why `theta` is an invalid estimate at any likelihood; otherwise empty."""
        return ""

    def has_enough_data_per_component(self, theta: Array) -> bool:
        """Return whether every component has enough observations to be estimated at `theta`."""
        return True

    def is_at_search_bound(self, theta: Array) -> bool:
        """Return whether `theta` is at a working bound that is not a boundary of the model."""
        at_bound = (theta <= self.problem.lower) | (theta >= self.problem.upper)
        return bool((at_bound & ~self.find_boundary_mask(theta)).any())
