"""Write doses.csv: concentrations in 12 subjects, simulated from the model of theoph.py."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from theoph import OneCompartment

truth = SimpleNamespace(ka=1.6, V=0.46, CL=0.04, sd_ka=0.65, sd_V=0.15, sd_CL=0.25, sigma=0.7)
table = pd.DataFrame(OneCompartment().generate(truth, 12, np.random.default_rng(20)))
table.round(2).to_csv(Path(__file__).with_name("doses.csv"), index=False)
