"""Compare random formulas with R's model.matrix: `formulas.py [COUNT [SEED]]`. Needs Rscript."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from latentmc import InputError
from latentmc.data.formula.terms import Formula
from latentmc.data.table import DataTable
from latentmc.models.families.gaussian import GaussianFamily
from latentmc.models.mixed.design import DesignMatrices

ROW_COUNT = 400
GRAMMAR = {
    "column": ["x", "z", "t", "w", "dose"],
    "number": [
        "{column}", "{column}", "{column}", "({number} + {number})", "{column} * {number}",
        "{number} / z", "-{column}^2", "2^-x", "t %% 3", "(x - t) %% 2", "t %/% 4", "x %/% 0.5",
        "log(z)", "log(z, 2)", "log(base = 3, z)", "log10(z)", "log1p(z)", "sqrt(z)", "exp(x / 3)",
        "abs({number})", "sin(2 * pi * t / 7)", "atan({number})", "tanh(x)", "plogis({number})",
        "floor({number})", "ceiling(x)", "round(z, 1)", "round(t / 2)", "sign(x)", "trunc(x)",
        "pmax({number}, 0)", "pmin({number}, {number}, 3)", "pmax(w, x, na.rm = TRUE)",
        "ifelse({test}, {number}, {number})", "ifelse(is.na(w), 0, w)", "ifelse(x > 1, NA, z)",
        "(z - mean(z)) / sd(z)", "x / var(x)", "w - median(w, na.rm = T)", "z / max(z) - min(x)",
        "pmin(z, quantile(z, 0.8))", "as.numeric({test})", "as.integer(z)", "({test}) + ({test})",
        "as.numeric(factor(a))", "as.numeric(as.character(factor(dose)))", "x * flag",
        "as.numeric(day - as.Date('2021-01-01'))",
    ],
    "test": [
        "flag", "{column} > 0.5", "{number} <= 1.005", "t != 3", "t == 2 | x < -1", "!flag",
        "({test}) & ({test})", "!({test}) | w >= 0", "!t > 3 & flag", "a == 'low'", 'b != "no"',
        "a %in% c('low', 'Mid')", "t %in% 2:4", "dose %in% c(1, 100)", "is.na(w)", "flag == T",
        "k == 'p'", "k %in% c('q')", "day > '2021-02-01'", "z > median(z)",
    ],
    "variable": [
        *["x", "z", "w", "a", "b", "k", "flag", "t"] * 4, "day", "I({number})", "I({number})",
        "I({number})", "I({test})", "I({test})", "factor({test})", "factor(dose)",
        "as.factor(t %% 3)", "relevel(factor(a), ref = 'low')", "relevel(factor(dose), 2)",
        "factor(a, levels = c('low', 'Mid', 'high'))", "factor(b, labels = c('N', 'Y'))",
        "factor(dose, c(100, 1, 10))", "ordered(dose)", "factor(a, ordered = TRUE)",
        "C(factor(a), contr.sum)", "C(factor(dose), helmert)", "interaction(b, flag)",
        "cut(z, 3)", "cut(x, c(-Inf, 0, 1, Inf))", "cut(t, c(1, 3, 9), right = FALSE)",
        "cut(z, quantile(z), include.lowest = TRUE)", "ifelse(x > 0, 'up', 'down')",
        "scale({column})", "scale(z, scale = FALSE)", "scale(w, center = FALSE)", "scale(z, 5, 2)",
        "poly(z, 2)", "poly(x, degree = 3)", "poly(t, 2, raw = TRUE)", "poly(z, 1)", "ns(z, 3)",
        "ns(w, df = 2)", "ns(z, knots = c(3, 6), Boundary.knots = c(2, 8))", "ns(x, df = 1)",
        "bs(z, df = 4)", "bs(w, degree = 2)", "bs(z, knots = 5, degree = 1)", "log(z)", "(x > 0)",
    ],
    "term": [
        *["{variable}"] * 3, "{variable}:{variable}", "{variable} * {variable}",
        "{variable} / {variable}", "({variable} + {variable} + {variable})^2", "a * b * x - a:b:x",
        "{variable} %in% {variable}", "({variable} + {variable}):{variable}", "b / k / x",
        "({variable} + {variable}) / {variable}", "{variable}:{variable}:{variable}", "x^2",
        "offset({number})",
    ],
    "terms": ["{term}", "{term} + {term}", "{term} + {term} + {term}", "{term} - {variable}"],
    "formula": [
        "y ~ {terms}", "y ~ {terms}", "y ~ 0 + {terms}", "y ~ {terms} - 1", "y ~ -1 + {terms} + 1",
        "log(y + 10) ~ {terms}", "y ~ . - {variable}", "I(y - x) ~ . + {term} - k",
    ],
}  # fmt: skip


def expand_symbol(symbol, rng):
    production = rng.choice(GRAMMAR[symbol])
    return re.sub(r"\{(\w+)\}", lambda match: expand_symbol(match[1], rng), production)


def simulate_table(rng):
    """Simulate data with missing values in y, w and k, and no row with a = high and k = r."""
    data = pd.DataFrame(
        {
            "y": rng.normal(size=ROW_COUNT).round(3),
            "x": rng.normal(size=ROW_COUNT).round(2),
            "z": rng.uniform(1, 9, ROW_COUNT).round(2),
            "w": rng.normal(size=ROW_COUNT).round(3),
            "t": rng.integers(1, 9, ROW_COUNT),
            "dose": rng.choice([1, 10, 100], ROW_COUNT),
            "a": rng.choice(["low", "Mid", "high"], ROW_COUNT),
            "b": rng.choice(["no", "yes"], ROW_COUNT),
            "k": rng.choice(["p", "q", "r"], ROW_COUNT),
            "flag": rng.choice(["TRUE", "FALSE"], ROW_COUNT),
            "day": np.datetime64("2021-01-01") + rng.integers(0, 90, ROW_COUNT),
        }
    )
    data.loc[(data["a"] == "high") & (data["k"] == "r"), "k"] = "p"
    return data.assign(**{name: data[name].mask(rng.random(ROW_COUNT) < 0.05) for name in "ywk"})


def build_model_matrix(text, file):
    formula = Formula(text)
    source = DataTable.from_source(file, formula.columns)
    design = DesignMatrices(formula, source, GaussianFamily(), formula.response)
    columns = design.basis.x @ np.linalg.inv(design.basis.natural_transform)
    matrix = pd.DataFrame(columns, columns=design.basis.names)
    return matrix.assign(
        response=design.frame.get_numeric_values(formula.response[0]), offset=design.offset
    )


def compare_model_matrix(text, directory, index):
    file = directory / f"{index}.csv"
    try:
        actual = build_model_matrix(text, directory / "data.csv")
    except InputError as error:
        if file.with_suffix(".dropped").exists() and re.search("collinear|zero in", str(error)):
            return "rejected as collinear, where lme4 drops a column", ""
        return ("rejected by latentmc only" if file.exists() else "rejected by both"), str(error)
    if not file.exists():
        return "rejected by R only", ""
    expected = pd.read_csv(file)
    names = [re.sub(r"(?<![^:])factor\((\w+)\)", r"\1", name) for name in expected.columns]
    names = ["intercept" if name == "(Intercept)" else name for name in names]
    has_same_layout = names == list(actual.columns) and actual.shape == expected.shape
    if has_same_layout and np.allclose(actual, expected, rtol=1e-7, atol=1e-6):
        return "equal", ""
    return "DIFFERENT", f"{list(actual.columns)} against {names}"


def main(formula_count=600, seed=1):
    if not shutil.which("Rscript"):
        print("Rscript was not found; the comparison is skipped.")
        return
    rng = np.random.default_rng(seed)
    formulas = [expand_symbol("formula", rng) for _ in range(formula_count)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        simulate_table(rng).to_csv(directory / "data.csv", index=False)
        (directory / "formulas.txt").write_text("\n".join(formulas) + "\n")
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), directory], check=True)
        outcomes = [compare_model_matrix(text, directory, i) for i, text in enumerate(formulas)]
    for text, (outcome, detail) in zip(formulas, outcomes, strict=True):
        if outcome.endswith(("only", "DIFFERENT")):
            print(f"{outcome}: {text}\n    {detail}")
    print(dict(Counter(outcome for outcome, _ in outcomes)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
