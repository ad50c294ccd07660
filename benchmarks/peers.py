"""`auto` compared with lme4's quadrature and glmmTMB's Laplace fit.

Needs an `Rscript` that has both:
micromamba create -n peers -c conda-forge r-lme4 r-glmmtmb
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from measure import LATENTMC, SHARED_DIRECTORY, load_reference_fits, measure_command, print_table

# isort: split
import numpy as np
import pandas as pd

from latentmc import fit

PEERS = ("lme4", "glmmTMB")
CROSSED_SLOPES = {
    "soup": ("I(SURENESS >= 4) ~ PROD + (PROD|RESP) + (1|PRODID)", "binomial"),
    "spider": ("abund ~ moss + soil + (1|id) + (moss + soil|species) + (1|id:species)", "poisson"),
}


def write_logistic_data(row_count, directory):
    rng, group = np.random.default_rng(), np.arange(row_count) // 10
    x = rng.normal(size=(3, row_count))
    eta = -0.5 + [0.8, -0.4, 0.2] @ x + rng.normal(0, 1.5, row_count // 10)[group]
    y = (eta + rng.logistic(size=row_count) > 0).astype(int)
    table = pd.DataFrame({"y": y, "a": x[0], "b": x[1], "c": x[2], "group": group})
    table.round(5).to_csv(directory / f"{row_count}.csv", index=False)
    return directory / f"{row_count}.csv", "y ~ a + b + c + (1|group)"


def compare_with_peer(name, file, formula, family, result, fit_seconds):
    """Format the peer's CPU time, the ratio of `fit_seconds` to it, and its distance in SEs."""
    is_gaussian = family == "gaussian"
    is_unsupported = not is_gaussian and formula.count("|") > 1 if name == "lme4" else is_gaussian
    if not shutil.which("Rscript") or result.rows > 100_000 or is_unsupported:
        return "-"
    run_count = "1" if result.rows == 100_000 else "3"
    command = ["Rscript", Path(__file__).with_suffix(".R"), name, file, formula, family, run_count]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    (seconds,), coefficients, factors, sds = map(str.split, output.splitlines())
    table = result.parameters.set_index("name")
    table = table.loc[[*table.index[: len(coefficients)], *(f"sd_{g}" for g in factors)]]
    error = ((table["estimate"] - np.array(coefficients + sds, float)) / table["se"]).abs().max()
    ratio = fit_seconds / float(seconds)
    return f"{float(seconds):.3g} s, latentmc {ratio:.2g}×, {error:.2f} SE off"


def measure_fit_command(name, file, formula, family="binomial"):
    return measure_command([*LATENTMC, "fit", file, "--formula", formula, "--family", family])


def measure_case(cost, name, file, formula, family="binomial"):
    """Return a table row. latentmc's time is a mean over seeds, and a peer's is its minimum."""
    result = fit(file, formula, family=family)
    seeds = range(2, 3 if result.rows > 100_000 else 12)
    seconds = np.mean([fit(file, formula, family=family, seed=seed).seconds for seed in seeds])
    peers = [compare_with_peer(peer, file, formula, family, result, seconds) for peer in PEERS]
    return [name, seconds, cost[0], round(cost[2]), *peers]


def iter_cases(directory):
    reference_fits = load_reference_fits()
    for name in ("booth_hobert", "toenail", "salamander", "verbagg") if reference_fits else ():
        yield name, reference_fits[name][0], reference_fits[name][1]["formula"]
    for name, (formula, family) in CROSSED_SLOPES.items() if reference_fits else ():
        yield name, SHARED_DIRECTORY / "data" / f"{name}.csv", formula, family
    if shutil.which("Rscript"):
        r_code = "write.csv(lme4::InstEval, commandArgs(TRUE), row.names = FALSE)"
        subprocess.run(["Rscript", "-e", r_code, directory / "insteval.csv"], check=True)
        formula = "y ~ service + (1|s) + (1|d) + (1|dept)"
        yield "InstEval", directory / "insteval.csv", formula, "gaussian"
    for row_count in (100_000, 1_000_000):
        yield f"{row_count:,} rows", *write_logistic_data(row_count, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        header = ["data", "fit, CPU s", "whole command, CPU s", "peak MB", *PEERS]
        cases = list(iter_cases(Path(directory)))
        # Measured before any fit, since a child process inherits this one's peak memory.
        costs = [measure_fit_command(*case) for case in cases]
        rows = (measure_case(cost, *case) for cost, case in zip(costs, cases, strict=True))
        print_table(header, rows)
