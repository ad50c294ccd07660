"""Helper functions and paths that several test modules use."""

import io
import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from latentmc import commands
from latentmc.models import MODELS
from latentmc.pipeline.build import build_output
from latentmc.pipeline.config import build_config, load_packaged_settings
from latentmc.pipeline.studies import job
from latentmc.pipeline.studies.aggregate import aggregate_job_files
from latentmc.pipeline.studies.plan import plan_study
from latentmc.pipeline.tables.results import Results

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"
SHIPPED_SETTINGS = load_packaged_settings()


def get_shared_path(name):
    """Return the path of the reference file `name`, or skip the test if it does not exist."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs the reference file {name}, which is not part of the project")
    return SHARED / name


def make_gaussian_study(grid=None, **overrides):
    """Return a small Gaussian study; `grid` overrides its axes and `overrides` its other keys."""
    axes = {
        "n": [15],
        "s": [10, 2000],
        "phi": [{"from": "mle", "offset": -0.1}],
        "algorithm": ["mcml"],
    }
    base = {"model": {"name": "gaussian", "rho": 0.9}, "truth": {"theta": 0}, "replicates": 8}
    return base | {"grid": axes | (grid or {})} | overrides


def make_clustered_study(grid=None, **overrides):
    """Return a small study of clustered binary data, simulated for each replicate."""
    model = {"name": "mixed", "formula": "y ~ x + (1|group)", "family": "bernoulli", "size": 5}
    base = {"model": model, "truth": {"intercept": -1, "x": 1, "sd_group": 1}, "data": "fresh"}
    axes = {"n": [30], "algorithm": ["auto"]}
    return base | {"replicates": 4, "grid": axes | (grid or {})} | overrides


def simulate_grouped_data(rng, family="bernoulli", groups=40, size=8, sd=1.2):
    """Simulate `groups` groups of `size` rows, with a covariate x and a random intercept for g."""
    g = np.arange(groups).repeat(size)
    x = rng.normal(size=len(g))
    eta = 0.3 + 0.6 * x + rng.normal(0, sd, groups)[g]
    if family == "poisson":
        y = rng.poisson(np.exp(eta - 0.5))
    else:
        draw_noise = rng.normal if family == "probit" else rng.logistic
        y = (eta + draw_noise(size=len(g)) > 0).astype(int)
    return pd.DataFrame({"y": y, "x": x, "g": g, "eta": eta})


def simulate_problem(options, truth, n, rng):
    """Return a problem on simulated data of size `n`, and `truth` on its working scale."""
    model, truth = MODELS.build(options), np.array(truth, dtype=float)
    problem = model.given(model.simulate(truth, n, rng))
    return problem, problem.working(truth)


def validate_study(settings, seed=1):
    """Return the validated study that `settings` defines, under the name "mine"."""
    config = build_config(SHIPPED_SETTINGS, {"seed": seed, "studies": {"mine": settings}})
    return config.studies["mine"]


def build_study(settings, directory, seed=1, table_names=(), claims=()):
    """Run a study's jobs, aggregation and tables in this process."""
    study = validate_study(settings, seed)
    for planned_job in plan_study(study, seed, "studies.mine", directory).jobs:
        if not planned_job.get_output_path(directory).exists():
            job.run_job_and_write_rows(
                str(planned_job.get_output_path(directory)), planned_job.settings_json
            )
    aggregate_job_files(study, seed, directory / "runs.parquet", directory / "timings.parquet")
    for name in ["summary", *table_names, *(["claims"] if claims else [])]:
        build_output(Results(directory), directory / name, claims)
    return Results(directory)


def run_cli(*arguments):
    """Run a `latentmc` command in this process; return its exit code and combined output."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        code = commands.run_command([str(argument) for argument in arguments])
    return code, output.getvalue()


def parse_printed_json(output):
    """Parse the JSON object in `output`, skipping any progress lines that precede it."""
    return json.loads(output[output.index("{") :])


class Workflow:
    """Runs the Snakefile in `root` as a subprocess, with `directory` as working directory."""

    def __init__(self, directory, root=ROOT):
        self.directory, self.root = directory, root
        directory.mkdir(parents=True, exist_ok=True)
        self.environment = os.environ | {"PYTHONPATH": str(root / "src")}

    def build_command(self, config, *arguments, cores=2):
        (self.directory / "mine.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
        snakefile = str(self.root / "Snakefile")
        options = ["-s", snakefile, "--configfile", "mine.yaml", "--cores", str(cores)]
        return [sys.executable, "-m", "snakemake", *options, *arguments]

    def try_run(self, config, *arguments, cores=2):
        command = self.build_command(config, *arguments, cores=cores)
        return subprocess.run(
            command, cwd=self.directory, env=self.environment, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def run(self, config, *arguments, cores=2):
        """Assert success; return the job count of each rule except `stamp`, `unlist` and `all`."""
        process = self.try_run(config, *arguments, cores=cores)
        assert process.returncode == 0, process.stdout
        rules = re.findall(r"^(?:local)?rule (\S+):$", process.stdout, re.MULTILINE)
        return Counter(rule for rule in rules if rule not in ("stamp", "unlist", "all"))

    def read_runs(self, name="mine"):
        return pd.read_parquet(self.directory / "results" / name / "runs.parquet")


def create_module_workflow(directory, prefix=None, extra_rules=""):
    """Write a Snakefile that imports the workflow as a module and appends `extra_rules`."""
    (directory / "Snakefile").write_text(
        "import latentmc\n"
        "module simulation:\n"
        "    snakefile: str(latentmc.snakefile())\n"
        "    config: config\n"
        + (f"    prefix: {prefix!r}\n" if prefix else "")
        + f"use rule * from simulation as simulation_*\n{extra_rules}"
    )
    workflow = Workflow(directory, root=directory)
    workflow.environment["PYTHONPATH"] = str(ROOT / "src")  # this checkout, not an installed one
    return workflow
