"""The names that users depend on. Each expected name is a literal, so that a rename fails here."""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import latentmc
from latentmc import commands
from latentmc.estimators.base import Cost
from latentmc.estimators.check import checked
from latentmc.estimators.em.slots import Amount, Approximation, Convergence, Iteration
from latentmc.models.families import FAMILIES
from latentmc.models.families.base import Family
from latentmc.pipeline.config import build_config
from latentmc.pipeline.registry import CLAIMS, FIGURES, TABLES
from latentmc.status import Status
from latentmc.theory.products import log_second_moment
from support import (
    ROOT,
    SHIPPED_SETTINGS,
    Workflow,
    build_study,
    make_gaussian_study,
    parse_printed_json,
    run_cli,
    validate_study,
)

DATA_FILE = str(ROOT / "examples" / "seeds.csv")
FORMULA = "grown ~ water + (1|tray)"


def assert_contains(container, names):
    """Assert that `container` includes each of the space-separated `names`."""
    assert set(names.split()) - set(container) == set()


def assert_has_attributes(target, names):
    assert [name for name in names.split() if not hasattr(target, name)] == []


def add_mcse_columns(names):
    return " ".join(f"{name} {name}_mcse" for name in names.split())


# Python API

IMPORT_PATHS = {
    "": "fit compare plan_draws snakefile InputError UserModel StateSpaceModel",
    ".estimators.base": "Algorithm Cost Step",
    ".estimators.check": "checked",
    ".estimators.em.slots": "Amount Approximation Maximisation Iteration Convergence",
    ".models.families.base": "Family Response",
    ".likelihood.base": "Deterministic Integrator MarginalLikelihood",
    ".sampling.base": "Sampler PointSet",
    ".models.continuous": "ContinuousLatent",
    ".numerics.kernels": "kernel",
    ".theory.products": "log_second_moment",
    ".models.base": "Model Problem ExactDraws ExponentialFamily",
}
ABSTRACT_METHODS = {
    "UserModel": "log_density",
    "StateSpaceModel": "log_first log_transition log_observation",
    "Algorithm": "cost fit",
    "Amount": "",
    "Approximation": "",
    "Maximisation": "step",
    "Iteration": "",
    "Convergence": "",
    "Family": "response row_terms simulate",
    "Deterministic": "log_likelihood serves",
    "Integrator": "likelihood serves",
    "MarginalLikelihood": "at",
    "Sampler": "check sample",
    "PointSet": "uniforms",
    "ContinuousLatent": "block_log_density laplace latent_labels natural start working",
    "Model": "columns given names read simulate",
    "Problem": "coordinates log_density natural start working",
    "ExactDraws": "coordinates draw log_density natural start working",
    "ExponentialFamily": """complete_mle coordinates cumulants eta eta_hessian eta_jacobian natural
        posterior_draw start working""",
}
USER_MODEL_MEMBERS = """parameters variables groups log_density latent_shape generate mean respond
    start latent_start score draw sum_by"""


@pytest.mark.parametrize("submodule", IMPORT_PATHS)
def test_documented_imports(submodule):
    assert_has_attributes(importlib.import_module(f"latentmc{submodule}"), IMPORT_PATHS[submodule])


@pytest.mark.parametrize("class_name", ABSTRACT_METHODS)
def test_base_class_requires_exactly_the_documented_methods(class_name):
    submodule = next(key for key, names in IMPORT_PATHS.items() if class_name in names.split())
    base_class = getattr(importlib.import_module(f"latentmc{submodule}"), class_name)
    assert base_class.__abstractmethods__ == set(ABSTRACT_METHODS[class_name].split())


@pytest.mark.parametrize(
    ("base_class", "names"),
    [
        (latentmc.UserModel, USER_MODEL_MEMBERS),
        (latentmc.StateSpaceModel, USER_MODEL_MEMBERS),
        (Family, "parameters row_terms read counts response at mean simulate"),
    ],
    ids=["UserModel", "StateSpaceModel", "Family"],
)
def test_base_class_has_documented_members(base_class, names):
    assert_has_attributes(base_class, names)


def test_documented_keywords_are_accepted():
    assert_contains(inspect.signature(checked).parameters, "problem theta own_error")
    assert_contains(inspect.signature(log_second_moment).parameters, "problem phi theta")
    assert_contains(inspect.signature(Amount.review).parameters, "run proposal maximise")
    assert_contains(latentmc.StateSpaceModel.model_fields, "series")
    assert_has_attributes(Cost(seconds=1, megabytes=2), "seconds megabytes")
    model = {"name": "gaussian", "rho": 0.9}
    draws = latentmc.plan_draws(
        model=model, theta={"theta": 0}, phi={"theta": -0.1}, n=120, accuracy=0.02
    )
    assert draws == {"theta": pytest.approx(4e6, rel=0.2)}
    assert latentmc.snakefile().is_file()


def test_em_loop_calls_overridden_slot_methods():
    """These methods have defaults, so a rename would silently ignore a user's override."""
    calls = []

    class State:
        review_count = 0

    class CustomAmount(Amount):
        def review(self, run, proposal, maximise):
            run.memory.of(State).review_count += 1
            calls.append(f"review{run.memory.of(State).review_count}")
            run.size *= 2
            return proposal

    class CustomApproximation(Approximation):
        def step(self, run, maximise):
            calls.append(f"step{run.size:g}")
            return super().step(run, maximise)

    class CustomIteration(Iteration):
        def stop(self, run):
            calls.append("stop")
            return "review2" in calls

    class CustomConvergence(Convergence):
        def search(self, *arguments):
            calls.append("search")
            return super().search(*arguments)

    algorithm = {"name": "mcem", "amount": {"name": CustomAmount, "size": 4}}
    algorithm |= {"approximation": CustomApproximation, "iteration": CustomIteration}
    algorithm |= {"convergence": CustomConvergence}
    data = {"y": np.linspace(-1, 1, 20)}
    latentmc.fit(data, model={"name": "gaussian", "rho": 0.9}, algorithm=algorithm, draws=1000)
    assert calls == ["search", "step4", "review1", "stop", "step8", "review2", "stop"]


@pytest.fixture(scope="module")
def result():
    return latentmc.fit(DATA_FILE, FORMULA, family="gaussian", against="grown ~ (1|tray)")


def test_fit_result_has_documented_members(result):
    assert_has_attributes(
        result,
        """status reason parameters loglik loglik_mcse aic covariance model draws seconds rows
        rows_left_out notes trace ess block_ess pareto_k test effects states problem working""",
    )
    assert_contains(result.parameters, "name estimate se mcse z p")
    assert_contains(result.effects, "term level effect mean sd")
    assert_contains(result.confint(level=0.9, method="wald"), "name lower upper")
    assert len(result.predict(new={"water": [1, 4]}, marginal=True)) == 2
    assert len(result.residuals(seed=1)) == len(result.simulate(seed=1)) == result.rows
    assert result.plot().axes
    theta = result.problem.working(result.parameters["estimate"].to_numpy())
    np.testing.assert_allclose(np.abs(theta), np.abs(result.working.theta), atol=1e-12)


def test_comparison_has_documented_members(result):
    comparison = latentmc.compare(latentmc.fit(DATA_FILE, "grown ~ 1", family="gaussian"), result)
    for ratio_test in (comparison, result.test):
        assert_has_attributes(
            ratio_test, "statistic statistic_mcse df p p_mcse null aic_smaller aic_larger"
        )


def test_continuous_problem_has_members_that_custom_likelihoods_use(result):
    """test_extension_points.py runs the examples that use these, and those of `Response`."""
    assert_has_attributes(result.problem.scalars, "sizes count")
    assert_has_attributes(result.problem.laplace(result.working.theta), "latent log_ratio")


def test_example_algorithm_and_slot_run(tmp_path):
    """They use `Algorithm.cost`, `Algorithm.fit`, `Step`, `fit.draws` and `fit.trace`."""
    file = ROOT / "examples" / "parts.py"
    algorithms = [f"{file}:StayPut", {"name": "mcem", "amount": f"{file}:Doubling"}]
    settings = make_gaussian_study({"s": [100], "algorithm": algorithms}, replicates=1)
    runs = build_study(settings, tmp_path).runs
    assert "failed" not in set(runs["status"])
    assert (runs["estimate"][0], runs["draws"][0]) == (runs["start"][0], 0)


def test_statuses_have_documented_values():
    assert set(Status) == {"ok", "boundary", "unreliable", "unconverged", "failed"}


# Config

MIXED_FIELDS = "formula family link weights design size trials categories"
EM_FIELDS = """sampler points amount approximation maximisation iteration convergence augmentation
    average burn_in window most_iterations"""
EM_PRESETS = """em sem gibbs annealed mcem booth_hobert levine_casella levine_fan caffo qmcem
    quintana saem gu_kong genetic"""
# For each config key: the registry keys that it accepts, and their fields.
COMPONENT_FIELDS = {
    "model": {
        "gaussian": "response rho radius",
        "normal_mixture": "response components sd sd_ratio",
        "normal_hmm": "response series components initial sd sd_ratio",
        "poisson_hmm": "response series components initial",
        "mixed logit_normal salamander": MIXED_FIELDS,
        "volatility": "response series",
        "autologistic": "response",
    },
    "family": {"gaussian poisson nbinom2": "", "bernoulli binomial": "link", "ordinal": "levels"},
    "algorithm": {
        "auto": "proposal df tolerance points starts likelihood",
        "laplace": "",
        "mcml": "sampler points sample restarts",
        "iterated_mcml": "sampler points size ess_share tolerance",
        "lee": "sampler points sample",
        "geyer_thompson": "iterate tolerance",
        "younes": "delay",
        EM_PRESETS: EM_FIELDS,
    },
    "amount": {
        "fixed": "size",
        "schedule": "size later",
        "booth_hobert qmc": "size alpha k",
        "levine_casella": "size alpha nu b k",
        "levine_fan": "size alpha nu b growth largest_share",
        "ascent": "size alpha beta k",
    },
    "approximation": {
        "average": "",
        "reweight": "warm_up ess_share",
        "annealed": "until level",
        "stochastic": "step_power warm_up stored",
        "gu_kong": "warm_up delay",
    },
    "maximisation": {
        "closed_form bfgs dfp posterior_draw": "",
        "auto newton lange ecm conjugate_gradient qn1 qn2": "grid steps",
        "ecme": "grid steps actual",
    },
    "iteration": {
        "budget": "",
        "relative_change": "tolerance floor times scale",
        "q_difference": "tolerance gamma",
        "gradient": "tolerance",
        "chan_ledolter": "alpha tolerance pilot_steps repeats",
        "long_range": "tolerance lags window gamma",
    },
    "convergence": {
        "single": "guard",
        "multiple_starts": "guard members em_steps",
        "genetic": "guard members em_steps generations mutation",
    },
    "likelihood": {"closed_form normal filter lattices importance": "", "quadrature": "level"},
    "points": {
        "independent antithetic control_variates cud": "",
        "stratified halton sobol lattice": "sets",
    },
    "sampler": {
        "auto unweighted exact expectation filter rejection durbin_koopman sandmann_koopman": "",
        "empirical_sup laplace": "proposal df",
        "danielsson_richard": "passes paths",
        "metropolis": "proposal df burn_in moves",
        "gibbs": "burn_in chains",
    },
}
REQUIRED_MODEL_OPTIONS = {
    "gaussian": {"rho": 0.9},
    "mixed": {"formula": "y ~ (1|group)", "family": "poisson"},
}


def build_component(key, name):
    """Return the component that a config selects with `key: name`."""
    if key == "family":  # a validated model stores only the family's name
        return FAMILIES.build(name)
    grid = {"model": "logit_normal", "n": 10, "algorithm": "auto"}
    if key == "model":
        grid["model"] = {"name": name} | REQUIRED_MODEL_OPTIONS.get(name, {})
    elif key == "algorithm":
        grid["algorithm"] = name
    else:
        grid["algorithm"] = {"name": "auto" if key == "likelihood" else "mcem", key: name}
    # Omit the shipped studies, which would be validated again for each component.
    config = build_config({"studies": {}}, {"studies": {"mine": {"grid": grid}}})
    (validated,) = config.studies["mine"].grid
    if key in ("model", "algorithm"):
        return validated.model if key == "model" else validated.algorithm[0]
    return getattr(validated.algorithm[0], key)


@pytest.mark.parametrize("key", COMPONENT_FIELDS)
def test_config_accepts_documented_components_and_fields(key):
    for names, fields in COMPONENT_FIELDS[key].items():
        for name in names.split():
            component = build_component(key, name)
            assert component.name == name
            assert_contains(type(component).model_fields, f"name label {fields}")


FULL_CONFIG = """
seed: 2
results: output
build: [mine, regression]
studies:
  mine:
    title: All keys
    model: {name: gaussian, rho: 0.9, label: fitted}
    generate: {name: gaussian, rho: 0.8}
    truth: {theta: 0}
    targets: {theta: theta}
    data: fresh
    replicates: 2
    scale: 2
    intervals: true
    depends: [examples/seeds.csv]
    jobs_by: [n, s, phi, algorithm]
    batch: 2
    time_limit: 60
    reference: independent
    figures: [errors]
    tables: [comparison]
    grid:
      truth.theta: [0]
      model.rho: [0.9]
      generate.rho: [0.8]
      n: [10]
      s: [{times: 2, power: 1, rate: 0.1}]
      phi:
        - {from: fixed, value: {theta: 0}, offset: 1, power: 0.5, label: shifted}
        - {from: sem, draws: 10}
        - {from: mle}
        - {from: truth}
        - {from: default}
        - {from: pilot}
        - {from: bayes}
      algorithm:
        - {name: mcml, label: direct}
        - {name: 'examples/mine.py:pooled', label: function, seconds: 1}
        - {command: 'cp', label: command, seconds: 1}
    claims:
      - &claim {source: A, statement: B, column: error, of: {n: 10}, among: {s: 10},
                over: {n: 20}, above: 1, control: {of: {n: 30}}, optional: true}
      - {<<: *claim, above: null, below: 1, over: [], less: {n: 20}}
      - {<<: *claim, above: null, equals: 1, margin: 2}
  extended:
    extends: leaderboard
    grid: {algorithm: [lee], models: [Logit-normal]}
fits:
  regression:
    data: examples/seeds.csv
    new: examples/seeds.csv
    formula: proportion ~ water + (1|tray)
    family: binomial
    link: probit
    weights: sown
    algorithm: auto
    tolerance: 0.1
    draws: 1000
    start: {intercept: 0}
    fix: {water: 0}
    intervals: true
    against: proportion ~ water
    reference: auto
    seed: 3
  states:
    {data: examples/seeds.csv, model: normal_hmm, response: grown, series: tray, components: 3,
     sd_ratio: 0.1}
"""


def test_config_accepts_documented_keys(monkeypatch):
    monkeypatch.chdir(ROOT)
    config = build_config(SHIPPED_SETTINGS, yaml.safe_load(FULL_CONFIG))
    assert (config.seed, config.results, config.build) == (2, "output", ("mine", "regression"))
    assert_contains(config.studies, "mine extended")
    assert_contains(config.fits, "regression states")


def test_claims_accept_documented_columns():
    columns = """error median_error near closer covered variance variance_a_draw draws iterations
        ess_share"""
    claim = {"source": "A", "statement": "B", "above": 0, "control": {"of": {"s": 10}}}
    claims = [claim | {"column": column, "optional": True} for column in columns.split()]
    assert len(validate_study(make_gaussian_study(claims=claims)).claims) == 10


OUTPUT_NAMES = {
    "tables": """summary performance asymptotics efficiency gamma budget need tails sem_law
        error_limit comparison leaderboard cost trust""",
    "claims": """gaussian_example theorems1_2 sem theorem3 theorems4_5 theorem6 theorem7 headline
        open_questions""",
    "figures": """errors accuracy nested_loop lollipop zipper wald_and_profile figure1 figure2
        sem_against_mcml gamma_growth phase_diagram normality converging_starts headline
        direct_contrast random_starts far_maxima half_delta same_data_starts by_dimension
        update_variance by_budget by_model iterations early_stops best_mode final_errors ascents
        convergence by_length ranking own_errors""",
    "studies": """ascent averaging chains collapsed converging direct_draws example global_search
        growth headline leaderboard m_steps open_questions paper reductions sample_sizes samplers
        sem simulated_m_steps sparse_clusters step_sizes stopping threshold volatility""",
}


@pytest.mark.parametrize("kind", OUTPUT_NAMES)
def test_documented_outputs_and_studies_are_registered(kind):
    registries = SHIPPED_SETTINGS | {"tables": TABLES, "claims": CLAIMS, "figures": FIGURES}
    assert_contains(registries[kind], OUTPUT_NAMES[kind])


# Commands

COMMAND_FLAGS = {
    "fit": """formula family link weights model response series components sd-ratio algorithm
        tolerance draws start fix against reference seed effects states predictions new residuals
        simulate plot intervals json""",
    "check": "data truth n",
    "verify": "sample all run-code",
    "replay": "replicate model data n s phi algorithm at run-code",
    "clean": "configfile results delete",
}
FIT_COMMAND = ["fit", DATA_FILE, "--formula", FORMULA, "--family", "gaussian"]


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_documented_flags(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        commands.run_command([command, "--help"])
    flags = re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert_contains(flags, COMMAND_FLAGS[command])


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        (FIT_COMMAND, 0),
        ([*FIT_COMMAND, "--algorithm", "mcem", "--draws", 2, "--start", "{intercept: 50}"], 1),
        (["fit", "missing.csv", "--model", "volatility"], 2),
        (["check", f"{ROOT}/examples/robust.py:RobustPoisson", "--n", 5], 0),
        (["check", f"{ROOT}/examples/robust.py:RobustPoisson", "--data", DATA_FILE], 1),
        (["check", "missing.py:Model"], 2),
        (["run", "--configfile", "missing.yaml"], 2),
        (["verify", "missing"], 2),
        (["replay", "missing"], 2),
        (["clean", "--results", "."], 0),
        (["clean", "--results", "missing"], 2),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_command_returns_documented_exit_code(arguments, expected_code, tmp_path, monkeypatch):
    """test_stored_results.py covers the codes 0 and 1 of `verify` and `replay`."""
    monkeypatch.chdir(tmp_path)
    code, output = run_cli(*arguments)
    assert code == expected_code, output


@pytest.mark.parametrize("action", ["submit", "status"])
def test_scheduler_script_has_documented_actions(action, monkeypatch, capsys):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert all(callable(pkgutil.resolve_name(target)) for target in scripts.values())
    assert_contains(scripts, "latentmc latentmc-scheduler")
    monkeypatch.setattr(sys, "argv", ["latentmc-scheduler", action, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        pkgutil.resolve_name(scripts["latentmc-scheduler"])()
    assert_contains(re.findall(r"\w+", capsys.readouterr().out), "pbs sge lsf")


# Output files. test_fault_recovery.py covers `*.damaged`, and test_preflight.py `.lock.holder`.

CLAIM = {"source": "A", "statement": "B", "column": "error", "of": {"s": 2000}, "below": 1}
STUDY = make_gaussian_study(
    {"truth.theta": [0], "model.rho": [0.9], "generate.rho": [0.9]},
    generate={"name": "gaussian", "rho": 0.9},
    data="fresh",
    intervals=True,
    replicates=3,
    claims=[CLAIM | {"control": {"of": {"s": 10}}}],
)
TABLE_COLUMNS = {
    "runs": """model data phi algorithm truth.theta model.rho generate.rho n s s_rule replicate
        parameter estimate se mcse mle mle_se truth start status reason lower upper p_lr draws
        iterations ess sampler""",
    "timings": "seconds median_seconds",
    "performance": """truth replicates finite with_interval boundary untrusted failed """
    + add_mcse_columns(
        """bias median_bias empirical_se rmse model_se coverage rejection profile_coverage
        lr_rejection"""
    ),
    "summary": """reference replicates finite ok boundary unreliable unconverged failed with_se
        with_mcse draws """
    + add_mcse_columns(
        """bias_mle median_error_mle q05_mle q25_mle q75_mle q95_mle empirical_se_mle rmse_mle
        bias_truth median_error_truth q05_truth q25_truth q75_truth q95_truth empirical_se_truth
        rmse_truth accuracy coverage_truth se_error coverage_mle mcse_error"""
    ),
    "claims": """source statement quantity relation paper margin ours ours_mcse verdict control
        in_control in_control_mcse control_verdict""",
}
OUTPUT_FILES = {
    "report": "html",
    "claims mine/claims mine/summary mine/performance": "parquet csv md tex",
    "mine/runs": "parquet csv",
    "mine/timings": "parquet",
    "mine/errors mine/accuracy mine/nested_loop": "pdf png",
    "trial/fit": "json parquet",
    "trial/about trial/estimates": "parquet csv md tex",
    """trial/covariance trial/effects trial/states trial/predictions trial/new_predictions
        trial/residuals trial/trace trial/block_ess""": "parquet csv",
    "trial/intervals trial/effects trial/residuals trial/diagnostics": "pdf png",
}


def test_study_files_have_documented_columns_and_metadata(tmp_path):
    claims = validate_study(STUDY).claims
    build_study(STUDY, tmp_path, table_names=["performance", "comparison"], claims=claims)
    for name, columns in TABLE_COLUMNS.items():
        assert_contains(pq.read_schema(tmp_path / f"{name}.parquet").names, columns)
    metadata = json.loads(pq.read_metadata(tmp_path / "runs.parquet").metadata[b"latentmc"])
    assert_contains(metadata, "format_version seed study designs references jobs inputs checksums")


def test_fit_command_writes_documented_keys_and_columns(tmp_path):
    file = tmp_path / "residuals.csv"
    _, output = run_cli(*FIT_COMMAND, "--json", "--intervals", "--residuals", file)
    report = parse_printed_json(output)
    assert_contains(
        report,
        """status reason loglik loglik_mcse aic draws seconds rows rows_left_out notes ess pareto_k
        algorithm parameters covariance""",
    )
    assert_contains(
        report["parameters"][0], "name estimate se mcse z p lower upper lower_mcse upper_mcse"
    )
    assert pd.read_csv(file, usecols=["row", "residual"])["row"][0] == 1


def test_run_command_plans_documented_rules_and_files(tmp_path):
    fits = {"trial": {"data": DATA_FILE, "formula": FORMULA, "family": "gaussian"}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"studies": {"mine": STUDY}, "fits": fits}))
    arguments = ["all", "results/mine/runs.csv", "--dry-run", "--configfile", "mine.yaml"]
    output = subprocess.check_output(
        [sys.executable, "-m", "latentmc", "run", *arguments],
        cwd=tmp_path, env=Workflow(tmp_path).environment, text=True, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert_contains(
        re.findall(r"^(?:local)?rule (\S+):$", output, re.MULTILINE),
        "estimate aggregate tables figures fit fit_figures runs_csv claims report",
    )
    files = re.findall(r"results/([^\s,]+)", " ".join(re.findall(r"output: (.*)", output)))
    for stems, suffixes in OUTPUT_FILES.items():
        names = (f"{stem}.{suffix}" for stem in stems.split() for suffix in suffixes.split())
        assert_contains(files, " ".join(names))
