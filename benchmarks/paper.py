"""Figure 1's 14,000 fits compared with a naive SciPy script, and the memory of estimation jobs."""

import sys
import tempfile
from pathlib import Path

from measure import SNAKEMAKE, measure_command, print_table, time_call

# isort: split
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from latentmc.pipeline.config import build_config, load_packaged_settings
from latentmc.pipeline.studies.job import run_design
from latentmc.pipeline.studies.plan import plan_study

SHIPPED_SETTINGS = load_packaged_settings()
NAIVE_REPLICATES = 10


def fit_naively(n, s, rng, rho=0.9, phi=-0.1):
    """Maximise a direct implementation of equations 8 and 9, with the MLE at 0."""
    z = -rho * phi + np.sqrt((1 - rho**2) / n) * rng.standard_normal(s)

    def compute_loss(theta):
        return -logsumexp(-n / (1 - rho**2) * (theta - phi) * ((theta + phi) / 2 + rho * z))

    return minimize_scalar(compute_loss, bounds=(-1, 1), method="bounded").x


def run_naive_study(design):
    rng = np.random.default_rng()
    for cell in design.iter_cells():
        for _ in range(NAIVE_REPLICATES):
            fit_naively(cell.n, int(cell.s.compute_draw_count(cell.n)), rng)


def plan_paper_study(**overrides):
    config = build_config(
        SHIPPED_SETTINGS, {"studies": {"custom": {"extends": "paper", **overrides}}}
    )
    return plan_study(config.studies["custom"], 1, "custom")


def measure_job_megabytes(s, sample, directory):
    grid = {"n": [120], "s": [s], "algorithm": [{"name": "mcml", "sample": sample}]}
    (job,) = plan_paper_study(grid=grid, replicates=1).jobs
    command = [
        sys.executable,
        "-m",
        "latentmc.pipeline.run_rule",
        "studies.job:run_job_and_write_rows",
    ]
    return measure_command([*command, str(job.get_output_path(directory)), job.settings_json])[2]


def main():
    (design,) = plan_paper_study().designs
    run_design(design.replace_fields(replicates=1))  # compile
    with tempfile.TemporaryDirectory() as directory:
        sizes = [(1e6, "auto"), (1e300, "auto"), (1e6, "direct"), (1e8, "direct")]
        memory = [[*size, measure_job_megabytes(*size, Path(directory))] for size in sizes]
        workflow_seconds = measure_command([*SNAKEMAKE, "--cores", "2", "paper"], directory)[0]
    fit_seconds = time_call(run_design, design)[0]
    naive_seconds = time_call(run_naive_study, design)[0] * design.replicates / NAIVE_REPLICATES
    rows = [("naive script, extrapolated", naive_seconds), ("the same fits", fit_seconds)]
    rows.append(("`snakemake --cores 2 paper`", workflow_seconds))
    rows = [[name, seconds, naive_seconds / seconds] for name, seconds in rows]
    print_table(["Figure 1", "CPU s", "speed-up"], rows)
    print_table(["s", "sample", "peak MB of the job"], memory)


if __name__ == "__main__":
    main()
