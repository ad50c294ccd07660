"""The file names in a results directory, and the removal of stale tables, figures and reports.

    python -m latentmc.pipeline.output_files reset DIRECTORY CONFIG  before the rows are replaced
    python -m latentmc.pipeline.output_files prune DIRECTORY STEM…   keeps only the listed outputs

The removal is a separate process, so that it takes effect even if the next step fails.
"""

import csv
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from latentmc.pipeline.registry import FIGURE_SUFFIXES, FIGURES, TABLE_SUFFIXES, TABLES

RUNS_CSV = "runs.csv"
# In the directory of a study or fit: the path of the config file that produced its rows.
CONFIG_RECORD_FILENAME = ".config"

# The suffixes of the files that are written together, keyed by their common stem.
STUDY_RESULT_FILES = dict.fromkeys(["runs", "timings"], (".parquet",))
STUDY_OUTPUT_FILES = dict.fromkeys([*TABLES, "claims"], TABLE_SUFFIXES)
STUDY_OUTPUT_FILES |= dict.fromkeys(FIGURES, FIGURE_SUFFIXES) | {RUNS_CSV: ("",)}
FIT_RESULT_FILES = {
    "fit": (".parquet", ".json"),
    "about": TABLE_SUFFIXES,
    "estimates": TABLE_SUFFIXES,
}
FIT_TABLE_STEMS = [
    "trace", "block_ess", "covariance", "effects", "states", "residuals", "predictions",
    "new_predictions",
]  # fmt: skip
FIT_RESULT_FILES |= dict.fromkeys(FIT_TABLE_STEMS, (".parquet", ".csv"))
FIT_FIGURE_FILES = dict.fromkeys(
    ["intervals", "effects", "residuals", "diagnostics"], FIGURE_SUFFIXES
)
SUFFIXES_BY_STEM: dict[str, tuple[str, ...]] = {
    **STUDY_RESULT_FILES,
    **STUDY_OUTPUT_FILES,
    **FIT_RESULT_FILES,
}
SUFFIXES_BY_STEM |= {
    stem: FIT_RESULT_FILES.get(stem, ()) + suffixes for stem, suffixes in FIT_FIGURE_FILES.items()
}
# The names that a custom table or figure cannot have.
RESERVED_STEMS = {*SUFFIXES_BY_STEM, "figures", "tables", "jobs"}


def list_output_paths(directory: Path, stems: Iterable[str]) -> list[Path]:
    return [directory / f"{stem}{suffix}" for stem in stems for suffix in SUFFIXES_BY_STEM[stem]]


def find_custom_output_stems(directory: Path) -> set[str]:
    """Return the stems of the custom tables and figures that have a log in `directory`."""
    return {log.stem for log in directory.glob("logs/*.log")} - RESERVED_STEMS


def find_existing_files(directory: Path, stem: str) -> list[Path]:
    """Return the existing files of `stem`. An unknown stem is a custom table or figure."""
    candidates = (
        directory / f"{stem}{suffix}"
        for suffix in SUFFIXES_BY_STEM.get(stem, TABLE_SUFFIXES + FIGURE_SUFFIXES)
    )
    return [file for file in candidates if file.is_file()]


def get_log_path(directory: Path, stem: str) -> Path:
    """Return the log of the rule that writes the files of `stem`."""
    is_fit_output = stem in SUFFIXES_BY_STEM and stem not in STUDY_OUTPUT_FILES
    return (
        directory
        / "logs"
        / f"{'runs' if stem in STUDY_RESULT_FILES else 'fit' if is_fit_output else stem}.log"
    )


def iter_tracked_outputs(directory: Path, stems: Iterable[str]) -> Iterator[Path]:
    """Yield the existing files of `stems` that latentmc wrote, judged by logs and complete sets.

    A user's file with the name of an output, such as budget.csv or errors.png, is excluded.
    """
    # figures.log covers all figures of a fit, and of a study written by version 0.1.0.
    has_figures_log = (directory / "logs" / "figures.log").exists()
    figure_stems = {*FIT_FIGURE_FILES, *(FIGURES if (directory / "jobs").is_dir() else ())}
    for stem in stems:
        existing = find_existing_files(directory, stem)
        if stem not in SUFFIXES_BY_STEM:  # a user's forest.tex may coexist with the figure forest
            file_sets = (
                [directory / f"{stem}{suffix}" for suffix in suffixes]
                for suffixes in (TABLE_SUFFIXES, FIGURE_SUFFIXES)
            )
            existing = [
                file for files in file_sets if set(files) <= set(existing) for file in files
            ]
        is_complete = stem in SUFFIXES_BY_STEM and len(existing) >= len(
            FIT_FIGURE_FILES.get(stem, SUFFIXES_BY_STEM[stem])
        )
        is_tracked_set = is_complete and (
            SUFFIXES_BY_STEM[stem] == TABLE_SUFFIXES or (has_figures_log and stem in figure_stems)
        )
        if is_tracked_set or get_log_path(directory, stem).exists():
            yield from existing


def read_report_study_and_fit_names(report_path: Path) -> set[str] | None:
    """Return the studies and fits in the report, or None if latentmc did not write the file."""
    head, *sections = report_path.read_bytes().split(b'<h2 id="')
    if b"<title>latentmc report</title>" not in head:
        return None
    return {section[: section.index(b'"')].decode() for section in sections}


def remove_outputs_and_record_config(directory: Path, config_path: str) -> None:
    """Remove all tracked outputs in `directory`, and record `config_path` as its config file."""
    remove_tracked_outputs(directory, SUFFIXES_BY_STEM.keys() | find_custom_output_stems(directory))
    remove_stale_report_files(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / CONFIG_RECORD_FILENAME).write_text(config_path, encoding="utf-8")


def remove_unlisted_outputs(directory: Path, listed_stems: Iterable[str]) -> None:
    """Remove the tracked tables and figures in `directory` that are not in `listed_stems`."""
    if remove_tracked_outputs(
        directory,
        (STUDY_OUTPUT_FILES.keys() | find_custom_output_stems(directory)) - set(listed_stems),
    ):
        remove_stale_report_files(directory)


def remove_stale_report_files(directory: Path) -> None:
    """Remove the report and the combined claims table if they include `directory`'s results."""
    report_path, claims_path = directory.with_name("report.html"), directory.with_name("claims.csv")
    # Either file may not exist, or a concurrent job may have removed it.
    with suppress(FileNotFoundError):
        if directory.name in (read_report_study_and_fit_names(report_path) or ()):
            report_path.unlink()
    with suppress(FileNotFoundError), claims_path.open(encoding="utf-8", errors="replace") as file:
        if any(row.get("study") == directory.name for row in csv.DictReader(file)):
            remove_tracked_outputs(directory.parent, ["claims"])


def remove_tracked_outputs(directory: Path, stems: Collection[str]) -> bool:
    """Remove the tracked files of `stems`, and return whether there were any.

    The logs of a study's tables and figures are removed too, since they mark those names as
    tracked.
    """
    files_by_stem = {
        stem: files for stem in stems if (files := list(iter_tracked_outputs(directory, [stem])))
    }
    logged_stems = STUDY_OUTPUT_FILES.keys() | find_custom_output_stems(directory)
    for stem, files in files_by_stem.items():
        for file in [*files, *([get_log_path(directory, stem)] if stem in logged_stems else [])]:
            file.unlink(missing_ok=True)
    return bool(files_by_stem)


if __name__ == "__main__":
    action, output_directory, *arguments = sys.argv[1:]
    if action == "reset":
        remove_outputs_and_record_config(Path(output_directory), *arguments)
    else:
        remove_unlisted_outputs(Path(output_directory), arguments)
