"""Contract tests of every model, and of every (model, algorithm) pair."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from latentmc import InputError, fit
from latentmc.commands import check_model
from latentmc.estimators import ALGORITHMS
from latentmc.estimators.base import compute_natural_estimates
from latentmc.estimators.check import checked
from latentmc.estimators.reference import find_reference_fit
from latentmc.models import MODELS
from latentmc.models.capabilities import UnnormalisedProblem
from support import ROOT, get_shared_path, simulate_grouped_data, simulate_problem

PARITY_TERM = "I((female + male)%%2)"
USER_MODEL = f"{ROOT}/examples/robust.py:RobustPoisson"
PAIR = ("model_name", "algorithm_name")
# For each model: its options, the true parameters and n.
CASES = {
    "gaussian": ({"rho": 0.7}, [0], 50),
    "normal_mixture": ({}, [0.4, 0, 4, 1, 1], 150),
    "normal_hmm": ({"sd": 1, "initial": "uniform"}, [0.2, 0.3, 0, 3], 100),
    "poisson_hmm": ({"initial": "uniform"}, [0.2, 0.3, 2, 9], 100),
    "mixed": (
        {"formula": "y ~ x + (x|group)", "family": "gaussian", "size": 8},
        [0, 1, 1, 2, 0.3, 0.7],
        15,
    ),
    "logit_normal": ({}, [2, 1.2], 15),
    "salamander": (
        {"formula": f"y ~ {PARITY_TERM} + (1|female) + (1|male)", "family": "poisson", "size": 4},
        [1, 0.3, 0.7, 0.7],
        5,
    ),
    "volatility": ({}, [1, 0.9, 0.6], 80),
    "autologistic": ({}, [-0.2, 0.2], 144),
    USER_MODEL: ({}, [1, 0.5, 0.6], 15),
}
# Small sample sizes, so that a small budget allows enough iterations to converge.
ALGORITHM_OPTIONS = {
    name: {"size": 30} for name in ("booth_hobert", "levine_casella", "levine_fan", "caffo")
}
ALGORITHM_OPTIONS |= {"quintana": {"size": 400, "warm_up": 0}, "saem": {"size": 40, "warm_up": 30}}
ALGORITHM_OPTIONS |= {"sem": {"size": 60}, "gu_kong": {"size": 80, "warm_up": 10}}
ALGORITHM_OPTIONS["genetic"] = {"members": 4, "generations": 3}
# Larger budgets for models with much missing information, or whose draws are MCMC sweeps.
BUDGETS = {"autologistic": 30_000, "volatility": 6000}

EM_PRESETS = {"sem", "mcem", "booth_hobert", "levine_casella", "levine_fan", "caffo", "qmcem"}
EM_PRESETS |= {"quintana", "saem", "gu_kong", "genetic"}
GENERAL_ALGORITHMS = {"auto", "mcml", "iterated_mcml"}
EXACT_MODEL_ALGORITHMS = GENERAL_ALGORITHMS | EM_PRESETS | {"em", "gibbs", "annealed"}
LAPLACE_MODEL_ALGORITHMS = GENERAL_ALGORITHMS | EM_PRESETS | {"laplace"}
# `lee` requires several independent blocks, which a single series does not have.
SUPPORTED_ALGORITHMS = {
    "gaussian": EXACT_MODEL_ALGORITHMS | {"lee"},
    "normal_mixture": EXACT_MODEL_ALGORITHMS | {"lee"},
    "normal_hmm": EXACT_MODEL_ALGORITHMS,
    "poisson_hmm": EXACT_MODEL_ALGORITHMS,
    "mixed": LAPLACE_MODEL_ALGORITHMS | {"lee"},
    "logit_normal": LAPLACE_MODEL_ALGORITHMS | {"lee"},
    "salamander": LAPLACE_MODEL_ALGORITHMS | {"lee"},
    "volatility": LAPLACE_MODEL_ALGORITHMS,
    "autologistic": GENERAL_ALGORITHMS | {"geyer_thompson", "younes"},
    USER_MODEL: LAPLACE_MODEL_ALGORITHMS | {"lee"},
}
FAST_MODELS = ("gaussian", "logit_normal", "autologistic")


def is_slow_pair(model_name, algorithm_name):
    return model_name not in FAST_MODELS and algorithm_name not in ("auto", "laplace")


def list_pairs(algorithm_names, *, supported):
    """Return the (model name, algorithm name) pairs that are, or are not, `supported`.

    `make test` fits every model with `auto`, and every algorithm to one of `FAST_MODELS`.
    """
    return [
        pytest.param(
            model,
            algorithm,
            id=f"{model.split(':')[-1]}-{algorithm}",
            marks=[pytest.mark.slow] if supported and is_slow_pair(model, algorithm) else [],
        )
        for model in CASES
        for algorithm in algorithm_names
        if (algorithm in SUPPORTED_ALGORITHMS[model]) == supported
    ]


@cache
def build_problem(model_name):
    """Return a problem and its true θ. The seed is fixed so that the MLE is interior."""
    options, truth, n = CASES[model_name]
    return simulate_problem({"name": model_name} | options, truth, n, np.random.default_rng(2))


@cache
def compute_reference(model_name):
    problem, theta = build_problem(model_name)
    reference = find_reference_fit(problem, [theta])
    assert reference.status == "ok"
    return problem, reference


def prepare_algorithm(algorithm_name, model_name):
    """Return the algorithm and its budget s, or raise InputError if the pair is unsupported."""
    problem, s = build_problem(model_name)[0], BUDGETS.get(model_name, 3000)
    options = {"name": algorithm_name} | ALGORITHM_OPTIONS.get(algorithm_name, {})
    algorithm = ALGORITHMS.build(options).specialise_for_problem(problem)
    algorithm.cost(problem, s)
    return algorithm, s


def test_cases_cover_all_models_and_algorithms():
    assert set(MODELS.targets) <= set(CASES)
    assert set(ALGORITHMS.targets) == set().union(*SUPPORTED_ALGORITHMS.values())


@pytest.mark.parametrize("model_name", CASES, ids=lambda name: name.split(":")[-1])
def test_model_passes_contract_checks(model_name, rng):
    problem, reference = compute_reference(model_name)
    error_messages = dict(check_model.iter_check_names_and_failures(problem, reference.theta, rng))
    assert not any(error_messages.values()), error_messages
    assert error_messages or isinstance(problem, UnnormalisedProblem)
    values = problem.natural(reference.theta)
    np.testing.assert_allclose(problem.natural(problem.working(values)), values)


@pytest.mark.parametrize(PAIR, list_pairs(ALGORITHMS.targets, supported=False))
def test_unsupported_pair_raises_input_error(model_name, algorithm_name):
    with pytest.raises(InputError):
        prepare_algorithm(algorithm_name, model_name)


@pytest.mark.parametrize(PAIR, list_pairs(["laplace"], supported=True))
def test_laplace_accepts_continuous_latent_models(model_name, algorithm_name):
    """It maximises an approximation, so the next test's bound on the error does not apply."""
    prepare_algorithm(algorithm_name, model_name)


@pytest.mark.parametrize(
    PAIR, list_pairs([name for name in ALGORITHMS.targets if name != "laplace"], supported=True)
)
def test_supported_pair_converges_within_budget_reproducibly(model_name, algorithm_name, seed):
    algorithm, s = prepare_algorithm(algorithm_name, model_name)
    problem, reference = compute_reference(model_name)
    mle, se, _ = compute_natural_estimates(problem, reference)
    perturbations = reference.covariance / np.sqrt(reference.covariance.diagonal())
    # Start 2 SEs from the MLE, in a parameter that varies within groups if there is one. For an
    # intercept nearly all information is missing, and MCML would need millions of draws.
    within_group_names = ("sd_resid", "slope", PARITY_TERM)
    indices = [i for i, name in enumerate(problem.names) if name in within_group_names]
    start = reference.theta - 2 * perturbations[max(indices, default=0)]

    def compute_error_in_se(result):
        estimate = compute_natural_estimates(problem, result, reference.theta).estimate
        return (np.abs(estimate - mle) / se).max()

    result = algorithm.fit(problem, start, s, np.random.default_rng(seed))
    assert compute_error_in_se(replace(reference, theta=start)) > 1.5
    assert compute_error_in_se(result) < (0.5 if result.status.is_reliable else 1)
    assert len(result.trace) > 1
    assert result.draws <= 1.05 * s + 10
    first, second = (algorithm.fit(problem, start, s // 6, np.random.default_rng(1)) for _ in "12")
    np.testing.assert_array_equal(first.theta, second.theta)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iterated_mcml", "lee", *sorted(EM_PRESETS - {"sem", "genetic"})])
def test_default_options_converge_on_booth_hobert_data(name, seed):
    options = {"formula": "y ~ 0 + x + (1|group)", "family": "bernoulli", "seed": seed}
    result = fit(get_shared_path("data/booth_hobert.csv"), algorithm=name, **options)
    assert result.status == "ok"
    errors = (result.parameters["estimate"] - [6.13216, 1.32908]) / [1.34226, 0.60099]
    assert errors.abs().max() < 0.15
    assert result.loglik == pytest.approx(-44.056, abs=0.1)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("em", "needs a model with an exact E-step"),
        ("younes", "unknown normalising constant"),
        ({"name": "mcem", "maximisation": "closed_form"}, "needs sufficient statistics"),
        ({"name": "saem", "points": "sobol"}, "is inconsistent; try cud"),
        ({"name": "qmcem", "sampler": "rejection"}, "needs independent points, not"),
        ({"name": "mcem", "points": "cud"}, "made for the sampler metropolis"),
        ({"name": "saem", "amount": "ascent"}, "blends many"),
        ({"name": "saem", "step_power": 0.5}, "greater than 0.5"),
        ({"name": "saem", "step_powr": 0.7}, "did you mean 'step_power'"),
        ({"name": "sem", "burn_in": 500}, "has a burn-in of 500 in 500 iterations"),
        ({"name": "mcml", "sampler": "metropolis", "burn_in": 500}, "in a chain of 500 draws"),
    ],
    ids=str,
)
def test_invalid_algorithm_options_raise_specific_error(algorithm, message, rng):
    with pytest.raises(InputError) as error:
        fit(
            simulate_grouped_data(rng),
            "y ~ x + (1|g)",
            family="bernoulli",
            algorithm=algorithm,
            draws=500,
        )
    assert message in str(error.value)


def test_preset_option_overrides_only_its_component():
    saem = ALGORITHMS.build({"name": "saem", "step_power": 0.7, "amount": {"size": 5}})
    assert (saem.approximation.warm_up, saem.approximation.step_power) == (150, 0.7)
    assert saem.amount.size == 5
    assert str(saem) == "saem(size=5, step_power=0.7)"
    assert ALGORITHMS.build(saem.to_canonical_dict()) == saem


def test_checked_standard_errors_are_invariant_to_working_scale_signs():
    problem, _ = build_problem("mixed")
    reference = find_reference_fit(problem)
    mirrored = reference.theta * [
        1,
        1,
        1,
        1,
        -1,
        1,
    ]  # leaves the covariance of the effects unchanged
    expected = compute_natural_estimates(problem, reference)
    actual = compute_natural_estimates(problem, checked(problem, mirrored))
    np.testing.assert_allclose(actual.estimate, expected.estimate)
    np.testing.assert_allclose(actual.se, expected.se, rtol=1e-6)
