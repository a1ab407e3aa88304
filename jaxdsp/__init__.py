"""Low-precision signal-processing and neural-network kernels as JAX primitives."""

from ._accumulate import Accumulator, accumulate
from ._approx import approx_conv, approx_matmul, approx_multiply
from ._beamform import beamform, beamform_coherency, beamform_power, incoherent_power
from ._binary_conv import binary_conv, xnor_conv
from ._binary_matmul import binary_matmul, xnor_matmul
from ._channelize import channelize, filter_taps
from ._channelize_state import ChannelizerState
from ._correlate import baselines, correlate
from ._dp4a import dp4a
from ._error_metrics import ErrorMetrics, error_map, error_metrics
from ._quantize import quantize
from ._signs import pack_signs, sign, unpack_signs
from ._steering import steering_weights
from ._stokes import stokes
from ._table import Table
from ._truncated import Truncated
from ._unpack import unpack_4bit
from .ffi import Gpu, compile_for

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "ChannelizerState",
    "ErrorMetrics",
    "Gpu",
    "Table",
    "Truncated",
    "accumulate",
    "approx_conv",
    "approx_matmul",
    "approx_multiply",
    "baselines",
    "beamform",
    "beamform_coherency",
    "beamform_power",
    "binary_conv",
    "binary_matmul",
    "channelize",
    "compile_for",
    "correlate",
    "dp4a",
    "error_map",
    "error_metrics",
    "filter_taps",
    "incoherent_power",
    "pack_signs",
    "quantize",
    "sign",
    "steering_weights",
    "stokes",
    "unpack_4bit",
    "unpack_signs",
    "xnor_conv",
    "xnor_matmul",
]
