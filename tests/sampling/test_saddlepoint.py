"""The collapsed sample of a mixture, against direct draws, exact moments and a reference table."""

import math
from contextlib import suppress

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

from latentmc.estimators import ALGORITHMS
from latentmc.estimators.closed_form import fit_exact_from_starts
from latentmc.models import MODELS
from latentmc.pipeline.tables import measures
from latentmc.sampling.saddlepoint import draw_collapsed_bernoulli_sample
from latentmc.settings.errors import InputError
from support import build_study, simulate_problem

MIXTURE, TRUTH, FIXED_PHI = {"name": "normal_mixture", "sd": 1}, [0.4, 0, 2], [0.5, 0.2, 2.2]
DELTA = 0.070661
COLLAPSED_MCML, DIRECT_MCML = (
    ALGORITHMS.build({"name": "mcml", "sample": sample}) for sample in ("auto", "direct")
)


@pytest.mark.parametrize("n", [150, 3000])
def test_collapsed_points_match_exact_moment_generating_function_in_tails(n, rng):
    problem, phi = simulate_problem(MIXTURE, TRUTH, n, rng)
    sample = draw_collapsed_bernoulli_sample(problem.single_block_problem, phi, 1e200, rng)
    y = problem.emission.locations + problem.emission.centre
    probabilities = expit(math.log(0.6 / 0.4) + 2 * y - 2)
    state_counts, state_sums = sample.latent[0, [1, 5]]
    for a, b in np.array([[0, 0], [20, 0], [-10, 15], [5, -20]]) / math.sqrt(n):
        expected = np.log1p(probabilities * np.expm1(a + b * problem.emission.locations)).sum()
        actual = logsumexp(a * state_counts + b * state_sums, b=sample.counts[0] / 1e200)
        assert actual == pytest.approx(expected, abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "s", "start"),
    [
        (80, 1100, FIXED_PHI),
        (100, 20_000, FIXED_PHI),
        (200, 3000, [0.35, -0.2, 1.8]),
        (600, 1500, TRUTH),
    ],
)
def test_collapsed_and_direct_mixture_estimates_have_same_distribution(n, s, start, rng):
    problem = simulate_problem(MIXTURE, TRUTH, n, np.random.default_rng(n))[0]
    phi = problem.working(np.array(start, dtype=float))
    fits_by_algorithm = [
        [algorithm.fit(problem, phi, s, rng) for _ in range(250)]
        for algorithm in (COLLAPSED_MCML, DIRECT_MCML)
    ]
    assert [fits[0].sampler for fits in fits_by_algorithm] == ["collapsed", "direct"]
    collapsed, direct = (
        np.array([[*fit.theta, fit.ess] for fit in fits]) for fits in fits_by_algorithm
    )
    assert stats.ks_2samp(collapsed, direct).pvalue.min() > 1e-4


@pytest.mark.slow
def test_study_with_exponential_budget_is_collapsed_and_matches_reference_table(tmp_path, seed):
    # The median |estimate − MLE| of the weight in standard errors, by n and γ/δ, from another
    # implementation with 200 data sets and Monte Carlo errors of at most 0.08.
    reference = {250: [0.82, 0.53, 0.26, 0.06], 1000: [1.05, 0.46, 0.09, 0.0002]}
    grid = {
        "n": list(reference),
        "s": [{"rate": ratio * DELTA} for ratio in (0.25, 0.5, 0.75, 1.25)],
        "phi": {
            "from": "fixed",
            "value": dict(zip(["w1", "mean1", "mean2"], FIXED_PHI, strict=True)),
        },
        "algorithm": "mcml",
    }
    settings = {"model": MIXTURE, "truth": {"w1": 0.4, "mean1": 0, "mean2": 2}, "grid": grid}
    results = build_study(
        settings | {"data": "fresh", "replicates": 150, "jobs_by": []}, tmp_path, seed
    )
    assert set(results.runs.query("s > 2000")["sampler"]) == {"collapsed"}
    rows = results.load_table("summary").query("parameter == 'w1'")
    for (_, row), expected in zip(rows.iterrows(), np.ravel(list(reference.values())), strict=True):
        accuracy = measures.read_estimate(row, "accuracy")
        assert accuracy.value == pytest.approx(
            expected, abs=4 * math.sqrt(2) * accuracy.mcse + 0.005
        )


def test_reported_error_covers_approximation_error_at_1e12_draws(rng):
    ratios = []
    for n in [80, 150, 300, 600] * 5:
        problem, truth = simulate_problem(MIXTURE, [0.4, 0, 2.5], n, rng)
        mle = fit_exact_from_starts(problem, [truth]).theta
        if (fit := COLLAPSED_MCML.fit(problem, mle, 1e12, rng)).status == "ok":
            ratios += list(np.abs(fit.theta - mle) / np.sqrt(fit.mc_covariance.diagonal()))
    assert len(ratios) > 40
    assert 0.03 < np.median(ratios) < 1
    assert np.quantile(ratios, 0.9) < 3


def test_few_uncertain_states_use_direct_draws_or_are_unreliable(rng):
    problem, truth = simulate_problem(MIXTURE, [0.4, 0, 3], 60, np.random.default_rng(2))
    assert COLLAPSED_MCML.fit(problem, truth, 1e4, rng).sampler == "direct"
    fit = COLLAPSED_MCML.fit(problem, truth, 1e12, rng)
    assert fit.status == "unreliable"
    assert "too few latent states are uncertain" in fit.reason
    with pytest.raises(InputError, match="nearly every state is certain"):
        COLLAPSED_MCML.fit(*simulate_problem(MIXTURE, [0.4, 0, 12], 60, rng), 1e12, rng)


@pytest.mark.parametrize("values", [[0, 3.25, 6.5], [0, 2.5, 5], [0, 4, 8]])
def test_tied_uncertain_observations_give_no_reliable_collapsed_estimate(values, rng):
    problem = MODELS.build(MIXTURE).given(np.repeat(np.array(values, float), [110, 40, 90]))
    mle = fit_exact_from_starts(problem, [problem.start()])
    assert COLLAPSED_MCML.fit(problem, mle.theta, 2000, rng).sampler == "direct"
    with suppress(InputError):
        assert not COLLAPSED_MCML.fit(problem, mle.theta, 1e9, rng).status.is_reliable
