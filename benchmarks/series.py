"""Long series: `auto`'s cost, and its distance from the maximum of an independent filter."""

import json
import tempfile
from pathlib import Path

from measure import (
    LATENTMC,
    SHARED_DIRECTORY,
    format_flags,
    load_reference_fits,
    measure_command,
    print_table,
)

# isort: split
import numpy as np
import pandas as pd
from scipy import signal, stats

from latentmc import fit
from reference.likelihoods import log_response_density, make_ar1_loglik

VOLATILITY_OPTIONS = {"model": "volatility"}


def simulate_series(family, n, mean, phi, sd_innov):
    rng = np.random.default_rng(n)
    noise = rng.normal(0, sd_innov, n)
    noise[0] /= np.sqrt(1 - phi**2)
    eta = mean + signal.lfilter([1], [1, -phi], noise)
    if family == "returns":
        return pd.DataFrame({"y": np.exp(eta / 2) * rng.normal(size=n)}), VOLATILITY_OPTIONS
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(size=n) < eta)
    return pd.DataFrame({"y": y, "t": np.arange(n)}), {"formula": "y ~ ar1(t)", "family": family}


def make_reference_loglik(data, options, names):
    """Return the log-likelihood by the dense reference filter, which shares no code with `auto`."""
    y = data[options.get("response", "y")].to_numpy()[:, None]

    def log_density(values, u):
        if "formula" not in options:
            return stats.norm.logpdf(y, scale=values[0] * np.exp(u / 2))
        x = data.assign(intercept=1.0)[names[:-2]].to_numpy()
        return log_response_density(options["family"], y, (x @ values[:-2])[:, None] + u)

    return make_ar1_loglik(log_density, np.arange(len(y)))


def measure_peak_megabytes(data, options):
    """Return the peak memory of `latentmc fit` on `data`."""
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(file := Path(directory) / "series.csv", index=False)
        return measure_command([*LATENTMC, "fit", str(file), *format_flags(options)])[2]


def measure_case(name, data, options, megabytes):
    result = min((fit(data, **options) for _ in range(3)), key=lambda run: run.seconds)
    table = result.parameters
    loglik = make_reference_loglik(data, options, list(table["name"]))
    estimate, se = table["estimate"].to_numpy(), table["se"].to_numpy()
    # One Newton step on the reference log-likelihood estimates the distance to its maximum.
    score = [loglik(estimate + h) - loglik(estimate - h) for h in np.diag(0.002 * se)]
    step = result.covariance.to_numpy() @ (score / (0.004 * se))
    errors = float(np.abs(step / se).max()), abs(result.loglik - loglik(estimate))
    return [name, f"{len(data):,}", result.status, *errors, result.seconds, round(megabytes)]


def iter_cases():
    for name, (file, options, _) in load_reference_fits().items():
        if name in ("polio", "pound_dollar_raw", "sp500", "dax"):
            yield name, pd.read_csv(file), options
    if (index_file := SHARED_DIRECTORY / "cases" / "cases.json").exists():
        file = json.loads(index_file.read_text())["crash"]["file"]
        yield "crash", pd.read_csv(index_file.parent / file), VOLATILITY_OPTIONS
    yield "binary", *simulate_series("bernoulli", 3000, 0, 0.9, 0.6)
    yield "counts", *simulate_series("poisson", 5000, 2, 0.8, 0.4)
    yield "returns", *simulate_series("returns", 10_000, 0, 0.98, 0.15)
    yield "returns", *simulate_series("returns", 100_000, 0, 0.98, 0.15)


if __name__ == "__main__":
    header = ["series", "rows", "status", "worst error / SE", "loglik error", "CPU s", "peak MB"]
    # Measured before any fit, since a child process inherits this one's peak memory.
    measured = [(name, *case, measure_peak_megabytes(*case)) for name, *case in iter_cases()]
    print_table(header, (measure_case(*case) for case in measured))
