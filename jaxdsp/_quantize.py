"""Complex floats to the int8 pairs that the kernels take."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


@jax.jit
def quantize(x: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`x * scale`, rounded half to even and clipped to +-127. A part that is NaN gives 0.

    Args:
        x: complex `(...)`.
        scale: a real or complex factor that broadcasts against `x`.

    Returns:
        int8 `(..., 2)`: real and imaginary parts.
    """
    x, scale = jnp.asarray(x), jnp.asarray(scale)
    if not jnp.iscomplexobj(x):
        raise TypeError(f"x has dtype {x.dtype}, but needs complex64")
    try:
        shape = jnp.broadcast_shapes(x.shape, scale.shape)
    except ValueError:
        raise ValueError(f"scale has shape {scale.shape}, but needs to broadcast against x's {x.shape}") from None
    x, scale = jnp.broadcast_to(x, shape), jnp.broadcast_to(scale, shape)
    with jax.numpy_dtype_promotion("standard"):
        if jnp.iscomplexobj(scale):
            x, scale = x * scale, 1
        parts = x.real * scale, x.imag * scale  # A complex product would spread one part's NaN to the other.
    scaled = jnp.stack(parts, axis=-1)
    return jnp.where(jnp.isnan(scaled), 0, jnp.clip(jnp.rint(scaled), -127, 127)).astype(jnp.int8)
