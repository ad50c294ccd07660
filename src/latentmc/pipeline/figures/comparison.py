"""Figures that compare algorithms: their errors, their costs and the coverage of their MCSEs."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentmc.pipeline.tables.comparison import MEASURE_LABELS
from latentmc.pipeline.tables.leaderboard import TARGET_ERROR
from latentmc.pipeline.tables.results import Results
from latentmc.plotting import style

COST_LABELS = {"draws": "draws", "seconds": "CPU seconds"}
OPEN_INTERVAL_FACTOR = 1.6  # an unbounded interval ends at this multiple of the largest cost tried


def plot_measures_by_algorithm(results: Results, *columns: str) -> Figure:
    """Plot each algorithm at its largest budget, with a panel for each model and column."""
    table = results.load_table("comparison")
    table = table[table["s"] == table.groupby(["model", "algorithm"])["s"].transform("max")]
    algorithms, models = list(dict.fromkeys(table["algorithm"])), table.groupby("model", sort=False)
    grid_width = len(columns) if len(columns) > 1 else 3
    figure, panels = style.create_panel_grid(
        len(models) * len(columns), grid_width, 0.6 + 0.17 * len(algorithms)
    )
    facets = ((model, rows, column) for model, rows in models for column in columns)
    for index, (axes, (model, rows, column)) in enumerate(zip(panels, facets, strict=True)):
        labels, y = MEASURE_LABELS[column], rows["algorithm"].map(algorithms.index)
        scale: style.ErrorBarScale = "proportion" if labels.is_proportion else "log"
        style.plot_points_with_horizontal_error_bars(axes, rows, column, y, scale, color=style.BLUE)
        style.set_algorithm_y_axis(axes, pd.Series(algorithms), show_labels=index % grid_width == 0)
        axes.set(xlabel=labels.axis_label, title=style.escape_and_wrap_label(model))
        if labels.is_proportion:
            axes.set_xlim(-0.03, 1.03)
        elif (rows[column] > 0).any():
            style.set_log_scale(axes, "x")
    return figure


def _plot_algorithm_lines(
    axes: Axes, table: pd.DataFrame, x: str, y: str, algorithms: list[str]
) -> None:
    for name, line in table.groupby("algorithm", sort=False):
        style.plot_line_with_error_bars(
            axes, line, x, y, "log", **style.get_line_style_and_legend_label(name, algorithms)
        )
    axes.set_ylabel(MEASURE_LABELS[y].axis_label)
    style.set_log_scale(axes, "y")
    if x == "s":
        axes.set_xlabel("budget of draws $s$")
        style.set_log_scale(axes, "x")


def plot_measures_against(results: Results, x: str, *columns: str) -> Figure:
    """Plot a line for each algorithm against `x`, which is "s", "n" or "model_index"."""
    table = results.load_table("comparison")
    figure, panels = style.create_panel_grid(len(columns), panel_height=2.5)
    algorithms, models = (
        list(dict.fromkeys(table["algorithm"])),
        list(dict.fromkeys(table["model"])),
    )
    table = table.assign(model_index=table["model"].map(models.index))
    for axes, column in zip(panels, columns, strict=True):
        _plot_algorithm_lines(axes, table, x, column, algorithms)
        if x == "model_index":
            axes.set_xticks(
                range(len(models)), [style.escape_and_wrap_label(model, 14) for model in models]
            )
        elif x == "n":
            style.set_log_sample_size_x_axis(axes, table["n"])
    style.add_shared_legend(figure, 2 * len(columns))
    return figure


def plot_median_error_by_budget(results: Results) -> Figure:
    """Plot the median error against the budget s, in a panel for each model."""
    table = results.load_table("comparison")
    algorithms, models = list(dict.fromkeys(table["algorithm"])), table.groupby("model", sort=False)
    figure, panels = style.create_panel_grid(len(models), panel_height=2.5)
    for axes, (model, rows) in zip(panels, models, strict=True):
        _plot_algorithm_lines(axes, rows, "s", "median_error", algorithms)
        axes.set_title(style.escape_and_wrap_label(model))
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    for axes in panels:
        axes.set_ylim(min(limits), max(limits))
        style.set_log_scale(axes, "y")
    style.add_shared_legend(figure, min(2 * len(models), 4))
    return figure


def plot_cost_ranking(results: Results) -> Figure:
    """Plot each model's required draws and seconds, with the algorithms sorted by draws."""
    groups = results.load_table("cost").groupby(["model", "n", "phi"], sort=False)
    max_rows = max((len(rows) for _, rows in groups), default=1)
    figure, panels = style.create_panel_grid(
        2 * max(len(groups), 1), column_count=2, panel_height=0.55 + 0.115 * max_rows
    )
    for index, ((model, n, _), rows) in enumerate(groups):
        for axes, cost in zip(panels[2 * index : 2 * index + 2], COST_LABELS, strict=True):
            for y, row in enumerate(rows.to_dict("records")):
                _plot_cost_interval(axes, y, row, cost)
            style.set_algorithm_y_axis(axes, rows["algorithm"], show_labels=cost == "draws")
            if (rows[f"{cost}_tried"] > 0).any():
                style.set_log_scale(axes, "x")
        panels[2 * index].set_title(style.escape_and_wrap_label(f"{model}, n = {n}"), loc="left")
    for axes, name in zip(panels[-2:], COST_LABELS.values(), strict=True):
        axes.set_xlabel(f"{name} for a median error of {TARGET_ERROR:g} SE")
    for marker, label in zip("o<>", ("with a 95% interval", "at most", "more than"), strict=True):
        panels[-1].plot([], [], marker, color="black", label=label)
    style.add_family_legend_entries(panels[-1])
    style.add_shared_legend(figure, 4)
    return figure


def _plot_cost_interval(axes: Axes, y: int, row: dict[Any, Any], cost: str) -> None:
    """Plot at `y` the `cost` ("draws" or "seconds") of `row`, with its bootstrap interval."""
    value, low, high, max_cost = (row[cost + suffix] for suffix in ("", "_low", "_high", "_tried"))
    colour = style.get_algorithm_family_colour(row["algorithm"])
    if not max_cost > 0:
        note = "draws unknown" if math.isnan(max_cost) else "needs no draws"
        axes.annotate(note, (0.02, y), xycoords=("axes fraction", "data"), va="center", size=7)
        return
    if math.isfinite(low):
        axes.plot(
            [low, min(high, OPEN_INTERVAL_FACTOR * max_cost)], [y] * 2, color=colour, linewidth=0.7
        )
    marker = "<" if row["at_most"] else "o" if math.isfinite(value) else ">"
    axes.plot(value if math.isfinite(value) else max_cost, y, marker, color=colour)


def plot_near_mle_rate_and_mcse_coverage(results: Results) -> Figure:
    """Plot the proportion near the MLE and the MCSE coverage, hollow for unreliable fits."""
    table = results.load_table("trust")
    order = table.sort_values(["trusted", "covered"], ascending=False)["algorithm"].unique()
    figure, panels = style.create_panel_grid(2, panel_height=0.7 + 0.15 * len(order))
    for axes, column in zip(panels, ("near", "covered"), strict=True):
        for (algorithm, is_reliable), rows in table.groupby(["algorithm", "trusted"], sort=False):
            colour = style.get_algorithm_family_colour(algorithm)
            y = [list(order).index(algorithm) + (-0.12 if is_reliable else 0.12)] * len(rows)
            marker_style = {"color": colour, "markerfacecolor": colour if is_reliable else "white"}
            style.plot_points_with_horizontal_error_bars(
                axes, rows, column, y, "proportion", **marker_style
            )
        style.set_algorithm_y_axis(axes, pd.Series(order), show_labels=column == "near")
        axes.set(xlabel=MEASURE_LABELS[column].axis_label, xlim=(-0.03, 1.03))
    panels[1].axvline(0.95, color=style.GREY, linewidth=0.5, zorder=0)
    panels[1].plot([], [], "o", color="black", label="status ok or boundary")
    panels[1].plot([], [], "o", color="black", markerfacecolor="white", label="any other status")
    style.add_family_legend_entries(panels[1])
    style.add_shared_legend(figure, 3)
    return figure
