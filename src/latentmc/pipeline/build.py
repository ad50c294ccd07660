"""Write one of a study's tables or figures."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from latentmc.pipeline.custom import call_custom_function
from latentmc.pipeline.registry import (
    CLAIMS,
    CONTRAST_SPEC,
    FIGURE_SUFFIXES,
    FIGURE_WRITER,
    FIGURES,
    TABLES,
    load_function,
)
from latentmc.pipeline.storage.render import write_table_files
from latentmc.pipeline.tables.claims import Claim, build_claims_table
from latentmc.pipeline.tables.results import Results
from latentmc.settings.errors import InputError
lazy from latentmc.pipeline.studies.contrasts import Contrast  # it imports the models


def _iter_study_claims(results: Results, entries: Sequence[Any]) -> Iterator[Claim]:
    """Yield the claims of `entries`, each a key of `CLAIMS` or the settings of a contrast."""
    for entry in entries:
        if isinstance(entry, str):
            yield from load_function(CLAIMS[entry].function_path)(results)
        else:
            yield from load_function(CONTRAST_SPEC.function_path)(
                results, Contrast.model_validate(entry)
            )


def _validate_and_flatten_custom_table(table: Any, function: str) -> pd.DataFrame:
    """Return the `table` from a user's `function` with flat columns that Parquet can store."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise InputError(f"{function} must return a DataFrame, not {type(table).__name__}")
    table = pd.DataFrame(table).infer_objects()
    has_index_labels = any(table.index.names) or not pd.api.types.is_integer_dtype(table.index)
    table = table.reset_index(drop=not has_index_labels)
    names = (name if isinstance(name, tuple) else (name,) for name in table.columns)
    table.columns = [" ".join(map(str, parts)).strip() for parts in names]
    mixed_columns = table.select_dtypes("object", exclude="str").columns  # Parquet rejects these
    table = table.astype(dict.fromkeys(mixed_columns, "string"))
    table.attrs = {}  # inherited from the input table, whose columns may differ
    return table


def build_output(
    results: Results, output: Path, claims: Sequence[Any] = (), function: str = ""
) -> None:
    """Write every format of the table or figure that the stem of `output` names.

    `claims` holds the study's claim set names and contrasts. A user's `function` replaces the
    built-in one, and the suffix of `output` then says whether it returns a table or a figure.
    """
    stem = output.with_suffix("")

    def compute_output() -> Any:
        if function:
            return call_custom_function(function, results)
        if stem.name == "claims":
            return build_claims_table(_iter_study_claims(results, claims))
        spec = (TABLES | FIGURES)[stem.name]
        return load_function(spec.function_path)(results, *spec.arguments)

    if stem.name in FIGURES or output.suffix in FIGURE_SUFFIXES:
        load_function(FIGURE_WRITER)(compute_output, stem, function)
    else:
        table = compute_output()
        write_table_files(
            _validate_and_flatten_custom_table(table, function) if function else table, stem
        )


def write_study_output(output: str, settings: str, runs: str, *tables: str) -> None:
    build_output(Results(Path(runs).parent, tables), Path(output), **json.loads(settings))
