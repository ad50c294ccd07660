"""Covariance structures of the effects u = Λ·v, where R·v ~ N(0, I) for a precision root R."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import linalg

from latentmc.numerics import Array
from latentmc.settings.errors import InputError

MAX_SD = 100.0
# The squared cosine between the intercept and a covariate whose mean is ten SDs from 0.
COLLINEAR_SQUARED_COSINE = 0.99
WELL_DETERMINED_Z_SCORE = 4  # estimate / SE, as from about ten informative groups
# Estimate / SE, as from about 300 groups. The log-likelihood at a boundary is then hundreds lower.
FAR_FROM_BOUNDARY_Z_SCORE = 25
ZERO_EIGENVALUE_TOLERANCE = 1e-12  # the rounding error in a correlation matrix's eigenvalues


class CovarianceTerm(ABC):
    """A random term that adds z[i]·Λ·v[codes[i]] to the linear predictor of row i.

    In the methods, `theta` holds only this term's working parameters. It begins with the entries of
    Λ, which may have either sign, so that a variance of zero is an interior point. The default
    methods assume two parameters: a standard deviation, and a *shape* that sets the correlation
    between levels.
    """

    label: str
    effect_names: tuple[str, ...]
    names: tuple[str, ...]
    codes: Array  # the level index of each row
    levels: Any  # the label of each level
    z: Array  # (rows, dimension)
    upper_bounds: Array  # on the absolute value of each working parameter
    shape_starts: tuple[float, ...]  # start values of the shape
    shape_boundary_message: str  # the `reason` if the shape is at its bound
    scale_entry_count = 1  # the number of free entries of Λ
    parameter_effect_indices: Array = np.arange(2)  # equal for the parameters in one row of Λ
    reporting_matrix: Array = np.ones((1, 1))  # maps effects to the units of the data columns
    collinearity_warning = ""  # see `ParameterSpace.flat_likelihood_warning_or_empty`
    # (2, pairs): the levels that are dependent under the prior.
    dependent_level_pairs: Array = np.empty((2, 0), dtype=int)

    @property
    def dimension(self) -> int:
        return self.z.shape[1]

    def build_scale_matrix(self, theta: Array) -> Array:
        """Return the lower triangular Λ of one level."""
        return theta[:1, None]

    def build_precision_root(self, theta: Array) -> Any:
        """Return R, where Q = RᵀR: lower triangular, sparse or dense, or None for the identity."""
        return None

    @abstractmethod
    def to_natural(self, theta: Array, response_scale: float) -> Array: ...

    @abstractmethod
    def to_working(self, values: Array, response_scale: float) -> Array: ...

    def list_unidentified_at_zero(self, name: str) -> list[str]:
        return [other for other in self.names if other != name]

    def compute_constraint_residuals(
        self, theta: Array, response_scale: float, index: int, value: float
    ) -> Array:
        """Return smooth residuals that are 0 if and only if `names[index]` equals `value`.

        The shape is evaluated at unit variance, so that it is also defined at zero variance.
        """
        if not self.names[index].startswith("sd_"):
            return self.to_natural(np.array([1, theta[1]]), response_scale)[[index]] - value
        return self.to_natural(theta, response_scale)[[index]] - value if value else theta[:1]

    def to_working_allowing_zero_sd(self, values: Array, response_scale: float) -> Array:
        """Convert `values` as `to_working` does, but also accept a variance of 0."""
        sd = next(x for name, x in zip(self.names, values, strict=True) if name.startswith("sd_"))
        return self.build_working_start(0) if sd == 0 else self.to_working(values, response_scale)

    def build_working_start(self, sd: float) -> Array:
        return np.array([sd, self.shape_starts[0]])

    def generate_restarts(self, theta: Array, standard_errors: Array, sd: float) -> list[Array]:
        """Return interior starts that may reach a maximum other than `theta`."""
        sd = max(sd, abs(theta[0])) if abs(theta[0]) > standard_errors[0] else sd
        return [np.array([sd, shape]) for shape in self.shape_starts]

    def is_far_from_boundaries(self, theta: Array, standard_errors: Array) -> bool:
        """Return whether `theta` is so precise that restarts at the boundaries can be skipped."""
        return bool((np.abs(theta) > FAR_FROM_BOUNDARY_Z_SCORE * standard_errors).all())

    def remove_level_correlation(self, theta: Array) -> Array:
        """Return `theta` with the same variance and no correlation between levels."""
        return theta

    def compute_scale_norm(self, theta: Array) -> float:
        """Return the Frobenius norm of Λ."""
        return float(np.linalg.norm(self.build_scale_matrix(theta)))

    def compute_alignment_signs(self, theta: Array, reference: Array) -> Array:
        """Return the signs that bring `theta` closest to `reference` without changing the model."""
        return np.array([math.copysign(1, theta[0] * reference[0]), 1])

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        """Return the points near `theta` with zero variance, or with the shape at its bound."""
        points = []
        if theta[0] ** 2 * curvatures[0] < 1:  # within a standard error of zero
            points.append(np.append(0.0, theta[1]))
        if curvatures[1] < 1:
            points.append(np.append(theta[0], self._get_shape_bound(theta[1])))
        return points

    def _get_shape_bound(self, shape: float) -> float:
        return math.copysign(self.upper_bounds[1], shape)

    def find_boundary_mask(self, theta: Array) -> Array:
        """Return a mask of the coordinates that are fixed because `theta` is on a boundary."""
        return np.array(
            [theta[0] == 0, theta[0] == 0 or theta[1] == self._get_shape_bound(theta[1])]
        )

    def describe_boundary(self, theta: Array) -> str:
        if theta[0] == 0:
            return f"the variance of {self.label} is estimated at 0"
        return self.shape_boundary_message if self.find_boundary_mask(theta)[1] else ""


def require_positive(values: Array, names: tuple[str, ...]) -> None:
    if not (values > 0).all():
        raise InputError(f"{' and '.join(names)} must be positive")


class GroupedTerm(CovarianceTerm):
    """Independent effects for each level of a factor.

    Each of `column_sets` maps effect names to covariates. Effects are correlated within a set, and
    independent between sets.
    """

    def __init__(
        self, label: str, codes: Array, levels: Any, column_sets: list[dict[str, Array]]
    ) -> None:
        self.label, self.codes, self.levels = label, codes, levels
        self.effect_names = tuple(name for columns in column_sets for name in columns)
        # Orthonormal columns keep Λ of order one for any units and origins of the covariates.
        factors = [np.linalg.qr(np.column_stack(list(columns.values()))) for columns in column_sets]
        signs = [np.sign(r.diagonal()) * math.sqrt(len(codes)) for _, r in factors]
        self.z = np.hstack([q * sign for (q, _), sign in zip(factors, signs, strict=True)])
        self.reporting_matrix = linalg.block_diag(
            *(np.linalg.inv(r) for _, r in factors)
        ) * np.hstack(signs)
        set_indices = np.repeat(
            np.arange(len(column_sets)), [len(columns) for columns in column_sets]
        )
        self._correlated_set_masks = [set_indices == index for index in range(len(column_sets))]
        self._free_entry_indices = np.nonzero(np.tril(set_indices[:, None] == set_indices))
        self._correlated_pairs = [
            p for p in combinations(range(self.dimension), 2) if len(set(set_indices[[*p]])) == 1
        ]
        self.parameter_effect_indices = self._free_entry_indices[0]
        self.scale_entry_count = len(self.parameter_effect_indices)
        self.upper_bounds = np.full(self.scale_entry_count, MAX_SD)
        suffixes = ["" if name == "intercept" else f"_{name}" for name in self.effect_names]
        self.names = (
            *(f"sd_{label}{suffix}" for suffix in suffixes),
            *(f"corr_{label}{suffixes[a]}{suffixes[b]}" for a, b in self._correlated_pairs),
        )

    @cached_property
    def collinearity_warning(self) -> str:  # type: ignore[override]
        """A warning if uncorrelated effects have nearly collinear columns; otherwise empty."""
        is_collinear = np.triu((self.z.T @ self.z / len(self.z)) ** 2 > COLLINEAR_SQUARED_COSINE, 1)
        if not is_collinear.any():
            return ""
        first, second = np.argwhere(is_collinear)[0]
        return (
            f"{self.names[first]} and {self.names[second]} lie on a ridge, since the columns "
            f"{self.effect_names[first]} and {self.effect_names[second]} are almost "
            "proportional; centre the covariate, or let the effects be correlated"
        )

    def build_scale_matrix(self, theta: Array) -> Array:
        scale = np.zeros((self.dimension, self.dimension))
        scale[self._free_entry_indices] = theta
        return scale

    def list_unidentified_at_zero(self, name: str) -> list[str]:
        pairs = zip(self.names[self.dimension :], self._correlated_pairs, strict=True)
        return [correlation for correlation, pair in pairs if self.names.index(name) in pair]

    def compute_reported_covariance_root(self, theta: Array, response_scale: float) -> Array:
        """Return a square root of the covariance of one level's reported effects."""
        return self.reporting_matrix @ self.build_scale_matrix(theta) * response_scale

    def compute_constraint_residuals(
        self, theta: Array, response_scale: float, index: int, value: float
    ) -> Array:
        """Return residuals that are smooth at sd = 0, unlike a norm or a correlation."""
        root = self.compute_reported_covariance_root(theta, response_scale)
        if index < self.dimension:
            return np.linalg.norm(root[[index]], axis=1) - value if value else root[index]
        first, second = root[list(self._correlated_pairs[index - self.dimension])]
        return np.array([first @ second - value * math.sqrt((first @ first) * (second @ second))])

    def to_natural(self, theta: Array, response_scale: float) -> Array:
        root = self.compute_reported_covariance_root(theta, response_scale)
        sds = np.linalg.norm(root, axis=1)
        directions = root / np.maximum(sds, 1e-300)[:, None]
        return np.array([*sds, *(directions[a] @ directions[b] for a, b in self._correlated_pairs)])

    def _unpack_sds_and_correlation_matrix(self, values: Array) -> tuple[Array, Array]:
        """Return the standard deviations and the correlation matrix in the natural `values`."""
        correlation = np.eye(self.dimension)
        for (a, b), value in zip(self._correlated_pairs, values[self.dimension :], strict=True):
            correlation[a, b] = correlation[b, a] = value
        return values[: self.dimension], correlation

    def to_working_allowing_zero_sd(self, values: Array, response_scale: float) -> Array:
        """Convert `values`; use QR if the covariance is singular, since Cholesky then fails."""
        sds, correlation = self._unpack_sds_and_correlation_matrix(values)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        if (
            (sds < 0).any()
            or eigenvalues[0] < -ZERO_EIGENVALUE_TOLERANCE
            or (sds.all() and eigenvalues[0] > ZERO_EIGENVALUE_TOLERANCE)
        ):
            return self.to_working(values, response_scale)
        root = (np.linalg.inv(self.reporting_matrix) * sds / response_scale) @ (
            eigenvectors * np.sqrt(eigenvalues.clip(0))
        )
        scale = np.zeros(root.shape)
        for mask in self._correlated_set_masks:
            scale[np.ix_(mask, mask)] = np.linalg.qr(root[mask].T).R.T
        return scale[self._free_entry_indices]

    def to_working(self, values: Array, response_scale: float) -> Array:
        sds, correlation = self._unpack_sds_and_correlation_matrix(values)
        require_positive(sds, self.names[: self.dimension])
        transform = np.linalg.inv(self.reporting_matrix) * sds / response_scale
        try:
            return np.linalg.cholesky(transform @ correlation @ transform.T)[
                self._free_entry_indices
            ]
        except np.linalg.LinAlgError:
            raise InputError(
                f"the correlations of {self.label} are not positive definite"
            ) from None

    def build_working_start(self, sd: float) -> Array:
        return np.diag([sd] + [sd / 2] * (self.dimension - 1))[self._free_entry_indices]

    def generate_restarts(self, theta: Array, standard_errors: Array, sd: float) -> list[Array]:
        """Return starts with much larger variances, and with each effect's correlations negated.

        The list is empty if `theta` is well determined.
        """
        if self.compute_scale_norm(theta) > WELL_DETERMINED_Z_SCORE * self.compute_scale_norm(
            standard_errors
        ):
            return []
        rows, columns = self._free_entry_indices
        inflated = np.diag(3 * np.linalg.norm(self.build_scale_matrix(theta), axis=1).clip(sd))[
            self._free_entry_indices
        ]
        masks = ((rows == effect) != (columns == effect) for effect in range(self.dimension))
        reflections = np.unique([np.where(mask, -theta, theta) for mask in masks], axis=0)
        return [inflated, *reflections]

    def compute_alignment_signs(self, theta: Array, reference: Array) -> Array:
        columns = self._free_entry_indices[1]
        return np.copysign(1, np.bincount(columns, theta * reference))[columns]

    def is_identified(self) -> bool:
        """Return whether every change in the effects' covariance changes that of some group."""
        if self.dimension == 1:
            return True
        pairs = np.ndindex(self.dimension, self.dimension)
        products = np.array(
            [np.bincount(self.codes, self.z[:, a] * self.z[:, b]) for a, b in pairs]
        )
        gram = (products @ products.T).reshape((self.dimension,) * 4)
        a, b = (index[:, None] for index in self._free_entry_indices)
        eigenvalues = np.linalg.eigvalsh(gram[a, a.T, b, b.T] + gram[a, b.T, b, a.T])
        return bool(eigenvalues[0] > 1e-12 * eigenvalues[-1])

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        """Return the points near `theta` of lower rank, then those with one variance at 0."""
        rows, columns = self._free_entry_indices
        is_far = theta**2 * curvatures >= 1
        ranks = [rank for rank in range(self.dimension) if not is_far[columns >= rank].any()]
        effects = [row for row in range(self.dimension) if not is_far[rows == row].any()]
        points = [np.where(columns >= rank, 0.0, theta) for rank in ranks]
        return points + [
            self._remove_effect_variance(theta, row) for row in effects if self.dimension > 1
        ]

    def _remove_effect_variance(self, theta: Array, effect: int) -> Array:
        """Zero the row and column `effect` of Λ, preserving the other effects' covariance."""
        others = np.arange(self.dimension) != effect
        scale = np.zeros((self.dimension, self.dimension))
        scale[np.ix_(others, others)] = np.linalg.qr(self.build_scale_matrix(theta)[others].T).R.T
        return np.where(np.abs(scale) > 1e-12, scale, 0.0)[self._free_entry_indices]

    def find_boundary_mask(self, theta: Array) -> Array:
        rows, columns = self._free_entry_indices
        is_zero_pivot = theta[rows == columns] == 0
        return (theta == 0) & (is_zero_pivot[rows] | is_zero_pivot[columns])

    def describe_boundary(self, theta: Array) -> str:
        if theta.all():
            return ""
        sds = self.to_natural(theta, 1.0)[: self.dimension]
        if zero_names := [name for name, sd in zip(self.names, sds, strict=False) if sd == 0]:
            return f"{', '.join(zero_names)} is estimated at 0"
        is_singular = self.find_boundary_mask(theta).any()
        return f"the effects of {self.label} are perfectly correlated" if is_singular else ""
