"""Claim verdicts, and the contrasts that a study declares."""

import math

import numpy as np
import pandas as pd
import pytest

from latentmc import InputError
from latentmc.pipeline.config import build_config
from latentmc.pipeline.tables import measures
from latentmc.pipeline.tables.claims import (
    NO_CONTROL,
    Claim,
    ClaimControl,
    build_region_above,
    build_region_around,
    build_region_below,
)
from latentmc.pipeline.tables.measures import MonteCarloEstimate
from latentmc.pipeline.targets import WorkflowTargets
from support import SHIPPED_SETTINGS, build_study, make_gaussian_study


@pytest.mark.parametrize(
    ("estimate", "mcse", "target", "verdict"),
    [
        (1.05, 0.01, build_region_around(1, 0.1), "agrees"),
        (1.07, 0.01, build_region_around(1, 0.1), "undecided"),
        (1.13, 0.01, build_region_around(1, 0.1), "undecided"),
        (0.85, 0.01, build_region_around(1, 0.1), "differs"),
        (1.0, 0.5, build_region_around(1, 0.1), "undecided"),
        (1.5, 0.1, build_region_above(1), "agrees"),
        (1.3, 0.1, build_region_above(1), "undecided"),
        (1.5, 0.1, build_region_below(1), "differs"),
        (1.0, 0.0, build_region_below(1), "undecided"),
        (math.nan, 0.1, build_region_around(1, 0.1), "undecided"),
        (1.0, math.nan, build_region_around(1, 0.1), "undecided"),
    ],
)
def test_verdict_depends_on_entire_confidence_interval(estimate, mcse, target, verdict):
    assert (
        Claim("", "", "", MonteCarloEstimate(estimate, mcse), target, NO_CONTROL).verdict == verdict
    )


def test_claim_is_undecided_when_control_also_passes():
    passing, failing = MonteCarloEstimate(2, 0.1), MonteCarloEstimate(0, 0.1)
    verdicts = [
        Claim("", "", "", estimate, build_region_above(1), ClaimControl("", control)).verdict
        for estimate, control in [(passing, failing), (passing, passing), (failing, passing)]
    ]
    assert verdicts == ["agrees", "undecided", "differs"]


def test_line_fit_standard_errors_match_simulation(rng):
    x, errors = np.array([1, 2, 4, 9]), np.array([0.1, 0.5, 0.2, 1])
    simulated_coefficients = np.polyfit(x, rng.normal(3 - x, errors, (4000, 4)).T, 1)[::-1]
    coefficients = measures.fit_least_squares_line(
        x, pd.DataFrame({"y": 3 - x, "y_mcse": errors}), "y"
    )
    expected = np.column_stack([[3, -1], simulated_coefficients.std(axis=1)])
    np.testing.assert_allclose(coefficients, expected, rtol=0.05)


GRID = {"n": [15], "s": [1e4, 1e6, 1e8], "phi": [{"from": "mle"}], "algorithm": ["mcml"]}
CONTRAST = {
    "source": "mine", "statement": "More draws help", "column": "draws",
    "of": {"s": "1e6"}, "over": {"s": 1e4}, "above": 10, "control": {"over": {"s": 1e8}},
}  # fmt: skip


def build_claims_table(tmp_path, *contrasts):
    settings = make_gaussian_study(GRID)
    results = build_study(settings, tmp_path, table_names=["comparison"], claims=contrasts)
    return results.load_table("claims")


def test_contrast_computes_ratio_difference_or_single_cell_value(tmp_path):
    base_contrast = {key: CONTRAST[key] for key in ("source", "statement", "column", "of")}
    table = build_claims_table(
        tmp_path,
        CONTRAST,
        base_contrast
        | {"less": {"s": 1e4}, "equals": 1e6, "margin": 1, "control": {"of": {"s": 1e8}}},
        base_contrast | {"below": 2e6, "control": {"of": {"s": 1e8}}},
    )
    np.testing.assert_allclose(table["ours"], [2, 990_000, 1e6])
    np.testing.assert_allclose(table["in_control"], [-2, 99_990_000, 1e8])
    assert table["verdict"].tolist() == ["agrees", "differs", "agrees"]
    assert table["quantity"][0] == "log₁₀ of draws: s = 1,000,000 over s = 10,000"


def test_strongest_baseline_determines_verdict(tmp_path):
    table = build_claims_table(tmp_path, CONTRAST | {"over": [{"s": 1e4}, {"s": 1e8}]})
    assert (table["ours"][0], table["verdict"][0]) == (pytest.approx(-2), "differs")


def plan_pipeline(settings):
    pipeline = WorkflowTargets(build_config(SHIPPED_SETTINGS, {"studies": {"mine": settings}}), {})
    pipeline.validate_targets(["mine"])
    return pipeline


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"among": {"algorithm": "mcm"}}, r"claims\[0\]: no cell .* did you mean 'mcml'"),
        ({"control": {"over": {"s": 7}}}, "no cell matches 's = 7'"),
        ({"of": {"n": 15}}, "matches 3 cells; also specify s$"),
        ({"below": 3}, "exactly one of"),
        ({"above": None, "equals": 1}, "needs a `margin`"),
        ({"above": None, "equals": 1, "margin": 0.1}, "a factor above 1"),
        ({"control": {}}, "in other cells"),
        ({"column": "eror"}, r"claims\[0\]\.column"),
    ],
)
def test_invalid_contrast_is_rejected_during_planning(change, message):
    with pytest.raises(InputError, match=message):
        plan_pipeline(make_gaussian_study(GRID) | {"claims": [CONTRAST | change]})


def test_editing_claim_changes_claims_stamp_but_not_runs_stamp():
    before, after = (
        plan_pipeline(make_gaussian_study(GRID) | {"claims": [CONTRAST | {"above": threshold}]})
        for threshold in (2, 3)
    )
    assert before.get_stamp_path("mine", "claims") != after.get_stamp_path("mine", "claims")
    assert before.get_stamp_path("mine", "runs") == after.get_stamp_path("mine", "runs")


def test_extended_study_inherits_contrasts_as_optional():
    shipped_count = len(SHIPPED_SETTINGS["studies"]["sample_sizes"]["claims"])
    pipeline = plan_pipeline({"extends": "sample_sizes", "grid": {"s": [5000]}})
    contrasts = pipeline.config.studies["mine"].contrasts
    assert len(contrasts) >= shipped_count
    assert all(contrast.optional for contrast in contrasts)
