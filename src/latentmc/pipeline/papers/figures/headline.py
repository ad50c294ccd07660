"""Figures of the draws required for a fixed accuracy against n, and of the resulting errors."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from latentmc.pipeline.papers.headline import MIN_TARGET_ERROR, select_first_parameter_draws_curves
from latentmc.pipeline.tables.results import Results, filter_rows, select_first_parameter_rows
from latentmc.plotting import style

# A start's label and colour, by its rate of convergence α.
START_STYLES = {
    0: (r"fixed $\varphi$", style.RED),
    0.25: (r"$\varphi_n = \theta_* + c\,/\,n^{1/4}$", style.ORANGE),
    0.5: (r"$\varphi_n = \theta_* + c\,/\sqrt{n}$", style.BLUE),
}
PILOT_START_STYLE = r"$\varphi_n$ from a pilot sample", style.SKY_BLUE
ALGORITHM_COLOURS = {"sem": style.GREEN, "iterated_mcml": style.PURPLE, "lee": style.GREY}
ALGORITHM_MARKERS = {"sem": "v", "lee": "+"}  # distinguishable when they overlap


def _configure_log10_draws_y_axis(axes: Axes, accuracy: float) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(lambda value, _: f"$10^{{{value:g}}}$")
    axes.set_ylabel(f"draws $s$ for a median error of {accuracy:g} SE")


def _get_start_label_and_colour(row: pd.Series) -> tuple[str, str]:
    if row["origin"] == "pilot":
        return PILOT_START_STYLE
    has_style = row["origin"] in ("truth", "fixed") and row["alpha"] in START_STYLES
    return (
        START_STYLES[row["alpha"]]
        if has_style
        else (style.escape_and_wrap_label(row["phi"]), style.get_algorithm_colour(row["phi"]))
    )


def _plot_curve_by_sample_size(axes: Axes, table: pd.DataFrame, y: str, **line_style: Any) -> None:
    """Plot column `y` against n, with hollow markers for cells that used collapsed samples."""
    style.plot_line_with_error_bars(axes, table, "n", y, **line_style)
    collapsed = table[table["collapsed"]]
    hollow_style = {
        "marker": line_style.get("marker", "o"),
        "color": line_style["color"],
        "markerfacecolor": "white",
    }
    axes.plot(collapsed["n"], collapsed[y], linestyle="", zorder=3, **hollow_style)


def plot_required_draws_and_rmse(results: Results) -> Figure:
    """Plot each model's required draws (top) and MCML's RMSE (bottom) against n."""
    groups = select_first_parameter_draws_curves(results.load_table("need")).groupby(
        "model", sort=False
    )
    errors = select_first_parameter_rows(results.load_table("efficiency"))
    figure, panels = style.create_panel_grid(
        2 * len(groups), column_count=len(groups), panel_height=2.5
    )
    for top, bottom, (model, rows) in zip(panels, panels[len(groups) :], groups, strict=False):
        _plot_required_draws_panel(top, rows)
        matching = errors[errors["n"].isin(rows["n"])]
        _plot_rmse_panel(bottom, filter_rows(matching, model=model, algorithm="mcml"))
        parameter = style.format_parameter_label(rows["parameter"].iloc[0])
        top.set_title(f"{style.escape_and_wrap_label(model, 30)}: {parameter}")
        bottom.sharex(top)
        bottom.set_xlabel("sample size $n$")
    panels[len(groups)].set_ylabel(r"RMSE about $\theta_*$")
    if errors["collapsed"].any():
        panels[-1].plot(
            [], [], "o", color="black", markerfacecolor="white", label="from collapsed samples"
        )
    style.add_shared_legend(figure, 3)
    return figure


def _plot_required_draws_panel(axes: Axes, table: pd.DataFrame) -> None:
    for (algorithm, _), line in table.groupby(["algorithm", "phi"], sort=False):
        line, (start_label, colour) = (
            line.sort_values("n"),
            _get_start_label_and_colour(line.iloc[0]),
        )
        line_style = {
            "color": colour,
            "label": f"{style.format_algorithm_label(algorithm)}, {start_label}",
        }
        if algorithm != "mcml":
            line_style |= {
                "color": ALGORITHM_COLOURS.get(algorithm, style.get_algorithm_colour(algorithm)),
                "marker": ALGORITHM_MARKERS.get(algorithm, "^"),
            }
        _plot_curve_by_sample_size(axes, line, "log10_measured", **line_style)
        if line["log10_exceeds"].notna().any():
            bound_style = {"color": line_style["color"], "label": "more than this"}
            axes.plot(
                line["n"],
                line["log10_exceeds"],
                linestyle="",
                marker=r"$\uparrow$",
                ms=7,
                **bound_style,
            )
        if line["log10_planned"].notna().any():
            axes.plot(
                line["n"], line["log10_planned"], ":", color=line_style["color"], linewidth=0.8
            )
    axes.plot([], [], ":", color="black", linewidth=0.8, label="planned")
    _configure_log10_draws_y_axis(axes, table["accuracy"].iloc[0])
    axes.set_xlim(left=0)


def _plot_rmse_panel(axes: Axes, table: pd.DataFrame) -> None:
    """Plot the RMSE under Theorems 4 and 5, under Theorem 7, and in the case that none covers."""
    constant = table[table.groupby("s_rule")["s"].transform("nunique") == 1]
    min_budget = filter_rows(constant, s=constant["s"].min())
    exponential = table[table["s_rule"].str.startswith("exp") & (table["rate_over_delta"] > 1)]
    for _, line in min_budget[min_budget["alpha"] != 0.25].groupby("phi", sort=False):
        start_label, colour = _get_start_label_and_colour(line.iloc[0])
        label = f"{start_label}, $s$ = {style.format_as_power_of_ten_or_number(line['s'].iloc[0])}"
        _plot_curve_by_sample_size(
            axes, line, "rmse", color=colour, marker="s", linestyle="--", label=label
        )
    for _, line in exponential.groupby(["phi", "s_rule"], sort=False):
        start_label, colour = _get_start_label_and_colour(line.iloc[0])
        label = rf"{start_label}, $s = e^{{n\gamma}}$ with $\gamma > \delta$"
        _plot_curve_by_sample_size(axes, line, "rmse", color=colour, marker="D", label=label)
    efficient = table.drop_duplicates("n").sort_values("n")
    axes.plot(efficient["n"], efficient["se"], color="black", lw=0.7, label=r"$(n\,I_g)^{-1/2}$")
    style.set_log_scale(axes, "y")


def plot_planned_draws_quartiles(results: Results) -> Figure:
    """Plot the quartiles of the planned draws over fresh data sets, where √n(MLE − φ) is random."""
    table = select_first_parameter_rows(results.load_table("budget")).dropna(subset="log10_median")
    table = table[(table["alpha"] == 0.5) | (table["origin"] == "pilot")]
    groups = filter_rows(table, accuracy=MIN_TARGET_ERROR).groupby("model", sort=False)
    figure, panels = style.create_panel_grid(len(groups), panel_height=2.6)
    for axes, (model, rows) in zip(panels, groups, strict=True):
        for _, line in rows.sort_values("n").groupby("phi", sort=False):
            start_label, colour = _get_start_label_and_colour(line.iloc[0])
            line_style = {"color": colour, "label": f"{start_label}: median and quartiles"}
            style.plot_line_with_error_bars(axes, line, "n", "log10_median", **line_style)
            axes.plot(line["n"], line[["log10_q25", "log10_q75"]], color=colour, ls=":", lw=0.7)
        _configure_log10_draws_y_axis(axes, MIN_TARGET_ERROR)
        axes.set(
            xlabel="sample size $n$",
            title=style.escape_and_wrap_label(f"{model}: planned for each data set"),
        )
    style.add_shared_legend(figure, 2)
    return figure


def plot_mean_and_median_squared_error(results: Results) -> Figure:
    """Plot the mean and the median-based squared error over Γ / s against s."""
    table = results.load_table("tails")
    table = filter_rows(table, replicates=table["replicates"].max())  # distant maxima are rare
    figure, (axes,) = style.create_panel_grid(1, panel_height=2.6)
    for index, (n, line) in enumerate(table.groupby("n")):
        line_style = style.get_colour_and_marker_by_index(index)
        style.plot_line_with_error_bars(
            axes, line, "s", "mean", label=f"mean, $n$ = {n}", **line_style
        )
        line_style |= {"linestyle": "--", "markerfacecolor": "white"}
        style.plot_line_with_error_bars(
            axes, line, "s", "median", label=f"from the median, $n$ = {n}", **line_style
        )
    style.plot_horizontal_reference(axes, 1)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="draws $s$",
        ylabel=r"squared error over $\Gamma/s$",
        title=style.escape_and_wrap_label(table["model"].iloc[0]),
    )
    style.add_shared_legend(figure, 2)
    return figure
