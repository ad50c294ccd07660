"""Theoretical moments and `plan_draws`, against reference values and measured errors."""

import math

import numpy as np
import pytest
from scipy import special, stats

from latentmc import InputError
from latentmc.estimators import ALGORITHMS
from latentmc.estimators.em.maximisation import AutoMaximisation
from latentmc.models import MODELS
from latentmc.pipeline.tables import measures
from latentmc.pipeline.tables.results import filter_rows
from latentmc.theory.budget import plan_draws
from latentmc.theory.moments import compute_expected_moments_per_observation, compute_weight_moments
from reference.user_models import RandomIntercept
from support import SHIPPED_SETTINGS, build_study

GAUSSIAN = {"name": "gaussian", "rho": 0.9}


def test_mixture_expected_moments_match_reference_values():
    model = MODELS.build({"name": "normal_mixture", "sd": 1})
    actual = compute_expected_moments_per_observation(
        model, np.array([0.5, 0.2, 2.2]), np.array([0.4, 0, 2])
    )
    assert actual.log_t == pytest.approx(0.070661, abs=1e-6)
    assert actual.kl_divergence == pytest.approx(0.036111, abs=1e-6)


def test_equation_20_matches_gaussian_closed_form(rng):
    model = MODELS.build(GAUSSIAN)
    problem = model.given(rng.standard_normal(120))
    gamma = compute_weight_moments(problem, np.array([-0.1]), np.zeros(1)).compute_exact_gamma()
    assert np.exp(gamma.compute_log_absolute_diagonal()[0]) == pytest.approx(
        model.compute_monte_carlo_variance(120, -0.1)
    )


@pytest.mark.parametrize(
    ("rho", "n", "offset"), [(0.9, 30, -0.1), (0.9, 256, -0.1), (0.6, 99, 0.3)]
)
def test_planned_draws_are_within_factor_of_two_of_required_draws(rho, n, offset, rng):
    options = {"name": "gaussian", "rho": rho}
    s = plan_draws(options, {"theta": 0}, {"theta": offset}, n, accuracy=0.02)["theta"]
    problem, mcml = MODELS.build(options).given(rng.standard_normal(n)), ALGORITHMS.build("mcml")

    def measure_accuracy(draws):
        errors = [mcml.fit(problem, np.array([offset]), draws, rng).theta[0] for _ in range(1500)]
        return measures.estimate_median(np.abs(errors) * np.sqrt(n)).value

    assert measure_accuracy(round(s / 2)) > 0.02 > measure_accuracy(2 * s)


def test_unreliable_fit_reports_required_draws(rng):
    problem = MODELS.build(GAUSSIAN).given(rng.standard_normal(120))
    fit = ALGORITHMS.build("mcml").fit(problem, np.array([-0.1]), 1000, rng)
    assert fit.status == "unreliable"
    assert "takes about 3.6e6 draws" in fit.reason


@pytest.mark.slow
def test_biased_m_step_changes_claim_verdict_to_differs(tmp_path, monkeypatch, seed):
    def compute_verdicts(directory_name):
        tables = ["sem_law", "efficiency"]
        shipped = SHIPPED_SETTINGS["studies"]["sem"]
        # Omit the grids with s = 256, which dominate the run time.
        settings = shipped | {"grid": [grid for grid in shipped["grid"] if grid["s"] != [256]]}
        results = build_study(settings, tmp_path / directory_name, seed, tables, ["sem"])
        return filter_rows(results.load_table("claims"), relation="equals")["verdict"].tolist()

    assert "differs" not in compute_verdicts("unbiased")
    step = AutoMaximisation.step
    monkeypatch.setattr(AutoMaximisation, "step", lambda self, run: 0.9 * step(self, run))
    assert "differs" in compute_verdicts("biased")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("key", ["theta", "phi", "n", "accuracy"])
def test_plan_draws_rejects_non_finite_argument(key, value):
    arguments = {"theta": {"theta": 0}, "phi": {"theta": -0.1}, "n": 100}
    arguments[key] = {"theta": value} if key in ("theta", "phi") else value
    with pytest.raises(InputError, match="finite"):
        plan_draws({"name": "gaussian", "rho": 0.9}, **arguments)


def compute_grid_moments(log_joint, phi, theta):
    """Evaluate equation 13 from `log_joint`, of shape (independent blocks, evenly spaced z)."""

    def log_conditional(values):
        log_densities = log_joint(values)
        return log_densities - special.logsumexp(log_densities, axis=1, keepdims=True)

    p, q = log_conditional(theta), log_conditional(phi)
    steps = 1e-5 * np.eye(len(theta))
    scores = np.array([log_conditional(theta + h) - log_conditional(theta - h) for h in steps])
    scores /= 2e-5
    log_t = special.logsumexp(2 * p - q, axis=1, keepdims=True)
    tilted = np.exp(2 * p - q - log_t)
    b = (scores * tilted).sum(axis=2)
    return {
        "log_t": log_t.sum(),
        "kl_divergence": (np.exp(p) * (p - q)).sum(),
        "b": b.sum(axis=1),
        "C": np.einsum("ibk,jbk,bk->ij", scores, scores, tilted) - b @ b.T,
        "missing_information": np.einsum("ibk,jbk,bk->ij", scores, scores, np.exp(p)),
    }


def assert_moments_match_grid(problem, log_joint, phi, theta):
    actual = compute_weight_moments(problem, problem.working(phi), problem.working(theta))
    for name, expected in compute_grid_moments(log_joint, phi, theta).items():
        np.testing.assert_allclose(
            getattr(actual, name), expected, atol=0.01 * np.abs(expected).max()
        )


def test_logit_normal_moments_match_grid(rng):
    model, theta = MODELS.build({"name": "logit_normal", "size": 4}), np.array([2, 1.3])
    n, y = model.simulate(theta, 12, rng)
    z, x = np.linspace(-25, 25, 2001), np.arange(1, 5)[:, None] / 4
    signs = 2 * y.reshape(n, 4, 1) - 1

    def log_joint(values):
        block_logliks = special.log_expit(signs * (values[0] * x + z)).sum(axis=1)
        return block_logliks + stats.norm.logpdf(z, scale=values[1])

    problem = model.given((n, y))
    assert_moments_match_grid(problem, log_joint, np.array([2.6, 1.2]), theta)
    with pytest.raises(FloatingPointError, match="infinite variance"):
        compute_weight_moments(problem, problem.working(np.array([2, 0.8])), problem.working(theta))


def test_volatility_moments_match_grid():
    y, z = np.array([0.4, -2.1, 1.3]), np.linspace(-9, 9, 61)
    h = np.array(np.meshgrid(z, z, z)).reshape(3, -1)

    def log_joint(values):
        sigma, phi, sd = values
        log_densities = stats.norm.logpdf(y[:, None], scale=sigma * np.exp(h / 2)).sum(axis=0)
        log_densities += stats.norm.logpdf(h[0], scale=sd / math.sqrt(1 - phi**2))
        return (log_densities + stats.norm.logpdf(h[1:], phi * h[:-1], sd).sum(axis=0))[None]

    problem = MODELS.build("volatility").given(y)
    assert_moments_match_grid(
        problem, log_joint, np.array([1.2, 0.5, 1.1]), np.array([1, 0.6, 0.9])
    )


def test_plan_draws_for_user_model_matches_equivalent_gaussian_example():
    """Each group's effect is conditionally normal, so Γ equals that of the Gaussian example."""
    truth, n = {"mu": 1, "tau": 1, "sigma": math.sqrt(2)}, 200  # The EM rate for mu is 0.5.
    actual = plan_draws(RandomIntercept, truth, truth | {"mu": 1.2}, n)["mu"]
    gaussian, phi = {"name": "gaussian", "rho": math.sqrt(0.5)}, {"theta": 0.2 / math.sqrt(2)}
    assert actual == pytest.approx(plan_draws(gaussian, {"theta": 0}, phi, n)["theta"], rel=0.2)


def test_plan_draws_rejects_blocks_too_large_for_quadrature():
    values = dict.fromkeys(MODELS.build("salamander").names, 1)
    with pytest.raises(InputError, match="small enough for quadrature"):
        plan_draws("salamander", values, values, n=6)
