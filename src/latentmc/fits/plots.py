"""The figures of one fit, built from sections that each draw into a subfigure."""

import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import betaincinv

from latentmc.numerics import NORMAL_95
from latentmc.plotting import style

MAX_PLOTTED_PARAMETERS, MAX_PLOTTED_TERMS, MAX_LABELLED_LEVELS, MAX_PLOTTED_POINTS = 30, 6, 25, 2000
SUBPLOT_COLUMN_COUNT = 3
TablesByName = Mapping[str, pd.DataFrame]
FigureSection = tuple[float, Callable[[Any], None]]  # height in inches, and drawing function


def _add_subplot_grid(figure: Any, count: int) -> list[Axes]:
    columns = min(count, SUBPLOT_COLUMN_COUNT)
    return [figure.add_subplot(math.ceil(count / columns), columns, k + 1) for k in range(count)]


def _thin_rows_to_max_plotted_points(table: pd.DataFrame) -> pd.DataFrame:
    """Return at most `MAX_PLOTTED_POINTS` evenly spaced rows of `table`."""
    return table.iloc[:: math.ceil(len(table) / MAX_PLOTTED_POINTS)]


def build_intervals_section(table: pd.DataFrame, status: str) -> FigureSection:
    """Plot each interval of `table` on separate axes, since the parameters' units differ."""
    displayed = table.tail(MAX_PLOTTED_PARAMETERS)

    def draw_section(figure: Any) -> None:
        for axes, row in zip(
            _add_subplot_grid(figure, len(displayed)), displayed.itertuples(), strict=True
        ):
            _plot_estimate_and_interval(axes, row)
        suffix = (
            f"; the last {len(displayed)} of {len(table)}" if len(displayed) < len(table) else ""
        )
        kind = table["interval"].iloc[0]
        figure.suptitle(f"Estimates with 95% {kind} intervals. Status: {status}{suffix}")

    return 0.7 * math.ceil(len(displayed) / SUBPLOT_COLUMN_COUNT) + 0.4, draw_section


def _plot_estimate_and_interval(axes: Axes, row: Any) -> None:
    finite = [x for x in (row.lower, row.estimate, row.upper) if math.isfinite(x)] or [0]
    low, high = min(finite), max(finite)
    margin = (high - low) / 2 or 1
    axes.plot(
        np.clip([row.lower, row.upper], low - margin, high + margin), [0, 0], color=style.BLUE
    )
    for end, marker, position in ((row.lower, "<", low - margin), (row.upper, ">", high + margin)):
        if math.isinf(end):
            axes.plot(position, 0, marker, color=style.BLUE)
    axes.plot(row.estimate, 0, "o", color=style.BLUE)
    if math.isfinite(row.z) and abs(row.z) < 3:
        axes.axvline(0, color=style.GREY, linewidth=0.5)
    infinite = ": infinite" if math.isinf(row.estimate) else ""
    axes.set(yticks=[], title=style.escape_and_wrap_label(row.name + infinite, 36))
    axes.locator_params(axis="x", nbins=5)
    axes.spines["left"].set_visible(False)


def build_states_or_effects_section(tables: TablesByName) -> FigureSection | None:
    """Plot states and serial effects in time order, and other effects sorted by mean."""
    if len(states := tables["states"]):
        return 2.2, lambda figure: _plot_volatility_or_state_probabilities(
            figure.add_subplot(), states
        )
    if tables["effects"].empty:
        return None
    groups = list(tables["effects"].groupby(["term", "effect"], sort=False))[:MAX_PLOTTED_TERMS]

    def draw_section(figure: Any) -> None:
        for axes, ((term, effect), effects) in zip(
            _add_subplot_grid(figure, len(groups)), groups, strict=True
        ):
            if str(term).startswith(("ar1(", "state")):
                _plot_effects_over_time(axes, effects)
            else:
                _plot_ranked_effects(axes, effects.sort_values("mean"))
            axes.set_title(style.escape_and_wrap_label(f"{term}, {effect}: mean ± 1.96 sd", 40))

    return 2.4 * math.ceil(len(groups) / SUBPLOT_COLUMN_COUNT), draw_section


def _plot_ranked_effects(axes: Axes, effects: pd.DataFrame) -> None:
    effects = _thin_rows_to_max_plotted_points(effects)
    ranks, half_width = np.arange(len(effects)), NORMAL_95 * effects["sd"]
    axes.hlines(
        ranks,
        effects["mean"] - half_width,
        effects["mean"] + half_width,
        style.SKY_BLUE,
        linewidth=0.7,
    )
    axes.plot(
        effects["mean"], ranks, ".", color=style.BLUE, markersize=3 if len(effects) < 200 else 1
    )
    axes.axvline(0, color=style.GREY, linewidth=0.5)
    if len(effects) <= MAX_LABELLED_LEVELS:
        axes.set_yticks(
            ranks, [style.escape_and_wrap_label(str(x)[:16]) for x in effects["level"]], size=5.5
        )
    else:
        axes.set(yticks=[], ylabel="levels, in order of their means")


def _plot_effects_over_time(axes: Axes, effects: pd.DataFrame) -> None:
    effects = _thin_rows_to_max_plotted_points(effects.reset_index(drop=True))
    half_width = NORMAL_95 * effects["sd"]
    axes.fill_between(
        effects.index,
        effects["mean"] - half_width,
        effects["mean"] + half_width,
        color=style.SKY_BLUE,
        lw=0,
    )
    axes.plot(effects.index, effects["mean"], color=style.BLUE, linewidth=0.6)
    axes.set_xlabel("times, in order")


def _plot_volatility_or_state_probabilities(axes: Axes, states: pd.DataFrame) -> None:
    states = _thin_rows_to_max_plotted_points(states).set_index("row")
    if "volatility" in states:
        axes.fill_between(
            states.index, states["lower"], states["upper"], color=style.SKY_BLUE, lw=0
        )
        axes.plot(states["volatility"], color=style.BLUE, linewidth=0.6)
        axes.set(ylabel="volatility, with a 95% band", ylim=0)
    else:
        colours = [*style.PALETTE, "black", "0.8", "yellow"]
        axes.stackplot(states.index, states.T, labels=states.columns, colors=colours, step="mid")
        axes.set(ylabel="probability", ylim=(0, 1))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_xlabel("row")
    axes.margins(x=0)


def build_residuals_section(tables: TablesByName) -> FigureSection | None:
    """Plot residuals against uniform quantiles, and against the marginal prediction or row."""
    if (table := tables["residuals"]).empty:
        return None
    predictions = tables["predictions"]
    varies = "marginal" in predictions and predictions["marginal"].nunique() > 1
    if varies and table["row"].equals(predictions["row"]):
        x, label = predictions["marginal"].rank(pct=True), "marginal prediction, by rank"
    else:
        x, label = table["row"], "row"

    def draw_section(figure: Any) -> None:
        quantiles, trend = _add_subplot_grid(figure, 2)
        count = len(table)
        ordered = _thin_rows_to_max_plotted_points(
            table.sort_values("residual").assign(rank=np.arange(1, count + 1))
        )
        rank, expected = ordered["rank"], ordered["rank"] / (count + 1)
        low, high = (betaincinv(rank, count + 1 - rank, p) - expected for p in (0.025, 0.975))
        quantiles.fill_between(expected, low, high, color="0.88", linewidth=0)
        quantiles.plot(expected, ordered["residual"] - expected, ".", color=style.BLUE, ms=2)
        quantiles.set(xlabel="uniform quantile, with its 95% band", ylabel="residual less quantile")
        points = table.assign(x=x)
        trend.plot(
            "x",
            "residual",
            ".",
            data=_thin_rows_to_max_plotted_points(points),
            color=style.SKY_BLUE,
            ms=2,
        )
        bins = points.groupby(pd.qcut(points["x"], min(10, 1 + count // 20), duplicates="drop"))
        for level in (0.25, 0.5, 0.75):
            style.plot_horizontal_reference(trend, level)
            trend.plot(bins["x"].mean(), bins["residual"].quantile(level), ".-", color=style.BLUE)
        trend.set(xlabel=label, ylabel="residual, and its quartiles", ylim=(0, 1))

    return 2.3, draw_section


def build_trace_and_ess_section(tables: TablesByName, estimates: pd.DataFrame) -> FigureSection:
    """Plot the search's trace, and the blocks' effective sample sizes if there are any."""

    def draw_section(figure: Any) -> None:
        sizes = tables["block_ess"]["ess"]
        path, *others = _add_subplot_grid(figure, 2 if len(sizes) else 1)
        rows = estimates.dropna(subset="se")[::-1].itertuples()
        for row, colour in zip(rows, style.PALETTE, strict=False):
            distance = (tables["trace"][row.name] - row.estimate) / row.se
            path.plot(distance, color=colour, label=style.escape_and_wrap_label(row.name, 24))
        style.plot_horizontal_reference(path, 0)
        path.set(xlabel="step", ylabel="distance from the estimate, in SE")
        if path.get_legend_handles_labels()[0]:
            path.legend()
        for axes in others:
            axes.plot(range(1, len(sizes) + 1), np.sort(sizes), ".", color=style.BLUE)
            axes.set(xlabel="blocks, from the worst", ylabel="effective sample size")
            axes.set_ylim(0, 1.1 * sizes.max())
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))

    return 2.4, draw_section


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Return a PNG, so that notebooks display a figure that pyplot does not manage."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def build_figure_from_sections(*sections: FigureSection | None) -> Figure:
    """Stack `sections` vertically, omitting any that is None."""
    placeholder: FigureSection = 0.4, lambda figure: figure.text(0.02, 0.4, "This fit has none.")
    inches, draw_functions = zip(*(list(filter(None, sections)) or [placeholder]), strict=True)
    with style.use_figure_style():
        figure = NotebookFigure(
            figsize=(style.PAGE_WIDTH_INCHES, sum(inches)), layout="constrained"
        )
        subfigures = figure.subfigures(len(inches), height_ratios=inches, squeeze=False)
        for draw_section, subfigure in zip(draw_functions, subfigures.flat, strict=True):
            draw_section(subfigure)
    return figure
