"""Irregular input data give the same fit as clean data, or an error that names the cause."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from latentmc import InputError, fit
from reference.likelihoods import log_response_density
from support import Workflow, parse_printed_json, run_cli, simulate_grouped_data

FORMULA = "y ~ x + (1|g)"


@pytest.fixture
def data(rng):
    return simulate_grouped_data(rng).drop(columns="eta").round(4)


def fit_estimates(data, formula=FORMULA, family="bernoulli", **options):
    result = fit(data, formula, family=family, **options)
    assert result.status == "ok", result
    return result.parameters["estimate"].to_numpy()


def make_approx(expected):
    return pytest.approx(expected, abs=2e-3)  # a hundredth of a standard error


def set_row(data, row_index, **values):
    data = data.astype(object)
    for name, value in values.items():
        data.loc[row_index, name] = value
    return data


INVALID_INPUTS = [
    (lambda d: d.assign(z=d["y"] * (d["x"] > 1)), "y ~ x + z + (1|g)", "separation: z can"),
    (lambda d: d.assign(z=2 * d["x"] + 1), "y ~ x + z + (1|g)", "z is collinear with intercept, x"),
    (lambda d: d.assign(y=1), FORMULA, "the response y is constant"),
    (lambda d: d.assign(g="a"), FORMULA, "the factor g has one group"),
    (lambda d: d.assign(g=range(len(d))), FORMULA, "g has one level per row"),
    (lambda d: d.assign(h=-d["g"]), "y ~ (1|g) + (1|h)", "g and h define the same groups"),
    (lambda d: set_row(d, 4, y=2), FORMULA, "row 5, y: '2' is not 0 or 1"),
    (lambda d: set_row(d, 4, x="1.2o"), FORMULA, "row 5, x: '1.2o' is not a finite number"),
    (lambda d: set_row(d, 4, y=6), "cbind(y, 5 - y) ~ (1|g)", "row 5, 5 - y: -1 is not a count"),
    (lambda d: set_row(d, 4, y=0.5), "cbind(y, 5 - y) ~ (1|g)", "row 5, y: 0.5 is not a count"),
    (lambda d: d.assign(k=["a", "A", "b", "b"] * 80), "y ~ k + (1|g)", "k has both 'A' and 'a'"),
    (lambda d: d.assign(k=d["g"] % 2), "y ~ k + (k|g)", "|g) are not identified"),
    (lambda d: d, "y ~ offset(2) + (1|g)", "where it needs a column"),
    (lambda d: d, "y ~ 1 - offset(x) + (1|g)", "is added on its own"),
    (lambda d: d, "y ~ log(x) + (1|g)", "log(x): nan is not a finite number"),
    (lambda d: d, "y ~ xx + (1|g)", "has no column 'xx'; did you mean 'x'"),
    (lambda d: d, "y ~ x + (1|g", "unbalanced brackets"),
    (lambda d: d, "y ~ my x + (1|g)", "`backticks`"),
    (lambda d: d, "y ~ factor(x) + (1|g)", "as a fixed effect it may have 2 to 200"),
    (lambda d: d, "y ~ ar1(x)", "is not a whole number"),
]


@pytest.mark.parametrize(("transform_data", "formula", "message"), INVALID_INPUTS)
def test_invalid_data_or_formula_error_names_cause(transform_data, formula, message, data):
    with pytest.raises(InputError) as error_info:
        fit(transform_data(data), formula, family="binomial")
    assert message in str(error_info.value)


def test_identical_groups_give_pooled_fit_on_boundary(rng):
    group = simulate_grouped_data(rng, "poisson", groups=1, size=20)
    result = fit(pd.concat([group.assign(g=g) for g in range(8)]), FORMULA, family="poisson")
    x, y = group["x"].to_numpy(), group["y"].to_numpy()
    pooled_optimum = optimize.minimize(
        lambda b: -8 * log_response_density("poisson", y, b[0] + b[1] * x).sum(), [0, 0]
    )
    assert (result.status, result.parameters["estimate"].iloc[-1]) == ("boundary", 0)
    assert list(result.parameters["estimate"][:2]) == make_approx(pooled_optimum.x)
    assert result.loglik == make_approx(-pooled_optimum.fun)


def test_extreme_poisson_start_converges_with_auto_and_stays_finite_with_mcem(rng):
    data = simulate_grouped_data(rng, "poisson")
    options = {"family": "poisson", "start": {"intercept": 800}}
    assert fit_estimates(data, **options) == make_approx(fit_estimates(data, family="poisson"))
    mcem_result = fit(data, FORMULA, algorithm="mcem", **options)
    assert not mcem_result.status.is_reliable
    assert np.isfinite(mcem_result.parameters["estimate"]).all()


def test_fit_is_invariant_to_scale_row_order_and_response_labels(data, rng):
    data["z"] = rng.normal(size=len(data))
    formula = "y ~ x + z + (1|g)"
    expected = fit_estimates(data, formula)
    scaled = data.assign(x=data["x"] * 1e6, z=data["z"] / 1e3)
    assert fit_estimates(scaled, formula) * [1, 1e6, 1e-3, 1] == make_approx(expected)
    assert fit_estimates(data.sample(frac=1, random_state=1), formula) == make_approx(expected)
    for failure, success in (("no", "Yes"), ("FALSE", "TRUE"), (False, True)):
        assert fit_estimates(
            data.assign(y=np.where(data["y"], success, failure)), formula
        ) == make_approx(expected)
    labelled = data.assign(y=np.where(data["y"], "yes", "no"))
    assert "y = 'yes' is the success" in fit(labelled, formula, family="bernoulli").notes


def test_formula_functions_match_precomputed_columns(data):
    data = data.assign(square=data["x"] ** 2, odd=data["g"] % 2, both=lambda d: d["x"] * d["odd"])
    result = fit(data, "y ~ I(x^2) + x * factor(odd) + (1|g)", family="bernoulli")
    assert list(result.parameters["name"]) == ["intercept", "I(x^2)", "x", "odd1", "x:odd1", "sd_g"]
    expected = fit_estimates(data, "y ~ square + x + odd + both + (1|g)")
    assert list(result.parameters["estimate"]) == make_approx(expected)
    assert fit_estimates(data, "y ~ x + (1|g) - 1") == make_approx(
        fit_estimates(data, "y ~ 0 + x + (1|g)")
    )


def test_binomial_counts_match_equivalent_bernoulli_rows(data):
    data["x"] = data["x"] > 0
    counts = data.groupby(["g", "x"], as_index=False)["y"].agg(["sum", "size"])
    assert fit_estimates(counts, "cbind(sum, size - sum) ~ x + (1|g)", "binomial") == make_approx(
        fit_estimates(data)
    )


def test_incomplete_rows_are_dropped_and_counted(data, tmp_path):
    set_row(set_row(data, 3, x=""), 9, g="NA").assign(unused="").to_csv(
        tmp_path / "d.csv", index=False
    )
    result = fit(tmp_path / "d.csv", FORMULA, family="bernoulli")
    assert (result.rows, result.rows_left_out) == (318, 2)
    assert list(result.parameters["estimate"]) == make_approx(fit_estimates(data.drop([3, 9])))


@pytest.mark.slow
def test_many_text_labels_are_preserved_without_dense_indicator_matrix(rng, tmp_path):
    data = simulate_grouped_data(rng, groups=50_000, size=2)
    data["g"] = np.where(data["g"] % 2, "0", "") + (data["g"] // 2).astype(str)
    data.to_csv(tmp_path / "d.csv", index=False)
    tracemalloc.start()
    result = fit(tmp_path / "d.csv", FORMULA, family="bernoulli")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.status, result.effects["level"].nunique()) == ("ok", 50_000)
    assert peak_bytes < 0.01 * 8 * len(data) * 50_000  # of a dense matrix of indicators


CSV_SERIALISERS = {
    "spreadsheet": lambda d: (
        "\ufeff" + d.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "tabs": lambda d: d.to_csv(index=False, sep="\t"),
    "title and blanks": lambda d: (
        "Trial 7, by plot\n,,\n" + d.to_csv(index=False).replace("\n", "\n,,\n\n")
    ),
    "case and spaces": lambda d: d.to_csv(index=False, header=["Y", " X ", "G"]).replace(",", ", "),
    "row names": lambda d: d.to_csv(quoting=1),
}


@pytest.mark.parametrize("dialect", CSV_SERIALISERS)
def test_csv_dialect_does_not_change_estimates(dialect, data, tmp_path):
    (tmp_path / "d.csv").write_bytes(CSV_SERIALISERS[dialect](data).encode())
    assert fit_estimates(tmp_path / "d.csv") == make_approx(fit_estimates(data))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"y\tx\tg\n1\t1,250\ta\n0\t2,500\tb\n", "row 2 (and 1 more), x: '1,250' is ambiguous"),
        (b"y,x,g\n1,2,5,a\n", "row 2 has more cells than the header"),
        ("y,x,g\n1,2,é\n".encode("latin-1"), "is not UTF-8"),
        (b"y,x,x,g\n1,2,3,a\n", "2 columns called 'x'"),
        (b"y,x,g\n", "has no row"),
        (b"", "is empty"),
    ],
)
def test_fit_command_exits_with_code_2_on_malformed_file(content, message, tmp_path):
    (tmp_path / "d.csv").write_bytes(content)
    exit_code, output = run_cli(
        "fit", tmp_path / "d.csv", "--formula", FORMULA, "--family", "bernoulli"
    )
    assert (exit_code, "d.csv: " in output, message in output) == (2, True, True), output


@pytest.mark.slow
def test_api_cli_and_workflow_give_identical_parameters(data, tmp_path):
    data_path = tmp_path / "my {data}.parquet"
    data.rename(columns={"x": "dose $mg"}).to_parquet(data_path)
    options = {"formula": "y ~ `dose $mg` + (1|g)", "family": "bernoulli", "seed": 7}
    expected = fit(pd.read_parquet(data_path), **options).to_dict()["parameters"]
    arguments = [argument for key, value in options.items() for argument in (f"--{key}", value)]
    assert (
        parse_printed_json(run_cli("fit", data_path, *arguments, "--json")[1])["parameters"]
        == expected
    )

    workflow, config = Workflow(tmp_path), {"fits": {"trial": options | {"data": data_path.name}}}
    assert workflow.run(config) == {"fit": 1, "fit_figures": 1, "report": 1}
    output_directory = tmp_path / "results" / "trial"
    assert json.loads((output_directory / "fit.json").read_text())["parameters"] == expected
    assert (output_directory / "diagnostics.png").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert run_cli("verify", "results")[0] == 0
        pd.read_parquet(data_path).head(300).to_parquet(data_path)
        assert run_cli("verify", "results")[0] == 1
    assert workflow.run(config, "--dry-run")["fit"] == 1


def test_effects_output_cannot_overwrite_input_file(data, tmp_path):
    data.to_csv(data_path := tmp_path / "d.csv")
    options = ["--formula", FORMULA, "--family", "bernoulli", "--effects", data_path]
    exit_code, output = run_cli("fit", data_path, *options)
    assert (exit_code, "would overwrite" in output) == (2, True)
