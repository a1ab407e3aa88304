"""What binary matrix products and convolutions share: sums by population count, thresholds and derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from . import _checks as checks
from ._batch import with_rank
from ._operation import Site
from ._signs import Surrogate, is_plus, pack_bits, sign, sign_with_slopes, slopes_at, unpack_signs
from ._tiles import in_chunks
from .ffi import binary_pack, ceil_div

MAX_TERMS = 2**28  # The kernels form four times a count in int32.

_WORDS_A_PASS = 16
_CACHED_SUMS = 2**19  # Each pass reads and writes all sums, so a CPU takes this many at a time.


def check_terms(terms: int) -> None:
    if terms > MAX_TERMS:
        raise ValueError(f"each sum has {terms} terms, but a binary product takes at most {MAX_TERMS}")


def check_thresholds(thresholds: ArrayLike | None, columns: int) -> tuple[jax.Array, ...]:
    """The thresholds as the last of an operation's operands: one array, or none."""
    if thresholds is None:
        return ()
    thresholds = checks.typed("thresholds", thresholds, jnp.int32)
    if thresholds.shape[-1:] != (columns,):
        raise ValueError(f"thresholds has shape {thresholds.shape}, but needs a last axis of {columns}, one a column")
    return (thresholds,)


def used_bits(length: int) -> np.ndarray:
    """The words of `length` signs that are all +1."""
    return np.packbits(np.arange(32 * ceil_div(length, 32)) < length, bitorder="little").view("<u4")


def count_sums(a: jax.Array, b: jax.Array, used: jax.Array) -> jax.Array:
    """The products of words `a` (row, word) and `b` (word, column), over the bits of `used` (row or 1, word).

    XLA fuses the words of one pass into one loop over the result, and needs no memory beyond it.
    """

    def count(bits: jax.Array) -> jax.Array:
        return lax.population_count(bits).astype(jnp.int32)

    def subtract(sums: jax.Array, words: list[jax.Array]) -> tuple[jax.Array, None]:
        differing = (count((x[:, None] ^ y[None]) & mask[:, None]) for x, y, mask in zip(*words, strict=True))
        return sums - 2 * sum(differing), None

    operands, whole = [a.T, b, used.T], len(b) // _WORDS_A_PASS * _WORDS_A_PASS
    sums = jnp.broadcast_to(count(used).sum(1, keepdims=True, dtype=jnp.int32), (len(a), b.shape[1]))
    if whole:
        passes = [x[:whole].reshape(whole // _WORDS_A_PASS, _WORDS_A_PASS, x.shape[1]) for x in operands]
        sums = lax.scan(subtract, sums, passes)[0]
    return subtract(sums, [x[whole:] for x in operands])[0]


def in_cached_rows(site: Site, product: Callable[[jax.Array], jax.Array], a: jax.Array, row_sums: int) -> jax.Array:
    """`product(a)`, whose every row makes `row_sums` sums: on a CPU, a few rows at a time."""
    return (
        in_chunks(product, a, _CACHED_SUMS // max(site.items * row_sums, 1)) if site.platform == "cpu" else product(a)
    )


def result_dtype(a: jax.Array, *thresholds: jax.Array) -> DTypeLike:
    """Numbers give float32, and words give int32, or words again if there are thresholds."""
    return jnp.uint32 if thresholds else jnp.int32 if a.dtype == jnp.uint32 else jnp.float32


def finish(sums: jax.Array, a: jax.Array, *thresholds: jax.Array) -> jax.Array:
    """Integer sums as the result of an operation whose first operand is `a`."""
    if thresholds:
        return pack_bits(sums >= with_rank(thresholds[0], sums.ndim))
    return sums.astype(result_dtype(a))


def as_words(x: jax.Array, axis: int, site: Site | None = None) -> jax.Array:
    """An operand, packed along `axis` if it is not yet. With a `site`, a CUDA kernel does that where it pays."""
    if x.dtype == jnp.uint32:
        return x
    if site is not None and binary_pack.suits(site.items, x, axis):
        return binary_pack.pack(site.gpu, x, axis % x.ndim)
    return pack_bits(is_plus(x), axis)


def as_signs(x: jax.Array, length: int, axis: int, dtype: DTypeLike) -> jax.Array:
    """An operand, packed or not, as +1 and -1."""
    return unpack_signs(x, length, axis, dtype) if x.dtype == jnp.uint32 else sign(x).astype(dtype)


def differentiable(
    fast: Callable[[jax.Array, jax.Array], jax.Array],
    ordinary: Callable[[jax.Array, jax.Array], jax.Array],
    a: jax.Array,
    b: jax.Array,
    surrogate: Surrogate,
) -> jax.Array:
    """`fast(a, b)`, with the derivatives of `ordinary(sign(a), sign(b))`."""
    floats = {x.dtype.name for x in (a, b) if jnp.issubdtype(x.dtype, jnp.floating)}
    dtype = "float64" if "float64" in floats else floats.pop() if floats in ({"bfloat16"}, {"float16"}) else "float32"
    product = jax.custom_jvp(lambda operands, slopes: fast(*operands))

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        operands, slopes = primals
        moving = {i: tangent for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}

        def stand_in(moved: dict[int, jax.Array]) -> jax.Array:
            signs = (sign_with_slopes(moved.get(i, x), slopes[i]).astype(dtype) for i, x in enumerate(operands))
            return ordinary(*signs).astype(jnp.float32)

        return product(*primals), jax.jvp(stand_in, ({i: operands[i] for i in moving},), (moving,))[1]

    product.defjvp(jvp, symbolic_zeros=True)
    return product((a, b), (slopes_at(a, surrogate), slopes_at(b, surrogate)))
