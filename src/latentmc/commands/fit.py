"""`latentmc fit`: fit a model to one data set."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from latentmc.fits.fitting import fit_from_settings
from latentmc.fits.result import FitResult
from latentmc.fits.settings import FitSettings
from latentmc.pipeline.storage.files import write_atomically
from latentmc.pipeline.storage.render import write_formula_escaped_csv
from latentmc.progress import ThrottledHandler, attach_handlers_and_set_info_level
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.settings.yaml_reader import parse_yaml

PROGRESS_INTERVAL_SECONDS = 3
OUTPUT_OPTIONS = ("effects", "states", "predictions", "residuals", "simulate", "plot")
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def parse_option_if_yaml_mapping(option: str, text: str | None) -> Any:
    """Parse `text` as YAML if it is a mapping, like {name: saem}, and else return it unchanged."""
    if text is None or not text.lstrip().startswith("{"):
        return text
    with prefix_input_errors(f"--{option} must be like '{{key: value, key: value}}'", ", but "):
        return parse_yaml(text)


def main(file: str, as_json: bool, new: str | None, **options: Any) -> int:
    outputs = {key: Path(name) for key in OUTPUT_OPTIONS if (name := options.pop(key))}
    keys = ("model", "algorithm", "start", "fix", "against")
    settings = FitSettings.from_options(
        options | {key: parse_option_if_yaml_mapping(key, options[key]) for key in keys}
    )
    _validate_output_paths(outputs, [*filter(None, [file, new])], settings)
    if new and "predictions" not in outputs:
        raise InputError("--new needs --predictions FILE, to write them to")
    with attach_handlers_and_set_info_level(
        "latentmc.progress", ThrottledHandler(PROGRESS_INTERVAL_SECONDS)
    ):
        result = fit_from_settings(file, settings)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result, flush=True)
    for key, path in outputs.items():
        with prefix_input_errors(f"--{key}"):
            if key == "plot":
                with write_atomically(path) as partial_path:
                    result.plot().savefig(partial_path, format=path.suffix[1:].lower(), dpi=200)
            else:
                write_formula_escaped_csv(_build_output_table(result, key, new), path)
    return 0 if result.status.is_reliable else 1


def _validate_output_paths(
    outputs: dict[str, Path], data_files: list[str], settings: FitSettings
) -> None:
    """Reject `outputs` that coincide, overwrite an input file or have an unsupported suffix."""
    inputs = [Path(name).expanduser() for name in data_files] + settings.collect_user_source_files()
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise InputError(f"two of --{', --'.join(outputs)} name the same file")
    for key, output in outputs.items():
        for path in (path for path in inputs if output.exists() and path.samefile(output)):
            raise InputError(f"--{key} would overwrite {path}, which the fit reads")
        if output.suffix.lower() in (".parquet", ".pq", ".xlsx", ".json"):
            raise InputError(f"--{key} cannot write {output.suffix} files")
    if "plot" in outputs and outputs["plot"].suffix.lower() not in FIGURE_SUFFIXES:
        raise InputError(f"--plot takes a file that ends in {', '.join(FIGURE_SUFFIXES)}")


def _build_output_table(result: FitResult, option: str, new_data_file: str | None) -> pd.DataFrame:
    if option == "simulate":
        return result.simulate()
    if option == "effects":
        table = (
            result.build_per_row_output_table("states") if result.effects.empty else result.effects
        )
    else:
        table = result.build_per_row_output_table(
            option, new_data_file if option == "predictions" else None
        )
    if table.empty:
        raise InputError("the fit has no such output")
    return table
