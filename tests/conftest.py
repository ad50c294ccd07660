import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gc

import numpy as np
import pytest

from latentmc.numerics.kernels import Kernel


@pytest.fixture
def seed():
    """TEST_SEED, or 1. Statistical tests must pass for any value: TEST_SEED=2 make test."""
    return int(os.environ.get("TEST_SEED", "1"))


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture(scope="session", autouse=True)
def check_kernel_signatures():
    """Assert that no kernel has several signatures, which can corrupt Numba's cache index."""
    yield
    for kernel in (item for item in gc.get_objects() if type(item) is Kernel):
        if "dispatcher" in vars(kernel):
            assert len(kernel.dispatcher.signatures) <= 1, kernel.function
