"""The shared figure style: journal widths, a colour-blind-safe palette and plotting helpers."""

import math
import re
import textwrap
import zlib
from contextlib import AbstractContextManager
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from numpy.typing import ArrayLike

from latentmc.numerics import Array
from latentmc.plotting.labels import PARAMETER_SYMBOLS, get_algorithm_display_name

COLUMN_WIDTH_INCHES, PAGE_WIDTH_INCHES = 3.4, 7.0
BLUE, ORANGE, GREEN, RED, PURPLE, SKY_BLUE, GREY = (  # Okabe and Ito's palette
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#666666",
)  # fmt: skip
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY_BLUE, GREY)
MARKERS = "os^Dv<>PX*"
LIKELIHOOD_COLOUR, MCEM_COLOUR, AVERAGING_EM_COLOUR = BLUE, RED, GREEN
FAMILY_COLOURS = {
    "simulated likelihood": LIKELIHOOD_COLOUR,
    "Monte Carlo EM": MCEM_COLOUR,
    "averaging EM": AVERAGING_EM_COLOUR,
    "other": GREY,
}
FAMILY_COLOUR_BY_ALGORITHM = {
    **dict.fromkeys(["auto", "mcml", "iterated_mcml", "lee", "geyer_thompson"], LIKELIHOOD_COLOUR),
    **dict.fromkeys(["mcem", "booth_hobert", "levine_casella", "levine_fan"], MCEM_COLOUR),
    **dict.fromkeys(["caffo", "qmcem", "quintana", "genetic"], MCEM_COLOUR),
    **dict.fromkeys(["sem", "saem", "gu_kong", "annealed", "younes"], AVERAGING_EM_COLOUR),
}
RESERVED_COLOURS = {
    "mcml": BLUE,
    "iterated_mcml": ORANGE,
    "lee": PURPLE,
    "sem": GREEN,
    "auto": "black",
}
ErrorBarScale = Literal["linear", "log", "proportion"]
ERROR_MATHTEXT = r"\hat\theta - \hat\theta_n"

RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
}


def use_figure_style() -> AbstractContextManager[None]:
    return mpl.rc_context(RC_PARAMS)


def escape_and_wrap_label(label: object, width: int = 60) -> str:
    """Wrap `label` to `width` characters, and escape it for Matplotlib.

    Otherwise "$" would start mathtext, and a leading "_" would hide the label from legends.
    """
    wrapped = textwrap.fill(str(label), width).replace("$", r"\$")
    return f" {wrapped}" if wrapped.startswith("_") else wrapped


def format_parameter_label(name: str) -> str:
    """Return `name` as mathtext (mean2 becomes μ₂) if it has a symbol, and otherwise as text."""
    match = re.fullmatch(r"([a-z]+)(\d*)", name)
    if not match or match[1] not in PARAMETER_SYMBOLS:
        return escape_and_wrap_label(name)
    return f"${PARAMETER_SYMBOLS[match[1]]}" + (f"_{{{match[2]}}}$" if match[2] else "$")


def get_algorithm_colour(algorithm: str) -> str:
    """Return a colour for `algorithm` that depends on neither its options nor the figure."""
    name = algorithm.split("(")[0]
    return RESERVED_COLOURS.get(name, PALETTE[zlib.crc32(name.encode()) % len(PALETTE)])


def get_algorithm_family_colour(algorithm: str) -> str:
    """Return the colour of the family of `algorithm`, or grey if it belongs to none."""
    return FAMILY_COLOUR_BY_ALGORITHM.get(algorithm, GREY)


def get_line_style_and_legend_label(label: str, labels: list[str]) -> dict[str, Any]:
    """Return the style and legend entry of `label` among `labels`, dashed once colours run out."""
    reserved_colours = [RESERVED_COLOURS[other] for other in labels if other in RESERVED_COLOURS]
    free_colours = [colour for colour in (*PALETTE, "black") if colour not in reserved_colours]
    style = {
        "marker": MARKERS[labels.index(label) % len(MARKERS)],
        "label": format_algorithm_label(label),
    }
    if label in RESERVED_COLOURS:
        return style | {"color": RESERVED_COLOURS[label]}
    unreserved = [other for other in labels if other not in RESERVED_COLOURS]
    cycle, index = divmod(unreserved.index(label), len(free_colours))
    return style | {"color": free_colours[index], "linestyle": "--" if cycle else "-"}


def format_algorithm_label(label: str) -> str:
    return escape_and_wrap_label(get_algorithm_display_name(label))


def set_algorithm_y_axis(axes: Axes, algorithms: pd.Series, show_labels: bool = True) -> None:
    """Give `axes` one y tick for each of `algorithms`, from top to bottom."""
    axes.set_yticks(
        range(len(algorithms)),
        [format_algorithm_label(a) if show_labels else "" for a in algorithms],
    )
    axes.set_ylim(len(algorithms) - 0.5, -0.5)
    axes.grid(axis="y", linewidth=0.3)


def add_family_legend_entries(axes: Axes) -> None:
    """Add an empty line to `axes` for each algorithm family, so that the legend lists it."""
    for family, colour in FAMILY_COLOURS.items():
        axes.plot([], [], color=colour, linewidth=3, label=family)


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make axis "x" or "y" logarithmic, with decimal ticks if it spans under two decades."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    low, high = axis.get_view_interval()
    axis.set_minor_formatter("")
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else range(1, 10)))
        axis.set_major_formatter("{x:g}")


def format_as_power_of_ten_or_number(value: float) -> str:
    """Format `value` as a mathtext power if it is 10², 10³, …, and otherwise as a number."""
    exponent = math.log10(value)
    if abs(exponent - round(exponent)) < 1e-9 and exponent > 1:
        return f"$10^{{{round(exponent)}}}$"
    return f"{value:.3g}" if value >= 1e5 else f"{value:.0f}"


def create_panel_grid(
    panel_count: int, column_count: int = 3, panel_height: float = 2.2
) -> tuple[Figure, list[Axes]]:
    column_count = min(column_count, panel_count)
    row_count = math.ceil(panel_count / column_count)
    width = COLUMN_WIDTH_INCHES if column_count == 1 else PAGE_WIDTH_INCHES
    figure = Figure(figsize=(width, panel_height * row_count + 0.2), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]


def compute_lower_and_upper_bar_lengths(
    values: ArrayLike, standard_errors: ArrayLike, scale: ErrorBarScale
) -> Array:
    """Return the (2, m) lengths of bars of ±2 `standard_errors` about the m `values`.

    Bars are multiplicative on the "log" `scale`, and clipped to [0, 1] on the "proportion" scale.
    """
    values, half_width = np.atleast_1d(values), 2 * np.atleast_1d(standard_errors)
    if scale == "log":
        factors = np.exp(np.minimum(half_width / np.where(values > 0, values, np.inf), 10))
        return np.abs([values - values / factors, values * factors - values])
    if scale == "proportion":
        return np.minimum([values, 1 - values], half_width)
    return np.array([half_width, half_width])


def plot_line_with_error_bars(
    axes: Axes, table: pd.DataFrame, x: str, y: str, scale: Any = "linear", **style: Any
) -> None:
    """Plot column `y` against column `x`, with bars of two Monte Carlo standard errors."""
    table = table.sort_values(x)
    bars = compute_lower_and_upper_bar_lengths(table[y], table[f"{y}_mcse"].fillna(0), scale)
    axes.errorbar(table[x], table[y], bars, **({"marker": "o", "elinewidth": 0.6} | style))


def plot_points_with_horizontal_error_bars(
    axes: Axes, table: pd.DataFrame, column: str, y: ArrayLike, scale: ErrorBarScale, **style: Any
) -> None:
    """Plot `column` as dots at `y`, with horizontal bars of two Monte Carlo standard errors."""
    values, errors = table.reindex(columns=[column, f"{column}_mcse"]).to_numpy().T
    axes.errorbar(
        values,
        y,
        xerr=compute_lower_and_upper_bar_lengths(values, errors, scale),
        fmt="o",
        elinewidth=0.6,
        **style,
    )


def get_colour_and_marker_by_index(index: int) -> dict[str, Any]:
    """Return the colour and marker of line `index`. Markers distinguish lines in greyscale."""
    return {"color": PALETTE[index % len(PALETTE)], "marker": MARKERS[index % len(MARKERS)]}


def plot_horizontal_reference(axes: Axes, level: float) -> None:
    axes.axhline(level, color=GREY, linewidth=0.5, zorder=0)


def set_log_sample_size_x_axis(axes: Axes, sample_sizes: pd.Series) -> None:
    """Make the x axis logarithmic in n, with a tick at each of `sample_sizes`."""
    axes.set(xscale="log", xlabel="sample size $n$")
    ticks = sorted(set(sample_sizes))
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)


def add_shared_legend(figure: Figure, column_count: int = 3, location: str = "lower") -> None:
    """Add one legend for all panels of `figure`, at the "lower" or "upper" `location`."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.set_figheight(figure.get_figheight() + 0.16 * math.ceil(len(entries) / column_count))
        figure.legend(
            entries.values(), entries.keys(), loc=f"outside {location} center", ncols=column_count
        )
