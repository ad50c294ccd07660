"""Validation and conversion of the arguments of formula functions."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np

from latentmc.data.vector import Vector, VectorKind
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

MAX_COLUMN_COUNT = 200  # of a design matrix, and so of any one variable
MAX_ENTRY_COUNT = 1e8  # rows times columns


def make_constant_vector(value: object, kind: VectorKind = VectorKind.NUMBER) -> Vector:
    return Vector(kind, np.array(value, dtype=float), is_column=False)


TRUE = make_constant_vector(1, VectorKind.LOGICAL)
FALSE = make_constant_vector(0, VectorKind.LOGICAL)


def require_numeric_values(x: Vector) -> Array:
    """Return the values of `x`, which must be numbers, logicals or dates (days since 1970)."""
    if x.has_levels or x.kind is VectorKind.MATRIX:
        raise InputError(f"needs numbers, and has {x.kind}")
    return x.values


_training_row_count: ContextVar[int | None] = ContextVar("training_row_count", default=None)


def restrict_to_training_rows(row_count: int) -> AbstractContextManager[Any]:
    """Return a context in which column statistics use only the first `row_count` rows."""
    return _training_row_count.set(row_count)


def require_finite_training_values(x: Vector) -> Array:
    """Return the non-missing values of `x` in the training rows. They must all be finite."""
    values = require_numeric_values(x)
    values = values[: _training_row_count.get()] if x.is_column else values
    observed = values[~np.isnan(values)]
    if not np.isfinite(observed).all() or not len(observed):
        raise InputError("needs finite values")
    return observed


def parse_number_list_argument(x: Vector, option: str) -> Array:
    if x.is_column or x.has_levels or np.isnan(x.values).any():
        raise InputError(f"{option} takes numbers, as in c(1, 2)")
    return np.atleast_1d(x.values)


def parse_number_argument(x: Vector, option: str) -> float:
    if x.is_column or x.has_levels or x.values.size != 1 or not np.isfinite(x.values).all():
        raise InputError(f"{option} takes one number")
    return x.values.item()


def parse_integer_argument(x: Vector, option: str, minimum: int = 1) -> int:
    value = parse_number_argument(x, option)
    if value % 1 or not minimum <= value <= MAX_COLUMN_COUNT:
        raise InputError(f"{option} takes an integer from {minimum} to {MAX_COLUMN_COUNT}")
    return int(value)


def parse_logical_argument(x: Vector, option: str) -> bool:
    if x.is_column or x.kind is not VectorKind.LOGICAL or x.values.size != 1 or np.isnan(x.values):
        raise InputError(f"{option} takes TRUE or FALSE")
    return bool(x.values)


def parse_label_list_argument(x: Vector, option: str) -> list[str]:
    """Return the constant strings or numbers in `x`, formatted as factor levels."""
    if x.is_column or np.isnan(x.values).any():
        raise InputError(f'{option} takes labels, as in c("low", "high")')
    factor = x.to_factor()
    return [factor.levels[code] for code in np.atleast_1d(factor.codes)]


def validate_design_matrix_size(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT or row_count * column_count > MAX_ENTRY_COUNT:
        raise InputError(
            f"has {column_count:,} coefficients for {row_count:,} rows; the limits are "
            f"{MAX_COLUMN_COUNT} coefficients and {MAX_ENTRY_COUNT:.0e} matrix entries"
        )


def make_vector_shaped_like_operands(kind: VectorKind, values: Array, *operands: Vector) -> Vector:
    """Return `values` as a vector that is a column if any of `operands` is a column."""
    return Vector(
        kind, np.asarray(values, dtype=float), is_column=any(x.is_column for x in operands)
    )


def validate_operand_lengths(*operands: Vector) -> None:
    """Reject non-scalar `operands` of different lengths, which R would silently recycle."""
    lengths = {(x.is_column, x.values.size) for x in operands if x.is_column or x.values.size > 1}
    if len(lengths) > 1:
        raise InputError("pairs a list with values of another length; to test a set, use %in%")
