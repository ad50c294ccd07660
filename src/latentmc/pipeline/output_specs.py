"""Resolution and validation of the tables, figures and claims that a study lists."""

from latentmc.pipeline import output_files
from latentmc.pipeline.custom import create_custom_output_spec, get_output_stem
from latentmc.pipeline.registry import (
    CLAIMS,
    CONTRAST_SPEC,
    FIGURE_SUFFIXES,
    FIGURES,
    TABLES,
    OutputSpec,
)
from latentmc.pipeline.studies.settings import Study
from latentmc.settings.errors import (
    InputError,
    prefix_input_errors,
    suggest_allowed_names,
)
from latentmc.settings.plugins import extract_plugin_file_path

OUTPUT_REGISTRIES = {"tables": TABLES, "figures": FIGURES, "claims": CLAIMS}


def get_claim_specs(study: Study) -> list[OutputSpec]:
    return [CLAIMS[claim] if isinstance(claim, str) else CONTRAST_SPEC for claim in study.claims]


def collect_output_specs(study: Study) -> dict[str, OutputSpec]:
    """Return the outputs of `study` by file stem, each after the tables that it reads."""
    specs: dict[str, OutputSpec] = {}

    def add_spec(stem: str, spec: OutputSpec) -> None:
        for table in spec.input_tables:
            add_spec(table, TABLES[table])
        specs.setdefault(stem, spec)

    for entry in study.table_names:
        if entry == "runs":
            add_spec(
                output_files.RUNS_CSV,
                OutputSpec("storage.render:export_runs_to_csv", suffixes=("",)),
            )
        else:
            add_spec(
                get_output_stem(entry),
                create_custom_output_spec(entry)
                if extract_plugin_file_path(entry)
                else TABLES[entry],
            )
    if study.claims:
        tables = dict.fromkeys(
            table for spec in get_claim_specs(study) for table in spec.input_tables
        )
        add_spec("claims", OutputSpec("tables.claims:build_claims_table", tuple(tables)))
    for entry in study.figure_names:
        spec = (
            create_custom_output_spec(entry) if extract_plugin_file_path(entry) else FIGURES[entry]
        )
        add_spec(get_output_stem(entry), spec._replace(suffixes=FIGURE_SUFFIXES))
    return specs


def validate_study_outputs(study: Study, path: str) -> None:
    """Raise `InputError` for an unknown or unsupported output of `study`, at config `path`."""
    entries_by_stem: dict[str, tuple[str, str]] = {}
    for key, registry in OUTPUT_REGISTRIES.items():
        for entry in (entry for entry in getattr(study, key) or () if isinstance(entry, str)):
            with prefix_input_errors(f"{path}.{key}"):
                if extract_plugin_file_path(entry) and key != "claims":
                    stem, spec = get_output_stem(entry), create_custom_output_spec(entry)
                    is_duplicate = entries_by_stem.setdefault(stem, (key, entry)) != (key, entry)
                    if stem in output_files.RESERVED_STEMS or is_duplicate:
                        raise InputError(
                            f"the output name '{stem}' is already in use; rename the function"
                        )
                    _validate_output_support(study, entry, spec, supports_axes=True)
                elif entry in registry:
                    supports_axes = key == "tables" or registry[entry].supports_scenario_axes
                    _validate_output_support(study, entry, registry[entry], supports_axes)
                elif (key, entry) != ("tables", "runs"):
                    hint = suggest_allowed_names(
                        entry, [*registry, *(["runs"] if key == "tables" else [])]
                    )
                    custom_hint = "" if key == "claims" else ", or FILE.py:function"
                    raise InputError(f"unknown name '{entry}'; {hint}{custom_hint}")


def _validate_output_support(
    study: Study, name: str, spec: OutputSpec, supports_axes: bool
) -> None:
    remedy = "set `figures: [errors, accuracy]` and `claims: []`"
    for model in filter(None, (grid.model or study.model for grid in study.grid)):
        if not _supports_model(spec, model.name):
            raise InputError(
                f"'{name}' does not support the model {model}; for any model, {remedy}"
            )
    if study.scenario_axes and not supports_axes:
        raise InputError(f"'{name}' cannot show the axis {study.scenario_axes[0]}; {remedy}")
    if "performance" in (name, *spec.input_tables) and not any(study.fresh_data_flags_by_grid):
        raise InputError(f"'{name}' averages over data sets, and needs `data: fresh`")


def _supports_model(spec: OutputSpec, model_name: str) -> bool:
    """Return whether `spec` and, recursively, its input tables support `model_name`."""
    is_supported = not spec.supported_models or model_name in spec.supported_models
    return is_supported and all(
        _supports_model(TABLES[table], model_name) for table in spec.input_tables
    )
