"""Predictors for the models without a formula, and the selection of a model's predictor."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from latentmc.data.table import DataTable
from latentmc.fits.posterior import draw_latent_from_posterior
from latentmc.fits.prediction.base import RowPredictor, simulate_uniform_rank_residuals
from latentmc.fits.prediction.formula import FormulaPredictor
from latentmc.models.autologistic import (
    SIMULATION_SWEEP_COUNT,
    AutologisticModel,
    AutologisticProblem,
)
from latentmc.models.base import Model
from latentmc.models.finite_state.base import FiniteStateModel, FiniteStateProblem
from latentmc.models.finite_state.hmm import HiddenMarkovModel
from latentmc.models.finite_state.mixture import NormalMixtureModel
from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.models.mixed.model import MixedModel
from latentmc.models.one_column import SeriesIndex, TimeSeriesModel
from latentmc.models.user.model import UserModel, UserProblem
from latentmc.models.volatility import VolatilityModel, VolatilityProblem
from latentmc.numerics import NORMAL_95, Array
from latentmc.settings.errors import InputError

# Gibbs sampling of the unobserved sites of a lattice.
LATENT_CHAIN_COUNT, LATENT_SWEEP_COUNT = 256, 100


class GaussianExamplePredictor(RowPredictor[GaussianExampleModel]):
    def predict(self, new: Any, marginal: bool) -> pd.Series:
        """Return θ for each fitted row, whatever `marginal` is. Raise `InputError` for `new`."""
        self.check_no_new_data(new)
        return pd.Series(self.natural_parameters[0], self.problem.row_indices)

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        return pd.Series(
            ndtr(self.get_response_values() - self.natural_parameters[0]), self.problem.row_indices
        )


class FiniteStatePredictor(
    RowPredictor[NormalMixtureModel | HiddenMarkovModel, FiniteStateProblem]
):
    """A predictor of state probabilities: smoothed, or given only earlier rows if marginal."""

    def _build_state_probability_table(
        self, probabilities: Array, row_indices: Array
    ) -> pd.DataFrame:
        names = [f"state{state + 1}" for state in range(probabilities.shape[1])]
        return pd.DataFrame(probabilities, row_indices, names).sort_index()

    def compute_smoothed_state_table(self) -> pd.DataFrame:
        return self.predict(None, marginal=False)

    def predict(self, new: Any, marginal: bool) -> pd.DataFrame:
        if new is None:
            predictive, smoothed = self.problem.compute_predicted_and_smoothed_probabilities(
                self.theta
            )
            return self._build_state_probability_table(
                predictive if marginal else smoothed, self.problem.row_indices
            )
        table, fitted_y = (
            DataTable.from_source(new, self.model.columns, check_totals=False),
            self.get_response_values(),
        )
        is_time_series, series = (
            isinstance(self.model, TimeSeriesModel),
            getattr(self.model, "series", None),
        )
        table.drop_incomplete_rows(filter(None, [series]) if is_time_series else None)
        codes = (
            table.get_grouping_factor(series).codes if series else np.zeros(len(table), dtype=int)
        )
        order = np.argsort(codes, kind="stable")
        # Prepend the fitted rows, since the new rows alone may have zero variance.
        y = np.append(fitted_y, self.model.read_observations(table)[order])
        series_arguments = [
            SeriesIndex(np.append(np.zeros(len(fitted_y), dtype=int), codes[order] + 1))
        ] * is_time_series
        combined = self.model.given(y, *series_arguments)
        emission_parameters = self.natural_parameters[int(combined.reported_mask.sum()) :].reshape(
            -1, combined.state_count
        )
        theta = np.append(
            self.theta[: combined.logit_count], combined.emission.to_working(emission_parameters)
        )
        predictive, smoothed = combined.compute_predicted_and_smoothed_probabilities(theta)
        probabilities = (predictive if marginal else smoothed)[len(fitted_y) :]
        predictions = self._build_state_probability_table(
            probabilities, np.flatnonzero(table.row_mask)[order]
        )
        return predictions.reindex(range(len(table.row_mask)))

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        """Return residuals conditional on the earlier rows, which needs no draw of the states."""
        y, predictive = (
            self.get_response_values(),
            self.problem.compute_predicted_and_smoothed_probabilities(self.theta)[0],
        )
        observed = ~np.isnan(y)
        quantiles = self.model.compute_randomised_cdf_by_state(
            self.natural_parameters, y[observed], rng.random(observed.sum())
        )
        return pd.Series(
            (predictive[observed] * quantiles).sum(axis=1), self.problem.row_indices[observed]
        ).sort_index()

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        y = self.model.simulate_emissions(
            self.natural_parameters, self.problem.draw_prior_states(self.theta, rng), rng
        )
        return self.copy_model_columns_with_response(
            np.where(np.isnan(self.get_response_values()), np.nan, y)
        )


class VolatilityPredictor(RowPredictor[VolatilityModel, VolatilityProblem]):
    """A predictor of the volatility sigma·exp(u/2), the standard deviation of a return."""

    @property
    def _observed_row_indices(self) -> Array:
        return self.problem.row_indices[~np.isnan(self.get_response_values())]

    def compute_smoothed_state_table(self) -> pd.DataFrame:
        """Return the volatility with a 95% band, treating the smoothed u as normal."""
        mean, sd = self.get_effects()["mean"].to_numpy(), self.get_effects()["sd"].to_numpy()
        multipliers = {"volatility": 0, "lower": -NORMAL_95, "upper": NORMAL_95}
        columns = {
            name: self.natural_parameters[0] * np.exp((mean + k * sd) / 2)
            for name, k in multipliers.items()
        }
        return pd.DataFrame(columns, self._observed_row_indices).sort_index()

    def predict(self, new: Any, marginal: bool) -> pd.Series:
        self.check_no_new_data(new)
        if marginal:
            return pd.Series(
                self.natural_parameters[0] * np.exp(self.theta[1] ** 2 / 4),
                np.sort(self._observed_row_indices),
            )
        return self.compute_smoothed_state_table()["volatility"]

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        y, u = self.get_response_values(), draw_latent_from_posterior(self.problem, self.theta, rng)
        quantiles = ndtr(y[~np.isnan(y)] / self.natural_parameters[0] * np.exp(-u / 2))
        return pd.Series(quantiles, self._observed_row_indices).sort_index()

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        y, eta = (
            self.get_response_values(),
            self.problem.simulate_linear_predictors(self.theta, rng),
        )
        y[~np.isnan(y)] = self.problem.family.simulate(eta, np.ones(len(eta)), np.empty(0), rng)
        return self.copy_model_columns_with_response(y)


class AutologisticPredictor(RowPredictor[AutologisticModel, AutologisticProblem]):
    """A predictor that conditions each site's prediction and residual on its neighbours."""

    def _estimate_conditional_site_probabilities(
        self, chain_count: int, rng: np.random.Generator
    ) -> Array:
        problem = self.problem
        chains = problem.initialise_chains(
            1 if problem.spins[:-1].all() else chain_count, True, rng
        )
        problem.advance_chains_and_record_statistics(self.theta, chains, LATENT_SWEEP_COUNT, rng)
        neighbour_sums = chains.spins[problem.neighbours].sum(axis=1)
        return expit(2 * (self.theta[0] + self.theta[1] * neighbour_sums)).mean(axis=1)

    def predict(self, new: Any, marginal: bool) -> pd.Series:
        self.check_no_new_data(new)
        if marginal:
            raise InputError(
                "marginal=True is unsupported: a site is predicted from its neighbours"
            )
        probabilities = self._estimate_conditional_site_probabilities(
            LATENT_CHAIN_COUNT, np.random.default_rng(0)
        )
        return pd.Series(probabilities, self.problem.row_indices).sort_index()

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        spins, p_negative = (
            self.problem.spins[:-1],
            1 - self._estimate_conditional_site_probabilities(1, rng),
        )
        uniforms = rng.random(len(spins))
        quantiles = np.where(
            spins > 0, p_negative + uniforms * (1 - p_negative), uniforms * p_negative
        )
        return pd.Series(quantiles, self.problem.row_indices)[spins != 0].sort_index()

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        chains = self.problem.initialise_chains(1, False, rng)
        self.problem.advance_chains_and_record_statistics(
            self.theta, chains, SIMULATION_SWEEP_COUNT, rng
        )
        return self.copy_model_columns_with_response(
            np.where(self.problem.spins, chains.spins[:, 0] > 0, np.nan)[:-1]
        )


class UserModelPredictor(RowPredictor[UserModel, UserProblem]):
    """A predictor that calls a custom model's optional `mean`, `respond` and `generate`."""

    simulates_fitted_rows = False

    def _call_rowwise_model_method(
        self, method: str, z: Array, data: dict[str, Array], *arguments: Any
    ) -> Array:
        p, row_count = (
            self.model.to_parameter_namespace(self.natural_parameters),
            len(data[self.model.variables[0]]),
        )
        result = self.model.call_user_method(
            method, p, z.reshape(1, *self.problem.latent_shape), data, *arguments
        )
        return self.problem.broadcast_user_result(result, (1, row_count), method)[0]

    def predict(self, new: Any, marginal: bool) -> pd.Series:
        if marginal:
            raise InputError("marginal=True is unsupported for a custom model")
        z = self.get_effects()["mean"].to_numpy()
        if new is None:
            return pd.Series(
                self._call_rowwise_model_method("mean", z, self.problem.data),
                self.problem.row_indices,
            ).sort_index()
        if not self.model.groups or self.problem.latent_shape[0] == len(self.problem.row_indices):
            raise InputError("has rows without latent values, since the model has one for each row")
        response, *_ = self.model.variables
        table = DataTable.from_source(
            new, [name for name in self.model.columns if name != response], check_totals=False
        )
        table.drop_incomplete_rows()
        data = {
            name: self._read_values_or_fitted_level_codes(table, name)
            for name in table.required_columns
        }
        means = self._call_rowwise_model_method(
            "mean", z, data | {response: np.full(len(table), np.nan)}
        )
        return pd.Series(means, np.flatnonzero(table.row_mask)).reindex(range(len(table.row_mask)))

    def _read_values_or_fitted_level_codes(self, table: DataTable, name: str) -> Array:
        if name not in self.model.groups:
            return table.get_numeric_values(name)
        codes = (
            table.get_grouping_factor(name)
            .recode_to_levels(self.table.get_grouping_factor(name).levels)
            .codes
        )
        table.raise_if_any_row_invalid(name, codes < 0, "is a level that was not fitted")
        return codes

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        data, z = self.problem.data, draw_latent_from_posterior(self.problem, self.theta, rng)
        y = data[self.model.variables[0]]
        quantiles = simulate_uniform_rank_residuals(
            y, lambda: self._call_rowwise_model_method("respond", z, data, rng), rng
        )
        return pd.Series(quantiles, self.problem.row_indices)[~np.isnan(y)].sort_index()

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        return pd.DataFrame(
            self.model.simulate(self.natural_parameters, self.problem.latent_shape[0], rng)
        )


PREDICTOR_BY_MODEL_CLASS: dict[type[Model], type[RowPredictor]] = {
    MixedModel: FormulaPredictor,
    FiniteStateModel: FiniteStatePredictor,
    VolatilityModel: VolatilityPredictor,
    AutologisticModel: AutologisticPredictor,
    GaussianExampleModel: GaussianExamplePredictor,
    UserModel: UserModelPredictor,
}


def select_predictor_class(model: Model) -> type[RowPredictor]:
    return next(
        (
            predictor
            for model_class, predictor in PREDICTOR_BY_MODEL_CLASS.items()
            if isinstance(model, model_class)
        ),
        RowPredictor,
    )
