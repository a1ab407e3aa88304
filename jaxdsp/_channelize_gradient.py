"""The filter bank's reverse derivative on CUDA, for one item. `ffi.channelize` describes the operands."""

import jax
import jax.numpy as jnp
import numpy as np

from . import _channelize_reference as reference
from ._batch import sum_to
from ._operation import Site
from .ffi import channelize as kernels

_TAIL, _SAMPLES, _TAPS, _GAINS = 0, 1, 2, 4


def pullback(
    site: Site,
    tail: jax.Array,
    samples: jax.Array,
    taps: jax.Array,
    offsets: jax.Array,
    gains: jax.Array,
    valid: jax.Array,
    seeds: jax.Array,
    cotangent: jax.Array,
    *,
    wrt: tuple[int, ...],
    **flags: bool,
) -> list[jax.Array]:
    """The cotangents of the operands numbered `wrt`. XLA drops the others' work."""
    gpu, items, real = site.gpu, site.items, flags["real"]
    ones = jnp.ones((1, 1), gains.dtype)
    bins = kernels.channelize(gpu, items, tail, samples, taps, offsets, ones, valid, seeds, **flags)
    if flags["masked"]:
        cotangent = jnp.where(valid[None], cotangent, 0)
    filtered = _through_fft(cotangent * gains.T[:, None], real)

    def fir(tail: jax.Array, samples: jax.Array) -> jax.Array:
        return reference.fir(tail, samples, taps, offsets, spectra=len(valid), real=real, delayed=flags["delayed"])

    numbers = jax.lax.collapse(jnp.stack([filtered.real, filtered.imag], -1), 2).swapaxes(0, 1)
    pulled = dict(zip((_TAIL, _SAMPLES), jax.vjp(fir, tail, samples)[1](numbers), strict=True))
    pulled[_TAPS] = kernels.taps_cotangent(gpu, items, tail, samples, taps, offsets, filtered, **flags)
    pulled[_GAINS] = sum_to(jnp.sum(cotangent * bins, 1).T, gains.shape)
    return [pulled[i] for i in wrt]


def _through_fft(channels: jax.Array, real: bool) -> jax.Array:
    """From the cotangent `(channel, spectrum, input)` to that of the filtered frames, `(spectrum, input, point)`.

    A point's parts are two of a frame's numbers. So real frames too take one complex FFT, of half their length.
    """
    points = len(channels)
    bins = channels if real else jnp.fft.ifftshift(channels, 0)
    mirrored = jnp.roll(bins[::-1], 1, 0).conj()
    if not real:
        return jnp.fft.fft(jnp.moveaxis(mirrored, 0, -1))
    turn = 1j * np.exp(-1j * np.pi * np.arange(points) / points)[:, None, None]
    own, other = ((1 + turn) / 2).astype(bins.dtype), ((1 - turn) / 2).astype(bins.dtype)
    other[0] = own[0]  # Bin 0 is its own mirror image, in place of the Nyquist bin.
    return jnp.fft.fft(jnp.moveaxis(own * bins + other * mirrored, 0, -1))
