"""The `laplace` estimator against an independent implementation of the approximation."""

import numpy as np
import pytest
from scipy import optimize
from scipy.special import expit

import latentmc
from support import simulate_grouped_data


def test_laplace_fit_matches_direct_maximisation_of_approximation(rng):
    """The reference finds modes by fixed-point iteration and maximises with Nelder-Mead."""
    data = simulate_grouped_data(rng, groups=60, size=3, sd=2)

    def compute_deviance(theta):
        eta, u = theta[0] + theta[1] * data["x"].to_numpy().reshape(60, 3), np.zeros((60, 1))
        y, precision = data["y"].to_numpy().reshape(60, 3), theta[2] ** -2
        for _ in range(200):
            p = expit(eta + u)
            u += ((y - p).sum(axis=1, keepdims=True) - precision * u) / (0.75 + precision)
        conditional_loglik = (y * (eta + u) - np.logaddexp(0, eta + u)).sum()
        curvatures = (p * (1 - p)).sum(axis=1)
        return (
            -2 * conditional_loglik
            + precision * (u**2).sum()
            + np.log1p(curvatures / precision).sum()
        )

    expected = optimize.minimize(compute_deviance, [0, 0, 1.5], method="Nelder-Mead", tol=1e-7)
    result = latentmc.fit(data, "y ~ x + (1|g)", family="bernoulli", algorithm="laplace")
    assert result.parameters["estimate"].to_numpy() == pytest.approx(expected.x, abs=1e-3)
    assert (result.loglik, "Laplace" in result.reason) == (pytest.approx(-expected.fun / 2), True)
