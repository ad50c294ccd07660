"""A simulation study compared with a loop over glmer in R, and the planning of a large grid.

The comparison needs an `Rscript` with lme4. R's time is extrapolated from `R_REPLICATES`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from measure import ROOT, measure_command, measure_workflow, print_table

REPLICATES = int(sys.argv[1]) if sys.argv[1:] else 500
R_REPLICATES = 20
STUDY = yaml.safe_load((ROOT / "examples" / "laplace_bias.yaml").read_text())["studies"]
STUDY = {k: v for k, v in STUDY["laplace_bias"].items() if k not in ("depends", "figures")}


def measure_study(directory, grid, replicates, *arguments):
    study = STUDY | {"grid": grid | {"algorithm": ["auto", "laplace"]}, "replicates": replicates}
    return measure_workflow({"studies": {"mine": study}}, directory, *arguments)


def iter_planning_times(directory):
    sds, slopes = [k / 10 for k in range(1, 26)], [k / 5 for k in range(5)]
    many_truths = {"truth.sd_group": sds, "truth.x": slopes, "model.size": [2, 5]}
    many_sizes = {"truth.sd_group": [1], "model.size": list(range(2, 252))}
    for label, grid in ("125 truths × 2 sizes × 2 n", many_truths), ("250 sizes × 2 n", many_sizes):
        yield label, measure_study(directory, grid | {"n": [50, 200]}, 500, "--dry-run")[1]


def compare_with_r(directory):
    seconds = measure_study(directory, STUDY["grid"], REPLICATES, "--cores", "1")[0]
    r_seconds = measure_command(["Rscript", Path(__file__).with_suffix(".R"), str(R_REPLICATES)])[0]
    r_seconds -= measure_command(["Rscript", "-e", "library(lme4)"])[0]
    r_seconds *= REPLICATES / R_REPLICATES
    return REPLICATES, round(seconds), round(r_seconds), r_seconds / seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print_table(["a dry run of 500 scenarios", "seconds"], iter_planning_times(Path(name)))
        if shutil.which("Rscript"):
            header = ["replicates", "workflow, CPU s", "R, CPU s", "ratio"]
            print_table(header, [compare_with_r(Path(name))])
