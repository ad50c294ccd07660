"""The benchmark's reference, against direct integration, known cases and corrupted fits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from latentmc.status import Status
from reference.assessment import MaximumCache, assess_fit, try_fit
from reference.compiled_likelihoods import FINER
from reference.global_maxima import build_likelihood
from reference.likelihoods import log_response_density, make_normal_grid
from reference.random_cases import Case, generate_case
from support import get_shared_path

TWO_FACTOR_PARAMETERS = {"sd_g": 0.9, "sd_h": 0.6}
SLOPE_PARAMETERS = {"sd_g": 0.9, "sd_g_x": 0.5, "corr_g_x": -0.7}
DESIGNS = {  # four latent values or fewer
    "intercept": ({"g": [0, 0, 0, 0, 1, 2]}, {"sd_g": 1.2}),
    "slopes": ({"g": [0, 0, 0, 0, 1, 1]}, SLOPE_PARAMETERS),
    "uncorrelated": ({"g": [0, 0, 0, 0, 1, 1]}, SLOPE_PARAMETERS | {"corr_g_x": 0}),
    "nested": ({"g": [0] * 6, "h": [0, 0, 0, 1, 1, 2]}, TWO_FACTOR_PARAMETERS),
    "crossed": ({"g": [0, 0, 0, 1, 1, 1], "h": [0, 1, 1, 0, 0, 1]}, TWO_FACTOR_PARAMETERS),
    "ar1": ({"g": [0, 0, 0, 0, 1, 1], "t": [1, 2, 2, 5, 1, 1]}, {"phi": -0.8, "sd_innov": 0.6}),
    "spatial": ({"east": [0, 0, 3, 9, 9, 12], "north": [0] * 6}, {"sd_spatial": 1, "range": 5}),
}


def compute_latent_covariance(data, parameters):
    """Return the covariance matrix of the random part of the linear predictor."""
    distances = {name: np.abs(column[:, None] - column) for name, column in data.items()}
    if "range" in parameters:
        return parameters["sd_spatial"] ** 2 * np.exp(-distances["east"] / parameters["range"])
    if "phi" in parameters:
        phi, sd_innov = parameters["phi"], parameters["sd_innov"]
        return (distances["g"] == 0) * sd_innov**2 / (1 - phi**2) * phi ** distances["t"]
    slope = parameters.get("sd_g_x", 0) * data["x"]
    cross_terms = parameters.get("corr_g_x", 0) * parameters["sd_g"] * (slope[:, None] + slope)
    g_covariance = parameters["sd_g"] ** 2 + cross_terms + np.outer(slope, slope)
    h_covariance = (distances["h"] == 0) * parameters["sd_h"] ** 2 if "h" in data else 0
    return (distances["g"] == 0) * g_covariance + h_covariance


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "logit", "probit", "poisson"])
@pytest.mark.parametrize("structure", DESIGNS)
def test_reference_likelihood_and_gradient_match_tensor_grid_and_differences(structure, family):
    columns, parameters = DESIGNS[structure]
    columns = columns | {"x": [0.3, 1.5, -0.4, 0.8, 1.1, 0.2], "y": [1, 0, 1, 1, 0, 1]}
    data = {name: np.array(column) for name, column in columns.items()}
    parameters = parameters | {"intercept": -0.3, "x": 0.4, "sd_resid": 0.7}
    eta, matrix = -0.3 + 0.4 * data["x"], compute_latent_covariance(data, parameters)
    if family == "gaussian":
        expected = stats.multivariate_normal.logpdf(data["y"], eta, matrix + 0.49 * np.eye(6))
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        nodes, log_weights = (
            np.stack(np.meshgrid(*[axis] * 4)).reshape(4, -1) for axis in make_normal_grid(19, 5)
        )
        eta = eta[:, None] + eigenvectors[:, 2:] * np.sqrt(np.abs(eigenvalues[2:])) @ nodes
        row_logliks = log_response_density(family, data["y"][:, None], eta)
        expected = special.logsumexp(row_logliks.sum(axis=0) + log_weights.sum(axis=0))
    likelihood = build_likelihood(Case(structure, family, data, {}))
    value, theta = likelihood.evaluate_estimates(parameters, FINER)
    assert value == pytest.approx(expected, abs=1e-3)
    if family != "gaussian":
        steps = 1e-4 * np.eye(len(theta))
        forward, backward = (
            [likelihood.evaluate_objective(theta + h, FINER)[0] for h in signed_steps]
            for signed_steps in (steps, -steps)
        )
        gradient = np.subtract(forward, backward) / 2e-4
        np.testing.assert_allclose(
            likelihood.evaluate_objective(theta, FINER)[1], gradient, atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "structure", "family", "loglik"),
    [
        ("two_maxima_binomial", "intercept", "binomial", -17.619),
        ("two_maxima_gaussian", "intercept", "gaussian", -157.61),
        ("two_maxima_ar1", "ar1", "gaussian", -50.175),
        ("no_maximum", "intercept", "logit", None),
    ],
)
def test_reference_maximum_matches_known_case(name, structure, family, loglik):
    table = pd.read_csv(get_shared_path(f"cases/{name}.csv")).rename(columns={"group": "g"})
    table["g"] = pd.factorize(table["g"])[0] if "g" in table else 0
    data = {column: table[column].values for column in table}
    truth = build_likelihood(Case(structure, family, data, {})).find_global_maximum()
    assert truth.kind == ("finite" if loglik else "none")
    assert not loglik or truth.loglik == pytest.approx(loglik, abs=2e-3)


def test_judge_detects_each_injected_fault(tmp_path):
    case, truths = generate_case(0), MaximumCache(tmp_path / "cache")
    correct_fit = try_fit(case)
    shifted_parameters = correct_fit.parameters.assign(
        estimate=correct_fit.parameters.eval("estimate + se")
    )
    for result, expected_faults in [
        (correct_fit, []),
        (replace(correct_fit, parameters=shifted_parameters), ["suboptimal", "misreported"]),
        (replace(correct_fit, loglik=correct_fit.loglik + 0.2), ["misreported"]),
        (replace(correct_fit, status=Status.UNCONVERGED), ["failed"]),
    ]:
        assert assess_fit(case, result, truths)[2] == expected_faults
    truths = MaximumCache(tmp_path / "cache")
    ((key, truth),) = truths.maxima.items()
    truths.maxima[key] = truth._replace(kind="none")
    assert assess_fit(case, correct_fit, truths)[2] == ["no maximum"]
    truths.maxima[key] = truth._replace(loglik=truth.loglik - 1)
    assert assess_fit(case, correct_fit, truths)[::2] == (truths.maxima[key], ["above reference"])
    assert truths.maxima[key].loglik == pytest.approx(truth.loglik)


@pytest.mark.slow
@pytest.mark.parametrize("case_index", [693, 7294, 8889, 20289, 21288])
def test_auto_finds_maximum_with_cyclic_chain_or_rare_or_narrow_component(case_index):
    case = generate_case(case_index)
    assert assess_fit(case, try_fit(case), MaximumCache(None))[2] == []


@pytest.mark.parametrize("case_index", [55, 657, 855, 856])
def test_monotone_pairs_have_no_finite_maximum_until_one_is_reversed(case_index):
    case = generate_case(case_index)
    assert (np.diff(case.data["y"])[::2] >= 0).all()
    assert build_likelihood(case).find_global_maximum().kind == "none"
    case.data["y"][:2] = 1, 0
    assert build_likelihood(case).find_global_maximum().kind == "finite"


RESTART_CASES = {
    "little noise": 513, "phi near -1": 586, "symmetry": 798, "far ray": 978, "no noise": 431,
    "end of a ridge": 1536, "curved ridge": 30899, "correlated far ray": 30474,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("case_index", RESTART_CASES.values(), ids=RESTART_CASES)
def test_auto_finds_maximum_that_requires_a_specific_restart_point(case_index):
    case = generate_case(case_index)
    assert assess_fit(case, try_fit(case), MaximumCache(None))[2] == []
