"""Every table, claim set and figure, built from a reduced version of each shipped study."""

import numpy as np
import pytest

from latentmc.pipeline import build as build_rule
from latentmc.pipeline.config import build_config
from latentmc.pipeline.figures import writer
from latentmc.pipeline.registry import CLAIMS, FIGURES, TABLES
from latentmc.pipeline.tables.claims import NO_CONTROL
from latentmc.pipeline.tables.results import Results
from latentmc.pipeline.targets import WorkflowTargets
from support import SHIPPED_SETTINGS, build_study, make_clustered_study, make_gaussian_study

# A claim whose cell is missing is silently omitted from the table, so the counts are asserted.
EXPECTED_CLAIM_COUNTS = {
    "headline": 9, "direct_draws": 3, "leaderboard": 5, "paper": 4, "example": 5, "sem": 5,
    "growth": 12, "threshold": 8, "converging": 7, "open_questions": 6, "chains": 3,
    "volatility": 2, "samplers": 3, "reductions": 2, "sample_sizes": 3, "ascent": 1,
    "averaging": 7, "collapsed": 2,
    "step_sizes": 6, "m_steps": 1, "simulated_m_steps": 1, "stopping": 6, "global_search": 3,
}  # fmt: skip
REPLICATE_COUNTS = {
    "sparse_clusters": 2,
    "leaderboard": 1,
    "direct_draws": 1,
    "volatility": 2,
    "global_search": 2,
    "m_steps": 2,
}
FAST_STUDY_NAMES = ("headline", "paper", "sample_sizes", "axes")
CUSTOM_STUDIES = {
    "mine": make_gaussian_study(),
    "axes": make_clustered_study(
        {"truth.x": [0, 1], "model.size": [3, 6], "algorithm": ["auto", "laplace"]},
        figures=["errors", "accuracy", "nested_loop", "lollipop", "zipper"],
    ),
}


def reduce_shipped_study(name):
    """Return the settings of study `name` with the same cells and fewer replicates."""
    shipped = SHIPPED_SETTINGS["studies"][name]
    overrides = {"replicates": REPLICATE_COUNTS.get(name, 4), "jobs_by": []}
    grids = shipped["grid"] if isinstance(shipped["grid"], list) else [shipped["grid"]]
    return shipped | {"grid": [grid | overrides for grid in grids]}


def test_studies_cover_every_registered_table_figure_and_claim_set():
    pipeline = WorkflowTargets(
        build_config(SHIPPED_SETTINGS, {"build": [], "studies": CUSTOM_STUDIES}), {}
    )
    studies = pipeline.config.studies
    output_names = {
        output_name
        for name in studies
        for output_name in pipeline.list_table_and_figure_stems(name)
    }
    assert output_names >= {*TABLES, *FIGURES}
    declared_claims = [claims for study in studies.values() for claims in study.claims]
    assert {claims for claims in declared_claims if isinstance(claims, str)} == set(CLAIMS)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_STUDY_NAMES else pytest.mark.slow)
        for name in [*SHIPPED_SETTINGS["studies"], *CUSTOM_STUDIES]
    ],
)
def test_outputs_build_from_declared_rule_inputs(name, tmp_path, monkeypatch):
    saved_figures, save = [], writer.save_png_and_pdf
    monkeypatch.setattr(
        writer, "save_png_and_pdf", lambda *args: (saved_figures.append(args[0]), save(*args))
    )
    settings = CUSTOM_STUDIES.get(name) or reduce_shipped_study(name)
    overrides = {"results": str(tmp_path), "build": [], "studies": {name: settings}}
    pipeline, directory = (
        WorkflowTargets(build_config(SHIPPED_SETTINGS, overrides), {}),
        tmp_path / name,
    )
    build_study(settings, directory)
    runs_path, timings_path = str(directory / "runs.parquet"), str(directory / "timings.parquet")
    for output_name in pipeline.list_table_and_figure_stems(name):
        inputs = pipeline.serialise_output_settings(name, output_name), runs_path, timings_path
        inputs += tuple(pipeline.list_input_table_paths(name, output_name))
        if output_name in FIGURES:
            build_rule.write_study_output(str(directory / f"{output_name}.pdf"), *inputs)
            figure = saved_figures.pop()
            has_data = [np.isfinite(axes.dataLim.extents).all() for axes in figure.axes]
            assert any(has_data), f"{output_name} shows no data"
        else:
            build_rule.write_study_output(str(directory / f"{output_name}.parquet"), *inputs)
            assert len(Results(directory).load_table(output_name))
    claim_count = (
        len(Results(directory).load_table("claims"))
        if "claims" in pipeline.list_table_and_figure_stems(name)
        else 0
    )
    assert claim_count == EXPECTED_CLAIM_COUNTS.get(name, 0)
    if claim_count:
        assert NO_CONTROL.name not in set(Results(directory).load_table("claims")["control"])
