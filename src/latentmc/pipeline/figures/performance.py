"""The standard figures of a simulation study (Morris, White and Crowther, 2019)."""

import math
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentmc.numerics import NORMAL_95, Array
from latentmc.pipeline.figures.scenarios import ScenarioLayout, plot_step_band, plot_step_line
from latentmc.pipeline.tables.results import Results
from latentmc.pipeline.tables.summary import (
    get_se_with_zero_at_boundary,
    iter_columns_by_cell_and_parameter,
)
from latentmc.plotting import style

NOMINAL_VALUES = {"bias": 0.0, "coverage": 0.95, "rejection": 0.05, "empirical_se": 0.0}
MAX_HEIGHT_INCHES = 80  # the rows of a taller figure are compressed
MAX_ZIPPER_INTERVAL_COUNT = 150  # more replicates are thinned evenly by rank
MAX_COLUMN_COUNT = 12


def plot_performance_nested_loop(results: Results) -> Figure:
    """Plot bias, coverage and rejection as a nested loop, with bands of two MCSEs."""

    def plot_line(axes: Axes, line: pd.DataFrame, measure: str, line_style: dict[str, Any]) -> None:
        scale: style.ErrorBarScale = "linear" if measure == "bias" else "proportion"
        below, above = style.compute_lower_and_upper_bar_lengths(
            line[measure], line[f"{measure}_mcse"], scale
        )
        plot_step_band(axes, line[measure] - below, line[measure] + above, line_style)
        plot_step_line(axes, line[measure], line_style)
        style.plot_horizontal_reference(axes, NOMINAL_VALUES[measure])

    measures = ["bias", "coverage", "rejection"]
    scenarios = ScenarioLayout(results, results.load_table("performance"))
    return scenarios.plot_nested_loop(measures, plot_line, ["bias", "coverage", "rejection of 0"])


def plot_wald_and_lr_coverage_and_size(results: Results) -> Figure:
    """Plot Wald and likelihood-ratio coverage for nonzero truths, and test size for the others."""
    scenarios = ScenarioLayout(results, results.load_table("performance"))
    is_null = scenarios.table["truth"] == 0
    figure, (left, right) = style.create_panel_grid(
        2, panel_height=0.8 + 0.22 * max(is_null.sum(), (~is_null).sum())
    )
    _plot_wald_comparison_panel(left, scenarios, ~is_null, "coverage", "profile_coverage")
    _plot_wald_comparison_panel(right, scenarios, is_null, "rejection", "lr_rejection")
    for axes, title, nominal in ((left, "coverage", 0.95), (right, "size of the test of 0", 0.05)):
        axes.axvline(nominal, color=style.GREY, linewidth=0.5, zorder=0)
        axes.set_xlabel(title)
    style.add_shared_legend(figure, 4)
    return figure


def _plot_wald_comparison_panel(
    axes: Axes, scenarios: ScenarioLayout, row_mask: pd.Series, wald_column: str, lr_column: str
) -> None:
    """Plot `wald_column` hollow and `lr_column` filled, for the rows that `row_mask` selects."""
    table, count = scenarios.table[row_mask], len(scenarios.algorithms)
    lines = table.groupby(["parameter", "scenario"], sort=False)
    table = table.assign(line=lines.ngroup())
    for algorithm, rows in table.groupby("algorithm", sort=False):
        line_style = style.get_line_style_and_legend_label(str(algorithm), scenarios.algorithms)
        y = rows["line"] + (scenarios.algorithms.index(algorithm) + 0.5) / (count + 0.4)
        for shift, (column, name) in enumerate(
            [(wald_column, "Wald"), (lr_column, "likelihood ratio")]
        ):
            style.plot_points_with_horizontal_error_bars(
                axes, rows, column, y + 0.3 * shift / count, "proportion",
                color=line_style["color"],
                markerfacecolor=line_style["color"] if shift else "white",
                label=f"{line_style['label']}, {name}",
            )  # fmt: skip
    names = [
        f"{style.escape_and_wrap_label(name)}\n{scenarios.format_scenario_label(scenario)}"
        for (name, scenario), _ in lines
    ]
    axes.set_yticks(np.arange(len(names)) + 0.5, names)
    axes.set_ylim(max(len(names), 1), 0)


def _create_panel_grid(
    row_count: int, column_count: int, panel_height: float
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of panels, with a left margin for scenario labels."""
    size = (
        max(style.PAGE_WIDTH_INCHES, 1.5 + 0.7 * column_count),
        min(row_count * (panel_height + 0.7), MAX_HEIGHT_INCHES),
    )
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def plot_performance_lollipop(results: Results) -> Figure:
    """Plot a line from each measure's nominal value to its estimate, with marks at two MCSEs."""
    scenarios = ScenarioLayout(results, results.load_table("performance"))
    count = len(scenarios.algorithms)
    panel_height = len(scenarios) * (0.06 + 0.07 * count) + 0.2
    figure, grid = _create_panel_grid(len(scenarios.parameters), len(NOMINAL_VALUES), panel_height)
    for parameter, panels in zip(scenarios.parameters, grid, strict=True):
        table = scenarios.table[scenarios.table["parameter"] == parameter]
        for axes, measure in zip(
            panels, ["bias", "empirical_se", "coverage", "rejection"], strict=True
        ):
            scale: style.ErrorBarScale = (
                "proportion" if measure in ("coverage", "rejection") else "linear"
            )
            for algorithm, rows in table.groupby("algorithm", sort=False):
                line_style, values = (
                    style.get_line_style_and_legend_label(str(algorithm), scenarios.algorithms),
                    rows[measure],
                )
                y = rows["scenario"] + (scenarios.algorithms.index(algorithm) + 1) / (count + 1)
                axes.hlines(y, NOMINAL_VALUES[measure], values, line_style["color"], linewidth=0.6)
                below, above = style.compute_lower_and_upper_bar_lengths(
                    values, rows[f"{measure}_mcse"], scale
                )
                ends = np.append(values - below, values + above)
                axes.plot(ends, np.tile(y, 2), "|", color=line_style["color"], markeredgewidth=0.6)
                axes.plot(values, y, **line_style | {"linestyle": "", "markersize": 2.5})
            axes.axvline(NOMINAL_VALUES[measure], color=style.GREY, linewidth=0.5, zorder=0)
            axes.set_title(
                style.escape_and_wrap_label(parameter, 24) + "\n" + measure.replace("_se", " SE")
            )
            scenarios.set_scenario_y_axis(axes, axes is panels[0])
    style.add_shared_legend(figure, 4)
    return figure


def plot_coverage_zipper(results: Results) -> Figure:
    """Plot each replicate's 95% interval minus the truth, sorted upwards by |error| / SE."""
    rows = [
        labels
        | {
            "error": arrays["estimate"] - arrays["truth"],
            "half_width": NORMAL_95 * get_se_with_zero_at_boundary(arrays),
        }
        for _, labels, arrays in iter_columns_by_cell_and_parameter(results)
        if labels["data"] == "fresh"
    ]
    finite_rows = [row for row in rows if np.isfinite(row["error"] + row["half_width"]).any()]
    scenarios = ScenarioLayout(results, pd.DataFrame(finite_rows or rows))
    table = scenarios.table
    pairs = set(zip(table["parameter"], table["algorithm"], strict=True))
    columns = [
        pair for pair in product(scenarios.parameters, scenarios.algorithms) if pair in pairs
    ]
    row_count = math.ceil(len(columns) / MAX_COLUMN_COUNT)
    panel_height = max(2.0, len(scenarios) * min(0.42, max(0.13, 20 / len(scenarios))))
    figure, grid = _create_panel_grid(row_count, math.ceil(len(columns) / row_count), panel_height)
    for axes, (parameter, algorithm) in zip(grid.flat, columns, strict=False):
        parameter_rows = table[table["parameter"] == parameter]
        for row in parameter_rows[parameter_rows["algorithm"] == algorithm].itertuples():
            _plot_zipper_intervals(axes, row.scenario, row.error, row.half_width)
        axes.axvline(0, color="black", linewidth=0.5)
        axes.set_xlim(*_compute_zipper_axis_limits(parameter_rows))
        title = "\n".join(style.escape_and_wrap_label(name, 18) for name in (parameter, algorithm))
        axes.set_title(title, size=6)
        tick = float(f"{0.6 * axes.get_xlim()[1]:.1g}")
        axes.set_xticks([-tick, tick], [f"−{tick:g}", f"{tick:g}"], size=6)
        scenarios.set_scenario_y_axis(axes, axes in grid[:, 0])
    for axes in grid.flat[len(columns) :]:
        axes.set_axis_off()
    grid[0, 0].plot([], [], color=style.SKY_BLUE, label="95% interval less the truth: covers")
    grid[0, 0].plot([], [], color=style.RED, label="misses")
    grid[0, 0].plot([], [], ":", color="black", label="where the misses should begin")
    style.add_shared_legend(figure, 3)
    return figure


def _compute_zipper_axis_limits(rows: pd.DataFrame) -> tuple[float, float]:
    """Return symmetric x limits that contain 95% of the intervals in `rows`."""
    ends = np.abs(np.concatenate(list(rows["error"]))) + np.concatenate(list(rows["half_width"]))
    ends = ends[np.isfinite(ends)]
    limit = (np.quantile(ends, 0.95) if len(ends) else 0) or 1
    return -limit, limit


def _plot_zipper_intervals(axes: Axes, scenario: int, error: Array, half_width: Array) -> None:
    """Plot `error` ± `half_width` in the band of `scenario`, in red where it excludes 0."""
    is_finite = np.isfinite(error + half_width)
    error, half_width = error[is_finite], half_width[is_finite]
    order = np.argsort(np.arctan2(np.abs(error), half_width))
    count = min(len(order), MAX_ZIPPER_INTERVAL_COUNT)
    ranks = (np.arange(count) + 0.5) / max(count, 1)
    error, half_width = (
        values[order[(ranks * len(order)).astype(int)]] for values in (error, half_width)
    )
    y, misses = scenario + 0.95 - 0.9 * ranks, np.abs(error) > half_width
    colours = np.where(misses, style.RED, style.SKY_BLUE).tolist()
    thickness = np.clip(25 / max(count, 1), 0.3, 1)
    # A boundary estimate has an interval of zero width, which projecting caps render as a dot.
    axes.hlines(
        y, error - half_width, error + half_width, colours, lw=thickness, capstyle="projecting"
    )
    axes.plot(error[half_width == 0], y[half_width == 0], ".", color="black", markersize=0.6)
    axes.axhline(scenario + 0.95 - 0.9 * 0.95, color="black", linewidth=0.4, linestyle=":")
