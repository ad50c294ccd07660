"""The comparison of algorithms: one row for each cell, aggregated over its parameters."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from latentmc.numerics import NORMAL_95, Array
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_mean,
    estimate_median,
    estimate_proportion,
    select_finite_values,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results
from latentmc.status import Status
lazy from latentmc.pipeline.studies.design import Design

ZERO_ERROR_TOLERANCE = 1e-5  # in SE: an error this small counts as covered even if the MCSE is 0


class MeasureLabels(NamedTuple):
    """The labels of one column of the comparison table in claims and figures."""

    claim_label: str
    axis_label: str
    is_proportion: bool = False


MEASURE_LABELS = {
    "error": MeasureLabels("RMS error in SE", "RMS error from the MLE, in SE"),
    "median_error": MeasureLabels("median error in SE", "median error from the MLE, in SE"),
    "near": MeasureLabels("share near the MLE", "share within 0.25 SE of the MLE", True),
    "closer": MeasureLabels(
        "share that end nearer the MLE than they began",
        "share of steps that raise the likelihood",
        True,
    ),
    "covered": MeasureLabels(
        "coverage of the method's own 95% interval",
        "coverage of its own 95% Monte Carlo interval",
        True,
    ),
    "variance": MeasureLabels("variance", "variance of the estimate"),
    "variance_a_draw": MeasureLabels("variance × draws", "variance × draws"),
    "draws": MeasureLabels("draws", "draws used"),
    "iterations": MeasureLabels("iterations", "iterations"),
    "ess_share": MeasureLabels("effective share of the draws", "effective share of the draws"),
}


class ReplicateMetrics(NamedTuple):
    """Arrays with one value for each replicate of a cell. Errors are |estimate − MLE| / SE."""

    max_error: Array  # over the parameters: infinite if the fit failed, and NaN without an MLE
    max_start_error: Array  # the same maximum for the start
    coverage_fraction: Array  # of the parameters whose 95% Monte Carlo interval contains the MLE
    is_reliable: Array
    draws: Array

    @classmethod
    def from_runs(cls, design: Design, runs: pd.DataFrame) -> Self:
        shape = design.replicates, len(design.parameter_names)
        estimate, start, mle, se, mcse = (
            runs[key].to_numpy().reshape(shape)
            for key in ("estimate", "start", "mle", "mle_se", "mcse")
        )
        errors = np.abs(np.nan_to_num(estimate, nan=np.inf) - mle) / se
        is_finite = np.isfinite(errors) & np.isfinite(mcse)
        is_covered = errors <= NORMAL_95 * mcse / se + ZERO_ERROR_TOLERANCE
        with np.errstate(invalid="ignore"):
            coverage = (is_covered & is_finite).sum(axis=1) / is_finite.sum(axis=1)
        fits = runs.iloc[:: shape[1]]
        return cls(
            np.fmax.reduce(errors, axis=1),
            np.fmax.reduce(np.abs(start - mle) / se, axis=1),
            coverage,
            np.array([Status(status).is_reliable for status in fits["status"]]),
            fits["draws"].to_numpy(),
        )


def build_algorithm_comparison_table(results: Results) -> pd.DataFrame:
    """Return one row for each cell. `error` is the RMS of `ReplicateMetrics.max_error`."""
    rows = []
    for (design, cell, runs), reference in zip(
        results.iter_cells_with_runs(), results.metadata["references"], strict=True
    ):
        metrics = ReplicateMetrics.from_runs(design, runs)
        fit_rows = runs.iloc[:: len(design.parameter_names)]
        estimates = runs["estimate"].to_numpy().reshape(design.replicates, -1)
        finite = estimates[np.isfinite(estimates).all(axis=1)]
        squares = ((finite - finite.sum(axis=0) / max(len(finite), 1)) ** 2).sum(axis=1)
        variance = estimate_mean(squares).multiply_by(len(finite) / max(len(finite) - 1, 1))
        has_mle = ~np.isnan(metrics.max_error)
        statistics = {
            "error": estimate_mean(metrics.max_error**2).sqrt(),
            "median_error": estimate_median(metrics.max_error),
            "near": estimate_proportion(
                (metrics.max_error < TOLERANCES.max_distance_to_mle)[has_mle]
            ),
            "closer": estimate_proportion((metrics.max_error < metrics.max_start_error)[has_mle]),
            "covered": _estimate_mean_coverage(select_finite_values(metrics.coverage_fraction)),
            "variance": variance,
            "variance_a_draw": variance.multiply_by(float(fit_rows["draws"].mean())),
            "draws": estimate_mean(metrics.draws),
            "iterations": estimate_mean(fit_rows["iterations"]),
            "ess_share": estimate_mean(fit_rows["ess"] / fit_rows["draws"]),
        }
        counts = {
            "replicates": design.replicates,
            "finite": len(finite),
            "trusted": int(metrics.is_reliable.sum()),
        }
        rows.append(
            design.get_cell_labels(cell)
            | {"reference": reference}
            | counts
            | to_value_and_mcse_columns(**statistics)
        )
    table = pd.DataFrame(rows)
    table.attrs["shown"] = [name for name in table if name not in ("data", "s_rule", "phi")]
    return table


def _estimate_mean_coverage(fractions: Array) -> MonteCarloEstimate:
    """Return the mean of `fractions`, with a binomial MCSE if all are equal (their SD is 0)."""
    return estimate_mean(fractions) if len(set(fractions)) > 1 else estimate_proportion(fractions)
