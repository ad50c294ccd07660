"""Atomic writes, and the detection of truncated or corrupt result files."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` only if the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def rename_corrupt_file(path: Path) -> None:
    path.replace(path.with_suffix(".damaged"))


def is_corrupt_parquet(path: Path, verified_mtime: float) -> bool:
    """Return whether the file at `path` is truncated or fails its page checksums.

    Checksums are read only if it was modified after `verified_mtime`. A missing file gives False.
    """
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return False
    with path.open("rb") as file:
        file.seek(max(0, file_stat.st_size - 4))
        if file.read() != b"PAR1":
            return True
        if file_stat.st_mtime <= verified_mtime:
            return False
        try:
            pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
        except OSError, pa.ArrowException, UnicodeError:
            return True
    return False


def compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
