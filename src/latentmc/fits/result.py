"""The result of a fit. Intervals, effects and predictions are computed on demand."""

import json
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri
lazy from matplotlib.figure import Figure

from latentmc.data.table import DataTable
from latentmc.estimators.base import Fit
from latentmc.fits import display
from latentmc.fits.asymptotics import compute_transformed_wald_intervals
from latentmc.fits.settings import FitSettings
from latentmc.models.base import Model, Problem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import NUMERICAL_ERRORS
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.status import Status
lazy from latentmc.fits import plots, posterior
lazy from latentmc.fits.fitted_likelihood import build_likelihood_for_algorithm
lazy from latentmc.fits.prediction.base import RowPredictor
lazy from latentmc.fits.prediction.predictors import select_predictor_class
lazy from latentmc.fits.profile import ProfileLikelihood

Seed = int | np.random.Generator | None
JSON_ATTRIBUTE_NAMES = (
    "status reason loglik loglik_mcse aic draws seconds rows rows_left_out notes ess pareto_k"
)


def get_data_path_or_default(data: Any, default: str) -> str:
    """Return the path `data` as a prefix for error messages, or `default` for in-memory data."""
    return str(data) if isinstance(data, str | Path) else default


@dataclass(frozen=True, repr=False)
class FitResult:
    """The estimates and diagnostics of one fit, with methods for inference and prediction."""

    status: Status
    reason: str
    parameters: pd.DataFrame  # name, estimate, se, mcse, z and p, on the natural scale
    loglik: float  # with all constants
    loglik_mcse: float
    draws: float
    seconds: float  # CPU time, excluding file reading, imports and compilation
    rows: int
    rows_left_out: int
    notes: list[str]
    ess: float  # the minimum effective sample size over the blocks
    pareto_k: float
    block_ess: pd.DataFrame
    trace: pd.DataFrame
    # The inputs and working-scale result from which the fields above were computed.
    settings: FitSettings
    table: DataTable
    index: pd.Index | None  # of the user's DataFrame
    problem: Problem  # the model with its data
    working: Fit  # θ and its covariances, on the problem's working scale
    test: pd.Series | None = None  # against the smaller model of the option `against`

    @property
    def model(self) -> Model:
        return self.settings.model

    @property
    def free_parameter_names(self) -> list[str]:
        """The names of the estimated parameters."""
        return self.problem.space.list_free_parameters(self.settings.fix)

    @property
    def df(self) -> int:
        """The number of free parameters, including unreported ones (initial probabilities)."""
        return len(self.free_parameter_names) + len(self.working.theta) - len(self.problem.names)

    @property
    def aic(self) -> float:
        return 2 * self.df - 2 * self.loglik

    @property
    def covariance(self) -> pd.DataFrame:
        """The estimates' covariance, with NaN for a parameter that has no standard error."""
        names, has_se = list(self.parameters["name"]), self.parameters["se"].notna().to_numpy()
        matrix = np.full((len(names), len(names)), np.nan)
        if self.working.covariance is not None:
            jacobian = self.problem.natural_jacobian(self.working.theta)
            matrix = jacobian @ self.working.covariance @ jacobian.T
        return pd.DataFrame(np.where(np.outer(has_se, has_se), matrix, np.nan), names, names)

    def _create_rng(self, stream_id: int, seed: Seed = None) -> np.random.Generator:
        if isinstance(seed, np.random.Generator):
            return seed
        return np.random.default_rng([self.settings.seed if seed is None else seed, stream_id])

    def confint(self, level: float = 0.95, method: str = "profile") -> pd.DataFrame:
        """Return each parameter's confidence interval at `level`, as `name`, `lower` and `upper`.

        The `method` "profile" adds the Monte Carlo errors `lower_mcse` and `upper_mcse`. "wald"
        needs no likelihood evaluation, and is symmetric on an unbounded scale.
        """
        if not (isinstance(level, float) and 0 < level < 1) or method not in ("profile", "wald"):
            raise InputError(
                "confint takes a level between 0 and 1, and the method profile or wald; "
                f"got level={level!r}, method={method!r}"
            )
        if method == "wald":
            bounds = self.problem.space.natural_bounds
            return compute_transformed_wald_intervals(
                self.parameters, bounds, ndtri((1 + level) / 2)
            )
        if not self.status.is_reliable:
            raise InputError(f"the fit is {self.status}, so it has no intervals: {self.reason}")
        profile = ProfileLikelihood(
            self.settings.algorithm,
            self.problem,
            self.working,
            self.settings.fix,
            self._create_rng(1),
        )
        (lower, lower_mcse), (upper, upper_mcse) = np.transpose(
            profile.compute_intervals(level), (1, 2, 0)
        )
        limits = {
            "lower": lower,
            "upper": upper,
            "lower_mcse": lower_mcse,
            "upper_mcse": upper_mcse,
        }
        return self.parameters[["name"]].assign(**limits)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The conditional mean and standard deviation of each continuous latent value."""
        problem, rng = self.problem, self._create_rng(2)
        if isinstance(problem, ContinuousLatent) and self.status is not Status.FAILED:
            with suppress(*NUMERICAL_ERRORS), np.errstate(all="ignore"):
                likelihood = build_likelihood_for_algorithm(self.settings.algorithm, problem, rng)
                mean, sd = posterior.compute_latent_posterior_mean_and_sd(
                    likelihood, self.working.theta, rng
                )
                labels = pd.DataFrame(problem.latent_labels(), columns=["term", "level", "effect"])
                return labels.assign(mean=mean, sd=sd)
        return pd.DataFrame()

    def _get_effects_or_raise(self) -> pd.DataFrame:
        if self.effects.empty:
            raise InputError(f"the fit is {self.status}, and its effects are not known")
        return self.effects

    @property
    def _predictor(self) -> RowPredictor:
        if self.status is Status.FAILED:
            raise InputError(f"the fit has failed: {self.reason}")
        return select_predictor_class(self.model)(
            self.model, self.problem, self.working.theta, self.table, self._get_effects_or_raise
        )

    def _apply_user_index[T: (pd.Series, pd.DataFrame)](self, values: T) -> T:
        return values if self.index is None else values.set_axis(self.index[values.index])

    @property
    def states(self) -> pd.DataFrame:
        """Each row's class or hidden-state probabilities, or its volatility with a 95% band."""
        states = self._predictor.compute_smoothed_state_table()
        return states if states.empty else self._apply_user_index(states)

    def predict(self, new: Any = None, *, marginal: bool = False) -> pd.Series | pd.DataFrame:
        """Return the mean response, or category probabilities, of the fitted rows or of `new`.

        Effects are set to their conditional means. The effects of a new level are integrated out,
        as are all effects if `marginal`.
        """
        if new is None:
            return self._apply_user_index(self._predictor.predict(None, marginal))
        if isinstance(new, Mapping | pd.Series) and all(map(np.isscalar, dict(new).values())):
            new = {name: [value] for name, value in new.items()}  # one row
        with prefix_input_errors(get_data_path_or_default(new, "the new data")):
            predictions = self._predictor.predict(new, marginal)
        return predictions.set_axis(new.index) if isinstance(new, pd.DataFrame) else predictions

    def residuals(self, seed: Seed = None) -> pd.Series:
        """Return randomised quantile residuals, which are uniform on (0, 1) under the model."""
        return self._apply_user_index(
            self._predictor.compute_uniform_quantile_residuals(self._create_rng(3, seed))
        ).rename("residual")

    def simulate(self, seed: Seed = None) -> pd.DataFrame:
        """Simulate new effects and responses from the fitted model, with the fitted design."""
        simulated = self._predictor.simulate_data(self._create_rng(4, seed))
        return (
            self._apply_user_index(simulated)
            if self._predictor.simulates_fitted_rows
            else simulated
        )

    def build_per_row_output_table(self, name: str, new: Any = None) -> pd.DataFrame:
        """Return the table `name` (states, predictions or residuals) with a 1-based `row`."""
        if name == "predictions":
            with (
                prefix_input_errors(get_data_path_or_default(new, "the new data"))
                if new is not None
                else nullcontext()
            ):
                return display.add_row_number_column(self._build_prediction_table(new))
        if name == "residuals":
            return display.add_row_number_column(
                self._predictor.compute_uniform_quantile_residuals(self._create_rng(3)).to_frame(
                    "residual"
                )
            )
        return display.add_row_number_column(self._predictor.compute_smoothed_state_table())

    def build_effect_and_per_row_tables(self) -> dict[str, pd.DataFrame]:
        """Return the effects, states, predictions and residuals; unavailable tables are empty."""
        tables = {"effects": self.effects}
        for name in ("states", "predictions", "residuals"):
            tables[name] = pd.DataFrame()
            with suppress(InputError, *NUMERICAL_ERRORS):
                tables[name] = self.build_per_row_output_table(name)
        return tables

    def _build_prediction_table(self, new: Any) -> pd.DataFrame:
        """Return whichever of the conditional and marginal predictions the model supports."""
        predictions, errors = {}, []
        for name, marginal in (("prediction", False), ("marginal", True)):
            try:
                predictions[name] = self._predictor.predict(new, marginal)
            except InputError as error:
                errors.append(error)
        if not predictions:
            raise errors[0]
        return display.concatenate_with_keys_as_column_names(predictions)

    def plot(self) -> Figure:
        """Plot the estimates with their intervals, the effects or states, and the residuals."""
        estimates, tables = (
            self.get_parameters_with_intervals(),
            self.build_effect_and_per_row_tables(),
        )
        return plots.build_figure_from_sections(
            plots.build_intervals_section(estimates, self.status),
            plots.build_states_or_effects_section(tables),
            plots.build_residuals_section(tables),
        )

    def get_parameters_with_intervals(self) -> pd.DataFrame:
        """Return `parameters` with its profile intervals, or else with Wald intervals."""
        if "lower" in self.parameters:
            return self.parameters.assign(interval="profile")
        return self.parameters.merge(self.confint(method="wald")).assign(interval="Wald")

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `latentmc fit --json`, with None for non-finite numbers."""
        fields = {key: getattr(self, key) for key in JSON_ATTRIBUTE_NAMES.split()} | {
            "status": self.status.value,
            "algorithm": str(self.settings.algorithm),
            "parameters": self.parameters.to_dict("records"),
            "covariance": self.covariance.to_numpy().tolist(),
        }
        if self.test is not None:
            fields["test"] = dict(self.test.items())
        # `parse_constant` receives NaN and ±Infinity; finite floats round-trip exactly.
        return json.loads(json.dumps(fields), parse_constant=lambda constant: None)

    def __repr__(self) -> str:
        return display.format_result_as_text(self)

    def _repr_html_(self) -> str:
        return display.format_result_as_html(self)
