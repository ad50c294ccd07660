"""Checks before any job starts, so that a run overwrites no user file or results unnoticed."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

lazy import pyarrow as pa  # needed only if results exist

from latentmc.pipeline import output_files
from latentmc.pipeline.config import extract_study_and_fit_definitions
from latentmc.pipeline.lock import lock_directory_until_exit
from latentmc.pipeline.storage.files import is_corrupt_parquet, rename_corrupt_file
from latentmc.pipeline.studies.settings import MODEL_KEYS
from latentmc.pipeline.targets import ROOT_TARGET, WorkflowTargets
from latentmc.settings.errors import InputError
from latentmc.settings.plugins import extract_plugin_file_path
from latentmc.settings.yaml_reader import read_yaml
lazy from latentmc.pipeline.storage import store

NO_CONFIG_FILE = "-"  # recorded for a shipped study, or one defined without a config file
NUMERICAL_PACKAGES = ("numpy", "scipy", "numba")


class PreflightChecks:
    """The checks of one run against its results directory and its `config_files`."""

    def __init__(self, targets: WorkflowTargets, config_files: Sequence[Path]) -> None:
        self.targets, self.config = targets, targets.config
        self.results_directory = targets.resolved_results_directory
        self._has_warned_of_versions = False
        self._prepared_names = {ROOT_TARGET}
        self._definitions_by_file = {
            file: extract_study_and_fit_definitions(read_yaml(file)) for file in config_files
        }

    def validate_and_lock_results(self, dry_run: bool, warn: Callable[[str], None]) -> None:
        """Check the results directory, lock it unless `dry_run`, and store `warn` for later."""
        self._validate_inputs_not_overwritten()
        report_path = self.results_directory / "report.html"
        if (
            report_path.is_file()
            and output_files.read_report_study_and_fit_names(report_path) is None
        ):
            self._raise_if_untracked_file_exists([report_path])
        if self.targets.list_claims_table_paths():
            self._raise_if_untracked_file_exists(
                self._iter_untracked_files(ROOT_TARGET, ["claims"])
            )
        if not dry_run:
            lock_directory_until_exit(self.results_directory.resolve())
        self._dry_run, self._warn = dry_run, warn

    def validate_targets_and_rename_corrupt(self, names: Iterable[str]) -> None:
        """Check each study or fit in `names` once, and rename its damaged files.

        Call `validate_and_lock_results` first.
        """
        names = [name for name in names if name not in self._prepared_names]
        self._prepared_names.update(names)
        self.targets.validate_targets(names)
        for name in names:
            self._raise_if_untracked_file_exists(self._find_untracked_output_candidates(name))
            self._warn_or_raise_on_config_conflict(name)
        damaged = [file for name in names for file in self._iter_corrupt_files(name)]
        for file in damaged:
            if not self._dry_run:
                rename_corrupt_file(file)
            self._warn(f"{file} is damaged. A run renames it to *.damaged and recomputes it.")
        if not self._has_warned_of_versions:
            self._warn_of_version_changes(names, damaged)

    def find_relative_config_path(self, name: str) -> Path:
        """Return the config file that defines `name`, relative to the results directory."""
        for file, definitions in self._definitions_by_file.items():
            if name in definitions:
                return Path(os.path.relpath(file.resolve(), self.results_directory.resolve()))
        return Path(NO_CONFIG_FILE)

    def _resolve_output_paths(self, files: Iterable[Path | str]) -> list[Path]:
        """Convert `files` from rule paths to paths on disk, which a module's `prefix` changes."""
        return [
            self.results_directory / Path(file).relative_to(self.targets.results_directory)
            for file in files
        ]

    def _iter_input_keys_and_paths(self) -> Iterator[tuple[str, Path]]:
        """Yield (config key, path) for each user file that the workflow reads."""
        yield from (("--configfile", file) for file in self._definitions_by_file)
        for name, entry in self.config.fits.items():
            yield from ((f"fits.{name}.{key}", file) for key, file in entry.input_files.items())
            yield from (
                (f"fits.{name}", file) for file in entry.settings.collect_user_source_files()
            )
        for name, study in self.config.studies.items():
            output_scripts = (
                extract_plugin_file_path(entry) for entry in (*study.tables, *study.figure_names)
            )
            designs = (
                grid.varied.get(f"{key}.design", ()) for grid in study.grid for key in MODEL_KEYS
            )
            paths = [*study.depends, *filter(None, output_scripts), *chain(*designs)]
            files = [
                *study.collect_user_source_files(),
                *(Path(str(file)).expanduser() for file in paths),
            ]
            yield from ((f"studies.{name}", file) for file in files)

    def _iter_overwritable_files(self) -> Iterator[Path]:
        """Yield every path that a run may overwrite or remove."""
        yield from self._resolve_output_paths(self.targets.list_final_output_paths(ROOT_TARGET))
        yield from output_files.iter_tracked_outputs(self.results_directory, ["claims"])
        yield from (self.results_directory / "logs" / log for log in ("claims.log", "report.log"))
        yield from self.results_directory.glob(".stamps/*/*/*")
        for name in [*self.config.studies, *self.config.fits]:
            if (directory := self.results_directory / name).is_dir():
                yield from self._resolve_output_paths(self.targets.list_final_output_paths(name))
                yield from output_files.iter_tracked_outputs(
                    directory,
                    [
                        *output_files.SUFFIXES_BY_STEM,
                        *output_files.find_custom_output_stems(directory),
                    ],
                )
                yield from [*directory.glob("jobs/*.parquet"), *directory.glob("logs/**/*.log")]

    def _validate_inputs_not_overwritten(self) -> None:
        """Raise `InputError` if an input is also an output. Comparing inodes detects links too."""
        inputs = {
            _get_device_and_inode(file): (key, file)
            for key, file in self._iter_input_keys_and_paths()
            if file.exists()
        }
        for output in sorted(self._iter_overwritable_files()) if inputs else ():
            if output.exists() and (conflict := inputs.get(_get_device_and_inode(output))):
                raise InputError(
                    f"{conflict[0]}: {conflict[1]} is the same file as the output {output}, and "
                    "would be lost; move it, or choose another name or `results` directory"
                )

    def _find_untracked_output_candidates(self, name: str) -> Iterable[Path]:
        """Return the output paths of `name` that latentmc did not write. Some may not exist.

        With `results: .`, a user's directory can have the name of a study. If the directory has no
        marker file, all output paths are returned.
        """
        markers = ("jobs", "runs.parquet", "fit.parquet", output_files.CONFIG_RECORD_FILENAME)
        if any((self.results_directory / name / marker).exists() for marker in markers):
            return self._iter_untracked_files(name, self.targets.list_table_and_figure_stems(name))
        return self._resolve_output_paths(self.targets.list_final_output_paths(name))

    def _raise_if_untracked_file_exists(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists():
                raise InputError(
                    f"{file} would be replaced, and latentmc did not write it; move it, or choose "
                    "another name or `results` directory"
                )

    def _iter_untracked_files(self, name: str, stems: Iterable[str]) -> Iterator[Path]:
        """Yield the existing outputs of `name` with `stems` that have neither a log nor a stamp."""
        directory = self.results_directory if name == ROOT_TARGET else self.results_directory / name
        for stem in stems:
            step = "fit_figures" if stem in output_files.FIT_FIGURE_FILES else stem
            has_stamp = (self.results_directory / ".stamps" / name / step).exists()
            if not has_stamp and not any(output_files.iter_tracked_outputs(directory, [stem])):
                outputs = self._resolve_output_paths(self.targets.list_final_output_paths(name))
                yield from (
                    file
                    for file in output_files.find_existing_files(directory, stem)
                    if file in outputs
                )

    def _warn_or_raise_on_config_conflict(self, name: str) -> None:
        """Warn if the run replaces results of `name` from another config file.

        Raise `InputError` instead if that file still has a different definition of `name`.
        """
        record = self.results_directory / name / output_files.CONFIG_RECORD_FILENAME
        if not record.is_file() or not self._find_result_file(name):
            return
        recorded_config = Path(record.read_text(encoding="utf-8"))
        if recorded_config == self.find_relative_config_path(name):
            return
        file = Path(os.path.relpath(self.results_directory.resolve() / recorded_config))
        recorded_definition = (
            extract_study_and_fit_definitions(read_yaml(file)).get(name) if file.is_file() else None
        )
        current_definitions = [
            definitions[name]
            for definitions in self._definitions_by_file.values()
            if name in definitions
        ]
        step = "fit" if name in self.config.fits else "runs"
        if self._resolve_output_paths([self.targets.get_stamp_path(name, step)])[0].exists():
            return  # both configurations produce the same rows
        if recorded_definition is not None and recorded_definition not in current_definitions:
            raise InputError(
                f"{record.parent} contains '{name}' from {file}, which this run would "
                "replace; rename one of the two, change `results`, or remove that directory"
            )
        self._warn(f"{record.parent} contains '{name}' from another config. It will be replaced.")

    def _find_result_file(self, name: str) -> Path | None:
        files = (self.results_directory / name / file for file in ("runs.parquet", "fit.parquet"))
        return next((file for file in files if file.is_file()), None)

    def _iter_corrupt_files(self, name: str) -> Iterator[Path]:
        """Yield the damaged Parquet files of study `name`, which Snakemake would treat as valid."""
        if name not in self.config.studies or not (self.results_directory / name).is_dir():
            return
        runs_path = self.results_directory / name / "runs.parquet"
        aggregation_time = runs_path.stat().st_mtime if runs_path.exists() else 0
        for file in self._resolve_output_paths(self.targets.list_job_output_paths(name)):
            if is_corrupt_parquet(file, aggregation_time):
                yield file
        for file in self._resolve_output_paths(self.targets.list_final_output_paths(name)):
            if file.suffix == ".parquet" and is_corrupt_parquet(file, math.inf):
                yield file

    def _warn_of_version_changes(self, names: list[str], damaged: list[Path]) -> None:
        """Issue one warning for all `names` that were computed with other package versions."""
        changes: dict[str, None] = {}
        affected: dict[str, None] = {}
        for name in names:
            jobs = self.targets.list_job_output_paths(name) if name in self.config.studies else []
            files = [self._find_result_file(name), *self._resolve_output_paths(jobs[:1])]
            file = next(
                (path for path in files if path and path.is_file() and path not in damaged), None
            )
            for package, stored, current in _iter_version_changes(file) if file else ():
                changes[f"{package} {stored} (now {current})"] = affected[name] = None
        if changes:
            self._has_warned_of_versions = True
            self._warn(
                f"The stored results of {', '.join(affected)} were computed with "
                f"{', '.join(changes)}. They are kept, and new jobs may differ from them in the "
                "last digits or by Monte Carlo error. Install those versions, or add --forceall to "
                "recompute everything."
            )


def _get_device_and_inode(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def _iter_version_changes(file: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (package, stored version, current version) where result `file`'s version differs."""
    try:
        metadata = store.open_result_file_with_metadata(file)[1]
    except InputError, OSError, pa.ArrowException:
        return  # the step that reads the file reports the error
    for record in metadata.get("jobs", [metadata]):
        for package in NUMERICAL_PACKAGES:
            if (stored := record["versions"][package]) != (
                current := store.get_versions_and_cpu_features()[package]
            ):
                yield package, stored, current
