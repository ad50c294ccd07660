"""The report's three key findings, each a sentence computed from one table.

Each summary is "" if its table has too few rows to support it.
"""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from latentmc.pipeline.papers.headline import (
    REQUIRED_DRAWS_COLUMN,
    select_first_parameter_draws_curves,
)
from latentmc.pipeline.tables.results import filter_rows, get_rows_at_min_and_max
from latentmc.plotting.labels import get_algorithm_display_name
from latentmc.theory.budget import format_draw_count

MIN_COVERAGE_FIT_COUNT = 30  # a coverage from fewer fits is not reported


def summarise_algorithm_ranking(cost: pd.DataFrame) -> str:
    """Name the best and worst of the algorithms that ran in every setting.

    `cost` must be sorted by required draws within each model.
    """
    if cost.empty:
        return ""
    settings = cost.groupby(["model", "n", "phi"])
    complete = cost[cost.groupby("algorithm")["model"].transform("size") == settings.ngroups]
    if complete["algorithm"].nunique() < 2:
        return ""
    ranks = complete.groupby(["model", "n", "phi"]).cumcount()
    mean_ranks = ranks.groupby(complete["algorithm"]).mean().sort_values()
    *leaders, last = map(get_algorithm_display_name, mean_ranks.index)
    best = ", then ".join(leaders[:3])
    return (
        "By mean rank in the draws required for a median error of "
        f"{cost['accuracy'].iloc[0]:g} standard errors, the best is {best}; the last is {last}."
    )


def summarise_required_draws(required_draws: pd.DataFrame) -> str:
    """State the draws that MCML requires from a fixed and from a √n-consistent start."""
    table = filter_rows(
        select_first_parameter_draws_curves(required_draws), algorithm="mcml"
    ).dropna(subset=REQUIRED_DRAWS_COLUMN)
    if table.empty:
        return ""
    table = filter_rows(table, model=table["model"].iloc[0])
    fixed, root_n = filter_rows(table, alpha=0), filter_rows(table, alpha=0.5)
    if fixed.empty:
        return ""
    first, last = get_rows_at_min_and_max(fixed)
    sentence = (
        f"For a median error of {first['accuracy']:g} standard errors ({first['model']}), MCML "
        f"from a fixed φ needs about {format_draw_count(first[REQUIRED_DRAWS_COLUMN])} draws "
        f"at n = {first['n']:,} and {format_draw_count(last[REQUIRED_DRAWS_COLUMN])} "
        f"at n = {last['n']:,}"
    )
    if len(log10_draws := root_n[REQUIRED_DRAWS_COLUMN]):
        sentence += (
            f"; from a √n-consistent start it needs {format_draw_count(log10_draws.min())} to "
            f"{format_draw_count(log10_draws.max())} at every n"
        )
    return sentence + "."


def summarise_mcse_coverage(reliability: pd.DataFrame) -> str:
    """State the range over algorithms of the MCSE's coverage in reliable fits."""
    rows = reliability[
        reliability["trusted"] & (reliability["fits"] >= MIN_COVERAGE_FIT_COUNT)
    ].dropna(subset="covered")
    if rows.empty:
        return ""
    worst, best = get_rows_at_min_and_max(rows, "covered")
    return (
        "Check the status. Among fits with status ok or boundary, the coverage of the MLE by an "
        "algorithm's 95% Monte Carlo interval ranges from "
        f"{worst['covered']:.0%} ({get_algorithm_display_name(worst['algorithm'])}) to "
        f"{best['covered']:.0%} ({get_algorithm_display_name(best['algorithm'])})."
    )


class KeyFinding(NamedTuple):
    question: str
    figure_name: str
    table_name: str
    summarise_table: Callable[[pd.DataFrame], str]


KEY_FINDINGS = (
    KeyFinding("Which algorithm?", "ranking", "cost", summarise_algorithm_ranking),
    KeyFinding("How many draws?", "headline", "need", summarise_required_draws),
    KeyFinding("When to trust the answer?", "own_errors", "trust", summarise_mcse_coverage),
)
