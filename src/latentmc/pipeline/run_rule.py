"""`python -m latentmc.pipeline.run_rule MODULE:FUNCTION ARGUMENT...` runs one rule's step."""

import gc
import os
import pkgutil
import sys

from latentmc.pipeline.studies.timeout import set_parent_death_signal

if __name__ == "__main__":
    set_parent_death_signal()
    # With the default threshold, garbage collection during imports takes 25% of a short step.
    gc.set_threshold(1_000_000)
    # Snakemake sets the thread count for BLAS, but not for Numba.
    os.environ["NUMBA_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # skips a scan of all installed packages
    function_path, *arguments = sys.argv[1:]
    from latentmc.settings.errors import InputError

    try:
        pkgutil.resolve_name(f"latentmc.pipeline.{function_path}")(*arguments)
    except InputError as error:
        sys.exit(f"latentmc: {error}")
    gc.freeze()
