"""The `verify`, `replay` and `clean` commands."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from latentmc.pipeline import fit_job
from latentmc.pipeline.storage import store
from latentmc.pipeline.studies import job
from latentmc.pipeline.studies.plan import plan_study
from support import (
    ROOT,
    build_study,
    make_gaussian_study,
    run_cli,
    simulate_grouped_data,
    validate_study,
)

MIXTURE = {
    "model": {"name": "normal_mixture", "sd": 1},
    "truth": {"w1": 0.4, "mean1": 0, "mean2": 2},
}
GRID = {"n": [40], "s": [10, 30], "phi": [{"from": "truth"}], "algorithm": ["mcml", "sem"]}


@pytest.fixture
def results(tmp_path):
    settings = make_gaussian_study(GRID, data="fresh", batch=3, **MIXTURE)
    return build_study(settings, tmp_path / "results" / "mine")


def perturb_estimate(path, row_index):
    table = pq.read_table(path)
    values = table["estimate"].to_pylist()
    values[row_index] *= 1 + 1e-15
    column_index = table.schema.get_field_index("estimate")
    table = table.set_column(column_index, "estimate", pa.array(values))
    pq.write_table(table, path, row_group_size=7)


def test_verify_passes_fresh_results_and_detects_altered_value(results):
    exit_code, output = run_cli("verify", results.directory.parent, "--all")
    assert (exit_code, "32 of 32 fits recomputed bit for bit: reproduced" in output) == (0, True)

    perturb_estimate(results.directory / "runs.parquet", 50)
    exit_code, output = run_cli("verify", results.directory, "--sample", "1")
    assert (exit_code, output.count("was altered"), "column estimate" in output) == (1, 1, True)
    assert "row 50, estimate" in run_cli("verify", results.directory, "--all")[1]


def test_verify_reports_tolerance_on_different_cpu(results, monkeypatch):
    monkeypatch.setattr(store, "get_versions_and_cpu_features", lambda: {"cpu": "other"})
    exit_code, output = run_cli("verify", results.directory)
    assert (exit_code, "to 0.0001, on another CPU type" in output) == (0, True)


def test_replay_prints_stored_estimates_and_trace(results):
    exit_code, output = run_cli("replay", results.directory, "--replicate", "5")
    assert (exit_code, "--algorithm 'mcml' | 'sem'" in output) == (2, True)
    cell_arguments = ["--s", "3e1", "--algorithm", "sem", "--replicate", "5"]
    exit_code, output = run_cli("replay", results.directory, *cell_arguments)
    rows = results.runs.query("s == 30 and algorithm == 'sem' and replicate == 5")
    assert exit_code == 0
    assert all(repr(value) in output for value in rows["estimate"].tolist())
    assert "\n30 " in output


def test_clean_removes_only_unused_jobs_and_requires_delete_flag(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller_study = make_gaussian_study(GRID | {"s": [10]}, data="fresh", batch=3, **MIXTURE)
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"studies": {"mine": smaller_study}}))

    def clean_and_count_jobs(*arguments):
        assert run_cli("clean", *arguments)[0] == 0
        return len(list(results.directory.glob("jobs/*")))

    # runs.parquet still references the jobs of the larger study.
    assert clean_and_count_jobs("--configfile", "mine.yaml", "--delete") == 12
    build_study(smaller_study, results.directory)
    assert clean_and_count_jobs("--delete") == 12
    assert clean_and_count_jobs("--configfile", "mine.yaml") == 12
    assert clean_and_count_jobs("--configfile", "mine.yaml", "--delete") == 6


@pytest.mark.slow
def test_clean_preserves_jobs_of_interrupted_run(results, tmp_path, monkeypatch):
    """This holds for any config, even after another run of the same study has finished."""
    monkeypatch.chdir(tmp_path)
    interrupted_study = make_gaussian_study(GRID | {"n": [50]}, data="fresh", batch=3, **MIXTURE)
    config = {"studies": {"mine": make_gaussian_study()}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    for directory in (results.directory, results.directory.with_name("paper")):
        for planned_job in plan_study(validate_study(interrupted_study), 1, "").jobs[:2]:
            job.run_job_and_write_rows(
                str(planned_job.get_output_path(directory)), planned_job.settings_json
            )
    build_study(make_gaussian_study(), results.directory)
    for name in ("jobs/notes.parquet", "notes.damaged"):
        (results.directory / name).touch()
    original_paths = set(tmp_path.rglob("*"))
    for arguments in ([], ["--configfile", "mine.yaml"]):
        exit_code, output = run_cli("clean", "--delete", *arguments)
        assert (exit_code, "has not finished" in output) == (0, True)
    assert original_paths <= set(tmp_path.rglob("*"))

    shutil.rmtree(results.directory / ".waiting")
    assert "14 files" in run_cli("clean", "--delete", "--configfile", "mine.yaml")[1]


def test_stored_python_files_run_only_with_run_code_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algorithm_path, model_path = tmp_path / "parts.py", tmp_path / "robust.py"
    for file in (algorithm_path, model_path):
        shutil.copy(ROOT / "examples" / file.name, file)
    study = make_gaussian_study({"s": [10], "algorithm": ["parts.py:StayPut"]})
    build_study(study, tmp_path / "results" / "mine")
    data = simulate_grouped_data(np.random.default_rng(1), "poisson", groups=10)
    data = data.rename(columns={"g": "group"})
    data.to_csv("d.csv")
    settings = {"model": "robust.py:RobustPoisson", "algorithm": "auto"}
    fit_job.fit_and_write_outputs("results/fitted", "d.csv", json.dumps(settings))
    for file in (algorithm_path, model_path):
        file.write_text(f"{file.read_text()}\nopen('ran {file.stem}', 'w').close()\n")

    exit_code, output = run_cli("verify", "results")
    assert (exit_code, output.count("agrees with its checksums, and is NOT RECOMPUTED")) == (0, 2)
    assert ("'parts.py'" in output, "'robust.py'" in output) == (True, True)
    exit_code, output = run_cli("replay", "results/mine")
    assert (exit_code, "would run 'parts.py'" in output, "--run-code" in output) == (2, True, True)
    assert not list(tmp_path.glob("ran *"))

    assert run_cli("replay", "results/mine", "--run-code")[0] == 0
    assert run_cli("verify", "results", "--run-code")[1].count("reproduced") == 2
    assert len(list(tmp_path.glob("ran *"))) == 2
    perturb_estimate(tmp_path / "results" / "mine" / "runs.parquet", 3)
    assert run_cli("verify", "results/mine")[0] == 1
