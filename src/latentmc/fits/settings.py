"""The options of a fit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ValidationError

from latentmc.estimators import ALGORITHMS
from latentmc.estimators.base import Algorithm
from latentmc.models import MODELS
from latentmc.models.base import Model
from latentmc.settings.errors import (
    InputError,
    prefix_input_errors,
    suggest_allowed_names,
)
from latentmc.settings.options import (
    Component,
    NamedFloats,
    NonNegativeInt,
    Options,
    PositiveInt,
    convert_validation_error,
)
from latentmc.settings.registry import make_registry_validator

MODEL_KEYS = (
    "formula",
    "family",
    "link",
    "weights",
    "response",
    "series",
    "components",
    "sd_ratio",
)
ALGORITHM_KEYS = ("tolerance",)
UNSUPPORTED_SERIES_MESSAGE = (
    "series is an option of time series models, such as poisson_hmm, normal_hmm and volatility; "
    "in a formula, write ar1(time | series) or (1 | series)"
)


class FitSettings(Options):
    model: Annotated[Model, make_registry_validator(MODELS)]
    algorithm: Annotated[Algorithm, make_registry_validator(ALGORITHMS)]
    seed: NonNegativeInt = 1
    draws: PositiveInt | None = None
    start: NamedFloats | None = None
    reference: Literal["independent", "auto"] = "independent"
    fix: NamedFloats = {}  # noqa: RUF012 - pydantic copies it
    intervals: bool = False
    against: FitSettings | None = None  # the null model of a likelihood-ratio test

    @classmethod
    def from_options(cls, raw_options: Mapping[str, Any], *path: str) -> FitSettings:
        """Validate `raw_options`, in which `MODEL_KEYS` and `ALGORITHM_KEYS` may be top-level.

        `path` is the config key path that prefixes error messages.
        """
        options = {key: value for key, value in raw_options.items() if value is not None}
        prefix = ".".join(path) + ": " if path else ""
        allowed = [*cls.model_fields, *MODEL_KEYS, *ALGORITHM_KEYS]
        for key in options:
            if key not in allowed:
                raise InputError(
                    f"{prefix}unknown key '{key}'; {suggest_allowed_names(key, allowed)}"
                )
        if "model" not in options and "formula" not in options:
            raise InputError(f"{prefix}needs a formula and a family, or a model")
        if (smaller := options.get("against")) is not None:
            overrides = dict(smaller) if isinstance(smaller, Mapping) else {"formula": smaller}
            shared = {
                k: v for k, v in options.items() if k not in ("against", "intervals", "start")
            }
            if isinstance(fixed := overrides.get("fix"), Mapping) and isinstance(
                shared.get("fix"), Mapping
            ):
                overrides["fix"] = {**shared["fix"], **fixed}
            options["against"] = cls.from_options(shared | overrides, *path, "against")
        try:
            for key, registry, default, flat_keys in (
                ("model", MODELS, "mixed", MODEL_KEYS),
                ("algorithm", ALGORITHMS, "auto", ALGORITHM_KEYS),
            ):
                component, flat_options = (
                    options.get(key, default),
                    {k: options.pop(k) for k in flat_keys if k in options},
                )
                if isinstance(component, Component) and flat_options:
                    raise InputError(
                        f"{prefix}give {', '.join(flat_options)} to the {key} object itself"
                    )
                if not isinstance(component, Component):
                    component = (
                        dict(component) if isinstance(component, Mapping) else {"name": component}
                    ) | flat_options
                with prefix_input_errors(prefix + key):
                    options[key] = registry.build(component)
            return cls.model_validate(options)
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["type"] == "unknown_key" and first_error["ctx"]["key"] == "series":
                raise InputError(prefix + UNSUPPORTED_SERIES_MESSAGE) from None
            raise convert_validation_error(error, *path) from None


class FitEntry(Options):
    """A fit in the workflow's config: a file, and the options of `latentmc.fit`."""

    data: str
    new: str | None = None  # a file of rows to predict
    title: str | None = None
    settings: FitSettings

    @property
    def input_files(self) -> dict[str, Path]:
        return {key: Path(name) for key in ("data", "new") if (name := getattr(self, key))}

    @classmethod
    def from_config(cls, raw_options: Any, seed: int, *path: str) -> FitEntry:
        if not isinstance(raw_options, Mapping) or not raw_options.get("data"):
            raise InputError(f"{'.'.join(path)}.data: is required")
        options = {"seed": seed, **raw_options}
        data, title = Path(str(options.pop("data"))).expanduser(), options.pop("title", None)
        new = options.pop("new", None)
        settings = FitSettings.from_options(options, *path)
        return cls(
            data=str(data),
            new=new and str(Path(str(new)).expanduser()),
            title=title and str(title),
            settings=settings,
        )
