"""External estimators: a user's Python function or shell command."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from latentmc.pipeline.studies.external import CommandEstimator
from latentmc.pipeline.tables.results import filter_rows
from support import ROOT, build_study, make_clustered_study, run_cli

FUNCTIONS_SOURCE = """
import os, time
import pandas as pd

def fit_mean(data, shift=0):
    return pd.DataFrame({"name": ["(Intercept)"], "estimate": [data["y"].mean() + shift], "se": 1})

def fit_noisy(data, rng):
    return fit_mean(data, rng.random())

def fit_slowly(data):
    deadline = time.process_time() + 0.1
    while time.process_time() < deadline:
        pass
    return fit_mean(data)

def fail_once(data, expression):
    if not os.path.exists("already_called"):
        open("already_called", "w").close()
        return eval(expression)
    return fit_mean(data)
"""
SCRIPT_SOURCE = """
import csv, sys, time
from collections import defaultdict
responses = defaultdict(list)
for row in csv.DictReader(open(sys.argv[-2])):
    responses[row["replicate"]].append(float(row["y"]))
open("calls", "a").write(" ".join(responses) + "\\n")
lines = ["replicate,name,estimate,se"]
lines += [f"{replicate},intercept,{sum(y) / len(y)},NA" for replicate, y in responses.items()]
exec(sys.argv[1])
open(sys.argv[-1], "w").write("\\n".join(lines))
"""


@pytest.fixture(autouse=True)
def estimator_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "estimators.py").write_text(FUNCTIONS_SOURCE)
    (tmp_path / "script.py").write_text(SCRIPT_SOURCE)


def make_script_estimator(code="pass"):
    return {"command": f"{sys.executable} script.py '{code}'", "label": "script"}


def run_intercept_study(algorithms, directory, **changes):
    settings = make_clustered_study({"algorithm": algorithms}, **changes)
    results = build_study(settings, directory / "results" / "mine")
    return filter_rows(results.runs, parameter="intercept"), results


def test_function_and_command_receive_same_data_and_pass_verify(tmp_path):
    shifted = {"name": "estimators.py:fit_mean", "shift": "1e0"}
    algorithms = ["estimators.py:fit_mean", shifted, "estimators.py:fit_noisy"]
    rows, results = run_intercept_study([*algorithms, make_script_estimator()], tmp_path)
    estimates = rows.pivot(index="replicate", columns="algorithm", values="estimate")
    assert estimates["fit_mean"].nunique() > 1
    assert estimates["script"].tolist() == estimates["fit_mean"].tolist()
    assert (estimates["fit_mean(shift=1)"] - estimates["fit_mean"]).to_numpy() == pytest.approx(1)
    assert (estimates["fit_noisy"] - estimates["fit_mean"]).nunique() == 4
    assert set(results.runs["status"]) == {"ok"}
    assert (tmp_path / "calls").read_text() == "0 1 2 3\n"
    assert "script.py" in run_cli("verify", results.directory)[1]
    assert (tmp_path / "calls").read_text() == "0 1 2 3\n"
    code, output = run_cli("verify", results.directory, "--run-code")
    assert (code, "bit for bit" in output) == (0, True), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (line"),
        ("exit(3)", "SystemExit"),
        ("os._exit(1)", "the worker process died"),
        ("sum(range(10**14))", "time_limit"),  # C loop: no signal handler can interrupt it
        ("[1, 2]", "returned list"),
        ("data", "one column name"),
        ("fit_mean(data).assign(estimate='high')", "'high' is not a number"),
        ("fit_mean(data).assign(estimate=float('inf'))", "estimate must be finite, not inf"),
        ("fit_mean(data).assign(se=-1)", "se must be non-negative, not -1"),
        ("fit_mean(data).assign(status='failed')", "status failed"),
        ("fit_mean(data).assign(name='intercpt')", "did you mean 'intercept'"),
        ("pd.concat([fit_mean(data)] * 2)", "intercept twice"),
    ],
)
def test_faulty_function_fails_only_one_replicate(expression, reason, tmp_path):
    estimator = {"name": "estimators.py:fail_once", "expression": expression}
    rows, _ = run_intercept_study([estimator], tmp_path, time_limit=5)
    assert rows["status"].tolist() == ["failed", "ok", "ok", "ok"]
    assert reason in rows["reason"].iloc[0]
    assert np.isnan(rows["estimate"].iloc[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "failed_replicates", "reason"),
    [
        ("del lines[2]", [1], "omits this replicate"),
        ('lines[2] = "1,intercept,many,1"', [1], "'many' is not a number"),
        ('sys.exit("no such package")', range(4), "exit code 1: no such package"),
        ("sys.exit(0)", range(4), "no file"),
        ("time.sleep(600)", range(4), "time_limit"),
        ('lines = ["hello"]', range(4), "one column replicate"),
        ("lines = []", range(4), "invalid command output"),
        ('lines[1] = "4" + lines[1][1:]', range(4), "replicate 4 is not in the input"),
    ],
)
def test_faulty_command_produces_failed_rows(code, failed_replicates, reason, tmp_path):
    time_limit = 1.5 if "sleep" in code else 60
    rows, _ = run_intercept_study([make_script_estimator(code)], tmp_path, time_limit=time_limit)
    rows = filter_rows(rows, status="failed")
    assert rows["replicate"].tolist() == list(failed_replicates)
    assert all(reason in stored_reason for stored_reason in rows["reason"])


def test_timings_include_cpu_time_of_external_estimators(tmp_path):
    busy_command = make_script_estimator("while time.process_time() < 0.4: pass")
    _, results = run_intercept_study(["estimators.py:fit_slowly", busy_command], tmp_path)
    timings = results.load_table("timings")
    assert (timings["seconds"] > 0.39).all()  # both busy-wait for 0.4 s of CPU time in total
    assert (timings["median_seconds"] > 0.09).all()


def has_lme4():
    command = ["Rscript", "-e", "library(lme4)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


@pytest.mark.slow
def test_laplace_matches_glmer_on_same_data_sets(tmp_path, seed):
    if not has_lme4():
        pytest.skip("needs R with lme4")
    shutil.copy(ROOT / "examples" / "glmer.R", tmp_path)
    algorithms = ["auto", "laplace", {"command": "Rscript glmer.R", "label": "lme4"}]
    grid = {"truth.sd_group": [2], "model.size": [3], "n": [100], "algorithm": algorithms}
    runs = build_study(make_clustered_study(grid, replicates=12), tmp_path / "mine", seed).runs
    by_algorithm = pd.pivot(runs, index=["replicate", "parameter"], columns="algorithm")
    standardised_differences = (
        by_algorithm["estimate"]
        .sub(by_algorithm["estimate", "lme4"], axis=0)
        .div(by_algorithm["se", "laplace"], axis=0)
    )
    assert (
        standardised_differences["laplace"].abs().max()
        < 0.01
        < 0.3
        < standardised_differences["auto"].abs().max()
    )
    se_ratios = (by_algorithm["se", "laplace"] / by_algorithm["se", "lme4"]).dropna()
    assert se_ratios.to_numpy() == pytest.approx(1, 0.01)


def test_external_mixture_components_are_relabelled_to_match_truth(tmp_path):
    (tmp_path / "sorted.py").write_text(
        "import pandas as pd\n"
        "def fit(data): return pd.DataFrame(\n"
        "    {'term': ['w1', 'mean1', 'mean2'], 'estimate': [.7, 0, 4], 'std.error': [1, 2, 3]})"
    )
    model, truth = {"name": "normal_mixture", "sd": 1}, {"w1": 0.3, "mean1": 4, "mean2": 0}
    settings = make_clustered_study(
        {"algorithm": ["sorted.py:fit"]}, model=model, truth=truth, replicates=1
    )
    runs = build_study(settings, tmp_path / "mine").runs
    np.testing.assert_allclose(runs[["estimate", "se"]].T, [[0.3, 4, 0], [1, 3, 2]], atol=1e-12)


def test_command_dependencies_include_executable_or_script_argument(tmp_path):
    (tmp_path / "fit").write_text("#!/bin/sh\n")
    (tmp_path / "fit").chmod(0o755)
    assert CommandEstimator(command=f"{tmp_path}/fit 25").list_user_source_files() == [
        tmp_path / "fit"
    ]
    assert CommandEstimator(**make_script_estimator()).list_user_source_files() == [
        Path("script.py")
    ]
