"""CUDA kernels, compiled by NVRTC for the shape and GPU at hand and launched through `jax.ffi`.

The private modules are the machinery. Each public one plans the tiles of a family of kernels in kernels/.
"""

from . import _launch, _nvrtc
from ._errors import Unavailable, Unsupported
from ._gpu import Gpu, compile_for, current_gpu
from ._kernel import Kernel, TensorMap
from ._launch import TARGETS, launch, load_launcher, may_be_partitioned
from ._nvrtc import version as nvrtc_version

__all__ = [
    "TARGETS",
    "Gpu",
    "Kernel",
    "TensorMap",
    "Unavailable",
    "Unsupported",
    "ceil_div",
    "compile_for",
    "launch",
    "load_launcher",
    "may_be_partitioned",
    "nvrtc_version",
    "scratch_room",
    "usable_gpu",
]

SCRATCH_BYTES = 60 * 2**20  # What intermediate arrays may take, however small the operands are.


def usable_gpu() -> Gpu:
    """The GPU to compile for. Raises `Unavailable` if it, NVRTC or the launcher is missing."""
    gpu = current_gpu()
    _nvrtc.library()
    _launch.register()
    return gpu


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def scratch_room(array_bytes: int, items: int = 1) -> int:
    """The bytes that each item's intermediate arrays may take, beside arrays of its own of `array_bytes`."""
    return max(SCRATCH_BYTES // items, array_bytes // 4)
