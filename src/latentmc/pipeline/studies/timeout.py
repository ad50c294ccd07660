"""The wall-clock timeout of one replicate, and the termination of orphaned child processes."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

DEFAULT_TIMEOUT_SECONDS = 3600
TIMEOUT_SAFETY_FACTOR = 20  # the default timeout is at least this multiple of the planned time
PR_SET_PDEATHSIG = 1

_alarm_handler_installed = ContextVar("alarm_handler_installed", default=False)


class ReplicateTimeout(BaseException):
    """A timeout. It is not an `Exception`, so estimators and user models do not catch it."""


def resolve_timeout(time_limit: float | None, planned_seconds: float = 0) -> float:
    """Return the timeout in seconds: `time_limit`, or a default based on `planned_seconds`."""
    return time_limit or max(DEFAULT_TIMEOUT_SECONDS, TIMEOUT_SAFETY_FACTOR * planned_seconds)


@contextmanager
def install_alarm_handler() -> Iterator[None]:
    """Install the SIGALRM handler that `enforce_timeout` requires.

    This is a separate context because installing the handler costs 10% of a fast fit.
    """
    if threading.current_thread() is not threading.main_thread():  # only it receives signals
        yield
        return
    previous = signal.signal(signal.SIGALRM, _raise_timeout_on_alarm)
    try:
        with _alarm_handler_installed.set(True):
            yield
    finally:
        signal.signal(signal.SIGALRM, previous)


def _raise_timeout_on_alarm(signal_number: int, frame: FrameType | None) -> None:
    raise ReplicateTimeout("exceeded the study's time_limit")


@contextmanager
def enforce_timeout(seconds: float) -> Iterator[None]:
    """Raise `ReplicateTimeout` in the block after `seconds` of wall-clock time.

    This has no effect outside `install_alarm_handler`, or outside the main thread.
    """
    if _alarm_handler_installed.get():
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # repeats, in case of a bare `except:`
    try:
        yield
    except (ReplicateTimeout, SystemError) as error:
        alarm = error.__cause__ if isinstance(error, SystemError) else error  # Numba wraps it
        if not isinstance(alarm, ReplicateTimeout):
            raise
        raise ReplicateTimeout(f"{alarm} of {seconds:g} seconds") from None
    finally:
        if _alarm_handler_installed.get():
            signal.setitimer(signal.ITIMER_REAL, 0)


def set_parent_death_signal() -> None:
    """Have Linux kill this process when its parent dies, since a killed parent cannot do so."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
