"""The time column of ar1() in any unit, against the closed-form Gaussian likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from latentmc import fit

TIME_UNITS = {  # unit: (map from step index to time, steps per time unit of phi)
    "days": (lambda k: np.datetime64("2021-03-01") + k, 1),
    "days as text": (lambda k: (np.datetime64("2021-03-01") + k).astype(str), 1),
    "weeks": (lambda k: np.datetime64("2021-03-01") + 7 * k, 1 / 7),
    "hours": (lambda k: np.datetime64("2021-03-01T00", "s") + 3600 * k, 1),
    "epoch seconds": (lambda k: 1_614_556_800 + 86_400 * k, 1 / 86_400),
    "epoch nanoseconds": (lambda k: (1_614_556_800 + 86_400 * k) * 10**9, 1),
}


def fit_ar1(data):
    """Return the estimate of phi and the maximised log-likelihood."""
    result = fit(data, "y ~ ar1(t|g)", family="gaussian")
    return result.parameters.set_index("name")["estimate"]["phi"], result.loglik


def simulate_ar1_with_exact_fit(rng, phi, steps):
    """Return 12 noisy AR(1) series, and the exact likelihood's optimum in (mean, ρ, two SDs)."""
    lags = np.abs(steps[:, None] - steps)

    def compute_covariance(rho, sd, noise_sd):
        return sd**2 * rho**lags + noise_sd**2 * np.eye(len(steps))

    y = rng.multivariate_normal(np.zeros(len(steps)), compute_covariance(phi, 1.5, 0.7), 12)
    optimum = optimize.minimize(
        lambda p: -stats.multivariate_normal(cov=compute_covariance(*p[1:])).logpdf(y - p[0]).sum(),
        [0, phi, 1.5, 0.7],
        bounds=[(-5, 5), sorted([0.01 * phi, 0.999 * np.sign(phi)]), (0.1, 9), (0.05, 9)],
    )
    return pd.DataFrame({"y": y.ravel(), "g": np.arange(12).repeat(len(steps))}), optimum


@pytest.mark.parametrize("phi", [0.8, -0.8])
@pytest.mark.parametrize("unit", TIME_UNITS)
def test_ar1_mle_is_invariant_to_time_unit(unit, phi, rng):
    steps = np.delete(np.arange(40), [4, 5, 17])
    data, optimum = simulate_ar1_with_exact_fit(rng, phi, steps)
    to_times, steps_per_unit = TIME_UNITS[unit]
    phi_estimate, loglik = fit_ar1(data.assign(t=to_times(np.tile(steps, 12))))
    assert loglik == pytest.approx(-optimum.fun, abs=1e-3)
    phi_per_step = np.sign(phi_estimate) * abs(phi_estimate) ** (1 / steps_per_unit)
    assert phi_per_step == pytest.approx(optimum.x[1], abs=1e-3)


def test_ar1_fit_at_irregular_seconds_matches_closed_form(rng):
    seconds = np.cumsum(rng.integers(1_000_000, 3_000_000, 40))
    data, optimum = simulate_ar1_with_exact_fit(rng, 0.9, seconds / 2e6)
    phi_estimate, loglik = fit_ar1(data.assign(t=np.tile(seconds, 12)))
    assert loglik == pytest.approx(-optimum.fun, abs=1e-3)
    assert phi_estimate**2e6 == pytest.approx(optimum.x[1], abs=1e-3)


@pytest.mark.parametrize("options", [{"freq": "MS"}, {"freq": "YS"}, {"tz": "Europe/Berlin"}])
def test_ar1_recovers_negative_phi_with_unequal_calendar_steps(options, rng):
    data, optimum = simulate_ar1_with_exact_fit(rng, -0.8, np.arange(40))
    times = pd.date_range("1981-03-01", periods=40, **options)
    phi_estimate, loglik = fit_ar1(data.assign(t=times.append([times] * 11)))
    # The tolerance allows for unequal month lengths, which the closed form ignores.
    assert (phi_estimate < 0, loglik) == (True, pytest.approx(-optimum.fun, abs=3))
