"""A design: one scenario of a grid with all settings resolved, its cells and its data sets."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from latentmc.estimators.base import Algorithm
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.pipeline.studies.axes import (
    AnyBudget,
    AnyEstimator,
    DrawBudget,
    SampleSize,
    StartSpec,
)
from latentmc.pipeline.studies.external import ExternalEstimator
from latentmc.pipeline.studies.scenario import Scenario
from latentmc.pipeline.studies.settings import AnyModel, Estimand, ReferenceMethod
from latentmc.settings.errors import (
    InputError,
    prefix_input_errors,
    suggest_allowed_names,
)
from latentmc.settings.options import FiniteFloat, NonNegativeInt, Options, PositiveInt
lazy from latentmc.data.table import DataTable  # most jobs do without pandas

# A model can reject a simulated data set by chance, for example if its response is constant.
MAX_SIMULATION_ATTEMPTS = 10


class Cell(NamedTuple):
    """One combination of sample size, draw budget, start and estimator."""

    n: int
    s: DrawBudget
    phi: StartSpec
    algorithm: Algorithm | ExternalEstimator


class TruthSource(Options):
    """The fit whose estimates complete a truth. `key` hashes its data, settings and source."""

    name: str
    key: str


class Design(Options):
    """All settings that determine a scenario's rows. A job is a design with fewer cells."""

    seed: NonNegativeInt
    model: AnyModel
    generate: AnyModel | None = None  # the data-generating model, if it differs from `model`
    truth: dict[str, FiniteFloat]
    truth_from: TruthSource | None = None  # cleared by `with_missing_truth_filled`
    targets: dict[str, Estimand] | None = None
    data: Literal["fixed", "fresh"]
    replicates: PositiveInt
    first_replicate: NonNegativeInt = 0
    time_limit: FiniteFloat | None = None
    reference: ReferenceMethod = "independent"
    intervals: bool = False  # whether to compute profile intervals and tests for each fit
    depends: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()  # the study's scenario axes, such as truth.sd; each is a column
    n: tuple[SampleSize, ...]
    s: tuple[AnyBudget, ...]
    phi: tuple[StartSpec, ...]
    algorithm: tuple[AnyEstimator, ...]

    def replace_fields(self, **changes: Any) -> Design:
        """Return an unvalidated copy with `changes` applied and no cached properties."""
        return Design.model_construct(
            **{key: getattr(self, key) for key in _DESIGN_FIELDS} | changes
        )

    def iter_cells(self) -> Iterator[Cell]:
        return map(Cell._make, itertools.product(self.n, self.s, self.phi, self.algorithm))

    def restrict_to_replicate(self, cell: Cell, replicate: int) -> Design:
        """Return the design that consists of `replicate` of `cell` alone."""
        axes = {axis: (value,) for axis, value in cell._asdict().items()}
        return self.replace_fields(**axes, first_replicate=replicate, replicates=1)

    def with_missing_truth_filled(self, estimates: Mapping[str, float]) -> Design:
        """Return a copy whose truth takes its missing parameters from `estimates`."""
        return self.replace_fields(truth={**estimates, **self.truth}, truth_from=None)

    def list_input_files(self) -> list[Path]:
        """Return the user files that the rows depend on, including those under `depends`."""
        return [
            *self.collect_user_source_files(),
            *(Path(file).expanduser() for file in self.depends),
        ]

    def build_scenario(self, n: int) -> Scenario:
        return Scenario(self.seed, self.generate or self.model, self.truth, self.data, n)

    def build_problem(self, data: Any) -> Problem:
        """Return the problem of fitting `model` to `data`, from `Scenario.simulate_data_set`."""
        if self.generate is None:
            return self.model.given(data)
        with prefix_input_errors("the generated data", " "):
            return self.model.read(
                DataTable.from_source(self.generate.to_columns(data), self.model.columns)
            )

    def find_first_valid_index_and_problem(self, n: int) -> tuple[int, Problem]:
        """Return the index and problem of the first data set of size `n` that `model` accepts."""
        scenario, errors = self.build_scenario(n), []
        for replicate in range(MAX_SIMULATION_ATTEMPTS if self.data == "fresh" else 1):
            try:
                return replicate, self.build_problem(scenario.simulate_data_set(replicate))
            except InputError as error:
                errors.append(error)
        raise errors[0]

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        """The names of the fitted parameters. For a formula they depend on the data's columns."""
        return (
            self.find_first_valid_index_and_problem(min(self.n))[1].names
            if self.generate
            else self.model.names
        )

    def to_parameter_vector(
        self, values: Mapping[str, float], default: float | None = None
    ) -> Array:
        return self.model.to_parameter_vector(values, default, self.parameter_names)

    @cached_property
    def estimand_values(self) -> Array:
        """Each fitted parameter's estimand: its target, the truth of the same name, or NaN."""
        if self.generate is None and not self.targets:
            return self.to_parameter_vector(self.truth)
        values = {name: self.truth[name] for name in self.parameter_names if name in self.truth}
        for name, target in (self.targets or {}).items():
            if isinstance(target, str) and target not in self.truth:
                raise InputError(
                    f"'{target}' is not in `truth`; {suggest_allowed_names(target, self.truth)}"
                )
            values[name] = self.truth[target] if isinstance(target, str) else target
        return self.to_parameter_vector(values, math.nan)

    def get_fixed_origin_or_truth(self, start: StartSpec) -> Array:
        """Return the origin of `start`, with the truth substituted for an estimated origin."""
        return (
            self.estimand_values if start.value is None else self.to_parameter_vector(start.value)
        )

    def compute_start_offset(self, start: StartSpec, n: int) -> Array | float:
        """Return offset / n^power for `start`, on the natural scale."""
        raw_offset = start.offset
        offset = (
            self.to_parameter_vector(raw_offset, 0.0)
            if isinstance(raw_offset, dict)
            else raw_offset
        )
        return offset * n**-start.power

    def compute_start_with_truth_as_estimate(self, start: StartSpec, n: int) -> Array:
        """Return `start` on the natural scale, with the truth for an estimated origin."""
        return self.get_fixed_origin_or_truth(start) + self.compute_start_offset(start, n)

    def _get_axis_label(self, axis: str) -> Any:
        """Return the value on `axis` as a number or string, or NaN if the design has none."""
        field, _, key = axis.partition(".")
        value = getattr(self, field)
        if key:
            value = value.get(key) if field == "truth" else getattr(value, key, None)
        if value is None:
            return np.nan
        return value if type(value) in (int, float) else str(value)

    @cached_property
    def scenario_labels(self) -> dict[str, Any]:
        axes = {axis: self._get_axis_label(axis) for axis in self.axes}
        return {"model": str(self.model), "data": self.data, **axes}

    def get_cell_labels(self, cell: Cell) -> dict[str, Any]:
        """Return the values of the columns that identify `cell`, by column name."""
        return self.scenario_labels | {
            "n": cell.n,
            "s": cell.s.compute_draw_count(cell.n),
            "s_rule": str(cell.s),
            "phi": str(cell.phi),
            "algorithm": str(cell.algorithm),
        }


_DESIGN_FIELDS = tuple(Design.model_fields)
