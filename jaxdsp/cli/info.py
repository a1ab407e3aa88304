"""Print versions, devices, and which implementation each operation gets and why."""

import argparse
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import jaxlib
import numpy as np

import jaxdsp

from .. import ffi
from .._operation import HAS_TRITON, OPERATIONS


def add_parser(subparsers: Any) -> None:
    subparsers.add_parser("info", help="show what runs where, and why", description=__doc__).set_defaults(run=run)


def _typical_calls() -> Iterator[tuple[str, Callable[..., Any], Sequence[tuple[tuple[int, ...], str]]]]:
    """The choice depends on shapes and dtypes, so each operation is shown with a call of a usual size."""
    voltages, weights = ((64, 4096, 2, 64, 2), "int8"), ((64, 256, 2, 64, 2), "int8")
    matrices = [((4096, 4096), "float32")] * 2
    images = [((64, 32, 32, 64), "float32"), ((3, 3, 64, 64), "float32")]
    multiplier = jaxdsp.Truncated(8, 4)
    yield "dp4a", jaxdsp.dp4a, [((2**20,), "int8")] * 2
    yield "correlate", jaxdsp.correlate, [voltages]
    yield "correlate", jaxdsp.correlate, [(voltages[0][:-1], "complex64")]
    for name in ("beamform", "beamform_power", "beamform_coherency"):
        yield name, getattr(jaxdsp, name), [voltages, weights]
    yield "beamform_power", jaxdsp.beamform_power, [voltages, (weights[0][:-1], "complex64")]
    yield "channelize", jaxdsp.channelize, [((2**18, 2, 16, 2), "int8"), ((8, 1024), "float32")]
    yield "xnor_matmul", lambda a, b: jaxdsp.xnor_matmul(a, b, length=2**17), [((4096, 4096), "uint32")] * 2
    yield "binary_matmul", jaxdsp.binary_matmul, matrices
    yield "binary_conv", jaxdsp.binary_conv, images
    yield "approx_matmul", lambda a, b: jaxdsp.approx_matmul(a, b, multiplier), matrices
    yield "approx_conv", lambda x, kernel: jaxdsp.approx_conv(x, kernel, multiplier), images


def _choices(jaxpr: Any, backend: str) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if operation := OPERATIONS.get(equation.primitive.name):
            yield operation.explain(backend, [variable.aval for variable in equation.invars], **equation.params)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _choices(inner, backend)


def _status(probe: Callable[[], str]) -> str:
    try:
        return probe()
    except ffi.Unavailable as error:
        return f"no: {error}"


def run(args: argparse.Namespace) -> None:
    facts = {
        "jaxdsp-kernels": jaxdsp.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "devices": ", ".join(f"{device} ({device.device_kind})" for device in jax.local_devices()),
        "launcher": _status(lambda: ffi.load_launcher() and "built"),
        "NVRTC": _status(lambda: ".".join(map(str, ffi.nvrtc_version()))),
        "CUDA kernels": _status(lambda: f"for {ffi.usable_gpu().architecture}"),
        "Pallas kernels": "when named" if HAS_TRITON else "no: this JAX has no Triton back end (the `pallas` extra)",
    }
    for name, fact in facts.items():
        print(f"{name:16}{fact}")
    print("\nDefault implementations, for calls of a usual size:")
    backend = "cuda" if "cuda" in jax.extend.backend.get_backend().platform_version.lower() else "cpu"
    for name, function, operands in _typical_calls():
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*operand) for operand in operands))
        dtypes = ", ".join(dtype for _, dtype in operands)
        print(f"  {f'{name}({dtypes})':36}{'; '.join(dict.fromkeys(_choices(jaxpr.jaxpr, backend)))}")
