"""Write seeds.csv: simulated germination counts in 24 trays, at four levels of watering."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

rng = np.random.default_rng(20)
tray, water = np.arange(24).repeat(4), np.tile([1, 2, 3, 4], 24)
kind = np.where(tray % 2, "wild", "bred")
probability = expit(-1.5 + 0.5 * water - 0.6 * (kind == "wild") + rng.normal(0, 0.9, 24)[tray])
columns = {"tray": [f"T{number + 1:02}" for number in tray], "kind": kind, "water": water}
table = pd.DataFrame(columns | {"sown": 10, "grown": rng.binomial(10, probability)})
table.to_csv(Path(__file__).with_name("seeds.csv"), index=False)
