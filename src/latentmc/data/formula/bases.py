"""Polynomial and spline bases that match R's stats::poly, splines::bs and splines::ns.

As in R, a basis is computed from every row where x is observed, even if the row is incomplete.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentmc.data.formula.arguments import (
    FALSE,
    make_constant_vector,
    parse_integer_argument,
    parse_logical_argument,
    parse_number_list_argument,
    require_finite_training_values,
    require_numeric_values,
    validate_design_matrix_size,
)
from latentmc.data.vector import Vector, VectorKind
from latentmc.numerics import Array
from latentmc.progress import exclude_from_timing
from latentmc.settings.errors import InputError

LINEAR_DEGREE, CUBIC_DEGREE = make_constant_vector(1), make_constant_vector(3)


def _evaluate_basis_columns(
    x: Vector, column_count: int, basis: Callable[[Array], Array]
) -> Vector:
    """Return `basis` evaluated at `x`, shape (rows, `column_count`), with NaN where `x` is."""
    if not x.is_column:
        raise InputError("needs a column")
    validate_design_matrix_size(len(x.values), column_count)
    require_finite_training_values(x)  # raises for infinite values
    values = np.full((len(x.values), column_count), np.nan)
    values[~np.isnan(x.values)] = basis(require_numeric_values(x)[~np.isnan(x.values)])
    if column_count == 1:  # R omits the numeric suffix of a single column
        return Vector(VectorKind.NUMBER, values[:, 0])
    return Vector(VectorKind.MATRIX, values, [str(column + 1) for column in range(column_count)])


def build_polynomial_basis(
    x: Vector, degree: Vector = LINEAR_DEGREE, *, raw: Vector = FALSE
) -> Vector:
    """Return x, x², … up to `degree`, orthonormal and orthogonal to 1 unless `raw`."""
    max_power = parse_integer_argument(degree, "degree")
    if parse_logical_argument(raw, "raw"):
        return _evaluate_basis_columns(
            x, max_power, lambda values: values[:, None] ** np.arange(1, max_power + 1)
        )
    if len(np.unique(observed := require_finite_training_values(x))) <= max_power:
        raise InputError("needs more distinct values than its degree")
    with exclude_from_timing():
        from formulaic.transforms import poly

    # Standardise, so that high powers do not overflow.
    centre, sd, state = (observed.mean(), observed.std(), dict[str, Any]())
    validate_design_matrix_size(len(x.values), max_power)
    poly((observed - centre) / sd, max_power, _state=state)
    return _evaluate_basis_columns(
        x, max_power, lambda values: poly((values - centre) / sd, max_power, _state=state)
    )


def _select_interior_and_boundary_knots(
    x: Vector, df: Vector | None, knots: Vector | None, boundary_knots: Vector | None, base_df: int
) -> tuple[Array, Array]:
    """Return the interior knots (by default `df` − `base_df` quantiles) and the boundary knots."""
    observed = require_finite_training_values(x)
    boundary = (
        np.sort(parse_number_list_argument(boundary_knots, "Boundary.knots"))
        if boundary_knots
        else np.quantile(observed, [0, 1])
    )
    if len(boundary) != 2 or not 0 < boundary[1] - boundary[0] < np.inf:
        raise InputError("needs two different boundary knots")
    if knots:
        interior = np.sort(parse_number_list_argument(knots, "knots"))
    else:
        count = parse_integer_argument(df, "df", max(1, base_df)) - base_df if df else 0
        inside = observed[(boundary[0] <= observed) & (observed <= boundary[1])]
        interior = np.quantile(
            inside if len(inside) else observed, np.linspace(0, 1, count + 2)[1:-1]
        )
    if not ((boundary[0] < interior) & (interior < boundary[1])).all():
        raise InputError("has a knot on or outside its boundary; lower df, or give other knots")
    return interior, boundary


def _make_b_spline_basis_function(
    interior: Array, boundary: Array, degree: int
) -> Callable[..., Array]:
    """Return the B-spline basis as a function of x and the order of the derivative."""
    with exclude_from_timing():
        from scipy.interpolate import BSpline

    knots = np.sort(np.append(boundary.repeat(degree + 1), interior))
    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)


def build_b_spline_basis(
    x: Vector, df: Vector | None = None, knots: Vector | None = None, degree: Vector = CUBIC_DEGREE,
    intercept: Vector = FALSE, Boundary_knots: Vector | None = None,
) -> Vector:  # fmt: skip
    """Return the B-spline basis of `x`. The outer polynomials extrapolate beyond the boundary."""
    power = parse_integer_argument(degree, "degree")
    start = int(not parse_logical_argument(intercept, "intercept"))
    interior, boundary = _select_interior_and_boundary_knots(
        x, df, knots, Boundary_knots, power + 1 - start
    )
    splines = _make_b_spline_basis_function(interior, boundary, power)
    return _evaluate_basis_columns(
        x, len(interior) + power + 1 - start, lambda values: splines(values)[:, start:]
    )


def build_natural_spline_basis(
    x: Vector, df: Vector | None = None, knots: Vector | None = None,
    intercept: Vector = FALSE, Boundary_knots: Vector | None = None,
) -> Vector:  # fmt: skip
    """Return the natural cubic spline basis of `x`, which is linear beyond the boundary knots."""
    start = int(not parse_logical_argument(intercept, "intercept"))
    interior, boundary = _select_interior_and_boundary_knots(
        x, df, knots, Boundary_knots, 2 - start
    )
    splines = _make_b_spline_basis_function(interior, boundary, 3)
    null_space = np.linalg.qr(splines(boundary, 2)[:, start:].T, mode="complete")[0][:, 2:]

    def evaluate_basis(values: Array) -> Array:
        clipped = values.clip(*boundary)
        extrapolated = splines(clipped) + (values - clipped)[:, None] * splines(clipped, 1)
        return extrapolated[:, start:] @ null_space

    return _evaluate_basis_columns(x, null_space.shape[1], evaluate_basis)
