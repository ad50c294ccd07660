"""End-to-end tests that run Snakemake as a subprocess."""

import json
import os
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

from support import ROOT, Workflow, build_study, create_module_workflow, make_gaussian_study

DOWNSTREAM_JOBS = {"aggregate": 1, "tables": 1, "figures": 2, "report": 1}


def make_config(**overrides):
    return {"build": ["mine"], "studies": {"mine": make_gaussian_study(**overrides)}}


def edit_preserving_mtime(file):
    original_stat = file.stat()
    file.write_text(file.read_text() + "\n# edited\n")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.slow
def test_only_outdated_jobs_are_rerun(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("src", "workflow", "config", "profiles"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("Snakefile", "environment.yml"):
        shutil.copy(ROOT / name, checkout)
    workflow = Workflow(tmp_path / "work", checkout)

    assert workflow.run(make_config()) == {"estimate": 2} | DOWNSTREAM_JOBS
    original_runs = workflow.read_runs()
    assert workflow.run(make_config()) == {}

    edit_preserving_mtime(checkout / "src/latentmc/plotting/style.py")
    assert workflow.run(make_config()) == {"figures": 2, "report": 1}

    assert (
        workflow.run(make_config(grid={"s": [10, 50, 2000]})) == {"estimate": 1} | DOWNSTREAM_JOBS
    )
    assert len(workflow.read_runs()) == 24
    shutil.rmtree(workflow.directory / ".snakemake")
    assert workflow.run(make_config()) == DOWNSTREAM_JOBS
    pd.testing.assert_frame_equal(workflow.read_runs(), original_runs, check_exact=True)

    edit_preserving_mtime(checkout / "src/latentmc/estimators/branch_and_bound.py")
    assert workflow.run(make_config(), "--dry-run") == {"estimate": 2} | DOWNSTREAM_JOBS


def test_parallel_study_with_shell_metacharacters_matches_serial_run(tmp_path):
    phi = [{"from": "mle", "offset": "-1e-07", "label": "it's $(touch x) {wildcards} `id`"}]
    settings = make_gaussian_study({"phi": phi, "n": [15, 30]})
    workflow = Workflow(tmp_path / "with space")
    workflow.run({"studies": {"mine": settings}, "results": "my $results"}, cores=2)
    output_directory = workflow.directory / "my $results" / "mine"
    for name in ("summary.csv", "summary.md", "summary.tex", "errors.pdf", "accuracy.png"):
        assert (output_directory / name).stat().st_size > 0
    metadata = json.loads(pq.read_metadata(output_directory / "runs.parquet").metadata[b"latentmc"])
    assert metadata["format_version"] == 2
    assert metadata["study"]["model"] == {"name": "gaussian", "rho": 0.9}
    assert "numpy" in metadata["versions"]
    serial_runs = build_study(settings | {"jobs_by": []}, tmp_path / "serial_runs").runs.drop(
        columns="error"
    )
    pd.testing.assert_frame_equal(
        pd.read_parquet(output_directory / "runs.parquet"), serial_runs, check_exact=True
    )
    assert not (workflow.directory / "x").exists()


def test_invalid_config_fails_before_any_job_starts(tmp_path):
    process = Workflow(tmp_path).try_run(make_config(grid={"s": [0]}))
    assert process.returncode != 0
    assert "studies.mine.grid.s[0]: must be greater than or equal to 1" in process.stdout
    assert "Traceback" not in process.stdout
    assert not (tmp_path / "results").exists()


def test_importing_snakefile_plans_module_rules_under_prefix(tmp_path):
    workflow = create_module_workflow(tmp_path, "part")
    job_counts = workflow.run(make_config(), "--dry-run", "--", "part/results/mine/runs.parquet")
    assert job_counts["simulation_aggregate"] == 1
    assert job_counts["simulation_estimate"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [None, "my part"])
def test_workflow_can_be_imported_as_snakemake_module(prefix, tmp_path):
    results = f"{prefix}/results" if prefix else "results"
    copy_rule = (
        "rule copy:\n"
        f"    input: '{results}/mine/runs.parquet', '{results}/report.html'\n"
        "    output: 'copy.parquet'\n"
        "    shell: 'cp {input[0]:q} {output}'\n"
    )
    workflow = create_module_workflow(tmp_path, prefix, copy_rule)
    workflow.run(make_config(figures=["errors"]), "copy")
    assert len(pd.read_parquet(tmp_path / "copy.parquet")) == 16
    assert (tmp_path / "results").exists() == (not prefix)
    assert (tmp_path / results / ".lock").exists()
    assert workflow.run(make_config(figures=["errors"]), "copy") == {}


@pytest.mark.slow
def test_results_in_working_directory_with_study_named_after_rule(tmp_path):
    settings = {
        "results": ".",
        "studies": {"tables": make_gaussian_study(figures=["errors"], jobs_by=[])},
    }
    workflow = Workflow(tmp_path)
    assert workflow.run(settings) == DOWNSTREAM_JOBS | {"estimate": 1, "figures": 1}
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "tables" / "errors.pdf").exists()
    assert workflow.run(settings) == {}
    workflow.run(settings, "--report", "snakemake.html")
    assert "The median and quartiles of the error" in (tmp_path / "snakemake.html").read_text()
