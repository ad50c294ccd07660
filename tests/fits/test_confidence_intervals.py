"""Profile and Wald intervals, against independent likelihoods."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, logsumexp

from latentmc import compare, fit
from latentmc.pipeline.studies.replicates import SimulatedDataSet
from latentmc.pipeline.tables.results import filter_rows
from support import (
    ROOT,
    build_study,
    get_shared_path,
    make_clustered_study,
    parse_printed_json,
    run_cli,
    simulate_grouped_data,
)

CRITICAL_DROP = stats.chi2(1).ppf(0.95) / 2
NODES = np.linspace(-8, 8, 161)


def make_quadrature_loglik(data, row_log_density):
    """Return the log-likelihood in (intercept, x, sd, …), for sorted groups of equal size."""
    y, x = (data[name].to_numpy().reshape(data["g"].nunique(), -1, 1) for name in "yx")

    def loglik(theta):
        row_logliks = row_log_density(y, theta[0] + theta[1] * x + theta[2] * NODES, *theta[3:])
        return logsumexp(row_logliks.sum(axis=1) + stats.norm.logpdf(NODES), axis=1, b=0.1).sum()

    return loglik


def bernoulli_log_density(y, eta):
    return y * eta - np.logaddexp(0, eta)


def maximise_loglik(loglik, start, index=None, value=None):
    """Return the maximum of `loglik`, with parameter `index` fixed at `value` if specified."""

    def negative_loglik(free_values):
        return -loglik(free_values if index is None else np.insert(free_values, index, value))

    start = start if index is None else np.delete(start, index)
    return -optimize.minimize(negative_loglik, start, method="Nelder-Mead", tol=1e-5).fun


def assert_profile_endpoints(result, loglik, start):
    """Assert that `loglik` drops by 1.92 at each endpoint, or by less at a parameter's bound."""
    max_loglik = maximise_loglik(loglik, start)
    assert result.loglik == pytest.approx(max_loglik, abs=0.01)
    for index, row in result.confint().iterrows():
        for endpoint, bound in zip(
            row[["lower", "upper"]], result.problem.space.natural_bounds[index], strict=True
        ):
            drop = max_loglik - maximise_loglik(loglik, start, index, endpoint)
            assert (
                drop < CRITICAL_DROP + 0.02
                if endpoint == bound
                else abs(drop - CRITICAL_DROP) < 0.02
            ), (row, drop)


@pytest.mark.parametrize("sd", [0, 0.6, 2.5])
def test_profile_intervals_match_quadrature_for_binary_clusters(sd, rng):
    data = simulate_grouped_data(rng, groups=30, size=4, sd=sd)
    result = fit(data, "y ~ x + (1|g)", family="bernoulli")
    assert_profile_endpoints(
        result, make_quadrature_loglik(data, bernoulli_log_density), np.array([0.3, 0.6, sd + 0.5])
    )


def test_profile_interval_starts_at_zero_when_sd_estimate_is_zero():
    data = pd.DataFrame({"g": np.arange(8).repeat(4), "x": np.tile([-1, 0, 0, 1.0], 8)})
    data["y"] = np.tile([0, 1, 0, 1], 8) ^ np.tile([1, 0, 0, 1] + [0] * 12, 2)
    result = fit(data, "y ~ x + (1|g)", family="bernoulli", intervals=True)
    assert (result.status, result.parameters["lower"][2]) == ("boundary", 0)
    assert_profile_endpoints(
        result, make_quadrature_loglik(data, bernoulli_log_density), np.array([0, 1, 0.5])
    )


def test_profile_intervals_match_closed_form_for_correlated_slopes(rng):
    x, g = np.tile(np.arange(5.0), 25), np.arange(25).repeat(5)
    u = rng.multivariate_normal([0, 0], [[4, 0.4], [0.4, 0.5]], 25)
    y = 3 + x + u[g, 0] + u[g, 1] * x + rng.normal(size=125)
    z = np.column_stack([np.ones(5), x[:5]])

    def loglik(theta):
        scaled = z * theta[2:4]
        correlation = np.array([[1, theta[4]], [theta[4], 1]]).clip(-1, 1)
        covariance = scaled @ correlation @ scaled.T + theta[5] ** 2 * np.eye(5)
        residuals = y.reshape(25, 5) - z @ theta[:2]
        quadratic_form = (residuals @ np.linalg.inv(covariance) * residuals).sum()
        return -0.5 * (quadratic_form + 25 * np.linalg.slogdet(2 * np.pi * covariance)[1])

    result = fit({"y": y, "x": x, "g": g}, "y ~ x + (x|g)", family="gaussian")
    assert_profile_endpoints(result, loglik, np.array([3, 1, 2, 0.7, 0.3, 1]))


def test_profile_intervals_match_closed_form_for_mixture(rng):
    y = np.append(rng.normal(0, 1, 60), rng.normal(4, 1, 90))

    def loglik(theta):
        densities = stats.norm.pdf(y[:, None], theta[1:])
        return np.log(densities @ [theta[0], 1 - theta[0]]).sum()

    result = fit({"y": y}, model={"name": "normal_mixture", "sd": 1})
    assert_profile_endpoints(result, loglik, np.array([0.4, 0, 4]))
    constrained = fit({"y": y}, model={"name": "normal_mixture", "sd": 1}, fix={"w1": 0.5})
    assert constrained.loglik == pytest.approx(
        maximise_loglik(loglik, np.array([0.4, 0, 4]), 0, 0.5), abs=1e-4
    )


def test_profile_intervals_match_quadrature_for_user_model(rng):
    data = simulate_grouped_data(rng, "poisson", groups=20, size=5, sd=0.7)
    model = {"name": f"{ROOT}/examples/robust.py:RobustPoisson", "df": 1e6}  # normal effects
    result = fit(data.rename(columns={"g": "group"}), model=model)
    loglik = make_quadrature_loglik(data, lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)))
    assert_profile_endpoints(result, loglik, np.array([0, 0.6, 0.7]))


def test_autologistic_profile_matches_enumeration(rng):
    rows, columns = np.divmod(np.arange(81), 9)
    data = {"row": rows, "col": columns, "y": rng.integers(2, size=81)}
    result = fit(data, model="autologistic")
    loglik, start = result.problem.exact_log_likelihood, np.zeros(2)
    max_loglik, endpoints = maximise_loglik(loglik, start), result.confint().iloc[1]
    for side in ("lower", "upper"):
        assert max_loglik - maximise_loglik(loglik, start, 1, endpoints[side]) == pytest.approx(
            CRITICAL_DROP, abs=0.15
        )
    independent = fit(data, model="autologistic", fix={"coupling": 0})
    assert independent.loglik == pytest.approx(maximise_loglik(loglik, start, 1, 0), abs=0.05)


@pytest.mark.slow
def test_endpoint_mcse_matches_sd_of_repeated_fits(rng):
    rows, columns = np.indices((12, 12)).reshape(2, -1)
    eta = rng.normal(size=12)[rows] + rng.normal(size=12)[columns]
    data = {"y": (rng.random(144) < expit(eta)).astype(int), "a": rows, "b": columns}
    options = {"family": "bernoulli", "tolerance": 0.05}
    endpoints = pd.concat(
        fit(data, "y ~ 1 + (1|a) + (1|b)", seed=seed, **options).confint() for seed in range(12)
    ).groupby("name")
    ratios = endpoints["upper"].std() / endpoints["upper_mcse"].mean()
    assert ratios.between(0.3, 2.2).all(), ratios


@pytest.mark.slow
@pytest.mark.parametrize("name", ["toenail", "sleepstudy", "wine", "stream_salamanders"])
def test_estimates_and_intervals_match_reference_fits(name):
    reference = json.loads(get_shared_path("reference/fits.json").read_text())[name]
    arguments = [get_shared_path(f"data/{reference['file']}"), *reference["arguments"]]
    output = parse_printed_json(run_cli("fit", *arguments, "--json", "--intervals")[1])
    table, se = pd.DataFrame(output["parameters"]), np.array(list(reference["se"].values()))
    assert (np.abs(table["estimate"] - list(reference["estimate"].values())) < 0.02 * se).all()
    assert output["aic"] == pytest.approx(2 * len(se) - 2 * reference["loglik"], abs=0.02)
    if "profile_95" in reference:
        differences = table[["lower", "upper"]].to_numpy() - list(reference["profile_95"].values())
        assert (np.abs(differences) < 0.02 * se[:, None]).all()
    else:
        assert table["name"].tolist() == list(reference["estimate"])


def test_z_and_p_match_regression_and_wald_sd_bound_is_not_negative(rng):
    data = simulate_grouped_data(rng)
    result, regression = (
        fit(data, "eta ~ x", family="gaussian"),
        stats.linregress(data["x"], data["eta"]),
    )
    z = regression.slope / regression.stderr * math.sqrt(320 / 318)
    assert result.parameters["z"].tolist()[1:] == pytest.approx([z, math.nan], nan_ok=True)
    assert result.parameters["p"][1] == pytest.approx(2 * stats.norm.sf(z), rel=1e-4)
    wald = fit(simulate_grouped_data(rng, groups=6), "y ~ x + (1|g)", family="bernoulli").confint(
        method="wald"
    )
    assert not wald["lower"][2] < 0


def test_study_records_intervals_and_p_values_of_each_fit(tmp_path, seed):
    results = build_study(make_clustered_study(intervals=True), tmp_path, seed, ["performance"])
    data, rows = (
        SimulatedDataSet(results.designs[0], 30, 2).to_dataframe(),
        filter_rows(results.runs, replicate=2),
    )
    direct_fit = fit(data, "y ~ x + (1|group)", family="bernoulli", intervals=True)
    endpoint_columns = ["lower", "upper"]
    np.testing.assert_allclose(
        rows[endpoint_columns], direct_fit.parameters[endpoint_columns], atol=0.01
    )
    null_formulas = ["y ~ 0 + x + (1|group)", "y ~ (1|group)", "y ~ x"]
    expected_p = [
        compare(fit(data, formula, family="bernoulli"), direct_fit).p for formula in null_formulas
    ]
    np.testing.assert_allclose(rows["p_lr"], expected_p, atol=0.005)
    coverage = (
        results.runs.eval("lower <= truth <= upper").groupby(results.runs["parameter"]).mean()
    )
    table = results.load_table("performance").set_index("parameter")
    assert table["profile_coverage"].to_dict() == coverage.to_dict()


def simulate_few_groups(seed):
    """Return data whose profile can have several branches. Each `seed` is a fixed test case."""
    rng = np.random.default_rng(seed)
    group_count = int(rng.integers(4, 8))
    g, t = np.indices((group_count, 5)).reshape(2, -1)
    x, (intercept_sd, slope_sd) = rng.normal(size=len(g)), rng.choice([0, 0.4, 1], 2)
    intercept_effects = intercept_sd * rng.normal(size=group_count)[g]
    slope_effects = slope_sd * rng.normal(size=group_count)[g] * x / 2
    y = 1 + x / 2 + intercept_effects + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "t": t, "x": x, "y_no_slope": y, "y": y + slope_effects})


@pytest.mark.parametrize("case_seed", [9, 35, 38])
def test_correlation_interval_is_full_range_when_sd_interval_includes_zero(case_seed):
    data = simulate_few_groups(case_seed)
    result = fit(data, "y ~ x + (x|g)", family="gaussian")
    reduced_fits = [
        fit(data, f"y ~ x + ({terms}|g)", family="gaussian") for terms in ("1", "0 + x")
    ]
    assert max(reduced.loglik for reduced in reduced_fits) > result.loglik - CRITICAL_DROP
    endpoints = result.confint().set_index("name")
    assert endpoints.loc["corr_g_x", ["lower", "upper"]].tolist() == [-1, 1]
    assert endpoints["lower"][["sd_g", "sd_g_x"]].min() == 0


def test_endpoint_lies_on_highest_profile_branch():
    """The MLE has phi = −1, but at a low intercept the likelihood is higher with phi near 1."""
    data = simulate_few_groups(5)
    lags = np.abs(np.subtract.outer(range(5), range(5)))
    y, x = (data[name].to_numpy().reshape(-1, 5) for name in ("y_no_slope", "x"))

    def loglik(theta):
        covariance = theta[3] ** 2 * np.tanh(theta[2]) ** lags + (theta[4] ** 2 + 1e-9) * np.eye(5)
        return stats.multivariate_normal.logpdf(y - theta[1] * x - theta[0], cov=covariance).sum()

    result = fit(data, "y_no_slope ~ x + ar1(t|g)", family="gaussian")
    lower = result.confint()["lower"][0]
    profile_loglik = max(
        maximise_loglik(loglik, np.array([0, 0.5, atanh_phi, 0.5, 0.8]), 0, lower)
        for atanh_phi in (-2, 0.5, 2)
    )
    assert result.loglik - profile_loglik == pytest.approx(CRITICAL_DROP, abs=0.02)
