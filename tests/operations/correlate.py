import functools

import numpy as np

import jaxdsp
from operations import ALL, Entry, KernelCall, pick, size
from support import as_complex, complex64, int8


def visibilities(voltages):
    """complex128, which holds these sums exactly."""
    x = as_complex(voltages)
    *batch, samples, pols, antennas = x.shape
    x = x.reshape(*batch, samples, pols * antennas)
    return (x.swapaxes(-1, -2) @ x.conj()).reshape(*batch, pols, antennas, pols, antennas)


def dot_fours(a, b, c=0):
    products = a.astype(np.int64) * b
    return (products.reshape(*products.shape[:-1], products.shape[-1] // 4, 4).sum(-1) + c).astype(np.int32)


ENTRIES = [
    Entry("correlate", jaxdsp.correlate, lambda rng: (int8(rng, 75, 2, 3, 2),), visibilities),
    Entry(
        "correlate-complex",
        functools.partial(jaxdsp.correlate, integrate=5),
        lambda rng: (complex64(rng, 10, 2, 3),),
        lambda x: visibilities(x.reshape(2, 5, 2, 3)),
        tolerance=1e-6,
        implementations=("reference",),
    ),
    Entry(
        "dp4a",
        jaxdsp.dp4a,
        lambda rng: (int8(rng, 28), int8(rng, 28), rng.integers(-(2**31), 2**31, 7, np.int32)),
        dot_fours,
    ),
]

KERNEL_CALLS = [
    KernelCall("correlate-61", jaxdsp.correlate, (((512, 16381, 1, 61, 2), np.int8),)),
    KernelCall("correlate-150", jaxdsp.correlate, (((256, 3072, 2, 75, 2), np.int8),)),
    KernelCall("correlate-1024", jaxdsp.correlate, (((32, 8192, 2, 512, 2), np.int8),)),
    KernelCall("correlate-dp4a", jaxdsp.correlate, (((32, 8192, 2, 61, 2), np.int8),), "cuda_simt"),
    KernelCall("dp4a", jaxdsp.dp4a, (((3, 4096), np.int8), ((4096,), np.int8), ((3, 1024), np.int32))),
]


def draw_correlate(rng, sizes=None):
    pols, windows = pick(rng, 1, 2), pick(rng, 1, 1, 3)
    samples, antennas = sizes or (size(rng, most) for most in pick(rng, (1500, 100), (1500, 40), (140_000, 3)))
    shape, integrate = (windows * samples, pols, antennas), samples if windows > 1 else None
    kind = pick(rng, "int32" if samples < 2**16 else "sums", "sums", "sums", "means", "complex")
    options = {"integrate": integrate, "average": kind == "means", "dtype": np.int32 if kind == "int32" else None}

    def oracle(x):
        v = visibilities(x.reshape(windows, samples, *x.shape[1:]) if integrate else x)
        return np.stack([v.real, v.imag], -1) if kind == "int32" else v / samples if kind == "means" else v

    return Entry(
        f"correlate {shape} {kind} of {samples}",
        functools.partial(jaxdsp.correlate, **options),
        lambda rng: (complex64(rng, *shape) if kind == "complex" else int8(rng, *shape, 2),),
        oracle,
        tolerance={"complex": 2e-6, "means": 2e-7}.get(kind, 0),
        implementations=("reference",) if kind == "complex" else ALL,
    )


def draw_large_correlate(rng):
    return draw_correlate(rng, (511 + size(rng, 600), 96 + size(rng, 100)))


def draw_dp4a(rng):
    groups, count = size(rng, 5000), pick(rng, 2, 3)
    return Entry(
        f"dp4a {groups} of {count} operands",
        jaxdsp.dp4a,
        lambda rng: (*int8(rng, 2, 4 * groups), rng.integers(-(2**31), 2**31, groups, np.int32))[:count],
        dot_fours,
    )


DRAWS = [draw_correlate, draw_large_correlate, draw_dp4a]
