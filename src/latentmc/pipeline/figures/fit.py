"""Write the figures of one entry under `fits:`."""

import json
from pathlib import Path

import pandas as pd

from latentmc.fits.plots import (
    build_figure_from_sections,
    build_intervals_section,
    build_residuals_section,
    build_states_or_effects_section,
    build_trace_and_ess_section,
)
from latentmc.pipeline.figures.writer import save_png_and_pdf
from latentmc.plotting import style


def write_fit_figures(directory: str, result_path: str, *files: str) -> None:
    """Write a fit's figures to `directory`, from its JSON `result_path` and Parquet `files`."""
    tables = {Path(file).stem: pd.read_parquet(file) for file in files}
    estimates, status = tables["estimates"], json.loads(Path(result_path).read_bytes())["status"]
    sections = {
        "intervals": build_intervals_section(estimates, status),
        "effects": build_states_or_effects_section(tables),
        "residuals": build_residuals_section(tables),
        "diagnostics": build_trace_and_ess_section(tables, estimates),
    }
    with style.use_figure_style():
        for stem, section in sections.items():
            save_png_and_pdf(build_figure_from_sections(section), Path(directory) / stem)
