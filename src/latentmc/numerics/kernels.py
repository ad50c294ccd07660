"""Kernels: hot loops that Numba compiles and caches on disk."""

import hashlib
import pickle
import types
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from latentmc.progress import exclude_from_timing


class Kernel:
    """A Numba function that imports Numba on its first call, so that planning avoids the import."""

    def __init__(self, function: Any, inline: bool = False) -> None:
        self.function, self.inline, self.is_compiled = function, inline, False

    def collect_cache_key_inputs(self) -> list[Any]:
        """Return the source hash, module, line, closure values, and the same for each callee."""
        code = self.function.__code__
        closure_values = [cell.cell_contents for cell in self.function.__closure__ or ()]
        global_values = [self.function.__globals__.get(name) for name in code.co_names]
        modules = [value for value in global_values if isinstance(value, types.ModuleType)]
        global_values += [vars(module).get(name) for module in modules for name in code.co_names]
        callees = [
            value.collect_cache_key_inputs()
            for value in closure_values + global_values
            if isinstance(value, Kernel)
        ]
        constants = [value for value in closure_values if not isinstance(value, Kernel)]
        source_hash = hashlib.sha256(Path(code.co_filename).read_bytes()).hexdigest()
        # Cached code imports its module on load, and a user module's name depends on its path.
        module_name = self.function.__module__
        return [source_hash, module_name, code.co_firstlineno, pickle.dumps(constants), callees]

    @cached_property
    def cache_key(self) -> str:
        """A hash of the inputs that Numba's cache key omits.

        Numba does not detect an edit to a callee in another file. It also numbers its cache files
        without a lock, so two CPU types that save concurrently can swap their machine code.
        """
        from numba.core.registry import cpu_target

        cpu = cpu_target.target_context.codegen().magic_tuple()
        key_inputs = [cpu, self.collect_cache_key_inputs()]
        return hashlib.sha256(repr(key_inputs).encode()).hexdigest()[:12]

    @cached_property
    def dispatcher(self) -> Any:
        import numba

        self.function.__qualname__ += f"_{self.cache_key}"  # Numba's cache file names include this
        # No fastmath: with it, freshly compiled and cached code differ in the last bit.
        options: dict[str, Any] = {"error_model": "numpy", "forceinline": self.inline}
        return numba.njit(cache=True, **options)(self.function)

    @property
    def _numba_type_(self) -> Any:  # lets Numba type a call from another kernel
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_compiled:
            with exclude_from_timing():
                self.dispatcher.compile(tuple(map(self.dispatcher.typeof_pyval, arguments)))
            self.is_compiled = True
        return self.dispatcher(*arguments)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` as a kernel, which Numba compiles on its first call and caches on disk.

    Call a kernel with one type signature only: jobs that save two signatures concurrently can swap
    their entries in the cache index.
    """
    return cast(F, Kernel(function))


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` as a kernel that is inlined, so that its callers' loops can use SIMD."""
    return cast(F, Kernel(function, inline=True))


@cache
def specialise_kernel[F: Callable[..., Any]](
    template: F, name: str, callee: Callable[..., Any]
) -> F:
    """Return `template` as a kernel in which the global `name` is bound to `callee`."""
    function = types.FunctionType(template.__code__, template.__globals__ | {name: callee})
    return cast(F, Kernel(function))
