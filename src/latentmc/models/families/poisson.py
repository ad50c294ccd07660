"""y ~ Poisson(exp η).

η is measured from log size, with size = max(y, 1), which avoids cancellation in a large count's log
density: value = y·η − size·(exp η − 1).
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from scipy.special import gammaincc, gammaln

from latentmc.models.families.base import Family, Response, RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.elementary import fast_exp
from latentmc.numerics.kernels import kernel
from latentmc.settings.errors import InputError
lazy from latentmc.data.formula.frame import ModelFrame
lazy from latentmc.data.formula.syntax import SyntaxNode

MAX_SIMULATED_ETA = 30


@kernel
def _fill_poisson_loglik_slope_curvature(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    for i in range(count):
        mean = size[i] * fast_exp(eta[i])
        value[i] = y[i] * eta[i] - (mean - size[i])
        slope[i] = y[i] - mean
        curvature[i] = mean


class PoissonFamily(Family):
    extreme_response_label: ClassVar[str] = "zero counts"

    @property
    def row_terms(self) -> RowTermsKernel:
        return _fill_poisson_loglik_slope_curvature

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        size = np.maximum(y, 1)
        constant = y * np.log(size) - size - gammaln(y + 1)
        return Response(self, y, size, offset - np.log(size), constant)

    def read(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> tuple[Array, Array]:
        _, trials = super().read(frame, parts)
        return self.counts(frame, parts[0]), trials

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return rng.poisson(exponentiate_eta_or_raise(eta)).astype(float)

    def mean(self, eta: Array, parameters: Array) -> Array:
        return np.exp(eta)

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array:
        return gammaincc(y + 1, np.exp(eta))


def exponentiate_eta_or_raise(eta: Array) -> Array:
    if eta.max() > MAX_SIMULATED_ETA:
        raise InputError("gives counts too large to simulate")
    return np.exp(eta)
