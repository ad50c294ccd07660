"""Stochastic volatility (Taylor, 1982): a return is sigma·exp(u/2)·ε, with u a stationary AR(1).

This is the latent Gaussian model with η = log sigma² + u and `LogVarianceFamily`.
"""

import math

import numpy as np
from scipy.linalg import solve_banded

from latentmc.models.base import Problem
from latentmc.models.families.base import Family, Response, RowTermsKernel
from latentmc.models.mixed.block_structure import BlockStructure
from latentmc.models.mixed.covariance import CovarianceTerm
from latentmc.models.mixed.fixed import FixedEffectsBasis
from latentmc.models.mixed.parameter_space import MixedParameterSpace
from latentmc.models.mixed.problem import LatentGaussianProblem
from latentmc.models.mixed.structured import AR1Term
from latentmc.models.one_column import SeriesIndex, TimeSeriesModel
from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI, fast_exp
from latentmc.numerics.kernels import kernel
from latentmc.settings.errors import InputError
lazy from latentmc.data.table import DataTable


@kernel
def _compute_log_variance_row_terms(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    for i in range(count):
        ratio = 0.5 * y[i] * fast_exp(-eta[i])
        value[i] = -0.5 * eta[i] - ratio
        slope[i] = ratio - 0.5
        curvature[i] = ratio


class LogVarianceFamily(Family):
    """A return r ~ N(0, exp η). A row's y is r²: value = −½·η − ½·y·exp(−η)."""

    @property
    def row_terms(self) -> RowTermsKernel:
        return _compute_log_variance_row_terms

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        return Response(self, y**2, trials, offset, np.full(len(y), -LOG_SQRT_2PI))

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return np.exp(eta / 2) * rng.standard_normal(len(eta))

    def compute_initial_linear_predictor(self, response: Response) -> Array:
        return np.full(len(response.y), math.log(response.y.mean()))


class VolatilityModel(TimeSeriesModel):
    """Stochastic volatility for a series of returns, which are neither centred nor scaled."""

    @property
    def names(self) -> tuple[str, ...]:
        return ("sigma", "phi", "sd_innov")

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> Array:
        problem = self.given(np.ones(n))
        eta = problem.simulate_linear_predictors(problem.to_working_allowing_boundary(truth), rng)
        return problem.family.simulate(eta, np.ones(n), np.empty(0), rng)

    def read(self, table: DataTable) -> Problem:
        problem = super().read(table)
        if zero_count := int((table.get_numeric_values(self.response) == 0).sum()):
            table.notes.append(
                f"returns of exactly 0: {zero_count:,}. They make the likelihood unbounded as the "
                "variance grows, so any maximum is a local one"
            )
        return problem

    def given(self, data: Array, series: SeriesIndex | None = None) -> VolatilityProblem:
        series, observed = series or SeriesIndex.from_single_series(len(data)), ~np.isnan(data)
        times, codes, ones = (
            series.one_based_times_within_series[observed],
            series.codes[observed],
            np.ones(observed.sum()),
        )
        terms: list[CovarianceTerm] = [AR1Term("the volatility", times, codes, series.names)]
        response = LogVarianceFamily().response(data[observed], ones, 0 * ones)
        return VolatilityProblem(
            response, FixedEffectsBasis({"sigma": ones}, len(ones)), terms, BlockStructure(terms)
        )


class VolatilityProblem(LatentGaussianProblem):
    """A latent Gaussian problem whose only coefficient is log σ²."""

    def natural(self, theta: Array) -> Array:
        values = super().natural(theta)
        return np.append(math.exp(values[0] / 2), values[1:])

    def _assemble_working(self, term_thetas: list[Array], values: Array) -> Array:
        if not values[0] > 0:
            raise InputError("sigma must be positive")
        values = np.append(2 * math.log(values[0]), values[1:])
        return super()._assemble_working(term_thetas, values)

    @property
    def space(self) -> VolatilityParameterSpace:
        return VolatilityParameterSpace(self, self.regression)


class VolatilityParameterSpace(MixedParameterSpace):
    @property
    def wald_testable_mask(self) -> Array:
        return np.zeros(len(self.names), dtype=bool)

    @property
    def natural_bounds(self) -> Array:
        return np.vstack([(0, np.inf), super().natural_bounds[1:]])

    @property
    def unbounded_warning_or_empty(self) -> str:
        if not (zero_count := (self.regression.response.y == 0).sum()):
            return ""
        return (
            f"returns of exactly 0 ({zero_count:,} of them) make the likelihood unbounded as the "
            "variance grows; mark days without trading as missing, or subtract the mean return"
        )

    def describe_degeneracy(self, theta: Array) -> str:
        """Return the warning if zero returns make the likelihood diverge from `theta`.

        A zero return has the density exp(−η/2), whose mean grows without bound in var η.
        Integrating out the zeros' states leaves the factor exp(V/8), where V is the variance of
        their sum given the other states. The other n returns lose at most n·log sd. So if
        V/4 > n the likelihood increases in sd without bound, and has no maximum there.
        """
        is_zero = self.regression.response.y[self.problem.block_structure.row_order] == 0
        if not is_zero.any():
            return ""
        term = self.problem.terms[0]
        assert isinstance(term, AR1Term)
        rho, q = term.compute_rhos_and_innovation_variances(theta[2])
        diagonal = 1 / q + np.roll(rho**2 / q, -1)
        # V = sd²·1ᵀQ⁻¹1, where Q is the prior's precision among the zeros, which are in time order.
        coupling = np.where(np.roll(is_zero, 1), -rho / q, 0)[is_zero]
        bands = np.array([coupling, diagonal[is_zero], np.roll(coupling, -1)])
        variance = theta[1] ** 2 * solve_banded((1, 1), bands, np.ones(is_zero.sum())).sum()
        return self.unbounded_warning_or_empty if variance / 4 >= (~is_zero).sum() else ""
