import functools

import jax
import numpy as np
from channelize_oracle import random_samples, spectra

import jaxdsp
from operations import Entry, KernelCall
from operations.correlate import visibilities
from support import as_complex, int8


def channelize(samples, taps, **options):
    return jaxdsp.channelize(samples, taps, **options)[0]


def accumulate(voltages, valid, implementation=None):
    state = jaxdsp.accumulate(None, voltages, valid, implementation=implementation)
    return state.visibilities, state.counts


def flagged_sums(voltages, valid):
    return visibilities(as_complex(voltages) * valid), visibilities(valid + 0j).real


ENTRIES = [
    Entry(
        "channelize",
        functools.partial(channelize, real=True),
        lambda rng: (random_samples(rng, (327, 2, 3), np.float32, True), rng.standard_normal((3, 64), np.float32)),
        lambda samples, taps: spectra(samples, taps, real=True)[0],
        tolerance=1e-6,
        implementations=("reference", "cuda"),
        broadcasts=False,
    ),
    Entry(
        "accumulate",
        accumulate,
        lambda rng: (int8(rng, 75, 2, 3, 2), rng.random((75, 2, 3)) < 0.8),
        flagged_sums,
        implementations=("reference", "cuda"),
        broadcasts=False,
    ),
]


def dithered(samples, taps, gains, implementation=None):
    options = {"real": True, "delays": np.arange(64.0), "dtype": np.int8, "dither": jax.random.key(0)}
    return jaxdsp.channelize(samples, taps, gains=gains, implementation=implementation, **options)


KERNEL_CALLS = [
    KernelCall(
        "channelize-dithered",
        dithered,
        (((527 * 8192, 2, 64), np.int8), ((16, 8192), np.float32), ((4096, 2, 64), np.complex64)),
    ),
    KernelCall("channelize-1000", channelize, (((100_000, 2, 21, 2), np.int8), ((4, 1000), np.float32))),
]
