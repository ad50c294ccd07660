"""Theorems 3 and 6: the exact Monte Carlo variance Γ of each data set, and its limiting forms."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from latentmc.pipeline.papers import margins
from latentmc.pipeline.papers.predictions import (
    DELTA_ZERO_TOLERANCE,
    compute_cell_moments_per_observation,
    iter_data_set_moments_by_n_and_start,
)
from latentmc.pipeline.tables.claims import (
    Claim,
    ClaimControl,
    build_claim_control,
    build_region_above,
    build_region_around,
)
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_mean,
    estimate_median,
    fit_least_squares_line,
    read_estimate,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import (
    Results,
    filter_rows,
    get_rows_at_min_and_max,
    read_estimate_at_largest_n,
    select_first_parameter_rows,
)

MCSE_ZERO_TOLERANCE = 1e-9  # a smaller MCSE indicates that the quantity is deterministic
# Independent evaluations of δ, which is random where it is estimated from a long simulated series.
DELTA_EVALUATION_COUNT = 4


def build_log_gamma_statistics_table(results: Results) -> pd.DataFrame:
    """Return δ and statistics of log Γ over data sets, for each model, n, start and parameter.

    The "bracket" is the factor I_g⁻¹ B I_g⁻¹ that multiplies exp(nδ) in Theorem 3.
    """
    rows = []
    for design, cell, labels, data_sets in iter_data_set_moments_by_n_and_start(results):
        n, expected = cell.n, compute_cell_moments_per_observation(design, cell)
        seeds = range(DELTA_EVALUATION_COUNT)
        delta = estimate_mean(
            [compute_cell_moments_per_observation(design, cell, i).log_t for i in seeds]
        )
        shape = -1, len(design.parameter_names)
        log_gamma = np.reshape(
            [d.moments.compute_exact_gamma().compute_log_absolute_diagonal() for d in data_sets],
            shape,
        )
        log_t = np.array([d.moments.log_t for d in data_sets])
        log_theorem6 = np.reshape(
            [
                expected.compute_theorem6_gamma(n, d.xi).compute_log_absolute_diagonal()
                for d in data_sets
            ],
            shape,
        )
        information = np.reshape(
            [d.moments.observed_information.diagonal() for d in data_sets], shape
        )
        complete = information + np.reshape(
            [d.moments.missing_information.diagonal() for d in data_sets], shape
        )
        bracket = expected.compute_theorem3_gamma(0).compute_log_absolute_diagonal()
        for j, name in enumerate(design.parameter_names):
            statistics = {
                "delta": delta,
                "log_gamma": estimate_mean(log_gamma[:, j]),
                "median_log_n_gamma": estimate_median(log_gamma[:, j] + math.log(n)),
                "log_factor": estimate_mean(log_gamma[:, j] - log_t),
                "log_bracket_ratio": estimate_mean(log_gamma[:, j] - log_t - bracket[j]),
                "log_bound_ratio": estimate_mean(
                    log_gamma[:, j]
                    - expected.compute_theorem3_gamma_lower_bound(
                        n
                    ).compute_log_absolute_diagonal()[j]
                ),
                "log_theorem6_ratio": estimate_median(log_gamma[:, j] - log_theorem6[:, j]),
                "information_ratio": estimate_mean(
                    information[:, j] / (n * expected.observed_information[j, j])
                ),
                "complete_ratio": estimate_mean(
                    complete[:, j] / (n * expected.observed_information[j, j])
                ),
            }
            row = labels | {
                "parameter": name,
                "data_sets": len(data_sets),
                "alpha": cell.phi.power,
                "origin": cell.phi.origin,
                "kullback": expected.kl_divergence,
                "log_bracket": bracket[j],
                "log_theorem3": n * expected.log_t + bracket[j],
            }
            rows.append(row | to_value_and_mcse_columns(**statistics))
    return pd.DataFrame(rows)


def iter_theorem3_claims(results: Results) -> Iterator[Claim]:
    gamma = select_first_parameter_rows(results.load_table("gamma"))
    for model, table in gamma.groupby("model", sort=False):
        positive_delta = table[table["delta"] > DELTA_ZERO_TOLERANCE]
        zero_delta = table[table["delta"] <= DELTA_ZERO_TOLERANCE]
        at_truth = zero_delta[zero_delta["origin"] != "mle"]
        for _, rows in positive_delta.groupby("phi", sort=False):
            yield from _iter_fixed_start_gamma_claims(rows, at_truth)
            # This is Jensen's inequality, so one model suffices.
            if model == gamma["model"].iloc[0]:
                yield _build_kullback_bound_claim(rows, at_truth)
        # Where D_n is the same for all data, as in the Gaussian example, there is nothing to test.
        if (
            ratio := read_estimate_at_largest_n(table, "information_ratio")
        ).mcse > MCSE_ZERO_TOLERANCE:
            yield Claim(
                "Proposition 1",
                "D_n / n tends to I_g",
                f"their ratio, {_format_model_and_max_n(table)}",
                ratio,
                build_region_around(1, margins.RELATIVE),
                ClaimControl(
                    "the complete data's information",
                    read_estimate_at_largest_n(table, "complete_ratio"),
                ),
            )


def _format_model_and_max_n(table: pd.DataFrame) -> str:
    return f"{table['model'].iloc[0]}, n = {table['n'].max():,}"


def _iter_fixed_start_gamma_claims(rows: pd.DataFrame, at_truth: pd.DataFrame) -> Iterator[Claim]:
    """Yield Theorem 3's claims for the `rows` of one fixed φ, with `at_truth` as the control."""
    last, control = get_rows_at_min_and_max(rows)[1], "φ = θ*"

    def estimate_slope(cells: pd.DataFrame) -> MonteCarloEstimate:
        return fit_least_squares_line(cells["n"], cells, "log_gamma").slope.divide_by(
            read_estimate(last, "delta")
        )

    def estimate_factor(cells: pd.DataFrame) -> MonteCarloEstimate:
        return read_estimate_at_largest_n(cells, "log_factor") - MonteCarloEstimate(
            last["log_bracket"], 0
        )

    if rows["n"].nunique() > 1:
        yield Claim(
            "Theorem 3, (14)",
            "From a fixed φ, Γ grows exponentially at the rate δ",
            f"slope of log Γ in n, over δ, {last['model']}",
            estimate_slope(rows),
            build_region_around(1, margins.RELATIVE),
            build_claim_control(control, at_truth, estimate_slope),
        )
    yield Claim(
        "Theorem 3, (14), (20)",
        "Beside its exponential factor, Γ tends to I_g⁻¹ B I_g⁻¹",
        f"log of their ratio, {_format_model_and_max_n(rows)}",
        estimate_factor(rows),
        build_region_around(0, margins.VARIANCE),
        build_claim_control(control, at_truth, estimate_factor),
    )


def _build_kullback_bound_claim(rows: pd.DataFrame, at_truth: pd.DataFrame) -> Claim:
    def estimate_excess(cells: pd.DataFrame) -> MonteCarloEstimate:
        row = get_rows_at_min_and_max(cells)[1]
        return read_estimate(row, "delta") - MonteCarloEstimate(
            row["kullback"] + DELTA_ZERO_TOLERANCE, 0
        )

    return Claim(
        "Section 4.1",
        "Away from θ*, δ exceeds the Kullback divergence",
        f"δ − E K_p, {rows['model'].iloc[0]}",
        estimate_excess(rows),
        build_region_above(0),
        build_claim_control("φ = θ*", at_truth, estimate_excess),
    )


def iter_theorem6_claims(results: Results) -> Iterator[Claim]:
    def estimate_exponent(cells: pd.DataFrame) -> MonteCarloEstimate:
        return fit_least_squares_line(np.log(cells["n"]), cells, "median_log_n_gamma").slope

    for model, table in select_first_parameter_rows(results.load_table("gamma")).groupby(
        "model", sort=False
    ):
        root_n, fixed = filter_rows(table, alpha=0.5), filter_rows(table, alpha=0)
        slower = filter_rows(
            table, alpha=table["alpha"][table["alpha"].between(0, 0.5, "neither")].max()
        )
        quantity = f"slope of log(median of nΓ) in log n, {model}"
        # In the Gaussian example the form holds exactly, so test its consequence instead.
        if (
            len(root_n)
            and read_estimate_at_largest_n(root_n, "log_theorem6_ratio").mcse > MCSE_ZERO_TOLERANCE
        ):
            yield Claim(
                "Theorem 6",
                "Γ depends only on ξ = √n(MLE − φ_n), in the stated form",
                f"median log(Γ / form), α = 0.5, {_format_model_and_max_n(root_n)}",
                read_estimate_at_largest_n(root_n, "log_theorem6_ratio"),
                build_region_around(0, margins.VARIANCE),
                build_claim_control(
                    "a fixed φ",
                    fixed,
                    partial(read_estimate_at_largest_n, measure_name="log_theorem6_ratio"),
                ),
            )
        elif len(root_n):
            yield Claim(
                "Section 5.1",
                "Under (H8), nΓ is bounded",
                f"{quantity}, α = 0.5",
                estimate_exponent(root_n),
                build_region_around(0, margins.MAX_BOUNDED_EXPONENT),
                build_claim_control("a slower φ_n", slower, estimate_exponent),
            )
        if len(slower):
            yield Claim(
                "Section 5.1",
                "A consistent φ_n alone does not bound even Γ",
                f"{quantity}, α = {slower['alpha'].iloc[0]:g}",
                estimate_exponent(slower),
                build_region_above(1 + margins.MAX_BOUNDED_EXPONENT),
                build_claim_control("α = 0.5", root_n, estimate_exponent),
            )
