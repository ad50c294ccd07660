"""Validation of a study before any job: its files, truth, starts and budgets, on one data set."""

import itertools
import math
from collections.abc import Iterable

from latentmc.estimators.base import Algorithm, Cost
from latentmc.models.parameter_space import validate_parameter_name
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.external import ExternalEstimator
from latentmc.pipeline.studies.grids import LocatedDesign
from latentmc.pipeline.studies.replicates import SimulatedDataSet, resolve_draw_budget
from latentmc.pipeline.studies.scenario import to_canonical_json
from latentmc.pipeline.studies.settings import GRID_AXES, MODEL_KEYS, Study
from latentmc.pipeline.studies.timeout import (
    ReplicateTimeout,
    enforce_timeout,
    install_alarm_handler,
    resolve_timeout,
)
from latentmc.settings.errors import InputError, prefix_input_errors

MAX_ROW_COUNT = 10**9
EXTERNAL_ESTIMATOR_MEGABYTES = 500

CellCosts = dict[tuple[int, int, int], Cost]  # keyed by the indices of n, s and algorithm


def validate_study_and_estimate_costs(
    study: Study, scenarios: list[LocatedDesign]
) -> list[CellCosts]:
    """Validate `study`, and return for each scenario the cost of one replicate of each cell.

    Each design in `scenarios` must have a complete truth, including values taken from a fit.
    """
    costs: dict[int, CellCosts] = {}
    row_count = 0
    for grid_design in {_make_key_ignoring_truth(entry): entry for entry in scenarios}.values():
        _validate_files_exist(grid_design)
    # Scenarios that differ only in their truth have equal costs and share a design matrix.
    ordered = sorted(enumerate(scenarios), key=lambda pair: _make_key_ignoring_truth(pair[1]))
    for (path, _), group in itertools.groupby(
        ordered, lambda pair: _make_key_ignoring_truth(pair[1])
    ):
        cell_costs: CellCosts = {}
        for index, grid_design in group:
            design = grid_design.design
            try:
                with install_alarm_handler(), enforce_timeout(resolve_timeout(design.time_limit)):
                    _validate_truth_and_targets(grid_design)
                    cell_count = math.prod(len(getattr(design, axis)) for axis in GRID_AXES)
                    row_count += cell_count * design.replicates * len(design.parameter_names)
                    if row_count > MAX_ROW_COUNT:
                        raise InputError(
                            f"{path}: requires {row_count:,} rows; the limit is {MAX_ROW_COUNT:,}"
                        )
                    if not cell_costs or any(phi.origin != "default" for phi in design.phi):
                        cell_costs = _validate_cells_and_estimate_costs(design, path)
            except ReplicateTimeout as error:
                raise InputError(f"{path}: validation on the first data sets {error}") from None
            costs[index] = cell_costs
    _validate_unique_cell_labels(scenarios)
    _validate_contrasts(study, scenarios)
    return [costs[index] for index in range(len(scenarios))]


def _make_key_ignoring_truth(grid_design: LocatedDesign) -> tuple[str, str]:
    """Return (grid path, models as JSON), which is equal for designs that differ only in truth."""
    models = (getattr(grid_design.design, key) for key in MODEL_KEYS)
    return grid_design.grid_path, to_canonical_json(
        [model and model.to_canonical_dict() for model in models]
    )


def _validate_files_exist(grid_design: LocatedDesign) -> None:
    design = grid_design.design
    components = {
        grid_design.get_config_path(key): getattr(design, key)
        for key in MODEL_KEYS
        if getattr(design, key)
    }
    components |= {
        f"{grid_design.grid_path}.algorithm[{index}]": algorithm
        for index, algorithm in enumerate(design.algorithm)
    }
    files = [
        (path, file)
        for path, component in components.items()
        for file in component.list_user_source_files()
    ]
    files += [(f"{grid_design.study_path}.depends", file) for file in design.list_input_files()]
    for path, file in files:
        if not file.is_file():
            raise InputError(f"{path}: there is no file {file}")


def _validate_truth_and_targets(grid_design: LocatedDesign) -> None:
    """Raise `InputError` if the design's truth or targets are invalid for its models."""
    design = grid_design.design
    scenario = design.build_scenario(min(design.n))
    with prefix_input_errors(
        grid_design.get_config_path("generate" if design.generate else "model")
    ):
        names = scenario.model.names
    axes = {axis: axis.removeprefix("truth.") for axis in grid_design.grid.varied}
    for axis, name in axes.items():
        if axis != name:
            with prefix_input_errors(f"{grid_design.grid_path}.{axis}"):
                validate_parameter_name(name, names)
    axis_values = ", ".join(f"{axis} = {design.scenario_labels[axis]}" for axis in axes)
    with prefix_input_errors(
        grid_design.get_config_path("truth") + (f", at {axis_values}" if axis_values else "")
    ):
        if design.generate:
            scenario.simulate_data_set(0)
        else:
            SimulatedDataSet(design, scenario.n, 0).problem.to_working_allowing_boundary(
                scenario.true_parameter_vector
            )
    with prefix_input_errors(grid_design.get_config_path("model")):
        design.parameter_names  # noqa: B018 - the property validates
    with prefix_input_errors(grid_design.get_config_path("targets")):
        design.estimand_values  # noqa: B018


def _validate_cells_and_estimate_costs(design: Design, path: str) -> CellCosts:
    """Validate each n, start and budget of `design`, and return the cost of each cell.

    `path` is the config key of the grid, for error messages.
    """
    costs: CellCosts = {}
    for i, n in enumerate(design.n):
        with prefix_input_errors(f"{path}.n[{i}]"):
            design.build_scenario(n).model.validate_grouping_columns(
                design.model.grouping_columns, n
            )
            data_set = SimulatedDataSet(
                design, n, design.find_first_valid_index_and_problem(n)[0] if design.generate else 0
            )
            data_set.problem  # noqa: B018 - the property validates
        for k, start in enumerate(design.phi):
            with prefix_input_errors(f"{path}.phi[{k}]"):
                data_set.validate_start(start)
        for j, budget in enumerate(design.s):
            with prefix_input_errors(f"{path}.s[{j}]"):
                s = budget.compute_draw_count(n)
            cell = f"n = {n}" + ("" if budget.default else f", s[{j}] = {budget}")
            for k, algorithm in enumerate(design.algorithm):
                with prefix_input_errors(f"{path}.algorithm[{k}]: {algorithm} at {cell}", " "):
                    costs[i, j, k] = _validate_and_estimate_fit_cost(algorithm, data_set, s)
    return costs


def _validate_and_estimate_fit_cost(
    algorithm: Algorithm | ExternalEstimator, data_set: SimulatedDataSet, s: float
) -> Cost:
    if isinstance(algorithm, ExternalEstimator):
        algorithm.validate_runnable(data_set.to_dataframe())
        return Cost(algorithm.seconds, EXTERNAL_ESTIMATOR_MEGABYTES)
    specialised = algorithm.specialise_for_problem(data_set.problem)
    return specialised.cost(data_set.problem, resolve_draw_budget(specialised, data_set.problem, s))


def _validate_unique_cell_labels(scenarios: Iterable[LocatedDesign]) -> None:
    seen: set[tuple[str, ...]] = set()
    for design, *_, path, _ in scenarios:
        axis_labels = [[str(value) for value in getattr(design, axis)] for axis in GRID_AXES]
        scenario_labels = ([str(label)] for label in design.scenario_labels.values())
        for cell in itertools.product(*scenario_labels, *axis_labels):
            if cell in seen:
                raise InputError(
                    f"{path}: two cells have the labels '{', '.join(cell)}'; "
                    "remove one, or set a distinct `label` on its model, start or algorithm"
                )
            seen.add(cell)


def _validate_contrasts(study: Study, scenarios: list[LocatedDesign]) -> None:
    """Raise `InputError` unless each selector of a required contrast matches exactly one cell."""
    if all(contrast.optional for contrast in study.contrasts):
        return
    cells = [
        design.get_cell_labels(cell) for design, *_ in scenarios for cell in design.iter_cells()
    ]
    for index, claim in enumerate(study.claims):
        if not isinstance(claim, str) and not claim.optional:
            with prefix_input_errors(f"{scenarios[0].study_path}.claims[{index}]"):
                claim.validate_selectors(cells)
