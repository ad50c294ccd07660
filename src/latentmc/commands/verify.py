"""`latentmc verify`: recompute stored results from the settings stored with them."""

import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from latentmc.estimators.base import Fit
from latentmc.fits.fitting import fit_from_settings
from latentmc.fits.settings import FitSettings
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.pipeline import fit_job
from latentmc.pipeline.storage import store
from latentmc.pipeline.studies.aggregate import hash_study_source_and_files
from latentmc.pipeline.studies.design import Cell, Design
from latentmc.pipeline.studies.job import run_design
from latentmc.pipeline.studies.replicates import CellRunner
from latentmc.settings.errors import InputError
from latentmc.settings.plugins import CodeNotAllowedError, allow_user_code_in_context
from latentmc.status import Status

RELATIVE_TOLERANCE = 1e-4  # of a value, or of its standard error if that is larger
# Format 1 rows come from other steps of `auto`, which is also the reference for most other fits.
# They need only agree within this many Monte Carlo errors, plus the tolerance of `auto`.
MAX_DIFFERENCE_IN_MCSE = 4
SE_RELATIVE_TOLERANCE = 0.15  # a standard error has its own Monte Carlo error
MAX_PRINTED_DIFFERENCES = 10
Metadata = dict[str, Any]


def main(directory: str, sample: int, all_rows: bool, run_code: bool) -> int:
    if sample < 1:
        raise InputError("--sample must be at least 1")
    root = Path(directory)
    files = sorted(
        file for name in VERIFIERS for file in [*root.glob(name), *root.glob(f"*/{name}")]
    )
    if not files:
        raise InputError(f"{directory} contains no runs.parquet and no fit.parquet")
    failed = False
    for path in files:
        try:
            summary, differences = _verify_result_file(
                path, math.inf if all_rows else sample, run_code
            )
        except (OSError, pa.ArrowException, InputError) as error:
            summary, differences = "cannot be read: DIFFERS", [str(error)]
        print(f"{path}: {summary}", flush=True)
        for difference in differences[:MAX_PRINTED_DIFFERENCES]:
            print(f"  {difference}")
        if len(differences) > MAX_PRINTED_DIFFERENCES:
            print(f"  and {len(differences) - MAX_PRINTED_DIFFERENCES} more")
        failed |= bool(differences)
    return int(failed)


def _verify_result_file(path: Path, sample_size: float, run_code: bool) -> tuple[str, list[str]]:
    """Return a summary and the differences for `path`. Checksums cover the rows not recomputed."""
    file, metadata = store.open_result_file_with_metadata(path)
    checksum_errors = list(store.iter_checksum_errors(file, metadata))
    try:
        with allow_user_code_in_context(run_code):
            summary, differences = VERIFIERS[path.name](file, metadata, sample_size)
    except CodeNotAllowedError:
        checksums = "DIFFERS from its checksums" if checksum_errors else "agrees with its checksums"
        reason = store.format_untrusted_code_message(metadata)
        return f"{checksums}, and is NOT RECOMPUTED: {reason}", checksum_errors
    differences = checksum_errors + differences
    return f"{summary}: {'DIFFERS' if differences else 'reproduced'}", differences


class _Format1Runner(CellRunner):
    """A runner for format 1, where EM's `mcse` is its distance from the reference MLE.

    In that format MCML on a normal mixture also uses direct draws.
    """

    def __init__(self, design: Design, cell: Cell) -> None:
        super().__init__(design, cell)
        if (design.model.name, cell.algorithm.name) == ("normal_mixture", "mcml"):
            direct = cell.algorithm.model_copy(update={"sample": "direct"})
            self.cell = cell._replace(algorithm=direct)

    def with_algorithm_mc_covariance(self, fit: Fit) -> Fit:
        return fit


def recompute_study_and_list_differences(
    file: pq.ParquetFile, metadata: Metadata, sample_size: float
) -> tuple[str, list[str]]:
    """Recompute up to `sample_size` random fits of `file`. Return a summary and the differences."""
    designs = [Design.model_validate(design) for design in metadata["designs"]]
    same_source = metadata.get("inputs") == hash_study_source_and_files(designs)
    versions = (job["versions"] for job in metadata["jobs"])
    comparator = _RowComparator(file, metadata, same_source, versions)
    fit_count = sum(design.replicates * len(list(design.iter_cells())) for design in designs)
    fit_indices = (
        range(fit_count)
        if sample_size >= fit_count
        else sorted(random.sample(range(fit_count), int(sample_size)))
    )
    runner = _Format1Runner if metadata["format_version"] == 1 else CellRunner
    for first_row, design in _iter_row_offsets_and_replicate_designs(designs, fit_indices):
        (rows,) = run_design(design, runner)
        comparator.record_row_differences(rows.to_arrow_table(), first_row)
    return (
        f"{len(fit_indices):,} of {fit_count:,} fits recomputed {comparator}",
        comparator.differences,
    )


def recompute_fit_and_list_differences(
    file: pq.ParquetFile, metadata: Metadata, sample_size: float
) -> tuple[str, list[str]]:
    """Refit the data of `file`, ignoring `sample_size`. Return a summary and the differences."""
    settings = FitSettings.model_validate(metadata["settings"])
    provenance = fit_job.build_fit_provenance(metadata["data"], settings)
    if provenance["data_sha256"] != metadata["data_sha256"]:
        return "not recomputed", [f"{metadata['data']} has changed since it was fitted"]
    same_source = provenance["source"] == metadata["source"]
    comparator = _RowComparator(file, metadata, same_source, [metadata.get("versions")])
    comparator.record_row_differences(
        fit_job.build_fit_table(fit_from_settings(metadata["data"], settings))
    )
    return f"recomputed {comparator}", comparator.differences


VERIFIERS = {
    "runs.parquet": recompute_study_and_list_differences,
    "fit.parquet": recompute_fit_and_list_differences,
}


class _RowComparator:
    """A comparison of stored and recomputed rows, exact if source and versions are unchanged."""

    def __init__(
        self,
        file: pq.ParquetFile,
        metadata: Metadata,
        same_source: bool,
        stored_versions: Iterable[Any],
    ) -> None:
        self.stored_rows, self.has_same_source = _SequentialRowReader(file), same_source
        self.requires_exact_match = same_source and all(
            versions == store.get_versions_and_cpu_features() for versions in stored_versions
        )
        self.is_format1 = metadata["format_version"] == 1
        self.approximate_match_count = 0
        self.differences: list[str] = []

    def record_row_differences(self, table: pa.Table, first_row: int = 0) -> None:
        """Add to `differences` how `table` differs from the stored rows from `first_row` on."""
        tolerance = 0 if self.requires_exact_match else RELATIVE_TOLERANCE
        for row, recomputed in enumerate(table.to_pylist(), first_row):
            if not self.has_same_source:  # the wording of `reason` can change with the source
                recomputed.pop("reason", None)
            stored = self.stored_rows[row]
            differences = list(_iter_column_difference_messages(row, stored, recomputed, tolerance))
            if differences and self.is_format1 and _is_statistically_equivalent(stored, recomputed):
                self.approximate_match_count += 1
            else:
                self.differences += differences

    def __str__(self) -> str:
        if self.requires_exact_match:
            return "bit for bit"
        changed = "another CPU type or other versions" if self.has_same_source else "changed source"
        count = self.approximate_match_count
        note = f" ({count:,} rows only to their Monte Carlo error)" if count else ""
        return f"to {RELATIVE_TOLERANCE:g}{note}, on {changed}"


def _is_statistically_equivalent(stored: dict[str, Any], recomputed: dict[str, Any]) -> bool:
    """Return whether the rows `stored` and `recomputed` agree up to Monte Carlo error."""
    if stored["estimate"] is None or recomputed["estimate"] is None:
        return False
    if Status(stored["status"]).is_reliable and not Status(recomputed["status"]).is_reliable:
        return False
    if (
        stored["se"]
        and recomputed["se"]
        and abs(stored["se"] / recomputed["se"] - 1) > SE_RELATIVE_TOLERANCE
    ):
        return False
    if (
        abs((stored.get("loglik") or 0) - (recomputed.get("loglik") or 0))
        > TOLERANCES.significant_loglik_difference
    ):
        return False
    error = math.hypot(stored["mcse"] or 0, recomputed["mcse"] or 0)
    tolerance = MAX_DIFFERENCE_IN_MCSE * error + TOLERANCES.reference_draws * (
        recomputed["se"] or 0
    )
    return bool(abs(stored["estimate"] - recomputed["estimate"]) <= tolerance)


def _iter_row_offsets_and_replicate_designs(
    designs: list[Design], fit_indices: Iterable[int]
) -> Iterator[tuple[int, Design]]:
    """Yield the first row index and a one-replicate design for each of `fit_indices`.

    Fits are numbered in the order of the file, and `fit_indices` must ascend.
    """
    remaining, fit_offset, row_offset = iter(fit_indices), 0, 0
    fit_index = next(remaining, math.inf)
    for design in designs:
        parameter_count = len(design.parameter_names)
        for cell in design.iter_cells():
            while fit_index < fit_offset + design.replicates:
                replicate = int(fit_index - fit_offset)
                yield (
                    row_offset + replicate * parameter_count,
                    design.restrict_to_replicate(cell, replicate),
                )
                fit_index = next(remaining, math.inf)
            fit_offset, row_offset = (
                fit_offset + design.replicates,
                row_offset + design.replicates * parameter_count,
            )


class _SequentialRowReader:
    """A reader of Parquet rows by ascending index, which holds one batch in memory."""

    def __init__(self, file: pq.ParquetFile) -> None:
        self.batches, self.batch_offset = file.iter_batches(), 0
        self.batch: Any = []

    def __getitem__(self, row: int) -> dict[str, Any]:
        while row >= self.batch_offset + len(self.batch):
            self.batch_offset += len(self.batch)
            self.batch = next(self.batches, [])
            if not len(self.batch):
                raise InputError(f"row {row} is missing")
        return self.batch.slice(row - self.batch_offset, 1).to_pylist()[0]


def _iter_column_difference_messages(
    row: int, stored: dict[str, Any], recomputed: dict[str, Any], tolerance: float
) -> Iterator[str]:
    for name, value in recomputed.items():
        stored_value = stored.get(name)
        if isinstance(value, float) and isinstance(stored_value, float):
            scale = recomputed["se"] or recomputed.get("mle_se") or 1.0
            same = math.isclose(stored_value, value, rel_tol=tolerance, abs_tol=tolerance * scale)
        else:
            same = stored_value == value
        if not same:
            yield f"row {row}, {name}: stored {stored_value!r}, recomputed {value!r}"
