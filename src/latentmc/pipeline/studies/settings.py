"""The config schema of a study."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from latentmc.models import MODELS
from latentmc.models.base import Model
from latentmc.pipeline.studies.axes import (
    NAMED_NUMBERS_ADAPTER,
    NUMBER_ADAPTER,
    AnyBudget,
    AnyEstimator,
    AxisValues,
    DrawBudget,
    OneOrMany,
    SampleSize,
    StartSpec,
    ensure_sequence,
)
from latentmc.pipeline.studies.contrasts import Contrast
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.options import Options, PositiveFloat, PositiveInt, to_builtin
from latentmc.settings.registry import make_registry_validator

GridAxis = Literal["n", "s", "phi", "algorithm"]
GRID_AXES: tuple[GridAxis, ...] = ("n", "s", "phi", "algorithm")
MODEL_KEYS = ("model", "generate")
SCENARIO_AXES = ("truth.PARAMETER", "model.OPTION", "generate.OPTION")
# The tables and figures that need only the truth, and no reference MLE.
OUTPUTS_WITHOUT_MLE = {
    "summary", "performance", "runs", "errors", "accuracy", "nested_loop", "zipper", "lollipop",
    "wald_and_profile",
}  # fmt: skip

TimeoutSeconds = Annotated[PositiveFloat, Field(le=1e7)]
ReferenceMethod = Literal["independent", "auto", "none"]
AnyModel = Annotated[Model, make_registry_validator(MODELS)]


def _parse_name_or_contrast(value: Any) -> str | Contrast:
    return Contrast.model_validate(value) if isinstance(value, Mapping | Contrast) else str(value)


def _parse_true_values_and_fit_name(truth: Any) -> dict[str, Any]:
    """Validate true values by name. An optional `from` names a fit that supplies the others."""
    if not isinstance(truth, Mapping) or "from" not in truth:
        return NAMED_NUMBERS_ADAPTER.validate_python(truth)
    values = NAMED_NUMBERS_ADAPTER.validate_python(
        {key: value for key, value in truth.items() if key != "from"}
    )
    return {"from": str(truth["from"]), **values}


def _parse_name_or_number(value: Any) -> str | float:
    return value if isinstance(value, str) else NUMBER_ADAPTER.validate_python(value)


NameOrContrast = Annotated[
    str | Contrast, PlainValidator(_parse_name_or_contrast, json_schema_input_type=str | Contrast)
]
TruthSpec = Annotated[
    dict[str, Any],
    PlainValidator(_parse_true_values_and_fit_name, json_schema_input_type=dict[str, Any]),
]
Estimand = Annotated[
    str | float, PlainValidator(_parse_name_or_number, json_schema_input_type=str | float)
]


def _fill_missing_model_options_from_axes(
    settings: Mapping[str, Any], grids: Any
) -> dict[str, Any]:
    """Return `settings` with each missing required model option set to its axis's first value.

    For example, the model may omit `rho` if one of `grids` has the axis `model.rho`.
    """
    axes = {
        axis: ensure_sequence(values)
        for grid in ensure_sequence(grids)
        if isinstance(grid, Mapping)
        for axis, values in grid.items()
    }
    completed = dict(settings)
    for key in (key for key in MODEL_KEYS if isinstance(settings.get(key), str | Mapping)):
        options = {"name": settings[key]} if isinstance(settings[key], str) else dict(settings[key])
        if any(str(axis).startswith(f"{key}.") for axis in axes):
            try:
                MODELS.build(options)
            except ValidationError as error:
                missing = (
                    issue["loc"][0] for issue in error.errors() if issue["type"] == "missing"
                )
                first_values = {
                    option: value
                    for option in missing
                    for value in axes.get(f"{key}.{option}", [])[:1]
                }
                completed[key] = options | first_values
            except InputError:
                pass  # the field's validator reports this error with its config path
    return completed


class SharedSettings(Options):
    """The keys that a study sets and each of its grids may override."""

    model: AnyModel | None = None
    generate: AnyModel | None = None
    truth: TruthSpec | None = None
    targets: dict[str, Estimand] | None = None
    data: Literal["fixed", "fresh"] | None = None
    replicates: PositiveInt | None = None
    jobs_by: OneOrMany[GridAxis] | None = None
    batch: PositiveInt | None = None
    time_limit: TimeoutSeconds | None = None
    reference: ReferenceMethod | None = None
    intervals: bool | None = None


class StudyGrid(SharedSettings):
    """The Cartesian product of its axes, including scenario axes such as truth.sd or model.size."""

    varied: dict[str, tuple[Any, ...]] = {}  # noqa: RUF012 - pydantic copies it
    n: AxisValues[SampleSize]
    s: AxisValues[AnyBudget] = (DrawBudget(default=True),)
    phi: AxisValues[StartSpec] = (StartSpec.model_validate({"from": "default"}),)
    algorithm: AxisValues[AnyEstimator]

    @model_validator(mode="before")
    @classmethod
    def _validate_keys_and_nest_scenario_axes(cls, options: Any) -> Any:
        """Move the scenario axes into the field `varied`, and reject unknown keys."""
        if not isinstance(options, Mapping):
            return options
        allowed = [*GRID_AXES, *SCENARIO_AXES, *SharedSettings.model_fields]
        varied = {
            key: ensure_sequence(values)
            for key, values in options.items()
            if str(key).startswith(("truth.", "model.", "generate."))
        }
        for key in (key for key in options if key not in varied and key not in allowed):
            suffix = str(key).partition(".")[2] or str(key)
            guesses = [f"{axis.partition('.')[0]}.{suffix}" for axis in SCENARIO_AXES]
            hint = suggest_allowed_names(key, allowed, guesses if "." in str(key) else None)
            context = {"key": str(key), "choices": hint}
            raise PydanticCustomError("unknown_key", "unknown key; {choices}", context)
        fields = {key: value for key, value in options.items() if key not in varied}
        return _fill_missing_model_options_from_axes(fields, options) | {"varied": varied}

    @property
    def non_default_axes(self) -> list[str]:
        """The axes among n, s, phi and algorithm that differ from their defaults."""
        return [
            axis
            for axis in GRID_AXES
            if getattr(self, axis) != StudyGrid.model_fields[axis].default
        ]

    def to_canonical_dict(self, *, include_labels: bool = True) -> dict[str, Any]:
        fields = super().to_canonical_dict(include_labels=include_labels)
        return {
            key: to_builtin(values, include_labels)
            for key, values in fields.pop("varied", {}).items()
        } | fields


class Study(SharedSettings):
    """One or more grids, and the tables, figures and claims to compute from their results."""

    title: str | None = None
    scale: PositiveInt = 1  # multiplies the replicates of every grid
    grid: AxisValues[StudyGrid]
    depends: OneOrMany[str] = ()
    tables: OneOrMany[str] = ()
    figures: OneOrMany[str] | None = None
    claims: OneOrMany[NameOrContrast] = ()

    @model_validator(mode="before")
    @classmethod
    def _fill_required_model_options(cls, options: Any) -> Any:
        if not isinstance(options, Mapping):
            return options
        return _fill_missing_model_options_from_axes(options, options.get("grid"))

    @property
    def contrasts(self) -> list[Contrast]:
        return [claim for claim in self.claims if isinstance(claim, Contrast)]

    @property
    def fresh_data_flags_by_grid(self) -> list[bool]:
        """For each grid, whether it has `data: fresh`."""
        return [(grid.data or self.data) == "fresh" for grid in self.grid]

    @property
    def scenario_axes(self) -> list[str]:
        """The axes such as truth.x of all grids, after `generate` if that differs between them."""
        generators = {str(grid.generate or self.generate) for grid in self.grid}
        axes = dict.fromkeys(axis for grid in self.grid for axis in grid.varied)
        return [*(["generate"] if len(generators) > 1 else []), *axes]

    @property
    def upstream_fit_names(self) -> list[str]:
        """The names of the fits under `truth.from`."""
        truths = (self.truth if grid.truth is None else grid.truth for grid in self.grid)
        return list(dict.fromkeys(truth["from"] for truth in truths if truth and "from" in truth))

    @property
    def table_names(self) -> tuple[str, ...]:
        return (
            "summary",
            *(["performance"] if any(self.fresh_data_flags_by_grid) else []),
            *self.tables,
        )

    @property
    def figure_names(self) -> tuple[str, ...]:
        defaults = (
            "errors",
            "accuracy",
            *(["nested_loop"] if all(self.fresh_data_flags_by_grid) else []),
        )
        return defaults if self.figures is None else self.figures

    @property
    def requires_mle(self) -> bool:
        """Whether a claim, or a built-in table or figure, uses the reference MLE."""
        outputs = [*self.table_names, *self.figure_names]
        return bool(self.claims) or any(
            name not in OUTPUTS_WITHOUT_MLE and ".py:" not in name for name in outputs
        )

    def copy_without_output_settings(self) -> Study:
        """Return a copy without tables, figures and claims that produces the same rows."""
        reference = self.reference or ("independent" if self.requires_mle else None)
        changes = {"tables": (), "figures": None, "claims": (), "reference": reference}
        return self.model_copy(update=changes)
