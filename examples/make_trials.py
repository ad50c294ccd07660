"""Write first_trial.csv, a simulated pilot trial, and trial.csv, the design of the next one."""

from pathlib import Path

import numpy as np
import pandas as pd


def make_design(site_count, patients_per_site):
    site, patient = np.indices((site_count, patients_per_site)).reshape(2, -1)
    arm = np.where(patient % 2, "treated", "control")
    return pd.DataFrame({"site": [f"site {k + 1}" for k in site], "arm": arm})


rng, directory, pilot = np.random.default_rng(4), Path(__file__).parent, make_design(12, 20)
eta = -0.6 + 0.6 * (pilot["arm"] == "treated") + rng.normal(0, 0.7, 12).repeat(20)
pilot["y"] = (eta + rng.logistic(size=len(pilot)) > 0).astype(int)
pilot.to_csv(directory / "first_trial.csv", index=False)
make_design(10, 16).to_csv(directory / "trial.csv", index=False)
