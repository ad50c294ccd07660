"""Formulas follow R's semantics or raise a specific error. The expected values come from R."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from latentmc import InputError, fit
from latentmc.data.formula.functions import FUNCTIONS
from latentmc.data.formula.terms import Formula
from latentmc.data.table import DataTable
from latentmc.models.families.gaussian import GaussianFamily
from latentmc.models.mixed.design import DesignMatrices
from reference.likelihoods import log_response_density
from support import (
    FIXTURES,
    ROOT,
    build_study,
    make_gaussian_study,
    parse_printed_json,
    run_cli,
    simulate_grouped_data,
)

CASE_DIRECTORY = FIXTURES / "cases"
DATA = pd.read_csv(CASE_DIRECTORY / "formulas.csv")


def load_cases(file_name, id_key):
    cases = json.loads((CASE_DIRECTORY / file_name).read_text())
    return [pytest.param(case, id=case[id_key]) for case in cases]


def convert_name(name):
    """Return the latentmc name of the R coefficient `name`."""
    return {"(Intercept)": "intercept"}.get(name, name.replace("as.factor(dose)", "dose"))


@pytest.mark.parametrize("case", load_cases("formulas.json", "formula"))
def test_fit_matches_lme4(case):
    result = fit(DATA, case["formula"], family="gaussian")
    expected = case["coefficients"]
    coefficients = result.parameters.head(len(expected))
    assert (result.status, list(coefficients["name"])) == ("ok", list(map(convert_name, expected)))
    assert result.loglik == pytest.approx(case["loglik"], abs=1e-5)
    errors = (coefficients["estimate"] - list(expected.values())) / coefficients["se"]
    assert np.abs(errors).max() < 1e-3


@pytest.mark.parametrize("case", load_cases("model_matrices.json", "formula"))
def test_design_matrix_matches_r_model_matrix(case):
    """cases/model_matrices.R wrote each column's name, and its product with sin 1, sin 2, …"""
    formula = Formula(case["formula"])
    table = DataTable.from_source(CASE_DIRECTORY / "gaps.csv", formula.columns)
    basis = DesignMatrices(formula, table, GaussianFamily(), formula.response).basis
    products = (
        np.sin(np.arange(1, len(table) + 1)) @ basis.x @ np.linalg.inv(basis.natural_transform)
    )
    assert (len(table), list(basis.names)) == (case["rows"], list(map(convert_name, case["names"])))
    assert products == pytest.approx(case["products"], rel=1e-7, abs=1e-7)


def test_every_formula_function_is_compared_with_r_and_documented():
    r_cases = (CASE_DIRECTORY / "model_matrices.json").read_text()
    documentation = (ROOT / "docs" / "formulas.md").read_text()
    assert [name for name in FUNCTIONS if f"{name}(" not in r_cases] == []
    assert [name for name in FUNCTIONS if f"`{name}" not in documentation] == []


@pytest.mark.parametrize("case", load_cases("fits.json", "file"))
def test_regression_case_gives_expected_fit_or_error(case):
    exit_code, output = run_cli("fit", CASE_DIRECTORY / case["file"], *case["arguments"], "--json")
    if "refusal" in case:
        assert (exit_code, case["refusal"] in output) == (2, True), output
        return
    result = parse_printed_json(output)
    estimates = {row["name"]: row["estimate"] for row in result["parameters"]}
    assert (result["status"], result["loglik"]) == ("ok", pytest.approx(case["loglik"], abs=2e-3))
    assert {k: estimates[k] for k in case["estimate"]} == pytest.approx(case["estimate"], abs=5e-4)
    assert case.get("note", "") in "\n".join(result["notes"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ s(x)", "unknown function s; did you mean 'sd'? allowed: I, c, abs"),
        ("y ~ np.log(z)", "unknown function np.log"),
        ("y ~ I(__import__('os').getpid())", "has no operator before .getpid"),
        ("y ~ eval('x')", "unknown function eval"),
        ("y ~ x[1]", "cannot contain [; "),
        ("y ~ I(x %o% z)", "cannot contain %o%; "),
        ("y ~ I(x > 0 || z > 5)", "inside a term the operators are + - * / ^"),
        ("y ~ I(x<-1)", "write x < -1"),
        ("y ~ I(0 < x < 1)", "chains two comparisons"),
        ("y ~ I((a = 'low'))", "a comparison is written =="),
        ("y ~ I(a == c('low', 'Mid'))", "to test a set, use %in%"),
        ("y ~ I(a > 'low')", "needs numbers, and has text"),
        ("y ~ I(t:x)", "joins columns with a colon"),
        ("y ~ poly(z, deg = 2)", "deg is unknown or repeated; poly takes x, degree, raw"),
        ("y ~ poly(x, z, degree = 2)", "give options by name"),
        ("y ~ poly(dose, 3)", "more distinct values than its degree"),
        ("y ~ poly(x, 100000)", "degree takes an integer from 1 to 200"),
        ("y ~ ns(x, df = 1e9)", "df takes an integer"),
        ("y ~ I(t %in% 1:1e12)", "which is the limit"),
        ("y ~ g * factor(t) * a", "540 coefficients"),
        ("y ~ (" + " + ".join(f"I(x^{k})" for k in range(40)) + ")^40", "over 2,000 terms"),
        ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "over 250 terms or brackets"),
        ("y ~ factor(a, levels = c('low', 'high'))", "row 1 (and"),
        ("y ~ relevel(factor(a), ref = 'lwo')", "did you mean 'low'"),
        ("y ~ as.numeric(a)", "as.numeric(factor(…)) numbers the levels"),
        ("y ~ 2 * x", "arithmetic goes inside I(…)"),
        ("y ~ x + 1|g", "a random term looks like (1 + x|group)"),
        ("y ~ x:(1|g)", "is added on its own"),
        ("y ~ x + (1|g + a)", "cannot group by g + a"),
        ("y ~ ar1(factor(t) + 0|g)", "write ar1(time) or ar1(time|series)"),
        ("y ~ y + x", "has its response y among the terms"),
        ("factor(a) ~ x", "where numbers are needed"),
        ("y ~ a * b + I(a == 'low')", 'I(a == "low")TRUE is collinear with alow'),
        ("y ~ x + a:I(2 * x)", "is collinear with x"),
    ],
    ids=lambda text: text[:30],
)
def test_unsupported_formula_is_rejected_with_specific_message(formula, message):
    with pytest.raises(InputError) as error_info:
        fit(DATA, formula, family="gaussian")
    assert message in str(error_info.value)


def test_notes_report_power_without_effect_and_absent_level():
    notes = fit(DATA, "y ~ x^2 + I(a %in% c('low', 'mid'))", family="gaussian").notes
    assert [("I(x^2)" in note, "no row has the level 'mid'" in note) for note in notes] == [
        (False, True),
        (True, False),
    ]


def test_mean_of_missing_values_error_suggests_na_rm():
    with pytest.raises(InputError, match=r"mean\(w\) is NA.*na\.rm = TRUE"):
        fit(CASE_DIRECTORY / "gaps.csv", "y ~ I(w - mean(w))", family="gaussian")


def test_column_shadows_constant_only_on_exact_name_match():
    def fit_slope(data, term):
        return fit(data, f"y ~ {term}", family="gaussian").parameters["estimate"][1]

    assert fit_slope(DATA, "I(x * T)") == pytest.approx(fit_slope(DATA, "x"))  # t is a column
    assert fit_slope(DATA, "T") == pytest.approx(fit_slope(DATA, "t"))
    assert fit_slope(DATA.assign(pi=DATA["z"]), "I(x * pi)") == pytest.approx(
        fit_slope(DATA, "x:z")
    )


@pytest.mark.parametrize("family", ["bernoulli", "probit", "poisson"])
def test_formula_without_latent_term_fits_glm(family, rng):
    data = simulate_grouped_data(rng, family, sd=0)
    options = (
        {"family": "bernoulli", "link": "probit"} if family == "probit" else {"family": family}
    )
    x, y = data["x"].to_numpy(), data["y"].to_numpy()

    def compute_loss(beta):
        return -log_response_density(family, y, beta[0] + beta[1] * x + x**2 / 5).sum()

    optimum, h = optimize.minimize(compute_loss, [0, 0], tol=1e-10), 1e-3 * np.eye(2)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(i * j * compute_loss(optimum.x + i * a + j * b) for i, j in signs) / 4e-6 for a in h]
        for b in h
    ]
    result = fit(data, "y ~ x + offset(x^2 / 5)", start={"intercept": 800}, **options)
    assert (result.status, result.draws, result.loglik) == ("ok", 0, pytest.approx(-optimum.fun))
    assert list(result.parameters["estimate"]) == pytest.approx(optimum.x, abs=1e-5)
    se = np.sqrt(np.linalg.inv(hessian).diagonal())
    assert list(result.parameters["se"]) == pytest.approx(se, rel=1e-4)
    with pytest.raises(InputError, match="mcem needs latent values"):
        fit(data, "y ~ x", algorithm="mcem", **options)
    with pytest.raises(InputError, match="separation: zTRUE can"):
        fit(data.assign(z=(y == 0) & (x > 0)), "y ~ x + z", **options)


def test_linear_model_matches_closed_form_and_runs_in_study(tmp_path):
    regression, row_count = stats.linregress(DATA["x"], DATA["y"]), len(DATA)
    sd = np.std(DATA["y"] - regression.slope * DATA["x"])
    parameters = fit(DATA, "y ~ x", family="gaussian").parameters
    assert list(parameters["estimate"]) == pytest.approx(
        [regression.intercept, regression.slope, sd]
    )
    expected = [regression.stderr * math.sqrt(1 - 2 / row_count), sd / math.sqrt(2 * row_count)]
    assert list(parameters["se"][1:]) == pytest.approx(expected)

    model = {"name": "mixed", "formula": "y ~ x", "family": "gaussian"}
    grid = {"n": [20], "s": [1], "phi": [{"from": "default"}], "algorithm": ["auto"]}
    truth = {"intercept": 1, "x": 2, "sd_resid": 0.5}
    runs = build_study(
        make_gaussian_study(grid, model=model, truth=truth, data="fresh"), tmp_path
    ).runs
    assert set(runs["status"]) == {"ok"}
    assert ((runs["estimate"] - runs["truth"]).abs() < 5 * runs["se"]).all()
