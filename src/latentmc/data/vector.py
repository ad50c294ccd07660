"""The typed values of a column, or of an expression in a formula."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np

from latentmc.numerics import Array

MILLISECONDS_PER_DAY = 86_400_000


class VectorKind(StrEnum):
    """R's types. Each value is the type's name in error messages."""

    NUMBER = "numbers"
    LOGICAL = "TRUE and FALSE"
    DATE = "dates"
    TEXT = "text"
    FACTOR = "a factor"
    MATRIX = "several columns"


@dataclass(frozen=True)
class Vector:
    """Typed values stored as floats, with NaN for a missing value.

    TRUE is 1, a date is days since 1970, and text or a factor is an index into `levels`. A matrix
    has one column for each of its `levels`.
    """

    kind: VectorKind
    values: Array
    levels: Sequence[str] = ()
    is_column: bool = True  # otherwise a constant, or a list such as c(1, 2)
    contrast: str = "treatment"

    @property
    def has_levels(self) -> bool:
        return self.kind in (VectorKind.TEXT, VectorKind.FACTOR)

    @property
    def codes(self) -> Array:
        """Indices into `levels`, with −1 for a missing value."""
        return np.nan_to_num(self.values, nan=-1).astype(np.intp)

    def expand_level_values_to_rows(self, values: Any) -> Array:
        """Return each row's entry of `values`, which has one per level. Missing rows give NaN."""
        return np.append(np.asarray(values, dtype=float), np.nan)[self.codes]

    def recode_to_levels(self, levels: Sequence[str]) -> Self:
        """Return a copy recoded to `levels`. A label that is not in `levels` becomes missing."""
        indices = {level: index for index, level in enumerate(levels)}
        values = self.expand_level_values_to_rows(
            [indices.get(level, np.nan) for level in self.levels]
        )
        return replace(self, values=values, levels=list(levels))

    def select_rows_and_drop_levels(self, row_mask: Array) -> Self:
        """Return the rows in `row_mask`, with unused levels dropped."""
        subset = replace(self, values=self.values[row_mask])
        if not self.has_levels:
            return subset
        used = np.bincount(subset.codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return subset
        levels = [level for level, is_used in zip(self.levels, used, strict=True) if is_used]
        return replace(
            subset, values=subset.expand_level_values_to_rows(used.cumsum() - 1), levels=levels
        )

    def to_factor(self) -> Vector:
        """Return a factor with one level for each distinct value, in ascending order."""
        if self.has_levels:
            return replace(self, kind=VectorKind.FACTOR)
        if self.kind is VectorKind.LOGICAL:
            return replace(self, kind=VectorKind.FACTOR, levels=("FALSE", "TRUE"))
        distinct = np.unique(self.values[~np.isnan(self.values)])
        codes = np.where(np.isnan(self.values), np.nan, np.searchsorted(distinct, self.values))
        labels = (
            format_date_labels(distinct)
            if self.kind is VectorKind.DATE
            else format_number_labels(distinct)
        )
        factor = Vector(VectorKind.FACTOR, codes, labels, self.is_column)
        return factor.recode_to_levels(
            list(dict.fromkeys(labels))
        )  # 0.1 + 0.2 and 0.3 are one level


def convert_to_int_if_integral(column: Any) -> Any:
    """Return `column` as integers if it is an array of integral floats, and else unchanged."""
    is_integral = isinstance(column, np.ndarray) and column.dtype.kind == "f"
    is_integral = is_integral and (np.abs(column) < 2**53).all() and (column % 1 == 0).all()
    return column.astype(int) if is_integral else column


def format_number_labels(numbers: Array) -> list[str]:
    return [f"{x + 0:.0f}" if x.is_integer() else f"{x:.15g}" for x in numbers.tolist()]


def format_date_labels(days: Array) -> list[str]:
    """Format `days` since 1970 as ISO dates, with times if any value is fractional."""
    instants = np.round(days * MILLISECONDS_PER_DAY).astype("datetime64[ms]")
    return np.datetime_as_string(instants, "auto" if (days % 1).any() else "D").tolist()


def sort_unique_labels(labels: Sequence[str]) -> list[str]:
    """Return the distinct `labels` sorted case-insensitively, as by R in an English locale."""
    return sorted(sorted(dict.fromkeys(labels)), key=str.casefold)
