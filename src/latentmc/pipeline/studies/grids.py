"""Expansion of a study's grids into designs, one per combination of scenario axis values."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from latentmc.models import MODELS
from latentmc.models.base import Model
from latentmc.pipeline.studies.axes import NUMBER_ADAPTER
from latentmc.pipeline.studies.design import Design, TruthSource
from latentmc.pipeline.studies.settings import (
    GRID_AXES,
    MODEL_KEYS,
    GridAxis,
    SharedSettings,
    Study,
    StudyGrid,
)
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.settings.options import convert_validation_error

MAX_SCENARIO_COUNT = 20_000  # per grid


class LocatedDesign(NamedTuple):
    """A design, its settings for the split into jobs, and its location in the config."""

    design: Design
    jobs_by: tuple[GridAxis, ...]
    batch_size: int | None
    grid: StudyGrid
    grid_path: str
    study_path: str

    def get_config_path(self, key: str) -> str:
        """Return the config path of `key`: in the grid if it is set there, else in the study."""
        return f"{self.study_path if getattr(self.grid, key) is None else self.grid_path}.{key}"


def iter_study_designs(
    study: Study, seed: int, path: str, fit_hashes: Mapping[str, str]
) -> Iterator[LocatedDesign]:
    """Yield the design of each scenario of `study`, whose config path is `path`.

    `fit_hashes` has the input hash of each fit that `study` takes its truth from.
    """
    for index, grid in enumerate(study.grid):
        grid_path = f"{path}.grid" + (f"[{index}]" if len(study.grid) > 1 else "")
        values = _resolve_shared_settings(study, grid, path)
        jobs_by, batch, truth = values.pop("jobs_by"), values.pop("batch"), dict(values["truth"])
        if fit := truth.pop("from", None):
            values["truth_from"] = TruthSource(name=fit, key=fit_hashes[fit])
        values |= {axis: getattr(grid, axis) for axis in GRID_AXES} | {"truth": truth}
        base = Design(seed=seed, depends=study.depends, axes=tuple(study.scenario_axes), **values)
        for design in _iter_scenario_designs(base, grid.varied, grid_path):
            yield LocatedDesign(design, jobs_by, batch, grid, grid_path, path)


def _resolve_shared_settings(study: Study, grid: StudyGrid, path: str) -> dict[str, Any]:
    """Return each `SharedSettings` field from `grid`, else from `study`, else its default."""
    values: dict[str, Any] = dict.fromkeys(SharedSettings.model_fields) | {
        "data": "fixed",
        "jobs_by": GRID_AXES,
        "intervals": False,
    }
    if any(axis.startswith("truth.") for axis in grid.varied):
        values["truth"] = {}  # the axes may supply every value
    for key, level in itertools.product(SharedSettings.model_fields, (study, grid)):
        if getattr(level, key) is not None:
            values[key] = getattr(level, key)
    for key in ("model", "truth", "replicates"):
        if values[key] is None:
            raise InputError(f"{path}.{key}: is required")
    values["replicates"] *= study.scale
    # The MLE costs as much as a fit, so on fresh data it is computed only if a budget, a start
    # or an output refers to it.
    grid_uses_mle = not all(s.default for s in grid.s) or any(
        phi.origin == "mle" for phi in grid.phi
    )
    requires_mle = values["data"] == "fixed" or grid_uses_mle or study.requires_mle
    values["reference"] = values["reference"] or ("independent" if requires_mle else "none")
    return values


def _iter_scenario_designs(
    base: Design, varied: Mapping[str, tuple[Any, ...]], path: str
) -> Iterator[Design]:
    """Yield a copy of `base` for each combination of values on the axes in `varied`."""
    if (count := math.prod(map(len, varied.values()))) > MAX_SCENARIO_COUNT:
        raise InputError(f"{path}: has {count:,} scenarios; the limit is {MAX_SCENARIO_COUNT:,}")
    axes = {axis: _validate_and_deduplicate_axis(base, axis, varied, path) for axis in varied}
    for combination in itertools.product(*axes.values()):
        changes: dict[str, dict[str, Any]] = {key: {} for key in ("truth", *MODEL_KEYS)}
        for axis, value in zip(axes, combination, strict=True):
            field, _, key = axis.partition(".")
            changes[field][key] = value
        models = {
            key: _build_model_with_options(base, key, changes[key], path)
            for key in MODEL_KEYS
            if changes[key]
        }
        yield base.replace_fields(truth=base.truth | changes["truth"], **models)


def _validate_and_deduplicate_axis(
    base: Design, axis: str, varied: Mapping[str, tuple[Any, ...]], path: str
) -> list[Any]:
    """Validate and return the distinct values of `axis`. For example, 1e1 equals 10."""
    field, _, key = axis.partition(".")
    if not (values := varied[axis]):
        raise InputError(f"{path}.{axis}: needs at least one value")
    if field != "truth":
        if getattr(base, field) is None:
            raise InputError(f"{path}.{axis}: the study has no `{field}`")
        models = [_build_model_with_options(base, field, {key: value}, path) for value in values]
        if field == "model" and base.generate and key in models[0].simulation_options:
            raise InputError(f"{path}.{axis}: `generate` simulates the data; vary generate.{key}")
        if not varied.keys() & {f"{field}.design", f"{field}.family"} and all(
            key in model.unused_options for model in models
        ):
            raise InputError(f"{path}.{axis}: has no effect on the data of {models[0]}")
        return list(dict(zip(map(repr, models), values, strict=True)).values())
    try:
        return list(dict.fromkeys(map(NUMBER_ADAPTER.validate_python, values)))
    except ValidationError as error:
        raise convert_validation_error(error, path, axis) from None


def _build_model_with_options(
    base: Design, field: str, options: dict[str, Any], path: str
) -> Model:
    """Return the model in `field` of `base`, "model" or "generate", with `options` replaced."""
    model: Model = getattr(base, field)
    try:
        with prefix_input_errors(f"{path}.{field}"):
            return MODELS.build(model.to_canonical_dict() | options)
    except ValidationError as error:
        raise convert_validation_error(error, path, field) from None
