"""Theorems 4, 5 and 7: the error of the estimate about θ* as n grows."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.pipeline.papers import margins
from latentmc.pipeline.papers.predictions import (
    DELTA_ZERO_TOLERANCE,
    compute_cell_moments_per_observation,
    compute_truth_moments_per_observation,
)
from latentmc.pipeline.tables.claims import (
    Claim,
    ClaimControl,
    build_claim_control,
    build_region_around,
)
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_95_percent_coverage,
    estimate_mean,
    estimate_median,
    estimate_variance,
    fit_least_squares_line,
    select_finite_values,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import (
    Results,
    filter_rows,
    read_estimate_at_largest_n,
    select_first_parameter_rows,
)

EXTRAPOLATION_POINT_COUNT = 3
# The claims of Theorem 5, each as (statement, quantity, column, region).
MLE_EQUIVALENCE_STATEMENT = (
    "√n(estimate − MLE) then tends to 0",
    "median |estimate − MLE| in SE",
    "accuracy",
    build_region_around(0, margins.NEGLIGIBLE),
)
LIMIT_DISTRIBUTION_STATEMENTS = [
    (
        "So the estimate is efficient: √n(estimate − θ*) has mean square I_g⁻¹",
        "their ratio",
        "z_square",
        build_region_around(1, margins.VARIANCE),
    ),
    (
        "And it is normal",
        "share inside the 95% limits of N(0, I_g⁻¹)",
        "z_within_1.96",
        build_region_around(0.95, margins.COVERAGE),
    ),
]


def build_efficiency_table(results: Results) -> pd.DataFrame:
    """Return each cell's error statistics, by parameter.

    z = √n(estimate − θ*) / √(I_g⁻¹), which is N(0, 1) for an efficient estimate.
    """
    rows = []
    for design, cell, runs in results.iter_cells_with_runs():
        covariance = compute_truth_moments_per_observation(design).mle_covariance
        delta = (
            compute_cell_moments_per_observation(design, cell).log_t if cell.s.rate else math.inf
        )
        ratio = round(cell.s.rate / delta, 2) if delta > DELTA_ZERO_TOLERANCE else None
        errors = (runs["estimate"] - runs["truth"]).to_numpy().reshape(design.replicates, -1)
        from_mle = (runs["error"] / runs["mle_se"]).to_numpy().reshape(errors.shape)
        for j, name in enumerate(design.parameter_names):
            se = math.sqrt(covariance[j, j] / cell.n)
            z = errors[:, j] / se
            row = design.get_cell_labels(cell) | {
                "parameter": name,
                "alpha": cell.phi.power,
                "se": se,
                "origin": cell.phi.origin,
                "rate_over_delta": ratio,
                "offset": abs(
                    design.compute_start_with_truth_as_estimate(cell.phi, 1)
                    - design.estimand_values
                )[j],
                "collapsed": bool((runs["sampler"] == "collapsed").any()),
                "replicates": len(z),
                "finite": len(select_finite_values(z)),
            }
            statistics = {
                "rmse": estimate_mean(errors[:, j] ** 2).sqrt(),
                "accuracy": estimate_median(np.abs(from_mle[:, j])),
                "z_mean": estimate_mean(z),
                "z_variance": estimate_variance(z),
                "z_square": estimate_mean(z**2),
                "z_within_1.96": estimate_95_percent_coverage(z, np.ones(len(z))),
            }
            rows.append(row | to_value_and_mcse_columns(**statistics))
    return pd.DataFrame(rows).astype({"rate_over_delta": float})


def _extrapolate_rmse_over_start_offset(cells: pd.DataFrame, power: float) -> MonteCarloEstimate:
    """Return the RMSE at n = ∞, extrapolated linearly in n^−`power`, over the start's offset c."""
    last_cells = cells.sort_values("n").tail(EXTRAPOLATION_POINT_COUNT)
    limit = fit_least_squares_line(last_cells["n"] ** -power, last_cells, "rmse").intercept
    return limit.divide_by(MonteCarloEstimate(cells["offset"].iloc[0], 0))


def iter_theorems4_5_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims for the smallest γ/δ above 1; the smallest below 1 is the control."""
    table = select_first_parameter_rows(results.load_table("efficiency"))
    table = table[table["rate_over_delta"] > 0]
    for (model, _), cells in table.groupby(["model", "phi"], sort=False):
        ratios = cells["rate_over_delta"]
        above = filter_rows(cells, rate_over_delta=ratios[ratios > 1].min())
        below = filter_rows(cells, rate_over_delta=ratios[ratios < 1].min())
        if above.empty:
            continue
        control, setting = (
            f"γ/δ = {ratios.min():g}",
            f"{model}, γ/δ = {above['rate_over_delta'].iloc[0]:g}",
        )
        yield Claim(
            "Theorem 4",
            "With s = exp(nγ) and γ > δ the estimate is consistent",
            f"limit in n of the RMSE about θ*, over |φ − θ*|, {setting}",
            _extrapolate_rmse_over_start_offset(above, 0.5),
            build_region_around(0, margins.NEGLIGIBLE),
            build_claim_control(
                control, below, partial(_extrapolate_rmse_over_start_offset, power=0.5)
            ),
        )
        # Testing the limit distribution takes thousands of replicates; MLE equivalence takes few.
        has_max_replicates = above["replicates"].max() == table["replicates"].max()
        statements = LIMIT_DISTRIBUTION_STATEMENTS if has_max_replicates else []
        for statement, quantity, column, region in [MLE_EQUIVALENCE_STATEMENT, *statements]:
            yield Claim(
                "Theorem 5",
                statement,
                f"{quantity}, {setting}, n = {above['n'].max():,}",
                read_estimate_at_largest_n(above, column),
                region,
                build_claim_control(
                    control, below, partial(read_estimate_at_largest_n, measure_name=column)
                ),
            )


def iter_theorem7_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims on MCML with one draw from a start φ_n that converges to θ*."""
    one_draw = filter_rows(
        select_first_parameter_rows(results.load_table("efficiency")), s_rule="1"
    )
    for model, cells in one_draw.groupby("model", sort=False):
        # Consistency from the most slowly converging start implies it from the others.
        alpha = cells["alpha"][cells["alpha"] > 0].min()
        estimate_limit = partial(_extrapolate_rmse_over_start_offset, power=min(alpha, 0.5))
        if len(slowest := filter_rows(cells, alpha=alpha)):
            yield Claim(
                "Theorem 7",
                "If φ_n → θ*, even without (H8), one draw is enough for consistency",
                f"limit in n of the RMSE about θ*, over c, {model}, φ_n = θ* + c / n^{alpha:g}",
                estimate_limit(slowest),
                build_region_around(0, margins.NEGLIGIBLE),
                build_claim_control("φ = θ* + c", filter_rows(cells, alpha=0), estimate_limit),
            )
    for design, cell, runs in results.iter_cells_with_runs():
        is_eligible = (
            cell.n == max(design.n)
            and cell.s.compute_draw_count(cell.n) == 1
            and cell.phi.origin == "truth"
        )
        if isinstance(design.model, GaussianExampleModel) and is_eligible and cell.phi.power == 0.5:
            rho2 = design.model.rho**2
            centre = (1 - rho2) * runs["mle"] + rho2 * runs["start"]
            residuals = runs[["estimate", "mle"]].sub(centre, axis=0)
            squares = residuals**2 * cell.n / (rho2 * (1 - rho2))
            yield Claim(
                "Section 5.2",
                "With one draw the estimate is (1 − ρ²)MLE + ρ²φ_n + ρ√((1 − ρ²)/n) U",
                f"mean of U², n = {cell.n:,}",
                estimate_mean(squares["estimate"]),
                build_region_around(1, margins.VARIANCE),
                ClaimControl("the MLE", estimate_mean(squares["mle"])),
            )
