"""An exclusive lock on a results directory, so that only one run writes to it at a time."""

import atexit
import fcntl
import os
import socket
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from latentmc.settings.errors import InputError


def lock_directory(directory: Path) -> ExitStack:
    """Lock `directory` until the returned stack is closed or the process exits.

    Raise `InputError` if it is already locked.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(directory / ".lock", os.O_CREAT | os.O_WRONLY, 0o666)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing to {directory}.") from None
        except OSError:  # some cluster file systems do not support flock
            stack.callback(
                _acquire_symlink_lock(directory / ".lock.holder").unlink, missing_ok=True
            )
        return stack.pop_all()


@cache
def lock_directory_until_exit(resolved_directory: Path) -> None:
    """Lock `resolved_directory` once per process, since two Snakefile modules may both use it."""
    atexit.register(lock_directory(resolved_directory).close)


def _acquire_symlink_lock(link: Path) -> Path:
    """Create and return `link`, a symlink to "host:pid", which is atomic on every file system.

    A link left by a dead process on this host is replaced.
    """
    host = socket.gethostname()
    if link.is_symlink():
        owner_host, _, pid = os.readlink(link).rpartition(":")
        if owner_host == host and not _is_process_running(int(pid)):
            link.unlink(missing_ok=True)
    try:
        link.symlink_to(f"{host}:{os.getpid()}")
    except FileExistsError:
        raise InputError(
            f"Another run is writing to {link.parent}: process {os.readlink(link)}. "
            f"If it has exited, delete {link}."
        ) from None
    return link


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
