"""Approximate matmuls in Pallas: as a sum of exact products of terms, or by looking every product up.

Operands are padded to whole tiles first, and the second one is transposed so that K is the last axis of both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from ._operands import padded, reachable

DEPTH = 32  # Elements of K in one product.

# Tensor cores round their running sum toward zero, so a run has about this many float products. Operands of up to 8
# significant bits lose less, and may take longer runs, of at most SHORT_SLICES slices.
LONGEST_RUN, SHORT_RUN, SHORT_SLICES = 10, 32, 6


def sum_of_terms(
    a: jax.Array,
    term: Callable[..., jax.Array],
    b_terms: jax.Array,
    tables: Sequence[jax.Array],
    interpret: bool,
    items: int,
    short: bool = False,
) -> jax.Array:
    """The sum over `i` of `term(a, i, *tables) @ b_terms[i]`.

    `term` works element by element. `short` says that the terms use only the leading 8 bits of both operands.
    """
    count, depth, columns = b_terms.shape
    dtype = jnp.float32 if jnp.issubdtype(b_terms.dtype, jnp.floating) else jnp.int32
    slices = pl.cdiv(depth, DEPTH)
    most = min(SHORT_RUN // count, SHORT_SLICES) if short else LONGEST_RUN // count
    runs = pl.cdiv(slices, max(1, most)) if dtype == jnp.float32 else 1
    run = pl.cdiv(slices, runs)
    # All the terms of a slice are in shared memory at once.
    tile = _tile(len(a), 128), _tile(columns, 128 if count * b_terms.itemsize <= 12 else 64)

    def kernel(a_ref: Any, b_ref: Any, *refs: Any) -> None:
        *table_refs, out_ref = refs

        def add_slice(j: jax.Array, total: jax.Array) -> jax.Array:
            k = pl.ds(j * DEPTH, DEPTH)
            values = a_ref[:, k].astype(a.dtype)
            for i in range(count):
                left, right = (x.astype(b_terms.dtype) for x in (term(values, i, *table_refs), b_ref[i, :, k]))
                total += lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=dtype)
            return total

        def add_run(j: jax.Array, total: jax.Array) -> jax.Array:
            return total + lax.fori_loop(j * run, jnp.minimum((j + 1) * run, slices), add_slice, zeros)

        zeros = jnp.zeros(tile, dtype)
        out_ref[...] = lax.fori_loop(jnp.int32(0), jnp.int32(runs), add_run, zeros)

    stages = 2 if count * b_terms.itemsize * tile[1] <= 1536 else 1
    return _call(kernel, a, b_terms.swapaxes(1, 2), tables, tile, DEPTH, dtype, stages, items, interpret)


def sum_of_lookups(
    a: jax.Array, b: jax.Array, product: Callable[..., jax.Array], table: jax.Array, interpret: bool, items: int
) -> jax.Array:
    """The int32 sum over `k` of `product(a[:, k, None], b[k], table)`."""
    tile = _tile(len(a), 32), _tile(b.shape[1], 64)

    def kernel(a_ref: Any, b_ref: Any, table_ref: Any, out_ref: Any) -> None:
        def add(k: jax.Array, total: jax.Array) -> jax.Array:
            return total + product(
                a_ref[:, k].astype(a.dtype)[:, None], b_ref[0, :, k].astype(b.dtype)[None], table_ref
            )

        out_ref[...] = lax.fori_loop(jnp.int32(0), jnp.int32(len(b)), add, jnp.zeros(tile, jnp.int32))

    return _call(kernel, a, b.T[None], [table], tile, 1, jnp.int32, 1, items, interpret)


def _tile(size: int, largest: int) -> int:
    return min(largest, max(16, pl.next_power_of_2(size)))


def _call(
    kernel: Callable[..., None],
    a: jax.Array,
    b: jax.Array,
    tables: Sequence[jax.Array],
    tile: tuple[int, int],
    depth_tile: int,
    dtype: Any,
    stages: int,
    items: int,
    interpret: bool,
) -> jax.Array:
    """Runs `kernel` on each tile of the product of `a` `(row, K)` and `b` `(term, column, K)`."""
    rows, (count, columns, _) = len(a), b.shape
    a, b = (reachable(padded(x, side, depth_tile), items) for x, side in zip((a, b), tile, strict=True))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(a), b.shape[1]), dtype),
        grid=(len(a) // tile[0], b.shape[1] // tile[1]),
        in_specs=[
            pl.BlockSpec((tile[0], a.shape[1]), lambda i, j: (i, 0)),
            pl.BlockSpec((count, tile[1], a.shape[1]), lambda i, j: (0, j, 0)),
            *[pl.BlockSpec()] * len(tables),
        ],
        out_specs=pl.BlockSpec(tile, lambda i, j: (i, j)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=stages),
        interpret=interpret,
        name="jaxdsp_approx",
    )(a, b, *tables)[:rows, :columns]
