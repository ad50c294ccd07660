"""A user's data as a typed table, with error messages that name the row and the column."""

import copy
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from latentmc.data.column import (
    AMBIGUOUS_MISSING_MARKERS,
    TypedColumn,
    ValidationIssue,
    parse_column,
)
from latentmc.data.containers import RawTable, load_raw_table
from latentmc.data.delimited import ColumnNameIndex
from latentmc.data.vector import (
    MILLISECONDS_PER_DAY,
    Vector,
    VectorKind,
    convert_to_int_if_integral,
)
from latentmc.numerics import Array
from latentmc.settings.errors import InputError, suggest_allowed_names

TOTAL_LABEL_PATTERN = r"(grand |overall )?totals?:?|sum:?"
MIN_ADDEND_COUNT = 5  # fewer counts often sum to the next one by coincidence
TOTAL_TOLERANCE = 1e-3  # relative to the sum of absolute values
COUNT_TOLERANCE = 1e-6  # allows for rounding error, as in 0.1 * 30


class DataTable:
    """Lazily typed columns, with a `row_mask` of the retained rows.

    `get_column`, `get_typed_vector` and `get_factor_for_all_rows` return all rows. The other
    accessors return only the retained rows.
    """

    def __init__(
        self, raw_table: RawTable, required_columns: Iterable[str], check_totals: bool = True
    ) -> None:
        self._raw_table, self._name_index = raw_table, ColumnNameIndex(raw_table.column_names)
        self._parsed_columns: dict[int, TypedColumn] = {}
        self.required_columns = list(required_columns)
        self.row_mask = np.ones(len(raw_table.row_numbers), dtype=bool)
        self.notes = list(raw_table.notes)
        self.missing_counts: dict[str, int] = {}  # dropped rows, by their first missing variable
        for name in self.required_columns:
            self.get_column_index(name)
        if check_totals:
            self._validate_no_totals_row()

    @classmethod
    def from_source(
        cls, source: Any, required_columns: Sequence[str], check_totals: bool = True
    ) -> DataTable:
        """Load a text or Parquet file, a pandas, polars or Arrow table, or a dict of columns.

        Raise `InputError` if one of `required_columns` is absent or, with `check_totals`, if the
        last row holds totals.
        """
        return cls(load_raw_table(source, required_columns), required_columns, check_totals)

    def select_rows(self, row_indices: Array) -> DataTable:
        """Return a shallow copy that retains only the rows at `row_indices`."""
        subset = copy.copy(self)
        subset.row_mask = np.isin(np.arange(len(self.row_mask)), row_indices)
        return subset

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the columns that have been parsed, and not the data source."""
        used = {index: column.raw_values for index, column in self._parsed_columns.items()}
        return vars(self) | {"_raw_table": self._raw_table._replace(get_column=used.__getitem__)}

    def __len__(self) -> int:
        return int(self.row_mask.sum())

    @property
    def column_names(self) -> list[str]:
        """The names of all columns except a column of row names."""
        return [name.strip() for name in self._raw_table.column_names_except_index]

    def get_column_index(self, name: str) -> int:
        indices = self._name_index.find_indices(name)
        if not indices:
            raise InputError(
                f"has no column '{name}'; {suggest_allowed_names(name, self.column_names[:40])}"
            )
        if len(indices) > 1:
            raise InputError(f"has {len(indices)} columns called '{name}'")
        return indices[0]

    def get_column(self, name: str) -> TypedColumn:
        index = self.get_column_index(name)
        if index not in self._parsed_columns:
            self._parsed_columns[index] = parse_column(
                self._raw_table.get_column(index), name, self._raw_table.decimal_comma
            )
        return self._parsed_columns[index]

    def drop_missing_rows(self, name: str, missing: Array) -> None:
        """Drop the rows in `missing`, a mask over all rows, and count them under `name`."""
        if missing.all():
            raise InputError(f"has no row with a value of {name}")
        if count := int((missing & self.row_mask).sum()):
            self.missing_counts[name] = self.missing_counts.get(name, 0) + count
            self.row_mask &= ~missing
        if not self.row_mask.any():
            raise InputError(f"has no row with a value in each of {', '.join(self.missing_counts)}")

    def drop_incomplete_rows(self, names: Iterable[str] | None = None) -> None:
        for name in self.required_columns if names is None else names:
            self.drop_missing_rows(name, self.get_column(name).missing_mask)

    def raise_if_any_row_invalid(
        self, name: str, invalid: Array, message: str, values: Array | None = None
    ) -> None:
        """Raise `InputError` with `message` for the first retained row in the mask `invalid`.

        The error shows that row's entry of `values`, or by default its raw value in column `name`.
        """
        if not invalid.any():
            return
        first, other_count = int(np.argmax(invalid)), int(invalid.sum()) - 1
        row = int(np.flatnonzero(self.row_mask)[first])
        value = self.get_column(name).raw_values[row].as_py() if values is None else values[first]
        value_text = f"{value:.15g}" if isinstance(value, float) else repr(str(value).strip())
        suffix = f" (and {other_count:,} more)" if other_count else ""
        raise InputError(
            f"row {self._raw_table.row_numbers[row]}{suffix}, {name}: {value_text} {message}"
        )

    def _raise_for_issues(self, name: str, issues: Iterable[ValidationIssue]) -> None:
        for issue in issues:
            self.raise_if_any_row_invalid(name, issue.row_mask[self.row_mask], issue.message)

    def get_typed_vector(self, name: str) -> Vector:
        """Return the validated column `name` as numbers, logicals, dates, text or a factor."""
        column = self.get_column(name)
        self._raise_for_issues(name, column.value_issues)
        if not column.vector.has_levels:
            return column.vector
        self._validate_levels(name, column.vector)
        if column.vector.kind is not VectorKind.FACTOR:
            levels = column.vector.select_rows_and_drop_levels(self.row_mask).levels
            if duplicates := _format_first_near_duplicate_pair(levels):
                raise InputError(
                    f"the column {name} has both {duplicates}; spell them alike, or write "
                    f"factor({name}) to keep them apart"
                )
        return column.vector

    def get_factor_for_all_rows(self, name: str) -> Vector:
        """Return the validated column `name` as a factor, whatever its type."""
        column = self.get_column(name)
        self._raise_for_issues(name, column.label_issues)
        self._validate_levels(name, column.label_factor)
        if duplicates := _format_first_near_duplicate_pair(column.label_factor.levels):
            self.notes.append(f"{name} has both {duplicates}, which count as different groups")
        return column.label_factor

    def to_pandas_values(self, name: str, as_labels: bool = False) -> Any:
        """Return the retained rows of column `name` as an array for a DataFrame.

        Labels are returned if `as_labels`, or if parsing would merge integers such as 01 and 1.
        """
        column = self.get_column(name)
        vector = column.vector
        if not as_labels and vector.kind is VectorKind.NUMBER and _has_only_integer_values(column):
            as_labels = len(column.label_factor.levels) > len(
                np.unique(vector.values[~column.missing_mask])
            )
        vector = column.label_factor if as_labels else vector
        if vector.kind is VectorKind.FACTOR and not as_labels:
            return pd.Categorical.from_codes(vector.codes[self.row_mask], list(vector.levels))
        if vector.has_levels:
            return np.array([*vector.levels, None], dtype=object)[vector.codes[self.row_mask]]
        values = vector.values[self.row_mask]
        if vector.kind is VectorKind.DATE:
            return np.round(values * MILLISECONDS_PER_DAY).astype("datetime64[ms]")
        return (
            pd.array(values, "boolean")
            if vector.kind is VectorKind.LOGICAL
            else convert_to_int_if_integral(values)
        )

    def has_column(self, name: str) -> bool:
        return bool(self._name_index.find_indices(name))

    def get_grouping_factor(self, name: str) -> Vector:
        return self.get_factor_for_all_rows(name).select_rows_and_drop_levels(self.row_mask)

    def get_numeric_values(self, name: str) -> Array:
        """Return column `name` as floats: NaN if missing, 1 for TRUE, and days for a date."""
        column = self.get_column(name)
        if column.vector.kind is VectorKind.FACTOR:  # its levels may be numbers
            column = parse_column(column.raw_values.dictionary_decode(), name)
        if column.vector.has_levels:
            self.raise_if_any_row_invalid(
                name, ~column.missing_mask[self.row_mask], "is not a finite number"
            )
        self._raise_for_issues(name, column.value_issues)
        return column.vector.values[self.row_mask]

    def require_nonnegative_integers(self, name: str, values: Array | None = None) -> Array:
        """Return `values` (by default column `name`), validated and rounded as counts."""
        values = self.get_numeric_values(name) if values is None else values
        rounded = np.round(values) + 0.0
        invalid = (rounded < 0) | (np.abs(values - rounded) > COUNT_TOLERANCE) | (values > 1e15)
        self.raise_if_any_row_invalid(name, invalid, "is not a count", values)
        return rounded

    def get_binary_values(self, name: str, hint: str = "") -> Array:
        """Return column `name` as 1, 0 or NaN, from those numbers, logicals or two levels."""
        if self.get_column(name).vector.has_levels:
            return self.encode_success_indicator(
                name, self.get_column(name).label_factor.select_rows_and_drop_levels(self.row_mask)
            )
        values = self.get_numeric_values(name)
        invalid = (values != 0) & (values != 1) & ~np.isnan(values)
        self.raise_if_any_row_invalid(name, invalid, f"is not 0 or 1{hint}")
        return values

    def encode_success_indicator(self, name: str, factor: Vector) -> Array:
        """Encode the first level of `factor` as 0 and the second as 1, ignoring letter case."""
        codes_by_level: dict[str, int] = {}
        codes = factor.expand_level_values_to_rows(
            [codes_by_level.setdefault(x.casefold(), len(codes_by_level)) for x in factor.levels]
        )
        levels = list(codes_by_level)
        observed = codes[~np.isnan(codes)].astype(int)
        frequent = np.argsort(-np.bincount(observed), kind="stable")[:2]
        if len(levels) > 2:
            invalid = ~np.isin(codes, frequent) & ~np.isnan(codes)
            message = f"is a third value beside {' and '.join(levels[i] for i in frequent)}"
            self.raise_if_any_row_invalid(
                name, invalid, message, np.array([*factor.levels, ""], object)[factor.codes]
            )
        if levels:
            self.notes.append(f"{name} = '{factor.levels[-1]}' is the success")
        return codes

    def _validate_levels(self, name: str, factor: Vector) -> None:
        """Reject levels that differ only invisibly, and note those that resemble missing values."""
        for level in (
            level for level in factor.levels if level.casefold() in AMBIGUOUS_MISSING_MARKERS
        ):
            self.notes.append(f"'{level}' is a level of {name}; a missing value is written NA")
        if (text := "".join(factor.levels)).isprintable() and "  " not in text:
            return
        first_indices: dict[str, int] = {}
        for index, level in enumerate(factor.levels):
            first = first_indices.setdefault(_remove_invisible_characters(level), index)
            if first != index:
                shorter, longer = sorted([first, index], key=lambda i: len(factor.levels[i]))
                message = f"differs from {factor.levels[shorter]!r} only by invisible characters"
                self.raise_if_any_row_invalid(name, factor.values[self.row_mask] == longer, message)

    def _validate_no_totals_row(self) -> None:
        """Raise `InputError` if the last row is labelled as a total or sums the rows above."""
        if len(self.row_mask) < 3:
            return
        columns = [self.get_column(name) for name in self.required_columns]
        vectors = [column.vector for column in columns if not np.isnan(column.vector.values[-1])]
        ratings = [
            _rate_evidence_of_total_in_last_value(vector.values)
            for vector in vectors
            if vector.kind is VectorKind.NUMBER
        ]
        probable_count = ratings.count("probable")
        has_repeated_level = any(
            (v.values == v.values[-1]).sum() > 1 for v in vectors if v.has_levels
        )
        names, variables = (
            self._raw_table.column_names,
            set(self._raw_table.column_names_except_index),
        )
        label_indices = [i for i, name in enumerate(names) if not i or name not in variables]
        candidates = [
            *map(self._raw_table.get_column, label_indices),
            *(column.raw_values for column in columns),
        ]
        if (
            any(map(_has_total_label_in_last_row, candidates))
            or probable_count > 1
            or (probable_count and all(ratings) and not has_repeated_level)
        ):
            row = self._raw_table.row_numbers[-1]
            raise InputError(f"row {row}, the last, holds totals and no observation; delete it")


def _has_only_integer_values(column: TypedColumn) -> bool:
    return bool((np.nan_to_num(column.vector.values, posinf=0, neginf=0) % 1 == 0).all())


def _has_total_label_in_last_row(raw_values: pa.Array) -> bool:
    last = raw_values[-1].as_py()
    if not (isinstance(last, str) and re.fullmatch(TOTAL_LABEL_PATTERN, last.strip().casefold())):
        return False
    return raw_values.to_pylist().count(last) == 1  # a repeated label is an ordinary level


def _rate_evidence_of_total_in_last_value(values: Array) -> Literal["", "possible", "probable"]:
    """Rate the evidence that the last of `values` is the sum of the others, up to rounding.

    Return "" if it is not the sum, and "possible" if the match could be a coincidence.
    """
    above, last = np.nan_to_num(values[:-1], posinf=0, neginf=0), values[-1]
    difference, scale = abs(last - above.sum()), np.abs(above).sum()
    if not difference <= TOTAL_TOLERANCE * scale:
        return ""
    is_outlier = abs(last) > 2 * np.abs(above).max()
    matches_many_digits = difference <= 1e-12 * scale and abs(last - round(last, 3)) > 1e-9
    is_probable = np.count_nonzero(above) >= MIN_ADDEND_COUNT and (
        is_outlier or matches_many_digits
    )
    return "probable" if is_probable else "possible"


def _remove_invisible_characters(label: str) -> str:
    tokens = (
        "".join(c for c in token if unicodedata.category(c)[0] != "C") for token in label.split()
    )
    return " ".join(filter(None, tokens))


def _format_first_near_duplicate_pair(levels: Sequence[str]) -> str:
    """Format the first two `levels` that differ only in case or final full stops, or return ''."""
    seen: dict[str, str] = {}
    for level in levels:
        if (first := seen.setdefault(level.casefold().rstrip("."), level)) != level:
            return f"'{first}' and '{level}'"
    return ""
