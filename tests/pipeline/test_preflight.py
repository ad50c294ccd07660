"""Preflight checks: a run overwrites no user file and leaves no stale output."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from latentmc import InputError
from latentmc.pipeline.config import build_config
from latentmc.pipeline.lock import lock_directory
from latentmc.pipeline.output_files import remove_unlisted_outputs
from latentmc.pipeline.preflight import PreflightChecks
from latentmc.pipeline.storage import store
from latentmc.pipeline.targets import WorkflowTargets
from support import ROOT, SHIPPED_SETTINGS, Workflow, build_study, make_gaussian_study

FIT_SETTINGS = {"formula": "grown ~ water", "family": "poisson"}


def run_preflight(settings, *files):
    """Run the preflight checks as a dry run and return their warnings."""
    pipeline = WorkflowTargets(build_config(SHIPPED_SETTINGS, settings, files), {})
    warnings = []
    checks = PreflightChecks(pipeline, files)
    checks.validate_and_lock_results(True, warnings.append)
    checks.validate_targets_and_rename_corrupt(pipeline.config.build)
    pipeline.list_all_target_paths()
    return warnings


def copy_data_file(path, source="examples/seeds.csv"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(ROOT / source, path))


def take_snapshot(directory):
    files = (file for file in directory.rglob("*") if ".snakemake" not in file.parts)
    return {f: (f.read_bytes(), f.stat().st_mtime_ns) if f.is_file() else None for f in files}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("results", "path"),
    [
        (".", "trial/effects.csv"),
        ("results", "results/trial/fit.parquet"),
        ("results", "results/other/summary.csv"),
        ("results", "results/other/jobs/data.parquet"),
    ],
)
@pytest.mark.parametrize("use_symlink", [False, True])
def test_data_file_at_output_path_is_rejected(results, path, use_symlink):
    data_path = copy_data_file(path)
    if use_symlink:
        (data_path := Path("link.csv")).symlink_to(path)
    fits = {"trial": FIT_SETTINGS | {"data": str(data_path)}}
    with pytest.raises(InputError, match=r"fits\.trial\.data: .* would be lost"):
        run_preflight(
            {"results": results, "fits": fits, "studies": {"other": make_gaussian_study()}}
        )


@pytest.mark.slow
def test_path_conflict_aborts_snakemake_and_user_files_are_preserved(tmp_path):
    data_path = copy_data_file("trial/budget.csv")
    conflicting_path = copy_data_file("trial/trace.csv")
    workflow, original_bytes = Workflow(tmp_path), data_path.read_bytes()
    for arguments in ([], ["--delete-all-output"]):
        config = {"results": ".", "fits": {"trial": FIT_SETTINGS | {"data": str(conflicting_path)}}}
        process = workflow.try_run(config, *arguments)
        assert (process.returncode, "would be lost" in process.stdout) == (1, True), process.stdout
    assert conflicting_path.read_bytes() == original_bytes
    conflicting_path.unlink()
    file_names = ("budget.tex", "errors.pdf", "errors.png")
    user_files = [copy_data_file(f"trial/{name}") for name in file_names]
    config = {"results": ".", "fits": {"trial": FIT_SETTINGS | {"data": str(data_path)}}}
    workflow.run(config, "trial/fit.json")
    assert {file.read_bytes() for file in [data_path, *user_files]} == {original_bytes}


def test_overwriting_config_file_or_untracked_file_is_rejected():
    config_path = Path("results/mine/summary.md")
    config_path.parent.mkdir(parents=True)
    config_path.write_text("seed: 1")
    with pytest.raises(InputError, match=r"--configfile: .* would be lost"):
        run_preflight({"studies": {"mine": make_gaussian_study()}}, config_path)
    with pytest.raises(InputError, match=r"summary\.md would be replaced, and latentmc did not"):
        run_preflight({"studies": {"mine": make_gaussian_study()}})
    for name in ("claims.csv", "claims.md"):
        copy_data_file(name)
    with pytest.raises(InputError, match=r"claims\.csv would be replaced"):
        run_preflight({"results": ".", "build": ["paper"]})
    Path("report.html").write_text("<title>My thesis</title>")
    with pytest.raises(InputError, match=r"report\.html would be replaced"):
        run_preflight({"results": ".", "studies": {"mine": make_gaussian_study()}})


def test_unlisted_table_is_removed_and_user_file_is_preserved():
    directory = Path("results/mine")
    build_study(make_gaussian_study({"s": [10]}), directory, table_names=["asymptotics"])
    copy_data_file(directory / "budget.csv")  # a user file with the name of a table
    remove_unlisted_outputs(directory, ["summary"])
    assert {file.stem for file in directory.glob("[!.]*.*")} == {
        "runs",
        "timings",
        "summary",
        "budget",
    }


def test_corrupt_result_file_is_renamed_before_a_run():
    settings, directory = make_gaussian_study({"s": [10]}), Path("results/mine")
    build_study(settings, directory)
    os.truncate(directory / "runs.parquet", 100)
    targets = WorkflowTargets(build_config(SHIPPED_SETTINGS, {"studies": {"mine": settings}}), {})
    checks = PreflightChecks(targets, ())
    checks.validate_and_lock_results(False, print)
    checks.validate_targets_and_rename_corrupt(["mine"])
    assert [file.name for file in directory.glob("runs.*")] == ["runs.damaged"]


@pytest.mark.slow
def test_stale_tables_figures_and_report_are_removed(tmp_path):
    def list_output_stems():
        return {file.stem for file in Path("results/mine").glob("[!.]*.*")}

    def run_study(*targets, **changes):
        settings = make_gaussian_study({"s": [10]}, **changes)
        Workflow(tmp_path).run({"studies": {"mine": settings}}, "--quiet", "all", "--", *targets)

    run_study(tables=["asymptotics"], figures=["errors"])
    copy_data_file("results/mine/budget.csv")  # a user file with the name of a table
    assert list_output_stems() == {"runs", "timings", "summary", "asymptotics", "errors", "budget"}
    with pytest.raises(InputError, match=r"budget\.csv would be replaced"):
        run_preflight({"studies": {"mine": make_gaussian_study(tables=["budget"])}})
    run_study("mine", tables=["asymptotics"], figures=[])
    assert list_output_stems() == {"runs", "timings", "summary", "asymptotics", "budget"}
    assert not Path("results/report.html").exists()
    run_study("results/mine/runs.parquet", replicates=3)
    assert list_output_stems() == {"runs", "timings", "budget"}


@pytest.mark.slow
def test_failed_refit_removes_stale_figures_and_report(tmp_path):
    workflow, config = Workflow(tmp_path), {"fits": {"mine": FIT_SETTINGS | {"data": "d.csv"}}}
    data_path = copy_data_file("d.csv")
    workflow.run(config)
    assert Path("results/report.html").exists()
    data_path.write_text(data_path.read_text().replace("grown", "sprouted"))
    assert workflow.try_run(config).returncode == 1
    remaining_files = Path("results").rglob("[!.]*.*")
    assert {file.name for file in remaining_files if file.suffix != ".log"} == set()


@pytest.mark.slow
def test_study_name_conflict_between_config_files_is_detected(tmp_path):
    first_config = {"studies": {"mine": make_gaussian_study({"s": [10]})}}
    second_config = {"studies": {"mine": make_gaussian_study({"s": [20]})}}
    Workflow(tmp_path).run(first_config, "results/mine/runs.parquet")  # from mine.yaml
    first_path, second_path = Path("mine.yaml"), Path("second.yaml")
    second_path.write_text(yaml.safe_dump(second_config))
    with pytest.raises(InputError, match=r"contains 'mine' from mine\.yaml, which this run would"):
        run_preflight(second_config, second_path)
    with pytest.raises(InputError, match=r"both mine\.yaml and second\.yaml define it"):
        run_preflight(second_config, first_path, second_path)
    assert run_preflight(first_config, first_path) == []
    shutil.copytree("results/mine", "results/paper")  # a target not in `build` is also checked
    studies = first_config["studies"] | {"paper": make_gaussian_study()}
    first_path.write_text(yaml.safe_dump({"studies": studies}))
    command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-n", "paper"]
    process = subprocess.run([*command, "--config", "build=[sem]"], capture_output=True, text=True)
    assert process.returncode == 1
    assert "contains 'paper' from mine.yaml" in process.stdout + process.stderr
    assert run_preflight(first_config, Path(shutil.copy(first_path, "copy.yaml"))) == []

    first_path.unlink()
    assert "It will be replaced" in "".join(run_preflight(second_config, second_path))
    assert run_preflight(second_config, second_path.rename(first_path)) == []  # same path, edited


def test_later_config_file_can_override_individual_keys():
    Path("a.yaml").write_text(yaml.safe_dump({"studies": {"mine": make_gaussian_study()}}))
    Path("b.yaml").write_text("studies: {mine: {replicates: 3}}")
    merged_config = {"studies": {"mine": make_gaussian_study(replicates=3)}}
    assert run_preflight(merged_config, Path("a.yaml"), Path("b.yaml")) == []


@pytest.mark.slow
def test_dry_run_modifies_nothing_and_run_preserves_untracked_files(tmp_path):
    workflow, config = Workflow(tmp_path), {"studies": {"mine": make_gaussian_study(figures=[])}}
    workflow.run(config, "--dry-run")
    assert not Path("results").exists()
    build_study(config["studies"]["mine"], tmp_path / "results" / "mine")
    damaged_path = next(Path("results/mine/jobs").iterdir())
    os.truncate(damaged_path, 100)
    untracked_files = [
        copy_data_file(f"results/mine/{name}.parquet") for name in ("notes", "jobs/notes")
    ]
    before = take_snapshot(tmp_path / "results")
    assert f"{damaged_path} is damaged" in workflow.try_run(config, "--dry-run").stdout
    assert take_snapshot(tmp_path / "results") == before
    assert workflow.run(config, "mine")["estimate"] == 1
    assert all(file.exists() for file in untracked_files)


def test_directory_lock_works_without_flock(tmp_path, monkeypatch):
    def raise_no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    with lock_directory(tmp_path), pytest.raises(InputError, match="Another run is writing"):
        lock_directory(tmp_path)
    holder_path, unused_pid = tmp_path / ".lock.holder", 2**22 + 1  # above the maximum PID
    holder_path.symlink_to(f"{socket.gethostname()}:{unused_pid}")
    lock_directory(tmp_path).close()
    holder_path.symlink_to(f"another-node:{unused_pid}")
    with pytest.raises(InputError, match=r"If it has exited, delete .*\.lock\.holder"):
        lock_directory(tmp_path)


def test_changed_package_versions_produce_one_warning_with_remedy(tmp_path, monkeypatch):
    config = {"studies": {"one": make_gaussian_study(), "two": make_gaussian_study()}}
    build_study(make_gaussian_study(), tmp_path / "results" / "one")
    assert run_preflight(config) == []
    old_environment = store.get_versions_and_cpu_features() | {"numpy": "2.1.0"}
    with monkeypatch.context() as patch:
        patch.setattr(store, "get_versions_and_cpu_features", lambda: old_environment)
        shutil.rmtree(tmp_path / "results")
        for name in config["studies"]:
            build_study(make_gaussian_study(), tmp_path / "results" / name)
    output = Workflow(tmp_path).try_run(config, "--dry-run").stdout
    assert output.count("numpy 2.1.0") == 1
    assert "results of one, two were computed" in output
    assert "--forceall" in output
