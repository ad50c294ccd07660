"""Layouts for any number of cells, which arrange the scenarios along the x or the y axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentmc.pipeline.tables.results import Results, select_distinguishing_columns
from latentmc.plotting import style

SCENARIO_WIDTH_INCHES, MAX_WIDTH_INCHES = 0.035, 30
MAX_LABEL_LENGTH = 40

# Draws one algorithm's line from (axes, its rows, a column name, Matplotlib keywords).
LinePlotter = Callable[[Axes, pd.DataFrame, str, dict[str, Any]], None]


def _abbreviate_factor_name(factor: str) -> str:
    return factor.partition(".")[2] or {"s_rule": "s", "phi": "φ"}.get(factor, factor)


def _format_factor_level(value: Any) -> str:
    return "–" if pd.isna(value) else f"{value:.6g}" if isinstance(value, float) else str(value)


class ScenarioLayout:
    """The scenarios of a table, each a cell's labels without the algorithm.

    The attribute `table` has an extra column `scenario`, the index of each row's scenario.
    """

    def __init__(self, results: Results, table: pd.DataFrame) -> None:
        factors = [name for name in results.factors if name != "algorithm"]
        self.factors = select_distinguishing_columns(table, factors) or ["n"]
        groups = table.groupby(self.factors, sort=False, dropna=False)
        self.table = table.assign(scenario=groups.ngroup())
        self.factor_levels = (
            self.table.drop_duplicates("scenario")[self.factors]
            .astype(object)
            .map(_format_factor_level)
        )
        self.algorithms = list(dict.fromkeys(table["algorithm"]))
        self.parameters = list(dict.fromkeys(table["parameter"]))

    def __len__(self) -> int:
        return len(self.factor_levels)

    def format_scenario_label(self, scenario: int) -> str:
        pairs = zip(self.factors, self.factor_levels.iloc[scenario], strict=True)
        return style.escape_and_wrap_label(
            ", ".join(f"{_abbreviate_factor_name(name)} = {level}" for name, level in pairs), 30
        )

    def set_scenario_y_axis(self, axes: Axes, show_labels: bool) -> None:
        """Divide the y axis into bands, from top to bottom: scenario k spans k to k + 1."""
        axes.set(ylim=(len(self), 0), yticks=[])
        bands = np.arange(1, len(self))
        axes.hlines(bands, 0, 1, "0.85", linewidth=0.4, transform=axes.get_yaxis_transform())
        if show_labels:
            names = [
                style.escape_and_wrap_label(", ".join(row), MAX_LABEL_LENGTH)
                for row in self.factor_levels.to_numpy()
            ]
            axes.set_yticks(np.arange(len(self)) + 0.5, names)
            axes.tick_params(axis="y", length=0)
            axes.set_ylabel(
                style.escape_and_wrap_label(", ".join(map(_abbreviate_factor_name, self.factors)))
            )

    def plot_nested_loop(
        self, measures: list[str], plot_line: LinePlotter, ylabels: list[str]
    ) -> Figure:
        """Draw a nested loop plot (Rücker and Schwarzer, 2014) with `plot_line`.

        Each parameter has a panel for each of `measures`, and beneath them a step line for each
        factor, which shows its level in each scenario.
        """
        width = min(
            max(style.PAGE_WIDTH_INCHES, 1.5 + SCENARIO_WIDTH_INCHES * len(self)), MAX_WIDTH_INCHES
        )
        heights = [1.15] * len(measures) + [0.32 * len(self.factors)]
        size = width, (sum(heights) + 0.45) * len(self.parameters)
        figure = Figure(figsize=size, layout="constrained")
        ratios = heights * len(self.parameters)
        grid = figure.subplots(len(ratios), height_ratios=ratios).reshape(-1, len(heights))
        for parameter, (*panels, factor_axes) in zip(self.parameters, grid, strict=True):
            table = self.table[self.table["parameter"] == parameter]
            panels[0].set_title(
                style.escape_and_wrap_label(parameter), loc="left", fontweight="bold"
            )
            for axes, measure, ylabel in zip(panels, measures, ylabels, strict=True):
                for algorithm, line in table.groupby("algorithm", sort=False):
                    aligned = line.set_index("scenario").reindex(range(len(self)))
                    # Each line is thinner than the previous one, so coincident lines are visible.
                    rank = self.algorithms.index(algorithm) / max(len(self.algorithms) - 1, 1)
                    line_style = style.get_line_style_and_legend_label(
                        str(algorithm), self.algorithms
                    )
                    line_style["linewidth"] = 1.9 - 1.3 * rank if len(self.algorithms) > 1 else 1
                    plot_line(axes, aligned, measure, line_style)
                axes.set(xlim=(0, len(self)), xticks=[], ylabel=ylabel)
                self._plot_factor_separators(axes)
            self._plot_factor_levels(factor_axes)
        style.add_shared_legend(figure, 4, "upper")  # the figure can be very tall
        return figure

    def _plot_factor_separators(self, axes: Axes) -> None:
        """Draw a vertical line wherever the outermost factor changes."""
        changes = np.flatnonzero(np.diff(pd.factorize(self.factor_levels.iloc[:, 0])[0])) + 1
        if len(changes) < len(self) - 1:
            axes.vlines(changes, 0, 1, "0.85", linewidth=0.5, transform=axes.get_xaxis_transform())

    def _plot_factor_levels(self, axes: Axes) -> None:
        for depth, factor in enumerate(self.factors):
            codes, levels = pd.factorize(self.factor_levels[factor])
            steps = 0.4 * codes / max(len(levels) - 1, 1) - depth
            axes.stairs(steps, range(len(self) + 1), baseline=None, color=style.GREY, linewidth=0.8)
            text = ", ".join(levels)
            if len(text) > 130:
                text = f"{levels[0][:50]}, …, {levels[-1][:50]} ({len(levels)} values)"
            label = style.escape_and_wrap_label(f"{_abbreviate_factor_name(factor)}: {text}", 200)
            axes.text(0, 0.5 - depth, label, size=7)
        axes.set(xlim=(0, len(self)), ylim=(0.9 - len(self.factors), 0.9))
        axes.set_axis_off()


def plot_step_line(axes: Axes, values: pd.Series, line_style: dict[str, Any]) -> None:
    """Plot `values`, one for each scenario, as a step line without markers."""
    keywords = {key: line_style[key] for key in line_style if key != "marker"}
    axes.plot(np.repeat(np.arange(len(values) + 1), 2)[1:-1], values.repeat(2), **keywords)


def plot_step_band(
    axes: Axes, lower: pd.Series, upper: pd.Series, line_style: dict[str, Any]
) -> None:
    edges = np.repeat(np.arange(len(lower) + 1), 2)[1:-1]
    axes.fill_between(
        edges, lower.repeat(2), upper.repeat(2), color=line_style["color"], alpha=0.12, linewidth=0
    )
