"""Low-precision signal-processing and neural-network kernels as JAX primitives."""

from ._correlate import baselines, correlate
from ._dp4a import dp4a
from .ffi import Gpu, compile_for

__all__ = [
    "Gpu",
    "baselines",
    "compile_for",
    "correlate",
    "dp4a",
]
