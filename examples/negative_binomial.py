"""A response family in one file: counts with variance mean + mean² / dispersion."""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln

from latentmc.models.families.base import Family, Response
from latentmc.numerics.kernels import kernel


@kernel
def row_terms(count, y, size, eta, value, slope, curvature):
    """Fill `value`, `slope` and `curvature` for `count` rows. `size` holds the dispersion."""
    for i in range(count):
        log_total = np.logaddexp(np.log(size[i]), eta[i])
        fraction = np.exp(eta[i] - log_total)
        value[i] = y[i] * eta[i] - (y[i] + size[i]) * log_total
        slope[i] = y[i] - (y[i] + size[i]) * fraction
        curvature[i] = (y[i] + size[i]) * fraction * (1 - fraction)


class NegativeBinomial(Family):
    parameters = {"dispersion": 1.0}  # name -> start value

    @property
    def row_terms(self):
        return row_terms

    def read(self, frame, parts):
        _, trials = super().read(frame, parts)
        return self.counts(frame, parts[0]), trials

    def response(self, y, trials, offset):
        return Response(self, y, trials, offset, constant=-gammaln(y + 1))

    def at(self, response, log_parameters):
        y, k = response.y, np.exp(log_parameters[0])
        constant = response.constant + gammaln(y + k) - gammaln(k) + k * log_parameters[0]
        return replace(response, size=np.full(len(y), k), constant=constant)

    def mean(self, eta, parameters):
        return np.exp(eta)

    def simulate(self, eta, trials, parameters, rng):
        (k,) = parameters
        return rng.negative_binomial(k, k / (k + np.exp(eta))).astype(float)
