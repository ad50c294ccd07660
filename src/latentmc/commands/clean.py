"""`latentmc clean`: list or delete the job files that no current study uses."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snakemake.utils import update_config

from latentmc.pipeline import output_files
from latentmc.pipeline.config import build_config, load_packaged_settings
from latentmc.pipeline.lock import lock_directory
from latentmc.pipeline.storage import store
from latentmc.pipeline.studies.plan import JOB_NAME_REGEX, PENDING_JOBS_DIRECTORY
from latentmc.pipeline.targets import WorkflowTargets
from latentmc.settings.errors import InputError
from latentmc.settings.yaml_reader import read_yaml


def main(configfile: list[str], results: str | None, delete: bool) -> int:
    overrides: dict[str, Any] = {}
    for name in configfile:
        if not isinstance(settings := read_yaml(Path(name)), dict):
            raise InputError(f"{name} is not a mapping of settings")
        update_config(overrides, settings)  # as Snakemake merges them
    overrides |= {"results": results} if results else {}
    targets = WorkflowTargets(
        build_config(load_packaged_settings(), overrides, map(Path, configfile)), {}
    )
    if not targets.results_directory.is_dir():
        raise InputError(f"there is no directory {targets.results_directory}")
    with lock_directory(targets.results_directory):  # a running job's partial file is in use
        files = list(_iter_unused_files(targets))
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        for file in files:
            print(file)
            if delete:
                file.unlink()
    outcome = "removed" if delete else "unused; --delete removes them" if files else "unused"
    print(f"{len(files)} files, {megabytes:.1f} MB, {outcome}")
    return 0


def _iter_unused_files(targets: WorkflowTargets) -> Iterator[Path]:
    """Yield the unused job files, partial files and damaged files of every configured study."""
    for jobs_directory in sorted(targets.results_directory.glob("*/jobs")):
        directory = jobs_directory.parent
        if directory.name not in targets.config.studies:
            print(f"{directory} is skipped: it is not a study of this configuration")
            continue
        yield from _iter_unused_job_files(directory, set(targets.get_jobs_by_name(directory.name)))
        yield from _filter_files_by_name(
            [*jobs_directory.iterdir(), *directory.iterdir()], r"\.[0-9a-f]{32}\.partial"
        )
        yield from _filter_files_by_name(
            list(jobs_directory.iterdir()), rf"{JOB_NAME_REGEX}\.damaged"
        )
        yield from _filter_files_by_name(
            list(directory.iterdir()), rf"({'|'.join(output_files.SUFFIXES_BY_STEM)})\.damaged"
        )


def _iter_unused_job_files(directory: Path, used_names: set[str]) -> Iterator[Path]:
    """Yield the job files and logs in `directory` that are not in `used_names` or runs.parquet.

    Yield nothing if the study has an unfinished run, whose jobs may not have been aggregated yet.
    """
    runs_path, pending_directory = directory / "runs.parquet", directory / PENDING_JOBS_DIRECTORY
    if not runs_path.exists():
        print(f"{directory} keeps its jobs: its run has not finished")
        return
    # Also keep the jobs of the stored rows, in case a --configfile was omitted.
    used_names |= {
        name
        for job in store.open_result_file_with_metadata(runs_path)[1]["jobs"]
        for name in job["names"]
    }
    if any(marker.name not in used_names for marker in pending_directory.glob("*")):
        print(
            f"{directory} keeps its jobs: a run with other settings has not finished. "
            f"Finish it, or abandon it by deleting {pending_directory}"
        )
        return
    files = [*directory.glob("jobs/*.parquet"), *directory.glob("logs/jobs/*.log")]
    yield from _filter_files_by_name(
        [f for f in files if f.stem not in used_names], rf"{JOB_NAME_REGEX}\.\w+"
    )


def _filter_files_by_name(files: list[Path], pattern: str) -> list[Path]:
    """Return the `files` whose name matches `pattern`, sorted. Other files belong to the user."""
    return sorted(file for file in files if re.fullmatch(pattern, file.name))
