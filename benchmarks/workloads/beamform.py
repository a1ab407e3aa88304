"""The beamformers on int8 voltages and int8 weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdsp

from . import Workload, random
from .correlate import CHANNEL_HZ

FUNCTIONS = {"power": jaxdsp.beamform_power, "coherency": jaxdsp.beamform_coherency, "voltage": jaxdsp.beamform}


def plain_xla(x: jax.Array, w: jax.Array, integrate: int) -> jax.Array:
    """Two int8 products and a reduction, eight channels at a time. It is wrong for a weight of -128."""

    def one_channel(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, w = operands
        rows = (lax.collapse(r.swapaxes(0, 1), 2) for r in (w * jnp.array([1, -1], jnp.int8), w[..., ::-1]))
        parts = (jnp.einsum("pbk,tpk->pbt", r, lax.collapse(x, 2), preferred_element_type=jnp.int32) for r in rows)
        re, im = (part.astype(jnp.float32) for part in parts)
        return (re * re + im * im).reshape(*re.shape[:2], -1, integrate).sum((0, 3))

    if len(x) == 1 and x.shape[1] % (64 * 1024) == 0:  # The beams of one long channel would not fit in memory.
        pieces = plain_xla(x.reshape(64, -1, *x.shape[2:]), jnp.repeat(w, 64, 0), integrate)
        return lax.collapse(pieces.swapaxes(0, 1), 1)[None]
    return lax.map(one_channel, (x, w), batch_size=8)


def with_blas(x: jax.Array, w: jax.Array, integrate: int) -> Callable[[], Any]:
    samples, weights = (np.asarray(v, np.float32).view(np.complex64)[..., 0].swapaxes(1, 2) for v in (x, w))

    def one_channel(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        y = (w @ x.swapaxes(1, 2)).view(np.float32).reshape(*w.shape[:2], -1, 2 * integrate)
        return np.einsum("pbwk,pbwk->bw", y, y)

    return lambda: list(map(one_channel, samples, weights))


def row(
    name: str,
    antennas: int,
    beams: int,
    *,
    channels: int = 64,
    samples: int = 51200,
    pols: int = 2,
    integrate: int = 16,
    detector: str = "power",
    lowest_weight: int = -127,
    **fields: Any,
) -> Workload:
    def operands(shrink: int) -> list[jax.Array]:
        count = max(1, channels // shrink)
        x = random(0, (count, samples * channels // (shrink * count), pols, antennas, 2), jnp.int8)
        return [x, jnp.maximum(random(1, (count, beams, pols, antennas, 2), jnp.int8), lowest_weight)]

    shape = f"{channels:,} channels, {samples:,} samples, {pols} pols, {antennas} antennas, {beams:,} beams, {detector}"
    function: Callable[..., Any] = FUNCTIONS[detector]  # type: ignore[assignment]
    if detector != "voltage":
        shape, function = f"{shape} over {integrate:,} samples", functools.partial(function, integrate=integrate)
    if detector == "power" and lowest_weight > -128:
        fields |= {"numpy": functools.partial(with_blas, integrate=integrate)}
        fields.setdefault("xla", functools.partial(plain_xla, integrate=integrate))
    return Workload(
        name,
        shape + ", weights with -128" * (lowest_weight == -128),
        function,
        operands,
        work={"int8": 8 * channels * samples * pols * antennas * beams},
        signal_seconds=samples / CHANNEL_HZ,
        cpu_shrink=32,
        **fields,
    )


other = functools.partial(row, headline=False)

WORKLOADS = [
    row("beam-32x512", 32, 512, required=1.2, goal=0.8, quoted={"original": 14.7}),
    row("beam-64x1024", 64, 1024, required=2.7, goal=2.2, quoted={"original": 48.6, "ccglib": 20.5}),
    row("beam-64x32", 64, 32, required=0.26, goal=0.22, quoted={"original": 1.54}),
    other("beam-32x512-full-range", 32, 512, lowest_weight=-128, neighbour="beam-32x512"),
    other("beam-64x1024-full-range", 64, 1024, lowest_weight=-128, neighbour="beam-64x1024"),
    other("beam-64x1024-coherency", 64, 1024, detector="coherency"),
    other("beam-64x32-voltage", 64, 32, detector="voltage"),
    other("beam-29x500-ragged", 29, 500, samples=51195, integrate=15, neighbour="beam-32x512"),
    other("beam-61x1000-ragged", 61, 1000, samples=51187, integrate=17, neighbour="beam-64x1024"),
    other("beam-65x1025-ragged", 65, 1025, neighbour="beam-64x1024"),
    other("beam-61x33-ragged", 61, 33, samples=51184, neighbour="beam-64x32"),
    other("beam-one-channel", 64, 1024, channels=1, samples=64 * 51200, neighbour="beam-64x1024"),
    other("beam-one-pol", 64, 1024, pols=1, neighbour="beam-64x1024"),
    other("beam-one-window", 64, 1024, integrate=51200, neighbour="beam-64x1024"),
    other("beam-every-sample", 64, 32, integrate=1),
    other("beam-ata", 42, 2, channels=192, samples=8192, integrate=32),
    other("beam-lofar", 48, 127, channels=256, samples=3072, integrate=6),
    other("beam-lwa", 256, 256, channels=16),
    other("beam-chime", 1024, 1024, channels=8, samples=24576, integrate=384),
    other("beam-chime-ragged", 1021, 1000, channels=8, samples=24576, integrate=384, neighbour="beam-chime"),
    other("beam-one-block", 1024, 64, channels=1, samples=1024),
    other("beam-tiny", 8, 16, channels=4, samples=512),
    other("beam-short", 64, 1024, channels=4096, samples=256),
    Workload(
        "beam-incoherent",
        "64 channels, 51,200 samples, 2 pols, 64 antennas, over 16 samples",
        lambda x, implementation: jaxdsp.incoherent_power(x, integrate=16),
        lambda shrink: [random(0, (64 // shrink, 51200, 2, 64, 2), jnp.int8)],
        implementations=(),
        headline=False,
    ),
]
