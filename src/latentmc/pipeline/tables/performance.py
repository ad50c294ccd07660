"""Performance measures against the truth, from Table 6 of Morris, White and Crowther (2019).

Over the m replicates with a finite estimate θ̂ᵢ and its standard error sᵢ:

    measure        value                        Monte Carlo standard error
    bias           mean θ̂ᵢ − θ                  empirical_se / √m
    empirical_se   the sd of θ̂ᵢ                 empirical_se / √(2(m − 1))
    model_se       √(mean sᵢ²)                  sd(sᵢ²) / (2·model_se·√m)
    rmse           √(mean (θ̂ᵢ − θ)²)            sd((θ̂ᵢ − θ)²) / (2·rmse·√m)
    coverage       p = P̂(|θ̂ᵢ − θ| ≤ 1.96·sᵢ)    √(p(1 − p) / m)
    rejection      p = P̂(|θ̂ᵢ| > 1.96·sᵢ)        √(p(1 − p) / m)

P̂ is the proportion of replicates. A boundary estimate has no sᵢ: it covers the truth only if the
two are equal, and never rejects.
"""

import math

import numpy as np
import pandas as pd

from latentmc.numerics import NORMAL_95, Array
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_mean,
    estimate_median,
    estimate_proportion,
    select_finite_values,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results, select_distinguishing_columns
from latentmc.pipeline.tables.summary import (
    STATUS_VALUES,
    get_se_with_zero_at_boundary,
    iter_columns_by_cell_and_parameter,
)
from latentmc.status import Status

MEASURE_COLUMNS = ["bias", "empirical_se", "model_se", "rmse", "coverage", "rejection"]
COUNT_COLUMNS = ["replicates", "finite", "with_interval", "boundary", "untrusted", "failed"]


def build_performance_table(results: Results) -> pd.DataFrame:
    """Return a row for each fresh-data cell and each parameter that its algorithm estimates."""
    rows = []
    for _, labels, arrays in iter_columns_by_cell_and_parameter(results):
        if labels["data"] == "fresh":
            row = labels | compute_counts_and_performance_measures(arrays)
            rows += [row] if row["finite"] or row["failed"] else []
    if not rows:
        return pd.DataFrame(columns=[*results.cell_columns, "parameter"])
    table = pd.DataFrame(rows)
    factors = select_distinguishing_columns(table, results.factors) or ["algorithm"]
    table.attrs["shown"] = [*factors, "parameter", "truth", *COUNT_COLUMNS, *MEASURE_COLUMNS]
    table.attrs["shown"] += [name for name in ("profile_coverage", "lr_rejection") if name in table]
    table.attrs["for_print"] = {
        "block": "parameter",
        "labels": factors,
        "measures": MEASURE_COLUMNS,
        "notes": _format_replicate_count_footnote(table),
    }
    return table


def compute_counts_and_performance_measures(
    replicate_columns: dict[str, Array],
) -> dict[str, float]:
    """Return the counts and measures of `replicate_columns`, from all finite estimates."""
    estimate, error = (
        replicate_columns["estimate"],
        replicate_columns["estimate"] - replicate_columns["truth"],
    )
    count, half_width = (
        int(np.isfinite(estimate).sum()),
        NORMAL_95 * get_se_with_zero_at_boundary(replicate_columns),
    )
    status_counts = dict(
        zip(
            Status,
            np.bincount(replicate_columns["status"], minlength=len(STATUS_VALUES)),
            strict=True,
        )
    )
    row = {
        "truth": replicate_columns["truth"][0],
        "replicates": len(estimate),
        "finite": count,
        "with_interval": int(np.isfinite(estimate + half_width).sum()),
        "boundary": status_counts[Status.BOUNDARY],
        "untrusted": status_counts[Status.UNRELIABLE] + status_counts[Status.UNCONVERGED],
        "failed": status_counts[Status.FAILED],
    }
    sd = select_finite_values(estimate).std(ddof=1) if count > 1 else math.nan
    statistics = {
        "bias": estimate_mean(error),
        "empirical_se": MonteCarloEstimate(sd, sd / math.sqrt(2 * max(count - 1, 1))),
        "model_se": estimate_mean(replicate_columns["se"] ** 2).sqrt(),
        "rmse": estimate_mean(error**2).sqrt(),
        "coverage": _estimate_wald_proportion_where_finite(
            np.abs(error) <= half_width, error + half_width
        ),
        "rejection": _estimate_wald_proportion_where_finite(
            np.abs(estimate) > NORMAL_95 * replicate_columns["se"], estimate + half_width
        ),
        "median_bias": estimate_median(error),
    }
    if np.isfinite(replicate_columns.get("lower", math.nan)).any():
        lower, upper, p = (
            replicate_columns["lower"],
            replicate_columns["upper"],
            replicate_columns["p_lr"],
        )
        truth = np.where(np.isnan(lower) | np.isnan(upper), math.nan, replicate_columns["truth"])
        statistics["profile_coverage"] = _estimate_wald_proportion_where_finite(
            (lower <= truth) & (truth <= upper), truth
        )
        statistics["lr_rejection"] = _estimate_wald_proportion_where_finite(p < 0.05, p)
    return row | to_value_and_mcse_columns(**statistics)


def _estimate_wald_proportion_where_finite(events: Array, values: Array) -> MonteCarloEstimate:
    """Return the proportion of `events` among the replicates whose `values` are finite."""
    return estimate_proportion(events[np.isfinite(values)], "wald")


def _format_replicate_count_footnote(table: pd.DataFrame) -> str:
    """Return a footnote with the replicate counts and failure rates that the LaTeX table omits."""
    low, high = table["replicates"].min(), table["replicates"].max()
    notes = [f"{low:,} replicates" if low == high else f"{low:,} to {high:,} replicates"]
    no_se_count = (table["finite"] - table["with_interval"]).where(table["with_interval"] > 0, 0)
    for counts, description in (
        (table["failed"], "failed, and are left out"),
        (table["untrusted"], "are not trusted"),
        (no_se_count, "have no standard error, and are left out of coverage and rejection"),
    ):
        if max_fraction := (counts / table["replicates"]).max():
            notes.append(
                f"up to {100 * max_fraction:.2g}% of a row's fits {description}".replace(
                    "1e+02", "100"
                )
            )
    return f"Monte Carlo standard errors are in brackets; {'; '.join(notes)}."
