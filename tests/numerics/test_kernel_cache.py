"""The Numba cache, when it is shared between CPU types or moved with a user file."""

import os
import subprocess
import sys

import pytest

NODE_SCRIPT = """
import numpy as np
import pytest
from latentmc.sampling.mcmc import _compute_independence_chain_indices
_compute_independence_chain_indices(np.zeros((1, 2)), np.zeros((1, 1)))
print(_compute_independence_chain_indices.dispatcher.stats.cache_hits.total())
"""
USER_KERNEL_SOURCE = """
from latentmc.numerics.kernels import kernel

@kernel
def double_value(value):
    return 2 * value
"""
USER_KERNEL_SCRIPT = """
from latentmc.settings.plugins import load_plugin_object
double_value = load_plugin_object("user.py:double_value")
print(double_value(21), double_value.dispatcher.stats.cache_hits.total())
"""


@pytest.mark.slow
def test_cpu_types_use_disjoint_numba_cache_files(tmp_path):
    def run_on_node(cache_name, **cpu_variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache_name)} | cpu_variables
        hit_count = subprocess.check_output([sys.executable, "-c", NODE_SCRIPT], env=environment)
        return int(hit_count), {file.name for file in (tmp_path / cache_name).rglob("*.nb?")}

    # Separate directories simulate nodes that start concurrently with an empty cache.
    _, files = run_on_node("first")
    assert files.isdisjoint(run_on_node("second", NUMBA_CPU_NAME="generic")[1])
    assert files.isdisjoint(run_on_node("third", NUMBA_CPU_FEATURES="")[1])
    assert run_on_node("first") == (1, files)


@pytest.mark.slow
def test_cached_user_kernel_runs_after_its_directory_is_moved(tmp_path, monkeypatch):
    def run_user_kernel(directory):
        output = subprocess.check_output([sys.executable, "-c", USER_KERNEL_SCRIPT], cwd=directory)
        return tuple(map(int, output.split()))  # the result, and the cache hit count

    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)  # cache in the file's own directory
    original_directory = tmp_path / "original"
    original_directory.mkdir()
    (original_directory / "user.py").write_text(USER_KERNEL_SOURCE)
    assert run_user_kernel(original_directory) == (42, 0)

    moved_directory = original_directory.rename(tmp_path / "moved")
    assert run_user_kernel(moved_directory) == (42, 0)
    assert run_user_kernel(moved_directory) == (42, 1)
