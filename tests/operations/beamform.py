import contextlib
import functools

import numpy as np

import jaxdsp
from operations import Entry, KernelCall
from support import as_complex, complex64, int8, small_gpu

TOLERANCE = 2e-6


def each_way(implementation, antennas):
    """Contexts in which long sums over antennas are shared among blocks, and in which they are not."""
    return [contextlib.nullcontext(), *([small_gpu(1)] if implementation == "cuda" and antennas > 100 else [])]


def beams(voltages, weights):
    """complex128 (..., beam, time, pol), which holds sums of int8 operands exactly."""
    return np.moveaxis(as_complex(weights).swapaxes(-2, -3) @ np.moveaxis(as_complex(voltages), -3, -1), -3, -1)


def windowed(terms, integrate):
    return terms.reshape(*terms.shape[:-1], terms.shape[-1] // integrate, integrate).sum(-1)


def power(voltages, weights, integrate=1):
    return windowed((abs(beams(voltages, weights)) ** 2).sum(-1), integrate)


def coherency(voltages, weights, integrate=1):
    x, y = np.moveaxis(beams(voltages, weights), -1, 0)
    products = abs(x) ** 2, abs(y) ** 2, (x * y.conj()).real, (x * y.conj()).imag
    return np.stack([windowed(terms, integrate) for terms in products], -1)


def incoherent(voltages, integrate=1):
    return windowed((abs(as_complex(voltages)) ** 2).sum((-2, -1)), integrate)


ENTRIES = [
    Entry(
        "beamform_power",
        functools.partial(jaxdsp.beamform_power, integrate=3),
        lambda rng: (int8(rng, 21, 2, 5, 2), int8(rng, 3, 2, 5, 2)),
        functools.partial(power, integrate=3),
        TOLERANCE,
    ),
    Entry(
        "beamform_coherency",
        functools.partial(jaxdsp.beamform_coherency, integrate=5),
        lambda rng: (complex64(rng, 10, 1, 7), complex64(rng, 3, 2, 7)),
        functools.partial(coherency, integrate=5),
        TOLERANCE,
    ),
    Entry(
        "beamform",
        jaxdsp.beamform,
        lambda rng: (int8(rng, 7, 2, 3, 2), complex64(rng, 5, 1, 3)),
        beams,
        TOLERANCE,
        implementations=("reference", "cuda"),
    ),
    Entry(
        "incoherent_power",
        lambda voltages, implementation=None: jaxdsp.incoherent_power(voltages, integrate=2),
        lambda rng: (complex64(rng, 6, 2, 3),),
        functools.partial(incoherent, integrate=2),
        TOLERANCE,
        implementations=("reference",),
    ),
]


def call(function, antennas, beams, implementation="cuda", **options):
    operands = ((64, 51200, 2, antennas, 2), np.int8), ((64, beams, 2, antennas, 2), np.int8)
    name = f"{function.__name__}-{antennas}x{beams}-{implementation}"
    return KernelCall(name, functools.partial(function, **options), operands, implementation)


KERNEL_CALLS = [
    call(jaxdsp.beamform_power, 64, 1024, integrate=16),
    call(jaxdsp.beamform_power, 301, 1000, integrate=51200),
    call(jaxdsp.beamform_coherency, 1024, 256, integrate=16),
    call(jaxdsp.beamform_coherency, 61, 1000, integrate=16),
    call(jaxdsp.beamform, 64, 32),
    call(jaxdsp.beamform_power, 64, 32, "cuda_simt", integrate=16),
]
