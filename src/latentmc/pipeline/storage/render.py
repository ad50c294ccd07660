"""Write tables as Parquet, CSV, Markdown and LaTeX, escaping users' labels."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from latentmc.pipeline.storage import store
from latentmc.pipeline.storage.files import write_atomically, write_text_atomically
from latentmc.pipeline.storage.latex import render_booktabs_table, render_latex_table


def write_table_files(table: pd.DataFrame, stem: Path) -> None:
    """Write `table` to `stem` with each of the suffixes .parquet, .csv, .md and .tex."""
    with write_atomically(stem.with_suffix(".parquet")) as temporary_path:
        table.to_parquet(temporary_path, index=False)
    write_formula_escaped_csv(table, stem.with_suffix(".csv"))
    lines = format_shown_columns_with_mcse(table)
    write_text_atomically(stem.with_suffix(".md"), _render_markdown_table(lines))
    layout = table.attrs.get("for_print")
    latex = render_booktabs_table(table, **layout) if layout else render_latex_table(lines)
    write_text_atomically(stem.with_suffix(".tex"), latex)


def write_formula_escaped_csv(table: pd.DataFrame, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        escape_spreadsheet_formulas(table).to_csv(temporary_path, index=False)


def escape_spreadsheet_formulas(table: pd.DataFrame) -> pd.DataFrame:
    text = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**{name: column.map(_escape_formula_cell) for name, column in text.items()})


def _escape_formula_cell(cell: Any) -> Any:
    """Prefix an apostrophe to `cell` if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell


def format_shown_columns_with_mcse(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and rows as text, with each MCSE in brackets after its value."""
    mcse_columns = {f"{name}_mcse" for name in table.columns}
    names = [name for name in table.attrs.get("shown", table.columns) if name not in mcse_columns]
    no_mcse = [math.nan] * len(table)
    columns = [
        map(_format_table_cell, table[name], table.get(f"{name}_mcse", no_mcse), strict=True)
        for name in names
    ]
    return [names, *map(list, zip(*columns, strict=True))]


def _format_table_cell(value: Any, mcse: float) -> str:
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return " ".join(str(value).split())
    text = f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"
    return f"{text} ({float(f'{mcse:.2g}'):g})" if mcse > 0 else text


def _render_markdown_table(lines: list[list[str]]) -> str:
    rows = [[re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", cell) for cell in line] for line in lines]
    rows.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def export_runs_to_csv(output: str, runs_path: str) -> None:
    """Export a study's runs to the CSV file `output`, one row group at a time."""
    file, _ = store.open_result_file_with_metadata(Path(runs_path))
    with write_atomically(Path(output)) as temporary_path:
        for group in range(file.num_row_groups):
            rows = escape_spreadsheet_formulas(file.read_row_group(group).to_pandas())
            rows.to_csv(temporary_path, mode="a", header=not group, index=False)
