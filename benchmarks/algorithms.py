"""Each preset with its defaults, and the gain from Sobol points: `algorithms.py [SEEDS]`."""

import sys

from measure import load_reference_fits, print_table, tabulate_errors

# isort: split
import numpy as np
import pandas as pd

from latentmc import fit

PRESETS = ["iterated_mcml", "lee", "mcem", "booth_hobert", "levine_casella", "levine_fan", "caffo"]
PRESETS += ["qmcem", "quintana", "saem", "gu_kong"]


def simulate_slow_em_case():
    """Simulate small groups, for which EM's rate is about 0.92. The reference is `auto`'s fit."""
    rng, group = np.random.default_rng(), np.arange(160) // 4
    while True:
        x = rng.normal(size=160)
        y = 0.5 + 0.7 * x + rng.normal(size=40)[group] + rng.logistic(size=160) > 0
        data = pd.DataFrame({"y": y, "x": x, "group": group})
        options = {"formula": "y ~ x + (1|group)", "family": "bernoulli"}
        mle = fit(data, **options).parameters.set_index("name")
        if 0.8 < mle["estimate"].iloc[-1] < 1.2:
            return data, options, mle.to_dict()


def fit_with_seeds(case, algorithm, seed_count, **overrides):
    """Return one fit for each seed, and each fit's largest error in standard errors."""
    data, options, reference = case
    options = options | overrides | {"algorithm": algorithm}
    fits = [fit(data, **options, seed=seed) for seed in range(seed_count)]
    return fits, np.array([tabulate_errors(result, reference)["error"].max() for result in fits])


def measure_preset(case, name, seed_count):
    fits, max_errors = fit_with_seeds(case, name, seed_count)
    return f"{max_errors.max():.3f} SE, {max(result.seconds for result in fits):.1f} s"


def iter_sobol_gains(case):
    start = dict(zip(("x", "sd_group"), case[2]["estimate"].values(), strict=True))
    update = {"name": "mcem", "amount": "fixed", "size": 256, "most_iterations": 1}
    variances = []
    for points in ("independent", "sobol"):
        fits, _ = fit_with_seeds(case, update | {"points": points}, 100, start=start)
        variances.append(np.var([result.parameters["estimate"] for result in fits], 0))
    yield "variance of an update, independent over Sobol", (variances[0] / variances[1]).min()
    for name in ("booth_hobert", "qmcem"):
        fits, max_errors = fit_with_seeds(case, name, 30)
        yield f"{name}: RMS error in SE", float(np.sqrt(np.mean(max_errors**2)))
        yield f"{name}: mean draws", round(np.mean([result.draws for result in fits]))


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if sys.argv[1:] else 5
    reference_fits = load_reference_fits()
    cases = {k: case for k, case in reference_fits.items() if k in ("booth_hobert", "cbpp")}
    cases["slow EM"] = simulate_slow_em_case()
    rows = ([p, *(measure_preset(case, p, seed_count) for case in cases.values())] for p in PRESETS)
    print_table([f"worst of {seed_count} seeds", *cases], rows)
    if "booth_hobert" in cases:
        print_table(["booth_hobert", "value"], iter_sobol_gains(cases["booth_hobert"]))
