"""The cost to reach a target accuracy, and the coverage of an estimator's reported MCSE."""

import math

import numpy as np
import pytest
from scipy import stats

from latentmc.pipeline.tables.leaderboard import TARGET_ERROR, interpolate_cost_at_target_error
from latentmc.pipeline.tables.results import filter_rows
from support import build_study, make_gaussian_study

EM_RATE = 0.81
FIXED_SIZE_MCEM = {"name": "mcem", "amount": "fixed", "size": 10, "label": "fixed"}


@pytest.mark.parametrize(
    ("errors", "expected_cost"),
    [
        ([4, 2, 0.5], 1000 * 10**0.5),
        ([0.5, 2, 0.5], 1000 * 10**0.5),  # the error must stay below ACCURACY
        ([0.5, 0.4, 0.3], 100),
        ([0.5, 0.5, 2], math.inf),
        ([math.inf, 0.5, 0.5], 1000),
    ],
)
def test_cost_is_interpolated_at_last_crossing_of_target_accuracy(errors, expected_cost):
    cost = interpolate_cost_at_target_error(
        TARGET_ERROR * np.array(errors), np.array([100, 1000, 1e4])
    )
    assert cost == pytest.approx(expected_cost)


def test_mcml_cost_from_mle_matches_theorem_2(tmp_path, seed):
    grid = {"s": [4, 16, 64], "phi": [{"from": "mle"}]}
    settings = make_gaussian_study(grid, replicates=600, model={"name": "gaussian", "rho": 0.7})
    row = build_study(settings, tmp_path, seed, ["cost"]).load_table("cost").iloc[0]
    expected = 0.49 / 0.51 * (stats.norm.ppf(0.75) / TARGET_ERROR) ** 2
    log_se = math.log(row["draws_high"] / row["draws_low"]) / 4
    assert 0.03 < log_se < 0.2
    assert math.log(row["draws"] / expected) == pytest.approx(0, abs=5 * log_se)


def test_coverage_of_reported_mcse_matches_t_distribution(tmp_path, seed):
    """One update's MCSE is √(1 − ρ⁴) times the stationary SD, with 9 degrees of freedom."""
    settings = make_gaussian_study({"s": [400], "algorithm": [FIXED_SIZE_MCEM]}, replicates=400)
    results = build_study(settings, tmp_path, seed, ["comparison", "trust"])
    expected = 2 * stats.t.cdf(1.96 * math.sqrt((1 - EM_RATE**2) * 0.9), 9) - 1
    tolerance = 5 * math.sqrt(expected * (1 - expected) / 400)
    assert results.load_table("summary")["coverage_mle"][0] == pytest.approx(
        expected, abs=tolerance
    )
    assert results.load_table("comparison")["covered"][0] == pytest.approx(expected, abs=tolerance)
    trust = results.load_table("trust")
    assert trust["fits"].sum() == 400
    assert [filter_rows(trust, trusted=flag)["near"].item() for flag in (True, False)] == [1, 0]
