"""User-defined models with multimodal latent values, or with an MLE on the boundary."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from latentmc import fit
from latentmc.estimators.reference import find_reference_fit
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.base import SamplerState
from reference.likelihoods import assert_matches_mle, make_grid_loglik
from reference.user_models import (
    CentredIntercept,
    ContaminatedErrors,
    CorrelatedPairs,
    MixturePrior,
    NonCentredIntercept,
    RandomIntercept,
    SpikeAndSlab,
    SquaredLatents,
    StudentErrors,
    StudentLines,
    ZeroInflatedPoisson,
    log_normal,
)
from support import FIXTURES

BIMODAL_DATA = pd.read_csv(FIXTURES / "cases" / "two_modes_latent.csv")
BIMODAL_MLE, BIMODAL_LOGLIK = np.array([0.2764, 0.96713, 0.02508]), -20.926  # by quadrature


def test_bimodal_latent_fit_matches_quadrature(seed):
    result = fit(BIMODAL_DATA, model=StudentErrors, seed=seed)
    assert (result.status, result.loglik) == ("ok", pytest.approx(BIMODAL_LOGLIK, abs=0.1))
    parameters = result.parameters
    assert ((parameters["estimate"] - BIMODAL_MLE).abs() < 0.05 * parameters["se"]).all()


def test_reference_fit_integrates_both_modes():
    problem = StudentErrors().given(BIMODAL_DATA)
    reference = find_reference_fit(problem)
    assert reference.reference_method == "quadrature"
    assert reference.loglik == pytest.approx(BIMODAL_LOGLIK, abs=2e-3)
    np.testing.assert_allclose(problem.natural(reference.theta), BIMODAL_MLE, rtol=2e-3)


@pytest.mark.parametrize("sampler_name", ["laplace", "metropolis", "gibbs", "empirical_sup"])
def test_sampler_weights_match_mode_probabilities(sampler_name, rng):
    model, y, values = MixturePrior(), np.array([-0.5, 0.1, 0.4]), np.array([0.3, -1, 1])
    problem, source = model.given({"y": y}), SamplerState(rng, POINT_SETS.build("independent"))
    sample = SAMPLERS.build(sampler_name).sample(problem, problem.working(values), 4000, source)
    density_1, density_2 = (stats.norm.pdf(y, mean, np.hypot(1, 0.05)) for mean in values[1:])
    probabilities = (sample.weights * (sample.latent < 0)).sum(axis=1)
    expected = 0.3 * density_1 / (0.3 * density_1 + 0.7 * density_2)
    np.testing.assert_allclose(probabilities, expected, atol=0.04)


@pytest.mark.parametrize(
    ("model", "truth", "n", "grid"),
    [
        (StudentErrors(size=4, outliers=2), [0, 1, 0.05], 10, (8, 1200)),
        (ContaminatedErrors(outliers=1), [0, 1, 0.01], 15, (7, 4000)),
        (MixturePrior(), [0.4, -2, 2], 40, (4, 300)),
        (SpikeAndSlab(), [0.5, 3], 40, (12, 2400)),
        (SquaredLatents(), [1, 0.2], 20, (4, 600)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_multimodal_model_fit_matches_quadrature(model, truth, n, grid, seed):
    data = model.simulate(np.array(truth), n, np.random.default_rng(3))
    assert_matches_mle(fit(data, model=model, seed=seed), make_grid_loglik(model, data, *grid))


def test_four_modes_in_two_dimensions_match_factorised_quadrature(rng):
    model = SquaredLatents(value_count=2)
    data = model.simulate(np.array([1, 0.2]), 8, rng)
    factorised_data = {"y": data["y"], "g": np.arange(16).repeat(2)}
    assert_matches_mle(
        fit(data, model=model), make_grid_loglik(SquaredLatents(), factorised_data, 4, 600)
    )


def test_laplace_proposal_covers_mass_off_coordinate_axes(seed):
    model, values = StudentLines(), np.array([1.08, 0.29])
    data = model.simulate(np.array([1, 0.12]), 10, np.random.default_rng(0))
    problem, source = (
        model.given(data),
        SamplerState(np.random.default_rng(seed), POINT_SETS.build("sobol")),
    )
    sample = SAMPLERS.build("laplace").sample(problem, problem.working(values), 4096, source)
    assert (sample.weights**2).sum(axis=1).max() < 5 / 4096


def test_fit_is_unreliable_when_mode_count_exceeds_limit(rng):
    y = np.repeat(rng.uniform(1, 2, 5), 2) + rng.normal(0, 0.05, 10)
    result = fit(
        {"y": y, "g": [0] * 10}, model=SquaredLatents(value_count=5), start={"sigma": 0.05}
    )
    assert (result.status, "more modes than" in result.reason) == ("unreliable", True)


def assert_boundary_fit(result, reason, expected, expected_loglik):
    """Assert that the parameters named in `reason` are exact and have no standard error."""
    parameters = result.parameters
    assert (result.status, result.reason) == ("boundary", reason)
    on_boundary = parameters["name"].isin(reason.replace(";", "").split()).to_numpy()
    assert list(parameters["se"].isna()) == list(on_boundary)
    assert list(parameters["estimate"][on_boundary]) == list(np.array(expected)[on_boundary])
    assert ((parameters["estimate"] - expected).abs() < 0.05 * parameters["se"])[~on_boundary].all()
    assert result.loglik == pytest.approx(expected_loglik, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize("model", [RandomIntercept, NonCentredIntercept, CentredIntercept])
def test_zero_variance_has_boundary_status_at_any_scale(model, scale, rng):
    y = rng.normal(size=(10, 4))
    y = scale * (3 + y - 0.9 * y.mean(axis=1, keepdims=True)).ravel()
    result = fit({"y": y, "g": np.arange(10).repeat(4)}, model=model)
    loglik = log_normal(y, y.mean(), y.std()).sum()
    assert_boundary_fit(result, "tau is estimated at 0", [y.mean(), 0, y.std()], loglik)


@pytest.mark.parametrize("model", [RandomIntercept, NonCentredIntercept])
def test_fit_reaches_interior_mle_from_variance_near_zero(model, rng):
    y = rng.normal(size=(10, 4)) + np.linspace(-1.5, 1.5, 10)[:, None]
    data = {"y": y.ravel(), "g": np.arange(10).repeat(4)}

    class NearZeroStart(model):
        def start(self, data):
            return {"tau": 1e-4}

    def compute_loglik(values):
        covariance = values[1] ** 2 + values[2] ** 2 * np.eye(4)
        return stats.multivariate_normal.logpdf(y - values[0], cov=covariance).sum()

    assert_matches_mle(fit(data, model=NearZeroStart), compute_loglik)


@pytest.mark.parametrize("algorithm", ["auto", "qmcem"])
def test_boundary_mle_is_reached_by_auto_from_boundary_and_em_from_interior(algorithm, rng):
    y = rng.normal(size=(10, 4))
    y = (y - 0.9 * y.mean(axis=1, keepdims=True)).ravel()
    data, start = {"y": y, "g": np.arange(10).repeat(4)}, {"tau": int(algorithm != "auto")}
    result = fit(data, model=RandomIntercept, algorithm=algorithm, start=start)
    loglik = log_normal(y, y.mean(), y.std()).sum()
    assert_boundary_fit(result, "tau is estimated at 0", [y.mean(), 0, y.std()], loglik)


def test_probability_of_one_has_boundary_status():
    y = np.tile([1, 2, 3, 2, 4, 3], 4)
    reason = "tau is estimated at 0; retention is estimated at 1"
    loglik = stats.poisson.logpmf(y, y.mean()).sum()
    assert_boundary_fit(
        fit({"y": y}, model=ZeroInflatedPoisson), reason, [np.log(y.mean()), 0, 1], loglik
    )


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
def test_correlation_of_minus_one_and_zero_variances_have_boundary_status(scaled, rng):
    a = 2 * stats.zscore(rng.normal(size=20))
    model, b = CorrelatedPairs(scaled=scaled), -a / 2
    sd = np.sqrt(0.8 * (5 - 1))  # the first principal component, minus the noise variance
    loglik = (log_normal(np.hypot(a, b), 0, np.sqrt(5)) + log_normal(0, 0, 1)).sum()
    result = fit({"a": a, "b": b}, model=model)
    assert_boundary_fit(result, "rho is estimated at -1", [sd, sd / 2, -1], loglik)
    reason = "sd_0 is estimated at 0; sd_1 is estimated at 0; rho then has no effect"
    result = fit({"a": a / 4, "b": b / 4}, model=model)
    assert_boundary_fit(result, reason, [0, 0, 0], log_normal(np.array([a, b]) / 4, 0, 1).sum())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["auto", "saem"])
@pytest.mark.parametrize("model", [RandomIntercept, NonCentredIntercept, StudentErrors])
def test_unbounded_likelihood_is_unreliable(model, algorithm, rng):
    y = rng.normal(size=10).repeat(2)
    y[0] += model is StudentErrors
    data = {"y": y, "g": np.arange(10).repeat(2)}
    result = fit(data, model=model, algorithm=algorithm, draws=2000)
    reason = "the likelihood rises without bound as sigma goes to 0"
    assert (result.status, result.reason) == ("unreliable", reason)
