"""Sections 3.1 and 3.2 of Douc, Cappé, Moulines and Robert: MCML on the Gaussian example."""

import math
from collections.abc import Iterator

import pandas as pd

from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.numerics import NORMAL_QUARTILE
from latentmc.pipeline.papers import margins
from latentmc.pipeline.tables.claims import (
    Claim,
    ClaimControl,
    build_region_above,
    build_region_around,
    build_region_below,
)
from latentmc.pipeline.tables.measures import (
    MonteCarloEstimate,
    estimate_iqr,
    estimate_mean,
    estimate_median,
    read_estimate,
    to_value_and_mcse_columns,
)
from latentmc.pipeline.tables.results import Results, filter_rows

PAPER_RHO, PAPER_START_OFFSET = 0.9, -0.1
IQR_RATIO_LABEL = "quartile range of √s(estimate − MLE) over that of N(0, Γ)"


def build_scaled_error_iqr_table(results: Results) -> pd.DataFrame:
    """Return each cell's IQR of √s(estimate − MLE), and its limit from equations 6 and 7."""
    rows = []
    for design, cell, runs in results.iter_cells_with_runs():
        model = design.model
        assert isinstance(model, GaussianExampleModel)  # the config check rejects other models
        labels = design.get_cell_labels(cell)
        offset = float((runs["start"] - runs["mle"]).median())
        gamma = (
            model.compute_monte_carlo_variance(cell.n, offset)
            if cell.algorithm.name == "mcml"
            else math.nan
        )
        iqr = estimate_iqr(runs["error"]).multiply_by(math.sqrt(labels["s"]))
        rows.append(
            labels
            | {"rho": model.rho, "offset": offset, "gamma": gamma}
            | {"limit_iqr": 2 * NORMAL_QUARTILE * math.sqrt(gamma)}
            | to_value_and_mcse_columns(iqr=iqr)
        )
    return pd.DataFrame(rows)


class PublishedCells:
    """The MCML cells of a study that use the paper's ρ and start, indexed by (n, s)."""

    def __init__(self, results: Results) -> None:
        table = filter_rows(results.load_table("asymptotics"), algorithm="mcml", rho=PAPER_RHO)
        self.table = table[(table["offset"] - PAPER_START_OFFSET).abs() < 1e-9].set_index(
            ["n", "s"]
        )
        self.runs = results.runs

    def has_budgets_at_both_sample_sizes(self, *budgets: float) -> bool:
        """Return whether each of `budgets` has exactly one cell at both n = 15 and n = 120."""
        cells = self.table.index
        return cells.is_unique and all((n, s) in cells for n in (15, 120) for s in budgets)

    def get_errors_from_mle(self, n: int, s: float) -> pd.Series:
        cell = self.table.loc[(n, s), ["model", "phi", "algorithm"]]
        return filter_rows(self.runs, n=n, s=s, **cell)["error"]

    def get_scaled_error_iqr(self, n: int, s: float) -> MonteCarloEstimate:
        return read_estimate(self.table.loc[(n, s)], "iqr")

    def compute_iqr_over_limit(self, n: int, s: float) -> MonteCarloEstimate:
        return self.get_scaled_error_iqr(n, s).multiply_by(1 / self.table.loc[(n, s), "limit_iqr"])


def iter_gaussian_example_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims that the paper bases on its Figures 1 and 2."""
    cells, section = PublishedCells(results), "Section 3.2"
    if not cells.has_budgets_at_both_sample_sizes(1, 1e4, 1e6):
        return

    def estimate_log_iqr_ratio(s: float) -> MonteCarloEstimate:
        return (
            cells.get_scaled_error_iqr(120, s).log10() - cells.get_scaled_error_iqr(15, s).log10()
        )

    def estimate_below_mean(s: float) -> MonteCarloEstimate:
        return estimate_mean(
            cells.get_errors_from_mle(120, s) < cells.get_errors_from_mle(120, s).mean()
        )

    converged = ClaimControl("n = 15, s = 10⁶", cells.compute_iqr_over_limit(15, 1e6))
    yield Claim(
        section,
        "The normalised estimates spread more as n grows",
        "log₁₀ of their quartile range at n = 120 over that at n = 15, s = 10⁶",
        estimate_log_iqr_ratio(1e6),
        build_region_above(0),
        ClaimControl("s = 1", estimate_log_iqr_ratio(1)),
    )
    yield Claim(
        section,
        "At n = 120 the limiting spread is not reached after 10⁶ draws",
        f"{IQR_RATIO_LABEL}, n = 120, s = 10⁶",
        cells.compute_iqr_over_limit(120, 1e6),
        build_region_below(1 - margins.RELATIVE),
        converged,
    )
    yield Claim(
        section,
        "With few draws the normalised spread is very small",
        f"{IQR_RATIO_LABEL}, n = 120, s = 1",
        cells.compute_iqr_over_limit(120, 1),
        build_region_below(margins.NEGLIGIBLE),
        converged,
    )
    yield Claim(
        section,
        "With a moderate number of draws the errors are skewed to the right",
        "share of errors below their mean, n = 120, s = 10⁴",
        estimate_below_mean(1e4),
        build_region_above(0.5),
        ClaimControl("s = 1", estimate_below_mean(1)),
    )


def iter_theorems1_2_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims on the limits in s and on the paper's two biases.

    These need more replicates than the paper's figures do.
    """
    cells = PublishedCells(results)
    if not cells.has_budgets_at_both_sample_sizes(1, 1e3, 1e6):
        return

    def estimate_distance(s: float) -> MonteCarloEstimate:
        # Use the median: the theorem does not cover moments, which rare distant maxima inflate.
        return estimate_median(cells.get_errors_from_mle(15, s).abs()).multiply_by(math.sqrt(15))

    yield Claim(
        "Theorem 1",
        "The estimate tends to the MLE as s grows",
        "median |estimate − MLE| in SE, n = 15, s = 10⁶",
        estimate_distance(1e6),
        build_region_around(0, margins.NEGLIGIBLE),
        ClaimControl("s = 1", estimate_distance(1)),
    )
    yield Claim(
        "Theorem 2, (6), (7)",
        "√s(estimate − MLE) tends to N(0, Γ)",
        f"{IQR_RATIO_LABEL}, n = 15, s = 10⁶",
        cells.compute_iqr_over_limit(15, 1e6),
        build_region_around(1, margins.RELATIVE),
        ClaimControl("s = 1", cells.compute_iqr_over_limit(15, 1)),
    )
    errors_1, errors_1000 = cells.get_errors_from_mle(120, 1), cells.get_errors_from_mle(120, 1e3)
    yield Claim(
        "Section 3.2",
        "With one draw the bias is ρ²(φ − MLE) = −0.081",
        "mean error, n = 120, s = 1",
        estimate_mean(errors_1),
        build_region_around(
            PAPER_RHO**2 * PAPER_START_OFFSET,
            margins.RELATIVE * abs(PAPER_RHO**2 * PAPER_START_OFFSET),
        ),
        ClaimControl("s = 1,000", estimate_mean(errors_1000)),
    )
    for name, measure in (("mean", estimate_mean), ("median", estimate_median)):
        yield Claim(
            "Section 3.2",
            f"The bias is still −0.017 after 1000 draws (read as a {name})",
            f"{name} error, n = 120, s = 1,000",
            measure(errors_1000),
            build_region_around(-0.017, margins.PUBLISHED_BIAS),
            ClaimControl("s = 1", measure(errors_1)),
        )
