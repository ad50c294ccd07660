"""After an injected fault, a second run produces the same rows as a fault-free run."""

import contextlib
import os
import signal
import subprocess
import time

import pandas as pd
import psutil
import pytest

from support import Workflow, build_study, create_module_workflow, make_gaussian_study

SETTINGS = make_gaussian_study({"s": [10, 20, 2000]}, figures=[])
CONFIG = {"studies": {"mine": SETTINGS}}

# A sitecustomize module that injects a fault after the job with s = 20 writes its first table.
FAULT_INJECTOR = """
import os, resource, signal, sys, time
if len(sys.argv) > 2 and sys.argv[1].startswith("studies.job:") and "_s-20_" in sys.argv[2]:
    import pyarrow.parquet as pq
    write = pq.ParquetWriter.write_table

    def write_with_fault(*arguments, **options):
        write(*arguments, **options)
        {fault}

    pq.ParquetWriter.write_table = write_with_fault
"""
FAULTS = {
    "killed job": "os.kill(os.getpid(), signal.SIGKILL)",
    "failed write": "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))",
    "hang": "os.symlink(str(os.getpid()), 'hanging'); time.sleep(120)",
}


def create_faulty_workflow(directory, fault):
    workflow = Workflow(directory)
    (directory / "hook").mkdir()
    (directory / "hook" / "sitecustomize.py").write_text(FAULT_INJECTOR.format(fault=FAULTS[fault]))
    workflow.environment["PYTHONPATH"] += os.pathsep + str(directory / "hook")
    return workflow


def get_job_mtimes(directory):
    return {file: file.stat().st_mtime_ns for file in directory.glob("results/mine/jobs/*.parquet")}


@pytest.fixture(scope="module")
def expected_runs(tmp_path_factory):
    return build_study(SETTINGS, tmp_path_factory.mktemp("expected")).runs.drop(columns="error")


def assert_recovery(directory, expected_runs, job_count):
    """Assert that a new run executes `job_count` jobs and produces `expected_runs`."""
    workflow = Workflow(directory)
    assert workflow.run(CONFIG, "mine")["estimate"] == job_count
    pd.testing.assert_frame_equal(workflow.read_runs(), expected_runs, check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed job", "failed write"])
def test_only_job_interrupted_during_write_is_rerun(fault, tmp_path, expected_runs):
    assert create_faulty_workflow(tmp_path, fault).try_run(CONFIG, "mine").returncode != 0
    original_mtimes = get_job_mtimes(tmp_path)
    assert len(original_mtimes) == 2
    assert_recovery(tmp_path, expected_runs, job_count=1)
    assert original_mtimes.items() <= get_job_mtimes(tmp_path).items()


@pytest.mark.slow
def test_killing_snakemake_terminates_jobs_and_releases_lock(tmp_path, expected_runs):
    workflow = create_faulty_workflow(tmp_path, "hang")
    log = tmp_path / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            workflow.build_command(CONFIG, "mine"), cwd=tmp_path, env=workflow.environment,
            stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    try:
        while not (
            (tmp_path / "hanging").is_symlink() and log.read_text().count("(Rule: estimate)") == 2
        ):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        original_mtimes, second_workflow = get_job_mtimes(tmp_path), Workflow(tmp_path)
        for arguments in (["mine"], ["--delete-all-output"]):
            assert "Another run is writing" in second_workflow.try_run(CONFIG, *arguments).stdout
        assert "Another run is writing" in create_module_workflow(tmp_path).try_run(CONFIG).stdout
        assert second_workflow.run(CONFIG, "mine", "--dry-run")
        assert get_job_mtimes(tmp_path) == original_mtimes

        job = psutil.Process(int(os.readlink(tmp_path / "hanging")))
        process.kill()  # only the Snakemake process, not its process group
        with contextlib.suppress(psutil.NoSuchProcess):
            while job.status() != psutil.STATUS_ZOMBIE:
                assert time.time() - job.create_time() < 100, (
                    "the job is still running after Snakemake was killed"
                )
                time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert_recovery(tmp_path, expected_runs, job_count=1)


@pytest.mark.slow
def test_corrupt_job_files_are_renamed_and_recomputed(tmp_path, expected_runs):
    Workflow(tmp_path).run(CONFIG, "mine")
    truncated, corrupted, _ = get_job_mtimes(tmp_path)
    original_stat = truncated.stat()
    os.truncate(truncated, original_stat.st_size // 2)
    os.utime(truncated, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    content = bytearray(corrupted.read_bytes())
    content[content.index(b"gaussian(rho")] ^= 1
    corrupted.write_bytes(content)
    assert_recovery(tmp_path, expected_runs, job_count=2)
    assert all(file.with_suffix(".damaged").exists() for file in (truncated, corrupted))


NONTERMINATING_SOURCE = """
from latentmc.estimators.mcml import MCML

class Nonterminating(MCML):
    def fit(self, problem, phi, s, rng):
        while s == 20:
            try:
                sum(range(10_000))
            except Exception:
                pass
        return super().fit(problem, phi, s, rng)
"""


def test_replicate_exceeding_time_limit_has_failed_status(tmp_path):
    (tmp_path / "nonterminating.py").write_text(NONTERMINATING_SOURCE)
    grid = {"s": [20, 30], "algorithm": [f"{tmp_path}/nonterminating.py:Nonterminating"]}
    # Compile the kernels first, so that compilation does not count towards `time_limit`.
    build_study(make_gaussian_study(replicates=1), tmp_path / "warm_up")
    settings = make_gaussian_study(grid, replicates=1, time_limit=3)
    runs = build_study(settings, tmp_path / "mine").runs
    assert list(runs["status"] == "failed") == [True, False]
    assert "time_limit of 3 seconds" in runs["reason"][0]
