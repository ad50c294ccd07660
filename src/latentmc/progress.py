"""Progress logging and CPU timing of fits."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TextIO

# The command line prints fit progress, and the workflow prints job progress.
log_fit_progress = logging.getLogger("latentmc.progress").info
log_job_progress = logging.getLogger("latentmc.job").info


@dataclass
class Stopwatch:
    """The CPU time since construction, less the time spent in `exclude_from_timing`."""

    start_time: float = field(default_factory=time.process_time)

    @property
    def elapsed_cpu_seconds(self) -> float:
        return time.process_time() - self.start_time


_active_stopwatches: ContextVar[tuple[Stopwatch, ...]] = ContextVar("stopwatches", default=())


@contextmanager
def measure_cpu_time() -> Iterator[Stopwatch]:
    """Yield a new `Stopwatch`, to which `exclude_from_timing` applies inside the context."""
    with _active_stopwatches.set((*_active_stopwatches.get(), stopwatch := Stopwatch())):
        yield stopwatch


@contextmanager
def exclude_from_timing() -> Iterator[None]:
    """Exclude a one-off cost, such as an import or a compilation, from all active stopwatches."""
    readings = [
        (stopwatch, stopwatch.elapsed_cpu_seconds) for stopwatch in _active_stopwatches.get()
    ]
    yield
    for stopwatch, seconds in readings:
        stopwatch.start_time += stopwatch.elapsed_cpu_seconds - seconds


class ThrottledHandler(logging.StreamHandler):
    """A handler that prints at most one line per `interval_seconds`, and none before the first."""

    def __init__(
        self, interval_seconds: float, stream: TextIO | None = None, prefix: str = ""
    ) -> None:
        super().__init__(stream)
        self.interval_seconds, self.prefix = interval_seconds, prefix
        self.start_time = self.last_emit_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) > self.last_emit_time + self.interval_seconds:
            self.last_emit_time = now
            line = f"{now - self.start_time:4.0f} s: {self.prefix}{record.getMessage()}"
            print(line, file=self.stream, flush=True)


@contextmanager
def attach_handlers_and_set_info_level(
    logger_name: str, *handlers: logging.Handler
) -> Iterator[None]:
    """Attach `handlers` to the logger `logger_name` inside the context, and set level INFO."""
    logger = logging.getLogger(logger_name)
    logger.setLevel(logging.INFO)
    logger.handlers += handlers
    try:
        yield
    finally:
        logger.handlers = [handler for handler in logger.handlers if handler not in handlers]
