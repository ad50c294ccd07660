"""Calibration of `auto`'s Monte Carlo errors over many seeds: `calibration.py [SEEDS]`."""

import sys

from measure import load_reference_fits, print_table, tabulate_errors

# isort: split
import numpy as np
import pandas as pd

from latentmc import fit
from reference.likelihoods import find_local_mle, make_nested_loglik

# The seed count of a slow data set is divided by its entry.
SEED_DIVISORS = {"verbagg": 4, "endive": 8, "rongelap": 8, "sleepstudy": 100, "galaxies_k3": 8}
SEED_DIVISORS |= {"galaxies_k4": 2, "earthquakes_k2_free": 8, "earthquakes_k3_free": 2}


def simulate_nested_case():
    """Simulate nested Poisson data, with a reference fit by two-level quadrature."""
    rng, inner = np.random.default_rng(), np.arange(240) // 4
    x = rng.normal(size=240)
    eta = 0.5 * x + rng.normal(0, 0.7, 60)[inner] + rng.normal(0, 0.8, 15)[inner // 4]
    y = rng.poisson(np.exp(eta))
    data = pd.DataFrame({"y": y, "x": x, "inner": inner, "outer": inner // 4})
    options = {"formula": "y ~ x + (1|outer/inner)", "family": "poisson"}
    loglik = make_nested_loglik("poisson", y, np.column_stack([x**0, x]), inner, np.arange(60) // 4)
    initial = fit(data, **options).parameters
    mle, se, max_loglik = find_local_mle(loglik, initial["estimate"], initial["se"])
    mle, se = (dict(zip(initial["name"], values, strict=True)) for values in (mle, se))
    return data, options, {"estimate": mle, "se": se, "loglik": max_loglik}


def measure_calibration(name, data, options, reference, seed_count):
    seed_count = max(2, seed_count // SEED_DIVISORS.get(name, 1))
    fits = [fit(data, **options, seed=seed) for seed in range(seed_count)]
    table = pd.concat(tabulate_errors(result, reference) for result in fits)
    ratios = (table["error"] * table["mle_se"] / table["mcse"])[table["mcse"] > 0]
    loglik_errors = np.array([abs(result.loglik - reference["loglik"]) for result in fits])
    return [
        *[name, len(fits), sum(result.status.is_reliable for result in fits), table["error"].max()],
        *[(table["se"] / table["mle_se"] - 1).abs().max(), loglik_errors.max()],
        *([(ratios < 2).mean(), ratios.max()] if len(ratios) else ["exact", ""]),
        float(np.median([result.seconds for result in fits])),
    ]


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if sys.argv[1:] else 200
    header = ["data", "seeds", "reliable", "worst error / SE", "worst SE error"]
    header += ["worst loglik error", "within 2 MCSE", "worst error / MCSE", "CPU s"]
    cases = load_reference_fits() | {"nested counts": simulate_nested_case()}
    names = [name for name in cases if name in (sys.argv[2:] or cases)]
    print_table(header, (measure_calibration(name, *cases[name], seed_count) for name in names))
