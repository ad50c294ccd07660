"""Fits with fixed parameters, and likelihood ratio tests of nested models."""

import numpy as np
import pytest
from scipy import stats

from latentmc import InputError, compare, fit
from support import (
    simulate_grouped_data,
)


@pytest.mark.parametrize(
    ("formula", "fix", "reduced_formula"),
    [
        ("y ~ x + (1|g)", {"x": 0}, "y ~ 1 + (1|g)"),
        ("y ~ x + (1|g)", {"x": 0.5}, "y ~ offset(x / 2) + (1|g)"),
        ("y ~ x + (1|g)", {"sd_g": 0}, "y ~ x"),
        ("y ~ x + (x|g)", {"corr_g_x": 0}, "y ~ x + (x||g)"),
        ("y ~ x + (x|g)", {"sd_g_x": 0}, "y ~ x + (1|g)"),
        ("y ~ x + (x|g)", {"sd_g": 0}, "y ~ x + (0 + x|g)"),
        ("y ~ x + ar1(t)", {"sd_innov": 0}, "y ~ x"),
        ("y ~ x + ar1(t)", {"phi": 0}, "y ~ x + (1|t)"),
    ],
)
def test_fixed_parameter_fit_matches_reduced_formula(formula, fix, reduced_formula, rng):
    data = simulate_grouped_data(rng, "poisson", groups=30, sd=0.8).assign(
        x=lambda frame: frame["x"] + 1, t=range(240)
    )
    data["y"] += rng.poisson(np.exp(rng.normal(0, 0.5, 30)[data["g"]] * data["x"]))
    constrained = fit(data, formula, family="poisson", fix=fix)
    reduced = fit(data, reduced_formula, family="poisson")
    assert (constrained.status, constrained.loglik) == (
        reduced.status,
        pytest.approx(reduced.loglik, abs=0.02),
    )
    assert constrained.aic == pytest.approx(reduced.aic, abs=0.04)
    actual, expected = (result.parameters.set_index("name") for result in (constrained, reduced))
    assert actual.loc[list(fix), "estimate"].tolist() == list(fix.values())
    for name in actual.index.intersection(expected.index):
        se = expected["se"][name]
        assert actual["estimate"][name] == pytest.approx(expected["estimate"][name], abs=0.02 * se)
        assert actual["se"][name] == pytest.approx(se, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix": {"xx": 0}}, "fix: unknown parameter 'xx'; did you mean 'x'"),
        ({"fix": {"sd_g": -1}}, "between 0 and inf"),
        ({"fix": {"x": 0}, "algorithm": "saem"}, "auto or laplace"),
        ({"weights": "x"}, "need the family binomial"),
    ],
)
def test_fit_rejects_invalid_fix_and_weights_options(options, message, rng):
    with pytest.raises(InputError, match=message):
        fit(simulate_grouped_data(rng), "y ~ x + (1|g)", family="bernoulli", **options)


@pytest.mark.parametrize(
    ("null_formula", "full_formula", "weights"),
    [
        ("y ~ 1 + (1|g)", "y ~ x + (1|g)", {1: 1}),
        ("y ~ x + (1|g)", "y ~ poly(x, 3) + (1|g)", {2: 1}),
        ("y ~ x", "y ~ x + (1|g)", {1: 0.5}),
        ("y ~ x + (1|g)", "y ~ x + (x|g)", {1: 0.5, 2: 0.5}),
        ("y ~ x + (x||g)", "y ~ x + (x|g)", {1: 1}),
        ("y ~ x", "y ~ x + (1|g) + (1|h)", {1: 0.5, 2: 0.25}),
    ],
)
def test_likelihood_ratio_p_value_uses_chi_squared_mixture(
    null_formula, full_formula, weights, rng
):
    data = simulate_grouped_data(rng, groups=15, sd=0.4).assign(h=np.arange(120) % 8)
    data["y"] = data["eta"] + rng.normal(0, 0.4, 15)[data["g"]] * data["x"] + rng.normal(size=120)
    null_fit, full_fit = (
        fit(data, null_formula, family="gaussian"),
        fit(data.sample(frac=1), full_formula, family="gaussian"),
    )
    test = compare(full_fit, null_fit)
    assert test.statistic == pytest.approx(2 * (full_fit.loglik - null_fit.loglik), abs=1e-3)
    expected_p = sum(weight * stats.chi2.sf(test.statistic, df) for df, weight in weights.items())
    assert test.p == pytest.approx(expected_p if test.statistic else 1)


def test_compare_rejects_incompatible_fits(rng):
    data = simulate_grouped_data(rng, "poisson").assign(w=rng.normal(size=320))
    full_fit = fit(data, "y ~ x + (1|g)", family="poisson")
    incomplete_data = data.assign(w=data["w"].mask(data.index == 3))
    for other_fit, message in [
        (fit(data[1:], "y ~ (1|g)", family="poisson"), "different rows, 319 and 320"),
        (fit(simulate_grouped_data(rng, "poisson"), "y ~ (1|g)", family="poisson"), "equally many"),
        (fit(data, "I(2 * y) ~ (1|g)", family="poisson"), "different responses"),
        (fit(data, "y ~ w", family="poisson"), "not nested"),
        (fit(data, "y ~ 1", family="gaussian"), "different families"),
        (fit(data, "y ~ (1|g)", family="poisson", algorithm="laplace"), "Laplace"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(other_fit, full_fit)
    assert fit(incomplete_data, "y ~ x + w", family="poisson", against="y ~ x").test.df == 1
    overdispersed = fit(data, "y ~ x", family="nbinom2", against={"family": "poisson"})
    assert overdispersed.test.null == "0.5 chi2(0) + 0.5 chi2(1)"


def test_nesting_check_accounts_for_fixed_parameters_terms_and_responses(rng):
    data = simulate_grouped_data(rng, groups=12).assign(w=rng.normal(size=96), t=np.arange(96) % 8)

    def fit_gaussian(formula, **fix):
        return fit(data, formula, family="gaussian", fix=fix)

    data["eta"] += rng.normal(size=96)
    data["other"] = rng.permutation(data["eta"])
    assert compare(fit_gaussian("eta ~ x + w", w=0), fit_gaussian("eta ~ x + t")).df == 1
    assert compare(fit_gaussian("eta ~ offset(x)"), fit_gaussian("eta ~ x + w", x=1)).df == 1
    unidentified_fit = fit_gaussian("eta ~ x + (x|g)", sd_g=0, corr_g_x=0.5)
    assert unidentified_fit.loglik == pytest.approx(
        fit_gaussian("eta ~ x + (0 + x|g)").loglik, abs=1e-3
    )
    for null_fit, full_fit in [
        (fit_gaussian("eta ~ x"), fit_gaussian("other ~ x + w")),
        (fit_gaussian("eta ~ (1|t)", sd_t=0.5), fit_gaussian("eta ~ x + w")),
        (fit_gaussian("eta ~ I(2 * w)"), fit_gaussian("eta ~ x + w + t", w=0)),
        (fit_gaussian("eta ~ ar1(t|g)"), fit_gaussian("eta ~ x + ar1(g|t)")),
    ]:
        with pytest.raises(InputError, match=r"not nested|different responses"):
            compare(null_fit, full_fit)
    with pytest.raises(InputError, match="is the larger model"):
        fit(data, "eta ~ 1", family="gaussian", against="eta ~ x")
