"""The grid filter, against independent dense filters, quadrature and closed forms."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from filter_support import build_problem, evaluate_filter, normal_logpdf, simulate_ar1, smooth_ar1
from scipy import special, stats

from latentmc import InputError, fit
from latentmc.estimators.reference import find_reference_fit
from latentmc.likelihood.filter import GridFilterIntegrator
from latentmc.models import MODELS
from latentmc.numerics.grid_filter import chain
from reference.likelihoods import (
    assert_matches_mle,
    find_local_mle,
    log_response_density,
    make_ar1_loglik,
    make_normal_grid,
    sum_by_group,
)
from support import FIXTURES, ROOT, get_shared_path, simulate_problem

NEGATIVE_BINOMIAL = f"{ROOT}/examples/negative_binomial.py:NegativeBinomial"


@pytest.mark.parametrize("name", ["sp500", "dax", "crash"])
def test_volatility_fit_of_returns_matches_stored_reference(name):
    directory, reference_file = (
        ("cases", "cases.json") if name == "crash" else ("data", "../reference/fits.json")
    )
    reference = json.loads(get_shared_path(f"{directory}/{reference_file}").read_text())[name]
    result = fit(get_shared_path(f"{directory}/{name}.csv"), model="volatility")
    parameters = result.parameters
    assert (result.status, result.draws) == ("ok", 0)
    errors = (parameters["estimate"] - list(reference["estimate"].values())).abs()
    assert (errors < 0.02 * parameters["se"]).all()
    assert result.loglik == pytest.approx(reference["loglik"], abs=2e-3)
    assert any("exactly 0" in note for note in result.notes) or name != "dax"


@pytest.mark.parametrize(
    ("family", "mean", "phi", "sd"),
    [
        ("bernoulli", 0, 0.9, 8),  # far wider than Laplace's approximation
        ("bernoulli", 1, 0.995, 6),  # also with a transition SD below the grid step
        ("bernoulli", 0, 0, 8),
        ("poisson", -2, -0.99, 3),
        ("poisson", 0, 0.999, 1),
        ("poisson", 7, 0.8, 0.4),  # narrow
    ],
)
def test_filter_matches_dense_smoother_with_missing_and_repeated_times(family, mean, phi, sd, rng):
    times = np.cumsum(rng.choice([1, 1, 1, 2, 3, 400], 60))
    time_indices = np.sort(np.append(np.arange(60), rng.integers(60, size=20)))
    eta = mean + simulate_ar1(rng, times[-1] + 1, phi, sd)[times][time_indices]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(size=80) < eta)
    y[[0, -1]] = [0, 1] if family == "bernoulli" else y[[0, -1]] + [0, 1]
    order = rng.permutation(80)
    problem = build_problem({"y": y[order], "t": times[time_indices][order]}, "y ~ ar1(t)", family)
    nodes = np.linspace(-7, 7, 801) * sd

    def compute_expected(theta):
        mean, phi, innovation_sd = problem.natural(theta)
        log_densities = sum_by_group(
            log_response_density(family, y[:, None], mean + nodes), time_indices
        )
        return smooth_ar1(log_densities, nodes, times, phi, innovation_sd / math.sqrt(1 - phi**2))

    evaluation = evaluate_filter(problem, [mean, phi, sd * math.sqrt(1 - phi**2)])
    expected_loglik, marginals = compute_expected(evaluation.theta)
    assert evaluation.value == pytest.approx(expected_loglik, abs=3e-3)
    np.testing.assert_allclose(evaluation.latent_mean, marginals @ nodes, atol=2e-3 * sd)
    np.testing.assert_allclose(
        evaluation.latent_sd**2, marginals @ nodes**2 - (marginals @ nodes) ** 2, rtol=0.01
    )
    numerical_gradient = [
        (compute_expected(evaluation.theta + delta)[0] - expected_loglik) / 1e-6
        for delta in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(evaluation.gradient, numerical_gradient, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_unit_phi_reduces_to_random_intercept_on_small_grid(sign, rng):
    t, g = np.tile(np.arange(4), 500), np.arange(500).repeat(4)
    signs = float(sign) ** t
    y = rng.poisson(np.exp(0.5 + signs * rng.normal(0, 1, 500)[g]))
    problem = build_problem({"y": y, "t": t, "g": g}, "y ~ ar1(t|g)", "poisson")
    theta = problem.working(np.array([0.5, 0, 1]))
    evaluation = evaluate_filter(problem, theta=[*theta[:2], sign * problem.upper[2]])
    nodes, log_weights = make_normal_grid(801)
    log_densities = log_response_density("poisson", y[:, None], 0.5 + signs[:, None] * nodes)
    expected = special.logsumexp(sum_by_group(log_densities, g) + log_weights, axis=1).sum()
    assert evaluation.value == pytest.approx(expected, abs=2e-3)
    assert 2 * evaluation.grid.half_width / evaluation.grid.step <= 64
    assert abs(evaluation.gradient[2]) < 2e-3  # because 1 − |phi| is 2·10⁻⁷

    zero_variance = evaluate_filter(problem, theta=[theta[0], 0, 1.0])
    assert zero_variance.value == pytest.approx(
        stats.poisson.logpmf(y, math.exp(0.5)).sum(), abs=1e-6
    )
    np.testing.assert_allclose(zero_variance.gradient[1:], 0, atol=1e-6)


def test_global_maximum_at_phi_of_minus_one_is_selected():
    """The first local maximum is at phi = 0.47, where the log-likelihood is lower by 1."""
    data = pd.read_csv(FIXTURES / "cases" / "alternating.csv")
    result = fit(data, "cbind(y, m - y) ~ x + ar1(t)", family="binomial")
    y, m, x, t = (data[[name]].to_numpy() for name in "ymxt")
    nodes, log_weights = make_normal_grid()

    def compute_loglik(v):
        log_densities = log_response_density(
            "binomial", y, v[0] + v[1] * x + v[2] * (-1.0) ** t * nodes, m
        )
        return special.logsumexp(log_densities.sum(axis=0) + log_weights)

    max_loglik = find_local_mle(compute_loglik, [0.5, 1, 0.4], [0.2] * 3)[2]
    assert (result.status, result.loglik) == ("boundary", pytest.approx(max_loglik, abs=1e-3))


def test_custom_family_with_dispersion_parameter_matches_quadrature(rng):
    eta = 2 + simulate_ar1(rng, 200, 0.9, 0.9)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
    result = fit({"y": y, "t": np.arange(200)}, "y ~ ar1(t)", family=NEGATIVE_BINOMIAL)

    def compute_loglik(values):
        def compute_log_density(v, u):
            return stats.nbinom.logpmf(
                y[:, None], values[3], 1 / (1 + np.exp(v[0] + u) / values[3])
            )

        return make_ar1_loglik(compute_log_density, np.arange(200))(values[:3])

    parameters = result.parameters
    # The log-likelihood is far from quadratic in the dispersion, so use small difference steps.
    mle, se, max_loglik = find_local_mle(
        compute_loglik, parameters["estimate"], parameters["se"] / 10
    )
    assert (result.status, result.loglik) == ("ok", pytest.approx(max_loglik, abs=1e-3))
    np.testing.assert_array_less((parameters["estimate"] - mle).abs() / se, 0.02)
    np.testing.assert_allclose(parameters["se"], se, rtol=0.05)
    assert list(result.effects) == ["term", "level", "effect", "mean", "sd"]


def test_large_count_fit_matches_likelihood_of_observed_states(rng):
    y = rng.poisson(np.exp(19.3 + simulate_ar1(rng, 200, 0.9, 0.3)))
    result = fit({"y": y, "t": np.arange(200)}, "y ~ ar1(t)", family="poisson")

    def compute_loglik(values):
        mean, phi, innovation_sd = values
        u = np.log(y) - mean
        initial_log_density = normal_logpdf(u[0], 0, innovation_sd / math.sqrt(1 - phi**2))
        log_transitions = normal_logpdf(u[1:], phi * u[:-1], innovation_sd)
        return initial_log_density + log_transitions.sum() - np.log(y).sum()

    assert_matches_mle(result, compute_loglik)
    problem, theta = result.problem, result.working.theta + 0.1
    numerical_gradient = [
        (compute_loglik(problem.natural(theta + h)) - compute_loglik(problem.natural(theta - h)))
        / 2e-5
        for h in 1e-5 * np.eye(3)
    ]
    np.testing.assert_allclose(
        evaluate_filter(problem, theta=theta).gradient, numerical_gradient, atol=1e-4, rtol=1e-5
    )


def test_narrow_grid_is_widened(rng):
    y, nodes = rng.integers(2, size=50), np.linspace(-40, 40, 401)
    problem = build_problem({"y": y, "t": np.arange(50)}, "y ~ ar1(t)", "bernoulli")
    log_densities = log_response_density("bernoulli", y[:, None], nodes)
    state_chain = (
        GridFilterIntegrator()
        .likelihood(problem)
        .state.build_chain(problem.working(np.array([0, 0.6, 4])))
    )
    loglik = state_chain.smooth_on_adaptive_grid(
        chain.FilterGrid(step=0.1, half_width=3)
    ).log_likelihood
    assert loglik == pytest.approx(
        smooth_ar1(log_densities, nodes, np.arange(50), 0.6, 5)[0], abs=2e-3
    )


@pytest.fixture
def binomial_fit(rng):
    """Five trials at each time, so that a large variance is well determined."""
    eta = simulate_ar1(rng, 150, 0.5, 7)
    y = rng.binomial(5, special.expit(eta))
    data = {"y": y, "f": 5 - y, "t": np.arange(150)}
    result = fit(data, "cbind(y, f) ~ ar1(t)", family="binomial")
    mean, phi, innovation_sd = result.parameters["estimate"]
    sd = innovation_sd / math.sqrt(1 - phi**2)
    nodes = np.linspace(-7, 7, 601) * sd
    log_densities = log_response_density("binomial", y[:, None], mean + nodes, 5)
    assert result.loglik == pytest.approx(
        smooth_ar1(log_densities, nodes, data["t"], phi, sd)[0], abs=1e-3
    )
    return data, result


def test_refinement_corrects_coarse_grid_or_reports_unreliable(binomial_fit, monkeypatch):
    data, expected = binomial_fit
    monkeypatch.setattr(chain, "MAX_EDGE_MASS", math.inf)
    monkeypatch.setattr(chain, "MAX_DISCRETISATION_ERROR", math.inf)
    monkeypatch.setattr(chain.FilterGrid.__new__, "__defaults__", (0.9, 12.0, 1.0))
    monkeypatch.setattr("latentmc.estimators.search.grid_refinement.MAX_GRID_REFINEMENTS", 7)
    refined = fit(data, "cbind(y, f) ~ ar1(t)", family="binomial")
    assert refined.status == "ok", refined
    assert refined.loglik == pytest.approx(expected.loglik, abs=5e-3), refined
    monkeypatch.setattr("latentmc.estimators.search.grid_refinement.MAX_GRID_REFINEMENTS", 1)
    truncated = fit(data, "cbind(y, f) ~ ar1(t)", family="binomial")
    assert (truncated.status, "too coarse" in truncated.reason) == ("unreliable", True)


@pytest.mark.parametrize("zeros", [slice(0, 300, 2), slice(100, 180), slice(15, 300)], ids=str)
def test_unbounded_likelihood_from_zero_returns_is_reported(zeros, rng):
    y = np.exp(simulate_ar1(rng, 300, 0.9, 1) / 2) * rng.normal(size=300)
    y[zeros] = 0
    result = fit({"y": y}, model="volatility")
    assert result.status == "unreliable"
    assert "exactly 0" in result.reason
    assert "unbounded" in result.reason


def test_degeneracy_from_zero_returns_is_detected_above_critical_sd(rng):
    y = rng.normal(size=40)
    y[[0, 7, 8, 9, 20, 39]] = 0
    problem, is_zero = MODELS.build("volatility").given(y), y == 0
    precision = np.linalg.inv(0.8 ** np.abs(np.subtract.outer(range(40), range(40))))
    critical_sd = math.sqrt(4 * 34 / np.linalg.inv(precision[np.ix_(is_zero, is_zero)]).sum())
    messages = [
        problem.space.describe_degeneracy(np.array([0, k * critical_sd, math.atanh(0.8)]))
        for k in (0.99, 1.01)
    ]
    assert [bool(message) for message in messages] == [False, True]


def test_reference_fit_uses_filter_and_agrees_with_importance_sampling(rng):
    problem, _ = simulate_problem("volatility", [1, 0.9, 0.6], 80, np.random.default_rng(2))
    reference, y = find_reference_fit(problem), np.sqrt(problem.response.y)
    importance_fit = fit(
        {"y": y}, model="volatility", algorithm={"name": "auto", "likelihood": "importance"}
    )
    errors = (importance_fit.parameters["estimate"] - problem.natural(reference.theta)).abs()
    assert (reference.reference_method, importance_fit.draws > 0) == ("filter", True)
    assert (errors < 5 * importance_fit.parameters["mcse"]).all()


@pytest.mark.parametrize("algorithm", ["mcem", "mcml"])
def test_monte_carlo_algorithm_with_filter_sampler_matches_filter_fit(algorithm, seed):
    rng = np.random.default_rng(3)
    data = {"y": rng.poisson(np.exp(3 + simulate_ar1(rng, 40, 0.6, 0.8))), "t": np.arange(40)}
    expected = fit(data, "y ~ 0 + offset(3 + 0*t) + ar1(t)", family="poisson").parameters
    start = dict(zip(expected["name"], 0.9 * expected["estimate"], strict=True))
    result = fit(
        data, "y ~ 0 + offset(3 + 0*t) + ar1(t)", family="poisson", start=start, draws=2000,
        algorithm={"name": algorithm, "sampler": "filter"}, seed=seed,
    )  # fmt: skip
    assert result.status == "ok"
    errors = (result.parameters["estimate"] - expected["estimate"]) / expected["se"]
    assert errors.abs().max() < 0.15
    with pytest.raises(InputError, match="the only latent term"):
        fit(data, "y ~ ar1(t)", family="gaussian", algorithm={"name": "mcem", "sampler": "filter"})
