"""The paper's open questions. These claims are numerical evidence, not proofs."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd

from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.pipeline.papers import margins
from latentmc.pipeline.papers.predictions import compute_cell_moments_per_observation
from latentmc.pipeline.tables.claims import Claim, build_claim_control, build_region_around
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_median,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results, filter_rows, read_estimate_at_largest_n
from latentmc.plotting.labels import get_algorithm_display_name, get_start_display_name

CLAIM_SOURCE = "Open question (numerical evidence)"


def build_median_error_and_limit_table(results: Results) -> pd.DataFrame:
    """Return the median error under s = exp(nγ), and its conjectured limit.

    The limit is ρ²(φ − MLE)·max(0, 1 − √(2γ/δ)).
    """
    rows = []
    for design, cell, runs in results.iter_cells_with_runs():
        if (
            isinstance(design.model, GaussianExampleModel)
            and cell.s.rate
            and cell.phi.origin == "mle"
        ):
            ratio = cell.s.rate / compute_cell_moments_per_observation(design, cell).log_t
            one_draw_bias = design.model.rho**2 * float((runs["start"] - runs["mle"]).median())
            rows.append(
                design.get_cell_labels(cell)
                | {"rate_over_delta": round(ratio, 2), "one_draw": one_draw_bias}
                | {"limit": one_draw_bias * max(0.0, 1 - math.sqrt(2 * ratio))}
                | to_value_and_mcse_columns(median_error=estimate_median(runs["error"]))
            )
    return pd.DataFrame(rows)


def iter_open_question_claims(results: Results) -> Iterator[Claim]:
    def estimate_bias_fraction(cells: pd.DataFrame) -> MonteCarloEstimate:
        return read_estimate_at_largest_n(cells, "median_error").multiply_by(
            1 / cells["one_draw"].iloc[0]
        )

    table = results.load_table("error_limit")
    for ratio, control_ratio, statement in (
        (0.3, 0.6, "From φ = MLE + c, below γ = δ/2 the error tends to ρ²(φ − MLE)(1 − √(2γ/δ))"),
        (0.6, 0.3, "And it tends to 0 once γ > δ/2, so the Gaussian example does not need γ > δ"),
    ):
        if len(table) and len(rows := filter_rows(table, rate_over_delta=ratio)):
            yield Claim(
                CLAIM_SOURCE,
                statement,
                f"median error over ρ²(φ − MLE), γ/δ = {ratio}, n = {rows['n'].max():,}",
                estimate_bias_fraction(rows),
                build_region_around(
                    rows["limit"].iloc[0] / rows["one_draw"].iloc[0], margins.NEGLIGIBLE
                ),
                build_claim_control(
                    f"γ/δ = {control_ratio}",
                    filter_rows(table, rate_over_delta=control_ratio),
                    estimate_bias_fraction,
                ),
            )
    fresh = filter_rows(results.load_table("efficiency"), data="fresh")
    is_fixed = (fresh["algorithm"] == "mcml") & (fresh["offset"] > 0) & (fresh["alpha"] == 0)
    read_accuracy = partial(read_estimate_at_largest_n, measure_name="accuracy")
    for (_, algorithm, s_rule), rows in fresh[~is_fixed].groupby(
        ["phi", "algorithm", "s_rule"], sort=False
    ):
        if rows["s"].nunique() > 1:
            yield Claim(
                CLAIM_SOURCE,
                f"With s = {s_rule.replace('n^1', 'n')}, "
                f"{get_algorithm_display_name(algorithm)} from "
                f"{get_start_display_name(rows.iloc[0])} typically ends at the MLE",
                f"median |estimate − MLE| in SE, n = {rows['n'].max():,}",
                read_accuracy(rows),
                build_region_around(0, margins.NEGLIGIBLE),
                build_claim_control(
                    "MCML from a fixed φ",
                    filter_rows(fresh[is_fixed], s_rule=s_rule),
                    read_accuracy,
                ),
            )
