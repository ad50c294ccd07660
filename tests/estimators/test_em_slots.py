"""Components of the EM loop, mostly on the Gaussian example, where the EM map is θ → ρ²θ."""

import math

import numpy as np
import pytest
from scipy import stats

from latentmc.estimators import ALGORITHMS
from latentmc.estimators.em import AMOUNTS, APPROXIMATIONS, ITERATIONS, MAXIMISATIONS
from latentmc.estimators.em.acceleration import AccelerationIterate, DirectionHistory
from latentmc.estimators.em.approximation import (
    RunningMeanInformation,
    estimate_em_convergence_rate,
    find_optimal_step_power,
)
from latentmc.estimators.objectives import LikelihoodRatio
from latentmc.likelihood.closed_form import ExactLikelihood
from latentmc.numerics.newton import compute_bfgs_updated_matrix
from support import simulate_problem

N, EM_RATE = 120, 0.81
MIXTURE = {"name": "normal_mixture"}, [0.4, 0, 3, 1, 1], 200
SAEM = {"name": "saem", "warm_up": 0, "average": False}


@pytest.fixture
def em_runner(rng):
    """A function that runs an EM algorithm, by default on the Gaussian example."""
    gaussian = simulate_problem({"name": "gaussian", "rho": 0.9}, [0], N, rng)[
        0
    ].single_block_problem

    def run_em(options, start=-0.3, steps=0, s=1e9, problem=gaussian, seed=None):
        generator = rng if seed is None else np.random.default_rng(seed)
        return ALGORITHMS.build(options).run_em(problem, generator, np.atleast_1d(start), s, steps)

    return run_em


def get_iterates(run):
    return np.array([step.theta for step in run.trace]).squeeze()


def test_louis_information_is_n_and_em_rate_is_rho_squared(em_runner):
    run = em_runner({"name": "mcem", "size": 200_000}, 0.0, steps=1)
    q = run.evaluate_q(np.zeros(1))
    tolerance = 5 * math.sqrt(2 / 200_000)
    assert q.observed_information[0, 0] == pytest.approx(N, rel=tolerance * EM_RATE / (1 - EM_RATE))
    assert estimate_em_convergence_rate(q) == pytest.approx(EM_RATE, rel=tolerance)


def test_sem_iterates_have_ar1_correlation_and_variance(em_runner):
    iterates = get_iterates(em_runner("sem", 0.0, steps=20_000))
    assert np.corrcoef(iterates[1:], iterates[:-1])[0, 1] == pytest.approx(EM_RATE, abs=0.02)
    assert iterates.var() == pytest.approx(EM_RATE / (N * (1 + EM_RATE)), rel=0.12)


def test_gibbs_iterates_have_flat_prior_posterior_variance(em_runner):
    iterates = get_iterates(em_runner("gibbs", 0.0, steps=20_000))
    assert iterates.var() == pytest.approx(1 / N, rel=0.12)


def test_mcem_defaults_to_mcculloch_sample_size_schedule(em_runner):
    sample_sizes = np.diff([step.draws for step in em_runner("mcem", steps=41).trace])
    assert sample_sizes.tolist() == [50] * 19 + [200] * 20 + [5000] * 2


def test_booth_hobert_ellipsoid_covers_exact_update_at_nominal_level(em_runner):
    rule, covered = AMOUNTS.build("booth_hobert"), []
    for _ in range(1000):
        run = em_runner("booth_hobert", steps=1)
        covered.append(rule.is_step_within_mc_error(run, run.theta, np.array([-0.3 * EM_RATE])))
    assert np.mean(covered) == pytest.approx(0.75, abs=5 * math.sqrt(0.75 * 0.25 / 1000))


def test_levine_casella_subsample_size_is_a_power_of_chain_length(rng):
    short_size, long_size = (
        len(AMOUNTS.build("levine_casella").draw_poisson_spaced_indices(length, rng))
        for length in (10**4, 10**6)
    )
    assert math.log(long_size / short_size, 100) == pytest.approx(1 / 1.5, abs=0.02)


def test_levine_fan_sample_size_quadruples_when_step_is_halved(em_runner):
    run, rule = em_runner("levine_fan", steps=1), AMOUNTS.build("levine_fan")
    q, step = run.evaluate_q(run.theta), np.array([0.01])
    assert rule.compute_required_subsample_size(q, step / 2) == pytest.approx(
        4 * rule.compute_required_subsample_size(q, step)
    )
    variance = EM_RATE * (1 - EM_RATE) / N  # of an update from one draw
    assert rule.compute_required_subsample_size(q, step) == pytest.approx(
        stats.chi2.isf(0.25, 1) * variance / 1e-4, rel=0.7
    )


def get_sample_sizes(run):
    return np.diff([step.draws for step in run.trace])


def test_levine_fan_sample_sizes_rarely_attain_growth_limit(em_runner):
    options = {"name": "levine_fan", "largest_share": 1}
    sizes_by_run = [get_sample_sizes(em_runner(options, s=1e5)) for _ in range(50)]
    growth_ratios = np.concatenate([run_sizes[1:] / run_sizes[:-1] for run_sizes in sizes_by_run])
    assert np.mean(growth_ratios > 0.99 * AMOUNTS.build("levine_fan").growth) < 0.15
    assert get_sample_sizes(em_runner("levine_fan", s=1e5)).max() == 5000


def test_levine_casella_extends_a_single_sample(em_runner):
    runs = [em_runner("levine_casella", -0.05, s=1e5) for _ in range(20)]
    assert np.median([run.latest_sample.size / run.draws_used for run in runs]) > 0.7
    run = runs[0]  # Its weights must equal those of a single sample drawn at one φ.
    expected = LikelihoodRatio.build_objective(run.problem, run.latest_sample)(
        run.sample.phi
    ).weights
    np.testing.assert_allclose(run.sample.weights, expected)


def test_reweighted_run_stops_early_only_if_no_larger_sample_is_scheduled(em_runner):
    def run_schedule(later_sizes):
        amount = {"name": "schedule", "size": 200, "later": later_sizes}
        options = {"name": "mcem", "approximation": "reweight", "amount": amount}
        return em_runner(options, 0.0, steps=3000)

    assert run_schedule({1000: 5000}).latest_sample.size == 5000
    assert len(run_schedule({10: 100}).trace) < 1000


def test_pilot_runs_stay_within_draw_budget(em_runner):
    assert em_runner(SAEM | {"size": 10, "step_power": "rate"}, s=100).latest_sample.size == 10
    rule = {"name": "chan_ledolter", "tolerance": 1e-6}
    run = em_runner({"name": "mcem", "amount": "fixed", "size": 50, "iteration": rule}, s=20_000)
    assert (run.draws_used <= 20_000, run.latest_sample.size > 3000) == (True, True)


def test_window_option_averages_last_iterates(em_runner, rng):
    problem = em_runner("sem", steps=1).problem
    fit = ALGORITHMS.build({"name": "sem", "window": 7}).fit(problem, np.zeros(1), 100, rng)
    assert fit.theta == pytest.approx(np.mean([step.theta for step in fit.trace[-7:]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "variance"),
    [
        ({"name": "mcem", "amount": "fixed", "size": 100}, EM_RATE * (1 - EM_RATE) / 100),
        ({"name": "quintana", "size": 1000}, EM_RATE / (1 - EM_RATE) / 1000),
        ({"name": "sem", "burn_in": 0}, EM_RATE / (1 - EM_RATE) / 2000),
        ({"name": "sem", "average": False}, EM_RATE / (1 + EM_RATE)),
    ],
)
def test_reported_monte_carlo_variance_matches_published_formula(options, variance, em_runner, rng):
    problem, algorithm = em_runner("sem", steps=1).problem, ALGORITHMS.build(options)
    reported = [
        N * algorithm.fit(problem, np.zeros(1), 2000, rng).own_error[0, 0] for _ in range(30)
    ]
    assert np.mean(reported) == pytest.approx(
        variance, abs=5 * stats.sem(reported) + 0.03 * variance
    )


def test_caffo_step_increases_likelihood_more_often_than_mcem_step(em_runner):
    def estimate_ascent_probability(options):
        runs = (em_runner(options, -0.015, steps=1) for _ in range(400))
        return np.mean([abs(run.theta[0]) < 0.015 for run in runs])

    assert (
        estimate_ascent_probability({"name": "caffo", "size": 20, "alpha": 0.01})
        > estimate_ascent_probability({"name": "mcem", "size": 20}) + 0.08
    )


def test_reweighting_one_sample_solves_mcml_score_equation(em_runner):
    options = {"name": "quintana", "warm_up": 0, "ess_share": 0, "iteration": "budget"}
    run = em_runner(options, -0.02, steps=400)
    assert run.draws_used == 10_000
    assert (
        abs(
            LikelihoodRatio.build_objective(run.problem, run.latest_sample)(run.theta).derivatives[
                0
            ]
        )
        < 1e-6
    )


def test_annealing_interpolates_between_sem_and_em(em_runner):
    rule = APPROXIMATIONS.build("annealed")
    assert [rule.compute_sem_weight(t) for t in (0, 20, 80)] == pytest.approx([1, 0.3, 0.15])
    sem_limit = em_runner({"name": "annealed", "level": 1}, steps=20, seed=1)
    np.testing.assert_allclose(
        get_iterates(sem_limit), get_iterates(em_runner("sem", steps=20, seed=1))
    )
    em_limit = em_runner({"name": "annealed", "level": 0, "until": 1}, steps=20)
    np.testing.assert_allclose(get_iterates(em_limit), -0.3 * EM_RATE ** np.arange(21))


def test_saem_with_step_size_one_over_t_retains_23_percent_of_error_after_1000_steps(em_runner):
    run = em_runner(SAEM | {"step_power": 1, "sampler": "expectation"}, steps=1000)
    assert run.theta[0] / -0.3 == pytest.approx(0.23, abs=0.005)


def test_saem_with_stored_draws_matches_sufficient_statistic_recursion(em_runner):
    recursive, stored = (
        get_iterates(em_runner(SAEM | {"stored": is_stored}, steps=60, seed=1))
        for is_stored in (False, True)
    )
    np.testing.assert_allclose(stored, recursive, atol=1e-3)
    assert (stored != recursive).any()


def test_saem_quadratic_surrogate_approximates_stored_draws_without_statistics(em_runner, rng):
    problem, truth = simulate_problem({"name": "logit_normal"}, [5, 1.3], 30, rng)
    options = SAEM | {"warm_up": 10, "size": 50, "sampler": "laplace"}
    quadratic, stored = (
        get_iterates(em_runner(options | {"stored": is_stored}, truth, 60, problem=problem, seed=1))
        for is_stored in (False, True)
    )
    assert 0 < np.abs(quadratic - stored).max() < 0.1 * np.ptp(stored[10:], axis=0).max()


@pytest.mark.slow
def test_polyak_average_has_variance_of_linear_recursion(em_runner):
    step_sizes = np.arange(1, 201) ** -0.7
    decay = np.cumprod(1 - step_sizes * (1 - EM_RATE))
    loadings = np.tril(np.outer(decay, step_sizes / decay))[40:].mean(axis=0)
    options = SAEM | {"step_power": 0.7, "size": 1}
    runs = [get_iterates(em_runner(options, 0.0, steps=200)) for _ in range(300)]
    expected = loadings @ loadings * EM_RATE * (1 - EM_RATE) / N
    assert np.array(runs)[:, 41:].mean(axis=1).var() == pytest.approx(
        expected, rel=5 * (2 / 300) ** 0.5
    )


def test_best_step_power_decreases_with_em_rate():
    powers = [
        find_optimal_step_power(rate, bias=1, noise=0.1, horizon=1000) for rate in (0.2, 0.7, 0.95)
    ]
    assert powers[0] > powers[1] > powers[2]


def test_gu_kong_matrix_converges_to_observed_information(em_runner):
    run = em_runner({"name": "gu_kong", "iteration": "budget"}, steps=1000)
    relative_se = math.sqrt(2 / 200_000) * EM_RATE / (1 - EM_RATE)
    assert run.memory.of(RunningMeanInformation).complete_and_observed[1, 0, 0] == pytest.approx(
        N, rel=5 * relative_se + 0.025
    )


def test_gradient_rule_estimates_twice_the_remaining_loglik_increase(em_runner):
    run = em_runner({"name": "mcem", "size": 100_000}, steps=1)
    assert ITERATIONS.build("gradient").update_sums_and_compute_criterion(run) == pytest.approx(
        N * 0.3**2, rel=0.1
    )


def test_chan_ledolter_increase_has_sd_proportional_to_inverse_sample_size(em_runner):
    rule = ITERATIONS.build("chan_ledolter")
    for size in (100, 1600):
        increases = [
            rule.estimate_previous_loglik_gain(
                em_runner({"name": "mcem", "size": size}, 0.0, steps=2)
            )
            for _ in range(600)
        ]
        assert size * np.std(increases) == pytest.approx(EM_RATE, rel=0.35)


def test_chan_ledolter_pilot_selects_sample_size_for_tolerance(em_runner):
    options = {"name": "mcem", "amount": "fixed", "size": 50, "iteration": "chan_ledolter"}
    runs = [em_runner(options, steps=500) for _ in range(100)]
    assert np.median([run.size for run in runs]) == pytest.approx(EM_RATE / 0.001, rel=0.4)
    # The pilot's 10 × 4 repeated steps take two samples each.
    assert all(run.draws_used > 50 * (len(run.trace) - 1 + 80) for run in runs)
    assert max(len(run.trace) for run in runs) < 100


def test_gradient_rule_stops_run_with_growing_samples_before_budget(em_runner):
    runs = [em_runner({"name": "booth_hobert", "iteration": "gradient"}, s=1e6) for _ in range(20)]
    assert max(run.draws_used for run in runs) < 3e5
    assert np.median([abs(run.theta[0]) for run in runs]) * N**0.5 < 0.05


def test_stalled_run_is_stopped_by_q_difference_but_not_by_long_range(em_runner):
    stalled = SAEM | {"step_power": 1, "size": 1000}
    assert len(em_runner(stalled | {"iteration": "q_difference"}, -0.6, steps=200).trace) < 100
    assert len(em_runner(stalled | {"iteration": "long_range"}, -0.6, steps=200).trace) == 201
    assert len(em_runner(stalled | {"iteration": "long_range"}, 0.0, steps=400).trace) < 401


def test_relative_change_rule_requires_consecutive_small_steps(em_runner):
    one_step_run, three_step_run = (
        em_runner({"name": "em", "tolerance": 0.01, "times": times}) for times in (1, 3)
    )
    assert len(three_step_run.trace) == len(one_step_run.trace) + 2


@pytest.mark.parametrize("name", ["lange", "newton", "bfgs", "dfp", "ecm"])
def test_m_step_equals_em_when_q_is_quadratic(name, em_runner):
    run = em_runner({"name": "em", "maximisation": name}, steps=5)
    np.testing.assert_allclose(get_iterates(run), -0.3 * EM_RATE ** np.arange(6), atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name in MAXIMISATIONS.targets if name != "posterior_draw"]
)
def test_m_step_increases_likelihood_monotonically_to_maximum(name, em_runner, rng):
    problem, truth = simulate_problem(*MIXTURE, rng)
    run = em_runner(
        {"name": "em", "maximisation": name}, truth + 0.2, problem=problem.single_block_problem
    )
    points = [ExactLikelihood(problem).at(theta) for theta in get_iterates(run)]
    assert np.diff([point.value for point in points]).min() > -1e-9
    assert np.abs(points[-1].derivatives[0]).max() < 0.02


def test_quasi_newton_updates_satisfy_secant_equation(rng):
    step, matrix = rng.normal(size=4), np.diag([1.0, 2, 3, 4])
    gradient_change = step + 0.3 * step[::-1]
    for name in ("bfgs", "dfp"):
        np.testing.assert_allclose(
            MAXIMISATIONS.build(name).apply_secant_update(matrix, step, gradient_change) @ step,
            gradient_change,
        )
    assert compute_bfgs_updated_matrix(matrix, step, -step) is matrix


@pytest.mark.parametrize(("name", "steps"), [("conjugate_gradient", 3), ("qn2", 3), ("qn1", 6)])
def test_acceleration_converges_in_finitely_many_steps_on_quadratic(name, steps, rng):
    observed = np.cov(rng.normal(size=(3, 9)))
    complete = observed + np.cov(rng.normal(size=(3, 9)))
    acceleration, theta, previous, memory = (
        MAXIMISATIONS.build(name),
        np.ones(3),
        None,
        DirectionHistory(),
    )
    for _ in range(steps):
        current = AccelerationIterate(
            theta, -observed @ theta, -np.linalg.solve(complete, observed @ theta)
        )
        difference = previous and AccelerationIterate(*np.subtract(current, previous))
        direction = acceleration.compute_direction_and_update_history(current, difference, memory)
        curvature = direction @ observed @ direction
        step_size = current.score @ direction / curvature if acceleration.uses_line_search else 1
        theta, previous = theta + step_size * direction, current
    assert np.abs(theta).max() < 1e-6


def test_global_search_escapes_local_maximum(rng):
    problem, truth = simulate_problem(
        {"name": "normal_mixture", "components": 3, "sd": 1}, [0.6, 0.2, 0, 9, 15], 150, rng
    )
    local_start = problem.working(np.array([0.3, 0.3, -0.5, 0.5, 12]))
    max_loglik = ALGORITHMS.build("em").fit(problem, truth, 1, rng).loglik

    def count_global_maxima(options):
        fits = (ALGORITHMS.build(options).fit(problem, local_start, 10_000, rng) for _ in range(3))
        return sum(fit.loglik > max_loglik - 0.1 for fit in fits)

    assert count_global_maxima("booth_hobert") == 0
    searches = ["genetic", {"name": "em", "convergence": "multiple_starts"}, "auto"]
    assert min(map(count_global_maxima, searches)) >= 2


def test_guard_prevents_degenerate_mixture_component(em_runner, rng):
    problem, truth = simulate_problem({"name": "normal_mixture"}, [0.5, 0, 0, 1, 1], 12, rng)
    for guard in (True, False):
        run = em_runner(
            {"name": "sem", "guard": guard}, truth, steps=1000, problem=problem.single_block_problem
        )
        assert any(problem.space.describe_degeneracy(theta) for theta in get_iterates(run)) != guard
