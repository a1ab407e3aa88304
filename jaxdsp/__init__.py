"""Low-precision signal-processing and neural-network kernels as JAX primitives."""

from ._beamform import beamform, beamform_coherency, beamform_power, incoherent_power
from ._binary_conv import binary_conv, xnor_conv
from ._binary_matmul import binary_matmul, xnor_matmul
from ._correlate import baselines, correlate
from ._dp4a import dp4a
from ._signs import pack_signs, sign, unpack_signs
from .ffi import Gpu, compile_for

__all__ = [
    "Gpu",
    "baselines",
    "beamform",
    "beamform_coherency",
    "beamform_power",
    "binary_conv",
    "binary_matmul",
    "compile_for",
    "correlate",
    "dp4a",
    "incoherent_power",
    "pack_signs",
    "sign",
    "unpack_signs",
    "xnor_conv",
    "xnor_matmul",
]
