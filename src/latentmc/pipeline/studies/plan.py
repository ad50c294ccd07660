"""Split a study into jobs, reusing the job files that its results directory already has.

A job's name has a label, a replicate range, and a hash of all other inputs, as in
n-50_algorithm-auto_r100-499_5f0c3e9d1b7a2c48. Increasing `replicates` therefore adds jobs and
renames none.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from latentmc.estimators.base import Cost
from latentmc.pipeline.storage.source_hash import compute_source_hash, hash_file_if_exists
from latentmc.pipeline.studies.checks import CellCosts, validate_study_and_estimate_costs
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.grids import LocatedDesign, iter_study_designs
from latentmc.pipeline.studies.scenario import compute_json_hash, to_canonical_json
from latentmc.pipeline.studies.settings import GRID_AXES, GridAxis, Study
from latentmc.pipeline.studies.timeout import resolve_timeout
from latentmc.settings.errors import InputError
from latentmc.status import Status
lazy from latentmc.pipeline.storage import store  # planning does not need PyArrow

JOB_MODULE = "latentmc.pipeline.studies.job"
# Format 1 job names have no `last`. Plans never use them, but `latentmc clean` removes them.
JOB_NAME_REGEX = r"(?P<label>[^/]+)_r(?P<first>\d+)(-(?P<last>\d+))?_(?P<key>[0-9a-f]{16})"
# A subdirectory of a study, with an empty file for each job that is not yet aggregated.
PENDING_JOBS_DIRECTORY = ".waiting"
TARGET_JOB_SECONDS = 600
MAX_JOB_ROW_COUNT = 400_000
MAX_JOB_COUNT = 100_000


def hash_design_source_and_files(design: Design) -> str:
    """Return a hash of the source that `design` runs and of the user files that it reads."""
    return compute_json_hash(
        [
            compute_source_hash([JOB_MODULE], design),
            *map(hash_file_if_exists, design.list_input_files()),
        ]
    )


def compute_job_hash(design: Design, settings: Mapping[str, Any]) -> str:
    """Hash the inputs of `design` and its canonical `settings`, except the replicate range."""
    cell_settings = {
        key: value
        for key, value in settings.items()
        if key not in ("first_replicate", "replicates")
    }
    return compute_json_hash([cell_settings, hash_design_source_and_files(design)])[:16]


@dataclass(frozen=True)
class CellGroup:
    """Cells that are computed in the same jobs."""

    design: Design
    label: str
    settings: dict[str, Any]  # the design's canonical dict
    cell_indices: list[tuple[int, ...]]  # per cell: the indices of design, n, s, phi, algorithm
    replicate_cost: Cost  # of one replicate of all the cells
    batch_size: int

    @cached_property
    def job_hash(self) -> str:
        return compute_job_hash(self.design, self.settings)

    def iter_jobs(self, finished: Mapping[int, int]) -> Iterator[Job]:
        """Yield jobs that cover all replicates, reusing the `finished` ones.

        `finished` maps a job's first replicate to its replicate count. A new job ends where a
        finished job begins, so the plan does not change during a run. The last job may have more
        replicates than the design requests.
        """
        first, total = 0, self.design.replicates
        while first < total:
            if not (count := finished.get(first, 0)):
                count = (
                    min(
                        first + self.batch_size,
                        total,
                        *(start for start in finished if start > first),
                    )
                    - first
                )
            yield Job(self, first, count)
            first += count


@dataclass(frozen=True)
class Job:
    """A range of consecutive replicates of a cell group."""

    cell_group: CellGroup
    first_replicate: int
    replicate_count: int

    @property
    def name(self) -> str:
        last = self.first_replicate + self.replicate_count - 1
        return f"{self.cell_group.label}_r{self.first_replicate}-{last}_{self.cell_group.job_hash}"

    @property
    def design(self) -> Design:
        return self.cell_group.design.replace_fields(
            first_replicate=self.first_replicate, replicates=self.replicate_count
        )

    @property
    def settings_json(self) -> str:
        """The job's design as canonical JSON."""
        replicate_range = {
            "first_replicate": self.first_replicate,
            "replicates": self.replicate_count,
        }
        return to_canonical_json(self.cell_group.settings | replicate_range)

    def compute_requested_megabytes(self, attempt: int) -> int:
        """Return the memory to request on `attempt` (from 1), including Snakemake's process."""
        return math.ceil(1000 + 2 * self.cell_group.replicate_cost.megabytes) * 2 ** (attempt - 1)

    def compute_requested_minutes(self, attempt: int) -> int:
        """Return the run time to request on `attempt` (from 1). Each retry adds one timeout."""
        seconds = self.cell_group.replicate_cost.seconds
        planned_minutes = math.ceil(5 + 3 * seconds * self.replicate_count / 60) * 2 ** (
            attempt - 1
        )
        timeout = resolve_timeout(self.cell_group.design.time_limit, seconds)
        return planned_minutes + (attempt - 1) * math.ceil(timeout / 60)

    def get_output_path(self, directory: Path) -> Path:
        return directory / "jobs" / f"{self.name}.parquet"


class UpstreamFit(NamedTuple):
    """A fit that a study takes its truth from. It may not have run yet."""

    input_hash: str
    parameter_values: Mapping[str, float]  # the estimates, or placeholders before the fit has run


def read_fit_estimates_or_raise(directory: Path) -> dict[str, float]:
    """Return the estimates of the fit in `directory`; raise `InputError` if it is not reliable."""
    rows = store.open_result_file_with_metadata(directory / "fit.parquet")[0].read().to_pylist()
    if not Status(rows[0]["status"]).is_reliable:
        raise InputError(
            f"the fit {directory.name} has status {rows[0]['status']}, so `truth` cannot use it: "
            f"{rows[0]['reason']}"
        )
    return {row["parameter"]: row["estimate"] for row in rows}


@dataclass(frozen=True)
class StudyPlan:
    designs: list[Design]  # each with a complete truth
    jobs: list[Job]

    @cached_property
    def _cell_groups(self) -> dict[tuple[str, str], CellGroup]:
        return {
            (job.cell_group.label, job.cell_group.job_hash): job.cell_group for job in self.jobs
        }

    def get_job(self, name: str) -> Job:
        """Reconstruct the job from `name`, which need not be in `jobs`.

        A cluster node plans the study again, and may find a different set of finished jobs.
        """
        match = re.fullmatch(JOB_NAME_REGEX, name)
        group = self._cell_groups.get((match["label"], match["key"])) if match else None
        if not (match and match["last"] and group):
            raise InputError(f"{name} is not a job of the study's current settings and source")
        return Job(group, int(match["first"]), int(match["last"]) + 1 - int(match["first"]))


def plan_study(
    study: Study, seed: int, path: str, directory: Path | None = None,
    fits: Mapping[str, UpstreamFit] = {}, *, validate: bool = True,
) -> StudyPlan:  # fmt: skip
    """Return the designs and jobs of `study`, reusing the finished jobs in `directory`.

    `path` is the study's config path, for error messages. Without `validate`, the study is not
    checked and its costs are not estimated.
    """
    scenarios = list(
        iter_study_designs(study, seed, path, {name: fit.input_hash for name, fit in fits.items()})
    )
    completed = [
        entry._replace(
            design=entry.design.with_missing_truth_filled(fits[fit.name].parameter_values)
        )
        if (fit := entry.design.truth_from)
        else entry
        for entry in scenarios
    ]
    costs = (
        validate_study_and_estimate_costs(study, completed) if validate else [None] * len(completed)
    )
    finished = _find_finished_replicate_ranges(directory)
    jobs: list[Job] = []
    for index, grid_design in enumerate(scenarios):
        parameter_count = len(completed[index].design.parameter_names) if validate else 1
        for group in _iter_cell_groups(grid_design, index, costs[index], parameter_count):
            group_jobs = group.iter_jobs(finished[group.label, group.job_hash])
            jobs += itertools.islice(group_jobs, MAX_JOB_COUNT + 1)
            if len(jobs) > MAX_JOB_COUNT:
                raise InputError(
                    f"{grid_design.grid_path}: requires over {MAX_JOB_COUNT:,} jobs; "
                    "shorten `jobs_by` or increase `batch`"
                )
    return StudyPlan([grid_design.design for grid_design in completed], jobs)


def _find_finished_replicate_ranges(
    directory: Path | None,
) -> dict[tuple[str, str], dict[int, int]]:
    """Return {(label, hash): {first replicate: replicate count}} for the existing job files."""
    finished: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for file in directory.glob("jobs/*.parquet") if directory else ():
        if (match := re.fullmatch(JOB_NAME_REGEX, file.stem)) and match["last"]:
            counts, first = finished[match["label"], match["key"]], int(match["first"])
            counts[first] = max(counts.get(first, 0), int(match["last"]) + 1 - first)
    return finished


def _estimate_replicate_cost(design: Design, cell_costs: list[Cost], parameter_count: int) -> Cost:
    """Sum `cell_costs` and approximate times for random starts, fresh-data MLEs and intervals."""
    extra_fit_count = sum(start.is_replicate_specific for start in design.phi)
    extra_fit_count += design.data == "fresh" and design.reference != "none"
    seconds = extra_fit_count * sum(5e-3 + 5e-7 * n * parameter_count**2 for n in design.n)
    seconds += design.intervals * parameter_count * sum(cost.seconds for cost in cell_costs)
    return Cost(
        seconds + sum(cost.seconds for cost in cell_costs),
        max(cost.megabytes for cost in cell_costs),
    )


def _iter_cell_groups(
    grid_design: LocatedDesign, design_index: int, costs: CellCosts | None, parameter_count: int
) -> Iterator[CellGroup]:
    """Yield the cell groups of one design, split along the axes in `jobs_by`.

    Aggregation adds the scenario axis labels, so a job's hash does not depend on `axes`.
    """
    design = grid_design.design.replace_fields(axes=(), depends=())

    def split_axis(axis: GridAxis) -> list[range]:
        size = len(getattr(design, axis))
        return (
            [range(i, i + 1) for i in range(size)] if axis in grid_design.jobs_by else [range(size)]
        )

    labels = grid_design.design.scenario_labels
    scenario_parts = [
        f"{axis.partition('.')[2]}-{labels[axis]}" for axis in sorted(grid_design.grid.varied)
    ]
    full_settings, depends = design.to_canonical_dict(), grid_design.design.depends
    has_user_code = bool(depends) and _has_user_code(design)
    for index_ranges in itertools.product(*map(split_axis, GRID_AXES)):
        slices = {
            axis: slice(indices.start, indices.stop)
            for axis, indices in zip(GRID_AXES, index_ranges, strict=True)
        }
        axes = {axis: getattr(design, axis)[part] for axis, part in slices.items()}
        subdesign = design.replace_fields(**axes)
        settings = full_settings | {
            axis: full_settings[axis][part] for axis, part in slices.items()
        }
        if depends and (not has_user_code or _has_user_code(subdesign)):
            subdesign = subdesign.replace_fields(depends=depends)
            settings["depends"] = list(depends)
        cell_indices = list(itertools.product([design_index], *index_ranges))
        cost, batch_size = Cost(0, 0), design.replicates
        if costs:
            cost = _estimate_replicate_cost(
                subdesign, [costs[i, j, k] for _, i, j, _, k in cell_indices], parameter_count
            )
            row_limit = MAX_JOB_ROW_COUNT / len(cell_indices) / parameter_count
            batch_size = max(1, int(min(TARGET_JOB_SECONDS / cost.seconds, row_limit)))
        axis_parts = [
            f"{axis}-{axes[axis][0]}"
            for axis in GRID_AXES
            if axis in grid_design.jobs_by and axis in grid_design.grid.non_default_axes
        ]
        label = (
            re.sub(r"[^A-Za-z0-9._+-]+", "", "_".join([*scenario_parts, *axis_parts]))[:100]
            or "all"
        )
        yield CellGroup(
            subdesign, label, settings, cell_indices, cost, grid_design.batch_size or batch_size
        )


def _has_user_code(design: Design) -> bool:
    """Return whether `design` runs user code, which alone can read a file under `depends`."""
    return any(component.is_user_defined for component in design.iter_components())
