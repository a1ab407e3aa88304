"""4+4-bit complex samples to the int8 pairs that the kernels take."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _checks


@functools.partial(jax.jit, static_argnames="real_first")
def unpack_4bit(packed: ArrayLike, *, real_first: bool = True) -> jax.Array:
    """Each byte's two halves, which are in two's complement, as a real and an imaginary part from -8 to 7.

    Args:
        packed: uint8 or int8 `(...)`.
        real_first: whether the real part is the high half, as in GUPPI RAW.

    Returns:
        int8 `(..., 2)`.
    """
    signed = _checks.typed("packed", packed, jnp.uint8, jnp.int8).view(jnp.int8)
    high, low = signed >> 4, (signed << 4) >> 4
    return jnp.stack((high, low) if real_first else (low, high), axis=-1)
