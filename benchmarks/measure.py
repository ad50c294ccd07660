"""Shared by the benchmarks: measurement of CPU time and memory, reference fits and tables.

Import it first: it limits BLAS to one thread and makes `reference` importable from tests/.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for latentmc and every peer; must precede NumPy's import
ROOT = Path(__file__).parents[1]
SHARED_DIRECTORY = ROOT.parent / "shared"
LATENTMC = [sys.executable, "-m", "latentmc"]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "-s", str(ROOT / "Snakefile")]
sys.path.append(str(ROOT / "tests"))


def time_call(function, *arguments, **options):
    """Return the CPU seconds and the result of calling `function`."""
    start_time = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start_time, result


def measure_command(command, directory=None, exit_codes=(0,)):
    """Return the CPU seconds (with children), wall seconds and peak process MB of `command`."""
    start_time = time.perf_counter()
    child = subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in exit_codes:
        raise subprocess.CalledProcessError(child.returncode, command)
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start_time, usage.ru_maxrss / 1024


def measure_workflow(config, directory, *arguments):
    """Run Snakemake on `config` in `directory`, and return the result of `measure_command`."""
    (directory / "benchmark.yaml").write_text(yaml.safe_dump(config))
    return measure_command([*SNAKEMAKE, *arguments, "--configfile", "benchmark.yaml"], directory)


def format_flags(options):
    return [token for key, value in options.items() for token in (f"--{key}", value)]


def print_table(header, rows):
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def load_reference_fits():
    """Return name -> (file, options, reference fit) for the public data sets, if present."""
    if not (file := SHARED_DIRECTORY / "reference" / "fits.json").exists():
        print("The reference data are not part of the project; their rows are omitted.\n")
        return {}
    fits = {}
    for name, fit in json.loads(file.read_text()).items():
        if flags := fit.get("arguments"):
            options = {key[2:]: value for key, value in zip(flags[::2], flags[1::2], strict=True)}
            fits[name] = SHARED_DIRECTORY / "data" / fit["file"], options, fit
    return fits


def tabulate_errors(result, reference):
    """Return the parameter table with `error`, the distance from `reference` in standard errors."""
    table, names = result.parameters.set_index("name"), list(reference["estimate"])
    table = table.loc[names] if set(names) <= set(table.index) else table
    mle, se = (list(reference[key].values()) for key in ("estimate", "se"))
    return table.assign(mle_se=se, error=(table["estimate"] - mle).abs() / se)
