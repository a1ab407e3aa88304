"""Matrix products of signs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from . import _checks as checks
from ._batch import by_row_shards, matmul
from ._binary_product import (
    as_signs,
    as_words,
    check_terms,
    check_thresholds,
    count_sums,
    differentiable,
    finish,
    in_cached_rows,
    result_dtype,
    used_bits,
)
from ._operation import Implementation, Operation, Site
from ._signs import Surrogate, check_words, signed_numbers
from .ffi import binary as kernels
from .ffi.binary_problem import Product


@functools.partial(jax.jit, static_argnames=("length", "implementation"))
def xnor_matmul(
    a_words: ArrayLike,
    b_words: ArrayLike,
    *,
    length: int,
    thresholds: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`y[m, n] = sum_k a[m, k] b[k, n]` for signs that `pack_signs` has packed along `k`.

    Args:
        a_words: uint32 `(..., M, W)`.
        b_words: uint32 `(..., W, N)`.
        length: How many signs each sum has. Spare bits of both operands are ignored.
        thresholds: int32 `(..., N)`.

    Returns:
        Exact int32 `(..., M, N)`. With `thresholds`, the next layer's operand instead: uint32
        `(..., M, ceil(N / 32))`, whose bits are set where `y >= thresholds`.
    """
    a, b = checks.typed("a_words", a_words, jnp.uint32), checks.typed("b_words", b_words, jnp.uint32)
    checks.axes("a_words", a, ("M", "W"))
    checks.axes("b_words", b, ("W", "N"))
    check_words("a_words", a, -1, "length", length)
    check_words("b_words", b, -2, "length", length)
    check_terms(length)
    given = check_thresholds(thresholds, b.shape[-1])
    batch = checks.batches(
        a_words=a.shape[:-2], b_words=b.shape[:-2], **({"thresholds": given[0].shape[:-1]} if given else {})
    )

    def multiply(a: jax.Array) -> jax.Array:
        return MATMUL(a, b, *given, ranks=(2, 2, 1)[: 2 + len(given)], implementation=implementation, length=length)

    return multiply(a) if batch else by_row_shards(multiply, a)


@functools.partial(jax.jit, static_argnames=("surrogate", "precision", "implementation"))
def binary_matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    surrogate: Surrogate = "clipped",
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`sign(a) @ sign(b)`, computed on packed signs and differentiable.

    Args:
        a: Floats or signed integers `(..., M, K)`.
        b: Floats or signed integers `(..., K, N)`.
        surrogate: The derivative of both signs, as in `sign`.
        precision: That of the derivatives' matrix products. The value is always exact.

    Returns:
        float32 `(..., M, N)`.
    """
    a, b = signed_numbers("a", a), signed_numbers("b", b)
    checks.axes("a", a, ("M", "K"))
    checks.axes("b", b, ("K", "N"))
    batch = checks.batches(a=a.shape[:-2], b=b.shape[:-2])
    length = a.shape[-1]
    if b.shape[-2] != length:
        raise ValueError(f"b has shape {b.shape}, but needs {length} rows to go with a of shape {a.shape}")
    check_terms(length)

    def multiply(a: jax.Array) -> jax.Array:
        fast = functools.partial(MATMUL, ranks=(2, 2), implementation=implementation, length=length)
        return differentiable(fast, functools.partial(matmul, precision=precision), a, b, surrogate)

    return multiply(a) if batch else by_row_shards(multiply, a)


# Each implementation takes both operands as numbers, or both as words and then perhaps thresholds.


def _reference(site: Site, a: jax.Array, b: jax.Array, *thresholds: jax.Array, length: int) -> jax.Array:
    columns, used = as_words(b, 0), jnp.asarray(used_bits(length))[None]

    def product(rows: jax.Array) -> jax.Array:
        return finish(count_sums(as_words(rows, 1), columns, used), a, *thresholds)

    return in_cached_rows(site, product, a, b.shape[1])


def _cuda(
    kernel: Callable[..., jax.Array], site: Site, a: jax.Array, b: jax.Array, *thresholds: jax.Array, length: int
) -> jax.Array:
    product = Product(len(a), b.shape[1], length, result_dtype(a, *thresholds))
    return kernel(site.gpu, site.items, product, as_words(a, 1, site), as_words(b, 0, site), *thresholds)


def _pallas(site: Site, a: jax.Array, b: jax.Array, *thresholds: jax.Array, length: int) -> jax.Array:
    from .pallas_kernels import binary

    if len(a) <= binary.FEW_ROWS:
        sums = binary.count_sums(as_words(a, 1), as_words(b, 0), used_bits(length), interpret=site.interpret)
    else:
        rows, columns = as_signs(a, length, 1, jnp.int8), as_signs(b.T, length, 1, jnp.int8)
        sums = binary.multiply_signs(rows, columns, items=site.items, interpret=site.interpret)
    return finish(sums, a, *thresholds)


MATMUL = Operation(
    "binary_matmul",
    {
        "reference": _reference,
        "cuda": functools.partial(_cuda, kernels.tensor_cores),
        "cuda_simt": functools.partial(_cuda, kernels.simt),
        "pallas": _pallas,
    },
    merge_rows=1,
)
