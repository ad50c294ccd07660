"""Planning a grid of 10,000 cells, and aggregating 10 million rows."""

import sys
import tempfile
from pathlib import Path

from measure import measure_command, measure_workflow, print_table

# isort: split
import numpy as np

from latentmc.pipeline.config import build_config, load_packaged_settings
from latentmc.pipeline.storage import store
from latentmc.pipeline.studies.job import run_design
from latentmc.pipeline.targets import WorkflowTargets

BUILD_STEP = "build:write_study_output"
STEMS = ("runs", "timings", "summary")
STUDY = {"model": {"name": "gaussian", "rho": 0.9}, "truth": {"theta": 0}}


def make_grid(n_count, s_count, phi_count):
    phi = [{"from": "mle", "offset": -0.01 * k} for k in range(phi_count)]
    n, s = list(range(10, 10 + n_count)), list(range(1, 1 + s_count))
    return {"n": n, "s": s, "phi": phi, "algorithm": ["mcml"]}


def iter_planning_costs(directory):
    all_axes = ["n", "s", "phi"]
    for label, jobs_by, quiet in (
        ("25 jobs", ["n"], []),
        ("10,000 jobs", all_axes, ["--quiet"]),
        ("10,000 jobs, and print them", all_axes, []),
    ):
        study = STUDY | {"replicates": 100, "grid": make_grid(25, 20, 20), "jobs_by": jobs_by}
        config = {"studies": {"big": study}}
        _, wall_seconds, megabytes = measure_workflow(config, directory, "--dry-run", *quiet)
        yield f"plan 10,000 cells in {label}", wall_seconds, round(megabytes)


def iter_aggregation_costs(directory):
    """Time each stage on job files resampled from ten real rows, since only their size matters."""
    study = STUDY | {"replicates": 100_000, "grid": make_grid(5, 5, 4)}
    overrides = {"results": str(directory), "studies": {"big": study}}
    pipeline = WorkflowTargets(build_config(load_packaged_settings(), overrides), {})
    rng = np.random.default_rng()
    for job in pipeline.get_jobs_by_name("big").values():
        rows = run_design(job.design.replace_fields(replicates=10))[0].to_arrow_table()
        rows = rows.take(rng.integers(10, size=job.design.replicates))
        for name in ("estimate", "se", "mcse", "ess"):
            rows = rows.set_column(rows.column_names.index(name), name, [rng.random(len(rows))])
        metadata = {"source": "", "seconds": [[0, 0]], "references": [["exact"]]}
        store.write_result_file(
            job.get_output_path(directory / "big"), store.RUNS_SCHEMA, [rows], metadata
        )
    runs, timings, summary = (directory / "big" / f"{stem}.parquet" for stem in STEMS)
    for stage, arguments in {
        "runs": [
            "studies.aggregate:aggregate_study_from_json",
            runs,
            timings,
            pipeline.serialise_study_run_settings("big"),
        ],
        "summary": [BUILD_STEP, summary, "{}", runs],
        "errors": [BUILD_STEP, runs.with_name("errors.pdf"), "{}", runs, summary],
        "accuracy": [BUILD_STEP, runs.with_name("accuracy.pdf"), "{}", runs, summary],
    }.items():
        command = [sys.executable, "-m", "latentmc.pipeline.run_rule", *arguments]
        _, wall_seconds, megabytes = measure_command(command)
        yield f"10 million rows: {stage}", wall_seconds, round(megabytes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rows = [*iter_planning_costs(Path(name)), *iter_aggregation_costs(Path(name))]
        print_table(["task", "seconds", "peak MB"], rows)
