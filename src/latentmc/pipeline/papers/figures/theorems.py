"""Figures for Section 3.3, Theorems 3 to 7, and budgets s = exp(nγ) below the threshold γ = δ."""

import numpy as np
import seaborn as sns
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy.special import ndtri

from latentmc.pipeline.tables.results import Results, filter_rows, select_first_parameter_rows
from latentmc.plotting import style
from latentmc.plotting.labels import get_algorithm_display_name, get_start_display_name


def plot_sem_moments_and_rmse_against_mcml(results: Results) -> Figure:
    """Plot the moments of SEM's iterates against theory, and the RMSE of SEM and MCML against s."""
    table = filter_rows(results.load_table("sem_law"), data="fixed")
    figure, (means, variances, errors) = style.create_panel_grid(3)
    iterates = filter_rows(table, kind="iterate").sort_values("s")
    theory_style = {"color": "black", "linewidth": 0.7, "label": "law in the paper"}
    for axes, column in ((means, "mean"), (variances, "variance")):
        style.plot_line_with_error_bars(
            axes,
            iterates,
            "s",
            column,
            **style.get_colour_and_marker_by_index(1) | {"linestyle": ""},
        )
        axes.plot(iterates["s"], iterates[f"law_{column}"], **theory_style)
        axes.set(
            xscale="log",
            xlabel="steps $s$",
            ylabel=f"{column} of ${style.ERROR_MATHTEXT}$",
            title="SEM's last iterate",
        )
    kinds = {"mcml": "MCML", "iterate": "SEM's last iterate", "average": "SEM's average"}
    for index, (kind, label) in enumerate(kinds.items()):
        for _, line in filter_rows(table, kind=kind).groupby("algorithm"):
            style.plot_line_with_error_bars(
                errors,
                line,
                "s",
                "rmse",
                label=label,
                **style.get_colour_and_marker_by_index(index),
            )
    averages = filter_rows(table, kind="average")
    averages = averages[averages["s"] >= 30]  # the formula is asymptotic in s
    errors.plot(averages["s"], np.sqrt(averages["law_variance"]), **theory_style)
    errors.set(
        xscale="log",
        yscale="log",
        xlabel="draws $s$",
        ylabel="RMSE about the MLE",
        title="At equal numbers of draws",
    )
    style.add_shared_legend(figure, 4)
    return figure


def plot_gamma_growth(results: Results) -> Figure:
    """Plot the exact log Γ against n, with Theorem 3's limit and the Kullback bound."""
    table = select_first_parameter_rows(results.load_table("gamma"))
    groups = table[table["delta"] > 1e-9].groupby(["model", "phi"], sort=False)
    figure, panels = style.create_panel_grid(
        len(groups), column_count=2 if len(groups) == 4 else 3, panel_height=2.0
    )
    for axes, ((model, _), line) in zip(panels, groups, strict=True):
        line_style = style.get_colour_and_marker_by_index(0) | {
            "linestyle": "",
            "label": "exact, equation 20",
        }
        style.plot_line_with_error_bars(axes, line, "n", "log_gamma", **line_style)
        axes.plot(line["n"], line["log_theorem3"], color="black", lw=0.7, label="equation 14")
        lower_bound = line["log_theorem3"] + line["n"] * (line["kullback"] - line["delta"])
        axes.plot(
            line["n"], lower_bound, color=style.GREY, ls="--", label="slope of the Kullback bound"
        )
        first = line.iloc[0]
        name = style.format_parameter_label(first["parameter"])
        axes.set(
            title=rf"{style.escape_and_wrap_label(model)}, {name}: $\delta$ = {first['delta']:.4f}",
            xlabel="sample size $n$",
            ylabel=r"mean of $\log\,\Gamma_{\varphi,n}$",
        )
    style.add_shared_legend(figure)
    return figure


def plot_gamma_and_rmse_by_start_rate(results: Results) -> Figure:
    """Plot log nΓ and the RMSE against n, for each rate α at which φ_n converges."""
    gamma, errors = (
        select_first_parameter_rows(results.load_table(name)) for name in ("gamma", "efficiency")
    )
    models, s_rules = gamma["model"].unique(), errors["s_rule"].unique()
    figure, panels = style.create_panel_grid(
        len(models) * (1 + len(s_rules)), 1 + len(s_rules), panel_height=2.0
    )
    for row, model in zip(np.reshape(panels, (len(models), -1)), models, strict=True):
        for index, (alpha, line) in enumerate(filter_rows(gamma, model=model).groupby("alpha")):
            line_style = style.get_colour_and_marker_by_index(index) | {"label": f"α = {alpha:g}"}
            style.plot_line_with_error_bars(row[0], line, "n", "median_log_n_gamma", **line_style)
            for axes, s_rule in zip(row[1:], s_rules, strict=True):
                rows = filter_rows(errors, model=model, alpha=alpha, s_rule=s_rule)
                style.plot_line_with_error_bars(axes, rows, "n", "rmse", **line_style)
                axes.set(yscale="log", title=f"$s$ = {s_rule.replace('n^1', '$n$')}")
        row[0].set_yscale("symlog", linthresh=1, linscale=0.3)
        row[0].set(title=style.escape_and_wrap_label(model), ylabel=r"median of $\log\,n\Gamma$")
        row[1].set_ylabel(r"RMSE about $\theta_*$")
        for axes in row[2:]:
            axes.sharey(row[1])
            axes.tick_params(labelleft=False, which="both")
        for axes in row:
            style.set_log_sample_size_x_axis(axes, filter_rows(gamma, model=model)["n"])
    style.add_shared_legend(figure, 4)
    return figure


def plot_mle_distance_and_risk_by_start(results: Results) -> Figure:
    """Plot the distance from the MLE and the scaled risk against n, by algorithm and start."""
    table = filter_rows(select_first_parameter_rows(results.load_table("efficiency")), data="fresh")
    table = table[table["s_rule"].str.contains("n")]
    figure, (distance, risk) = style.create_panel_grid(2)
    for index, ((algorithm, _), line) in enumerate(table.groupby(["algorithm", "phi"], sort=False)):
        label = style.escape_and_wrap_label(
            f"{get_algorithm_display_name(algorithm)} from {get_start_display_name(line.iloc[0])}"
        )
        line_style = style.get_colour_and_marker_by_index(index) | {"label": label}
        style.plot_line_with_error_bars(distance, line, "n", "accuracy", **line_style)
        style.plot_line_with_error_bars(risk, line, "n", "z_square", **line_style)
    distance.set(yscale="log", ylabel=f"median $|{style.ERROR_MATHTEXT}|$ / SE")
    risk.set_ylabel(r"$n\,I_g\,$ × mean squared error")
    style.set_log_scale(risk, "y")
    style.plot_horizontal_reference(risk, 1)
    for axes in (distance, risk):
        style.set_log_sample_size_x_axis(axes, table["n"])
        axes.set_title(f"$s$ = {', '.join(table['s_rule'].unique()).replace('n^1', '$n$')}")
    style.add_shared_legend(figure)
    return figure


def plot_error_heatmap_by_n_and_budget_rate(results: Results) -> Figure:
    """Plot a heat map of the median |estimate − MLE| / SE over n and γ/δ."""
    groups = select_first_parameter_rows(results.load_table("efficiency")).groupby(
        "model", sort=False
    )
    figure, panels = style.create_panel_grid(len(groups), panel_height=2.8)
    norm = LogNorm(0.01, 10, clip=True)
    for axes, (model, rows) in zip(panels, groups, strict=True):
        accuracy, collapsed = (
            rows.pivot_table(column, "rate_over_delta", "n").iloc[::-1]
            for column in ("accuracy", "collapsed")
        )
        annotations = accuracy.map(lambda x: f"{x:.2g}" if x >= 0.01 else "<0.01")
        annotations += collapsed.map(lambda used: "*" if used else "")
        line_style = {"cmap": "cividis", "norm": norm, "cbar": False, "annot_kws": {"fontsize": 6}}
        sns.heatmap(accuracy.clip(lower=1e-9), annot=annotations, fmt="", ax=axes, **line_style)
        axes.axhline((accuracy.index > 1).sum(), color=style.RED, linewidth=1.5)
        axes.set(
            title=style.escape_and_wrap_label(model),
            xlabel="sample size $n$",
            ylabel=r"$\gamma\,/\,\delta$",
        )
        axes.tick_params(axis="y", rotation=0)
    figure.colorbar(
        panels[0].collections[0], ax=panels, label=f"median $|{style.ERROR_MATHTEXT}|$ / SE"
    )
    figure.supxlabel(
        r"* from collapsed samples. Above the red line, $\gamma > \delta$.", fontsize=7
    )
    return figure


def plot_standardised_error_qq(results: Results) -> Figure:
    """Plot the standardised errors at the largest n against normal quantiles."""
    table = select_first_parameter_rows(results.load_table("efficiency"))
    table = filter_rows(table, n=table["n"].max()).sort_values("rate_over_delta")
    cells = table.iloc[np.unique(np.linspace(0, len(table) - 1, 4).round().astype(int))]
    figure, (axes,) = style.create_panel_grid(1, panel_height=2.8)
    for index, (_, cell) in enumerate(cells.iterrows()):
        runs = filter_rows(
            results.runs, **cell[["model", "n", "s_rule", "phi", "parameter"]].to_dict()
        )
        z = np.sort((runs["estimate"] - runs["truth"]).dropna()) / cell["se"]
        quantiles = ndtri((np.arange(len(z)) + 0.5) / len(z))
        label = rf"$\gamma/\delta$ = {cell['rate_over_delta']:g}"
        axes.plot(
            quantiles, z, ls="", ms=1.5, label=label, **style.get_colour_and_marker_by_index(index)
        )
    axes.axline((0, 0), slope=1, color="black", linewidth=0.7, label="Theorem 5")
    axes.set(
        xlabel="normal quantile",
        ylabel=r"$\sqrt{n\,I_g}\,(\hat\theta - \theta_*)$",
        title=style.escape_and_wrap_label(f"{table['model'].iloc[0]}, n = {table['n'].max()}"),
    )
    axes.legend(markerscale=2)
    return figure


def plot_error_by_budget_rate(results: Results) -> Figure:
    """Plot the median error against γ/δ, with its conjectured limit."""
    table = results.load_table("error_limit")
    figure, (axes,) = style.create_panel_grid(1, panel_height=2.6)
    for index, (n, line) in enumerate(table.groupby("n")):
        line_style = style.get_colour_and_marker_by_index(index) | {"label": f"$n$ = {n}"}
        style.plot_line_with_error_bars(axes, line, "rate_over_delta", "median_error", **line_style)
    ratios = np.linspace(0, table["rate_over_delta"].max(), 200)
    limit = table["one_draw"].iloc[0] * np.maximum(0, 1 - np.sqrt(2 * ratios))
    axes.plot(ratios, limit, color="black", linewidth=0.7, label="conjectured limit")
    axes.axvline(0.5, color=style.GREY, linewidth=0.5)
    axes.set(
        xlabel=r"$\gamma\,/\,\delta$",
        ylabel=f"median of ${style.ERROR_MATHTEXT}$",
        title="Numerical evidence, from collapsed samples",
    )
    axes.legend()
    return figure
