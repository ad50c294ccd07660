"""Inference of a column's type from its values, independently of the file format."""

import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from latentmc.data.vector import Vector, VectorKind, sort_unique_labels
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

MISSING_MARKERS = ("", "NA", ".", "#N/A", "NaN", "nan")
# Missing in a column of numbers or dates, but valid levels in a column of text.
AMBIGUOUS_MISSING_MARKERS = ("na", "n/a", "null", "nan")
NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+|\d*,\d+)([eE][+-]?\d+)?"
FORMATTED_NUMBER_PATTERN = r"[+-]?[$€£]? ?[+-]?\d[\d.,' ]* ?[%$€£]?"
TIME_ZONE_PATTERN = r"(Z|UTC|[+-]\d\d(:?\d\d)?)"
ISO_DATE_PATTERN = (
    rf"\d{{4}}[-/]\d\d?[-/]\d\d?([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?{TIME_ZONE_PATTERN}?)?"
)
_MONTH_PATTERN = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
LOCAL_DATE_PATTERN = (
    rf"(\d\d?[./-]\d\d?[./-]|\d\d?[ -]{_MONTH_PATTERN}[ -]|{_MONTH_PATTERN} \d\d?,? )"
    r"(\d\d|\d{4})( \d\d?:.*)?"
)
DATE_PATTERN = f"{ISO_DATE_PATTERN}|{LOCAL_DATE_PATTERN}"
ROUNDED_ID_PATTERN = r"\d[.,]\d+[eE]\+(1[1-9]|[2-9]\d)"  # a long integer rounded by a spreadsheet
UNIX_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


class ValidationIssue(NamedTuple):
    """A mask of invalid rows, with the error message for them."""

    row_mask: Array
    message: str


@dataclass
class TypedColumn:
    """A column, usable as typed values (`vector`) or as verbatim labels (`labels`)."""

    raw_values: pa.Array
    vector: Vector
    value_issues: list[ValidationIssue] = field(default_factory=list)  # apply to `vector`
    label_issues: list[ValidationIssue] = field(default_factory=list)  # apply to `labels`
    encoded_text: tuple[Array, pa.Array] | None = None  # codes and strings, if parsed from text

    @cached_property
    def missing_mask(self) -> Array:
        return self.encoded_text[0] < 0 if self.encoded_text else np.isnan(self.vector.values)

    @cached_property
    def label_factor(self) -> Vector:
        """The column as a factor. Numbers and dates ascend, and long integer ids stay exact."""
        if pa.types.is_integer(self.raw_values.type) and self.vector.kind is VectorKind.NUMBER:
            distinct = pc.unique(self.raw_values).drop_null().sort()
            codes = _to_float_array(pc.index_in(self.raw_values, distinct))
            return Vector(VectorKind.FACTOR, codes, distinct.cast(pa.string()).to_pylist())
        if self.encoded_text is None:
            return self.vector.to_factor()
        text_vector = _make_text_vector(*self.encoded_text)
        numbers = np.full(len(text_vector.levels) + 1, np.inf)
        numbers[text_vector.codes] = np.nan_to_num(self.vector.values, nan=np.inf)
        order = [
            label for _, label in sorted(zip(numbers.tolist(), text_vector.levels, strict=False))
        ]
        factor = text_vector.recode_to_levels(order).to_factor()
        # Normalise decimal commas and integers saved as floats, unless that merges levels.
        normalised = [label.replace(",", ".").removesuffix(".0") or "0" for label in order]
        return (
            replace(factor, levels=normalised)
            if len(set(normalised)) == len(normalised)
            else factor
        )


def parse_column(raw_values: pa.Array, name: str, decimal_comma: bool = False) -> TypedColumn:
    """Infer the type of `raw_values`, the column `name`, and return the typed column.

    If `decimal_comma` is true, the comma in 1,250 is a decimal separator.
    """
    arrow_type = raw_values.type
    if pa.types.is_dictionary(arrow_type):
        return _parse_categorical_column(raw_values, name)
    if pa.types.is_boolean(arrow_type):
        return TypedColumn(raw_values, Vector(VectorKind.LOGICAL, _to_float_array(raw_values)))
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        return _parse_numeric_column(raw_values, name)
    if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
        times = pd.to_datetime(raw_values.to_pandas())
        utc_days = _to_days_since_epoch(pd.to_datetime(times, utc=True))
        local_days = _to_days_since_epoch(times.dt.tz_localize(None).dt.tz_localize("UTC"))
        return TypedColumn(
            raw_values, Vector(VectorKind.DATE, _select_local_or_utc_days(local_days, utc_days))
        )
    if pa.types.is_duration(arrow_type):
        days = raw_values.to_pandas().dt.total_seconds().to_numpy() / 86_400
        return TypedColumn(raw_values, Vector(VectorKind.NUMBER, days))
    try:
        return _infer_column_from_strings(raw_values.cast(pa.large_string()), name, decimal_comma)
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        raise InputError(f"the column {name} has the unsupported type {arrow_type}") from None


def normalise_unicode_and_strip(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def parse_iso_dates_to_epoch_days(text: list[str]) -> Array:
    """Return days since 1970 for each year-first date in `text`, and NaN for other strings."""
    strings = pd.Series(text, dtype="string").str.replace("/", "-").str.replace(" UTC", "Z")
    strings = strings.where(_compute_full_match_mask(pa.array(text, pa.string()), ISO_DATE_PATTERN))
    without_zone = strings.str.replace(rf"(:\d\d(\.\d+)?) ?{TIME_ZONE_PATTERN}$", r"\1", regex=True)
    local_days, utc_days = (
        _to_days_since_epoch(pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce"))
        for dates in (without_zone, strings)
    )
    return _select_local_or_utc_days(local_days, utc_days)


def _select_local_or_utc_days(local_days: Array, utc_days: Array) -> Array:
    """Return `local_days` if all have the same time of day, and otherwise `utc_days`.

    Daily observations then stay an integer number of days apart across daylight saving changes.
    """
    hours = np.round(local_days[~np.isnan(local_days)] % 1, 7)
    return local_days if len(np.unique(hours)) == 1 else utc_days


def _to_days_since_epoch(timestamps: pd.Series) -> Array:
    return ((timestamps - UNIX_EPOCH).dt.total_seconds() / 86_400).to_numpy(dtype=float)


def _to_float_array(raw_values: pa.Array) -> Array:
    return raw_values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _compute_full_match_mask(text: pa.Array, pattern: str) -> Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def _parse_numeric_column(raw_values: pa.Array, name: str) -> TypedColumn:
    values = _to_float_array(raw_values)
    infinite = ValidationIssue(np.isinf(values), "is not a finite number")
    column = TypedColumn(raw_values, Vector(VectorKind.NUMBER, values), [infinite])
    if pa.types.is_floating(raw_values.type):
        max_exact_integer = 2.0 ** (np.finfo(raw_values.type.to_pandas_dtype()).nmant + 1)
        message = f"is too long for a float, which may have merged labels; store {name} as text"
        column.label_issues.append(ValidationIssue(np.abs(values) >= max_exact_integer, message))
    return column


def _normalise_to_codes_and_levels(raw_values: pa.DictionaryArray) -> tuple[Array, pa.Array]:
    """Return each row's code (−1 if missing), and the distinct normalised strings."""
    text = pc.utf8_trim_whitespace(raw_values.dictionary.cast(pa.large_string()))
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array(
            [label and normalise_unicode_and_strip(label) for label in text.to_pylist()],
            pa.large_string(),
        )
    text = pc.if_else(pc.is_in(text, pa.array(MISSING_MARKERS)), None, text).dictionary_encode()
    codes = text.indices.take(raw_values.indices).fill_null(-1).to_numpy()
    return codes, text.dictionary


def _make_text_vector(codes: Array, text: pa.Array) -> Vector:
    return Vector(VectorKind.TEXT, np.where(codes < 0, np.nan, codes), text.to_pylist())


def _parse_categorical_column(raw_values: pa.DictionaryArray, name: str) -> TypedColumn:
    """Parse `raw_values` as a factor, keeping the declared order of the levels."""
    if pa.types.is_boolean(raw_values.dictionary.type):
        labels = pc.utf8_upper(raw_values.dictionary.cast(pa.string()))
        raw_values = pa.DictionaryArray.from_arrays(raw_values.indices, labels)
    column = TypedColumn(
        raw_values, _make_text_vector(*_normalise_to_codes_and_levels(raw_values)).to_factor()
    )
    if pa.types.is_floating(raw_values.dictionary.type):
        column.label_issues = _parse_numeric_column(
            raw_values.dictionary_decode(), name
        ).label_issues
    return column


def _infer_column_from_strings(raw_values: pa.Array, name: str, decimal_comma: bool) -> TypedColumn:
    """Parse strings as numbers, dates, logicals or text.

    If most values are numbers or dates, the others are reported as invalid and do not make the
    column text.
    """
    codes, text = _normalise_to_codes_and_levels(raw_values.dictionary_encode())
    counts = np.bincount(codes + 1, minlength=len(text) + 1)[1:]
    observed = ~np.asarray(pc.is_in(pc.ascii_lower(text), pa.array(AMBIGUOUS_MISSING_MARKERS)))

    def is_majority(mask: Array) -> bool:
        """Test `mask` by distinct values and by rows, as one placeholder may fill most rows."""
        return bool(
            2 * mask.sum() > observed.sum() or 2 * counts[mask].sum() > counts[observed].sum()
        )

    signed = pc.replace_substring(text, "−", "-")
    numeric = _compute_full_match_mask(signed, NUMBER_PATTERN)
    if is_majority(numeric) or is_majority(
        numeric
        | _compute_full_match_mask(signed, FORMATTED_NUMBER_PATTERN)
        & ~_compute_full_match_mask(text, DATE_PATTERN)
    ):
        kind = VectorKind.NUMBER
        values, issues = _parse_numbers_with_comma_issues(signed, numeric, decimal_comma)
        message = f"is not a finite number; for categories write factor({name})"
    elif is_majority(_compute_full_match_mask(text, DATE_PATTERN)):
        kind, values, issues = VectorKind.DATE, parse_iso_dates_to_epoch_days(text.to_pylist()), []
        message = f"is not a date written as 2021-03-31; for categories write factor({name})"
    else:
        return _make_logical_or_text_column(raw_values, _make_text_vector(codes, text))
    issues.append(ValidationIssue(observed & ~np.isfinite(values), message))
    rounded_ids = ValidationIssue(
        _compute_full_match_mask(text, ROUNDED_ID_PATTERN), f"has lost digits; save {name} as text"
    )

    def expand_to_rows(issue: ValidationIssue) -> ValidationIssue:
        return issue._replace(row_mask=np.append(issue.row_mask, False)[codes])

    indices = np.append(np.where(observed, observed.cumsum() - 1, -1), -1)
    return TypedColumn(
        raw_values,
        Vector(kind, np.append(values, np.nan)[codes]),
        [expand_to_rows(issue) for issue in issues],
        [expand_to_rows(rounded_ids)],
        (indices[codes], text.filter(observed)),
    )


def _parse_numbers_with_comma_issues(
    text: pa.Array, numeric: Array, decimal_comma: bool
) -> tuple[Array, list[ValidationIssue]]:
    """Parse the strings of `text` marked in `numeric`, and flag those with an ambiguous comma."""
    values = _to_float_array(pc.replace_substring(pc.if_else(numeric, text, None), ",", "."))
    with_comma, with_point = (
        numeric & pc.match_substring(text, mark).to_numpy(zero_copy_only=False) for mark in ",."
    )
    grouped = _compute_full_match_mask(text.filter(with_comma), r"[+-]?[1-9]\d{0,2},\d{3}").all()
    ambiguous = with_point.any() or (grouped and not decimal_comma)
    message = "is ambiguous: the comma may mark decimals or thousands"
    return values, [ValidationIssue(with_comma & ambiguous, message)]


def _make_logical_or_text_column(raw_values: pa.Array, vector: Vector) -> TypedColumn:
    upper_levels = {level.upper() for level in vector.levels}
    if upper_levels <= {"TRUE", "FALSE"} or set(vector.levels) == {"T", "F"}:
        values = vector.expand_level_values_to_rows([level[0] in "Tt" for level in vector.levels])
        return TypedColumn(raw_values, Vector(VectorKind.LOGICAL, values))
    return TypedColumn(raw_values, vector.recode_to_levels(sort_unique_labels(vector.levels)))
