"""Models of a single column of numbers: independent observations, or series."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from latentmc.models.base import Model, Problem
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
lazy from latentmc.data.table import DataTable  # estimation jobs do not load pandas


class UnivariateModel(Model):
    """A model of a single column of numbers."""

    response: str = "y"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.response,)

    def to_columns(self, data: Array) -> Mapping[str, Any]:
        return {self.response: data}

    def read_observations(self, table: DataTable) -> Array:
        return table.get_numeric_values(self.response)

    def read(self, table: DataTable) -> Problem:
        y = self._read_validated_observations(table)
        problem = self.given(y[~np.isnan(y)])
        problem.row_indices = np.flatnonzero(table.row_mask)
        return problem

    def _read_validated_observations(self, table: DataTable) -> Array:
        """Return the observations, with NaN in the incomplete rows, and drop those from `table`."""
        y = self.read_observations(table)
        table.drop_incomplete_rows()
        observed = y[~np.isnan(y)]
        if len(observed) <= len(self.names):
            raise InputError(
                f"has {len(observed)} values of {self.response}: too few for this model"
            )
        if observed.min() == observed.max():
            raise InputError(f"the response {self.response} is constant")
        return y


class SeriesIndex(NamedTuple):
    """The series of each row. The rows of a series are contiguous, and in time order."""

    codes: Array  # 0, 1, …, non-decreasing
    names: Array | None = None

    @classmethod
    def from_single_series(cls, row_count: int) -> Self:
        return cls(np.zeros(row_count, dtype=int))

    @property
    def one_based_times_within_series(self) -> Array:
        """The time of each row: 1, 2, … within each series."""
        return np.arange(1, len(self.codes) + 1) - np.searchsorted(self.codes, self.codes)


class TimeSeriesModel(UnivariateModel):
    """A model whose rows are successive times, where NaN is a missing observation.

    The column `series` labels independent series, which share their parameters.
    """

    series: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.response,) if self.series is None else (self.response, self.series)

    def to_columns(self, data: Array) -> Mapping[str, Any]:
        labels = {self.series: np.ones(len(data))} if self.series else {}
        return {self.response: data} | labels

    @abstractmethod
    def given(self, data: Array, series: SeriesIndex | None = None) -> Problem: ...

    def read(self, table: DataTable) -> Problem:
        if self.series is None:
            problem = self.given(self._read_validated_observations(table))
            problem.row_indices = np.arange(len(table.row_mask))
            return problem
        if table.get_column_index(self.series) == table.get_column_index(self.response):
            raise InputError(f"{self.series} cannot be both the response and the series' labels")
        table.drop_incomplete_rows([self.series])
        labels = table.get_grouping_factor(self.series)
        table_rows, y = np.flatnonzero(table.row_mask), self._read_validated_observations(table)
        sizes = np.bincount(labels.codes, ~np.isnan(y))
        if sizes.max() < 2:
            raise InputError(
                f"no series of {self.series} has two values of {self.response}, so transitions "
                "cannot be estimated; give every row its series' label"
            )
        rows = np.argsort(labels.codes, kind="stable")
        rows = rows[sizes[labels.codes[rows]] > 0]  # drop series without any observation
        used, codes = np.unique(labels.codes[rows], return_inverse=True)
        problem = self.given(
            y[rows], SeriesIndex(codes, np.array(labels.levels, dtype=object)[used])
        )
        problem.row_indices = table_rows[rows]
        return problem
