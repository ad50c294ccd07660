"""Every model × algorithm on simulated data of two sizes, and each model through each interface.

`scaling.py MODEL…` times only the algorithms, on those models.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from measure import LATENTMC, ROOT, measure_command, measure_workflow, print_table

# isort: split
import numpy as np
import pandas as pd
import yaml

from latentmc import InputError, fit
from latentmc.estimators import ALGORITHMS
from latentmc.estimators.check import checked
from latentmc.models import MODELS
from latentmc.progress import measure_cpu_time

MODELS_AND_SIZES = {  # options, truth, and the smaller n
    "gaussian": ({"rho": 0.9}, [0], 200),
    "normal_mixture": ({}, [0.4, 0, 3, 1, 1], 200),
    "normal_hmm": ({}, [0.1, 0.2, 0, 3, 1, 1], 200),
    "poisson_hmm": ({}, [0.1, 0.2, 2, 8], 200),
    "logit_normal": ({}, [3, 1.3], 15),
    "salamander": ({}, [1, 0.3, -1, 1, 1.1, 1.1], 4),
    "volatility": ({}, [1, 0.95, 0.25], 200),
    "autologistic": ({}, [-0.2, 0.2], 400),
    f"{ROOT}/examples/robust.py:RobustPoisson": ({}, [1, 0.5, 0.5], 20),
}
DRAW_COUNT = 1500
RNG = np.random.default_rng()


def simulate_data(name, scale):
    options, truth, n = MODELS_AND_SIZES[name]
    model = MODELS.build({"name": name} | options)
    return model, model.simulate(np.array(truth, dtype=float), n * scale, RNG)


def time_algorithm(problem, algorithm, s):
    algorithm = ALGORITHMS.build(algorithm).specialise_for_problem(problem)
    algorithm.cost(problem, s)
    with measure_cpu_time() as stopwatch:
        algorithm.fit(problem, problem.start(), s, RNG)
    return stopwatch.elapsed_cpu_seconds


def iter_algorithm_timings(name):
    model, _ = simulate_data(name, 1)
    small, large = (model.given(simulate_data(name, scale)[1]) for scale in (1, 10))
    for problem in (small, large):  # cache the reference MLE, so that it is not timed
        checked(problem, problem.start())
    for algorithm in ALGORITHMS.targets:
        s = 50 if algorithm in ("sem", "gibbs", "annealed") else DRAW_COUNT
        try:
            baseline = time_algorithm(small, algorithm, s)
            scaled = time_algorithm(large, algorithm, s), time_algorithm(small, algorithm, 10 * s)
        except InputError:
            continue
        yield str(model).split("(")[0], algorithm, baseline, *(t / baseline for t in scaled)


def time_interfaces(name, scale, directory):
    model, data = simulate_data(name, scale)
    pd.DataFrame(model.to_columns(data)).to_csv(file := directory / "data.csv", index=False)
    model_yaml = yaml.safe_dump(model.to_canonical_dict(), default_flow_style=True)
    config = {"fits": {"mine": {"data": str(file), "model": model.to_canonical_dict()}}}
    result = fit(file, model=model)
    command = measure_command([*LATENTMC, "fit", file, "--model", model_yaml], exit_codes=(0, 1))[0]
    workflow = measure_workflow(config, directory, "mine", "--cores", "1")[0]
    return str(model).split("(")[0], result.rows, result.status, result.seconds, command, workflow


def print_interface_timings():
    help_seconds = measure_command([*LATENTMC, "--help"])[1]
    print_table(["start-up", "seconds"], [["`latentmc --help`", help_seconds]])
    with tempfile.TemporaryDirectory() as directory:
        cases = itertools.product(MODELS_AND_SIZES, (1, 10))
        rows = (time_interfaces(name, scale, Path(directory)) for name, scale in cases)
        print_table(["`auto`, CPU s", "rows", "status", "Python", "command", "workflow"], rows)


if __name__ == "__main__":
    if not sys.argv[1:]:
        print_interface_timings()
    names = [name for name in MODELS_AND_SIZES if name.endswith(tuple(sys.argv[1:]) or "")]
    rows = (row for name in names for row in iter_algorithm_timings(name))
    print_table(["model", "algorithm", "CPU s", "× for 10 n", "× for 10 s"], rows)
