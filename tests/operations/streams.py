import functools

import jax
import numpy as np
from channelize_oracle import random_samples, spectra

import jaxdsp
from operations import Entry, KernelCall, pick, size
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


def taps_gradient(samples, taps, implementation=None):
    return jax.grad(lambda taps: abs(channelize(samples, taps, real=True, implementation=implementation)).sum())(taps)


KERNEL_CALLS = [
    KernelCall("channelize-gradient", taps_gradient, (((100 * 2048, 2, 21), np.int8), ((8, 2048), np.float32))),
    KernelCall(
        "channelize-dithered",
        dithered,
        (((527 * 8192, 2, 64), np.int8), ((16, 8192), np.float32), ((4096, 2, 64), np.complex64)),
    ),
    KernelCall("channelize-1000", channelize, (((100_000, 2, 21, 2), np.int8), ((4, 1000), np.float32))),
    KernelCall("channelize-1009", channelize, (((100_000, 2, 21, 2), np.int8), ((4, 1009), np.float32))),
]


def draw_channelize(rng):
    real, dtype = pick(rng, (True, "int8"), (True, "int16"), (True, "float32"), (False, "int8"), (False, "complex64"))
    frame = pick(rng, 2 ** int(rng.integers(13)), 2 ** int(rng.integers(5, 13)), size(rng, 1500)) * (1 + real)
    count, times, paths = size(rng, 16), size(rng, 40), (pick(rng, 1, 2), size(rng, min(40, 16384 // frame)))
    most = pick(rng, 0, size(rng, frame))
    options = {
        "real": real,
        "max_delay": most,
        "delays": rng.uniform(-most, most, paths),
        "phases": rng.uniform(-3, 3, paths),
    }
    shape = (times + count - 1) * frame + most + int(rng.integers(frame)), *paths
    return Entry(
        f"channelize {dtype} {shape} {real=} taps {count, frame} delays to {most}",
        functools.partial(channelize, **options),
        lambda rng: (random_samples(rng, shape, dtype, real), rng.standard_normal((count, frame), np.float32)),
        lambda samples, taps: spectra(samples, taps, **options)[0],
        tolerance=1e-6,
        implementations=("reference", "cuda"),
    )


def draw_accumulate(rng):
    samples, antennas = (size(rng, most) for most in pick(rng, (1000, 70), (70_000, 3)))
    shape = samples, pick(rng, 1, 2), antennas
    return Entry(
        f"accumulate {shape}", accumulate, lambda rng: (int8(rng, *shape, 2), rng.random(shape) < 0.8), flagged_sums
    )


DRAWS = [draw_channelize, draw_channelize, draw_accumulate]
