"""User-defined families, likelihoods and kernels, pickled results, and source hashes."""

import ast
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from latentmc import InputError, fit
from latentmc.commands import check_model
from latentmc.numerics.kernels import kernel, specialise_kernel
from latentmc.pipeline.storage import source_hash as source
from latentmc.pipeline.storage.source_hash import compute_source_hash
from latentmc.pipeline.studies.plan import plan_study
from reference.likelihoods import (
    assert_matches_mle,
    make_intercept_loglik,
    make_normal_grid,
    sum_by_group,
)
from support import (
    ROOT,
    build_study,
    make_gaussian_study,
    simulate_grouped_data,
    simulate_problem,
    validate_study,
)

FORMULA = "y ~ x + (1|g)"
FAMILY = f"{ROOT}/examples/negative_binomial.py:NegativeBinomial"
HERMITE = f"{ROOT}/examples/hermite.py:Hermite"


def test_custom_family_fit_matches_exact_mle(rng):
    data = simulate_grouped_data(rng, groups=30, sd=0.8)
    data["y"] = rng.negative_binomial(2, 2 / (2 + np.exp(data["eta"] + 1)))
    y, x, groups = (data[name].to_numpy() for name in "yxg")
    nodes, log_weights = make_normal_grid()

    def compute_row_log_densities(values, effects):
        mean = np.exp(values[0] + values[1] * x[:, None] + effects)
        return stats.nbinom.logpmf(y[:, None], values[-1], values[-1] / (values[-1] + mean))

    def compute_loglik(values):
        group_log_densities = sum_by_group(
            compute_row_log_densities(values, values[2] * nodes), groups
        )
        return special.logsumexp(group_log_densities + log_weights, axis=1).sum()

    mle = assert_matches_mle(result := fit(data, FORMULA, family=FAMILY), compute_loglik)
    assert list(result.parameters["name"]) == ["intercept", "x", "sd_g", "dispersion"]
    em_parameters = fit(data, FORMULA, family=FAMILY, algorithm="qmcem", draws=20_000).parameters
    assert ((em_parameters["estimate"] - mle).abs() / result.parameters["se"]).max() < 0.25
    assert_matches_mle(
        fit(data, "y ~ x", family=FAMILY), lambda values: compute_row_log_densities(values, 0).sum()
    )
    with pytest.raises(InputError, match="is not a count"):
        fit(data.assign(y=-y), FORMULA, family=FAMILY)


@pytest.mark.slow
def test_custom_family_runs_in_study_and_editing_it_invalidates_jobs(tmp_path, rng):
    file = shutil.copy(ROOT / "examples" / "negative_binomial.py", tmp_path)
    model = {"name": "mixed", "formula": "y ~ (1|group)", "family": f"{file}:NegativeBinomial"}
    truth = {"intercept": 1, "sd_group": 0.7, "dispersion": 2}
    grid = {"n": [30], "s": [5000], "phi": [{"from": "default"}], "algorithm": ["auto"]}
    settings = make_gaussian_study(grid, model=model, truth=truth, replicates=1)
    runs = build_study(settings, tmp_path / "mine").runs
    assert ((runs["estimate"] - runs["truth"]).abs() < 5 * runs["se"]).all()
    problem, theta = simulate_problem(model, list(truth.values()), 10, rng)
    assert check_model.check_derivatives_and_get_error(problem, theta, rng) == ""

    original_job_name = plan_study(validate_study(settings), 1, "").jobs[0].name
    with open(file, "a") as stream:
        stream.write("# edited\n")
    assert plan_study(validate_study(settings), 1, "").jobs[0].name != original_job_name


def test_auto_maximises_custom_likelihood(rng):
    data = simulate_grouped_data(rng, size=3, groups=80, sd=2.5)
    y, x, groups = data["y"].to_numpy(), np.c_[np.ones(240), data["x"]], data["g"].to_numpy()

    def fit_hermite(node_count):
        algorithm = {"name": "auto", "likelihood": {"name": HERMITE, "nodes": node_count}}
        return fit(data, FORMULA, family="bernoulli", algorithm=algorithm)

    assert_matches_mle(result := fit_hermite(40), make_intercept_loglik("bernoulli", y, x, groups))
    assert result.draws == 0
    assert result.loglik - fit_hermite(1).loglik > 0.3  # one node is the Laplace approximation
    with pytest.raises(InputError, match="does not support this model"):
        fit(data, "y ~ x", family="bernoulli", algorithm={"name": "auto", "likelihood": HERMITE})


def test_pickled_result_retains_model_theta_and_covariance(rng):
    data = pd.DataFrame({"x": rng.normal(3, 1, 50), "y": rng.normal(size=50)})
    result = pickle.loads(pickle.dumps(fit(data, "y ~ x", family="gaussian")))
    x, estimates = np.c_[np.ones(50), data["x"]], result.parameters["estimate"].to_numpy()
    closed_form = estimates[-1] ** 2 * np.linalg.inv(x.T @ x)
    names = ["intercept", "x"]
    np.testing.assert_allclose(result.covariance.loc[names, names], closed_form, rtol=1e-6)
    np.testing.assert_allclose(result.problem.natural(result.working.theta), estimates)
    assert result.model.formula == "y ~ x"
    mixed = pickle.loads(pickle.dumps(fit(simulate_grouped_data(rng), FORMULA, family="bernoulli")))
    np.testing.assert_allclose(np.diag(mixed.covariance), mixed.parameters["se"] ** 2)


def test_kernel_cache_is_invalidated_by_edit_to_imported_kernel(tmp_path):
    header = "from latentmc.numerics.kernels import kernel\n"
    outer = (
        "from inner import factor\n@kernel\ndef scaled(x): return factor() * x\nprint(scaled(1))"
    )
    (tmp_path / "outer.py").write_text(header + outer)
    for factor in (2, 30):
        (tmp_path / "inner.py").write_text(f"{header}@kernel\ndef factor(): return {factor}")
        output = subprocess.check_output([sys.executable, "outer.py"], cwd=tmp_path, env=os.environ)
        assert int(output) == factor


def test_kernels_with_different_closures_are_cached_separately():
    def make_adder(addend):
        @kernel
        def row_terms(x):
            return x + addend

        return specialise_kernel(invoke_callee, "callee", row_terms)

    assert [make_adder(addend)(1.0) for addend in (4.0, 30.0)] == [5, 31]


callee = None


def invoke_callee(x):
    return callee(x)


@pytest.mark.parametrize(
    "statement",
    [
        "from latentmc.theory.budget import (\n    plan_draws,\n)",
        "from latentmc.theory import (\n    moments,\n    budget,\n)",
        "def import_lazily():\n    import latentmc.theory.budget",
    ],
)
def test_source_hash_follows_each_import_form(statement, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "src/latentmc/probe.py").write_text(statement)
    module, function = compute_source_hash.__module__, compute_source_hash.__name__
    script = f"from {module} import {function}; print({function}(['latentmc.probe']))"

    def edit_and_hash(name):
        with (tmp_path / "src/latentmc" / name).open("a") as file:
            file.write("# edited\n")
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "src")

    assert (
        edit_and_hash("pipeline/report.py")
        == edit_and_hash("pipeline/report.py")
        != edit_and_hash("theory/budget.py")
    )


def test_source_hash_detects_all_internal_imports():
    for file in (ROOT / "src").rglob("*.py"):
        module = ".".join(file.relative_to(ROOT / "src").with_suffix("").parts)
        nodes = ast.walk(ast.parse(file.read_bytes()))
        imported_modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        detected_modules = source._read_module_hash_and_imports(module.removesuffix(".__init__"))[1]
        internal_modules = {name for name in imported_modules if name.startswith("latentmc")}
        assert internal_modules <= detected_modules | {
            name.rpartition(".")[0] for name in detected_modules
        }, file
