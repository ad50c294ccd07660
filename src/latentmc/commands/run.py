"""`latentmc run`: run Snakemake on the packaged workflow."""

import argparse
import os
import sys
from pathlib import Path

from latentmc import snakefile
from latentmc.settings.errors import InputError
from latentmc.settings.yaml_reader import read_yaml


def _resolve_packaged_path(argument: str) -> str:
    """Resolve a `profiles/` or `config/` path to the packaged file, unless it exists locally."""
    packaged = snakefile().parent / argument
    is_packaged = argument.startswith(("profiles/", "config/")) and packaged.exists()
    return str(packaged) if is_packaged and not Path(argument).exists() else argument


def _validate_config_files(arguments: list[str]) -> None:
    """Parse each --configfile first, since Snakemake reports YAML errors without a line number."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", action="extend", default=[])
    for name in parser.parse_known_args(arguments)[0].configfile:
        if not Path(name).is_file():
            raise InputError(f"there is no config file {name}; a target goes before --configfile")
        read_yaml(Path(name))


def main(arguments: list[str]) -> int:
    arguments = list(map(_resolve_packaged_path, arguments))
    _validate_config_files(arguments)
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(snakefile())]
    os.execv(sys.executable, [*command, *arguments])
