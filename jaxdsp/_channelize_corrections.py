"""The filter bank's delays, phases and gains, as whole shifts of each stream and factors for each channel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks
from ._channelize_state import ChannelizerState


def split_delays(delays: Any, max_delay: int | None, state: ChannelizerState | None) -> tuple[int, Any]:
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


def factors(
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
    product = _checks.broadcastable("gains", jnp.ones(()) if gains is None else gains, shape).astype(complex_)
    bins = np.arange(channels) / (2 * channels) if real else (np.arange(channels) - channels // 2) / channels
    slope = (2 * np.pi * bins).astype(precision).reshape(*(1,) * len(batch), -1, 1, 1)
    for name, values, radians in (("phases", phases, 1), ("delays", fraction, slope)):
        if values is not None:
            if jnp.iscomplexobj(values):
                raise TypeError(f"{name} has dtype {values.dtype}, but must be real")
            angles = _checks.broadcastable(name, values, (*batch, pols, antennas))[..., None, :, :]
            angles = angles.astype(precision) * radians
            product *= jax.lax.complex(jnp.cos(angles), jnp.sin(angles))
    if product.shape[-2:] != (1, 1):
        product = jnp.broadcast_to(product, (*product.shape[:-2], pols, antennas))
    return product.reshape(*product.shape[:-2], math.prod(product.shape[-2:])).swapaxes(-1, -2)
