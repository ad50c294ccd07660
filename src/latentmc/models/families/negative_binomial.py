"""Counts with mean μ = exp η and variance μ + μ²/k, where k is the `dispersion`.

    p(y) = Γ(y + k) / (Γ(k)·y!) · qʸ·(1 − q)ᵏ,   logit q = η − log k

This is the logistic kernel with y successes in y + k trials. The limit as k → ∞ is Poisson.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.special import betainc, betaln, expit

from latentmc.models.families.base import Response, RowTermsKernel
from latentmc.models.families.binomial import fill_logit_loglik_slope_curvature
from latentmc.models.families.poisson import PoissonFamily, exponentiate_eta_or_raise
from latentmc.numerics import Array


class NegativeBinomialFamily(PoissonFamily):
    parameters: ClassVar[dict[str, float]] = {"dispersion": 2.0}
    infinite_limit_message: ClassVar[str] = (
        "dispersion is estimated at infinity, as for Poisson counts"
    )

    @property
    def row_terms(self) -> RowTermsKernel:
        return fill_logit_loglik_slope_curvature

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        return Response(self, y, trials, offset, np.zeros(len(y)))

    def at(self, response: Response, log_parameters: Array) -> Response:
        y, k = response.y, np.exp(log_parameters[0])
        constant = -betaln(y + 1, k) - np.log(y + k)
        return replace(
            response, size=y + k, offset=response.offset - log_parameters[0], constant=constant
        )

    def compute_initial_linear_predictor(self, response: Response) -> Array:
        return np.log(response.y + 0.5)

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return rng.poisson(
            rng.gamma(parameters[0], exponentiate_eta_or_raise(eta) / parameters[0])
        ).astype(float)

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array:
        return np.where(
            y < 0, 0, betainc(parameters[0], y.clip(0) + 1, expit(np.log(parameters[0]) - eta))
        )
