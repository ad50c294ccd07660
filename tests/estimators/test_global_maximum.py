"""`auto` finds the global maximum, and reports when no finite maximum exists."""

import numpy as np
import pytest
from scipy import stats

from latentmc import UserModel, fit
from latentmc.estimators.search import multistart
from reference.likelihoods import assert_matches_mle, find_local_mle, make_ar1_loglik
from support import FIXTURES, simulate_grouped_data

CASE_DIRECTORY = FIXTURES / "cases"


@pytest.mark.parametrize(
    ("name", "formula", "family", "status", "loglik", "expected"),
    [
        ("two_maxima_binomial", "cbind(y, m - y) ~ (1|g)", "binomial", "boundary", -17.619,
         {"intercept": -2.04031, "sd_g": 0}),
        ("two_maxima_gaussian", "y ~ (1|g)", "gaussian", "boundary", -157.610,
         {"intercept": 0.0552, "sd_g": 0, "sd_resid": 1.20843}),
        ("two_maxima_ar1", "y ~ ar1(t)", "gaussian", "boundary", -50.175,
         {"intercept": -0.3988, "phi": -1, "sd_innov": 0.00035, "sd_resid": 1.32538}),
        ("small_variance", "y ~ (1|batch/cask)", "gaussian", "ok", -124.056, {"sd_batch": 0.4364}),
    ],
    ids=lambda value: value if str(value).startswith(("two", "small")) else "",
)  # fmt: skip
def test_auto_finds_known_global_maximum(name, formula, family, status, loglik, expected, seed):
    """The expected values come from quadrature, closed forms and lme4."""
    result = fit(CASE_DIRECTORY / f"{name}.csv", formula, family=family, seed=seed)
    estimates = result.parameters.set_index("name")["estimate"]
    assert (result.status, result.loglik) == (status, pytest.approx(loglik, abs=2e-3))
    assert estimates[list(expected)].to_dict() == pytest.approx(expected, abs=2e-3)


def compute_one_way_profile(y, g):
    """Return the profile log-likelihood on a grid of ratios of group to residual variance."""
    sizes = np.bincount(g)
    means = np.bincount(g, y) / sizes
    variances = 1 / sizes + np.append(0, np.geomspace(1e-4, 1e3, 2000))[:, None]
    intercepts = (means / variances).sum(axis=1) / (1 / variances).sum(axis=1)
    between_groups = ((means - intercepts[:, None]) ** 2 / variances).sum(axis=1)
    sum_of_squares = ((y - means[g]) ** 2).sum() + between_groups
    log_determinants = np.log(variances * sizes).sum(axis=1)
    return -(len(y) * (1 + np.log(2 * np.pi * sum_of_squares / len(y))) + log_determinants) / 2


def generate_bimodal_datasets(rng, dataset_count):
    """Yield (data, maximum log-likelihood) with local maxima at sd_g = 0 and at sd_g > 0."""
    while dataset_count:
        sizes = np.append(rng.integers(15, 200, rng.integers(1, 4)), rng.integers(1, 3, 4))
        g = np.arange(len(sizes)).repeat(sizes)
        y = rng.normal(rng.normal(0, np.where(sizes > 3, 0.05, 2))[g])
        profile = compute_one_way_profile(y, g)
        is_increasing = np.diff(profile) > 0
        if not is_increasing[0] and is_increasing.any():
            dataset_count -= 1
            yield {"y": y, "g": g}, profile.max()


def test_finding_higher_of_two_maxima_requires_restarts(rng, monkeypatch):
    datasets = list(generate_bimodal_datasets(rng, 60))

    def compute_max_shortfall():
        return max(
            max_loglik - fit(data, "y ~ (1|g)", family="gaussian").loglik
            for data, max_loglik in datasets
        )

    assert abs(compute_max_shortfall()) < 0.006
    monkeypatch.setattr(multistart, "_generate_restart_thetas", lambda _: [])
    assert compute_max_shortfall() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed_offset", range(4))
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_fit_without_finite_maximum_is_unreliable(link, seed_offset, seed):
    options = {"family": "bernoulli", "link": link, "seed": seed + seed_offset}
    result = fit(CASE_DIRECTORY / "no_maximum.csv", "y ~ x + (1|group)", **options)
    assert (result.status, "no finite maximum" in result.reason) == ("unreliable", True)


@pytest.mark.parametrize("origin", [2000, 1e5])
def test_uncentred_covariate_gives_boundary_fit_on_ridge(origin, rng):
    g, t = np.indices((20, 6)).reshape(2, -1)
    data = {"y": rng.normal(rng.normal(size=20)[g]), "g": g, "t": t}
    result = fit(data | {"year": origin + t}, "y ~ year + (year||g)", family="gaussian")
    assert (result.status, "ridge" in result.reason) == ("boundary", True)
    assert result.loglik > fit(data, "y ~ t + (1|g)", family="gaussian").loglik - 0.006
    assert "ridge" not in fit(data, "y ~ t + (t||g)", family="gaussian").reason


def test_auto_finds_global_maximum_in_phi_for_white_noise():
    y = np.random.default_rng(10).normal(size=500)
    result = fit({"y": y}, model="volatility")

    def log_density(values, u):
        return stats.norm.logpdf(y[:, None], 0, values[0] * np.exp(u / 2))

    loglik = make_ar1_loglik(log_density, np.arange(500))
    mle = assert_matches_mle(result, loglik)
    assert loglik(mle) > find_local_mle(loglik, [1, -0.35, 0.13], [0.03, 0.3, 0.1])[2] + 0.5


def test_fit_is_unconverged_when_budget_leaves_another_maximum_unchecked():
    y, m = [149, 176, 5, 1, 0, 0, 0], np.array([299, 386, 6, 6, 6, 2, 3])
    data = {"y": y, "m": m, "g": range(7)}
    large_budget, small_budget = (
        fit(data, "cbind(y, m - y) ~ (1|g)", family="binomial", draws=draws) for draws in (1e5, 400)
    )
    assert large_budget.status.is_reliable
    assert large_budget.loglik > small_budget.loglik + 0.1
    assert (small_budget.status, "another maximum" in small_budget.reason) == ("unconverged", True)


class Logistic(UserModel):
    parameters = {"a": "real", "b": "real", "sd": "positive"}
    variables, groups = ("y", "x"), ("g",)

    def log_density(self, p, z, data):
        eta = p.a + p.b * data["x"] + p.sd * z[:, data["g"]]
        row_logliks = data["y"] * eta - np.logaddexp(0, eta)
        return self.sum_by(row_logliks, data["g"]) + stats.norm.logpdf(z)


def test_user_model_with_divergent_parameter_is_not_reliable(rng, seed):
    data = simulate_grouped_data(rng, groups=20, size=6).assign(x=np.arange(120) % 6 == 0)
    assert not fit(
        data.assign(y=data["y"] | data["x"]), model=Logistic, seed=seed
    ).status.is_reliable


def test_zero_residual_sd_is_reported_as_zero_without_se():
    result = fit({"y": np.sin(np.arange(60) / 4), "t": range(60)}, "y ~ ar1(t)", family="gaussian")
    estimate, se = result.parameters.iloc[-1][["estimate", "se"]]
    assert (result.status, estimate, np.isnan(se)) == ("boundary", 0, True)
