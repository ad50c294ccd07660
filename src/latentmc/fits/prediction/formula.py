"""Predictions for formula models. Unknown effects are integrated out as a normal term of η."""

from typing import Any, cast

import numpy as np
import pandas as pd

from latentmc.data.formula.frame import ModelFrame, PredictionFrame
from latentmc.data.formula.matrix import build_model_matrix_columns
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.formula.terms import (
    StructuredTermSpec,
    list_grouping_variables,
    list_non_grouping_variables,
    list_referenced_columns,
    parse_formula,
)
from latentmc.data.table import DataTable
from latentmc.data.vector import convert_to_int_if_integral
from latentmc.fits.posterior import draw_latent_from_posterior
from latentmc.fits.prediction.base import RowPredictor, simulate_uniform_rank_residuals
from latentmc.models.mixed.covariance import CovarianceTerm, GroupedTerm
from latentmc.models.mixed.design import (
    DesignMatrices,
    encode_interaction_codes_and_labels,
    read_ar1_times_and_date_flag,
)
from latentmc.models.mixed.glm import GLMProblem
from latentmc.models.mixed.model import MixedModel
from latentmc.models.mixed.problem import LatentGaussianProblem
from latentmc.models.mixed.simulation import build_response_columns
from latentmc.models.mixed.structured import AR1Term, SpatialTerm
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

# A trapezoid rule for the normal distribution. The spacing is small on the scale of the link, and
# the range covers the exponential tilt of a log link.
MAX_NODE_SPACING_SD, MAX_NODE_SPACING_ETA, QUADRATURE_HALF_WIDTH_SD = 0.7, 0.8, 6.5


class FormulaPredictor(RowPredictor[MixedModel, LatentGaussianProblem | GLMProblem]):
    @property
    def design(self) -> DesignMatrices:
        assert self.problem.regression.design is not None
        return self.problem.regression.design

    def predict(self, new: Any, marginal: bool) -> pd.Series | pd.DataFrame:
        frame = (
            self.design.frame
            if new is None
            else self._build_model_frame_for_new_data(new, marginal)
        )
        regression = self.problem.regression
        columns, row_count = (
            build_model_matrix_columns(frame.right_hand_side.fixed, frame),
            len(frame.table),
        )
        eta, variance = (
            sum(map(frame.get_numeric_values, frame.right_hand_side.offsets), np.zeros(row_count)),
            np.zeros(row_count),
        )
        for name, beta in zip(
            regression.basis.names, regression.compute_natural_coefficients(self.theta), strict=True
        ):
            eta += beta * columns[name]
        start = 0
        for term in self.design.terms:
            stop = start + len(term.levels) * term.dimension
            effects = None if marginal else self.get_effects()["mean"].to_numpy()[start:stop]
            if isinstance(term, GroupedTerm):
                mean, term_variance = self._compute_grouped_eta_mean_and_variance(
                    term, frame, effects
                )
            else:
                mean, term_variance = self._compute_structured_eta_mean_and_variance(
                    term, frame, effects
                )
            eta, variance, start = eta + mean, variance + term_variance, stop
        means, index = (
            self._integrate_mean_over_normal_eta(eta, np.sqrt(variance)),
            np.flatnonzero(frame.table.row_mask),
        )
        predictions = (
            pd.Series(means, index)
            if means.ndim == 1
            else pd.DataFrame(means, index, list(self.problem.family.levels))  # type: ignore[attr-defined]
        )
        return predictions if new is None else predictions.reindex(range(len(frame.table.row_mask)))

    def _build_model_frame_for_new_data(self, new: Any, marginal: bool) -> ModelFrame:
        rhs = self.design.frame.right_hand_side
        variables = [*list_non_grouping_variables(rhs._replace(structured=[]))]
        table = DataTable.from_source(new, list_referenced_columns(variables), check_totals=False)
        effect_variables = (
            [] if marginal else [*list_non_grouping_variables(rhs), *list_grouping_variables(rhs)]
        )
        if missing := [
            name for name in list_referenced_columns(effect_variables) if not table.has_column(name)
        ]:
            raise InputError(
                f"has no column '{missing[0]}'; without it, ask for marginal predictions, which "
                "average over the effects"
            )
        return PredictionFrame(self.design.frame, table, [*variables, *effect_variables])

    def _compute_grouped_eta_mean_and_variance(
        self, term: GroupedTerm, frame: ModelFrame, effects: Array | None
    ) -> tuple[Any, Array]:
        """Return the mean and variance of `term` in η. A new level has its prior moments."""
        assert isinstance(self.problem, LatentGaussianProblem)
        factors = cast(tuple[SyntaxNode, ...], self.design.formula_terms[term])
        columns = [
            column
            for random in frame.right_hand_side.random
            if random.factors == factors
            for column in build_model_matrix_columns(random.effects, frame).values()
        ]
        z, parameters = np.column_stack(columns), self.problem.get_term_parameters(term, self.theta)
        variance = (
            (z @ term.compute_reported_covariance_root(parameters, self.problem.response_scale))
            ** 2
        ).sum(axis=1)
        if effects is None:
            return 0, variance
        codes, labels = encode_interaction_codes_and_labels(factors, frame)
        indices = pd.Index(term.levels).get_indexer(labels)[codes]
        mean = (z * effects.reshape(-1, term.dimension)[indices]).sum(axis=1)
        return np.where(indices < 0, 0, mean), np.where(indices < 0, variance, 0)

    def _compute_structured_eta_mean_and_variance(
        self, term: CovarianceTerm, frame: ModelFrame, effects: Array | None
    ) -> tuple[Any, Any]:
        assert isinstance(self.problem, LatentGaussianProblem)
        spec = cast(StructuredTermSpec, self.design.formula_terms[term])
        parameters = self.problem.get_term_parameters(term, self.theta)
        variance = (self.problem.response_scale * parameters[0]) ** 2
        if effects is None:
            return 0, variance
        if isinstance(term, AR1Term):
            series, labels = encode_interaction_codes_and_labels(spec.series, frame)
            series = term.series_names.get_indexer(labels)[series] if spec.series else series
            mean, variance_fraction = term.predict_mean_and_variance_fraction(
                parameters, effects, series, read_ar1_times_and_date_flag(spec, frame)[0]
            )
        else:
            assert isinstance(term, SpatialTerm)
            sites = np.column_stack([*map(frame.get_numeric_values, spec.positions)])
            mean, variance_fraction = term.predict_mean_and_variance_fraction(
                parameters, effects, sites
            )
        return mean, variance_fraction * variance

    def _integrate_mean_over_normal_eta(self, eta: Array, eta_sd: Array) -> Array:
        family, parameters = (
            self.problem.family,
            self.problem.regression.compute_natural_family_parameters(self.theta),
        )
        if family.is_gaussian or not eta_sd.any():
            return family.mean(eta, parameters)
        step = min(MAX_NODE_SPACING_SD, MAX_NODE_SPACING_ETA / eta_sd.max())
        nodes = np.arange(
            -QUADRATURE_HALF_WIDTH_SD,
            QUADRATURE_HALF_WIDTH_SD + min(eta_sd.max(), QUADRATURE_HALF_WIDTH_SD),
            step,
        )
        weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
        terms = (
            w * family.mean(eta + x * eta_sd, parameters)
            for x, w in zip(nodes, weights, strict=True)
        )
        return sum(terms, np.zeros(1))

    def compute_uniform_quantile_residuals(self, rng: np.random.Generator) -> pd.Series:
        problem, design, family = self.problem, self.design, self.problem.family
        eta = design.offset + problem.regression.compute_predictor_without_effects_or_offset(
            self.theta
        )
        if isinstance(problem, LatentGaussianProblem):
            eta += problem.compute_random_predictor(
                draw_latent_from_posterior(problem, self.theta, rng)
            )
        arguments = (
            eta,
            design.trials,
            problem.regression.compute_natural_family_parameters(self.theta),
        )
        if (quantiles := family.compute_cdf(design.y, *arguments)) is None:
            quantiles = simulate_uniform_rank_residuals(
                design.y, lambda: family.simulate(*arguments, rng), rng
            )
        elif family.is_discrete:
            quantiles -= rng.random(len(eta)) * (
                quantiles - family.compute_cdf(design.y - 1, *arguments)
            )
        return pd.Series(quantiles, np.flatnonzero(self.table.row_mask))

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        problem, design, formula = self.problem, self.design, parse_formula(self.model.formula)
        eta = design.offset + problem.simulate_linear_predictors(self.theta, rng)
        family_values = problem.regression.compute_natural_family_parameters(self.theta)
        y = problem.family.simulate(eta, design.trials, family_values, rng)
        rhs = design.frame.right_hand_side
        names = list_referenced_columns(
            [*list_non_grouping_variables(rhs), *list_grouping_variables(rhs)]
        )
        columns = {name: self.table.to_pandas_values(name) for name in names}
        labels = problem.family.to_response_column(y)
        response = build_response_columns(formula, labels, design.trials, self.model.weights)
        columns |= {name: convert_to_int_if_integral(column) for name, column in response.items()}
        return pd.DataFrame(columns, index=np.flatnonzero(self.table.row_mask))
