"""Figures for any study, which show every cell of its summary table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentmc.pipeline.figures.scenarios import (
    LinePlotter,
    ScenarioLayout,
    plot_step_band,
    plot_step_line,
)
from latentmc.pipeline.tables.results import Results
from latentmc.plotting import style
from latentmc.plotting.labels import get_algorithm_display_name

# Above either limit, the cells are drawn as a nested loop plot instead of facets.
MAX_PANEL_COUNT = 12
MAX_LINE_COUNT = 12


def plot_error_quartiles(results: Results) -> Figure:
    """Plot the median error, inside a band between the quartiles of the errors."""
    table = results.load_table("summary")
    reference = _select_mle_or_truth_reference(table)
    median, quartiles = f"median_error_{reference}", [f"q25_{reference}", f"q75_{reference}"]
    error = style.ERROR_MATHTEXT if reference == "mle" else r"\hat\theta - \theta_*"

    def plot_facet_line(axes: Axes, line: pd.DataFrame, x: str, line_style: dict[str, Any]) -> None:
        lower, upper = (line[name] for name in quartiles)
        axes.fill_between(line[x], lower, upper, color=line_style["color"], alpha=0.15, linewidth=0)
        style.plot_line_with_error_bars(axes, line, x, median, **line_style)
        style.plot_horizontal_reference(axes, 0)

    def plot_loop_line(axes: Axes, line: pd.DataFrame, _: str, line_style: dict[str, Any]) -> None:
        plot_step_band(axes, line[quartiles[0]], line[quartiles[1]], line_style)
        plot_step_line(axes, line[median], line_style)
        style.plot_horizontal_reference(axes, 0)

    if _can_use_facet_layout(results, table):
        return _plot_cell_facets(table, plot_facet_line, f"${error}$: median, quartiles")
    return ScenarioLayout(results, table).plot_nested_loop(
        [""], plot_loop_line, [f"${error}$:\nmedian, quartiles"]
    )


def plot_median_error_or_rmse(results: Results) -> Figure:
    """Plot the median |estimate − MLE| / SE for fixed data with an MLE, and otherwise the RMSE."""
    table = results.load_table("summary")
    from_mle = _select_mle_or_truth_reference(table) == "mle"
    column = "accuracy" if from_mle else "rmse_truth"
    label = f"median $|{style.ERROR_MATHTEXT}|$ / SE" if from_mle else "RMSE"

    def plot_line(axes: Axes, line: pd.DataFrame, x: str, line_style: dict[str, Any]) -> None:
        if x:
            style.plot_line_with_error_bars(axes, line, x, column, "log", **line_style)
        else:
            plot_step_line(axes, line[column], line_style)

    if _can_use_facet_layout(results, table):
        figure = _plot_cell_facets(table, plot_line, label)
    else:
        figure = ScenarioLayout(results, table).plot_nested_loop([""], plot_line, [label])
    for axes in figure.axes:
        if any((np.asarray(line.get_ydata(), float) > 0).any() for line in axes.lines):
            style.set_log_scale(axes, "y")
    return figure


def _select_mle_or_truth_reference(table: pd.DataFrame) -> str:
    """Return the value that errors are measured from: "mle" or "truth"."""
    has_fixed_data = (table["data"] == "fixed").all()
    return "mle" if has_fixed_data and table["bias_mle"].notna().any() else "truth"


def _select_x_and_facet_columns(table: pd.DataFrame) -> tuple[str, list[str]]:
    """Return the x column (s, or n if n has more values) and the columns that define the panels."""
    by_draws = table["s_rule"].nunique() >= table["n"].nunique() and table["s"].notna().all()
    x, other = ("s", "n") if by_draws else ("n", "s_rule")
    return x, ["model", "data", "parameter", other]


def _can_use_facet_layout(results: Results, table: pd.DataFrame) -> bool:
    panel_count, line_count = (
        table.groupby(keys).ngroups
        for keys in (_select_x_and_facet_columns(table)[1], ["algorithm", "phi"])
    )
    return (
        not results.scenario_axes
        and panel_count <= MAX_PANEL_COUNT
        and line_count <= MAX_LINE_COUNT
    )


def _plot_cell_facets(table: pd.DataFrame, plot_line: LinePlotter, ylabel: str) -> Figure:
    """Return a figure of facets, in which `plot_line` draws each pair of algorithm and start."""
    x, keys = _select_x_and_facet_columns(table)
    facets = list(table.groupby(keys, sort=False))
    varying_keys = [key for key in keys[:-1] if table[key].nunique() > 1]
    series = list(dict.fromkeys(zip(table["algorithm"], table["phi"], strict=True)))
    has_many_starts = table["phi"].nunique() > 1
    names = [
        f"{get_algorithm_display_name(a)}, φ: {phi}" if has_many_starts else a for a, phi in series
    ]
    figure, panels = style.create_panel_grid(len(facets), 2 if len(facets) == 4 else 3)
    for axes, (_, facet) in zip(panels, facets, strict=True):
        for key, line in facet.groupby(["algorithm", "phi"], sort=False):
            name = names[series.index(key)]
            plot_line(
                axes, line.sort_values(x), x, style.get_line_style_and_legend_label(name, names)
            )
        first_row = facet.iloc[0]
        other = (
            [] if first_row[keys[-1]] == "default" else [f"{keys[-1][0]} = {first_row[keys[-1]]}"]
        )
        axes.set(
            title=style.escape_and_wrap_label(", ".join([*first_row[varying_keys], *other]), 36),
            xscale="log",
            xlabel="draws $s$",
            ylabel=ylabel,
        )
        if x == "n":
            style.set_log_sample_size_x_axis(axes, facet["n"])
    style.add_shared_legend(figure, 1 if len(panels) == 1 else 2)
    return figure
