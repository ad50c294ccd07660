"""MCML on the Gaussian example, against closed forms, grid search and the reference table."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

from latentmc.estimators import ALGORITHMS
from latentmc.estimators.branch_and_bound import find_argmax_information_variance_and_ess
from latentmc.estimators.mcml import build_mcml_fit
from latentmc.estimators.objectives import LikelihoodRatio
from latentmc.models.gaussian_example import GaussianExampleModel
from latentmc.numerics.newton import maximise_by_newton
from latentmc.pipeline.tables.results import filter_rows
from latentmc.sampling import collapsed
from latentmc.sampling.base import IndependentPoints, SamplerState
from latentmc.sampling.exact import ExactSampler
from latentmc.sampling.weights import compute_weights_and_log_total
from support import SHIPPED_SETTINGS, build_study, get_shared_path, make_gaussian_study


def run_mcml_fits(rho, n, s, offset, fit_count, rng, **options):
    problem = GaussianExampleModel(rho=rho).given(rng.standard_normal(n))
    algorithm = ALGORITHMS.build({"name": "mcml", **options})
    return [algorithm.fit(problem, np.array([offset]), float(s), rng) for _ in range(fit_count)]


def simulate_errors(*arguments, **options):
    """Return estimate − MLE for each fit of `run_mcml_fits`; θ is centred at the MLE."""
    return np.array([fit.theta[0] for fit in run_mcml_fits(*arguments, **options)])


def test_paper_study_matches_reference_in_all_28_cells(tmp_path, seed):
    reference = pd.read_csv(get_shared_path("reference/gaussian_mcml.csv"))
    runs = build_study(SHIPPED_SETTINGS["studies"]["paper"], tmp_path, seed).runs
    assert len(reference) == runs.groupby(["n", "s"]).ngroups == 28
    for row in reference.itertuples():
        error = filter_rows(runs, n=row.n, s=row.s)["error"]
        scale = math.sqrt(1 / len(error) + 1 / row.runs)
        assert abs(error.mean() - row.mean) < 5 * row.sd * scale
        for level in (0.05, 0.25, 0.5, 0.75, 0.95):
            fraction_below = (error < getattr(row, f"q{round(100 * level):02}")).mean()
            assert abs(fraction_below - level) < 4.5 * math.sqrt(level * (1 - level)) * scale


def test_monte_carlo_variance_matches_gamma_in_paper():
    assert GaussianExampleModel(rho=0.9).compute_monte_carlo_variance(120, -0.1) == pytest.approx(
        36.2, abs=0.05
    )


def test_single_draw_estimate_has_distribution_of_section_3_2(rng):
    expected = stats.norm(-0.081, 0.9 * math.sqrt(0.19 / 120))
    assert stats.kstest(simulate_errors(0.9, 120, 1, -0.1, 4000, rng), expected.cdf).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.5, 0.9, 0.99])
def test_global_maximum_is_not_below_grid_search_maximum(rho, rng):
    grid, multimodal_count = np.linspace(-6, 8, 5601), 0
    for _ in range(300):
        x = 0.4 + rho * rng.standard_normal(rng.choice([2, 10, 100]))
        objective = logsumexp(np.outer(grid, x), axis=1) - grid**2 / 2
        multimodal_count += (np.diff(np.sign(np.diff(objective))) < 0).sum() > 1
        u = find_argmax_information_variance_and_ess(x, np.ones(len(x)), -100.0, 100.0)[0]
        assert logsumexp(u * x) - u**2 / 2 >= objective.max() - 1e-10
    assert multimodal_count > 0 or rho == 0.5


def test_estimate_at_radius_is_clipped_and_unreliable(rng):
    problem = GaussianExampleModel(rho=0.9, radius=1e-4).given(rng.standard_normal(10))
    fit = ALGORITHMS.build("mcml").fit(problem, np.zeros(1), 1.0, rng)
    assert abs(fit.theta[0]) == pytest.approx(1e-4)
    assert fit.status == "unreliable"


@pytest.mark.parametrize(
    ("rho", "n", "s", "offset"),
    [(-0.7, 40, 3000, 0.3), (0.99, 10, 5000, -0.02), (0.5, 500, 20000, 0.2), (0.9, 60, 1025, 0)],
)
def test_collapsed_and_direct_estimates_have_same_distribution(rho, n, s, offset, rng):
    collapsed_errors = simulate_errors(rho, n, s, offset, 2000, rng)
    direct_errors = simulate_errors(rho, n, s, offset, 1000, rng, sample="direct")
    assert stats.ks_2samp(collapsed_errors, direct_errors).pvalue > 1e-4


@pytest.mark.parametrize("sample", ["auto", "direct"])
def test_estimate_equals_mle_when_rho_is_zero(sample, rng):
    assert np.abs(simulate_errors(0.0, 30, 5000, 0.4, 5, rng, sample=sample)).max() < 1e-12


def collapse_draws(draws):
    """Return the collapsed sample (values, counts) that summarises `draws`."""
    draws, tail_count = np.sort(draws), collapsed.TAIL_POINT_COUNT
    edges = collapsed.compute_cell_edges(draws[tail_count - 1], draws[-tail_count])
    interior = draws[tail_count:-tail_count]
    counts = np.histogram(interior, edges)[0].astype(float)
    sums = np.histogram(interior, edges, weights=interior)[0]
    tails = np.concatenate([draws[:tail_count], draws[-tail_count:]])
    return collapsed.build_points_and_counts_from_cells(
        tails, edges, counts, sums / np.maximum(counts, 1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rho", "s", "exponent"),
    [(0.9, 1025, 0.6), (0.9, 30000, 5.1), (0.99, 3000, 1), (0.3, 10000, 9)],
)
def test_collapsing_shifts_estimate_by_under_a_thousandth_of_its_se(rho, s, exponent, rng):
    centre, shifts = math.sqrt(exponent) / rho * (1 - rho**2), []
    for _ in range(300):
        draws = rng.standard_normal(s)
        estimates = [
            find_argmax_information_variance_and_ess(centre + rho * values, counts, -1e3, 1e3)[0]
            for values, counts in [(draws, np.ones(s)), collapse_draws(draws)]
        ]
        shifts.append(abs(estimates[0] - estimates[1]) * math.sqrt(1 - rho**2))
    assert np.quantile(shifts, 0.99) < 1e-3


@pytest.mark.parametrize("s", [1e4, 1e9, 1e12, 1e20, 1e92, 1e300])
def test_collapsed_sample_has_expected_size_variance_and_maximum_distribution(s, rng):
    samples = [collapsed.draw_collapsed_normal_sample(s, rng) for _ in range(300)]
    assert samples[0].counts.sum() == pytest.approx(s, rel=1e-4)
    assert np.average(samples[0].values ** 2, weights=samples[0].counts) == pytest.approx(
        1, abs=7 / math.sqrt(s) + 1e-7
    )
    scaled_tail_probabilities = [s * stats.norm.sf(sample.values.max()) for sample in samples]
    assert stats.kstest(scaled_tail_probabilities, "expon").pvalue > 1e-4


def test_binned_direct_draws_give_same_maximum_as_raw_draws(seed):
    size = 2 * collapsed.MAX_STORED_DRAWS + 5
    binned = collapsed.draw_normal_sample_binned_if_large(size, np.random.default_rng(seed))
    draws = np.random.default_rng(seed).standard_normal(size)
    assert len(binned.values) < size / 40
    expected = find_argmax_information_variance_and_ess(0.4 + 0.9 * draws, np.ones(size), -9.0, 9.0)
    actual = find_argmax_information_variance_and_ess(
        0.4 + 0.9 * binned.values, binned.counts, -9.0, 9.0
    )
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("s", [1e8, 1e12])
def test_estimates_follow_theorem_2_and_report_its_variance(s, rng):
    results = run_mcml_fits(0.6, 100, s, -0.1, 1500, rng)
    gamma = GaussianExampleModel(rho=0.6).compute_monte_carlo_variance(100, -0.1)
    scaled = [fit.theta[0] * math.sqrt(s / gamma) for fit in results]
    assert stats.kstest(scaled, "norm").pvalue > 1e-4
    assert s * results[0].mc_covariance[0, 0] == pytest.approx(gamma, rel=0.01)
    assert results[0].covariance[0, 0] == pytest.approx(1 / 100, rel=0.01)
    assert results[0].ess / s == pytest.approx(math.exp(-0.5625), rel=0.01)
    assert {fit.status for fit in results} == {"ok"}


def test_general_objective_matches_specialised_scalar_solver(rng):
    problem = GaussianExampleModel(rho=0.6).given(rng.standard_normal(50)).single_block_problem
    phi, scale = np.array([-0.1]), math.sqrt(problem.complete_information)
    sample = ExactSampler().sample(problem, phi, 3000, SamplerState(rng, IndependentPoints()))
    objective = LikelihoodRatio.build_objective(problem, sample)
    fit = build_mcml_fit(
        maximise_by_newton(objective, objective(phi), (problem.lower, problem.upper)), 3000
    )
    scores = problem.score(phi, sample.latent)[0, 0] / scale
    u, curvature, variance, ess = find_argmax_information_variance_and_ess(
        scores, np.ones(3000), -99.0, 99.0
    )
    assert fit.theta[0] == pytest.approx(-0.1 + u / scale, abs=1e-5)
    assert fit.mc_covariance[0, 0] == pytest.approx(variance / (curvature * scale) ** 2, rel=1e-3)
    assert fit.ess == pytest.approx(ess, rel=1e-3)


@pytest.mark.parametrize("s", [1, 10, 100, 1e3, 1e4, 1e5])
def test_estimates_biased_towards_phi_are_rarely_ok(s, rng):
    results = run_mcml_fits(0.9, 120, s, -0.1, 1000, rng)
    misleading = [
        fit.status == "ok" and abs(fit.theta[0]) > 4 * math.sqrt(fit.mc_covariance[0, 0])
        for fit in results
    ]
    assert np.mean(misleading) <= 0.004


@pytest.mark.parametrize("log_weight", [-np.inf, np.nan, np.inf])
def test_normalise_rejects_all_zero_or_non_finite_weights(log_weight):
    with pytest.raises(FloatingPointError):
        compute_weights_and_log_total(np.array([[0.0, 1.0], [log_weight, -np.inf]]))


def test_fit_with_one_dominant_weight_is_unreliable(tmp_path):
    grid = {"n": [2000], "s": [500], "phi": [{"from": "mle", "offset": -1}]}
    runs = build_study(make_gaussian_study(grid), tmp_path).runs
    assert (runs["ess"].median() < 1.5, set(runs["status"])) == (True, {"unreliable"})
