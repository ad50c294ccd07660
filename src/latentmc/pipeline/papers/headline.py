"""The paper's main result, as claims on how the draws required for a fixed accuracy grow with n.

From a fixed φ the growth rate is at least the Kullback divergence K (Chatterjee and Diaconis,
2018), and by Theorem 5 at most δ. Every rate here is therefore in units of K.
"""

import math
from collections.abc import Iterator

import pandas as pd

from latentmc.pipeline.papers import margins
from latentmc.pipeline.papers.predictions import DELTA_ZERO_TOLERANCE
from latentmc.pipeline.tables.claims import (
    UNPUBLISHED_CLAIM_SOURCE,
    Claim,
    build_claim_control,
    build_region_above,
    build_region_around,
)
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    fit_least_squares_line,
    read_estimate,
)
from latentmc.pipeline.tables.results import (
    Results,
    filter_rows,
    get_rows_at_min_and_max,
    select_first_parameter_rows,
)
from latentmc.plotting.labels import get_algorithm_display_name

CLAIM_SOURCE, REQUIRED_DRAWS_COLUMN = "Abstract", "log10_measured"
CLAIM_SOURCE_BY_ALGORITHM = {"sem": "Section 3.3", "lee": "Section 1"}
MIN_TARGET_ERROR = 0.1  # in SE
MIN_SHAPE_TEST_REPLICATES = 1000


def select_first_parameter_draws_curves(required_draws: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of each model's first parameter, at the accuracy measured in most rows.

    A start with zero divergence from θ*, such as a pilot estimate, converges at the rate √n, and
    gets `alpha` = 0.5.
    """
    table = select_first_parameter_rows(required_draws).sort_values("accuracy", kind="stable")
    table = table[table["accuracy"] >= MIN_TARGET_ERROR]
    measured_counts = table.groupby(["model", "accuracy"])[REQUIRED_DRAWS_COLUMN].transform("count")
    best = measured_counts.groupby(table["model"]).transform("idxmax")
    table = table[table["accuracy"] == table["accuracy"][best].to_numpy()].sort_index()
    is_root_n = (table["kullback"] <= DELTA_ZERO_TOLERANCE) & (table["alpha"] == 0)
    return table.assign(alpha=table["alpha"].mask(is_root_n, 0.5))


def _estimate_power_law_exponent(curve: pd.DataFrame) -> MonteCarloEstimate:
    """Return the slope of log(required draws) in log n, between the ends of `curve`."""
    first, last = get_rows_at_min_and_max(curve)
    decades = MonteCarloEstimate(math.log10(last["n"] / first["n"]), 0)
    low, high = (read_estimate(row, REQUIRED_DRAWS_COLUMN) for row in (first, last))
    return (high - low).divide_by(decades)


def _has_enough_replicates_for_shape_test(curve: pd.DataFrame) -> bool:
    """Return whether `curve` can test a shape, which needs far more replicates than a rate."""
    return all(
        end["replicates"] >= MIN_SHAPE_TEST_REPLICATES for end in get_rows_at_min_and_max(curve)
    )


def _estimate_exponential_rate(curve: pd.DataFrame) -> MonteCarloEstimate:
    return fit_least_squares_line(curve["n"], curve, REQUIRED_DRAWS_COLUMN).slope.multiply_by(
        math.log(10)
    )


def _estimate_log10_slope_ratio_of_halves(curve: pd.DataFrame) -> MonteCarloEstimate:
    """Return log₁₀ of the rate in the second half of `curve` over the rate in the first.

    The halves are disjoint, so that their errors are independent.
    """
    curve, half = curve.sort_values("n"), len(curve) // 2
    return (
        _estimate_exponential_rate(curve.tail(half)).log10()
        - _estimate_exponential_rate(curve.head(half)).log10()
    )


def iter_required_draws_growth_claims(results: Results) -> Iterator[Claim]:
    curves = select_first_parameter_draws_curves(results.load_table("need"))
    for _, table in curves.groupby("model", sort=False):
        fixed = filter_rows(table, algorithm="mcml", alpha=0)
        if len(fixed):
            yield from _iter_draws_growth_claims_for_model(
                table, filter_rows(fixed, phi=fixed["phi"].iloc[0])
            )


def _iter_draws_growth_claims_for_model(
    table: pd.DataFrame, fixed: pd.DataFrame
) -> Iterator[Claim]:
    """Yield the claims for one model's `table`, in which `fixed` is MCML's curve from a fixed φ."""
    mcml, model = filter_rows(table, algorithm="mcml"), table["model"].iloc[0]
    root_n = [curve for _, curve in filter_rows(mcml, alpha=0.5).groupby("phi", sort=False)]
    slower = mcml[mcml["alpha"].between(0, 0.5, "neither")]

    def estimate_rate_over_kl(curve: pd.DataFrame) -> MonteCarloEstimate:
        return _estimate_exponential_rate(curve).multiply_by(1 / fixed["kullback"].iloc[0])

    rate_label = f"slope of log(draws needed) in n, over the Kullback divergence, {model}"
    power_label = f"the power of n with which the draws needed grow, {model}"
    yield Claim(
        CLAIM_SOURCE,
        "From a fixed φ the draws needed grow at an exponential rate",
        rate_label,
        estimate_rate_over_kl(fixed),
        build_region_above(margins.EXPONENTIAL_RATE_THRESHOLD),
        build_claim_control(
            "a √n-consistent φ_n", root_n[0] if root_n else fixed[:0], estimate_rate_over_kl
        ),
    )
    if len(slower) and _has_enough_replicates_for_shape_test(fixed):
        yield Claim(
            CLAIM_SOURCE,
            "That growth is exponential and not polynomial: its logarithm is straight in n",
            f"log₁₀ of the slope over the larger n, over that over the smaller, {model}",
            _estimate_log10_slope_ratio_of_halves(fixed),
            build_region_around(0, math.log10(margins.MAX_SLOPE_RATIO)),
            build_claim_control("a slower φ_n", slower, _estimate_log10_slope_ratio_of_halves),
        )
        yield Claim(
            "Section 5.1",
            "From a φ_n that converges more slowly than √n, the draws needed are not bounded",
            f"{power_label}, α = {slower['alpha'].iloc[0]:g}",
            _estimate_power_law_exponent(slower),
            build_region_above(margins.MAX_BOUNDED_EXPONENT),
            build_claim_control(
                "a √n-consistent φ_n",
                root_n[0] if root_n else fixed[:0],
                _estimate_power_law_exponent,
            ),
        )
        yield Claim(
            CLAIM_SOURCE,
            "Without a √n-consistent φ they grow exponentially (read as covering slower φ_n)",
            f"{rate_label}, α = {slower['alpha'].iloc[0]:g}",
            estimate_rate_over_kl(slower),
            build_region_above(margins.EXPONENTIAL_RATE_THRESHOLD),
            build_claim_control(
                "a √n-consistent φ_n", root_n[0] if root_n else fixed[:0], estimate_rate_over_kl
            ),
        )
    for curve in root_n:
        is_precise = _has_enough_replicates_for_shape_test(curve)
        measure = _estimate_power_law_exponent if is_precise else estimate_rate_over_kl
        yield Claim(
            "Theorem 6",
            "So from a √n-consistent φ_n the draws needed "
            + ("are bounded" if is_precise else "grow at under half the least rate of a fixed φ"),
            f"{power_label if is_precise else rate_label}, φ_n = {curve['phi'].iloc[0]}",
            measure(curve),
            build_region_around(
                0,
                margins.MAX_BOUNDED_EXPONENT if is_precise else margins.EXPONENTIAL_RATE_THRESHOLD,
            ),
            build_claim_control("a fixed φ", fixed, measure),
        )
    others = table[(table["algorithm"] != "mcml") & (table["alpha"] == 0)]
    for algorithm, curve in others.groupby("algorithm", sort=False):
        yield Claim(
            CLAIM_SOURCE_BY_ALGORITHM.get(str(algorithm), UNPUBLISHED_CLAIM_SOURCE),
            f"From the same fixed φ, {get_algorithm_display_name(algorithm)} "
            "escapes the exponential rate",
            rate_label,
            estimate_rate_over_kl(curve),
            build_region_around(0, margins.EXPONENTIAL_RATE_THRESHOLD),
            build_claim_control("MCML", fixed, estimate_rate_over_kl),
        )
