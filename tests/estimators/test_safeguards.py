"""Each safeguard of `auto`, on a small data set whose fit is worse when it is disabled."""

import numpy as np
import pandas as pd
import pytest

from latentmc import fit
from latentmc.estimators.search import multistart, newton
from latentmc.likelihood.base import FiniteDifferenceEvaluation
from latentmc.models.mixed.proposal import MixedModelProposal
from support import simulate_grouped_data

FORMULAS = ["y ~ x + (x|g)", "y ~ x + (1|g) + (1|h)", "y ~ x + (x||g)", "y ~ ar1(t)"]


def generate_case(case_seed):
    """Return the data and fit options of a small mixed model with variances near zero."""
    rng = np.random.default_rng(case_seed)
    group_count, group_size = rng.integers(4, 12), rng.integers(3, 8)
    g, h = np.arange(group_count).repeat(group_size), np.tile(np.arange(group_size), group_count)
    x = rng.normal(size=len(g))
    sds = rng.choice([0, 0.3, 1, 3], 3)
    effects = rng.normal(0, sds[:, None], (3, 12))
    eta = effects[0, g] + effects[1, g] * x + effects[2, h]
    family = rng.choice(["gaussian", "poisson", "bernoulli"])
    y = {
        "gaussian": rng.normal(eta),
        "poisson": rng.poisson(np.exp(eta.clip(max=5))),
        "bernoulli": eta + rng.logistic(size=len(g)) > 0,
    }[family]
    data = pd.DataFrame({"y": y, "x": x, "g": g, "h": h, "t": range(len(g))})
    return data, {"formula": rng.choice(FORMULAS), "family": family, "draws": 20_000}


@pytest.mark.parametrize(
    ("safeguard", "disabled_value", "case_seed", "expected_statuses"),
    [
        ("escape_saddle_and_maximise", lambda *_: None, 999, ("ok", "boundary")),
        ("MAX_SAMPLE_DOUBLINGS", 0, 453, ("ok", "unreliable")),
    ],
    ids=["saddle", "doublings"],
)
def test_search_status_is_ok_only_with_safeguard(
    safeguard, disabled_value, case_seed, expected_statuses, monkeypatch
):
    data, options = generate_case(case_seed)
    guarded = fit(data, **options)
    monkeypatch.setattr(newton, safeguard, disabled_value)
    unguarded = fit(data, **options)
    assert (guarded.status, unguarded.status) == expected_statuses
    assert guarded.loglik > unguarded.loglik - 1e-3


def test_search_falls_back_to_quasi_newton_when_newton_steps_stall(rng, monkeypatch):
    """An inflated information matrix shortens the Newton steps, as in a curved valley."""
    information = FiniteDifferenceEvaluation.information
    monkeypatch.setattr(
        FiniteDifferenceEvaluation, "information", lambda point: 100 * information(point)
    )
    monkeypatch.setattr(MixedModelProposal, "compute_average_information", lambda *_: None)
    monkeypatch.setattr(multistart, "maximise_locally", lambda state, point, **_: point)
    data = simulate_grouped_data(rng).rename(columns={"eta": "normal"})
    data["normal"] += rng.normal(size=len(data))
    assert fit(data, "normal ~ x + (1|g)", family="gaussian").status == "ok"
    monkeypatch.setattr(newton, "_is_converging_slowly", lambda *_: False)
    assert fit(data, "normal ~ x + (1|g)", family="gaussian").status == "unconverged"


@pytest.mark.slow
def test_heavy_tailed_weights_are_unreliable_despite_large_ess(monkeypatch):
    data, options = generate_case(126)
    options |= {"tolerance": 0.05, "draws": 6000, "seed": 9}
    guarded = fit(data, **options)
    assert (guarded.ess > 50, guarded.pareto_k > 0.7) == (True, True)
    assert (guarded.status, "degenerated" in guarded.reason) == ("unreliable", True)
    monkeypatch.setattr(newton, "_has_heavy_tailed_weights", lambda *_: False)
    assert "degenerated" not in fit(data, **options).reason
