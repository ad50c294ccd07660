# Configuration loading, preflight checks, and the input functions that the rules share.

import gc
import os
import sys
import sysconfig
from functools import partial
from pathlib import Path

from latentmc.pipeline.custom import get_output_stem
from latentmc.pipeline.registry import FIGURES, TABLES
from latentmc.settings.yaml_reader import read_yaml
from latentmc.pipeline.config import (
    build_config,
    extract_study_and_fit_definitions,
    load_packaged_settings,
)
from latentmc.pipeline.preflight import PreflightChecks
from latentmc.pipeline.output_files import FIT_TABLE_STEMS, FIT_FIGURE_FILES
from latentmc.pipeline.targets import WorkflowTargets
from latentmc.settings.errors import InputError
from latentmc.settings.plugins import extract_plugin_file_path

gc.set_threshold(200_000)  # a large grid allocates many objects and few reference cycles

PROJECT_ROOT = Path(str(workflow.current_basedir)).parents[1]
CAPTIONS = read_yaml(PROJECT_ROOT / "workflow/report/captions.yaml")
CONFIG_FILES = [Path(path) for path in workflow.configfiles]
IS_MAIN_PROCESS = workflow.is_main_process

try:
    # `configfile:` would merge a shipped study recursively into a user's study of the same name.
    SETTINGS = build_config(load_packaged_settings(), config, CONFIG_FILES)
    TARGETS = WorkflowTargets(SETTINGS, CAPTIONS)
    TARGETS.resolved_results_directory = Path(
        workflow.modifier.path_modifier.replace_prefix(str(TARGETS.results_directory))
    )
    # User-defined targets are validated now. A shipped study is planned only on demand.
    USER_TARGET_NAMES = [
        name for name in SETTINGS.build if name in extract_study_and_fit_definitions(config)
    ]
    TARGETS.validate_targets(USER_TARGET_NAMES if IS_MAIN_PROCESS else ())
except InputError as error:
    raise WorkflowError(f"Bad settings. {error}") from None

RESULTS = TARGETS.results_directory  # the config key `results`

# This runs at parse time because Snakemake skips `onstart` in a module and on --delete-all-output.
try:
    PREFLIGHT = PreflightChecks(TARGETS, CONFIG_FILES)
    if IS_MAIN_PROCESS:
        PREFLIGHT.validate_and_lock_results(workflow.output_settings.dryrun, logger.warning)
        PREFLIGHT.validate_targets_and_rename_corrupt(USER_TARGET_NAMES)
except InputError as error:
    raise WorkflowError(str(error)) from None

# `run_rule`, given the arguments `a.b:f x y`, calls f(x, y) in latentmc/pipeline/a/b.py.
# `exec` makes that process a direct child of Snakemake, so it receives the parent-death signal.
# Jobs use Snakemake's interpreter, because job names hash the source that it imports. The conda
# environment is therefore declared but never deployed. Changing a Path param triggers no re-run.
PYTHON = Path(sys.executable)
CONDA_ENVIRONMENT = (
    None if workflow.deployment_settings.deployment_method else PROJECT_ROOT / "environment.yml"
)

# glibc returns a freed array to the kernel, which zeroes it again for the next sample. These
# thresholds keep the memory in the job's heap, which cuts the run time of a long series by 20%.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**27))

# The cluster profiles need `latentmc-scheduler` on PATH, even if its environment is not activated.
os.environ.update(PATH=os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]))

# Each study or fit has a target rule of the same name, or NAME__all if that name is reserved.
RESERVED_RULE_NAMES = "estimate aggregate tables figures fit fit_figures runs_csv unlist".split()
TARGET_RULE_NAMES = {
    name: f"{name}__all" if name in RESERVED_RULE_NAMES else name
    for name in [*SETTINGS.studies, *SETTINGS.fits]
}


def build_name_pattern(names):
    """Return a regular expression that matches exactly `names`, and nothing if it is empty."""
    return "|".join(names) or "(?!)"


def get_custom_output_stems(key):
    """Return the stems of all FILE.py:function entries under `key`, "tables" or "figures"."""
    entries = (entry for study in SETTINGS.studies.values() for entry in getattr(study, key) or ())
    return sorted({get_output_stem(entry) for entry in entries if extract_plugin_file_path(entry)})


wildcard_constraints:
    study=build_name_pattern(SETTINGS.studies),
    fit=build_name_pattern(SETTINGS.fits),
    table=build_name_pattern([*TABLES, "claims", *get_custom_output_stems("tables")]),
    figure=build_name_pattern([*FIGURES, *get_custom_output_stems("figures")]),
    job="[^/]+",


def run_preflight(names):
    """Validate the studies or fits in `names`. The main process also renames damaged outputs.

    Snakemake resolves its targets after it parses the workflow, so input functions call this.
    """
    if IS_MAIN_PROCESS:
        PREFLIGHT.validate_targets_and_rename_corrupt(names)
    else:
        TARGETS.validate_targets(names)


def get_default_target_files(wildcards):
    run_preflight(SETTINGS.build)
    return TARGETS.list_all_target_paths()


def get_target_files(name, wildcards):
    run_preflight([name])
    return TARGETS.list_target_paths(name)


def get_job_files(wildcards):
    run_preflight([wildcards.study])
    return TARGETS.list_job_output_paths(wildcards.study)


def get_stamp_path(name, step):
    run_preflight([name])
    return TARGETS.get_stamp_path(name, step)


def double_on_retry(initial_value):
    """Return a resource function that doubles `initial_value` on each retry."""
    return lambda wildcards, attempt: initial_value * 2 ** (attempt - 1)


def get_output_directory(wildcards, output):
    return Path(output[0]).parent
