"""The draws required for a fixed accuracy: planned from theory, and measured over budgets s."""

import math

import numpy as np
import pandas as pd

from latentmc.numerics import NORMAL_QUARTILE
from latentmc.pipeline.papers.predictions import (
    compute_cell_moments_per_observation,
    iter_data_set_moments_by_n_and_start,
)
from latentmc.pipeline.tables.measures import (
    NAN_ESTIMATE,
    MonteCarloEstimate,
    estimate_mean,
    estimate_median,
    estimate_quantiles,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results, get_rows_at_min_and_max
from latentmc.theory.budget import compute_log10_required_draws

TARGET_ERRORS = (1, 0.5, 0.25, 0.1, 0.02)  # in SE
# The Kullback divergence above which φ − θ* dominates the sampling error of the MLE.
MIN_DISTANT_START_DIVERGENCE = 5
MAX_PLANNED_DATA_SETS = 120  # enough to estimate the quartiles of the planned draws


def build_planned_draws_table(results: Results) -> pd.DataFrame:
    """Return log₁₀ of MCML's planned draws: for typical data, and as quartiles over data sets."""
    rows = []
    for design, cell, labels, data_sets in iter_data_set_moments_by_n_and_start(
        results, MAX_PLANNED_DATA_SETS
    ):
        expected, is_random = (
            compute_cell_moments_per_observation(design, cell),
            cell.phi.origin != "mle",
        )
        start = labels | {"origin": cell.phi.origin, "alpha": cell.phi.power}
        for accuracy in TARGET_ERRORS:
            typical = compute_log10_required_draws(expected.scale_by_sample_size(cell.n), accuracy)
            plans = (
                [compute_log10_required_draws(d.moments, accuracy).log10_planned for d in data_sets]
                if is_random
                else []
            )
            for j, name in enumerate(design.parameter_names):
                row = start | {
                    "parameter": name,
                    "accuracy": accuracy,
                    "kullback": expected.kl_divergence,
                    "log10_planned": typical.log10_planned[j],
                    "log10_theorem2": typical.log10_theorem2[j],
                }
                q25, median, q75 = estimate_quantiles(
                    [plan[j] for plan in plans], [0.25, 0.5, 0.75]
                )
                rows.append(
                    row
                    | to_value_and_mcse_columns(log10_q25=q25, log10_median=median, log10_q75=q75)
                )
    return pd.DataFrame(rows)


def interpolate_log10_draws_with_diagnostics(
    series: pd.DataFrame, accuracy: float
) -> tuple[MonteCarloEstimate, bool, int]:
    """Interpolate log₁₀ of the s from which the errors of `series` stay within `accuracy`.

    Return that estimate, whether either bracketing budget used a collapsed sample, and their
    minimum replicate count. The estimate is NaN if no two budgets bracket `accuracy`.
    """
    series = series[series["accuracy"] > 0].sort_values("s")
    above = np.flatnonzero(series["accuracy"] > accuracy)
    if not len(above) or above[-1] == len(series) - 1:
        return NAN_ESTIMATE, False, 0
    bracket = series.iloc[above[-1] : above[-1] + 2]
    log_s, log_errors = np.log10(bracket["s"].to_numpy()), np.log(bracket["accuracy"].to_numpy())
    weight = (log_errors[0] - math.log(accuracy)) / (log_errors[0] - log_errors[1])
    # Both budgets use the same data sets, so their errors are added as if perfectly correlated.
    relative_mcse = (bracket["accuracy_mcse"] / bracket["accuracy"]) @ [1 - weight, weight]
    width = log_s[1] - log_s[0]
    estimate = MonteCarloEstimate(
        log_s[0] + weight * width, width * relative_mcse / (log_errors[0] - log_errors[1])
    )
    return estimate, bool(bracket["collapsed"].any()), int(bracket["replicates"].min())


def build_required_draws_table(results: Results) -> pd.DataFrame:
    """Return the measured and planned draws. For φ near θ*, the plan is the data sets' median."""
    keys = ["model", "data", *results.scenario_axes, "n", "phi", "parameter"]
    rows = []
    groups = results.load_table("efficiency").groupby(
        [*keys, "algorithm"], sort=False, dropna=False
    )
    for key, series in groups:
        last = get_rows_at_min_and_max(series, "s")[1]
        for accuracy in TARGET_ERRORS if len(series) > 1 else ():
            estimate, collapsed, replicates = interpolate_log10_draws_with_diagnostics(
                series, accuracy
            )
            lower_bound = np.log10(last["s"]) if last["accuracy"] > accuracy else math.nan
            rows.append((*key, accuracy, *estimate, lower_bound, collapsed, replicates))
    measured = [
        "algorithm",
        "accuracy",
        "log10_measured",
        "log10_measured_mcse",
        "log10_exceeds",
        "collapsed",
        "replicates",
    ]
    planned = results.load_table("budget")
    is_near_truth = planned["n"] * planned["kullback"] < MIN_DISTANT_START_DIVERGENCE
    is_near_truth &= planned["log10_median"].notna()
    planned = planned.assign(
        log10_planned=planned["log10_planned"].mask(is_near_truth, planned["log10_median"])
    )
    plan_columns = ["log10_planned", "log10_theorem2"]
    table = pd.DataFrame(rows, columns=keys + measured).merge(
        planned[[*keys, "accuracy", "origin", "alpha", "kullback", *plan_columns]],
        on=[*keys, "accuracy"],
    )
    table.loc[~table["algorithm"].str.startswith("mcml"), plan_columns] = math.nan
    return table.assign(
        planned_over_measured=10 ** (table[plan_columns[0]] - table["log10_measured"])
    )


def build_mean_median_squared_error_table(results: Results) -> pd.DataFrame:
    """Return the mean of MCML's squared error over Γ / s, and its normal-theory median estimate."""
    rows = []
    for design, cell, runs in results.iter_cells_with_runs():
        if cell.algorithm.name == "mcml" and cell.phi.origin == "mle":
            labels = design.get_cell_labels(cell)
            moments = compute_cell_moments_per_observation(design, cell).scale_by_sample_size(
                cell.n
            )
            log_gamma = moments.compute_exact_gamma().compute_log_absolute_diagonal()[0]
            errors = runs["error"].to_numpy()[:: len(design.parameter_names)]
            scaled = errors * math.exp(min(0.5 * (math.log(labels["s"]) - log_gamma), 300))
            median = estimate_median((scaled / NORMAL_QUARTILE) ** 2)
            row = labels | {"parameter": design.parameter_names[0], "replicates": design.replicates}
            rows.append(
                row | to_value_and_mcse_columns(mean=estimate_mean(scaled**2), median=median)
            )
    return pd.DataFrame(rows)
