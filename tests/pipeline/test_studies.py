"""Result rows depend only on their coordinates, and summaries include every row."""

import csv
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from latentmc.estimators.mcml import MCML
from latentmc.pipeline.build import build_output
from latentmc.pipeline.studies import aggregate
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.job import run_design
from latentmc.pipeline.tables import measures
from latentmc.pipeline.tables.results import filter_rows
from latentmc.pipeline.tables.summary import summarise_statuses_and_errors
from support import build_study, make_gaussian_study

START_POINTS = [{"from": "truth", "offset": -1, "power": 0.5}, {"from": "pilot"}]
GRID = {"n": [15, 40], "s": [10, 2000, {"power": 1}], "phi": START_POINTS}


@pytest.mark.parametrize("data", ["fixed", "fresh"])
def test_splitting_study_into_jobs_preserves_results(data, tmp_path, monkeypatch):
    unsplit = build_study(make_gaussian_study(GRID, data=data, jobs_by=[]), tmp_path / "whole")
    monkeypatch.setattr(aggregate, "ROW_GROUP_SIZE", 5)  # so that cells span row groups
    split = build_study(make_gaussian_study(GRID, data=data, batch=3), tmp_path / "split")
    pd.testing.assert_frame_equal(unsplit.runs, split.runs, check_exact=True)
    pd.testing.assert_frame_equal(
        unsplit.load_table("summary"), split.load_table("summary"), check_exact=True
    )
    assert not unsplit.runs.duplicated(["n", "s_rule", "phi", "estimate"]).any()


def test_extending_grid_preserves_existing_rows(tmp_path):
    small_study = make_gaussian_study({"n": [40], "s": [2000], "phi": START_POINTS[1:]})
    small_runs = build_study(small_study, tmp_path / "small").runs
    large_runs = build_study(make_gaussian_study(GRID, replicates=20), tmp_path / "large").runs
    shared_rows = filter_rows(large_runs, n=40, s=2000, phi="pilot").head(8).reset_index(drop=True)
    pd.testing.assert_frame_equal(small_runs, shared_rows, check_exact=True)


def test_single_replicate_reproduces_row_of_full_study(tmp_path):
    settings = make_gaussian_study({"s": [2000]}, replicates=100, data="fresh")
    results = build_study(settings, tmp_path)
    single_design = Design(
        **results.metadata["designs"][0] | {"first_replicate": 99, "replicates": 1}
    )
    assert run_design(single_design)[0].to_arrow_table()["estimate"].to_pylist() == [
        results.runs["estimate"][99]
    ]


def test_cells_use_common_data_sets_that_depend_on_seed(tmp_path):
    first_runs, second_runs = (
        build_study(make_gaussian_study(GRID, data="fresh"), tmp_path / str(seed), seed).runs
        for seed in (1, 2)
    )
    assert (first_runs.groupby(["n", "replicate"])["mle"].nunique() == 1).all()
    assert first_runs["mle"].nunique() == 16
    assert not set(first_runs["mle"]) & set(second_runs["mle"])


def test_failed_replicates_are_stored_and_counted(tmp_path, monkeypatch):
    call_indices, original_fit = iter(range(10)), MCML.fit

    def fit_with_failures(*arguments):
        if next(call_indices) in (1, 4, 5):
            raise ZeroDivisionError("injected failure")
        return original_fit(*arguments)

    monkeypatch.setattr(MCML, "fit", fit_with_failures)
    results = build_study(make_gaussian_study({"s": [10]}, replicates=10), tmp_path)
    failed_rows = filter_rows(results.runs, status="failed")
    assert failed_rows["replicate"].tolist() == [1, 4, 5]
    assert set(failed_rows["reason"]) == {"ZeroDivisionError: injected failure"}
    row = results.load_table("summary").iloc[0]
    assert (row["replicates"], row["finite"], row["failed"], row["unreliable"]) == (10, 7, 3, 7)
    assert row["bias_mle"] == pytest.approx(results.runs["error"].mean())


def test_row_without_standard_error_contributes_to_bias():
    ones = np.ones(4)
    rows = {"estimate": np.array([1.0, 2, 3, 10]), "se": np.array([1, 1, 1, np.nan])}
    rows |= {"mcse": ones, "mle": ones, "mle_se": 2 * ones, "truth": 0 * ones, "draws": ones}
    row = summarise_statuses_and_errors(rows | {"status": np.zeros(4, int)}, has_fresh_data=True)
    assert (row["bias_truth"], row["bias_mle"], row["with_se"]) == (4, 3, 3)
    assert row["coverage_truth"] == pytest.approx(1 / 3)
    assert row["rmse_truth"] == pytest.approx(math.sqrt(114 / 4))
    assert row["accuracy"] == 0.75


@pytest.mark.parametrize(
    "measure",
    [
        measures.estimate_mean,
        measures.estimate_variance,
        measures.estimate_median,
        measures.estimate_iqr,
    ],
)
def test_measure_mcse_matches_sd_across_repeated_samples(measure, rng):
    estimates = np.array([measure(rng.gamma(4, size=400)) for _ in range(1500)])
    assert estimates[:, 1].mean() == pytest.approx(estimates[:, 0].std(), rel=0.1)


def test_labels_are_escaped_in_figures_and_text_formats(tmp_path):
    label = r"=a_b % $\bad$ <i> {x}"
    results = build_study(make_gaussian_study({"phi": [{"from": "mle", "label": label}]}), tmp_path)
    build_output(results, tmp_path / "errors")  # raises if `$\bad$` is parsed as mathtext
    with (tmp_path / "summary.csv").open() as file:
        assert next(csv.DictReader(file))["phi"] == f"'{label}"
    latex = r"=a\_b \% \$\textbackslash{}bad\$ \textless{}i\textgreater{} \{x\}"
    assert latex in (tmp_path / "summary.tex").read_text()
    assert r"=a\_b % \$\\bad\$ \<i\> {x}" in (tmp_path / "summary.md").read_text()


def test_swapped_mixture_components_are_relabelled_to_match_truth(tmp_path):
    truth = {"w1": 0.3, "mean1": 4, "mean2": 0}
    swapped = {"from": "fixed", "value": {"w1": 0.7, "mean1": 0, "mean2": 4}}
    grid = {"n": [200], "s": [1], "phi": [{"from": "truth"}, swapped], "algorithm": ["em"]}
    model = {"name": "normal_mixture", "sd": 1}
    settings = make_gaussian_study(grid, model=model, truth=truth, data="fresh")
    runs = build_study(settings, tmp_path).runs
    assert ((runs["estimate"] - runs["truth"]).abs() < 5 * runs["se"]).all()


def test_planning_and_small_job_do_not_import_pandas_or_matplotlib():
    """Importing either would take a third of a small job's run time."""
    script = (
        "import sys\n"
        "from latentmc.pipeline import config, preflight, targets\n"
        "from latentmc.pipeline.studies import job\n"
        "settings = config.build_config(config.load_packaged_settings(), {})\n"
        "design = targets.WorkflowTargets(settings, {}).get_study_plan('paper').jobs[0].design\n"
        "job.run_design(design.replace_fields(replicates=2))[0].to_arrow_table()\n"
        "print({'pandas', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
