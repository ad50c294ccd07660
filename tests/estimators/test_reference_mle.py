"""The reference MLE is accurate, and independent of `auto`."""

from dataclasses import replace

import numpy as np
import pytest

from latentmc.data.table import DataTable
from latentmc.estimators.base import compute_natural_estimates
from latentmc.estimators.reference import find_reference_fit
from latentmc.estimators.search import newton as search
from latentmc.models import MODELS
from latentmc.models.mixed.proposal import MixedModelProposal
from latentmc.pipeline.tables.results import filter_rows
from reference.likelihoods import find_local_mle, make_intercept_loglik, make_nested_loglik
from support import build_study, make_gaussian_study, simulate_grouped_data

GRID = {"n": [30], "s": [10_000], "phi": [{"from": "default"}], "algorithm": ["auto", "qmcem"]}
LOGIT_NORMAL = make_gaussian_study(
    GRID, model="logit_normal", truth={"x": 2, "sd_group": 1.3}, replicates=2
)


def fit_reference(data, formula, family):
    model = MODELS.build({"name": "mixed", "formula": formula, "family": family})
    problem = model.read(DataTable.from_source(data, model.columns))
    result = find_reference_fit(problem)
    return result, compute_natural_estimates(problem, result)


def assert_matches_exact_mle(result, estimates, loglik):
    mle, se, max_loglik = find_local_mle(loglik, estimates.estimate, estimates.se)
    assert (result.reference_method, result.loglik) == (
        "quadrature",
        pytest.approx(max_loglik, abs=2e-3),
    )
    np.testing.assert_array_less(np.abs(estimates.estimate - mle) / se, 3e-3)
    np.testing.assert_allclose(estimates.se, se, rtol=0.01)


@pytest.mark.parametrize(("family", "sd"), [("bernoulli", 3), ("poisson", 1)])
def test_reference_matches_exact_mle_for_one_factor(family, sd, rng):
    data = simulate_grouped_data(rng, family, sd=sd)
    x = np.c_[np.ones(len(data)), data["x"]]
    loglik = make_intercept_loglik(family, data["y"].to_numpy(), x, data["g"].to_numpy())
    assert_matches_exact_mle(*fit_reference(data, "y ~ x + (1|g)", family), loglik)


def test_reference_matches_exact_mle_for_unequal_nested_blocks():
    rng = np.random.default_rng(1)  # With this seed both variance estimates are positive.
    inner, outer_of_inner = np.arange(36).repeat(8), np.repeat(np.arange(24), [1, 2] * 12)
    effects = rng.normal(0, 1.2, 24)[outer_of_inner] + rng.normal(0, 1.2, 36)
    y = (effects[inner] + rng.logistic(size=len(inner)) > 0).astype(float)
    data = {"y": y, "a": outer_of_inner[inner], "b": inner}
    loglik = make_nested_loglik("bernoulli", y, np.ones((len(y), 1)), inner, outer_of_inner)
    assert_matches_exact_mle(*fit_reference(data, "y ~ (1|a) + (1|b)", "bernoulli"), loglik)


def patch_search_with_bias(monkeypatch):
    original = search.finalise_mc_error_and_status

    def build_biased_fit(*arguments):
        fit = original(*arguments)
        return replace(fit, theta=fit.theta + np.sqrt(fit.covariance.diagonal()))

    monkeypatch.setattr(search, "finalise_mc_error_and_status", build_biased_fit)


def patch_integral_with_bias(monkeypatch):
    original = MixedModelProposal.compute_log_weights_scores_and_ess

    def compute_biased_weights(self, draws, details):
        result = original(self, draws, details)
        result.log_weights[:] += 0.25 * abs(self.theta[-1])
        result.scores[:, -1:] += 0.25 * np.sign(self.theta[-1])
        return result

    monkeypatch.setattr(
        MixedModelProposal, "compute_log_weights_scores_and_ess", compute_biased_weights
    )


@pytest.mark.parametrize("apply_patch", [patch_search_with_bias, patch_integral_with_bias])
def test_biased_auto_ranks_last_and_unbiased_algorithm_stays_ok(
    apply_patch, tmp_path, monkeypatch, seed
):
    apply_patch(monkeypatch)
    results = build_study(LOGIT_NORMAL, tmp_path, seed, ["comparison", "leaderboard"])
    leaderboard = results.load_table("leaderboard")
    assert list(leaderboard["algorithm"]) == ["qmcem", "auto"]
    assert leaderboard["error"].iloc[-1] > 0.5
    assert set(leaderboard["reference"]) == {"quadrature"}
    assert set(filter_rows(results.runs, algorithm="qmcem")["status"]) == {"ok"}


def test_tables_record_reference_method(tmp_path):
    one_step = {"name": "mcem", "most_iterations": 1}
    axes = {"s": [50], "phi": [{"from": "truth"}], "algorithm": [one_step]}
    series = {"model": "volatility", "truth": {"sigma": 1, "phi": 0.8, "sd_innov": 0.9}, "n": [80]}
    crossed = {"name": "salamander", "formula": "y ~ 0 + (1|female) + (1|male)", "size": 4}
    crossed = {"model": crossed | {"family": "poisson"}, "truth": {"sd_female": 1, "sd_male": 1}}
    grids = [axes | {"n": [15]}, axes | series, axes | crossed | {"n": [3]}]
    settings = make_gaussian_study(replicates=1) | {"grid": grids}
    results = build_study(settings, tmp_path, table_names=["comparison"])
    assert list(results.load_table("comparison")["reference"]) == ["exact", "filter", "auto"]
    assert list(results.load_table("summary")["reference"]) == [
        "exact",
        *["filter"] * 3,
        *["auto"] * 2,
    ]
