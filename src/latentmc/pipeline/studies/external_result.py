"""Parsing of an external estimator's output. Invalid output gives `failed` with a reason."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd  # needed only by jobs with an external estimator

from latentmc.numerics import Array
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.status import Status

COLUMN_ALIASES = {"term": "name", "std.error": "se", "std_error": "se", "stderr": "se"}
R_FACTOR_PATTERN = r"(?:as\.)?factor\(([\w.]+)\)"  # R's factor(dose)10 becomes dose10
EstimateRow = dict[str, Any]


class ExternalResult(NamedTuple):
    """The estimate, standard error and (status, reason) of each parameter, for one data set."""

    estimate: Array
    se: Array
    statuses: list[tuple[Status, str]]
    seconds: float = 0.0

    @classmethod
    def from_failure(cls, parameter_names: Sequence[str], reason: str) -> ExternalResult:
        nan_vector = np.full(len(parameter_names), math.nan)
        return cls(nan_vector, nan_vector, [(Status.FAILED, reason)] * len(parameter_names))


def _to_rows_with_canonical_columns(
    table: pd.DataFrame, required_columns: Sequence[str]
) -> list[EstimateRow]:
    """Return the rows of `table`, keyed by lower-case column names with aliases resolved."""
    table = table.reset_index() if table.index.name == "name" and "name" not in table else table
    columns = [str(column).strip().lower() for column in table.columns]
    columns = [
        column if COLUMN_ALIASES.get(column) in (None, *columns) else COLUMN_ALIASES[column]
        for column in columns
    ]
    if invalid := [name for name in required_columns if columns.count(name) != 1]:
        raise InputError(
            f"the output must have one column {invalid[0]}; got {', '.join(columns)[:200]}"
        )
    return [dict(zip(columns, row, strict=True)) for row in table.itertuples(index=False)]


def parse_returned_table(table: Any, parameter_names: Sequence[str]) -> ExternalResult:
    """Convert `table`, the return value of a user's function, to a result."""
    try:
        if not isinstance(table, pd.DataFrame):
            raise InputError(f"the function returned {type(table).__name__}, not a DataFrame")
        return _parse_estimate_rows(
            _to_rows_with_canonical_columns(table, ("name", "estimate")), parameter_names
        )
    except InputError as error:
        return ExternalResult.from_failure(parameter_names, str(error))


def read_external_results(
    file: Path, replicates: list[int], parameter_names: Sequence[str]
) -> dict[int, ExternalResult]:
    """Read the CSV `file` that a command wrote, and return a result for each of `replicates`."""
    rows: dict[float, list[EstimateRow]] = defaultdict(list)
    try:
        table = pd.read_csv(file, dtype=str, skipinitialspace=True)
        for row in _to_rows_with_canonical_columns(table, ("replicate", "name", "estimate")):
            rows[_parse_number(row, "replicate")].append(row)
        if unexpected := rows.keys() - replicates:  # then every replicate index is suspect
            first = np.sort(list(unexpected))[0]  # `min` depends on the position of a NaN
            raise InputError(f"replicate {first:g} is not in the input")
    except ValueError as error:
        return dict.fromkeys(
            replicates,
            ExternalResult.from_failure(
                parameter_names, f"invalid command output: {str(error).strip()}"
            ),
        )
    results = dict.fromkeys(
        replicates,
        ExternalResult.from_failure(parameter_names, "the command's output omits this replicate"),
    )
    for replicate, replicate_rows in rows.items():
        try:
            results[int(replicate)] = _parse_estimate_rows(replicate_rows, parameter_names)
        except InputError as error:
            results[int(replicate)] = ExternalResult.from_failure(parameter_names, str(error))
    return results


def _is_missing(value: Any) -> bool:
    return pd.isna(value) is True


def _parse_number(row: EstimateRow, column: str) -> float:
    try:
        return math.nan if _is_missing(value := row.get(column)) else float(str(value))
    except ValueError:
        raise InputError(f"{column} {str(row[column])[:40]!r} is not a number") from None


def _parse_status(row: EstimateRow) -> Status:
    status = Status.OK if _is_missing(row.get("status")) else str(row["status"]).strip().lower()
    if status not in Status:
        raise InputError(f"status '{status}' is not one of {', '.join(Status)}")
    return Status(status)


def _parse_estimate_rows(rows: list[EstimateRow], parameter_names: Sequence[str]) -> ExternalResult:
    """Convert the `rows` of one data set to a result in the order of `parameter_names`."""
    rows_by_name: dict[str, EstimateRow] = {}
    for row in rows:
        name = re.sub(R_FACTOR_PATTERN, r"\1", str(row["name"]).strip())
        name = (
            "intercept"
            if name in ("(Intercept)", "Intercept") and name not in parameter_names
            else name
        )
        if rows_by_name.setdefault(name, row) is not row:
            raise InputError(f"the output lists {name} twice")
    if not rows_by_name:
        raise InputError("the output has no rows")
    default_status = Status.OK, "the estimator does not estimate this parameter"
    # An unknown name may be a misspelling of a missing one.
    if unknown := [name for name in rows_by_name if name not in parameter_names]:
        default_status = (
            Status.FAILED,
            f"unknown parameter '{unknown[0]}'; "
            f"{suggest_allowed_names(unknown[0], parameter_names)}",
        )
    estimate, se = np.full((2, len(parameter_names)), math.nan)
    statuses = [default_status] * len(parameter_names)
    for index, name in enumerate(parameter_names):
        if name in rows_by_name:
            value, standard_error = (
                _parse_number(rows_by_name[name], "estimate"),
                _parse_number(rows_by_name[name], "se"),
            )
            if not math.isfinite(value):
                statuses[index] = Status.FAILED, f"estimate must be finite, not {value}"
            elif standard_error < 0:
                statuses[index] = Status.FAILED, f"se must be non-negative, not {standard_error:g}"
            elif _parse_status(rows_by_name[name]) is Status.FAILED:
                statuses[index] = Status.FAILED, "the estimator reported status failed"
            else:
                estimate[index], se[index] = (
                    value,
                    standard_error if standard_error < math.inf else math.nan,
                )
                statuses[index] = _parse_status(rows_by_name[name]), ""
    return ExternalResult(estimate, se, statuses)
