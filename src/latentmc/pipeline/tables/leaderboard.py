"""Tables of the algorithms' ranking, cost and reliability over a series of budgets."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from latentmc.numerics import Array
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.pipeline.tables.comparison import ReplicateMetrics
from latentmc.pipeline.tables.measures import (
    NAN_ESTIMATE,
    MonteCarloEstimate,
    estimate_median,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results

TARGET_ERROR = TOLERANCES.max_distance_to_mle  # in SE: the limit for an EM fit's status `ok`
BOOTSTRAP_RESAMPLE_COUNT = 400


def _compute_median_cell_seconds(results: Results) -> Array:
    """Return the median run time of each cell, in the order of `results.iter_cells`."""
    cells = results.load_table("timings").groupby(results.cell_columns, sort=False, dropna=False)
    return cells["median_seconds"].median().to_numpy()


def build_leaderboard_table(results: Results) -> pd.DataFrame:
    """Rank the algorithms by median error within each model and budget. Times vary between runs."""
    table = results.load_table("comparison").assign(
        median_seconds=_compute_median_cell_seconds(results)
    )
    labels = [
        "model",
        *results.scenario_axes,
        "n",
        "s",
        "algorithm",
        "reference",
        "replicates",
        "trusted",
    ]
    errors = ["median_error", "median_error_mcse", "error", "error_mcse"]
    table = table[[*labels, *errors, "draws", "median_seconds"]]
    table.attrs = {}
    return table.sort_values(["model", *results.scenario_axes, "n", "s", "median_error"])


def interpolate_cost_at_target_error(errors: Array, costs: Array) -> float:
    """Return the cost from which `errors` stay within `TARGET_ERROR`, by log–log interpolation.

    Both arrays are in order of budget. The result is infinite if the last error exceeds the target,
    and `costs[0]` if no error does.
    """
    failing = np.flatnonzero(~(errors <= TARGET_ERROR))
    if not len(failing):
        return float(costs[0])
    if (level := failing[-1]) == len(errors) - 1:
        return math.inf
    high, low = errors[level : level + 2]
    weight = math.log(high / TARGET_ERROR) / math.log(high / low) if high < math.inf and low else 1
    return float(costs[level] ** (1 - weight) * costs[level + 1] ** weight)


def build_cost_to_target_error_table(results: Results) -> pd.DataFrame:
    """Return the draws and seconds to reach `TARGET_ERROR`, with 95% bootstrap intervals."""
    columns = ["model", "data", *results.scenario_axes, "n", "phi", "algorithm"]
    budget_series: dict[tuple[Any, ...], list[tuple[float, ReplicateMetrics, float]]] = defaultdict(
        list
    )
    for (design, cell, runs), seconds in zip(
        results.iter_cells_with_runs(), _compute_median_cell_seconds(results), strict=True
    ):
        labels = design.get_cell_labels(cell)
        level = labels["s"], ReplicateMetrics.from_runs(design, runs), seconds
        budget_series[tuple(labels[key] for key in columns)].append(level)
    rows, rng = [], np.random.default_rng(0)
    for key, levels in budget_series.items():
        levels.sort(key=lambda level: level[0])  # by s
        metrics, times = [level[1] for level in levels], [level[2] for level in levels]
        shared_count = min(len(fits.max_error) for fits in metrics)  # data sets
        errors = np.array([fits.max_error[:shared_count] for fits in metrics])
        errors = errors[:, ~np.isnan(errors).any(axis=0)]
        if not (count := errors.shape[1]):
            continue
        indices = np.vstack(
            [np.arange(count), rng.integers(count, size=(BOOTSTRAP_RESAMPLE_COUNT, count))]
        )
        # Shape (resamples, budgets). A median between a finite error and a failure is a failure.
        medians = np.quantile(errors[:, indices], 0.5, axis=2, method="higher").T
        row = dict(zip(columns, key, strict=True)) | {"data_sets": count, "accuracy": TARGET_ERROR}
        row["at_most"], row["last_error"] = bool((medians[0] <= TARGET_ERROR).all()), medians[0, -1]
        draws = [estimate_median(fits.draws).value for fits in metrics]
        for name, costs in (("draws", np.array(draws)), ("seconds", np.array(times))):
            cost, *resampled = (
                interpolate_cost_at_target_error(median, costs) for median in medians
            )
            low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
            row |= {
                name: cost,
                f"{name}_low": low,
                f"{name}_high": high,
                f"{name}_tried": costs.max(),
            }
        rows.append(row)
    table = pd.DataFrame(rows)
    if table.empty:
        return pd.DataFrame(columns=[*columns, "draws"])
    group = table.groupby(["model", *results.scenario_axes], sort=False, dropna=False).ngroup()
    return (
        table.assign(group=group)
        .sort_values(["group", "draws", "last_error"])
        .drop(columns="group")
    )


def build_accuracy_by_reliability_table(results: Results) -> pd.DataFrame:
    """Return the proportion near the MLE and the MCSE coverage, by algorithm and reliability.

    Fits that use no draws are excluded.
    """
    groups: dict[tuple[Any, ...], list[pd.DataFrame]] = defaultdict(list)
    for design, cell, runs in results.iter_cells_with_runs():
        metrics = ReplicateMetrics.from_runs(design, runs)
        table = pd.DataFrame({"worst": metrics.max_error, "covered": metrics.coverage_fraction})
        table["data_set"] = [f"{design.model} {cell.n} {r}" for r in range(len(table))]
        for is_reliable in (True, False):
            row_mask = (metrics.is_reliable == is_reliable) & (metrics.draws != 0)
            axes = (design.scenario_labels[axis] for axis in results.scenario_axes)
            groups[*axes, str(cell.algorithm), is_reliable].append(table[row_mask])
    rows, columns = [], [*results.scenario_axes, "algorithm", "trusted"]
    for key, tables in groups.items():
        table = pd.concat(tables).dropna(subset="worst")
        if len(table):
            near = _estimate_clustered_proportion(table["worst"] < TARGET_ERROR, table["data_set"])
            row = dict(zip(columns, key, strict=True)) | {"fits": len(table)}
            covered = _estimate_clustered_proportion(table["covered"], table["data_set"])
            rows.append(row | to_value_and_mcse_columns(near=near, covered=covered))
    return pd.DataFrame(
        rows, columns=[*columns, "fits", "near", "near_mcse", "covered", "covered_mcse"]
    )


def _estimate_clustered_proportion(events: pd.Series, data_sets: pd.Series) -> MonteCarloEstimate:
    """Return the mean of `events` with a cluster-robust MCSE: fits of one data set correlate."""
    observed = events.notna()
    if not observed.any():
        return NAN_ESTIMATE
    proportion = float(events[observed].mean())
    totals = (events[observed] - proportion).groupby(data_sets[observed]).sum()
    return MonteCarloEstimate(proportion, math.sqrt((totals**2).sum()) / observed.sum())
