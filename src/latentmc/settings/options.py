"""Base classes and field types for validated settings."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.plugins import extract_plugin_file_path, list_file_and_local_imports


def _parse_finite_float(value: Any) -> float:
    # YAML parses 1e6 and -.5 as strings, and `yes` as a boolean.
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"must be a finite number, not {value!r}")
    return number + 0.0  # normalises -0.0 to 0.0


def _parse_integer(value: Any) -> int:
    if type(value) is int:
        return value
    number = _parse_finite_float(value)
    if not number.is_integer():
        raise ValueError(f"must be an integer, not {value!r}")
    return int(number)


def flatten_named_vectors(values: Any) -> Any:
    """Expand each vector in the mapping `values`: {beta: [1, 2]} gives {beta_0: 1, beta_1: 2}."""
    if not isinstance(values, Mapping):
        return values
    flattened: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list | tuple) or getattr(value, "ndim", None):
            flattened |= {f"{name}_{index}": entry for index, entry in enumerate(value)}
        else:
            flattened[name] = value
    return flattened


FiniteFloat = Annotated[float, BeforeValidator(_parse_finite_float)]
NamedFloats = Annotated[
    dict[str, FiniteFloat],
    BeforeValidator(
        flatten_named_vectors, json_schema_input_type=dict[str, FiniteFloat | list[FiniteFloat]]
    ),
]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
OpenUnitFloat = Annotated[FiniteFloat, Field(gt=0, lt=1)]
NonNegativeInt = Annotated[int, BeforeValidator(_parse_integer), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_parse_integer), Field(ge=1)]


class Options(BaseModel):
    """Immutable settings that reject unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys_and_lowercase_literals(cls, raw_options: Any) -> Any:
        """Reject unknown keys in `raw_options`, and lower-case the values of `Literal` fields."""
        if isinstance(raw_options, Mapping):
            allowed = [field.alias or key for key, field in cls.model_fields.items()]
            for key in raw_options:
                if key not in allowed:
                    context = {
                        "key": str(key),
                        "choices": suggest_allowed_names(key, allowed),
                    }
                    raise PydanticCustomError("unknown_key", "unknown key; {choices}", context)
            literal_keys = _get_literal_typed_field_names(cls) & {
                key for key in raw_options if isinstance(raw_options[key], str)
            }
            return {
                **raw_options,
                **{key: raw_options[key].strip().lower() for key in literal_keys},
            }
        return raw_options

    def to_canonical_dict(self, *, include_labels: bool = True) -> dict[str, Any]:
        """Return the non-default options as built-in types.

        Seeds are hashed from this dict. Defaults are omitted so that a new option changes no seed.
        """
        return {
            field.alias or key: to_builtin(getattr(self, key), include_labels)
            for key, field in type(self).model_fields.items()
            if getattr(self, key) != field.default and (include_labels or key != "label")
        }

    def iter_components(self) -> Iterator[Component]:
        """Yield every `Component` in these settings, recursively, including `self`."""
        if isinstance(self, Component):
            yield self
        for _, value in self:
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Options):
                    yield from item.iter_components()

    def collect_user_source_files(self) -> list[Path]:
        """Return the user's source files of every component in these settings."""
        return [
            file
            for component in self.iter_components()
            for file in component.list_user_source_files()
        ]


@cache
def _get_literal_typed_field_names(options_class: type[Options]) -> set[str]:
    """Return the keys of the `Literal` fields of `options_class`, which are case-insensitive."""
    fields = options_class.model_fields.items()
    return {field.alias or key for key, field in fields if "Literal[" in str(field.annotation)}


def to_builtin(value: Any, include_labels: bool) -> Any:
    """Convert `Options` in `value` to canonical dicts, and tuples to lists."""
    if isinstance(value, Options):
        return value.to_canonical_dict(include_labels=include_labels)
    if isinstance(value, tuple):
        return [to_builtin(item, include_labels) for item in value]
    return value


class Component(Options):
    """A model, an algorithm or a slot's strategy: a class selected by `name`, with its options."""

    name: str = ""
    label: str | None = None

    @property
    def is_user_defined(self) -> bool:
        return bool(extract_plugin_file_path(self.name))

    def list_user_source_files(self) -> list[Path]:
        """Return the user's file that defines this component, and the local modules it imports."""
        return (
            list_file_and_local_imports(file)
            if (file := extract_plugin_file_path(self.name))
            else []
        )

    def __str__(self) -> str:
        return self.label or format_option_value(
            {"name": type(self).__name__} | self.to_canonical_dict()
        )


def format_option_value(value: Any) -> str:
    """Format `value` for a label. A component's dict becomes `name(key=value, ...)`."""
    if isinstance(value, dict):
        options = ", ".join(
            f"{key}={format_option_value(item)}" for key, item in value.items() if key != "name"
        )
        return value.get("name", "").rpartition(":")[2] + (f"({options})" if options else "")
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def convert_validation_error(error: ValidationError, *prefix: str) -> InputError:
    """Return the first failure in `error` as an `InputError` that begins with the key path."""
    failure = error.errors()[0]
    keys = [*prefix, *failure["loc"]]
    message = failure["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    if failure["type"] == "unknown_key":
        keys.append(failure["ctx"]["key"])
    elif failure["type"] == "missing":
        message = "is required"
    elif failure["type"] in ("dict_type", "model_type"):
        example = "{from: mle, offset: -0.1}" if "phi" in keys else "{key: value, key: value}"
        message = f"must be a mapping, such as {example} (got {failure['input']!r})"
    elif failure["type"] != "value_error":
        message += f" (got {failure['input']!r})"
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    return InputError(f"{path}: {message}" if path else message)


class CompositeComponent(Component):
    """A component with slots: fields whose default is a `Component`.

    Options for a slot that name no other component are merged into the slot's default. An option
    that exactly one slot has may be set at the top level, as in {name: saem, step_power: 0.7}.
    """

    @classmethod
    def _get_default_components_by_slot(cls) -> dict[str, Component]:
        fields = cls.model_fields.items()
        return {key: field.default for key, field in fields if isinstance(field.default, Component)}

    @classmethod
    def _find_slots_with_option(cls, option: str, slots: Mapping[str, Component]) -> list[str]:
        if option in cls.model_fields:
            return []
        return [key for key, component in slots.items() if option in type(component).model_fields]

    @model_validator(mode="before")
    @classmethod
    def _assign_options_to_slots(cls, raw_options: Any) -> Any:
        """Build the slots in `raw_options`, moving each top-level slot option into its slot."""
        if not isinstance(raw_options, Mapping) or not (
            slots := cls._get_default_components_by_slot()
        ):
            return raw_options
        options = {key: value for key, value in raw_options.items() if key in cls.model_fields}
        for key in [key for key in options if key in slots]:
            slots[key] = options[key] = cls._apply_slot_override(key, slots[key], options[key])
        for option in (key for key in raw_options if key not in cls.model_fields):
            slot_keys = cls._find_slots_with_option(option, slots)
            if len(slot_keys) > 1:
                raise InputError(
                    f"{option} could belong to {' or '.join(slot_keys)}; put it under one"
                )
            if not slot_keys:
                slot_options = (
                    name for component in slots.values() for name in type(component).model_fields
                )
                allowed = dict.fromkeys([*cls.model_fields, *slot_options])
                raise InputError(
                    f"unknown key '{option}'; {suggest_allowed_names(option, allowed)}"
                )
            key = slot_keys[0]
            slots[key] = options[key] = cls._apply_slot_override(
                key, slots[key], {option: raw_options[option]}
            )
        return options

    @classmethod
    def _apply_slot_override(cls, key: str, component: Component, override: Any) -> Component:
        """Merge `override` into the `component` of slot `key`, or build the one that it names."""
        if isinstance(override, str):
            override = {"name": override}
        try:
            if (
                isinstance(override, Mapping)
                and override.get("name", component.name) == component.name
            ):
                return type(component).model_validate(
                    component.to_canonical_dict() | dict(override)
                )
            return TypeAdapter(cls.model_fields[key].rebuild_annotation()).validate_python(override)
        except ValidationError as error:
            raise convert_validation_error(error, key) from None

    def to_canonical_dict(self, *, include_labels: bool = True) -> dict[str, Any]:
        """Return the shortest dict that `_assign_options_to_slots` parses to these settings."""
        options = super().to_canonical_dict(include_labels=include_labels)
        defaults = self._get_default_components_by_slot()
        slots = {key: getattr(self, key) for key in defaults}
        for key, default in defaults.items():
            if key not in options or slots[key].name != default.name:
                continue
            del options[key]
            for option, value in slots[key]:
                if value != getattr(default, option) and (include_labels or option != "label"):
                    is_unambiguous = self._find_slots_with_option(option, slots) == [key]
                    target = options if is_unambiguous else options.setdefault(key, {})
                    target[option] = to_builtin(value, include_labels)
        return options
