"""The correlator's sums, as the Gram matrix of all real and imaginary parts.

Triton's int8 products are slow unless the summed axis is the last, and here it is the first. Its 16-bit products take
either order, and they are exact too: int8 values fit float16, and the sums of a short run of time fit float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

_RUN = 512  # Sums over this many samples stay below 2**24.
_MAX_SPAN = 127 * _RUN  # Two sums over this many samples still fit int32 when they are added.


def gram(x: jax.Array, items: int, interpret: bool, depth: int = 64, stages: int = 3, half: bool = True) -> jax.Array:
    """int32 `(part, column, column)` for int8 `(time, column)`. The parts add up to `x.T @ x`."""
    samples, columns = x.shape
    tile = min(max(pl.next_power_of_2(columns), 16), 128)
    side = pl.cdiv(columns, tile)
    span = min(pl.cdiv(samples, _RUN * pl.cdiv(256, items * side * (side + 1) // 2)) * _RUN, _MAX_SPAN)
    parts, run = pl.cdiv(samples, span), min(_RUN, pl.cdiv(samples, depth) * depth)

    def kernel(x_ref: Any, result: Any) -> None:
        row, column, part = pl.program_id(0) // side * tile, pl.program_id(0) % side * tile, pl.program_id(1)
        across = jnp.arange(tile, dtype=jnp.int32)

        def load(time: jax.Array, first: jax.Array) -> jax.Array:
            inside = (time + jnp.arange(depth, dtype=jnp.int32) < samples)[:, None] & (first + across < columns)[None]
            view = x_ref.at[pl.ds(time, depth), pl.ds(first, tile)]
            v = triton.load(view, mask=inside, other=0)
            return v.astype(jnp.float16) if half else v

        def add_run(index: jax.Array, total: jax.Array) -> jax.Array:
            def add_step(step: jax.Array, partial: jax.Array) -> jax.Array:
                time = part * span + index * run + step * depth
                a = load(time, row)
                b = a if side == 1 else load(time, column)
                return partial + lax.dot_general(a, b, (((0,), (0,)), ((), ())), preferred_element_type=partial.dtype)

            if not half:
                return lax.fori_loop(0, run // depth, add_step, total)
            partial = lax.fori_loop(jnp.int32(0), jnp.int32(run // depth), add_step, jnp.zeros_like(total, jnp.float32))
            return total + partial.astype(jnp.int32)

        @pl.when(row >= column)
        def _() -> None:
            runs = jnp.int32(pl.cdiv(min(span, samples), run))
            total = lax.fori_loop(jnp.int32(0), runs, add_run, jnp.zeros((tile, tile), jnp.int32))
            inside = (row + across < columns)[:, None] & (column + across < columns)[None]
            triton.store(result.at[part, pl.ds(row, tile), pl.ds(column, tile)], total, mask=inside)
            if side > 1:
                mirror = (column + across < columns)[:, None] & (row + across < columns)[None] & (row > column)
                triton.store(result.at[part, pl.ds(column, tile), pl.ds(row, tile)], total.T, mask=mirror)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((parts, columns, columns), jnp.int32),
        grid=(side * side, parts),
        compiler_params=triton.CompilerParams(num_warps=8 if tile == 128 else 4, num_stages=stages),
        interpret=interpret,
    )(x)
