"""Loading of a user's Python file, and of the modules that it imports from its directory."""

import ast
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import accumulate
from pathlib import Path
from typing import Any

from latentmc.settings.errors import InputError


def extract_plugin_file_path(name: str) -> str | None:
    """Return FILE.py if `name` has the form FILE.py:attribute, and otherwise None."""
    return name.rsplit(":", 1)[0] if ".py:" in name else None


class CodeNotAllowedError(Exception):
    """Settings name a Python file or a command while running user code is disallowed."""


_code_allowed = ContextVar("code_allowed", default=True)


def allow_user_code_in_context(allowed: bool) -> AbstractContextManager[Any]:
    """Return a context in which settings may run user code only if `allowed`."""
    return _code_allowed.set(allowed)


def raise_if_user_code_disallowed(code_reference: str) -> None:
    """Raise `CodeNotAllowedError` for `code_reference` if running user code is disallowed."""
    if not _code_allowed.get():
        raise CodeNotAllowedError(code_reference)


def iter_imported_names(node: ast.AST, package: str = "") -> Iterator[str]:
    """Yield the absolute name of each import under `node`: `from a import b` gives `a.b`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: 1 - node.level or None] if node.level else []
        yield from (".".join(filter(None, [*parents, node.module, a.name])) for a in node.names)
    else:  # an import is a statement, so expressions need no search
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            for statement in getattr(node, block, ()):
                yield from iter_imported_names(statement, package)


def iter_imported_names_and_parents(source: bytes, package: str) -> Iterator[str]:
    """Yield each dotted name that `source` imports, preceded by its parent packages."""
    with suppress(SyntaxError):  # reported when the file is executed
        for name in iter_imported_names(ast.parse(source), package):
            yield from accumulate(name.split("."), "{}.{}".format)


def find_module_file(directory: Path, module: str) -> Path | None:
    """Return the source file of the dotted name `module` under `directory`, or None."""
    base = directory.joinpath(*module.split("."))
    return next((f for f in (base / "__init__.py", base.with_suffix(".py")) if f.is_file()), None)


def find_transitive_local_imports(file: Path) -> dict[str, Path]:
    """Map each module that `file` transitively imports from its directory to its source file."""
    module_files: dict[str, Path] = {}
    pending = [file]
    while pending:
        importer = pending.pop()
        package = ".".join(importer.parent.relative_to(file.parent).parts)
        for name in iter_imported_names_and_parents(importer.read_bytes(), package):
            is_candidate = name not in module_files and name.partition(".")[0] != "latentmc"
            if is_candidate and (path := find_module_file(file.parent, name)):
                module_files[name] = path
                pending.append(path)
    return module_files


def list_file_and_local_imports(file: str) -> list[Path]:
    path = Path(file).expanduser()
    return (
        [path, *find_transitive_local_imports(path.resolve()).values()]
        if path.is_file()
        else [path]
    )


_imported_local_modules: set[str] = set()


@contextmanager
def _use_directory_for_fresh_imports(file: Path, modules_to_unload: set[str]) -> Iterator[None]:
    """Put the directory of `file` first in `sys.path`, and disable writing bytecode.

    Local modules among `modules_to_unload` are unloaded, so that they are imported anew.
    """
    for name in modules_to_unload & _imported_local_modules:  # stale, or from another directory
        sys.modules.pop(name, None)
    _imported_local_modules.update(modules_to_unload - sys.modules.keys())
    directory, no_bytecode = str(file.parent), sys.dont_write_bytecode
    importlib.invalidate_caches()
    sys.path.insert(0, directory)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = no_bytecode
        sys.path.remove(directory)
        if modules_to_unload and directory not in sys.path:
            sys.path.append(directory)  # for an import inside a function


def load_plugin_object(target: str) -> Any:
    """Return the object named by `target`, of the form `path/to/file.py:attribute`.

    The file is executed again only if it or one of its local imports has changed.
    """
    raise_if_user_code_disallowed(target)
    file, attribute = target.rsplit(":", 1)
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    source, local_imports = path.read_bytes(), find_transitive_local_imports(path)
    content = b"".join([bytes(path), source, *map(Path.read_bytes, local_imports.values())])
    name = f"_user_{hashlib.sha256(content).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = ModuleSpec(name, SourceFileLoader(name, str(path)))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        try:
            with _use_directory_for_fresh_imports(path, set(local_imports)):
                exec(compile(source, path, "exec"), vars(module))  # bytecode may be stale
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"{file} fails: {format_user_code_error(error, str(path))}") from None
    if not hasattr(sys.modules[name], attribute):
        raise InputError(f"{file} defines no {attribute}")
    return getattr(sys.modules[name], attribute)


def format_user_code_error(error: BaseException, file: str) -> str:
    """Format `error`, with the number of the innermost traceback line that is in `file`."""
    path = Path(file).expanduser().resolve()
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path]
    return f"{type(error).__name__}: {error}" + (
        f" (line {line_numbers[-1]})" if line_numbers else ""
    )
