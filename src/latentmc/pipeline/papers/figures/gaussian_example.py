"""Figures 1 and 2 of Douc, Cappé, Moulines and Robert."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.figure import Figure

from latentmc.pipeline.tables.results import Results, filter_rows
from latentmc.plotting import style

ERROR_LATEX = r"\hat\theta^{\,s}_{\varphi,n} - \hat\theta_n"


def plot_scaled_error_boxplots(results: Results) -> Figure:
    """Plot √s(estimate − MLE) against s for each n, with the quartiles of its normal limit."""
    limits = results.load_table("asymptotics")
    groups = results.runs.groupby(["model", "phi", "algorithm", "n"], sort=False)
    figure, panels = style.create_panel_grid(len(groups), column_count=2, panel_height=2.3)
    for axes, ((model, phi, algorithm, n), runs) in zip(panels, groups, strict=True):
        labels, max_whisker = _plot_boxplots_by_budget(
            axes, runs["s"], np.sqrt(runs["s"]) * runs["error"]
        )
        cells = filter_rows(limits, model=model, phi=phi, algorithm=algorithm, n=n)
        limit_iqr = cells["limit_iqr"].iloc[0]
        if np.isfinite(limit_iqr):
            axes.bar(len(labels), limit_iqr, bottom=-limit_iqr / 2, width=0.6, color="black")
        # Rare distant maxima lie hundreds of IQRs away, so the whiskers set the axis limits.
        y_max = 1.5 * max(max_whisker, 1e-9)
        clipped_count = int((np.sqrt(runs["s"]) * runs["error"].abs() > y_max).sum())
        axes.set_xticks(range(len(labels) + 1), [*labels, "limit"])
        axes.set(
            xlim=(-0.6, len(labels) + 0.6),
            ylim=(-y_max, y_max),
            ylabel=rf"$\sqrt{{s}}\,({ERROR_LATEX})$",
        )
        axes.set_title(_format_panel_title(results.runs, runs), loc="left")
        limit_note = ", and the limit," if limit_iqr > 2 * y_max else ""
        note = f"{clipped_count} of {len(runs)} runs{limit_note} off the axis"
        axes.set_title(note, loc="right", fontsize=6, color=style.GREY)
    return figure


def plot_unscaled_error_boxplots(results: Results) -> Figure:
    """Plot estimate − MLE against s at the largest n, with the mean errors."""
    runs = filter_rows(results.runs, n=results.runs["n"].max())
    groups = runs.groupby(["model", "phi", "algorithm", "n"], sort=False)
    figure, panels = style.create_panel_grid(len(groups), column_count=2, panel_height=2.6)
    for axes, (_, rows) in zip(panels, groups, strict=True):
        labels, _ = _plot_boxplots_by_budget(axes, rows["s"], rows["error"])
        means = rows.groupby("s")["error"].agg(["mean", "sem"])
        mean_style = {"color": style.RED, "label": "mean ± 2 Monte Carlo SE", "zorder": 3}
        axes.errorbar(
            range(len(labels)), means["mean"], 2 * means["sem"], fmt="D", ms=2.5, **mean_style
        )
        offset = (rows["start"] - rows["mle"]).median()
        axes.axhline(offset, color=style.GREY, ls="--", lw=0.7, label=r"$\varphi - \hat\theta_n$")
        axes.set_xticks(range(len(labels)), labels)
        axes.set(title=_format_panel_title(results.runs, rows), ylabel=f"${ERROR_LATEX}$")
    style.add_shared_legend(figure, 2)
    return figure


def _format_panel_title(all_runs: pd.DataFrame, runs: pd.DataFrame) -> str:
    """Return a title with the labels of `runs` that vary in `all_runs`, and n on a second line."""
    labels = [
        runs[key].iloc[0] for key in ("model", "algorithm", "phi") if all_runs[key].nunique() > 1
    ]
    return f"{style.escape_and_wrap_label(', '.join(labels))}\n$n$ = {runs['n'].iloc[0]}".lstrip()


def _plot_boxplots_by_budget(
    axes: Axes, s: pd.Series, values: pd.Series
) -> tuple[list[str], float]:
    """Draw a Tukey boxplot of `values` for each `s`; return labels and the largest |whisker|."""
    groups = values.dropna().groupby(s)
    stats = pd.DataFrame(boxplot_stats([group.to_numpy() for _, group in groups]))
    x = np.arange(len(stats))
    # A few collections draw several times faster than `Axes.bxp`, which uses six artists per box.
    axes.vlines(x, stats["whislo"], stats["whishi"], color=style.BLUE, linewidth=0.7)
    bar_style = {"color": "#CCE3F0", "edgecolor": style.BLUE, "linewidth": 0.7, "zorder": 2}
    axes.bar(x, stats["iqr"], bottom=stats["q1"], width=0.6, **bar_style)
    axes.hlines(stats["med"], x - 0.3, x + 0.3, color=style.BLUE, linewidth=1.2)
    outliers = np.repeat(x, stats["fliers"].map(len)), np.concatenate(stats["fliers"])
    axes.plot(*outliers, ".", color=style.BLUE, markersize=1.5)
    style.plot_horizontal_reference(axes, 0)
    axes.set_xlabel("draws $s$")
    labels = [style.format_as_power_of_ten_or_number(size) for size, _ in groups]
    return labels, float(stats[["whislo", "whishi"]].abs().max(axis=None))
