"""The autologistic model, against enumeration of every configuration of a 4 × 4 lattice."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

from latentmc import InputError, fit
from latentmc.estimators.reference import find_reference_fit
from latentmc.models.autologistic import AutologisticModel, LatticeData
from reference.likelihoods import assert_matches_mle, find_local_mle

SPINS = np.array(list(itertools.product([-1, 1], repeat=16))).reshape(-1, 4, 4)
NEIGHBOUR_PRODUCT_SUMS = (SPINS[:, 1:] * SPINS[:, :-1]).sum(axis=(1, 2)) + (
    SPINS[..., 1:] * SPINS[..., :-1]
).sum(axis=(1, 2))
OBSERVED_LATTICE = np.array([[1, 1, 0, 0], [1, 1, 0, 1], [1, 0, 0, 0], [0, 1, 0, 0]], dtype=float)


def make_lattice_case(missing_sites):
    """Return the data, with y missing at `missing_sites`, and the exact log-likelihood function."""
    y = OBSERVED_LATTICE.copy()
    y.flat[missing_sites] = np.nan
    matches_data = ((2 * y - 1 == SPINS) | np.isnan(y)).all(axis=(1, 2))

    def compute_loglik(values):
        energies = values[0] * SPINS.sum(axis=(1, 2)) + values[1] * NEIGHBOUR_PRODUCT_SUMS
        return logsumexp(energies[matches_data]) - logsumexp(energies)

    rows, columns = np.indices((4, 4)).reshape(2, -1)
    return pd.DataFrame({"row": rows, "col": columns, "y": y.ravel()}).sample(
        frac=1, random_state=1
    ), compute_loglik


@pytest.mark.parametrize("missing_sites", [[], [5, 14]])
def test_geyer_thompson_matches_enumerated_mle(missing_sites, seed):
    data, compute_loglik = make_lattice_case(missing_sites)
    assert_matches_mle(fit(data, model="autologistic", seed=seed), compute_loglik)


@pytest.mark.parametrize("missing_sites", [[], [5, 14]])
def test_younes_matches_enumerated_mle(missing_sites, seed):
    data, compute_loglik = make_lattice_case(missing_sites)
    parameters = fit(data, model="autologistic", algorithm="younes", seed=seed).parameters
    mle, se, _ = find_local_mle(compute_loglik, parameters["estimate"], parameters["se"])
    np.testing.assert_array_less(np.abs(parameters["estimate"] - mle) / se, 0.05)


@pytest.mark.parametrize("missing_sites", [[], [5, 14]])
def test_reference_fit_matches_enumerated_mle(missing_sites):
    data, compute_loglik = make_lattice_case(missing_sites)
    sites = LatticeData(*(data[column].to_numpy() for column in ("row", "col", "y")))
    reference = find_reference_fit(AutologisticModel().given(sites))
    reference_se = reference.covariance.diagonal() ** 0.5
    mle, se, _ = find_local_mle(compute_loglik, reference.theta, reference_se)
    assert reference.reference_method == "enumeration"
    assert reference.loglik == pytest.approx(compute_loglik(mle), abs=1e-7)
    np.testing.assert_allclose(reference_se, se, rtol=1e-3)


def test_duplicate_site_is_rejected():
    data = make_lattice_case([])[0]
    with pytest.raises(InputError, match=r"row 17, col: .* repeats"):
        fit(pd.concat([data, data.head(1)]), model="autologistic")


def test_checkerboard_without_finite_mle_is_not_reliable():
    data = make_lattice_case([])[0].assign(y=lambda d: (d["row"] + d["col"]) % 2)
    assert not fit(data, model="autologistic", draws=200_000).status.is_reliable
