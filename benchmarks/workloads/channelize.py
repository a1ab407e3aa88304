"""The filter bank."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsp

from . import Workload, random

SAMPLE_HZ = 1712e6  # MeerKAT's L-band digitisers.


def plain_xla(samples: jax.Array, taps: jax.Array, gains: jax.Array) -> jax.Array:
    real, (count, frame) = samples.ndim == 3, taps.shape
    x = samples.astype(jnp.float32) if real else samples[..., 0] + 1j * samples[..., 1].astype(jnp.float32)
    frames = x.reshape(len(x), -1).T[:, : len(x) // frame * frame].reshape(-1, len(x) // frame, frame)
    spectra = frames.shape[1] - count + 1
    filtered = sum(frames[:, i : i + spectra] * taps[i] for i in range(count))
    z = gains * (jnp.fft.rfft(filtered)[..., :-1] if real else jnp.fft.fftshift(jnp.fft.fft(filtered), -1))
    return jnp.clip(jnp.rint(jnp.stack([z.real, z.imag], -1)), -127, 127).astype(jnp.int8).transpose(2, 1, 0, 3)


def channelize(samples: jax.Array, taps: jax.Array, gains: jax.Array, **options: Any) -> Any:
    return jaxdsp.channelize(samples, taps, gains=gains, real=samples.ndim == 3, dtype=jnp.int8, **options)


def corrected(samples: jax.Array, taps: jax.Array, gains: jax.Array, **options: Any) -> Any:
    delays = np.random.default_rng(0).uniform(0, 1000, samples.shape[1:3])
    return channelize(samples, taps, gains, delays=delays, phases=delays, dither=jax.random.key(0), **options)


def row(name: str, inputs: int, spectra: int, channels: int, taps: int, real: bool = True, **fields: Any) -> Workload:
    frame, pols = channels * (2 if real else 1), 2 - inputs % 2

    def operands(shrink: int) -> list[jax.Array]:
        shape = ((spectra // shrink + taps - 1) * frame, pols, inputs // pols, *(() if real else (2,)))
        return [random(0, shape, jnp.int8), jnp.asarray(jaxdsp.filter_taps(taps, frame)), jnp.float32(0.3)]

    kind = "real" if real else "complex"
    shape = f"{inputs} {kind} int8 inputs, {spectra:,} spectra, {channels:,} channels, {taps} taps, int8 out"
    defaults = {"function": channelize, "xla": plain_xla, "headline": False}
    return Workload(
        name,
        shape + fields.pop("note", ""),
        operands=operands,
        work={"float32": inputs * spectra * channels * (4 * taps + 5 * math.log2(channels))},
        signal_seconds=spectra * frame / SAMPLE_HZ,
        implementations=(),
        cpu_shrink=64,
        **defaults | fields,
    )


WORKLOADS = [
    row("pfb", 128, 512, 4096, 16, required=3.0, goal=1.5, headline=True),
    row("pfb-ragged", 122, 509, 4096, 16, neighbour="pfb"),
    row("pfb-corrected", 128, 512, 4096, 16, function=corrected, xla=None, note=", with delays, phases and dither"),
    row("pfb-4000", 128, 512, 4000, 16, neighbour="pfb"),
    row("pfb-32k", 2, 2048, 32768, 16),
    row("pfb-8k", 32, 512, 8192, 8),
    row("pfb-chime", 256, 1024, 1024, 4),
    row("pfb-one-dish", 2, 65536, 1024, 16),
    row("pfb-short", 16, 64, 256, 8),
    row("pfb-complex", 84, 4096, 512, 4, real=False),
]
