"""The filter bank's definition, for one item. `ffi.channelize` describes the operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ._operation import Site
from ._quantize import quantize


def fir(
    tail: jax.Array, samples: jax.Array, taps: jax.Array, offsets: jax.Array, *, spectra: int, real: bool, delayed: bool
) -> jax.Array:
    """The filtered frames `(input, spectrum, number)`, where a complex sample is two numbers."""
    inputs, (count, frame) = len(offsets), taps.shape
    length = (spectra + count - 1) * frame
    streams = jnp.concatenate([tail[:-1], samples]).swapaxes(0, 1)
    if not spectra:
        streams = jnp.zeros_like(streams, shape=(inputs, length, *streams.shape[2:]))
    elif delayed:
        streams = jax.vmap(lambda stream, offset: jax.lax.dynamic_slice_in_dim(stream, offset, length))(
            streams, offsets
        )
    streams = streams[:, :length]
    if real:
        streams = streams[..., None]
    elif jnp.iscomplexobj(streams):
        streams = jnp.stack([streams.real, streams.imag], -1)
    frames = streams.reshape(inputs, spectra + count - 1, frame * streams.shape[-1])
    weights = jnp.repeat(taps, streams.shape[-1], axis=1)
    products = (frames[:, i : i + spectra].astype(taps.dtype) * weights[None, None, i] for i in range(count))
    return functools.reduce(jnp.add, products)


def channelize(
    site: Site,
    tail: jax.Array,
    samples: jax.Array,
    taps: jax.Array,
    offsets: jax.Array,
    gains: jax.Array,
    valid: jax.Array,
    seeds: jax.Array,
    *,
    real: bool,
    delayed: bool,
    masked: bool,
    quantized: bool,
    dithered: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    filtered = fir(tail, samples, taps, offsets, spectra=len(valid), real=real, delayed=delayed)
    if real:
        bins = jnp.fft.rfft(filtered)[..., :-1]
    else:
        bins = jnp.fft.fftshift(jnp.fft.fft(jax.lax.complex(filtered[..., 0::2], filtered[..., 1::2])), axes=-1)

    voltages = (bins * gains[:, None]).T
    if dithered:
        voltages += _dither(seeds, len(voltages)).astype(voltages.dtype)
    if masked:
        voltages = jnp.where(valid[None], voltages, 0)
    if not quantized:
        return voltages
    clipped = (abs(voltages.real) >= 127.5) | (abs(voltages.imag) >= 127.5)
    return quantize(voltages, 1.0), clipped.sum(0, dtype=jnp.int32)


def _dither(seeds: jax.Array, channels: int) -> jax.Array:
    """`(channel, *seeds.shape)`, both parts uniform in (-1/2, 1/2): MurmurHash3's finaliser on a Weyl sequence."""
    bits = seeds[None] + jnp.arange(channels, dtype=jnp.uint32)[:, None, None] * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    halves = bits >> 16, (bits ^ bits >> 16) & 0xFFFF
    return jax.lax.complex(*((half.astype(jnp.float32) + 0.5) / 2**16 - 0.5 for half in halves))
