import contextlib
import dataclasses
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 4)

import jaxdsp
import support
from jaxdsp import _operation
from jaxdsp.ffi import _launch

_launch.POISON = 0xA5  # So that an element which a kernel does not write is wrong.


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("large")) and not support.has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("large") and (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0) < 17e9:
        pytest.skip("needs an NVIDIA GPU with 24 GB of memory")


@pytest.fixture(
    params=[
        "reference",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-mma", "cuda_simt")),
        "pallas",
    ]
)
def implementation(request):
    """Each implementation's name. "cuda-mma" is "cuda" as it runs on a consumer GPU: no wgmma, little shared memory."""
    name, context = request.param, contextlib.nullcontext()
    if name == "pallas" and not _operation.HAS_TRITON:
        pytest.skip("this JAX has no Pallas Triton back end")
    if name.startswith("cuda") and name != "cuda_simt" and jaxdsp.ffi.usable_gpu().capability < 80:
        pytest.skip("needs compute capability 8.0")
    if name == "cuda-mma":
        gpu = dataclasses.replace(jaxdsp.ffi.usable_gpu(), wgmma=False, shared_bytes=99 * 1024)
        name, context = "cuda", jaxdsp.compile_for(gpu)
    with context:
        yield name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings and reference values."""
    if "JAXDSP_TEST_DATA" not in os.environ:
        pytest.skip("JAXDSP_TEST_DATA does not name the folder of test data")
    return Path(os.environ["JAXDSP_TEST_DATA"])
