"""Argument checks that several operations share. Each message names the argument, what it got and what it needs."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

VOLTAGE_AXES = ("time", "pol", "antenna")


def array(name: str, value: Any) -> jax.Array:
    """`value` as a JAX array. A list is refused, since its dtype would be a guess."""
    if not isinstance(value, jax.Array | int | float | complex) and not hasattr(value, "dtype"):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array")
    return jnp.asarray(value)


def typed(name: str, value: Any, *dtypes: Any) -> jax.Array:
    """`value` as an array of one of `dtypes`. Nothing is converted."""
    x = array(name, value)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}, but must be {' or '.join(np.dtype(d).name for d in dtypes)}")
    return x


def axes(name: str, x: jax.Array, names: tuple[str, ...]) -> None:
    """Checks that `x` has at least the axes `names`."""
    if x.ndim < len(names):
        raise ValueError(f"{name} has shape {x.shape}, but needs the axes (..., {', '.join(names)})")


def complex_array(name: str, value: Any, names: tuple[str, ...]) -> jax.Array:
    """`value` as a complex array whose last axes are `names`: complex, or int8 with one more axis of 2."""
    x = array(name, value)
    if x.dtype == jnp.int8:
        if x.ndim <= len(names) or x.shape[-1] != 2:
            raise ValueError(
                f"{name} has shape {x.shape}, but as int8 needs the axes (..., {', '.join(names)}, 2), "
                "the last for real and imaginary"
            )
    elif jnp.issubdtype(x.dtype, jnp.complexfloating):
        axes(name, x, names)
    else:
        raise TypeError(f"{name} has dtype {x.dtype}, but must be complex64, or int8 with a last axis of 2")
    return x


def complex_shape(x: Any) -> tuple[int, ...]:
    """The shape of a complex array, without an int8 array's last axis."""
    return x.shape[:-1] if x.dtype == jnp.int8 else x.shape


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if value < minimum:
        raise ValueError(f"{name} is {value}, but must be at least {minimum}")
    return operator.index(value)


def window(integrate: Any, samples: int) -> int:
    """The length of an integration, which has to divide the time axis."""
    length = integer("integrate", integrate)
    if samples % length:
        raise ValueError(
            f"integrate is {length}, but must divide the {samples} samples of voltages ({samples % length} are left)"
        )
    return length


def batches(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the named arguments' batch axes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"batch axes must broadcast, but {listed}") from None


def broadcastable(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    """`x` with leading axes added to match `shape`, to which it must broadcast."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    if len(padded) > len(shape) or any(got not in (1, needed) for got, needed in zip(padded, shape, strict=True)):
        raise ValueError(f"{name} has shape {x.shape}, but must broadcast to {shape}")
    return x.reshape(padded)


def mask(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """`value` as a bool array of the rank of `shape`, to which it broadcasts."""
    return broadcastable(name, typed(name, value, jnp.bool_), shape)
