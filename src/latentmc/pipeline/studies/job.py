"""The rule `estimate`: run one job of a study, and write its rows to one Parquet file."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd  # needed only by jobs with an external estimator

from latentmc.pipeline.storage import store
from latentmc.pipeline.storage.source_hash import compute_source_hash
from latentmc.pipeline.studies.design import Cell, Design
from latentmc.pipeline.studies.external import ExternalEstimator, ExternalTask
from latentmc.pipeline.studies.external_result import ExternalResult
from latentmc.pipeline.studies.plan import (
    JOB_MODULE,
    PENDING_JOBS_DIRECTORY,
    compute_job_hash,
    read_fit_estimates_or_raise,
)
from latentmc.pipeline.studies.replicates import (
    CellRunner,
    ExternalCellRunner,
    ReplicateResult,
    SimulatedDataSet,
    format_failure_reason,
)
from latentmc.pipeline.studies.timeout import install_alarm_handler
from latentmc.progress import (
    ThrottledHandler,
    attach_handlers_and_set_info_level,
    log_job_progress,
    measure_cpu_time,
)
from latentmc.status import Status

PROGRESS_INTERVAL_SECONDS = 15
PARAMETER_COLUMNS = ("estimate", "se", "mcse", "mle", "mle_se", "start", "lower", "upper", "p_lr")


class CellResults:
    """The rows of one cell, accumulated one replicate at a time."""

    def __init__(self, design: Design, cell: Cell) -> None:
        self.design, self.cell = design, cell
        self.parameter_values = np.full(
            (design.replicates, len(PARAMETER_COLUMNS), len(design.parameter_names)), np.nan
        )
        self.fit_diagnostics: list[tuple[Any, ...]] = []
        self.statuses: list[tuple[Status, str]] = []  # (status, reason) of each row
        self.total_seconds = 0.0
        self.fit_seconds: list[float] = []
        self.reference_methods: set[str] = set()

    def add_replicate(self, result: ReplicateResult, seconds: float) -> None:
        """Append `result`, which took `seconds` of this process's CPU time."""
        fit, iterations = result.fit, max(0, len(result.fit.trace) - 1)
        vectors = (*result.estimates, *result.mle[:2], result.start, *result.profile)
        self.parameter_values[len(self.fit_diagnostics), : len(vectors)] = vectors
        self.fit_diagnostics.append((fit.draws, iterations, fit.ess, fit.sampler))
        self.statuses += result.external_statuses or [(fit.status, fit.reason)] * len(
            self.design.parameter_names
        )
        # `seconds` excludes the CPU time of an external estimator's process.
        self.total_seconds += seconds + (result.seconds if result.external_statuses else 0)
        self.fit_seconds.append(result.seconds)

    def to_arrow_table(self) -> pa.Table:
        design, names = self.design, self.design.parameter_names
        count = design.replicates
        columns: dict[str, Any] = {
            key: [label] * (count * len(names))
            for key, label in design.get_cell_labels(self.cell).items()
        }
        columns["replicate"] = np.repeat(design.first_replicate + np.arange(count), len(names))
        columns["parameter"] = list(names) * count
        columns["truth"] = np.tile(design.estimand_values, count)
        for index, key in enumerate(PARAMETER_COLUMNS):
            columns[key] = self.parameter_values[:, index].ravel()
        for index, key in enumerate(("draws", "iterations", "ess", "sampler")):
            columns[key] = [row[index] for row in self.fit_diagnostics for _ in names]
        columns["status"], columns["reason"] = zip(*self.statuses, strict=True)
        return store.build_arrow_table(columns, store.RUNS_SCHEMA)


def _iter_data_sets(design: Design, n: int) -> Iterator[tuple[int, SimulatedDataSet]]:
    """Yield (replicate, data set) pairs of size `n`, and log the progress."""
    fixed, first = SimulatedDataSet(design, n, 0), design.first_replicate
    for done_count, replicate in enumerate(range(first, first + design.replicates)):
        log_job_progress("n = %d: %d of %d replicates", n, done_count, design.replicates)
        yield replicate, fixed if design.data == "fixed" else SimulatedDataSet(design, n, replicate)


def _run_external_estimator(
    design: Design, n: int, estimator: ExternalEstimator
) -> dict[int, ExternalResult]:
    """Return the result of `estimator` by replicate, for the data sets of size `n`.

    An external estimator takes no budget or start, so all its cells of size `n` use these results.
    """
    results: dict[int, ExternalResult] = {}

    def iter_dataframes() -> Iterator[tuple[int, pd.DataFrame]]:
        for replicate, data_set in _iter_data_sets(design, n):
            try:
                yield replicate, data_set.to_dataframe()
            except ValueError as error:
                results[replicate] = ExternalResult.from_failure(
                    design.parameter_names, format_failure_reason(error)
                )

    stream = design.build_scenario(n).create_random_stream("outside", estimator.name)
    results.update(
        estimator.iter_results(
            ExternalTask(iter_dataframes(), design.parameter_names, design.time_limit, stream)
        )
    )
    return results


def run_external_and_build_cell_runners(
    design: Design, n: int, runner_class: type[CellRunner] = CellRunner
) -> list[CellRunner | ExternalCellRunner]:
    """Return a runner for each cell of size `n`. External estimators are run here, in advance."""
    external_results = {
        str(estimator): _run_external_estimator(design, n, estimator)
        for estimator in design.algorithm
        if isinstance(estimator, ExternalEstimator)
    }
    return [
        ExternalCellRunner(external_results[name])
        if (name := str(cell.algorithm)) in external_results
        else runner_class(design, cell)
        for cell in design.iter_cells()
        if cell.n == n
    ]


@install_alarm_handler()
def run_design(design: Design, runner_class: type[CellRunner] = CellRunner) -> list[CellResults]:
    """Run every replicate of every cell of `design`. Cells of equal n use the same data sets."""
    results = [CellResults(design, cell) for cell in design.iter_cells()]
    for n in design.n:
        results_at_n = (result for result in results if result.cell.n == n)
        cells = list(
            zip(
                results_at_n,
                run_external_and_build_cell_runners(design, n, runner_class),
                strict=True,
            )
        )
        for replicate, data_set in _iter_data_sets(design, n):
            for result, runner in cells:
                with measure_cpu_time() as stopwatch:
                    result.add_replicate(runner(data_set, replicate), stopwatch.elapsed_cpu_seconds)
                result.reference_methods.add(data_set.reference_method)
    return results


def _print_cells_failing_every_replicate(results: list[CellResults], study_name: str) -> None:
    """Print the most common reason for each cell in which a parameter failed in all replicates.

    The job itself succeeds, so a cause such as a missing R package would otherwise appear only in
    the table.
    """
    for result in results:
        names = result.design.parameter_names
        statuses = {name: result.statuses[index :: len(names)] for index, name in enumerate(names)}
        failed = [
            name for name in names if {entry[0] for entry in statuses[name]} == {Status.FAILED}
        ]
        if failed:
            ((reason, _),) = Counter(reason for _, reason in statuses[failed[0]]).most_common(1)
            subject = "fit" if len(failed) == len(names) else f"estimate of {', '.join(failed)}"
            cell = f"{result.cell.algorithm} at n = {result.cell.n}"
            print(f"{study_name}: every {subject} by {cell} failed: {reason}")


def run_job_and_write_rows(output_path: str, settings_json: str) -> None:
    """Run the design in `settings_json`, and write its rows to `output_path`."""
    design, file = Design.model_validate_json(settings_json), Path(output_path)
    if not file.stem.endswith(compute_job_hash(design, json.loads(settings_json))):
        sys.exit("The source changed after this job was planned. Run the workflow again.")
    directory = file.parents[1]
    if fit := design.truth_from:
        design = design.with_missing_truth_filled(
            read_fit_estimates_or_raise(directory.with_name(fit.name))
        )
    log_prefix = f"{directory.name}, {file.stem.rpartition('_')[0]}: "
    console, log = (
        ThrottledHandler(PROGRESS_INTERVAL_SECONDS, stream, log_prefix)
        for stream in (sys.stdout, sys.stderr)
    )
    with attach_handlers_and_set_info_level("latentmc.job", console, log):
        results = run_design(design)
    _print_cells_failing_every_replicate(results, directory.name)
    metadata = {
        "design": design.to_canonical_dict(),
        "source": compute_source_hash([JOB_MODULE], design),
        "seconds": [
            [result.total_seconds, float(np.median(result.fit_seconds))] for result in results
        ],
        "references": [sorted(result.reference_methods - {""}) for result in results],
    }
    (directory / PENDING_JOBS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    (directory / PENDING_JOBS_DIRECTORY / file.stem).touch()
    store.write_result_file(
        file, store.RUNS_SCHEMA, (result.to_arrow_table() for result in results), metadata
    )
