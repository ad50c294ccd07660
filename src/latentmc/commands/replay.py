"""`latentmc replay`: recompute one replicate of a study and print its trace."""

from pathlib import Path
from typing import Any

import pandas as pd

from latentmc.pipeline.storage import store
from latentmc.pipeline.studies.aggregate import hash_study_source_and_files
from latentmc.pipeline.studies.design import Cell, Design
from latentmc.pipeline.studies.job import run_external_and_build_cell_runners
from latentmc.pipeline.studies.replicates import SimulatedDataSet
from latentmc.pipeline.studies.timeout import install_alarm_handler
from latentmc.pipeline.tables.results import Results
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.plugins import CodeNotAllowedError, allow_user_code_in_context


def main(
    directory: str, replicate: int, run_code: bool, at: list[str], **cell_options: str | None
) -> int:
    if not (Path(directory) / "runs.parquet").is_file():
        raise InputError(f"{directory} is not a built study's directory: it has no runs.parquet")
    results = Results(Path(directory))
    axes = dict.fromkeys(results.scenario_axes)
    filters = cell_options | axes
    for axis, _, text in (pair.partition("=") for pair in at):
        if axis not in axes:
            raise InputError(
                f"--at: the study has no axis '{axis}'; {suggest_allowed_names(axis, axes)}"
            )
        filters[axis] = text
    try:
        with allow_user_code_in_context(run_code):
            design, cell = _select_unique_design_and_cell(results.designs, filters)
    except CodeNotAllowedError:
        checksum_errors = "; ".join(store.iter_checksum_errors(results.runs_file, results.metadata))
        checksums = checksum_errors or "the rows agree with their checksums"
        raise InputError(
            f"{directory}: {checksums}, but {store.format_untrusted_code_message(results.metadata)}"
        ) from None
    if not 0 <= replicate < design.replicates:
        raise InputError(f"--replicate must be from 0 to {design.replicates - 1}")
    data = SimulatedDataSet(design, cell.n, replicate if design.data == "fresh" else 0)
    with install_alarm_handler():
        (runner,) = run_external_and_build_cell_runners(
            design.restrict_to_replicate(cell, replicate), cell.n
        )
        fit, estimates, start, mle, *_ = runner(data, replicate)
    if results.metadata.get("inputs") != hash_study_source_and_files(results.designs):
        print("The source, or one of the study's files, has changed since its rows were stored.")
    names = list(design.parameter_names)
    labels = design.get_cell_labels(cell)
    print(", ".join(f"{key} = {label}" for key, label in labels.items()), end="\n\n")
    if fit.trace:
        trace = pd.DataFrame([data.problem.natural(s.theta) for s in fit.trace], columns=names)
        draws = [f"{step.draws:.15g}" for step in fit.trace]
        trace.insert(0, "draws", draws, allow_duplicates=True)  # a parameter may have this name
        print(trace.to_string(), end="\n\n")
    table = pd.DataFrame({"start": start} | estimates._asdict() | {"mle": mle.estimate}, names)
    print(table.to_string(float_format=lambda value: repr(float(value))))
    print(f"\n{fit.status}{': ' if fit.reason else ''}{fit.reason}")
    return 0


def _format_cli_option_prefix(column: str) -> str:
    return f"--at {column}=" if column not in store.CELL_COLUMNS else f"--{column} "


def _has_matching_label(labels: dict[str, Any], column: str, text: str) -> bool:
    """Return whether `labels[column]` equals `text`. The column s also matches its rule."""
    if isinstance(labels[column], str):
        return labels[column] == text
    try:
        return labels[column] == float(text)
    except ValueError:
        return column == "s" and labels["s_rule"] == text


def _select_unique_design_and_cell(
    designs: list[Design], filters: dict[str, str | None]
) -> tuple[Design, Cell]:
    """Return the only design and cell that match `filters`, or raise with the valid choices."""
    cells = [
        (design, cell, design.get_cell_labels(cell))
        for design in designs
        for cell in design.iter_cells()
    ]

    def list_choices(column: str) -> list[str]:
        key = "s_rule" if column == "s" else column
        return list(dict.fromkeys(repr(str(labels[key])) for *_, labels in cells))

    for column, text in filters.items():
        if text is not None:
            allowed = list_choices(column)
            cells = [c for c in cells if _has_matching_label(c[2], column, text)]
            if not cells:
                option = _format_cli_option_prefix(column)
                raise InputError(f"no cell has {option}'{text}'; allowed: {', '.join(allowed)}")
    if ambiguous := [column for column in filters if len(list_choices(column)) > 1]:
        options = [
            f"\n  {_format_cli_option_prefix(column)}{' | '.join(list_choices(column))}"
            for column in ambiguous
        ]
        raise InputError(f"{len(cells)} cells match; choose with{''.join(options)}")
    return cells[0][:2]
