"""y ~ N(η, sd_resid²). A row's `size` is its precision: value = −½·size·(y − η)²."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.special import ndtr

from latentmc.models.families.base import Family, Response, RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI
from latentmc.numerics.kernels import kernel


@kernel
def _fill_gaussian_loglik_slope_curvature(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    for i in range(count):
        residual = y[i] - eta[i]
        value[i] = -0.5 * size[i] * residual * residual
        slope[i] = size[i] * residual
        curvature[i] = size[i]


class GaussianFamily(Family):
    # The start is relative to the sd of the pooled fit's residuals, and is half their variance.
    parameters: ClassVar[dict[str, float]] = {"sd_resid": math.exp(-0.35)}
    is_gaussian: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = False

    @property
    def row_terms(self) -> RowTermsKernel:
        return _fill_gaussian_loglik_slope_curvature

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        return Response(self, y, trials, offset, np.full(len(y), -LOG_SQRT_2PI))

    def at(self, response: Response, log_parameters: Array) -> Response:
        precision = np.full(len(response.y), math.exp(-2 * log_parameters[0]))
        return replace(response, size=precision, constant=response.constant - log_parameters[0])

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return rng.normal(eta, parameters[0])

    def mean(self, eta: Array, parameters: Array) -> Array:
        return eta

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array:
        return ndtr((y - eta) / parameters[0])

    def compute_initial_linear_predictor(self, response: Response) -> Array:
        return response.y

    def has_confounded_row_effects(self, trials: Array) -> bool:
        return True
