"""Products of signs. Triton has no 1-bit matrix product, so a few rows count bits, and more use int8 tensor cores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from ._operands import padded, reachable

FEW_ROWS = 32


def count_sums(a: jax.Array, b: jax.Array, used: np.ndarray, *, interpret: bool) -> jax.Array:
    """int32 (row, column) from words `a` (row, word) and `b` (word, column), over the bits of `used` (word,)."""
    rows, depth, columns = _block(len(a), 1, 16), _block(len(b), 1, 16), 32
    length = int(np.bitwise_count(used).sum())
    a_blocks, b_blocks = padded(a & used[None], rows, depth), padded(b & used[:, None], depth, columns)

    def kernel(a: Any, b: Any, out: Any) -> None:
        def add_words(i: jax.Array, differing: jax.Array) -> jax.Array:
            words = pl.ds(i * depth, depth)
            different = a[:, words][:, :, None] ^ b[words, :][None]
            return differing + lax.population_count(lax.bitcast_convert_type(different, jnp.int32))

        differing = lax.fori_loop(0, len(b_blocks) // depth, add_words, jnp.zeros((rows, depth, columns), jnp.int32))
        out[...] = length - 2 * differing.sum(1, dtype=jnp.int32)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(a_blocks), b_blocks.shape[1]), jnp.int32),
        grid=(b_blocks.shape[1] // columns, len(a_blocks) // rows),
        in_specs=[
            pl.BlockSpec((rows, len(b_blocks)), lambda j, i: (i, 0)),
            pl.BlockSpec((len(b_blocks), columns), lambda j, i: (0, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda j, i: (i, j)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=3),
        interpret=interpret,
    )(a_blocks, b_blocks)[: len(a), : b.shape[1]]


def multiply_signs(a: jax.Array, b: jax.Array, *, items: int, interpret: bool) -> jax.Array:
    """int32 `a @ b.T` for int8 `a` (row, sign) and `b` (column, sign). Padding is 0, and adds nothing."""
    rows, depth, columns = _block(len(a), 16, 128), _block(a.shape[1], 32, 128), _block(len(b), 16, 128)
    a_blocks, b_blocks = padded(a, rows, depth), padded(b, columns, depth)
    length, across = a_blocks.shape[1], len(b_blocks) // columns

    def kernel(a: Any, b: Any, out: Any) -> None:
        def add_slice(i: jax.Array, sums: jax.Array) -> jax.Array:
            signs = pl.ds(i * depth, depth)
            left, right = (ref[:, signs].astype(jnp.int8) for ref in (a, b))
            return sums + lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)

        out[...] = lax.fori_loop(0, length // depth, add_slice, jnp.zeros((rows, columns), jnp.int32))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(a_blocks), len(b_blocks)), jnp.int32),
        grid=(len(a_blocks) // rows * across,),
        in_specs=[
            pl.BlockSpec((rows, length), lambda i: (i // across, 0)),
            pl.BlockSpec((columns, length), lambda i: (i % across, 0)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i: (i // across, i % across)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=3),
        interpret=interpret,
    )(reachable(a_blocks, items), reachable(b_blocks, items))[: len(a), : len(b)]


def _block(size: int, least: int, most: int) -> int:
    return min(most, max(least, pl.next_power_of_2(size)))
