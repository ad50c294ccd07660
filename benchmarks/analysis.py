"""Families and profile intervals compared with R, and the time of each post-fit step by size.

The comparison needs an `Rscript` with lme4, glmmTMB and ordinal.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from measure import (
    LATENTMC,
    format_flags,
    load_reference_fits,
    measure_command,
    measure_workflow,
    print_table,
    tabulate_errors,
    time_call,
)

# isort: split
import numpy as np
import pandas as pd

from latentmc import fit
from latentmc.models import MODELS

PEERS = {
    "stream_salamanders": "glmmTMB",
    "wine": "clmm",
    "toenail": "confint",
    "sleepstudy": "confint",
}
POST_FIT_STEPS = ("confint", "effects", "predict", "residuals", "simulate")
TRUTHS = {"bernoulli": [-1, 1, 1], "nbinom2": [0, 1, 0.7, 2], "ordinal": [-1, 0, 1, 2, 1, 1]}


def compare_with_r(name, file, options, reference):
    result = fit(file, **options)
    if PEERS[name] == "confint":
        timings = [time_call(result.confint) for _ in range(3)]
        seconds, intervals = min(timings, key=lambda timing: timing[0])
        expected = list(reference["profile_95"].values())
        differences = intervals[["lower", "upper"]].to_numpy() - expected
        error = np.abs(differences.T / list(reference["se"].values())).max()
    else:
        seconds = np.mean([fit(file, **options, seed=seed).seconds for seed in range(2, 12)])
        error = tabulate_errors(result, reference)["error"].max()
    script = Path(__file__).with_suffix(".R")
    command = ["Rscript", script, PEERS[name], file, options["formula"], options["family"]]
    peer_seconds = float(subprocess.run(command, capture_output=True, check=True).stdout)
    return name, PEERS[name], error, seconds, peer_seconds, peer_seconds / seconds


def time_post_fit_steps(family, n, directory):
    options = {"formula": "y ~ x + (1|group)", "family": family}
    model = MODELS.build({"name": "mixed", "size": 10, **options})
    simulated = model.simulate(np.array(TRUTHS[family], float), n, np.random.default_rng())
    pd.DataFrame(model.to_columns(simulated)).to_csv(file := directory / "data.csv", index=False)
    result = fit(file, **options)
    times = [result.seconds]
    for step in POST_FIT_STEPS:
        times.append(time_call(lambda s=step: x() if callable(x := getattr(result, s)) else x)[0])
    command = [*LATENTMC, "fit", file, *format_flags(options), "--intervals"]
    times.append(measure_command(command)[0])
    config = {"fits": {"mine": options | {"data": str(file), "intervals": True}}}
    times.append(measure_workflow(config, directory, "-c1")[0])
    return family, 10 * n, *times


if __name__ == "__main__":
    reference_fits = load_reference_fits() if shutil.which("Rscript") else {}
    header = ["data", "peer", "error / SE", "latentmc, CPU s", "peer, CPU s", "ratio"]
    names = [name for name in PEERS if name in reference_fits]
    print_table(header, (compare_with_r(name, *reference_fits[name]) for name in names))
    with tempfile.TemporaryDirectory() as name:
        header = ["family", "rows", "fit", *POST_FIT_STEPS, "command, with intervals", "workflow"]
        rows = (time_post_fit_steps(f, n, Path(name)) for f in TRUTHS for n in (30, 10_000))
        print_table(header, rows)
