"""The summary table of every study: one row for each cell and parameter."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from latentmc.numerics import Array
from latentmc.pipeline.tables.measures import (
    NAN_ESTIMATE,
    MonteCarloEstimate,
    estimate_95_percent_coverage,
    estimate_mean,
    estimate_median,
    estimate_quantiles,
    estimate_variance,
    select_finite_values,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results
from latentmc.status import Status

NUMERIC_COLUMNS = (
    "estimate", "se", "mcse", "mle", "mle_se", "truth", "draws", "lower", "upper", "p_lr",
)  # fmt: skip
QUANTILE_LEVELS = {"q05": 0.05, "q25": 0.25, "median_error": 0.5, "q75": 0.75, "q95": 0.95}
STATUS_VALUES = [status.value for status in Status]
DISPLAY_COLUMNS = [
    *["model", "data", "n", "s", "phi", "algorithm", "parameter", "reference", *STATUS_VALUES],
    *["bias_mle", "median_error_mle", "rmse_mle", "accuracy", "bias_truth", "rmse_truth"],
]


def build_summary_table(results: Results) -> pd.DataFrame:
    references = results.metadata["references"]
    table = pd.DataFrame(
        labels
        | {"reference": references[cell]}
        | summarise_statuses_and_errors(arrays, labels["data"] == "fresh")
        for cell, labels, arrays in iter_columns_by_cell_and_parameter(results)
    )
    shown = [*DISPLAY_COLUMNS[:2], *results.scenario_axes, *DISPLAY_COLUMNS[2:]]
    table.attrs["shown"] = [
        name for name in shown if (table[name].notna() & table[name].ne("")).any()
    ]
    return table


def iter_columns_by_cell_and_parameter(
    results: Results,
) -> Iterator[tuple[int, dict[str, Any], dict[str, Array]]]:
    """Yield (cell index, labels, numeric columns) for each cell and parameter of `results`."""
    for cell_index, (labels, names, columns) in enumerate(
        _iter_cell_labels_names_and_columns(results)
    ):
        for index, name in enumerate(names):
            arrays = {key: values[index :: len(names)] for key, values in columns.items()}
            yield cell_index, labels | {"parameter": name}, arrays


def _iter_cell_labels_names_and_columns(
    results: Results,
) -> Iterator[tuple[dict[str, Any], list[str], dict[str, Array]]]:
    """Yield (labels, parameter names, numeric columns) of each cell, a row group at a time."""
    file, columns = results.runs_file, results.cell_columns
    # Format 1 lacks some of these columns.
    keys = [name for name in NUMERIC_COLUMNS if name in file.schema_arrow.names]
    labels: dict[str, Any] = {}
    names: list[str] = []
    chunks: list[dict[str, Array]] = []

    def concatenate_chunks() -> dict[str, Array]:
        return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}

    for group in range(file.num_row_groups):
        frame = file.read_row_group(group, [*columns, "parameter", "status", *keys]).to_pandas()
        numbers = {key: frame[key].to_numpy() for key in keys}
        numbers["status"] = pd.Index(STATUS_VALUES).get_indexer(frame["status"]).astype(np.int8)
        parameters = frame["parameter"].to_numpy()
        cells = frame[columns].fillna(np.inf)  # a label can be NaN, and NaN != NaN
        starts = np.flatnonzero((cells != cells.shift()).any(axis=1))
        cell_labels = frame[columns].iloc[starts].to_dict("records")
        for cell, start, end in zip(cell_labels, starts, [*starts[1:], len(frame)], strict=True):
            if repr(cell) != repr(labels):
                if chunks:
                    yield labels, names, concatenate_chunks()
                labels, names, chunks = cell, list(dict.fromkeys(parameters[start:end])), []
            chunks.append({key: values[start:end] for key, values in numbers.items()})
    yield labels, names, concatenate_chunks()


def get_se_with_zero_at_boundary(replicate_columns: dict[str, Array]) -> Array:
    """Return the standard errors in `replicate_columns`, with 0 for a boundary estimate's NaN.

    Such an estimate has no standard error, and omitting it would overstate coverage.
    """
    se, on_boundary = (
        replicate_columns["se"],
        replicate_columns["status"] == STATUS_VALUES.index(Status.BOUNDARY),
    )
    if np.isnan(se).all() and not on_boundary.all():
        return se  # the algorithm reports no standard errors
    return np.where(np.isnan(se) & (on_boundary | (replicate_columns["estimate"] == 0)), 0, se)


def summarise_statuses_and_errors(
    replicate_columns: dict[str, Array], has_fresh_data: bool
) -> dict[str, float]:
    """Return the status counts and error statistics of `replicate_columns`.

    Every finite estimate is used, whatever its status and whichever other columns are missing.
    """
    estimate = replicate_columns["estimate"]
    counts = np.bincount(replicate_columns["status"], minlength=len(STATUS_VALUES)).tolist()
    row = {"replicates": len(estimate), "finite": int(np.isfinite(estimate).sum())}
    row |= dict(zip(STATUS_VALUES, counts, strict=True))
    statistics: dict[str, MonteCarloEstimate] = {}
    for target in ("mle", "truth"):
        error = estimate - replicate_columns[target]
        statistics[f"bias_{target}"] = estimate_mean(error)
        names = [f"{name}_{target}" for name in QUANTILE_LEVELS]
        statistics |= zip(
            names, estimate_quantiles(error, list(QUANTILE_LEVELS.values())), strict=True
        )
        statistics[f"empirical_se_{target}"] = estimate_variance(error).sqrt()
        statistics[f"rmse_{target}"] = estimate_mean(error**2).sqrt()
    statistics["accuracy"] = estimate_median(
        np.abs(estimate - replicate_columns["mle"]) / replicate_columns["mle_se"]
    )
    # A standard error describes variation over data sets, so it does not apply to fixed data.
    for reported, target, applies in (("se", "truth", has_fresh_data), ("mcse", "mle", True)):
        rms_reported = estimate_mean(replicate_columns[reported] ** 2).sqrt()
        relative_error = rms_reported.divide_by(
            statistics[f"empirical_se_{target}"]
        ) - MonteCarloEstimate(1, 0)
        standard_errors = (
            get_se_with_zero_at_boundary(replicate_columns)
            if reported == "se"
            else replicate_columns[reported]
        )
        coverage = estimate_95_percent_coverage(
            estimate - replicate_columns[target], standard_errors
        )
        row[f"with_{reported}"] = int(np.isfinite(replicate_columns[reported]).sum())
        statistics[f"coverage_{target}"] = coverage if applies else NAN_ESTIMATE
        statistics[f"{reported}_error"] = relative_error if applies else NAN_ESTIMATE
    statistics["draws"] = _estimate_mean_draw_count(replicate_columns["draws"])
    return row | to_value_and_mcse_columns(**statistics)


def _estimate_mean_draw_count(draw_counts: Array) -> MonteCarloEstimate:
    # Rescale, because the square of 1e300 draws would overflow.
    scale = select_finite_values(draw_counts).max(initial=1.0)
    return estimate_mean(draw_counts / scale).multiply_by(scale)
