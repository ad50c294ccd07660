"""Mixtures and hidden Markov models, against enumeration of every hidden path."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from latentmc import InputError, fit
from latentmc.likelihood.closed_form import ExactLikelihood
from latentmc.models import MODELS
from latentmc.models.one_column import SeriesIndex
from latentmc.theory.moments import compute_weight_moments
from support import FIXTURES, parse_printed_json, run_cli

CASES = {
    "mixture": ({"name": "normal_mixture"}, [0.4, 0, 2, 1, 0.7]),
    "normal hmm": ({"name": "normal_hmm", "initial": "uniform"}, [0.1, 0.3, 0, 2, 1, 0.7]),
    "poisson hmm": ({"name": "poisson_hmm", "initial": "uniform"}, [0.1, 0.3, 2, 5]),
    "three series": ({"name": "normal_hmm", "initial": "uniform"}, [0.1, 0.3, 0, 2, 1, 0.7]),
}
CASE_DIRECTORY = FIXTURES / "cases"
SERIES_IDS = np.array([0, 0, 0, 1, 2, 2, 2])
OBSERVATION_COUNT = 7
STATE_PATHS = np.array(list(itertools.product([0, 1], repeat=OBSERVATION_COUNT)))


def enumerate_joint(case, values, y):
    """Return f(y, z) for every state path z, at the natural parameters `values`."""
    if case == "poisson hmm":
        emission_densities = stats.poisson.pmf(y, values[2:][STATE_PATHS])
    else:
        emission_densities = stats.norm.pdf(y, values[-4:-2][STATE_PATHS], values[-2:][STATE_PATHS])
    if case == "mixture":
        return (emission_densities * np.where(STATE_PATHS, 1 - values[0], values[0])).prod(axis=1)
    transition_matrix = np.array([[1 - values[0], values[0]], [values[1], 1 - values[1]]])
    transitions = transition_matrix[STATE_PATHS[:, :-1], STATE_PATHS[:, 1:]]
    if case == "three series":
        transitions[:, np.diff(SERIES_IDS) > 0] = 0.5
    return 0.5 * emission_densities.prod(axis=1) * transitions.prod(axis=1)


@pytest.fixture(params=CASES)
def simulated_case(request, rng):
    options, truth = CASES[request.param]
    model, truth = MODELS.build(options), np.array(truth, dtype=float)
    y = model.simulate(truth, OBSERVATION_COUNT, rng)
    problem = (
        model.given(y, SeriesIndex(SERIES_IDS))
        if request.param == "three series"
        else model.given(y)
    )
    return request.param, problem, truth, y


def test_likelihood_matches_sum_over_state_paths(simulated_case):
    case, problem, truth, y = simulated_case
    expected = np.log(enumerate_joint(case, truth, y).sum())
    assert ExactLikelihood(problem).at(problem.working(truth)).value == pytest.approx(expected)


def test_weight_moments_and_kl_divergence_match_enumeration(simulated_case):
    case, problem, truth, y = simulated_case
    phi = truth * 1.1 + 0.05
    p, q = (f / f.sum() for f in (enumerate_joint(case, values, y) for values in (truth, phi)))
    result = compute_weight_moments(problem, problem.working(phi), problem.working(truth))
    assert result.log_t == pytest.approx(np.log((p**2 / q).sum()))
    assert result.kl_divergence == pytest.approx(p @ np.log(p / q))

    def compute_log_conditional(values):
        densities = enumerate_joint(case, values, y)
        return np.log(densities / densities.sum())

    steps = 1e-6 * np.eye(len(truth))
    scores = np.array(
        [compute_log_conditional(truth + h) - compute_log_conditional(truth - h) for h in steps]
    )
    scores /= 2e-6
    tilted = p**2 / q / (p**2 / q).sum()
    np.testing.assert_allclose(result.A, (scores * tilted) @ scores.T, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(result.b, scores @ tilted, rtol=1e-5, atol=1e-6)
    expected = (scores * p) @ scores.T
    np.testing.assert_allclose(result.missing_information, expected, rtol=1e-5, atol=1e-6)


def test_exact_draws_match_conditional_mean(simulated_case, rng):
    _, problem, truth, _ = simulated_case
    problem, theta, draw_count = problem.single_block_problem, problem.working(truth), 40_000
    draws = problem.draw(theta, rng.random((OBSERVATION_COUNT, draw_count)))[0]
    _, mean, covariance = problem.cumulants(problem.eta(theta))
    standard_errors = np.sqrt(np.abs(covariance[0].diagonal()) / draw_count)
    assert (np.abs(draws.mean(axis=1) - mean[0]) <= 5 * standard_errors + 2e-3).all()


@pytest.mark.slow
def test_narrow_component_with_many_observations_fits_with_lower_sd_ratio(rng):
    data = {"y": rng.normal([0, 10, 100], [1, 1, 40], (200, 3)).ravel()}
    result = fit(data, model="normal_mixture", components=3)
    assert (result.status, "lower sd_ratio" in result.reason) == ("unreliable", True)
    assert fit(data, model="normal_mixture", components=3, sd_ratio=0.001).status == "ok"


def test_hmm_likelihood_marginalises_missing_observation():
    truth, y = np.array([0.1, 0.3, 2, 5]), np.array([1.0, 4, np.nan, 6, 2, 0, 3])
    imputed_densities = (
        enumerate_joint("poisson hmm", truth, np.nan_to_num(y, nan=k)) for k in range(40)
    )
    problem = MODELS.build(CASES["poisson hmm"][0]).given(y)
    expected = np.log(sum(densities.sum() for densities in imputed_densities))
    assert ExactLikelihood(problem).at(problem.working(truth)).value == pytest.approx(expected)


def get_estimates(result):
    return result.parameters.set_index("name")["estimate"].to_dict()


@pytest.mark.parametrize("algorithm", ["auto", "em", "saem"])
def test_hmm_recursion_restarts_for_each_series(algorithm):
    """The expected values maximise an independent per-series forward recursion by Nelder-Mead."""
    options = ["--model", "poisson_hmm", "--series", "id", "--algorithm", algorithm, "--json"]
    code, output = run_cli("fit", CASE_DIRECTORY / "several_series.csv", *options)
    result = parse_printed_json(output)
    assert (code, result["loglik"]) == (0, pytest.approx(-800.049, abs=0.1))
    for row, mle in zip(result["parameters"], [0.36853, 0.00655, 2.01056, 9.75422], strict=True):
        assert abs(row["estimate"] - mle) < (0.01 if algorithm == "auto" else 0.5) * row["se"]


@pytest.mark.parametrize(
    ("name", "truth"), [("normal_hmm", [0.1, 0.3, 0, 3, 1, 0.7]), ("volatility", [1, 0.8, 0.7])]
)
def test_fit_handles_interleaved_series_missing_values_and_unlabelled_rows(name, truth, rng):
    model = MODELS.build(name)
    y = np.array([model.simulate(np.array(truth), 40, rng) for _ in range(4)])
    y[1, [0, 7, 8]] = y[3, 1:] = np.nan
    data = pd.DataFrame({"id": np.tile(list("abcd"), 40), "y": y.T.ravel()})
    incomplete_rows = pd.DataFrame({"id": [None, "e"], "y": [50.0, np.nan]})
    result = fit(pd.concat([data[:9], incomplete_rows, data[9:]]), model=name, series="id")
    sorted_fit = fit(data.sort_values("id", kind="stable"), model=name, series="id")
    assert (get_estimates(result), result.rows_left_out) == (get_estimates(sorted_fit), 44)
    # After 2,000 missing values, a series is effectively independent and starts stationary.
    if name == "volatility":
        joined_fit = fit({"y": np.hstack([y, np.full((4, 2000), np.nan)]).ravel()}, model=name)
        assert sorted_fit.loglik == pytest.approx(joined_fit.loglik, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "normal_mixture", "series": "id"}, "option of time series models"),
        ({"formula": "y ~ 1", "family": "poisson", "series": "id"}, r"write ar1\(time"),
        ({"model": "poisson_hmm", "series": "row"}, "no series of row has two values"),
        ({"model": "volatility", "series": "y"}, "both the response and"),
        ({"model": "volatility", "series": "ids"}, "no column 'ids'"),
    ],
)
def test_invalid_series_option_is_rejected(options, message):
    data = {"y": [1, 5, 2, 7, 3, 3, 9, 0], "id": list("aaaabbbb"), "row": range(8)}
    with pytest.raises(InputError, match=message):
        fit(data, **options)


def test_zero_poisson_rate_has_boundary_status():
    result = fit(CASE_DIRECTORY / "silent_state.csv", model="poisson_hmm")
    assert (result.status, result.reason) == ("boundary", "lambda1 is estimated at 0")
    assert result.loglik == pytest.approx(-302.772, abs=1e-3)
    expected = {"p12": 0.07012, "p21": 0.14124, "lambda1": 0, "lambda2": 5.00025}
    assert get_estimates(result) == pytest.approx(expected, rel=1e-3, abs=0)
    assert result.parameters["se"].isna().tolist() == [False, False, True, False]


@pytest.mark.slow
def test_boundary_transition_probabilities_are_exactly_0_or_1(rng):
    cycle = rng.normal(np.tile([0, 10, 20], 30))
    result = fit({"y": cycle}, model="normal_hmm", components=3)
    assert result.parameters["estimate"][:6].tolist() == [1, 0, 0, 1, 1, 0]
    assert result.parameters["se"][:6].isna().all()


def test_small_transition_probability_in_long_series_is_not_on_boundary():
    problem = MODELS.build("poisson_hmm").given(np.repeat([1.0, 9.0], 200_000))
    assert not problem.space.describe_boundary(problem.working(np.array([5e-6, 0.1, 1, 9])))
