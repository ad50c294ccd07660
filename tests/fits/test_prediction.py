"""Effects, predictions, states, residuals and simulation, against closed forms and enumeration."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats
from scipy.special import expit, logsumexp

from latentmc import InputError, fit
from latentmc.fits.posterior import draw_latent_from_posterior
from latentmc.models import MODELS
from support import ROOT, Workflow, parse_printed_json, run_cli, simulate_grouped_data

ROBUST_MODEL = f"{ROOT}/examples/robust.py:RobustPoisson"


def get_estimates(result):
    return result.parameters.set_index("name")["estimate"]


def test_effect_means_and_sds_match_quadrature(rng):
    data = simulate_grouped_data(rng, groups=25, size=4, sd=2)
    result, u = fit(data, "y ~ x + (1|g)", family="bernoulli"), np.linspace(-25, 25, 1001)
    intercept, slope, sd = get_estimates(result)
    eta = (intercept + slope * data["x"].to_numpy())[:, None] + u
    row_logliks = data["y"].to_numpy()[:, None] * eta - np.logaddexp(0, eta)
    log_joint = row_logliks.reshape(25, 4, -1).sum(axis=1) - (u / sd) ** 2 / 2
    posterior = np.exp(log_joint - logsumexp(log_joint, axis=1, keepdims=True))
    np.testing.assert_allclose(result.effects["mean"], posterior @ u, atol=0.005)
    np.testing.assert_allclose(
        result.effects["sd"], np.sqrt(posterior @ u**2 - (posterior @ u) ** 2), 0.005
    )


def test_residual_latent_draw_follows_exact_conditional_distribution(rng):
    data = simulate_grouped_data(rng, groups=4000, size=3, sd=4)
    result = fit(data, "y ~ x + (1|g)", family="bernoulli")
    problem, effects = result.problem, result.effects
    latent = problem.to_reported_latent(
        draw_latent_from_posterior(problem, result.working.theta, rng)
    )
    # The distributions are skewed away from 0, so Laplace draws would have a negative mean here.
    signed_z_scores = (latent - effects["mean"]) / effects["sd"] * np.sign(effects["mean"])
    assert signed_z_scores.mean() == pytest.approx(0, abs=4 / 4000**0.5)
    assert signed_z_scores.std() == pytest.approx(1, abs=4 / 4000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", [None, "importance"])
def test_crossed_slope_effects_match_normal_posterior(likelihood, rng):
    g, h, x = np.arange(12).repeat(10), np.tile(np.arange(5), 24), rng.normal(2, 1, 120)
    y = rng.normal(0, 2, 12)[g] + rng.normal(size=12)[g] * x + 2 * np.sin(h) + rng.normal(size=120)
    algorithm = {"name": "auto", "likelihood": likelihood} if likelihood else "auto"
    data = {"y": y, "x": x, "g": g, "h": h}
    result = fit(data, "y ~ x + (1|h) + (x|g)", family="gaussian", algorithm=algorithm)
    intercept, slope, sd_h, sd0, sd1, corr, sd_resid = get_estimates(result)
    z = np.hstack([np.eye(5)[h], np.eye(12)[g].repeat(2, axis=1) * np.tile([x**0, x], (12, 1)).T])
    prior = np.diag([sd_h**2] * 5 + [0] * 24)
    prior[5:, 5:] = np.kron(np.eye(12), np.outer([sd0, sd1], [sd0, sd1]) * [[1, corr], [corr, 1]])
    gain = prior @ z.T @ np.linalg.inv(z @ prior @ z.T + sd_resid**2 * np.eye(120))
    mean, sd = gain @ (y - intercept - slope * x), np.sqrt((prior - gain @ z @ prior).diagonal())
    tolerance = 0.05 if likelihood else 1e-6
    assert (np.abs(result.effects[["mean", "sd"]].to_numpy().T - [mean, sd]) < tolerance * sd).all()
    np.testing.assert_allclose(result.predict(), intercept + slope * x + z @ result.effects["mean"])


def test_predict_handles_fitted_levels_new_levels_and_invalid_rows(rng):
    data = simulate_grouped_data(rng, "poisson").assign(t=2.0, arm=np.tile(["a", "b"], 160))
    data.index = data.index[::-1]
    result = fit(data, "y ~ x + arm + offset(log(t)) + (1|g)", family="poisson")
    intercept, slope, arm, sd = get_estimates(result)
    new_data = pd.DataFrame({"x": [1, 1, None], "arm": "b", "t": 5, "g": [7, 99, 7]}, list("pqr"))
    fixed_mean = 5 * np.exp(intercept + slope + arm)
    expected = fixed_mean * np.exp([result.effects["mean"][7], sd**2 / 2, np.nan])
    pd.testing.assert_series_equal(result.predict(new_data), pd.Series(expected, list("pqr")))
    marginal = result.predict(new_data[["x", "arm", "t"]], marginal=True)
    assert marginal["p"] == pytest.approx(expected[1])
    pd.testing.assert_series_equal(result.predict(), result.predict(data))
    for invalid_data, message in [
        (new_data.drop(columns="x"), "no column 'x'"),
        (new_data.drop(columns="g"), "no column 'g'; without it, ask for marginal"),
        (new_data.assign(arm="c"), "arm: 'c' is none of the levels that were fitted: a, b"),
        (new_data.assign(x="high"), "x: 'high' is not a finite number"),
        (
            new_data.assign(x=pd.Timestamp("2020-01-01")),
            "has dates in x, which was fitted as numbers",
        ),
        (new_data.assign(g="007"), "a fitted group in another spelling"),
    ]:
        with pytest.raises(InputError, match=message):
            result.predict(invalid_data)


def test_marginal_probability_matches_numerical_integral(rng):
    result = fit(simulate_grouped_data(rng, sd=4), "y ~ x + (1|g)", family="bernoulli")
    intercept, slope, sd = get_estimates(result)
    expected = integrate.quad(
        lambda u: expit(intercept + 3 * slope + sd * u) * stats.norm.pdf(u), -9, 9
    )[0]
    assert result.predict({"x": [3]}, marginal=True)[0] == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    "terms",
    [
        "poly(x, 3)",
        "scale(x) * factor(k)",
        "ns(x, 4) + cut(x, 3)",
        "bs(x, 5) + I(x > median(x))",
        "ordered(k) + relevel(factor(g %% 3), 2)",
        "x + (scale(x)|g:k)",
    ],
)
def test_predict_on_row_subset_reuses_fitted_bases_and_levels(terms, rng):
    data = simulate_grouped_data(rng).assign(k=np.arange(320) % 4 * 10)
    result = fit(data, f"eta ~ {terms}", family="gaussian")
    np.testing.assert_allclose(result.predict(data[5:7]), result.predict()[5:7])


@pytest.mark.parametrize("term", ["ar1(t|s)", "spatial(t, s)"])
def test_predictions_at_new_times_and_locations_match_kriging(term, rng):
    data = pd.DataFrame({"t": np.tile(np.arange(0, 120, 3), 2), "s": np.arange(2).repeat(40)})
    data["y"] = np.sin(data["t"] / 9 + 2 * data["s"]) + rng.normal(0, 0.3, 80)
    new_data = pd.DataFrame({"t": [-4, 3, 50, 125, 7], "s": [0, 1, 1, 0, 5]})
    result, all_rows = fit(data, f"y ~ {term}", family="gaussian"), pd.concat([data, new_data])
    mean, *term_parameters, sd_resid = get_estimates(result)
    dt, ds = (np.abs(np.subtract.outer(*[all_rows[name].to_numpy()] * 2)) for name in "ts")
    if term.startswith("ar1"):
        phi, sd_innov = term_parameters
        covariance = sd_innov**2 / (1 - phi**2) * phi**dt * (ds == 0)
    else:
        sd_spatial, spatial_range = term_parameters
        covariance = sd_spatial**2 * np.exp(-np.hypot(dt, ds) / spatial_range)
    weights = np.linalg.solve(covariance[:80, :80] + sd_resid**2 * np.eye(80), data["y"] - mean)
    np.testing.assert_allclose(
        result.predict(new_data), mean + covariance[80:, :80] @ weights, atol=1e-6
    )


def test_hmm_state_probabilities_match_enumeration(rng):
    y = rng.poisson(np.where(np.arange(120) // 10 % 2, 6, 2)).astype(float)
    data = pd.DataFrame({"y": y, "id": "long"})
    short_series = pd.DataFrame({"y": [1, 7, np.nan, 4, 3, 8], "id": "a"})
    model = {"name": "poisson_hmm", "initial": "uniform", "series": "id"}
    result = fit(pd.concat([data[:50], short_series, data[50:]], ignore_index=True), model=model)
    p12, p21, *rates = get_estimates(result)
    transitions = np.array([[1 - p12, p12], [p21, 1 - p21]])
    paths = np.indices([2] * 6).reshape(6, -1).T
    emissions = np.nan_to_num(stats.poisson.pmf(short_series["y"], np.take(rates, paths)), nan=1)
    joint = transitions[paths[:, :-1], paths[:, 1:]].prod(axis=1) * emissions.prod(axis=1)
    expected = joint @ paths / joint.sum()
    np.testing.assert_allclose(result.states["state2"][50:56], expected)
    np.testing.assert_allclose(result.predict(short_series)["state2"], expected)


def test_cli_writes_class_probabilities_that_match_bayes_rule(rng, tmp_path):
    y = np.append(rng.normal(5, 2, 80), rng.normal(0, 1, 60))
    pd.DataFrame({"y": y}).to_csv(tmp_path / "d.csv", index=False)
    arguments = ["--model", "normal_mixture", "--json", "--effects", tmp_path / "e.csv"]
    output = parse_printed_json(run_cli("fit", tmp_path / "d.csv", *arguments)[1])
    weight, mean1, mean2, sd1, sd2 = (row["estimate"] for row in output["parameters"])
    joint = stats.norm.pdf(y[:, None], [mean1, mean2], [sd1, sd2]) * [weight, 1 - weight]
    written = pd.read_csv(tmp_path / "e.csv", index_col="row")
    np.testing.assert_allclose(written, joint / joint.sum(axis=1, keepdims=True), atol=1e-9)


def make_mixed_options(formula, family, **options):
    return {"name": "mixed", "formula": formula, "family": family, **options}


TRUE_MODELS = {
    "sparse": (make_mixed_options("y ~ x + (1|group)", "bernoulli", size=2), [-1, 1, 3], 700),
    "few groups": (make_mixed_options("y ~ x + (1|group)", "gaussian", size=300), [0, 1, 3, 1], 5),
    "binomial": (make_mixed_options("cbind(y, m - y) ~ x", "binomial", trials=4), [-1, 2], 100),
    "counts": (make_mixed_options("y ~ x + (1|group)", "nbinom2", size=5), [0, 1, 1, 2], 300),
    "ordinal": (
        make_mixed_options("y ~ x + (1|group)", "ordinal", categories=4),
        [-1, 0, 2, 1, 1.5],
        100,
    ),
    "crossed": ({"name": "salamander", "size": 50}, [1, 0, -1, 1, 1.2, 1.2], 2),
    "series": (make_mixed_options("y ~ ar1(t)", "poisson", design="series"), [0.5, 0.8, 0.5], 1500),
    "volatility": ({"name": "volatility"}, [1, 0.95, 0.4], 1500),
    "hmm": ({"name": "poisson_hmm"}, [0.1, 0.2, 1, 6], 1500),
    "mixture": ({"name": "normal_mixture"}, [0.3, 0, 4, 1, 2], 1500),
    "lattice": ({"name": "autologistic"}, [0.1, 0.25], 900),
    "user model": ({"name": ROBUST_MODEL}, [1, 0.5, 0.6], 300),
}


@pytest.mark.parametrize("name", TRUE_MODELS)
def test_true_model_has_uniform_residuals_and_refits_its_simulation(name, rng, seed):
    options, truth, n = TRUE_MODELS[name]
    model = MODELS.build(options)
    data = pd.DataFrame(model.to_columns(model.simulate(np.array(truth, dtype=float), n, rng)))
    result = fit(data, model=model, tolerance=0.05)
    assert stats.kstest(result.residuals(seed), "uniform").pvalue > 1e-4
    refitted = fit(result.simulate(seed), model=model, tolerance=0.05).parameters
    z_scores = (refitted["estimate"] - result.parameters["estimate"]) / result.parameters["se"]
    assert 0 < z_scores.abs().max() < 5
    assert result.simulate(1).equals(result.simulate(1))
    assert len(result.plot().axes) >= len(truth) + 2


def test_misspecified_model_has_non_uniform_residuals(rng):
    y = rng.negative_binomial(1, 0.2, 600)
    result = fit({"y": y, "g": np.arange(600) // 20}, "y ~ (1|g)", family="poisson")
    assert stats.kstest(result.residuals(), "uniform").pvalue < 1e-6


def test_nbinom2_and_ordinal_fits_match_scipy_likelihood(rng):
    x = rng.normal(size=300)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + x / 2)))
    grade = np.digitize(x + rng.logistic(size=300), [-1, 0, 2])

    def nbinom_negative_loglik(theta):
        mean = np.exp(theta[0] + theta[1] * x)
        return -stats.nbinom.logpmf(y, theta[2], theta[2] / (theta[2] + mean)).sum()

    def compute_level_probabilities(theta):
        return np.diff(expit(np.r_[-np.inf, theta[:3], np.inf] - theta[3] * x[:, None]))

    def ordinal_negative_loglik(theta):
        return -np.log(compute_level_probabilities(theta)[range(300), grade]).sum()

    levels = ["none", "mild", "bad", "worst"]
    ordinal = pd.Categorical.from_codes(grade, levels)
    for family, response, start, negative_loglik in [
        ("nbinom2", y, [1, 0.5, 2], nbinom_negative_loglik),
        ("ordinal", ordinal, [-1, 0, 2, 1], ordinal_negative_loglik),
    ]:
        result = fit(pd.DataFrame({"y": response, "x": x}), "y ~ x", family=family)
        expected = optimize.minimize(negative_loglik, start, method="Nelder-Mead", tol=1e-7)
        np.testing.assert_allclose(get_estimates(result), expected.x, atol=1e-3)
        assert result.loglik == pytest.approx(-expected.fun)
    assert list(get_estimates(result).index) == ["none|mild", "mild|bad", "bad|worst", "x"]
    np.testing.assert_allclose(
        result.predict()[levels], compute_level_probabilities(expected.x), atol=1e-3
    )
    with pytest.raises(InputError, match="is text, which has no order"):
        fit({"y": list(ordinal), "x": x}, "y ~ x", family="ordinal")


@pytest.mark.parametrize("random_term", ["", " + (1|g)"])
def test_nbinom2_poisson_limit_is_boundary_and_separated_ordinal_is_unreliable(random_term, rng):
    data = simulate_grouped_data(rng)
    data["count"], data["grade"] = (
        rng.binomial(4, expit(data["eta"] / 3)),
        np.digitize(data["x"], [-1, 1]),
    )
    result = fit(data, "count ~ x" + random_term, family="nbinom2", intervals=True)
    poisson = fit(data, "count ~ x" + random_term, family="poisson")
    assert (result.status, result.loglik) == ("boundary", pytest.approx(poisson.loglik, abs=0.01))
    dispersion = result.parameters.iloc[-1]
    assert 0 < dispersion["lower"] < dispersion["estimate"] == dispersion["upper"] == np.inf
    assert fit(data, "grade ~ x" + random_term, family="ordinal").status == "unreliable"


def test_weighted_proportion_fit_equals_count_fit():
    seeds = pd.read_csv(ROOT / "examples" / "seeds.csv")
    seeds["fraction"] = (seeds["grown"] / seeds["sown"]).round(3)
    count_fit = fit(seeds, "cbind(grown, sown - grown) ~ water + (1|tray)", family="binomial")
    options = {"family": "binomial", "weights": "sown"}
    weighted_fit = fit(seeds, "fraction ~ water + (1|tray)", **options)
    pd.testing.assert_frame_equal(weighted_fit.parameters, count_fit.parameters)
    for formula, message in [
        ("grown", "is not a proportion"),
        ("I(fraction / 3)", "not a whole number"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(seeds, f"{formula} ~ water", **options)


def test_html_repr_escapes_parameter_names(rng):
    result = fit(
        simulate_grouped_data(rng).assign(k=np.tile(["a", "<b>"], 160)),
        "y ~ 0 + k",
        family="bernoulli",
    )
    assert "k&lt;b&gt;" in result._repr_html_()


def test_cli_and_workflow_write_identical_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text("water,tray\n3,new\n")
    options = {"formula": "grown ~ water + (1|tray)", "family": "nbinom2", "new": "new.csv"}
    options |= {"against": "grown ~ (1|tray)"}
    data = ROOT / "examples" / "seeds.csv"
    flags = [(f"--{key}", value) for key, value in options.items()]
    flags += [(f"--{key}", f"{key}.csv") for key in ("predictions", "residuals", "effects")]
    exit_code, output = run_cli("fit", data, *itertools.chain(*flags), "--json", "--intervals")
    Workflow(tmp_path).run({"fits": {"mine": options | {"data": str(data), "intervals": True}}})
    output_directory = tmp_path / "results" / "mine"
    stored = json.loads((output_directory / "fit.json").read_text())
    assert (exit_code, stored | {"seconds": 0}) == (0, parse_printed_json(output) | {"seconds": 0})
    cli_stems = {"new_predictions": "predictions", "residuals": "residuals", "effects": "effects"}
    for workflow_stem, cli_stem in cli_stems.items():
        expected = (output_directory / f"{workflow_stem}.csv").read_text()
        assert (tmp_path / f"{cli_stem}.csv").read_text() == expected
    assert (tmp_path / "results" / "report.html").read_text().count("<img") == 4
    assert run_cli("verify", "results")[0] == 0
    assert run_cli("fit", data, *itertools.chain(*flags), "--plot", "new.csv")[0] == 2
