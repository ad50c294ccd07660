"""The base class of predictors. Results are indexed by row position in the data table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from latentmc.data.table import DataTable
from latentmc.data.vector import convert_to_int_if_integral
from latentmc.models.autologistic import AutologisticModel
from latentmc.models.base import Model, Problem
from latentmc.models.one_column import UnivariateModel
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

RANK_SIMULATION_COUNT = 199


@dataclass
class RowPredictor[M: Model = Any, P: Problem = Any]:
    model: M
    problem: P
    theta: Array
    table: DataTable
    get_effects: Callable[[], pd.DataFrame]  # computes the effects on demand
    simulates_fitted_rows: ClassVar[bool] = True  # whether `simulate_data` returns the fitted rows

    @property
    def natural_parameters(self) -> Array:
        return self.problem.natural(self.theta)

    def predict(self, new: Any, marginal: bool) -> pd.Series | pd.DataFrame:
        raise InputError(f"the model {self.model} gives no predictions")

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        raise InputError(f"the model {self.model} gives no residuals")

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        data = self.model.simulate(self.natural_parameters, len(self.table), rng)
        return pd.DataFrame(self.model.to_columns(data), np.flatnonzero(self.table.row_mask))

    def compute_smoothed_state_table(self) -> pd.DataFrame:
        return pd.DataFrame()

    def check_no_new_data(self, new: Any) -> None:
        if new is not None:
            raise InputError(f"the model {self.model} has no covariates, and takes no new data")

    def copy_model_columns_with_response(self, y: Array) -> pd.DataFrame:
        """Return the model's columns with the response `y`, given in `row_indices` order."""
        assert isinstance(self.model, UnivariateModel | AutologisticModel)
        table = self.table.select_rows(self.problem.row_indices)
        columns = {name: table.to_pandas_values(name) for name in self.model.columns}
        columns[self.model.response] = convert_to_int_if_integral(
            y[np.argsort(self.problem.row_indices)]
        )
        return pd.DataFrame(columns, index=np.flatnonzero(table.row_mask))

    def get_response_values(self) -> Array:
        """Return the response at `problem.row_indices`, with NaN where it is missing."""
        assert isinstance(self.model, UnivariateModel)
        responses = np.full(len(self.table.row_mask), np.nan)
        responses[self.table.row_mask] = self.model.read_observations(self.table)
        return responses[self.problem.row_indices]


def simulate_uniform_rank_residuals(
    y: Array, simulate_response: Callable[[], Array], rng: np.random.Generator
) -> Array:
    """Return exactly uniform quantiles: the rank of `y` among `draw()`s, ties broken randomly."""
    below_count, tie_count = np.zeros((2, len(y)))
    for _ in range(RANK_SIMULATION_COUNT):
        simulated = simulate_response()
        below_count, tie_count = below_count + (simulated < y), tie_count + (simulated == y)
    return (below_count + rng.random(len(y)) * (tie_count + 1)) / (RANK_SIMULATION_COUNT + 1)
