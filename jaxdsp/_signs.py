"""Signs: the binarising function with its surrogate gradients, and signs packed 32 to a word."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from . import _checks as checks
from .ffi import ceil_div

type Slope = Callable[[jax.Array], jax.Array]
type Surrogate = Literal["clipped", "identity", "triangle"] | Slope

_SLOPES: dict[str, Slope] = {
    "clipped": lambda x: jnp.abs(x) <= 1,
    "identity": jnp.ones_like,
    "triangle": lambda x: jnp.where(jnp.abs(x) < 1, 2 - 2 * jnp.abs(x), 0),
}


@functools.partial(jax.jit, static_argnames="surrogate")
def sign(x: ArrayLike, *, surrogate: Surrogate = "clipped") -> jax.Array:
    """+1 where `x >= 0` and -1 elsewhere, in `x`'s dtype. Zeros and subnormals give +1, and NaN gives -1.

    Args:
        x: Floats or signed integers.
        surrogate: What stands in for the derivative. "clipped" is 1 where `abs(x) <= 1` and 0 elsewhere, "identity" is
            1 everywhere, and "triangle" is `max(0, 2 - 2 abs(x))`. A function gets `x` and returns the derivative.
    """
    x = signed_numbers("x", x)
    return sign_with_slopes(x, slopes_at(x, surrogate))


@functools.partial(jax.jit, static_argnames="axis")
def pack_signs(x: ArrayLike, axis: int = -1) -> jax.Array:
    """`ceil(length / 32)` uint32 words along `axis`: bit `i` of word `j` is set where `sign(x[32 j + i])` is +1.

    Spare bits are 0.
    """
    x = signed_numbers("x", x)
    return pack_bits(is_plus(x), _axis(axis, "x", x))


@functools.partial(jax.jit, static_argnames=("length", "axis", "dtype"))
def unpack_signs(words: ArrayLike, length: int, axis: int = -1, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The first `length` bits along `axis` as +1 and -1: the inverse of `pack_signs`."""
    words = checks.typed("words", words, jnp.uint32)
    axis = _axis(axis, "words", words)
    check_words("words", words, axis, "length", length)
    if not _is_signed(dtype):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}, but -1 needs a float or a signed integer")
    bits = jnp.expand_dims(words, axis + 1) >> _bit_numbers(words.ndim + 1, axis + 1) & 1
    bits = lax.slice_in_dim(lax.collapse(bits, axis, axis + 2), 0, length, axis=axis)
    return _plus_or_minus(bits != 0, dtype)


def is_plus(x: jax.Array) -> jax.Array:
    """Where the sign is +1. The comparison gives the same whether or not the device flushes subnormals to zero."""
    return x > -jnp.finfo(x.dtype).tiny if jnp.issubdtype(x.dtype, jnp.floating) else x >= 0


def pack_bits(bits: jax.Array, axis: int = -1) -> jax.Array:
    """Booleans as uint32 words along `axis`, lowest bit first."""
    axis %= bits.ndim
    length = bits.shape[axis]
    bits = jnp.pad(bits, [(0, -length % 32 if i == axis else 0) for i in range(bits.ndim)])
    bits = bits.reshape(*bits.shape[:axis], ceil_div(length, 32), 32, *bits.shape[axis + 1 :])
    return (bits.astype(jnp.uint32) << _bit_numbers(bits.ndim, axis + 1)).sum(axis + 1, dtype=jnp.uint32)


def slope_of(surrogate: Surrogate) -> Slope:
    if callable(surrogate):
        return surrogate
    if surrogate not in _SLOPES:
        raise ValueError(f"surrogate is {surrogate!r}, but needs to be a function or one of {list(_SLOPES)}")
    return _SLOPES[surrogate]


def signed_numbers(name: str, x: ArrayLike) -> jax.Array:
    x = checks.array(name, x)
    if not _is_signed(x.dtype):
        raise TypeError(f"{name} has dtype {x.dtype}, but needs floats or signed integers")
    return x


def check_words(name: str, words: jax.Array, axis: int, length_name: str, length: int) -> None:
    """Checks that `words` holds `length` packed signs along `axis`."""
    checks.integer(length_name, length, minimum=0)
    if words.shape[axis] != ceil_div(length, 32):
        raise ValueError(
            f"{name} has {words.shape[axis]} words on axis {axis} of its shape {words.shape}, "
            f"but {length} signs ({length_name}) need {ceil_div(length, 32)}"
        )


def slopes_at(x: jax.Array, surrogate: Surrogate) -> jax.Array:
    """The surrogate derivative. It is an operand of the rules, so that a surrogate may close over traced values."""
    slope = slope_of(surrogate)
    return jnp.asarray(slope(x)).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


@jax.custom_jvp
def sign_with_slopes(x: jax.Array, slopes: jax.Array) -> jax.Array:
    return _plus_or_minus(is_plus(x), x.dtype)


@sign_with_slopes.defjvp
def _sign_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    (x, slopes), tangent = primals, tangents[0]
    return sign_with_slopes(x, slopes), tangent * slopes if jnp.issubdtype(x.dtype, jnp.floating) else tangent


def _plus_or_minus(plus: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.where(plus, jnp.array(1, dtype), jnp.array(-1, dtype))


def _is_signed(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.signedinteger)


def _bit_numbers(rank: int, axis: int) -> jax.Array:
    return jnp.arange(32, dtype=jnp.uint32).reshape([32 if i == axis else 1 for i in range(rank)])


def _axis(axis: int, name: str, array: jax.Array) -> int:
    if axis not in range(-array.ndim, array.ndim):
        raise ValueError(f"axis is {axis!r}, but needs to be an axis of {name}, whose shape is {array.shape}")
    return axis % array.ndim
