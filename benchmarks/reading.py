"""The time to read a million rows from each data source into a mixed model's design."""

import tempfile
from pathlib import Path

from measure import print_table, time_call

# isort: split
import numpy as np
import pandas as pd

from latentmc.data.table import DataTable
from latentmc.models import MODELS

ROW_COUNT = 1_000_000


def read_design(model, source):
    return model.read(DataTable.from_source(source, model.columns))


if __name__ == "__main__":
    rng, group = np.random.default_rng(), np.arange(ROW_COUNT) // 10
    data = pd.DataFrame(
        {"y": rng.integers(2, size=ROW_COUNT), "a": rng.choice(list("pqrs"), ROW_COUNT)}
    )
    data = data.assign(x=rng.normal(size=ROW_COUNT).round(6), z=rng.normal(size=ROW_COUNT), g=group)
    data["label"] = "s" + data["g"].astype(str)
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(csv := Path(directory) / "data.csv", index=False)
        data.to_parquet(parquet := Path(directory) / "data.parquet")
        rows = []
        for formula in ("y ~ x + z + (1|g)", "y ~ x * a + scale(z) + (1|label)"):
            model = MODELS.build({"name": "mixed", "formula": formula, "family": "bernoulli"})
            read_design(model, data.head(1000))  # warm up the imports
            seconds = [time_call(read_design, model, source)[0] for source in (csv, parquet, data)]
            rows.append([formula.replace("|", r"\|"), *seconds])
    print_table(["formula", "CSV, CPU s", "Parquet", "pandas"], rows)
