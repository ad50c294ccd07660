"""A user's FILE.py:function as a table or a figure.

A parameter named after a table, such as `performance`, receives that table. If the first parameter
has another name and no default, it receives the rows of runs.parquet.
"""

import inspect
from typing import Any

from latentmc.pipeline.registry import TABLES, OutputSpec
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.plugins import (
    extract_plugin_file_path,
    format_user_code_error,
    load_plugin_object,
)
lazy from latentmc.pipeline.tables.results import Results  # planning must not load pandas


def get_output_stem(entry: str) -> str:
    """Return the file stem of `entry`, which is a built-in name or a FILE.py:function."""
    return entry.rpartition(":")[2] if extract_plugin_file_path(entry) else entry


def _match_parameters_to_table_names(target: str) -> list[tuple[inspect.Parameter, str]]:
    """Return (parameter, table name) for each parameter of `target` that receives a table."""
    if not callable(function := load_plugin_object(target)):
        raise InputError(f"{target} must be a function")
    table_names, arguments = ["runs", "timings", *TABLES], []
    for index, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name in table_names:
            arguments.append((argument, argument.name))
        elif argument.default is argument.empty and not str(argument).startswith("*"):
            if index:
                hint = suggest_allowed_names(argument.name, table_names)
                raise InputError(f"{target} requires the unknown table {argument.name}; {hint}")
            arguments.append((argument, "runs"))
    return arguments


def create_custom_output_spec(target: str) -> OutputSpec:
    return OutputSpec(
        target,
        tuple(name for _, name in _match_parameters_to_table_names(target) if name in TABLES),
    )


def extract_docstring_caption(target: str) -> str:
    """Return the first paragraph of the docstring of the function `target`, on one line."""
    return " ".join((inspect.getdoc(load_plugin_object(target)) or "").split("\n\n")[0].split())


def call_custom_function(target: str, results: Results) -> Any:
    """Call the function `target` with the tables of `results` that its parameters name."""
    tables = {
        argument.name: results.runs.drop(columns="error")
        if name == "runs"
        else results.load_table(name)
        for argument, name in _match_parameters_to_table_names(target)
    }
    try:
        return load_plugin_object(target)(**tables)
    except Exception as error:
        message = format_user_code_error(error, str(extract_plugin_file_path(target)))
        raise InputError(f"{target} fails: {message}") from None
