"""External estimators: a user's Python function, or a command such as Rscript.

Each runs in a separate process, so a crash, timeout or invalid output gives `failed` rows and does
not fail the job.
"""

import inspect
import math
import multiprocessing
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, model_validator
lazy import pandas as pd  # needed only by jobs with an external estimator

from latentmc.pipeline.studies.external_result import (
    ExternalResult,
    parse_returned_table,
    read_external_results,
)
from latentmc.pipeline.studies.timeout import resolve_timeout, set_parent_death_signal
from latentmc.progress import log_job_progress
from latentmc.settings.errors import InputError
from latentmc.settings.options import Component, PositiveFloat, format_option_value
from latentmc.settings.plugins import (
    extract_plugin_file_path,
    format_user_code_error,
    list_file_and_local_imports,
    load_plugin_object,
    raise_if_user_code_disallowed,
)

SCRIPT_PATH_PATTERN = r"[^-=\s][^=\s]*\.(r|py|sh|jl|m|do|sas|pl)"  # such an argument must be a file
SCIENTIFIC_NOTATION_PATTERN = r"[+-]?\d+\.?\d*e[+-]?\d+"  # a number that YAML parses as a string
MAX_LOG_TAIL_LENGTH = 300  # characters of a failed command's output in `reason`


# (replicate index, data set) pairs. Written inline in a NamedTuple, this would import pandas.
type IndexedDataSets = Iterable[tuple[int, pd.DataFrame]]


class ExternalTask(NamedTuple):
    """The data sets that an external estimator must fit, and the settings of those fits."""

    data_sets: IndexedDataSets
    parameter_names: tuple[str, ...]
    timeout_seconds: float | None  # per replicate
    rng_factory: Callable[[int], np.random.Generator]


class ExternalEstimator(Component):
    """An estimator that receives data sets as tables, and takes no start or draw budget."""

    seconds: PositiveFloat = 0.2  # approximate duration of one fit, used to size jobs

    @property
    def is_user_defined(self) -> bool:
        return True

    def validate_runnable(self, data: pd.DataFrame) -> None:
        """Raise `InputError` if the estimator cannot run on tables with the columns of `data`."""

    @abstractmethod
    def iter_results(self, task: ExternalTask) -> Iterator[tuple[int, ExternalResult]]: ...


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class FunctionEstimator(ExternalEstimator):
    """A FILE.py:function, called with a data set, `arguments`, and `rng` if it accepts that."""

    arguments: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it

    @model_validator(mode="before")
    @classmethod
    def _nest_unknown_keys_under_arguments(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Move unknown keys into `arguments`, converting strings such as "1e-3" to floats."""
        extra = {key: value for key, value in options.items() if key not in cls.model_fields}
        numbers = {
            key: float(value)
            for key, value in extra.items()
            if re.fullmatch(SCIENTIFIC_NOTATION_PATTERN, str(value), re.I)
        }
        arguments = {**options.get("arguments", {}), **extra, **numbers}
        return {key: options[key] for key in options if key not in extra} | {"arguments": arguments}

    @model_validator(mode="after")
    def _validate_signature(self) -> Self:
        try:
            function = load_plugin_object(self.name)
            inspect.signature(function).bind(None, **self._build_keyword_arguments(function, None))
        except TypeError as error:
            raise ValueError(f"{self.name} cannot be called with one data set: {error}") from None
        return self

    def _build_keyword_arguments(
        self, function: Any, rng: np.random.Generator | None
    ) -> dict[str, Any]:
        takes_rng = "rng" in inspect.signature(function).parameters
        return self.arguments | ({"rng": rng} if takes_rng else {})

    def __str__(self) -> str:
        return self.label or format_option_value(
            {"name": self.name} | dict(sorted(self.arguments.items()))
        )

    def preload_function(self) -> None:
        """Import the function's file into the current process."""
        load_plugin_object(self.name)

    def fit_data_set(
        self, data: pd.DataFrame, parameter_names: tuple[str, ...], rng: np.random.Generator
    ) -> ExternalResult:
        """Call the function on `data` in the worker, and return its result and CPU time."""
        function = load_plugin_object(self.name)
        keywords = self._build_keyword_arguments(function, rng)
        start_seconds = time.process_time() + _get_child_cpu_seconds()
        try:
            table = function(data, **keywords)
        except (Exception, SystemExit) as error:
            result = ExternalResult.from_failure(
                parameter_names,
                format_user_code_error(error, str(extract_plugin_file_path(self.name))),
            )
        else:
            result = parse_returned_table(table, parameter_names)
        sys.stdout.flush()  # the worker is killed, so it does not flush on exit
        return result._replace(
            seconds=time.process_time() + _get_child_cpu_seconds() - start_seconds
        )

    def _start_worker(self) -> ProcessPoolExecutor:
        """Start a worker process and import the function, outside any replicate's timeout."""
        worker = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), set_parent_death_signal
        )
        worker.submit(self.preload_function).result()
        return worker

    def iter_results(self, task: ExternalTask) -> Iterator[tuple[int, ExternalResult]]:
        """Yield (replicate, result) pairs, restarting the worker after a timeout or crash."""
        timeout = resolve_timeout(task.timeout_seconds, self.seconds)
        worker = self._start_worker()
        try:
            for replicate, data in task.data_sets:
                future = worker.submit(
                    self.fit_data_set, data, task.parameter_names, task.rng_factory(replicate)
                )
                try:
                    result = future.result(timeout)
                except (TimeoutError, BrokenExecutor) as error:
                    reason = (
                        _format_timeout_message(timeout)
                        if isinstance(error, TimeoutError)
                        else "the worker process died"
                    )
                    result = ExternalResult.from_failure(task.parameter_names, reason)
                    worker.kill_workers()
                    worker = self._start_worker()
                yield replicate, result
        finally:
            worker.kill_workers()


def _format_timeout_message(seconds: float) -> str:
    return f"the estimator exceeded the study's time_limit, after {seconds:g} seconds"


def _validate_command(command: str) -> str:
    raise_if_user_code_disallowed(command)
    if not shlex.split(command):
        raise ValueError("must not be empty")
    return command


class CommandEstimator(ExternalEstimator):
    """`command DATA.csv ESTIMATES.csv`, run without a shell, once for a batch of data sets."""

    command: Annotated[str, AfterValidator(_validate_command)]

    @property
    def argv(self) -> list[str]:
        return [os.path.expanduser(argument) for argument in shlex.split(self.command)]

    def __str__(self) -> str:
        return self.label or self.command

    def list_user_source_files(self) -> list[Path]:
        """Return the files that the command names, and their local imports, but no interpreter."""
        program, *arguments = self.argv
        paths = [
            path
            for path in arguments
            if os.path.isfile(path) or re.fullmatch(SCRIPT_PATH_PATTERN, path, re.IGNORECASE)
        ]
        with suppress(OSError), open(shutil.which(program) or program, "rb") as file:
            is_interpreter = file.read(2) != b"#!"
            paths += [] if is_interpreter and (paths or "/" not in program) else [file.name]
        return [
            dependency
            for path in paths
            for dependency in (
                list_file_and_local_imports(path) if path.endswith(".py") else [Path(path)]
            )
        ]

    def validate_runnable(self, data: pd.DataFrame) -> None:
        if not shutil.which(program := self.argv[0]):
            raise InputError(f"needs the program {program}, which is missing or not executable")
        if "replicate" in data:
            raise InputError("cannot receive data with the reserved column `replicate`; rename it")

    def iter_results(self, task: ExternalTask) -> Iterator[tuple[int, ExternalResult]]:
        """Run the command once, and yield (replicate, result) pairs with equal CPU times."""
        with tempfile.TemporaryDirectory() as directory:
            data_file, output_file, log_file = (
                Path(directory, file) for file in ("data.csv", "out.csv", "log")
            )
            replicates: list[int] = []
            for replicate, data in task.data_sets:
                data.insert(0, "replicate", replicate)
                data.to_csv(data_file, mode="a", header=not replicates, index=False)
                replicates.append(replicate)
            if not (count := len(replicates)):
                return
            batch_limit = task.timeout_seconds and count * task.timeout_seconds
            timeout = resolve_timeout(batch_limit, count * self.seconds)
            start_seconds = _get_child_cpu_seconds()
            reason = self._run_command_and_get_error_message(
                [str(data_file), str(output_file)], log_file, timeout
            )
            seconds = (_get_child_cpu_seconds() - start_seconds) / count
            output = log_file.read_text(errors="replace")
            sys.stderr.write(output)
            if reason or not output_file.is_file():
                tail = " ".join(output.split())[-MAX_LOG_TAIL_LENGTH:].replace(f"{directory}/", "")
                failure = ExternalResult.from_failure(
                    task.parameter_names,
                    (reason or "the command wrote no file of estimates") + (tail and f": {tail}"),
                )
                results = dict.fromkeys(replicates, failure)
            else:
                results = read_external_results(output_file, replicates, task.parameter_names)
        for replicate, result in results.items():
            yield replicate, result._replace(seconds=seconds)

    def _run_command_and_get_error_message(
        self, files: list[str], log_file: Path, timeout: float
    ) -> str:
        """Run the command on `files` for up to `timeout` seconds; return an error message or ""."""
        deadline = time.monotonic() + timeout
        with log_file.open("wb") as log:
            try:
                child = subprocess.Popen(
                    [*self.argv, *files], stdin=subprocess.DEVNULL, stdout=log,
                    stderr=log, process_group=0, preexec_fn=set_parent_death_signal,
                )  # fmt: skip
            except OSError as error:
                return f"the command could not be started: {error.strerror}"
        try:
            for _ in range(math.ceil(timeout)):
                with suppress(subprocess.TimeoutExpired):
                    exit_code = child.wait(min(1, deadline - time.monotonic()))
                    cause = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
                    return f"the command ended with {cause}" if exit_code else ""
                log_job_progress("waiting for %s", self)
            return _format_timeout_message(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # includes the command's subprocesses
            child.wait()


def parse_external_estimator(entry: Any) -> ExternalEstimator | None:
    """Return the external estimator that an `algorithm` entry defines, or None if it is not one."""
    if isinstance(entry, ExternalEstimator):
        return entry
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "command" in options:
        return CommandEstimator.model_validate(options)
    name = options.get("name")
    if (
        isinstance(name, str)
        and extract_plugin_file_path(name)
        and not inspect.isclass(load_plugin_object(name))
    ):
        return FunctionEstimator.model_validate(options)
    return None
