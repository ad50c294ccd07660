"""User-defined simulation studies: grid axes, data generation and incremental recomputation."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import latentmc
from latentmc.models import MODELS
from latentmc.pipeline import fit_job
from latentmc.pipeline.build import build_output
from latentmc.pipeline.config import build_config
from latentmc.pipeline.studies import job, replicates
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.plan import plan_study
from latentmc.pipeline.tables.results import filter_rows
from latentmc.pipeline.targets import WorkflowTargets
from latentmc.settings.errors import InputError
from support import (
    ROOT,
    SHIPPED_SETTINGS,
    Workflow,
    build_study,
    make_clustered_study,
    make_gaussian_study,
    run_cli,
    validate_study,
)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True))


def load_example_config(name, **changes):
    config = yaml.safe_load((ROOT / "examples" / f"{name}.yaml").read_text())
    config["studies"][name] |= changes
    return config


def list_job_names(settings):
    return {planned_job.name for planned_job in plan_study(validate_study(settings), 1, "").jobs}


def test_grid_axis_reproduces_rows_of_separate_study(tmp_path):
    grid = {"truth.sd_group": [0, 2], "model.size": ["3", 6, 6.0]}
    results = build_study(make_clustered_study(grid), tmp_path / "full")
    single_cell_study = make_clustered_study(truth={"intercept": -1, "x": 1, "sd_group": 2})
    single_cell_study["model"]["size"] = 3
    rows = filter_rows(results.runs, **{"truth.sd_group": 2, "model.size": 3}).drop(
        columns=list(grid)
    )
    assert len(results.runs) == 4 * len(rows)
    expected_rows = build_study(single_cell_study, tmp_path / "one").runs
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), expected_rows)
    assert "bit for bit: reproduced" in run_cli("verify", results.directory)[1]
    cell_arguments = ["--at", "truth.sd_group=2", "--at", "model.size=3"]
    _, replay_output = run_cli("replay", results.directory, *cell_arguments)
    assert repr(float(rows["estimate"].iloc[0])) in replay_output


def test_grid_axis_can_supply_required_option_or_all_true_parameters(tmp_path):
    grid = {"model.rho": [0.5, 0.9], "truth.theta": [3]}
    settings = make_gaussian_study(grid, model="gaussian", truth=None)
    assert set(build_study(settings, tmp_path / "mine").runs["model.rho"]) == {0.5, 0.9}


@pytest.mark.parametrize(
    ("grid", "changes", "message"),
    [
        ({"truth.sd_grop": [1]}, {}, "grid.truth.sd_grop: unknown parameter 'sd_grop'; did you"),
        ({"model.sise": [3]}, {}, "grid.model.sise: unknown key; did you mean 'size'"),
        ({"thruth.x": [1]}, {}, "grid.thruth.x: unknown key; did you mean 'truth.x'"),
        ({"sd_group": [1]}, {}, "grid.sd_group: unknown key; .*truth.PARAMETER"),
        ({"model.size": [3, 1]}, {}, "grid.model.size: must be greater"),
        ({"truth.x": ["big"]}, {}, "grid.truth.x: must be a finite number"),
        ({"truth.sd_group": [1, -1]}, {}, "at truth.sd_group = -1.0: sd_group must be positive"),
        ({"model.design": ["none.csv"]}, {}, "there is no file none.csv"),
        ({"algorithm": ["none.py:f"]}, {}, r"algorithm\[0\]: there is no file none.py"),
        ({"algorithm": [{"name": "mine.py:pooled", "k": 1}]}, {}, "unexpected keyword"),
        ({"algorithm": [{"command": "sh none.R"}]}, {}, "there is no file none.R"),
        ({"algorithm": [{"command": "Rscrpt glmer.R"}]}, {}, "needs the program Rscrpt"),
        ({}, {"depends": ["none.txt"]}, "depends: there is no file none.txt"),
        ({}, {"figures": ["mine.py:none"]}, "figures: mine.py defines no none"),
        ({}, {"figures": ["zipper"], "data": "fixed"}, "needs `data: fresh`"),
        ({"truth.x": [1]}, {"figures": ["ranking"]}, "cannot show the axis truth.x"),
        ({}, {"truth": {"from": "pilot"}}, "truth.from: there is no 'pilot' under `fits`"),
        ({}, {"targets": {"x": "slop"}}, "targets: 'slop' is not in `truth`"),
    ],
)
def test_invalid_study_is_rejected_with_key_path_during_planning(grid, changes, message):
    with pytest.raises(InputError, match=f"^studies.mine.*{message}"):
        plan_study(validate_study(make_clustered_study(grid, **changes)), 1, "studies.mine")


def test_reference_mle_is_computed_only_when_required(tmp_path, monkeypatch):
    for name, settings in {
        "a": make_clustered_study(tables=["comparison"]),
        "b": make_clustered_study({"s": [1e4]}),
        "c": make_clustered_study(reference="independent"),
    }.items():
        assert build_study(settings, tmp_path / name).runs["mle"].notna().all()
    monkeypatch.delattr(replicates, "find_reference_fit")
    runs = build_study(make_clustered_study(), tmp_path / "d").runs
    assert runs["estimate"].notna().all()
    assert runs["mle"].isna().all()


def test_increasing_replicates_computes_only_new_replicates(tmp_path, monkeypatch):
    def make_settings(replicate_count):
        return make_gaussian_study({"s": [10]}, data="fresh", replicates=replicate_count)

    expected = build_study(make_settings(500), tmp_path / "full")
    computed_counts, original_run = [], job.run_design
    monkeypatch.setattr(
        job,
        "run_design",
        lambda design: computed_counts.append(design.replicates) or original_run(design),
    )
    for replicate_count in (100, 500, 250):
        results = build_study(make_settings(replicate_count), tmp_path / "incremental")
        pd.testing.assert_frame_equal(
            results.runs, expected.runs[:replicate_count], check_exact=True
        )
        assert results.load_table("timings")["replicates"].sum() == replicate_count
    assert computed_counts == [100, 400]


def test_plan_is_independent_of_job_completion_order(tmp_path, rng):
    settings = validate_study(make_gaussian_study({"s": [10]}, replicates=100, batch=30))
    (tmp_path / "jobs").mkdir()
    previous_settings = validate_study(make_gaussian_study({"s": [10]}, replicates=40, batch=20))
    plan_study(previous_settings, 1, "").jobs[1].get_output_path(tmp_path).touch()
    jobs = plan_study(settings, 1, "", tmp_path).jobs
    replicate_ranges = [
        (planned_job.first_replicate, planned_job.replicate_count) for planned_job in jobs
    ]
    assert replicate_ranges == [(0, 20), (20, 20), (40, 30), (70, 30)]
    expected_names = [planned_job.name for planned_job in jobs]
    for index in rng.permutation(4):
        jobs[index].get_output_path(tmp_path).touch()
        replanned_jobs = plan_study(settings, 1, "", tmp_path).jobs
        assert [planned_job.name for planned_job in replanned_jobs] == expected_names


def test_changed_file_renames_only_dependent_jobs(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "inner.py").write_text("")
    (tmp_path / "helper.py").write_text("from tools import inner\n")
    (tmp_path / "uses.py").write_text("import helper\ndef f(data): pass\n")
    (tmp_path / "notes.txt").write_text("")
    algorithms = ["auto", "uses.py:f", {"command": "sh glmer.R", "label": "script"}]
    settings = load_example_config("power", depends=["notes.txt"])["studies"]["power"]
    settings |= {"truth": {"intercept": 0, "armtreated": 1, "sd_site": 1}}
    settings["grid"] = {"n": [1], "algorithm": algorithms}
    for file, expected_labels in {
        "tools/inner.py": {"f"},
        "glmer.R": {"script"},
        "notes.txt": {"f", "script"},
        "trial.csv": {"auto", "f", "script"},
        "seeds.csv": set(),
    }.items():
        before = list_job_names(settings)
        (tmp_path / file).write_text((tmp_path / file).read_text() + "\n")
        new_names = list_job_names(settings) - before
        assert {name.split("_")[1][10:] for name in new_names} == expected_labels
    assert not list(tmp_path.rglob("tools/__pycache__"))


def test_replicated_design_has_distinct_groups_and_same_trial_counts(rng):
    formula = "cbind(grown, sown - grown) ~ poly(water, 2) + kind + (1|tray)"
    options = {"name": "mixed", "formula": formula, "family": "binomial", "design": "seeds.csv"}
    model, design_table = MODELS.build(options), pd.read_csv("seeds.csv")
    data = model.simulate(np.array([0, 8, -3, 0.5, 0.7]), 9, rng)
    table = pd.DataFrame(model.to_columns(data))
    assert table["tray"].nunique() == 9 * design_table["tray"].nunique()
    assert table["sown"].tolist() == 9 * design_table["sown"].tolist()
    assert table["grown"].between(0, table["sown"]).all()
    # With 9 times the rows, orthonormal columns shrink by 3, so their coefficients triple.
    parameters = latentmc.fit(table, formula, family="binomial").parameters
    assert (np.abs(parameters["estimate"] - [0, 24, -9, 0.5, 0.7]) < 4 * parameters["se"]).all()


def test_generating_model_can_differ_from_fitted_model(tmp_path, seed):
    settings = load_example_config("wrong_model", replicates=40)["studies"]["wrong_model"]
    results = build_study(settings, tmp_path / "mine", seed, ["performance"])
    table = results.load_table("performance").set_index("parameter")
    assert table["truth"].tolist() == pytest.approx([1, 0.5, np.nan], nan_ok=True)
    assert abs(table["bias"]["x"]) < 4 * table["bias_mcse"]["x"]
    data = replicates.SimulatedDataSet(results.designs[0], 30, 7).to_dataframe()
    direct_fit = latentmc.fit(data, "y ~ x + (1|group)", family="poisson").parameters
    differences = (
        filter_rows(results.runs, replicate=7)["estimate"].to_numpy() - direct_fit["estimate"]
    )
    assert (differences.abs() < 0.05 * direct_fit["se"]).all()


def test_adding_algorithm_to_leaderboard_preserves_shipped_jobs():
    def plan_leaderboard(changes):
        studies = {"leaderboard": {"extends": "leaderboard"} | changes}
        config = build_config(SHIPPED_SETTINGS, {"studies": studies})
        return WorkflowTargets(config, {}).get_study_plan("leaderboard")

    before = plan_leaderboard({})
    after = plan_leaderboard({"grid": {"algorithm": "parts.py:StayPut"}})
    assert {planned.name for planned in before.jobs} < {planned.name for planned in after.jobs}
    added_designs = after.designs[len(before.designs) :]
    assert (
        len({(str(d.model), str(cell.s)) for d in added_designs for cell in d.iter_cells()}) == 16
    )
    single_model = {"grid": {"algorithm": "laplace", "models": "Logit-normal"}}
    assert len(plan_leaderboard(single_model).designs) == len(before.designs) + 1


def test_job_logs_replicate_progress(caplog):
    (planned_job,) = plan_study(validate_study(make_clustered_study()), 1, "").jobs
    with caplog.at_level(logging.INFO, "latentmc.job"):
        job.run_design(Design.model_validate_json(planned_job.settings_json))
    assert "3 of 4 replicates" in caplog.text


def test_job_takes_truth_from_stored_fit():
    targets = WorkflowTargets(
        build_config(SHIPPED_SETTINGS, load_example_config("power", replicates=1)), {}
    )
    fit_settings = targets.serialise_fit_settings("first_trial")
    fit_job.fit_and_write_outputs("results/first_trial", "first_trial.csv", fit_settings)
    planned_job = targets.get_study_plan("power").jobs[0]
    output_path = planned_job.get_output_path(Path("results/power"))
    job.run_job_and_write_rows(str(output_path), planned_job.settings_json)
    estimates = pd.read_parquet("results/first_trial/fit.parquet")["estimate"].tolist()
    assert pd.read_parquet(output_path)["truth"][: len(estimates)].tolist() == estimates


def test_custom_table_and_figure_are_built_from_runs(tmp_path):
    (tmp_path / "outputs.py").write_text(
        "def row_counts(rows):\n"
        "    return rows.groupby('s').size().rename('row_count')\n"
        "def scatter(rows):\n"
        "    return rows.plot.scatter('s', 'estimate')\n"
    )
    results = build_study(make_gaussian_study(), tmp_path / "mine")
    build_output(results, tmp_path / "row_counts.parquet", function="outputs.py:row_counts")
    build_output(results, tmp_path / "scatter.pdf", function="outputs.py:scatter")
    assert pd.read_csv(tmp_path / "row_counts.csv").to_numpy().tolist() == [[10, 8], [2000, 8]]
    assert (tmp_path / "scatter.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_workflow_takes_truth_from_fit_and_builds_custom_outputs(tmp_path):
    (tmp_path / "outputs.py").write_text(
        "def power(performance):\n"
        "    'Power <by> copies.'\n"
        "    return performance.pivot(index='n', columns='parameter', values='rejection')\n"
        "def scatter(rows):\n"
        "    return rows.plot.scatter('n', 'estimate')\n"
    )
    outputs = {"tables": ["outputs.py:power", "runs"], "figures": ["outputs.py:scatter"]}
    config = load_example_config("power", replicates=3, jobs_by=[], **outputs)
    config["build"] = ["power"]
    workflow, directory = Workflow(tmp_path), tmp_path / "results" / "power"

    def is_truth_equal_to_fit():
        estimates = pd.read_parquet(directory.with_name("first_trial") / "fit.parquet")["estimate"]
        return pd.read_csv(directory / "runs.csv")["truth"][:3].tolist() == pytest.approx(estimates)

    assert workflow.run(config)["estimate"] == 1
    assert is_truth_equal_to_fit()
    assert pd.read_csv(directory / "power.csv")["n"].tolist() == [1, 2, 4]
    assert "Power &lt;by&gt; copies." in (tmp_path / "results" / "report.html").read_text()
    assert (directory / "scatter.png").exists()
    assert workflow.run(config) == {}

    pd.read_csv("first_trial.csv")[20:].to_csv("first_trial.csv", index=False)
    config["studies"]["power"] |= {"tables": ["runs"], "figures": []}
    assert workflow.run(config)["estimate"] == 1
    assert is_truth_equal_to_fit()
    assert not [*directory.glob("power.*"), *directory.glob("scatter.*")]


@pytest.mark.parametrize(
    ("generating_formula", "fitted_formula", "grid", "message"),
    [
        ("y ~ arm + (1|site)", None, {"model.size": [2, 20]}, "has no effect on the data"),
        ("y ~ arm", "y ~ arm", {"model.size": [2, 20]}, "vary generate.size"),
        ("y ~ arm", "y ~ arm + (1|site)", {"n": [2]}, "would share the groups of site"),
    ],
)
def test_grid_incompatible_with_design_is_rejected(
    generating_formula, fitted_formula, grid, message
):
    model = {
        "name": "mixed",
        "formula": generating_formula,
        "family": "bernoulli",
        "design": "trial.csv",
    }
    truth = {"intercept": 0, "armtreated": 1} | ({} if fitted_formula else {"sd_site": 1})
    models = {"model": model}
    if fitted_formula:
        models = {"generate": model, "model": model | {"formula": fitted_formula}}
    with pytest.raises(InputError, match=message):
        plan_study(validate_study(make_clustered_study(grid, truth=truth, **models)), 1, "")


def test_simulated_response_replaces_response_column_of_design(tmp_path):
    model = {"name": "mixed", "formula": "log(y) ~ arm", "family": "gaussian"}
    grids = [
        {
            "generate": model | {"design": "first_trial.csv", "label": label},
            "n": 1,
            "algorithm": "auto",
        }
        for label in "ab"
    ]
    truth = {"intercept": 0, "armtreated": 1, "sd_resid": 1}
    settings = make_clustered_study(model=model, truth=truth) | {"grid": grids}
    runs = build_study(settings, tmp_path / "mine").runs
    assert (runs["estimate"].nunique(), set(runs["generate"])) == (12, {"a", "b"})
    assert ((runs["estimate"] - runs["truth"]).abs() < 5 * runs["se"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid",
    [{}, {"truth.slope": [0, 1]}, {"algorithm": [{"command": "false"}]}],
    ids=["no target", "no target with axis", "every fit fails"],
)
def test_generic_figures_render_with_empty_panels(grid, tmp_path):
    settings = load_example_config("wrong_model", replicates=3)["studies"]["wrong_model"]
    settings["grid"] |= grid
    results = build_study(settings, tmp_path / "mine", table_names=["performance"])
    for name in ("errors", "accuracy", "nested_loop", "lollipop", "zipper", "wald_and_profile"):
        build_output(results, results.directory / name)
        assert (results.directory / f"{name}.png").exists()
