"""Concatenate a study's job files into runs.parquet and timings.parquet.

Rows are ordered by cell in grid order, regardless of the split into jobs. The number of rows in
memory is bounded.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from latentmc.pipeline.storage import store
from latentmc.pipeline.storage.files import is_corrupt_parquet, rename_corrupt_file
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.plan import (
    PENDING_JOBS_DIRECTORY,
    UpstreamFit,
    hash_design_source_and_files,
    plan_study,
    read_fit_estimates_or_raise,
)
from latentmc.pipeline.studies.scenario import compute_json_hash
from latentmc.pipeline.studies.settings import Study

ROW_GROUP_SIZE = 100_000
MAX_CHUNKS_PER_ROW_GROUP = 500
TIMING_COLUMNS = {"replicates": pa.int64(), "seconds": pa.float64(), "median_seconds": pa.float64()}


def hash_study_source_and_files(designs: list[Design]) -> str:
    """Return a hash of all source and user files that the rows of `designs` depend on."""
    return compute_json_hash(sorted(set(map(hash_design_source_and_files, designs))))


def aggregate_job_files(
    study: Study, seed: int, runs_file: Path, timings_file: Path, fit_hashes: Mapping[str, str] = {}
) -> None:
    """Write `runs_file` and `timings_file` from the job files in the sibling directory `jobs`.

    `fit_hashes` has the input hash of each fit that `study` takes its truth from.
    """
    directory = runs_file.parent
    fits = {
        fit: UpstreamFit(key, read_fit_estimates_or_raise(directory.with_name(fit)))
        for fit, key in fit_hashes.items()
    }
    plan = plan_study(study, seed, "study", directory, fits, validate=False)
    axis_fields = store.infer_axis_fields(
        {axis: [d.scenario_labels[axis] for d in plan.designs] for axis in study.scenario_axes}
    )
    schema = store.insert_axis_fields(store.RUNS_SCHEMA, axis_fields)
    # A job file has one row group per cell.
    chunks = [
        (job.cell_group.cell_indices[row_group], cell, job, row_group)
        for job in plan.jobs
        for row_group, cell in enumerate(job.cell_group.design.iter_cells())
    ]
    open_job_file = lru_cache(maxsize=64)(store.open_result_file_with_metadata)
    jobs_by_provenance: dict[str, dict[str, None]] = defaultdict(dict)
    timings: list[list[Any]] = []
    references: dict[tuple[int, ...], set[str]] = defaultdict(set)
    metadata: dict[str, Any] = {
        "seed": seed,
        "study": study.to_canonical_dict(),
        "designs": [design.to_canonical_dict() for design in plan.designs],
        "inputs": hash_study_source_and_files(plan.designs),
    }

    def iter_row_groups() -> Iterator[pa.Table]:
        pending: list[pa.Table] = []
        row_count = 0
        for cell_index, cell, job, row_group in sorted(chunks, key=lambda chunk: chunk[0]):
            try:
                file, job_metadata = open_job_file(path := job.get_output_path(directory))
                table = file.read_row_group(row_group, use_threads=False)
            except OSError, pa.ArrowException:
                if is_corrupt_parquet(path, 0):
                    rename_corrupt_file(path)
                    sys.exit(f"{path} is damaged. Run the workflow again to recompute it.")
                raise
            design = plan.designs[cell_index[0]]
            labels = design.get_cell_labels(cell)
            used = min(job.replicate_count, design.replicates - job.first_replicate)
            table = table.slice(0, len(table) // job.replicate_count * used)
            pending.append(store.insert_axis_columns(table, axis_fields, labels))
            row_count += len(table)
            provenance = json.dumps({key: job_metadata[key] for key in ("source", "versions")})
            jobs_by_provenance[provenance][job.name] = None
            references[cell_index].update(job_metadata["references"][row_group])
            seconds, median = job_metadata["seconds"][row_group]
            timings.append([*labels.values(), used, seconds * used / job.replicate_count, median])
            if row_count >= ROW_GROUP_SIZE or len(pending) >= MAX_CHUNKS_PER_ROW_GROUP:
                yield pa.concat_tables(pending)
                pending, row_count = [], 0
        if pending:
            yield pa.concat_tables(pending)
        metadata["references"] = [" and ".join(sorted(methods)) for methods in references.values()]
        metadata["jobs"] = [
            json.loads(key) | {"names": list(names)} for key, names in jobs_by_provenance.items()
        ]

    store.write_result_file(runs_file, schema, iter_row_groups(), metadata)
    timings_schema = pa.schema(
        [*map(schema.field, store.get_cell_label_columns(schema)), *TIMING_COLUMNS.items()]
    )
    table = store.build_arrow_table(
        dict(zip(timings_schema.names, zip(*timings, strict=True), strict=True)), timings_schema
    )
    store.write_result_file(timings_file, timings_schema, [table], {})
    for job in plan.jobs:
        (directory / PENDING_JOBS_DIRECTORY / job.name).unlink(missing_ok=True)


def aggregate_study_from_json(runs_path: str, timings_path: str, settings_json: str) -> None:
    """Run the rule `aggregate`. `settings_json` has the keys `study`, `seed` and `fits`."""
    parsed = json.loads(settings_json)
    study = Study.model_validate(parsed["study"])
    aggregate_job_files(study, parsed["seed"], Path(runs_path), Path(timings_path), parsed["fits"])
