"""Prepares arrays for Triton: whole tiles, and elements that its offsets reach."""

from typing import Any

import jax
import jax.numpy as jnp

_REACH = 2**31


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    """`x` with zeros, up to a multiple of each of its last axes."""
    every = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, every, strict=True)])


def reachable_dtype(dtype: Any, elements: int) -> Any:
    """How to store a batch with at most so many elements. A kernel casts what it loads back to `dtype`.

    Offsets count elements and are signed, but Pallas widens them to 64 bits only above 4 GiB. So they would wrap in
    2 to 4 GiB of bytes. With two bytes to an element, every array that needs wide offsets gets them.
    """
    return jnp.int16 if jnp.dtype(dtype).itemsize == 1 and elements > _REACH else dtype


def reachable(x: jax.Array, items: int) -> jax.Array:
    """One item of a batch, in its `reachable_dtype`."""
    return x.astype(reachable_dtype(x.dtype, items * x.size))
