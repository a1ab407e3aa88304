import functools

import jax
import numpy as np

import jaxdsp
from operations import Entry, KernelCall
from operations.beamform import TOLERANCE, beams, coherency, power
from support import complex64, int8

FUNCTIONS = {"voltage": jaxdsp.beamform, "power": jaxdsp.beamform_power, "coherency": jaxdsp.beamform_coherency}


def function(detector, integrate, **options):
    return functools.partial(
        FUNCTIONS[detector], **options, **({} if detector == "voltage" else {"integrate": integrate})
    )


def detected(detector, integrate, voltages, weights):
    if detector == "voltage":
        return beams(voltages, weights)
    return {"power": power, "coherency": coherency}[detector](voltages, weights, integrate)


def operand(rng, dtype, *shape):
    return int8(rng, *shape, 2) if dtype == "int8" else complex64(rng, *shape)


def entry(detector, voltages, weights):
    return Entry(
        f"beamform-{detector}-{voltages}-{weights}",
        function(detector, 3),
        lambda rng: (operand(rng, voltages, 12, 2, 5), operand(rng, weights, 3, 2, 5)),
        functools.partial(detected, detector, 3),
        TOLERANCE,
        implementations=("reference", "cuda"),
    )


ENTRIES = [entry("power", "int8", "complex64"), entry("coherency", "complex64", "int8")]


def gradient(forward, index):
    return lambda *operands, **options: jax.grad(lambda *x: (forward(*x, **options) ** 2).sum(), index)(*operands)


FLAG = ((25, 4000, 1, 38), np.complex64)
MEERKAT = ((64, 51200, 2, 64, 2), np.int8), ((64, 1024, 2, 64), np.complex64)
LARGE_ARRAY = ((8, 4096, 2, 509), np.complex64), ((8, 100, 2, 509, 2), np.int8)
KERNEL_CALLS = [
    KernelCall("flag-25x14", function("coherency", 40), (FLAG, ((25, 7, 2, 38), np.complex64))),
    KernelCall("flag-25x280", function("coherency", 40), (FLAG, ((25, 140, 2, 38), np.complex64))),
    KernelCall("beam-float-weights-and-gradient", gradient(function("power", 16), 1), MEERKAT),
    KernelCall("beam-float-large-array", function("voltage", 1), LARGE_ARRAY),
]
