"""Write a figure as PNG and PDF."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from latentmc.pipeline.storage.files import write_atomically
from latentmc.plotting.style import RC_PARAMS, use_figure_style
from latentmc.settings.errors import InputError


def _plot_custom_figure(plot_figure: Callable[[], Any], function: str) -> Figure:
    """Call a user's `plot_figure` and return its figure.

    It may return a figure, axes or a seaborn grid, or None to select pyplot's current figure.
    """
    mpl.use("agg")
    result = plot_figure()
    if result is None:
        from matplotlib import pyplot

        result = pyplot.gcf() if pyplot.get_fignums() else None
    if not isinstance(figure := getattr(result, "figure", None), Figure):
        raise InputError(f"{function} must return a Matplotlib figure, not {type(result).__name__}")
    if figure.get_layout_engine() is None and not figure.legends:
        figure.set_layout_engine("tight")  # otherwise its labels may be clipped
    return figure


def write_figure(plot_figure: Callable[[], Any], stem: Path, function: str = "") -> None:
    """Save the result of `plot_figure` in the shared style. `function` names it if a user's."""
    with use_figure_style():
        save_png_and_pdf(
            _plot_custom_figure(plot_figure, function) if function else plot_figure(), stem
        )


def save_png_and_pdf(figure: Figure, stem: Path) -> None:
    if layout := figure.get_layout_engine():  # run it once, avoiding an extra draw in `savefig`
        figure.set_dpi(RC_PARAMS["savefig.dpi"])
        layout.execute(figure)
        figure.set_layout_engine(None)
    for file_format, metadata in (("png", None), ("pdf", {"CreationDate": None})):
        with write_atomically(stem.with_suffix(f".{file_format}")) as temporary_path:
            figure.savefig(temporary_path, format=file_format, metadata=metadata)
