"""Point sets and samplers, each against its defining property."""

import math

import numpy as np
import pytest
from scipy import special, stats

from latentmc.models import MODELS
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.base import SamplerState
from latentmc.sampling.mcmc import PRIMITIVE_ROOTS
from latentmc.sampling.weights import (
    compute_effective_sample_size_by_block,
    estimate_covariance_of_summed_block_means,
    estimate_pareto_k,
)
from reference.likelihoods import log_response_density, make_normal_grid
from support import simulate_problem

BLOCK_INDICES = np.arange(3)


@pytest.mark.parametrize("name", POINT_SETS.targets)
def test_each_point_is_marginally_uniform(name, rng):
    points = POINT_SETS.build(name)
    size = points.round_to_valid_size(251 if name == "cud" else 16)
    replicates = np.array([points.uniforms(BLOCK_INDICES, size, rng) for _ in range(400)])
    for row, column in ((0, 0), (1, 5), (2, size - 1)):
        assert stats.kstest(replicates[:, row, column], "uniform").pvalue > 1e-5


def estimate_scaled_variance(name, integrand, rng, size=64):
    """Return `size` times the variance of the mean of `integrand` over point set `name`."""
    points, means = POINT_SETS.build(name), []
    for _ in range(600):
        uniforms = points.uniforms(BLOCK_INDICES, size, rng)
        log_weights = points.compute_log_weight_terms_by_row(uniforms)
        weights = (
            np.full(size, 1 / size)
            if log_weights is None
            else special.softmax(log_weights.sum(axis=0))
        )
        means.append(weights @ integrand(special.ndtri(uniforms)))
    return np.var(means) * size


def test_variance_reduction_methods_attain_theoretical_variances(rng):
    tolerance = 5 * math.sqrt(2 / 600)
    assert estimate_scaled_variance("antithetic", lambda z: z.sum(axis=0), rng) < 1e-12
    assert estimate_scaled_variance("antithetic", lambda z: z[0] ** 2, rng) == pytest.approx(
        4, rel=tolerance
    )
    # Variance 1.5, of which the controls explain 1.
    residual_variance = estimate_scaled_variance(
        "control_variates", lambda z: z[0] + z[1] ** 2 / 2, rng, size=1024
    )
    assert residual_variance == pytest.approx(0.5, rel=tolerance)
    assert estimate_scaled_variance("stratified", lambda z: z[0] * z[1] + z[2], rng) < 1 + tolerance


@pytest.mark.parametrize("name", ["sobol", "halton", "lattice"])
def test_quasi_random_points_reduce_variance_of_interaction(name, rng):
    def compute_interaction(z):
        return (2 * special.ndtr(z[0]) - 1) * (2 * special.ndtr(z[1]) - 1)

    assert estimate_scaled_variance(name, compute_interaction, rng, size=256) < 1 / 9 / 4


def test_sobol_sets_and_blocks_are_scrambled_independently(rng):
    uniforms = POINT_SETS.build({"name": "sobol", "sets": 2}).uniforms(np.zeros(500, int), 16, rng)
    set_means = np.column_stack([uniforms[:, :8].mean(axis=1), uniforms[:, 8:].mean(axis=1)])
    assert abs(np.corrcoef(set_means.T)[0, 1]) < 5 / math.sqrt(500)
    assert len(set(set_means[:, 0])) == 500


@pytest.mark.parametrize("prime", PRIMITIVE_ROOTS)
def test_cud_sequence_covers_full_period(prime, rng):
    uniforms = POINT_SETS.build("cud").uniforms(np.arange(4), prime, rng)
    for row in (uniforms - uniforms[:, :1]) % 1:
        assert set(np.round(row * prime).astype(int) % prime) == set(range(prime))


@pytest.mark.parametrize("tail_index", [0.3, 0.8])
def test_pareto_k_recovers_tail_index(tail_index, rng):
    estimates = [estimate_pareto_k(-tail_index * np.log(rng.random(40_000))) for _ in range(20)]
    assert np.mean(estimates) == pytest.approx(
        tail_index, abs=5 * (1 + tail_index) / math.sqrt(600 * 20)
    )


@pytest.fixture(scope="module")
def logit_case():
    """A problem, its θ, and the sum of the effects' conditional second moments by quadrature."""
    model = MODELS.build("logit_normal")
    data = model.simulate(np.array([3, 1.5]), 6, np.random.default_rng(1))
    nodes, log_weights = make_normal_grid()
    eta = 3 * np.tile(np.arange(1, 16) / 15, 6)[:, None] + 1.5 * nodes
    block_logliks = (
        log_response_density("bernoulli", data[1][:, None], eta).reshape(6, 15, -1).sum(axis=1)
    )
    problem = model.given(data)
    moment = special.softmax(block_logliks + log_weights, axis=1) @ (1.5 * nodes) ** 2
    return problem, problem.working(np.array([3, 1.5])), moment.sum()


def estimate_moment(logit_case, sampler, size, rng, points="independent"):
    """Return the Monte Carlo estimate of the moment in `logit_case`, and its reported variance."""
    problem, theta, _ = logit_case
    sample = SAMPLERS.build(sampler).sample(
        problem, theta, size, SamplerState(rng, POINT_SETS.build(points))
    )
    squares = sample.latent[:, None] ** 2
    means = squares @ sample.weights[:, :, None]
    return means.sum(), estimate_covariance_of_summed_block_means(
        sample, sample.weights, squares - means
    )[0, 0]


CONTINUOUS_SAMPLERS = [
    *["rejection", "empirical_sup", "laplace", "metropolis", "gibbs", "sandmann_koopman"],
    *["danielsson_richard", {"name": "metropolis", "moves": "random_walk"}],
]


@pytest.mark.parametrize("sampler", CONTINUOUS_SAMPLERS, ids=str)
def test_sampler_second_moment_matches_quadrature(sampler, logit_case, rng):
    mean, variance = estimate_moment(logit_case, sampler, 4096, rng)
    assert mean == pytest.approx(logit_case[2], abs=6 * math.sqrt(variance))
    assert math.sqrt(variance) < 0.05 * logit_case[2]


@pytest.mark.parametrize(
    ("sampler", "points"),
    [("metropolis", "independent"), ("laplace", {"name": "sobol", "sets": 8})],
)
def test_reported_variance_matches_repeated_runs(sampler, points, logit_case, rng):
    runs = np.array([estimate_moment(logit_case, sampler, 1024, rng, points) for _ in range(300)])
    assert runs[:, 1].mean() == pytest.approx(runs[:, 0].var(), rel=5 * math.sqrt(2 / 300))


def test_cud_sequence_reduces_metropolis_mean_squared_error(logit_case, rng):
    def estimate_mse(points):
        runs = (estimate_moment(logit_case, "metropolis", 1021, rng, points) for _ in range(100))
        return np.mean([(estimate - logit_case[2]) ** 2 for estimate, _ in runs])

    independent_mse, cud_mse = estimate_mse("independent"), estimate_mse("cud")
    assert cud_mse < independent_mse / 2


def test_empirical_sup_acceptance_probability_is_not_below_that_of_true_bound(logit_case, rng):
    problem, theta, _ = logit_case
    sampler, laplace = SAMPLERS.build("empirical_sup"), problem.laplace(theta)
    latent, log_acceptance = next(
        sampler.iter_candidates_and_log_acceptance(
            laplace, 500, SamplerState(rng, POINT_SETS.build("independent"))
        )
    )

    def compute_log_ratios(latent):
        mode, unit = (laplace.latent(np.full((6, 1), x)) for x in (0.0, 1.0))
        return problem.log_density(theta, latent) - stats.t.logpdf(
            (latent - mode) / (unit - mode), 4
        )

    grid = np.tile(np.linspace(-12, 12, 50_001), (6, 1))
    bound = compute_log_ratios(grid).max(axis=1, keepdims=True)
    excess = log_acceptance - (compute_log_ratios(latent) - bound)
    assert excess.min() > -1e-6
    assert excess[:, -1].max() < 0.01


@pytest.mark.parametrize(
    "sampler",
    [{"name": "laplace", "proposal": "normal"}, "durbin_koopman", "danielsson_richard"],
    ids=str,
)
def test_linear_gaussian_model_has_constant_weights(sampler, rng):
    options = {
        "name": "mixed",
        "formula": "y ~ x + ar1(t)",
        "family": "gaussian",
        "design": "series",
    }
    problem, theta = simulate_problem(options, [0, 1, 0.8, 0.5, 1], 60, rng)
    sample = SAMPLERS.build(sampler).sample(
        problem, theta, 50, SamplerState(rng, POINT_SETS.build("independent"))
    )
    assert np.ptp(sample.log_weights) < 1e-7


def test_effective_sample_size_rejects_all_zero_weights(logit_case, rng):
    problem, theta, _ = logit_case
    sample = SAMPLERS.build("laplace").sample(
        problem, theta, 9, SamplerState(rng, POINT_SETS.build("independent"))
    )
    sample.log_weights[0] = -np.inf
    with pytest.raises(FloatingPointError, match="all zero"):
        compute_effective_sample_size_by_block(sample.weights)
