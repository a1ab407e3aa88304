"""The polyphase filter bank: streams of samples to channels."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from . import _channelize_reference as reference
from . import _checks
from ._operation import Implementation, Operation, Site
from .ffi import channelize as kernels

REAL_DTYPES = (jnp.int8, jnp.int16, jnp.float32, jnp.float64)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChannelizerState:
    """What `channelize` carries from one stretch of a stream to the next.

    Attributes:
        tail: The samples that later spectra still need.
        tail_valid: Which of them are valid, once a call has had `valid`.
        lead: How many of them are padding from before the stream began.
        spectra: uint32, the spectra so far. It wraps, as a hardware counter does.
        clipped: uint32 `(..., pol, antenna)`, the int8 voltages so far that had a part clipped. It wraps too.
        max_delay: The longest delay, in samples, that the tail has room for.
    """

    tail: jax.Array
    tail_valid: jax.Array | None
    lead: jax.Array
    spectra: jax.Array
    clipped: jax.Array
    max_delay: int = dataclasses.field(metadata={"static": True})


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
    max_delay, delay_parts = _split_delays(delays, max_delay, state)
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


def _split_delays(delays: Any, max_delay: int | None, state: ChannelizerState | None) -> tuple[int, Any]:
    """The bound on delays, and their whole and fractional parts. Concrete delays are split in float64."""
    if max_delay is not None:
        max_delay = _checks.integer("max_delay", max_delay, 0)
    if state is not None:
        if max_delay not in (None, state.max_delay):
            raise ValueError(f"max_delay is {max_delay}, but must stay {state.max_delay}, as when the stream began")
        max_delay = state.max_delay
    if delays is None:
        return max_delay or 0, None
    traced = isinstance(delays, jax.core.Tracer)
    if _checks.array("delays", delays).dtype.kind not in "iuf":
        raise TypeError(f"delays has dtype {jnp.asarray(delays).dtype}, but must be real")
    delays = delays.astype(float) if traced else np.asarray(delays, float)
    whole = delays.round()
    if not traced:
        longest = float(np.abs(whole).max(initial=0))
        if not longest <= (2**29 if max_delay is None else max_delay):
            raise ValueError(f"delays reach {longest:g} samples, but must be within max_delay = {max_delay or 2**29}")
        max_delay = int(longest) if max_delay is None else max_delay
    elif max_delay is None:
        raise ValueError("max_delay is None, but traced delays need this bound on their magnitude, in samples")
    return max_delay, (jnp.asarray(whole).clip(-(2**30), 2**30).astype(jnp.int32), jnp.asarray(delays - whole))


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
    state = _start(x, axis, max_delay) if state is None else _continued(state, x, axis)
    spectra = max(0, (state.tail.shape[axis] + length - 2 * max_delay) // frame - count + 1)
    rows, used = (*batch, spectra, *paths), spectra * frame

    whole, fraction = delays or (jnp.int32(0), None)
    whole = jnp.broadcast_to(_checks.broadcastable("delays", whole, (*batch, *paths)), (*batch, *paths))
    offsets = (max_delay + whole).clip(0, 2 * max_delay)[..., None, :, :]
    starts = frame * jax.lax.broadcasted_iota(jnp.int32, rows, axis).clip(max=max_delay // frame + 1) + offsets
    good = (abs(whole) <= max_delay)[..., None, :, :] & (starts >= state.lead)
    mask = _joined_mask(state, valid, shape)
    if valid is not None and jnp.issubdtype(x.dtype, jnp.inexact):
        x = jnp.where(_checks.mask("valid", valid, shape), x, 0)  # A flagged NaN would reach the gradients.
    if mask is not None and spectra:
        good &= _clean_windows(mask, offsets if max_delay else None, spectra, count, frame)

    factors = _factors(gains, phases, fraction, (*batch, channels, *paths), taps.dtype, real)
    seeds = jnp.zeros(rows, jnp.uint32)
    if dither is not None:  # Keyed by the spectrum's number, the noise does not depend on how the stream is cut.
        numbers = state.spectra + jnp.arange(spectra, dtype=jnp.uint32)
        draw = jax.vmap(lambda n: jax.random.bits(jax.random.fold_in(dither, n), (*batch, *paths), jnp.uint32), 0, axis)
        seeds = draw(numbers)

    def merged(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[: axis + 1], inputs, *array.shape[axis + 3 :])

    rank = x.ndim - axis - 1
    results = _filter_bank(
        merged(_padded(state.tail, axis, 1)),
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
        quantized=quantized,
        dithered=dither is not None,
    )
    voltages, clipped = results if quantized else (results, jnp.zeros_like(seeds))
    after = ChannelizerState(
        tail=_rest(state.tail, x, used, axis),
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


def _padded(x: jax.Array, axis: int, count: int) -> jax.Array:
    return jnp.pad(x, [(0, count * (i == axis)) for i in range(x.ndim)])


def _start(x: jax.Array, axis: int, max_delay: int) -> ChannelizerState:
    nothing = jax.lax.slice_in_dim(x, 0, 0, axis=axis)
    clipped = jnp.zeros_like(nothing, jnp.uint32).sum((axis, *range(axis + 3, x.ndim)), jnp.uint32)
    tail = _padded(nothing, axis, max_delay)
    return ChannelizerState(tail, None, jnp.int32(max_delay), jnp.uint32(0), clipped, max_delay)


def _continued(state: ChannelizerState, x: jax.Array, axis: int) -> ChannelizerState:
    tail = state.tail
    if tail.dtype != x.dtype or (tail.shape[:axis], tail.shape[axis + 1 :]) != (x.shape[:axis], x.shape[axis + 1 :]):
        raise ValueError(
            f"samples is {x.dtype} {x.shape}, but may differ only in time from the state's {tail.dtype} {tail.shape}"
        )
    return state


def _rest(tail: jax.Array, x: jax.Array, used: int, axis: int) -> jax.Array:
    """What follows the first `used` samples of the tail and `x`."""
    from_tail = min(used, tail.shape[axis])
    parts = zip((tail, x), (from_tail, used - from_tail), strict=True)
    return jnp.concatenate([jax.lax.slice_in_dim(part, start, None, axis=axis) for part, start in parts], axis)


def _joined_mask(state: ChannelizerState, valid: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
    """The validity of the tail and the new samples, still broadcast along every axis but time."""
    if valid is None and state.tail_valid is None:
        return None
    masks = [_checks.mask("valid", True if valid is None else valid, shape)]
    masks.insert(0, jnp.ones((1,) * len(shape), bool) if state.tail_valid is None else state.tail_valid)
    *batch, pols, antennas = np.broadcast_shapes(*(mask.shape[:-3] + mask.shape[-2:] for mask in masks))
    sized = zip(masks, (state.tail.shape[len(batch)], shape[-3]), strict=True)
    return jnp.concatenate([jnp.broadcast_to(mask, (*batch, time, pols, antennas)) for mask, time in sized], -3)


def _clean_windows(mask: jax.Array, offsets: jax.Array | None, spectra: int, count: int, frame: int) -> jax.Array:
    """Which spectra draw only on valid samples."""
    frames = spectra + count - 1
    streams = jnp.moveaxis(mask, -3, -1)
    if offsets is None:
        streams = streams[..., : frames * frame]
    else:
        shift = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=frames * frame)
        streams = jnp.vectorize(shift, signature="(t),()->(u)")(streams, offsets[..., 0, :, :])
    whole = jnp.moveaxis(streams.reshape(*streams.shape[:-1], frames, frame).all(-1), -1, -3)
    return functools.reduce(jnp.logical_and, (whole[..., i : i + spectra, :, :] for i in range(count)))


def _factors(
    gains: jax.Array | None,
    phases: jax.Array | None,
    fraction: jax.Array | None,
    shape: tuple[int, ...],
    precision: np.dtype,
    real: bool,
) -> jax.Array:
    """What multiplies the FFT's bins: `(..., input or 1, channel or 1)`, for `shape` `(..., channel, pol, antenna)`."""
    *batch, channels, pols, antennas = shape
    complex_ = np.promote_types(precision, np.complex64)
    factors = _checks.broadcastable("gains", jnp.ones(()) if gains is None else gains, shape).astype(complex_)
    bins = np.arange(channels) / (2 * channels) if real else (np.arange(channels) - channels // 2) / channels
    slope = (2 * np.pi * bins).astype(precision).reshape(*(1,) * len(batch), -1, 1, 1)
    for name, values, radians in (("phases", phases, 1), ("delays", fraction, slope)):
        if values is not None:
            if jnp.iscomplexobj(values):
                raise TypeError(f"{name} has dtype {values.dtype}, but must be real")
            angles = _checks.broadcastable(name, values, (*batch, pols, antennas))[..., None, :, :]
            angles = angles.astype(precision) * radians
            factors *= jax.lax.complex(jnp.cos(angles), jnp.sin(angles))
    if factors.shape[-2:] != (1, 1):
        factors = jnp.broadcast_to(factors, (*factors.shape[:-2], pols, antennas))
    return factors.reshape(*factors.shape[:-2], math.prod(factors.shape[-2:])).swapaxes(-1, -2)


def _cuda(site: Site, *operands: jax.Array, **params: Any) -> Any:
    return kernels.channelize(site.gpu, site.items, *operands, **params)


_filter_bank = Operation("channelize", {"reference": reference.channelize, "cuda": _cuda})
