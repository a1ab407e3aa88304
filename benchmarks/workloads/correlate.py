"""The correlator and dp4a."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsp

from . import Workload, random

CHANNEL_HZ = 856e6 / 4096  # MeerKAT's L band in 4,096 channels.


def plain_xla(x: jax.Array) -> jax.Array:
    """One int8 product of all real and imaginary parts, in the faster of two layouts for its size."""
    channels, samples, pols, antennas, _ = x.shape
    n = pols * antennas
    if n <= 256:
        z = x.reshape(channels, samples, 2 * n)
        g = jnp.einsum("fti,ftj->fij", z, z, preferred_element_type=jnp.int32).reshape(channels, n, 2, n, 2)
        return jnp.stack([g[:, :, 0, :, 0] + g[:, :, 1, :, 1], g[:, :, 1, :, 0] - g[:, :, 0, :, 1]], -1)
    rows = x.reshape(channels, samples, n, 2).swapaxes(1, 2)
    z = jnp.concatenate([rows[..., 0], rows[..., 1]], 1)
    g = jnp.einsum("fit,fjt->fij", z, z, preferred_element_type=jnp.int32)
    return jnp.stack([g[:, :n, :n] + g[:, n:, n:], g[:, n:, :n] - g[:, :n, n:]], -1)


def with_blas(x: jax.Array) -> Callable[[], Any]:
    z = np.asarray(x, np.float32).view(np.complex64).reshape(*x.shape[:2], -1)
    conjugate = z.conj()
    return lambda: z.swapaxes(1, 2) @ conjugate


def row(name: str, channels: int, inputs: int, samples: int, **fields: Any) -> Workload:
    pols = 2 - inputs % 2
    return Workload(
        name,
        f"{channels:,} channels, {inputs:,} inputs, {samples:,} samples",
        jaxdsp.correlate,
        lambda shrink: [random(0, (max(1, channels // shrink), samples, pols, inputs // pols, 2), jnp.int8)],
        xla=plain_xla,
        numpy=with_blas,
        work={"int8": 4 * channels * samples * inputs * (inputs + 1)},
        signal_seconds=samples / CHANNEL_HZ,
        **fields,
    )


def other(name: str, channels: int, inputs: int, samples: int, neighbour: str | None = None) -> Workload:
    return row(name, channels, inputs, samples, neighbour=neighbour, headline=False)


WORKLOADS = [
    row("corr-12", 320, 12, 1024, required=0.006, goal=0.003, quoted={"original": 0.326, "TCC": 0.038}, cpu_shrink=1),
    row("corr-32", 1024, 32, 16384, required=0.31, goal=0.26, quoted={"original": 306, "TCC": 2.09}),
    row("corr-64", 512, 64, 16384, required=0.42, goal=0.28),
    row("corr-128", 256, 128, 16384, required=0.42, goal=0.29, quoted={"TCC": 0.98}),
    row("corr-1024", 32, 1024, 8192, required=1.2, goal=0.80, quoted={"TCC": 3.68}),
    other("corr-11-ragged", 317, 11, 1021, "corr-12"),
    other("corr-34-ragged", 1000, 34, 16381, "corr-32"),
    other("corr-61-ragged", 500, 61, 16381, "corr-64"),
    other("corr-66-ragged", 500, 66, 16381, "corr-64"),
    other("corr-122-ragged", 256, 122, 16381, "corr-128"),
    other("corr-130-ragged", 256, 130, 16381, "corr-128"),
    other("corr-1022-ragged", 32, 1022, 8191, "corr-1024"),
    other("corr-one-channel", 1, 128, 4_194_304, "corr-128"),
    other("corr-single-dish", 64, 2, 1_048_576),
    other("corr-ata", 192, 84, 8192),
    other("corr-lofar", 256, 152, 3072),
    other("corr-lwa", 96, 704, 2400),
    other("corr-chime", 4, 2048, 12288),
    other("corr-snapshots", 4096, 128, 64),
    other("corr-tiny", 4, 8, 256),
    Workload(
        "dp4a",
        "2^28 int8 pairs",
        jaxdsp.dp4a,
        lambda shrink: [random(seed, (2**28 // shrink,), jnp.int8) for seed in (0, 1)],
        xla=lambda a, b: (a.astype(jnp.int32) * b).reshape(-1, 4).sum(-1),
        implementations=("pallas",),
        headline=False,
    ),
]
