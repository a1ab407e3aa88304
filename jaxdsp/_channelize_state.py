"""What the filter bank carries between stretches of a stream: the samples that it still needs, and their validity."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks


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


def padded(x: jax.Array, axis: int, count: int) -> jax.Array:
    return jnp.pad(x, [(0, count * (i == axis)) for i in range(x.ndim)])


def start(x: jax.Array, axis: int, max_delay: int) -> ChannelizerState:
    nothing = jax.lax.slice_in_dim(x, 0, 0, axis=axis)
    clipped = jnp.zeros_like(nothing, jnp.uint32).sum((axis, *range(axis + 3, x.ndim)), jnp.uint32)
    tail = padded(nothing, axis, max_delay)
    return ChannelizerState(tail, None, jnp.int32(max_delay), jnp.uint32(0), clipped, max_delay)


def continued(state: ChannelizerState, x: jax.Array, axis: int) -> ChannelizerState:
    tail = state.tail
    if tail.dtype != x.dtype or (tail.shape[:axis], tail.shape[axis + 1 :]) != (x.shape[:axis], x.shape[axis + 1 :]):
        raise ValueError(
            f"samples is {x.dtype} {x.shape}, but may differ only in time from the state's {tail.dtype} {tail.shape}"
        )
    return state


def rest(tail: jax.Array, x: jax.Array, used: int, axis: int) -> jax.Array:
    """What follows the first `used` samples of the tail and `x`."""
    from_tail = min(used, tail.shape[axis])
    parts = zip((tail, x), (from_tail, used - from_tail), strict=True)
    return jnp.concatenate([jax.lax.slice_in_dim(part, start, None, axis=axis) for part, start in parts], axis)


def joined_mask(state: ChannelizerState, valid: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
    """The validity of the tail and the new samples, still broadcast along every axis but time."""
    if valid is None and state.tail_valid is None:
        return None
    masks = [_checks.mask("valid", True if valid is None else valid, shape)]
    masks.insert(0, jnp.ones((1,) * len(shape), bool) if state.tail_valid is None else state.tail_valid)
    *batch, pols, antennas = np.broadcast_shapes(*(mask.shape[:-3] + mask.shape[-2:] for mask in masks))
    sized = zip(masks, (state.tail.shape[len(batch)], shape[-3]), strict=True)
    return jnp.concatenate([jnp.broadcast_to(mask, (*batch, time, pols, antennas)) for mask, time in sized], -3)


def clean_windows(mask: jax.Array, offsets: jax.Array | None, spectra: int, count: int, frame: int) -> jax.Array:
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
