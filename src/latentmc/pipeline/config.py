"""The workflow's configuration: a user's settings merged over the shipped studies."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SkipValidation, ValidationError

from latentmc import snakefile
from latentmc.fits.settings import FitEntry
from latentmc.pipeline.output_specs import validate_study_outputs
from latentmc.pipeline.studies.axes import OneOrMany, ensure_sequence
from latentmc.pipeline.studies.settings import Study
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.options import NonNegativeInt, Options, convert_validation_error
from latentmc.settings.yaml_reader import read_yaml

RESERVED_NAMES = ("all", "claims", "report", "stamp")


def _validate_target_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z](?:[_-]?[A-Za-z0-9]){0,60}", name) or name in RESERVED_NAMES:
        raise ValueError(
            "a name must start with a letter, contain only letters, digits and single _ or -, "
            f"and not be one of {', '.join(RESERVED_NAMES)}"
        )
    return name


def _validate_results_directory(directory: str) -> str:
    if not directory.strip() or re.search(r"[{}]", directory):
        raise ValueError(
            f"must be a directory without braces (Snakemake's wildcard syntax), not {directory!r}"
        )
    return directory


TargetName = Annotated[str, AfterValidator(_validate_target_name)]


class WorkflowConfig(Options):
    """The top-level keys of a config file."""

    seed: NonNegativeInt = 1
    results: Annotated[str, AfterValidator(_validate_results_directory)] = "results"
    build: OneOrMany[str] = ()
    studies: dict[TargetName, Study] = Field(default_factory=dict)
    fits: dict[TargetName, Annotated[FitEntry, SkipValidation]] = Field(default_factory=dict)


def load_packaged_settings() -> dict[str, Any]:
    """Return the default settings, with one study for each file in config/studies."""
    directory = snakefile().parent / "config"
    studies = {file.stem: read_yaml(file) for file in sorted(directory.glob("studies/*.yaml"))}
    return read_yaml(directory / "config.yaml") | {"studies": studies}


def extract_study_and_fit_definitions(settings: Any) -> dict[str, Any]:
    """Return {name: (section, raw entry, seed)} for the studies and fits in `settings`."""
    definitions: dict[str, Any] = {}
    for section in ("studies", "fits") if isinstance(settings, Mapping) else ():
        if isinstance(entries := settings.get(section), Mapping):
            definitions |= {
                name: (section, entry, settings.get("seed")) for name, entry in entries.items()
            }
    return definitions


def _validate_unique_definitions(files: Iterable[Path]) -> None:
    """Raise `InputError` if two of `files` define one name differently.

    Snakemake would merge the definitions. A later file may still override individual keys.
    """
    first_definitions: dict[str, tuple[Path, Any]] = {}
    for file in files:
        for name, (section, entry, _) in extract_study_and_fit_definitions(read_yaml(file)).items():
            first_file, first_entry = first_definitions.setdefault(name, (file, entry))
            if first_entry != entry and _is_complete_definition(entry):
                raise InputError(
                    f"{section}.{name}: both {first_file} and {file} define it; rename one"
                )


def _is_complete_definition(entry: Any) -> bool:
    """Return whether `entry` defines a study or fit, rather than overriding some of its keys."""
    if not isinstance(entry, Mapping):
        return False
    defining_keys = (
        {"extends"},
        {"model", "grid"},
        {"data", "formula"},
        {"data", "model", "response"},
    )
    return isinstance(entry.get("grid"), list) or any(
        keys <= entry.keys() for keys in defining_keys
    )


def resolve_study_inheritance(name: str, study: Any, base_studies: Mapping[str, Any]) -> Any:
    """Return the raw `study` merged over the one of `base_studies` that it `extends`, if any."""
    if not isinstance(study, Mapping) or "extends" not in study:
        return study
    overrides = dict(study)
    parent = str(overrides.pop("extends"))
    if parent not in base_studies:
        raise InputError(
            f"studies.{name}.extends: unknown study; {suggest_allowed_names(parent, base_studies)}"
        )
    base, grid = base_studies[parent], overrides.get("grid")
    if isinstance(grid, Mapping) and isinstance(base["grid"], Mapping):
        overrides["grid"] = {**base["grid"], **grid}
    elif isinstance(grid, Mapping) and "algorithm" in grid and "n" not in grid:
        overrides["grid"] = [
            *base["grid"],
            *_build_added_algorithm_grids(base, grid, f"studies.{name}.grid"),
        ]
    if isinstance(overrides.get("model"), Mapping) and "name" not in overrides["model"]:
        overrides["model"] = {**base.get("model", {}), "label": None, **overrides["model"]}
    if overrides.keys() & {"grid", "model", "data"}:  # an inherited claim may lose its cells
        overrides.setdefault(
            "claims",
            [
                claim if isinstance(claim, str) else claim | {"optional": True}
                for claim in base.get("claims", [])
            ],
        )
    return {**base, **({} if name == parent else {"title": None}), **overrides}


def _build_added_algorithm_grids(
    base: Mapping[str, Any], addition: Mapping[str, Any], path: str
) -> list[Any]:
    """Return grids that run the algorithms of `addition` in the scenarios of `base`.

    They are separate grids, so that the jobs of the shipped algorithms keep their names.
    """

    def get_model_label(grid: Mapping[str, Any]) -> str:
        model = grid.get("model", base.get("model"))
        return str(model.get("label", model["name"]) if isinstance(model, Mapping) else model)

    available = list(dict.fromkeys(map(get_model_label, base["grid"])))
    requested = ensure_sequence(addition.get("models", available))
    for model in (model for model in requested if model not in available):
        raise InputError(
            f"{path}.models: unknown model '{model}'; {suggest_allowed_names(model, available)}"
        )
    overrides = {key: value for key, value in addition.items() if key != "models"}
    grids: list[Any] = []
    covered: list[Any] = []
    for grid in (grid | overrides for grid in base["grid"] if get_model_label(grid) in requested):
        for n, phi in (
            (n, phi) for n in ensure_sequence(grid["n"]) for phi in ensure_sequence(grid["phi"])
        ):
            scenario = get_model_label(grid), grid.get("data"), n, phi
            if budgets := [s for s in ensure_sequence(grid["s"]) if (*scenario, s) not in covered]:
                grids.append(grid | {"n": n, "phi": phi, "s": budgets})
                covered += [(*scenario, s) for s in budgets]
    return grids


def build_config(
    packaged: Mapping[str, Any], user_settings: Mapping[str, Any], files: Iterable[Path] = ()
) -> WorkflowConfig:
    """Merge `user_settings`, read from `files`, over the `packaged` settings and validate them.

    A user's study completely replaces a shipped study of the same name, unless it has `extends`.
    """
    _validate_unique_definitions(files)
    merged = {
        **packaged,
        **{key: value for key, value in user_settings.items() if value is not None},
    }
    user_studies = user_settings.get("studies") or {}
    if isinstance(user_studies, Mapping):
        merged["studies"] = packaged["studies"] | {
            name: resolve_study_inheritance(name, study, packaged["studies"])
            for name, study in user_studies.items()
        }
        if ((fits := merged.get("fits")) or user_studies) and user_settings.get("build") is None:
            merged["build"] = [*user_studies, *(fits if isinstance(fits, Mapping) else ())]
    try:
        config = WorkflowConfig.model_validate(merged)
    except ValidationError as error:
        raise InputError(_rewrite_validation_message(error, merged, packaged)) from None
    for name in config.fits:
        if name in user_studies:
            raise InputError(f"fits.{name}: a study has the same name")
        config.studies.pop(name, None)  # a fit replaces a shipped study of the same name
        config.fits[name] = FitEntry.from_config(config.fits[name], config.seed, "fits", name)
    _validate_name_references(config)
    return config


def _rewrite_validation_message(
    error: ValidationError, merged: Mapping[str, Any], packaged: Mapping[str, Any]
) -> str:
    """Format `error` with the key paths of the user's file, where a single grid has no index."""
    message = str(convert_validation_error(error)).replace(".[key]", "")
    for name, study in merged["studies"].items() if isinstance(merged["studies"], Mapping) else ():
        if message.startswith(f"studies.{name}.") and isinstance(study, Mapping):
            if isinstance(study.get("grid"), Mapping):
                message = message.replace(".grid[0]", ".grid", 1)
            if name in packaged["studies"] and error.errors()[0]["type"] == "missing":
                message += f" (to start from the shipped study, add `extends: {name}`)"
    return message


def _validate_name_references(config: WorkflowConfig) -> None:
    """Raise `InputError` for an unknown name under `build`, `truth.from` or a study's outputs."""
    for name in config.build:
        if name not in (allowed := [*config.studies, *config.fits]):
            raise InputError(
                f"build: unknown name '{name}'; {suggest_allowed_names(name, allowed)}"
            )
    for name, study in config.studies.items():
        validate_study_outputs(study, f"studies.{name}")
        for fit in (fit for fit in study.upstream_fit_names if fit not in config.fits):
            hint = f"; {suggest_allowed_names(fit, config.fits)}" if config.fits else ""
            raise InputError(f"studies.{name}.truth.from: there is no '{fit}' under `fits`{hint}")
