"""Stokes parameters from polarisation products."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


@partial(jax.jit, static_argnames="feed")
def stokes(coherency: ArrayLike, *, feed: Literal["linear", "circular"] = "linear") -> jax.Array:
    """I, Q, U and V from the four products of `beamform_coherency`.

    | `feed`     | pols | I       | Q        | U        | V        |
    |------------|------|---------|----------|----------|----------|
    | "linear"   | X, Y | XX + YY | XX - YY  | 2 Re XY* | 2 Im XY* |
    | "circular" | R, L | RR + LL | 2 Re RL* | 2 Im RL* | RR - LL  |

    V is right- minus left-handed power: it is positive when X leads Y by a quarter turn (`Y = -iX`). With X to the
    north, Y to the east and upper-sideband voltages, that is the IAU's sign. The pulsar (PSR/IEEE) sign is the
    opposite. The two rows agree for `R = (X + iY) / sqrt(2)` and `L = (X - iY) / sqrt(2)`.

    Args:
        coherency: floats `(..., 4)`: each pol's power, then the real and imaginary parts of their cross product.
        feed: the basis of the two pols.

    Returns:
        `(..., 4)` in the dtype of `coherency`.
    """
    coherency = jnp.asarray(coherency)
    if feed not in ("linear", "circular"):
        raise ValueError(f"feed is {feed!r}, but needs to be 'linear' or 'circular'")
    if not jnp.issubdtype(coherency.dtype, jnp.floating):
        raise TypeError(f"coherency has dtype {coherency.dtype}, but needs real floats")
    if coherency.shape[-1:] != (4,):
        raise ValueError(f"coherency has shape {coherency.shape}, but needs (..., 4)")
    first, second, real, imag = jnp.unstack(coherency, axis=-1)
    difference, cross = first - second, (2 * real, 2 * imag)
    polarised = (difference, *cross) if feed == "linear" else (*cross, difference)
    return jnp.stack([first + second, *polarised], axis=-1)
