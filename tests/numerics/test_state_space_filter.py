"""The grid filter and its sampler on user-defined state-space models and equivalent formulas."""

import math

import numpy as np
import pandas as pd
import pytest
from filter_support import (
    build_problem,
    evaluate_filter,
    normal_logpdf,
    simulate_ar1,
    smooth_ar1,
    smooth_states,
)
from scipy import special, stats

from latentmc import InputError, StateSpaceModel, fit
from latentmc.numerics.grid_filter import tabulated
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.base import SamplerState
from latentmc.theory.products import log_second_moment
from reference.likelihoods import assert_matches_mle, log_response_density
from support import ROOT, build_study, make_gaussian_study, run_cli

RICKER = f"{ROOT}/examples/ricker.py:Ricker"


class PoissonAR1(StateSpaceModel):
    """The model of the formula y ~ ar1(t), so that all filters share the expected values."""

    parameters = {"intercept": "real", "phi": "correlation", "sd_innov": "positive"}

    def log_first(self, p, z, data):
        return normal_logpdf(z, 0, p.sd_innov / np.sqrt(1 - p.phi**2))

    def log_transition(self, p, z, previous, data):
        return normal_logpdf(z, p.phi * previous, p.sd_innov)

    def log_observation(self, p, z, data):
        return log_response_density("poisson", data["y"], p.intercept + z)


@pytest.fixture(params=["formula", "shared nodes", "per-time nodes"])
def count_problem_factory(request, monkeypatch):
    """A function from counts to a Poisson AR(1) problem, for each filter implementation."""
    if request.param == "per-time nodes":
        monkeypatch.setattr(tabulated, "MAX_LOG_DENSITY_RANGE", 0)
        monkeypatch.setattr(tabulated, "ENTRIES_PER_CHUNK", 5000)
    if request.param == "formula":
        return lambda y: build_problem({"y": y, "t": np.arange(len(y))}, "y ~ ar1(t)", "poisson")
    return lambda y: PoissonAR1().given({"y": np.array(y, dtype=float)})


@pytest.mark.parametrize("phi", [-0.7, 0.99])
def test_filter_draws_match_smoothed_marginals_and_fisher_identity(count_problem_factory, phi, rng):
    y, sd, draw_count = np.array([0, 0, 3, 1, 0, 0, 9, 0]), 1.5, 10_000
    values = np.array([0, phi, sd * math.sqrt(1 - phi**2)])
    problem, nodes = count_problem_factory(y), np.linspace(-10, 10, 801)
    theta = problem.working(values)
    source = SamplerState(rng, POINT_SETS.build("independent"))
    z = SAMPLERS.build("filter").sample(problem, theta, draw_count, source).latent
    log_densities = log_response_density("poisson", y[:, None], nodes)
    loglik, marginals = smooth_ar1(log_densities, nodes, np.arange(8), phi, sd)
    for draws, marginal in zip(z, marginals, strict=True):
        cdf_values = np.interp(draws, nodes, marginal.cumsum() - marginal / 2)
        assert stats.kstest(cdf_values, "uniform").pvalue > 1e-5
    # Fisher's identity: the mean complete-data score, a function of state pairs, is the score.
    scores = problem.score(theta, z)[0]
    for score, delta in zip(scores, 1e-6 * np.eye(3), strict=True):
        mean, phi, innovation_sd = problem.natural(theta + delta)
        log_densities = log_response_density("poisson", y[:, None], mean + nodes)
        sd = innovation_sd / math.sqrt(1 - phi**2)
        slope = (smooth_ar1(log_densities, nodes, np.arange(8), phi, sd)[0] - loglik) / 1e-6
        assert abs(score.mean() - slope) < 4.5 * score.std() / math.sqrt(draw_count)


def test_weight_second_moment_matches_triple_integral(count_problem_factory):
    y, nodes = np.array([0, 4, 2]), np.linspace(-9, 7, 65)
    z = np.stack(np.meshgrid(nodes, nodes, nodes), axis=-1)

    def compute_log_joint(mean, phi, innovation_sd):
        covariance = phi ** np.abs(np.subtract.outer(range(3), range(3))) / (1 - phi**2)
        prior = stats.multivariate_normal(cov=innovation_sd**2 * covariance).logpdf(z)
        return prior + log_response_density("poisson", y, mean + z).sum(axis=-1)

    problem, phi = count_problem_factory(y), (0.5, 0.6, 0.8)

    def compute_log_moment(theta):
        return log_second_moment(problem, *(problem.working(np.array(v)) for v in (phi, theta)))

    for theta in [phi, (0.3, 0.7, 0.6), (0.9, 0.5, 0.9)]:
        log_numerator = special.logsumexp(2 * compute_log_joint(*theta) - compute_log_joint(*phi))
        expected = log_numerator - special.logsumexp(compute_log_joint(*phi))
        assert compute_log_moment(theta) == pytest.approx(expected, abs=1e-4)
    assert compute_log_moment((0.5, 0.6, 0.8 * 1.42)) == math.inf  # over twice the variance
    assert compute_log_moment((0.5 - 0.7, 0.6, 0.8)) == math.inf  # under half the mean count


class RandomWalk(StateSpaceModel):
    """A random walk with drift proportional to x, observed with normal noise."""

    parameters = {"drift": "real", "step": "positive", "noise": "positive"}
    variables = ("y", "x")

    def log_first(self, p, z, data):
        return normal_logpdf(z, 0, 1000)

    def log_transition(self, p, z, previous, data):
        return normal_logpdf(z, previous + p.drift * data["x"], p.step)

    def log_observation(self, p, z, data):
        return normal_logpdf(data["y"], z, p.noise)


def test_linear_model_with_covariates_and_missing_values_matches_gaussian_closed_form(rng):
    x = rng.normal(size=(3, 40))
    y = 500 + np.cumsum(30 * x + rng.normal(0, 40, x.shape), axis=1) + rng.normal(0, 40, x.shape)
    y[0, 0] = y[1, 10:16] = y[2, -1] = np.nan
    data = pd.DataFrame({"y": y.T.ravel(), "x": x.T.ravel(), "id": list("abc") * 40})
    result = fit(data, model=RandomWalk(series="id"))

    def iter_moments(values):
        for row, covariate in zip(y, x, strict=True):
            observed = ~np.isnan(row)
            state_cov = 1000**2 + values[1] ** 2 * np.minimum.outer(range(40), range(40))
            y_cov = state_cov[np.ix_(observed, observed)] + values[2] ** 2 * np.eye(observed.sum())
            mean = values[0] * (covariate.cumsum() - covariate[0])
            yield ((row - mean)[observed], y_cov, mean, state_cov, state_cov[:, observed])

    def compute_loglik(values):
        return sum(stats.multivariate_normal(cov=c).logpdf(r) for r, c, *_ in iter_moments(values))

    assert_matches_mle(result, compute_loglik)
    residuals, y_cov, mean, state_cov, cross_cov = list(
        iter_moments(result.parameters["estimate"])
    )[1]
    states = result.effects[result.effects["level"].str.startswith("b:")]
    means = mean + cross_cov @ np.linalg.solve(y_cov, residuals)
    np.testing.assert_allclose(states["mean"], means, atol=1e-3)
    variances = (state_cov - cross_cov @ np.linalg.solve(y_cov, cross_cov.T)).diagonal()
    np.testing.assert_allclose(states["sd"] ** 2, variances, rtol=1e-4)
    assert result.rows_left_out == 8


def test_importance_sampling_matches_filter_for_state_space_model(seed):
    rng = np.random.default_rng(3)
    data = {"y": rng.poisson(np.exp(3 + simulate_ar1(rng, 40, 0.6, 0.8)))}
    expected = fit(data, model=PoissonAR1())
    importance_fit = fit(
        data, model=PoissonAR1(), seed=seed, algorithm={"name": "auto", "likelihood": "importance"}
    )
    errors = (importance_fit.parameters["estimate"] - expected.parameters["estimate"]).abs()
    assert importance_fit.status == "ok"
    assert (errors < 5 * importance_fit.parameters["mcse"]).all()
    assert importance_fit.loglik == pytest.approx(
        expected.loglik, abs=5 * importance_fit.loglik_mcse + 1e-3
    )


class SquaredState(PoissonAR1):
    """The sign of the state is unobserved, so each smoothed marginal has two modes."""

    def log_observation(self, p, z, data):
        return normal_logpdf(data["y"], p.intercept + z**2, 0.5)

    def latent_start(self, p, data):
        return 3.0


def test_likelihood_includes_modes_far_from_laplace_mode(rng):
    y, nodes = 16 + rng.normal(0, 2, 30), np.linspace(-8, 8, 1001)
    log_densities = normal_logpdf(y[:, None], nodes**2, 0.5)
    expected = smooth_ar1(log_densities, nodes, np.arange(30), 0.3, 3 / math.sqrt(1 - 0.3**2))[0]
    problem = SquaredState().given({"y": y})
    assert evaluate_filter(problem, [0, 0.3, 3]).value == pytest.approx(expected, abs=1e-3)


def mixture_logpdf(z, mean, sd):
    return np.logaddexp(
        math.log(0.95) + normal_logpdf(z, mean, sd), math.log(0.05) + normal_logpdf(z, mean, 5)
    )


class JumpProcess(StateSpaceModel):
    """An outlier is either observation noise or a transient jump of the state."""

    parameters = {"sd": "positive"}
    variables = ("y", "x")

    def log_first(self, p, z, data):
        return normal_logpdf(z, 0, 1)

    def log_transition(self, p, z, previous, data):
        return mixture_logpdf(z, previous + data["x"], p.sd)

    def log_observation(self, p, z, data):
        return mixture_logpdf(data["y"], z, 0.3)


def test_likelihood_includes_state_jumps_to_outliers(rng):
    y, nodes = rng.normal(0, 0.3, 150).cumsum() + rng.normal(0, 0.3, 150), np.arange(-25, 25, 0.08)
    y[[40, 90, 91]] += 9
    transitions = np.exp(mixture_logpdf(nodes, nodes[:, None], 0.25))
    log_densities = mixture_logpdf(y[:, None], nodes, 0.3)
    expected = smooth_states(log_densities, nodes, stats.norm.pdf(nodes), lambda _: transitions)[0]
    problem = JumpProcess().given({"y": y, "x": 0 * y})
    assert evaluate_filter(problem, [0.25]).value == pytest.approx(expected, abs=0.01)


class RowDependentObservation(PoissonAR1):
    def log_observation(self, p, z, data):
        return normal_logpdf(data["y"] - data["y"].mean(), p.intercept + z, 1)


class WrongShapeObservation(PoissonAR1):
    def log_observation(self, p, z, data):
        return np.ones(7)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (RowDependentObservation(), 0, "log_observation must treat each row alone"),
        (WrongShapeObservation(), 0, "log_observation must give a number for each state"),
        (
            RandomWalk(),
            np.nan,
            "log_transition is not finite at the start. It may lack a covariate",
        ),
        (RandomWalk(series="y"), 0, "both a variable and the series"),
        (RandomWalk(series="row"), 0, "at least two times"),
    ],
)
def test_invalid_state_space_model_is_rejected(model, x, message):
    data = {"y": np.arange(20.0), "x": np.where(np.arange(20) == 5, x, 1.0), "row": np.arange(20)}
    with pytest.raises(InputError, match=message):
        fit(data, model=model)


def test_ricker_example_passes_check_and_runs_in_study(tmp_path):
    exit_code, output = run_cli("check", RICKER, "--n", 20, "--truth", "{capacity: 30, sd: 0.3}")
    assert (exit_code, output.count("ok  ")) == (0, 4), output
    axes = {"n": [60], "s": [100], "phi": [{"from": "truth"}], "algorithm": ["auto"]}
    truth = {"rate": 0.8, "capacity": 50, "sd": 0.4}
    results = build_study(
        make_gaussian_study(axes, model=RICKER, truth=truth, replicates=1), tmp_path
    )
    assert set(results.load_table("summary")["reference"]) == {"filter"}
    assert set(results.runs["status"]) == {"ok"}
