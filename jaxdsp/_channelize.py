"""The polyphase filter bank: streams of samples to channels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from . import _channelize_corrections as corrections
from . import _channelize_reference as reference
from . import _channelize_state as carried
from . import _checks
from ._channelize_gradient import pullback
from ._channelize_state import ChannelizerState
from ._operation import Implementation, Operation, Site
from .ffi import channelize as kernels

REAL_DTYPES = (jnp.int8, jnp.int16, jnp.float32, jnp.float64)


def filter_taps(taps: int, frame: int) -> NDArray[np.float32]:
    """A Hann-windowed sinc one channel wide, `(taps, frame)`, under which white noise keeps its variance."""
    length = _checks.integer("taps", taps) * _checks.integer("frame", frame)
    place = (np.arange(length) + 0.5) / length - 0.5
    weights = np.sinc(taps * place) * np.cos(np.pi * place) ** 2
    return (weights / np.linalg.norm(weights)).reshape(taps, frame).astype(np.float32)


def channelize(
    samples: ArrayLike,
    taps: ArrayLike,
    state: ChannelizerState | None = None,
    *,
    real: bool = False,
    delays: ArrayLike | None = None,
    max_delay: int | None = None,
    phases: ArrayLike | None = None,
    gains: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    dither: jax.Array | None = None,
    return_valid: bool = False,
    implementation: Implementation | None = None,
) -> tuple:
    """`X[k, s] = gain exp(i phase) sum_n taps.ravel()[n] x(s frame + n + delay) exp(-2 pi i k n / frame)`.

    A call returns every spectrum that the samples so far complete, and keeps the rest in the state. So however a
    stream is cut, its spectra are the same. After the first call, stretches of whole frames keep the state's shape.

    Args:
        samples: `(..., time, pol, antenna)` complex64, or int8 with a last axis of 2.
        taps: Real `(tap, frame)`, as from `filter_taps`.
        state: From the last call, or None to start a stream.
        real: Whether the samples are real (int8, int16 or float32, with no axis of 2). Then there are `frame / 2`
            channels, from 0 to just below the Nyquist frequency. Otherwise `k` runs from `-(frame // 2)` up.
        delays: Samples by which each input is late; broadcasts to `(..., pol, antenna)`. The nearest whole number
            shifts the stream, and the rest turns the phase of each channel.
        max_delay: A bound on the delays' magnitude for the whole stream, and how far the filter looks ahead. By
            default it is that of the first call's delays, which then have to be concrete.
        phases: Radians to add; broadcasts to `(..., pol, antenna)`.
        gains: Real or complex factors; broadcasts to `(..., channel, pol, antenna)`.
        valid: Bool, false for lost or flagged samples; broadcasts to `(..., time, pol, antenna)`. A spectrum is zero,
            invalid and free of clipping if it draws on such a sample or one from before the stream, or if its traced
            delay exceeds `max_delay`.
        dtype: int8 rounds as `quantize` does, and counts clipping in the state. The default is complex.
        dither: A random key, the same in every call, for uniform noise of one step before rounding to int8.
        return_valid: Whether also to return which spectra are valid, `(..., 1, time, pol, antenna)`.
        implementation: "reference", "cuda", or None for the fastest.

    Returns:
        Voltages `(..., channel, time, pol, antenna[,2])` in ascending baseband frequency, and the next state.
    """
    if real:
        x = _checks.typed("samples", samples, *REAL_DTYPES)
        _checks.axes("samples", x, _checks.VOLTAGE_AXES)
    else:
        x = _checks.complex_array("samples", samples, _checks.VOLTAGE_AXES)
    if state is not None and not isinstance(state, ChannelizerState):
        raise TypeError(f"state is a {type(state).__name__}, but must be None or the state from the last call")
    if dither is not None and not hasattr(dither, "dtype"):
        raise TypeError(f"dither is {dither!r}, but must be None or a key such as jax.random.key(0)")
    max_delay, delay_parts = corrections.split_delays(delays, max_delay, state)
    named = {"phases": phases, "gains": gains, "valid": valid}
    results = _channelize(
        x,
        _checks.array("taps", taps),
        state,
        delay_parts,
        dither,
        **{name: None if value is None else _checks.array(name, value) for name, value in named.items()},
        real=bool(real),
        max_delay=max_delay,
        dtype=None if dtype is None else np.dtype(dtype),
        implementation=implementation,
    )
    return results if return_valid else results[:2]


@functools.partial(jax.jit, static_argnames=("real", "max_delay", "dtype", "implementation"))
def _channelize(
    x: jax.Array,
    taps: jax.Array,
    state: ChannelizerState | None,
    delays: tuple[jax.Array, jax.Array] | None,
    dither: jax.Array | None,
    *,
    phases: jax.Array | None,
    gains: jax.Array | None,
    valid: jax.Array | None,
    real: bool,
    max_delay: int,
    dtype: np.dtype | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, ChannelizerState, jax.Array]:
    shape = x.shape if real else _checks.complex_shape(x)
    batch, (length, *paths), axis = shape[:-3], shape[-3:], len(shape) - 3
    taps, quantized = _weights(taps, x, gains, real, dtype), dtype == jnp.int8
    if dither is not None and not quantized:
        raise ValueError(f"dtype is {dtype}, but dither needs int8")
    count, frame = taps.shape
    channels, inputs = frame // 2 if real else frame, math.prod(paths)
    state = carried.start(x, axis, max_delay) if state is None else carried.continued(state, x, axis)
    spectra = max(0, (state.tail.shape[axis] + length - 2 * max_delay) // frame - count + 1)
    rows, used = (*batch, spectra, *paths), spectra * frame

    whole, fraction = delays or (jnp.int32(0), None)
    whole = jnp.broadcast_to(_checks.broadcastable("delays", whole, (*batch, *paths)), (*batch, *paths))
    offsets = (max_delay + whole).clip(0, 2 * max_delay)[..., None, :, :]
    starts = frame * jax.lax.broadcasted_iota(jnp.int32, rows, axis).clip(max=max_delay // frame + 1) + offsets
    good = (abs(whole) <= max_delay)[..., None, :, :] & (starts >= state.lead)
    mask = carried.joined_mask(state, valid, shape)
    if valid is not None and jnp.issubdtype(x.dtype, jnp.inexact):
        x = jnp.where(_checks.mask("valid", valid, shape), x, 0)  # A flagged NaN would reach the gradients.
    if mask is not None and spectra:
        good &= carried.clean_windows(mask, offsets if max_delay else None, spectra, count, frame)

    factors = corrections.factors(gains, phases, fraction, (*batch, channels, *paths), taps.dtype, real)
    seeds = jnp.zeros(rows, jnp.uint32)
    if dither is not None:  # Keyed by the spectrum's number, the noise does not depend on how the stream is cut.
        numbers = state.spectra + jnp.arange(spectra, dtype=jnp.uint32)
        draw = jax.vmap(lambda n: jax.random.bits(jax.random.fold_in(dither, n), (*batch, *paths), jnp.uint32), 0, axis)
        seeds = draw(numbers)

    def merged(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[: axis + 1], inputs, *array.shape[axis + 3 :])

    rank = x.ndim - axis - 1
    results = _filter_bank(
        merged(carried.padded(state.tail, axis, 1)),
        merged(x),
        taps,
        offsets.reshape(*batch, inputs),
        factors,
        merged(good),
        merged(seeds),
        ranks=[rank, rank, 2, 1, 2, 2, 2],
        implementation=implementation,
        real=real,
        delayed=max_delay > 0,
        masked=max_delay > 0 or delays is not None or mask is not None,
        quantized=quantized,
        dithered=dither is not None,
    )
    voltages, clipped = results if quantized else (results, jnp.zeros_like(seeds))
    after = ChannelizerState(
        tail=carried.rest(state.tail, x, used, axis),
        tail_valid=None if mask is None else mask[..., used:, :, :],
        lead=jnp.maximum(state.lead - min(used, max_delay), 0),
        spectra=state.spectra + np.uint32(spectra),
        clipped=state.clipped + clipped.reshape(rows).astype(jnp.uint32).sum(axis, jnp.uint32),
        max_delay=max_delay,
    )
    return voltages.reshape(*batch, channels, spectra, *paths, *(2,) * quantized), after, good[..., None, :, :, :]


def _weights(taps: jax.Array, x: jax.Array, gains: jax.Array | None, real: bool, dtype: np.dtype | None) -> jax.Array:
    """The taps, in the precision of the whole computation."""
    if not jnp.issubdtype(taps.dtype, jnp.floating):
        raise TypeError(f"taps has dtype {taps.dtype}, but must be float32")
    if taps.ndim != 2 or taps.size == 0 or (real and taps.shape[1] % 2):
        raise ValueError(f"taps has shape {taps.shape}, but needs (tap, frame), with an even frame for real samples")
    if dtype is not None and (dtype.name not in ("int8", "complex64", "complex128") or jnp.result_type(dtype) != dtype):
        raise TypeError(f"dtype is {dtype}, but must be int8, complex64 or, with x64 on, complex128")
    doubles = (a is not None and a.dtype in (jnp.float64, jnp.complex128) and not a.weak_type for a in (taps, x, gains))
    double = dtype == jnp.complex128 or (dtype != jnp.complex64 and any(doubles))
    return taps.astype(jnp.float64 if double else jnp.float32)


def _cuda(site: Site, *operands: jax.Array, **params: Any) -> Any:
    return kernels.channelize(site.gpu, site.items, *operands, **params)


_filter_bank = Operation("channelize", {"reference": reference.channelize, "cuda": _cuda}, pullback={"cuda": pullback})
