"""Section 3.3: stochastic EM on the Gaussian example."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from latentmc.estimators.em.loop import DEFAULT_BURN_IN_FRACTION, EM
from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.pipeline.papers import margins
from latentmc.pipeline.tables.claims import (
    Claim,
    ClaimControl,
    build_claim_control,
    build_region_around,
    build_region_below,
)
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_mean,
    estimate_variance,
    read_estimate,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results, filter_rows, get_rows_at_min_and_max

CLAIM_SOURCE = "Section 3.3"


def build_sem_error_moments_table(results: Results) -> pd.DataFrame:
    """Return the measured and theoretical mean and variance of estimate − MLE in each cell."""
    rows = []
    for design, cell, runs in results.iter_cells_with_runs():
        assert isinstance(design.model, GaussianExampleModel)
        labels, algorithm = design.get_cell_labels(cell), cell.algorithm
        n, s, rate = cell.n, labels["s"], design.model.rho**2
        offset = float((runs["start"] - runs["mle"]).mean())
        kind, theory_mean = "mcml", 0.0
        theory_variance = design.model.compute_monte_carlo_variance(n, offset) / s
        if isinstance(algorithm, EM) and algorithm.average:
            burn_in = (
                DEFAULT_BURN_IN_FRACTION * s if algorithm.burn_in is None else algorithm.burn_in
            )
            kind, theory_variance = "average", rate / (n * (1 - rate)) / (s - int(burn_in))
        elif isinstance(algorithm, EM):
            stationary = rate / (n * (1 + rate))
            kind, theory_mean = "iterate", offset * rate**s
            theory_variance = stationary * (1 - rate ** (2 * s))
        rows.append(
            labels
            | {"kind": kind, "rate": rate, "law_mean": theory_mean, "law_variance": theory_variance}
            | to_value_and_mcse_columns(
                mean=estimate_mean(runs["error"]),
                variance=estimate_variance(runs["error"]),
                rmse=estimate_mean(runs["error"] ** 2).sqrt(),
            )
        )
    return pd.DataFrame(rows)


def iter_sem_claims(results: Results) -> Iterator[Claim]:
    all_rows = results.load_table("sem_law")
    for _, table in filter_rows(all_rows, data="fixed").groupby(["model", "n", "phi"]):
        iterates, averages, mcml = (
            filter_rows(table, kind=k) for k in ("iterate", "average", "mcml")
        )
        if len(iterates):
            yield from _iter_last_iterate_claims(iterates, mcml)
        if len(averages):
            yield from _iter_averaged_iterate_claims(averages, mcml)
    for _, row in filter_rows(all_rows, data="fresh", kind="iterate").iterrows():
        runs = filter_rows(results.runs, **row[results.cell_columns])
        limit = (1 + row["rate"] / (1 + row["rate"])) / row["n"]
        yield Claim(
            f"{CLAIM_SOURCE}, (11)",
            "Over data sets, √n(iterate − θ*) has variance 1 + ρ² / (1 + ρ²)",
            f"its variance over that value, n = {row['n']}",
            estimate_variance(runs["estimate"]).multiply_by(1 / limit),
            build_region_around(1, margins.VARIANCE),
            ClaimControl("the MLE", estimate_variance(runs["mle"]).multiply_by(1 / limit)),
        )


def _compute_ratio_to_theory(
    cells: pd.DataFrame, moment_name: str, theory_row: pd.Series
) -> MonteCarloEstimate:
    """Return `moment_name` in the first row of `cells`, over its formula in `theory_row`."""
    return read_estimate(cells.iloc[0], moment_name).divide_by(
        MonteCarloEstimate(theory_row[f"law_{moment_name}"], 0)
    )


def _iter_last_iterate_claims(iterates: pd.DataFrame, mcml: pd.DataFrame) -> Iterator[Claim]:
    first, last = get_rows_at_min_and_max(iterates, "s")
    # After four steps, an error in the coefficient is four times as large and still visible.
    early = iterates.iloc[(iterates["s"] - 4).abs().argmin()]
    mean_ratio = partial(_compute_ratio_to_theory, moment_name="mean", theory_row=early)
    yield Claim(
        CLAIM_SOURCE,
        "SEM's iterates are AR(1) with coefficient ρ²",
        f"mean error after {early['s']:g} steps, over the start's times ρ² a step",
        mean_ratio(filter_rows(iterates, s=early["s"])),
        build_region_around(1, margins.RELATIVE),
        build_claim_control("MCML with as many draws", filter_rows(mcml, s=early["s"]), mean_ratio),
    )
    variance_ratio = partial(_compute_ratio_to_theory, moment_name="variance", theory_row=last)
    yield Claim(
        f"{CLAIM_SOURCE}, (10)",
        "Their stationary variance is ρ² / (n(1 + ρ²))",
        f"variance after {last['s']:g} steps, over that value",
        variance_ratio(filter_rows(iterates, s=last["s"])),
        build_region_around(1, margins.VARIANCE),
        build_claim_control(
            f"s = {first['s']:g}", iterates[iterates["s"] < last["s"]].head(1), variance_ratio
        ),
    )


def _iter_averaged_iterate_claims(averages: pd.DataFrame, mcml: pd.DataFrame) -> Iterator[Claim]:
    first, last = get_rows_at_min_and_max(averages, "s")
    variance_ratio = partial(_compute_ratio_to_theory, moment_name="variance", theory_row=last)
    yield Claim(
        CLAIM_SOURCE,
        "Their average over s steps has variance ρ² / (n(1 − ρ²)s)",
        f"its variance over that value, s = {last['s']:g}",
        variance_ratio(filter_rows(averages, s=last["s"])),
        build_region_around(1, margins.VARIANCE),
        build_claim_control(
            "MCML with as many draws", filter_rows(mcml, s=last["s"]), variance_ratio
        ),
    )

    def estimate_rmse_ratio(baseline: pd.DataFrame) -> MonteCarloEstimate:
        average = filter_rows(averages, s=baseline["s"].iloc[0])
        return read_estimate(average.iloc[0], "rmse").divide_by(
            read_estimate(baseline.iloc[0], "rmse")
        )

    if len(baseline := filter_rows(mcml, s=last["s"])):
        yield Claim(
            CLAIM_SOURCE,
            "With as many draws, SEM is in sharp contrast with MCML",
            f"its RMSE over MCML's, n = {last['n']}, s = {last['s']:g}",
            estimate_rmse_ratio(baseline),
            build_region_below(0.5),
            build_claim_control(
                f"s = {first['s']:g}", filter_rows(mcml, s=first["s"]), estimate_rmse_ratio
            ),
        )
