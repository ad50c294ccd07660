"""The complete-data density of mixed models, against SciPy's densities and finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from latentmc.data.table import DataTable
from latentmc.estimators import ALGORITHMS
from latentmc.models import MODELS
from latentmc.models.base import Problem
from latentmc.models.mixed.complete import EffectsDensity, build_effects_density

FORMULAS = [
    "y ~ 0 + x + (1|a)",
    "y ~ x + (1|a) + (1|b)",
    "y ~ x + t + (1|a) + (1|a:b)",
    "y ~ x + ar1(t)",
    "y ~ 1 + ar1(t|a)",
    "y ~ x + (x|a)",
]


def simulate_problem_and_draws(formula, family, rng):
    """Return a problem, a θ near its start, and seven draws of the latent values."""
    columns = {"a": np.arange(40) // 8, "b": np.arange(40) % 3, "x": rng.normal(size=40)}
    columns |= {"t": rng.integers(1, 4, 40).cumsum(), "y": rng.poisson(2, 40)}
    model = MODELS.build({"name": "mixed", "formula": formula, "family": family})
    problem = model.read(DataTable.from_source(pd.DataFrame(columns), model.columns))
    theta = problem.start() + rng.uniform(0.1, 0.3, len(problem.lower))
    return problem, theta, rng.normal(size=(len(problem.scalars.group_indices), 7))


@pytest.mark.parametrize("formula", FORMULAS)
def test_specialised_effect_density_matches_general_normal_density(formula, rng):
    problem, theta, latent = simulate_problem_and_draws(formula, "poisson", rng)
    cov_theta = theta[problem.covariance_slice]
    specialised, general = (
        build_effects_density(problem, theta, latent),
        EffectsDensity(problem, cov_theta, latent),
    )
    np.testing.assert_allclose(specialised.log_density(cov_theta), general.log_density(cov_theta))
    if len(cov_theta) == 1:
        expected = stats.norm.logpdf(latent, scale=abs(cov_theta[0]))
        np.testing.assert_allclose(specialised.log_density(cov_theta), expected)


@pytest.mark.parametrize("pass_weights", [True, False])
@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("family", ["poisson", "gaussian"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_single_pass_derivatives_match_finite_differences(
    formula, family, joint, pass_weights, rng
):
    problem, theta, latent = simulate_problem_and_draws(formula, family, rng)
    problem = problem.single_block_problem if joint else problem
    weights = rng.dirichlet(np.ones(7), problem.blocks)
    result = problem.build_complete_data_evaluation(
        theta, latent, weights if pass_weights else None
    )
    np.testing.assert_allclose(result.log_density, problem.log_density(theta, latent))
    np.testing.assert_allclose(result.score(), Problem.score(problem, theta, latent), 1e-5, 1e-5)
    hessian = Problem.hessian(problem, theta, latent, weights)
    np.testing.assert_allclose(result.hessian(weights), hessian, atol=1e-4 * np.abs(hessian).max())


def test_lee_estimate_is_finite_when_trial_step_reaches_zero_sd():
    model = MODELS.build("logit_normal")
    for seed in range(40):  # from the start sd = 1, halving a step of −2 gives sd = 0
        rng = np.random.default_rng(seed)
        problem = model.given(model.simulate(np.array([5, 0.5]), 10, rng))
        assert np.isfinite(
            ALGORITHMS.build("lee").fit(problem, problem.start(), 50, rng).theta
        ).all()
