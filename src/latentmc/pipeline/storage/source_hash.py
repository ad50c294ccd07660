"""Hashes of the source that a step runs, so that an edit re-runs only the affected steps."""

import ast
import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from latentmc.pipeline.storage.files import compute_file_hash
from latentmc.settings.options import Options
from latentmc.settings.plugins import find_module_file, iter_imported_names

SOURCE_ROOT = Path(__file__).parents[3]


def _find_module_file(module: str) -> Path | None:
    if module.startswith("_user_"):
        return Path(str(sys.modules[module].__file__))
    return find_module_file(SOURCE_ROOT, module)


@cache
def _read_module_hash_and_imports(module: str) -> tuple[bytes, frozenset[str]]:
    """Return the SHA-256 digest of `module`, and the latentmc modules that it imports."""
    file = _find_module_file(module)
    text = file.read_bytes().replace(b"\r\n", b"\n") if file else b""
    # Every job runs this, so latentmc's modules are parsed only as far as their last import.
    end = text.find(b"\n\n\n", text.rfind(b"import ")) if module.startswith("latentmc") else -1
    tree = ast.parse(text[:end] if end > 0 else text)
    names = (name for name in iter_imported_names(tree) if name.partition(".")[0] == "latentmc")
    imports = frozenset(
        name if _find_module_file(name) else name.rpartition(".")[0] for name in names
    )
    return hashlib.sha256(text).digest(), imports


@cache
def _hash_import_closure(modules: frozenset[str]) -> str:
    visited, pending = set(), set(modules)
    while pending:
        visited |= pending
        pending = {
            name for module in pending for name in _read_module_hash_and_imports(module)[1]
        } - visited
    digests = sorted(_read_module_hash_and_imports(module)[0] for module in visited)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def compute_source_hash(modules: Iterable[str], settings: Options | None = None) -> str:
    """Hash the source of `modules`, of the components in `settings`, and of all their imports."""
    classes = frozenset(map(type, settings.iter_components() if settings else ()))
    return _hash_import_closure(frozenset(modules) | _find_defining_modules(classes))


def hash_file_if_exists(file: Path) -> str:
    """Return the hash of a user's `file`, or "" if it is missing, which matches no stored hash."""
    stat = file.stat() if file.is_file() else None
    return _compute_cached_file_hash(file.resolve(), stat.st_ctime_ns, stat.st_size) if stat else ""


@cache
def _compute_cached_file_hash(file: Path, *cache_key: int) -> str:
    return compute_file_hash(file)


@cache
def _find_defining_modules(classes: frozenset[type]) -> frozenset[str]:
    """Return the latentmc and user modules that define `classes` and their base classes."""
    modules = (base.__module__ for cls in classes for base in cls.__mro__)
    return frozenset(name for name in modules if name.startswith(("latentmc.", "_user_")))
