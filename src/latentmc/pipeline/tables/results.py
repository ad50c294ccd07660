"""A study's stored runs and tables, and functions that select rows from them."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from latentmc.pipeline.storage import store
from latentmc.pipeline.tables.measures import MonteCarloEstimate, read_estimate
lazy from latentmc.pipeline.studies.design import Cell, Design  # avoids importing the models


class Results:
    """The results in a study's `directory`.

    If `tables` lists paths, such as a rule's inputs, no other table can be loaded.
    """

    def __init__(self, directory: Path, tables: Iterable[str] | None = None) -> None:
        self.directory = directory
        files = directory.glob("*.parquet") if tables is None else map(Path, tables)
        self._table_paths = {file.stem: file for file in files}
        self.runs_file, self.metadata = store.open_result_file_with_metadata(
            directory / "runs.parquet"
        )
        self._table_cache: dict[str, pd.DataFrame] = {}
        self.cell_columns = store.get_cell_label_columns(self.runs_file.schema_arrow)
        self.scenario_axes = [name for name in self.cell_columns if name not in store.CELL_COLUMNS]
        # The label columns, in order of preference for distinguishing cells.
        self.factors = [*self.scenario_axes, "model", "data", "n", "s_rule", "phi", "algorithm"]

    @cached_property
    def runs(self) -> pd.DataFrame:
        """All rows of runs.parquet, with the extra column `error` = estimate − MLE."""
        runs = self.runs_file.read().to_pandas()
        return runs.assign(error=runs["estimate"] - runs["mle"])

    @cached_property
    def designs(self) -> list[Design]:
        return [Design.model_validate(design) for design in self.metadata["designs"]]

    def iter_cells_with_runs(self) -> Iterator[tuple[Design, Cell, pd.DataFrame]]:
        """Yield (design, cell, the cell's rows of `runs`) for each cell."""
        start = 0  # the rows come cell by cell, in the order of the grids
        for design in self.designs:
            count = design.replicates * len(design.parameter_names)
            for cell in design.iter_cells():
                yield design, cell, self.runs.iloc[start : start + count]
                start += count

    def load_table(self, name: str) -> pd.DataFrame:
        if name not in self._table_cache:
            self._table_cache[name] = pq.ParquetFile(self._table_paths[name]).read().to_pandas()
        return self._table_cache[name]


def filter_rows(table: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """Return the rows of `table` in which each keyword's column equals its value."""
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def select_distinguishing_columns(table: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """Return each of `columns` that distinguishes rows which the preceding columns do not."""
    selected: list[str] = []
    count = 1
    for column in columns:
        if (new_count := len(table.drop_duplicates([*selected, column]))) > count:
            selected, count = [*selected, column], new_count
    return selected


def get_rows_at_min_and_max(table: pd.DataFrame, column: str = "n") -> tuple[pd.Series, pd.Series]:
    """Return the rows of `table` with the smallest and the largest value of `column`."""
    ordered = table.sort_values(column, kind="stable")
    return ordered.iloc[0], ordered.iloc[-1]


def read_estimate_at_largest_n(table: pd.DataFrame, measure_name: str) -> MonteCarloEstimate:
    """Return the estimate `measure_name` in the row of `table` with the largest n."""
    return read_estimate(get_rows_at_min_and_max(table)[1], measure_name)


def select_first_parameter_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of each model's first parameter, which claims and figures report."""
    return table[table["parameter"] == table.groupby("model")["parameter"].transform("first")]
