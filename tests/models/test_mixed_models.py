"""`auto` on latent Gaussian models, against quadrature, closed forms and the reference fits."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from latentmc import fit
from latentmc.data.table import DataTable
from latentmc.likelihood import select_integrator
from latentmc.likelihood.base import SimulationSettings
from latentmc.models import MODELS
from latentmc.numerics.differences import differentiate_by_central_differences
from latentmc.sampling import POINT_SETS
from latentmc.sampling.proposal import ProposalOptions
from reference.likelihoods import (
    assert_matches_mle,
    log_response_density,
    make_ar1_loglik,
    make_intercept_loglik,
    make_nested_loglik,
    make_normal_grid,
    sum_by_group,
)
from support import get_shared_path, parse_printed_json, run_cli, simulate_grouped_data

REFERENCE_NAMES = [
    *["booth_hobert", "cbpp", "toenail", "contraception", "salamander", "verbagg", "sleepstudy"],
    *["polio", "rongelap", "pound_dollar_raw", "endive"],
    *["galaxies_k3", "galaxies_k4", "earthquakes_k2_free", "earthquakes_k3_free"],
]


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_fit_matches_stored_reference(name, seed):
    reference = json.loads(get_shared_path("reference/fits.json").read_text())[name]
    data_path = get_shared_path(f"data/{reference['file']}")
    exit_code, output = run_cli("fit", data_path, *reference["arguments"], "--seed", seed, "--json")
    assert exit_code == 0, output
    result = parse_printed_json(output)
    table, names = pd.DataFrame(result["parameters"]).set_index("name"), list(reference["estimate"])
    if set(names) <= set(table.index):
        table = table.loc[names]
    estimate, se = (np.array(list(reference[key].values())) for key in ("estimate", "se"))
    np.testing.assert_array_less(np.abs(table["estimate"] - estimate) / se, 0.05)
    np.testing.assert_allclose(table["se"], se, rtol=0.1)
    assert result["loglik"] == pytest.approx(reference["loglik"], abs=0.1)


def build_design(data):
    return np.column_stack([np.ones(len(data)), data["x"]])


def get_column(data, name):
    return data[name].to_numpy()


@pytest.mark.parametrize(
    ("family", "options"),
    [("poisson", {}), ("bernoulli", {}), ("probit", {"family": "bernoulli", "link": "probit"})],
)
def test_random_intercept_fit_matches_quadrature(family, options, rng):
    data = simulate_grouped_data(rng, family)
    result = fit(data, "y ~ x + (1|g)", **{"family": family} | options)
    assert_matches_mle(
        result,
        make_intercept_loglik(
            family, get_column(data, "y"), build_design(data), get_column(data, "g")
        ),
    )


def test_observation_level_effect_with_offset_matches_quadrature(rng):
    data = pd.DataFrame(
        {"x": rng.normal(size=150), "time": rng.uniform(1, 3, 150), "id": range(150)}
    )
    data["y"] = rng.poisson(data["time"] * np.exp(0.3 * data["x"] + rng.normal(0, 0.8, 150)))
    result = fit(data, "y ~ x + offset(log(time)) + (1|id)", family="poisson")
    x = np.column_stack([np.log(data["time"]), build_design(data)])
    compute_loglik = make_intercept_loglik(
        "poisson", get_column(data, "y"), x, get_column(data, "id")
    )
    assert_matches_mle(result, lambda values: compute_loglik(np.append(1, values)))


def test_nested_factor_fit_matches_quadrature(rng):
    data = simulate_grouped_data(rng, "poisson", groups=60, size=4, sd=0.6).assign(
        school=lambda d: d["g"] // 4
    )
    data["y"] = rng.poisson(np.exp(data["eta"] + rng.normal(0, 0.8, 15)[data["school"]] - 1))
    result = fit(data.assign(room=data["g"] % 4), "y ~ x + (1|school/room)", family="poisson")
    assert list(result.parameters["name"]) == ["intercept", "x", "sd_school", "sd_school:room"]
    compute_loglik = make_nested_loglik(
        "poisson",
        get_column(data, "y"),
        build_design(data),
        get_column(data, "g"),
        np.arange(60) // 4,
    )
    assert_matches_mle(result, compute_loglik)


def match_levels(values):
    """Return the Boolean matrix whose entry (i, j) is `values[i] == values[j]`."""
    return values.to_numpy()[:, None] == values.to_numpy()


def compute_lags(data):
    return np.abs(np.subtract.outer(get_column(data, "t"), get_column(data, "t")))


def compute_distances(data):
    return np.hypot(
        *(np.subtract.outer(get_column(data, c), get_column(data, c)) for c in ("east", "t"))
    )


def compute_slope_covariance(data, sd, sd_slope, correlation):
    x = get_column(data, "x")
    cross_covariance = correlation * sd * sd_slope * np.add.outer(x, x)
    return match_levels(data["a"]) * (sd**2 + cross_covariance + sd_slope**2 * np.outer(x, x))


GAUSSIAN_COVARIANCES = {  # latent terms: (true parameters, covariance function)
    "(1|a) + (1|b)": (
        [1, 1],
        lambda d, a, b: a**2 * match_levels(d["a"]) + b**2 * match_levels(d["b"]),
    ),
    "(x|a)": ([1, 1, 0.3], compute_slope_covariance),
    "(x||a) + (1|b)": (
        [1, 1, 1],
        lambda d, a, x, b: compute_slope_covariance(d, a, x, 0) + b**2 * match_levels(d["b"]),
    ),
    "(1|a/half/quarter)": (
        [2, 1.5, 1],
        lambda d, a, h, q: (
            match_levels(d["a"])
            * (a**2 + match_levels(d["half"]) * (h**2 + q**2 * match_levels(d["quarter"])))
        ),
    ),
    "(1|b) + ar1(t|a)": (
        [1, 0.7, 1],
        lambda d, b, phi, sd: (
            b**2 * match_levels(d["b"])
            + match_levels(d["a"]) * sd**2 / (1 - phi**2) * phi ** compute_lags(d)
        ),
    ),
    "spatial(east, t)": (
        [1.5, 4],
        lambda d, sd, scale: sd**2 * np.exp(-compute_distances(d) / scale),
    ),
}


@pytest.mark.parametrize("terms", GAUSSIAN_COVARIANCES)
def test_gaussian_response_fit_matches_closed_form(terms, rng):
    truth, compute_covariance = GAUSSIAN_COVARIANCES[terms]
    row = np.arange(240)
    data = pd.DataFrame(
        {"a": row // 12, "b": rng.integers(12, size=240), "x": rng.normal(size=240)}
    )
    data = data.assign(
        half=row // 6 % 2, quarter=row // 3 % 2, t=row // 2 % 6 * 3 // 2, east=row // 12
    )
    data["y"] = rng.multivariate_normal(
        data["x"], compute_covariance(data, *truth) + 0.25 * np.eye(240)
    )

    def compute_loglik(values):
        covariance = compute_covariance(data, *values[2:-1]) + values[-1] ** 2 * np.eye(240)
        factorised = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
        return stats.multivariate_normal.logpdf(
            data["y"], build_design(data) @ values[:2], factorised
        )

    assert_matches_mle(fit(data, f"y ~ x + {terms}", family="gaussian"), compute_loglik)


def test_conditional_means_match_quadrature(rng):
    data = simulate_grouped_data(rng, "poisson")
    result = fit(data, "y ~ x + (1|g)", family="poisson")
    *beta, sd = result.parameters["estimate"]
    nodes, log_weights = make_normal_grid(801)
    log_densities = log_response_density(
        "poisson", get_column(data, "y")[:, None], (build_design(data) @ beta)[:, None] + sd * nodes
    )
    log_joint = sum_by_group(log_densities, get_column(data, "g")) + log_weights
    expected = special.softmax(log_joint, axis=1) @ nodes * sd
    assert list(result.effects["level"]) == [str(level) for level in range(40)]
    np.testing.assert_allclose(result.effects["mean"], expected, atol=0.005)


IMPORTANCE_OPTIONS = {"algorithm": {"name": "auto", "likelihood": "importance"}}


@pytest.mark.slow
def test_mcse_is_calibrated_for_count_series_with_missing_times(rng, seed):
    times = np.sort(rng.choice(130, 100, replace=False))
    covariance = 0.7 * 0.8 ** np.abs(np.subtract.outer(times, times))
    y = rng.poisson(np.exp(rng.multivariate_normal(np.ones(100), covariance)))
    fits = [
        fit(
            {"y": y, "t": times},
            "y ~ ar1(t)",
            family="poisson",
            seed=100 * seed + k,
            **IMPORTANCE_OPTIONS,
        )
        for k in range(25)
    ]
    compute_loglik = make_ar1_loglik(
        lambda v, u: log_response_density("poisson", y[:, None], v[0] + u), times
    )
    mle = assert_matches_mle(fits[0], compute_loglik)
    z_scores = np.array([abs(f.parameters["estimate"] - mle) / f.parameters["mcse"] for f in fits])
    assert z_scores.max() < 6
    assert (z_scores < 2).mean() > 0.95 - 4 * np.sqrt(0.95 * 0.05 / 25)


def test_volatility_fit_with_zero_and_missing_returns_matches_quadrature(rng):
    lags = np.abs(np.subtract.outer(np.arange(300), np.arange(300)))
    y = np.exp(rng.multivariate_normal(np.zeros(300), 1.5 * 0.93**lags) / 2) * rng.normal(size=300)
    y[[5, 6, 90]], y[200:204] = 0, np.nan
    times = np.flatnonzero(~np.isnan(y))

    def compute_log_density(values, u):
        return stats.norm.logpdf(y[times, None], scale=values[0] * np.exp(u / 2))

    assert_matches_mle(
        fit({"y": y}, model="volatility"), make_ar1_loglik(compute_log_density, times)
    )


def test_insufficient_draw_budget_does_not_give_ok_status(rng):
    y = np.exp(np.cumsum(rng.normal(0, 0.5, 3000)) % 3) * rng.normal(size=3000)
    result = fit({"y": y}, model="volatility", draws=1000, **IMPORTANCE_OPTIONS)
    assert result.status in ("unreliable", "unconverged")


def test_negative_phi_is_recovered_from_mostly_even_time_steps(rng):
    times = np.cumsum(rng.choice([1, 2, 2, 2, 4], 200))
    covariance = 2 * (-0.8) ** np.abs(np.subtract.outer(times, times)) + 0.25 * np.eye(200)
    result = fit(
        {"y": rng.multivariate_normal(0.0 * times, covariance), "t": times},
        "y ~ ar1(t)",
        family="gaussian",
    )
    assert result.parameters["estimate"][1] < -0.5


def test_large_count_fit_matches_mle_for_observed_effects(rng):
    effects, group = rng.normal(17, 0.5, 20), np.arange(20).repeat(6)
    result = fit(
        {"y": rng.poisson(np.exp(effects[group])), "g": group}, "y ~ (1|g)", family="poisson"
    )
    assert result.status == "ok"
    np.testing.assert_allclose(
        result.parameters["estimate"], [effects.mean(), effects.std()], atol=1e-3
    )
    np.testing.assert_allclose(
        result.parameters["se"], effects.std() / np.sqrt([20, 40]), rtol=0.03
    )


def test_zero_correlation_start_is_not_on_boundary(rng):
    problem = MODELS.build({"name": "mixed", "formula": "y ~ (x|group)", "family": "poisson"})
    problem = problem.given(problem.simulate(np.array([1, 1, 1, 0.5]), 10, rng))
    assert not problem.space.find_boundary_mask(problem.start()).any()


@pytest.mark.parametrize(
    "terms", ["(x|g)", "(x|g) + (1|h)", "(1|g) + (x|h)", "(1|g) + ar1(t)", "spatial(t, x)"]
)
def test_variance_score_matches_finite_differences_of_simulated_likelihood(terms, rng):
    data = simulate_grouped_data(rng, "poisson", groups=12, size=5).assign(
        h=np.arange(60) % 7, t=range(60)
    )
    model = MODELS.build({"name": "mixed", "formula": f"y ~ x + {terms}", "family": "poisson"})
    problem = model.read(DataTable.from_source(data, model.columns))
    randomness = SimulationSettings(ProposalOptions(), POINT_SETS.build("sobol"), rng)
    likelihood = (
        select_integrator(problem).likelihood(problem, randomness).with_larger_sample(0, rng)
    )
    theta = problem.start() + rng.uniform(0, 0.2, len(problem.names))
    numerical_score = differentiate_by_central_differences(
        likelihood.compute_loglik, theta, np.full(len(theta), 1e-4)
    )
    score = likelihood.at(theta, np.ones(len(theta))).analytic_score
    np.testing.assert_allclose(score[2:], numerical_score[2:], rtol=1e-3, atol=1e-3)


def test_single_large_block_uses_32_randomisations_within_draw_budget(rng, seed):
    """With two randomisations, the MCSE of the large block would have one degree of freedom."""
    a, b = np.hstack([rng.integers(20, size=(2, 120)), 20 + np.tile(np.arange(260), (2, 1))])
    y = rng.normal(0, 2, 280)[a] + rng.normal(0, 2, 280)[b] + rng.logistic(size=380) > 0
    options = {"family": "bernoulli", "draws": 3000, "tolerance": 3e-4, "seed": seed}
    result = fit({"y": y, "a": a, "b": b}, "y ~ (1|a) + (1|b)", **options)
    randomness = SimulationSettings(ProposalOptions(), POINT_SETS.build("sobol"), rng)
    likelihood = select_integrator(result.problem).likelihood(result.problem, randomness)
    assert (len(likelihood.with_larger_sample(0, rng).seeds), result.draws <= 3000) == (32, True)
