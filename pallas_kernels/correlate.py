"""The correlator's sums, as the Gram matrix of all real and imaginary parts.

Triton's int8 products are several times slower unless the summed axis is the last, so one kernel transposes the
voltages and a second multiplies the tiles of one triangle.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from ._operands import reachable, reachable_dtype

_DEPTH = 128  # Samples in each product.
_MAX_SPAN = 511 * _DEPTH  # Two sums over this many samples still fit int32 when they are added.


def _inside(first: tuple[Any, Any], tile: tuple[int, int], shape: tuple[int, ...]) -> jax.Array | None:
    """The mask of a tile's elements that lie in an array of this shape, or None if whole tiles cover it."""
    if shape[0] % tile[0] == 0 and shape[1] % tile[1] == 0:
        return None
    rows, columns = (jnp.arange(n, dtype=jnp.int32) < end - at for at, n, end in zip(first, tile, shape, strict=True))
    return rows[:, None] & columns[None]


def _load(ref: Any, first: tuple[Any, Any], tile: tuple[int, int]) -> jax.Array:
    mask = _inside(first, tile, ref.shape)
    view = ref.at[pl.ds(first[0], tile[0]), pl.ds(first[1], tile[1])]
    return triton.load(view, mask=mask, other=None if mask is None else 0).astype(jnp.int8)


def _store(ref: Any, first: tuple[Any, Any], values: jax.Array) -> None:
    view = ref.at[pl.ds(first[0], values.shape[0]), pl.ds(first[1], values.shape[1])]
    triton.store(view, values.astype(ref.dtype), mask=_inside(first, values.shape, ref.shape))  # type: ignore[arg-type]


def _transposed(x: jax.Array, width: int, items: int, interpret: bool) -> jax.Array:
    """`x.T`, padded with zeros to whole tiles."""
    height = min(max(pl.next_power_of_2(len(x)), _DEPTH), _DEPTH * 128 // width)
    down, across = pl.cdiv(len(x), height), pl.cdiv(x.shape[1], width)
    shape = across * width, down * height

    def kernel(source: Any, result: Any) -> None:
        time, column = pl.program_id(0) // across * height, pl.program_id(0) % across * width
        _store(result, (column, time), _load(source, (time, column), (height, width)).T)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, reachable_dtype(x.dtype, items * shape[0] * shape[1])),
        grid=(down * across,),
        compiler_params=triton.CompilerParams(num_warps=4),
        interpret=interpret,
    )(reachable(x, items))


def gram(x: jax.Array, items: int, interpret: bool) -> jax.Array:
    """int32 `(part, column, column)` for int8 `(time, column)`. The parts add up to `x.T @ x`."""
    samples, columns = x.shape
    tile = min(max(pl.next_power_of_2(columns), 16), 128)
    side, steps = pl.cdiv(columns, tile), pl.cdiv(samples, _DEPTH)
    wanted = pl.cdiv(256, items * side * (side + 1) // 2)  # Enough parts to fill the GPU.
    run = min(pl.cdiv(steps, wanted), _MAX_SPAN // _DEPTH)
    parts = pl.cdiv(steps, run)

    def kernel(source: Any, result: Any) -> None:
        row, column = pl.program_id(0) // side * tile, pl.program_id(0) % side * tile
        first = pl.program_id(1) * run

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            a = _load(source, (row, step * _DEPTH), (tile, _DEPTH))
            b = a if side == 1 else _load(source, (column, step * _DEPTH), (tile, _DEPTH))
            return total + lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)

        @pl.when(row >= column)
        def _() -> None:
            total = lax.fori_loop(first, jnp.minimum(first + run, steps), add, jnp.zeros((tile, tile), jnp.int32))
            _store(result, (row, column), total)
            if side > 1:
                pl.when(row > column)(lambda: _store(result, (column, row), total.T))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((parts, columns, columns), jnp.int32),
        grid=(side * side, parts),
        out_specs=pl.BlockSpec((None, columns, columns), lambda _, part: (part, 0, 0)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
    )(_transposed(x, tile, items, interpret))
