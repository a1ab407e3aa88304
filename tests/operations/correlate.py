import functools

import numpy as np

import jaxdsp
from operations import Entry, KernelCall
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
    KernelCall("correlate-1024", jaxdsp.correlate, (((32, 8192, 2, 512, 2), np.int8),)),
    KernelCall("correlate-dp4a", jaxdsp.correlate, (((32, 8192, 2, 61, 2), np.int8),), "cuda_simt"),
    KernelCall("dp4a", jaxdsp.dp4a, (((3, 4096), np.int8), ((4096,), np.int8), ((3, 1024), np.int32))),
]
