"""The matmul of floats through a table, for one item. It quantises a block at a time, to save memory."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ._approx_products import MATMUL
from ._operation import Operation, Site
from ._table import Table, code_dtype, decode, encode, exact_length
from ._tiles import sum_of_runs, tiled
from .ffi import ceil_div, scratch_room
from .ffi.approx_grid import split_bytes

_CUTS = 1, 2, 4, 8, 16, 32  # Into how many pieces an axis may be cut.


class _Block(NamedTuple):
    rows: int
    depth: int
    columns: int
    scratch: int  # The bytes that the block's codes and sums leave to the kernels.


def _kernel_bytes(items: int, rows: int, depth: int, columns: int, table: Table) -> int:
    """What the kernels need to run well: partial sums, and the terms of enough columns to fill a GPU with tiles."""
    if table.terms is None:
        return split_bytes(items, rows * columns, tile=1024 * 32)
    filling = min(columns, 128 * ceil_div(128 * 128, rows))
    return split_bytes(items, rows * columns) + depth * filling * 2 * ceil_div(table.terms, 2)


def _plan(site: Site, rows: int, depth: int, columns: int, table: Table) -> _Block:
    """Of the blocks that fit in memory, the one that passes over the operands and the result least."""
    budget = scratch_room(4 * (rows * depth + depth * columns + rows * columns), site.items)

    def block(cuts: tuple[int, ...]) -> _Block:
        m, k, n = (ceil_div(size, count) for size, count in zip((rows, depth, columns), cuts, strict=True))
        k = min(depth, 64 * ceil_div(k, 64), exact_length(table) // 64 * 64 if depth > exact_length(table) else depth)
        # On a GPU, the sums of the whole result take the result's place.
        sums = (m * n < rows * columns or site.platform != "cuda") + (k < depth)
        return _Block(m, k, n, budget - code_dtype(table).itemsize * k * (m + n) - 4 * m * n * sums)

    def cost(block: _Block) -> tuple[int, int]:
        m, k, n, scratch = block
        wanted = min(budget // 2, _kernel_bytes(site.items, m, k, n, table))
        count = ceil_div(rows, m) * ceil_div(depth, k) * ceil_div(columns, n)
        return max(0, wanted - scratch), count * (k * (m + n) + 3 * m * n + 2**22)  # A block has a fixed cost, too.

    return min(map(block, itertools.product(_CUTS, repeat=3)), key=cost)


def _multiply(
    name: str, site: Site, a: jax.Array, a_scale: jax.Array, b: jax.Array, b_scale: jax.Array, *, multiplier: Table
) -> jax.Array:
    """The scales are `(M, 1)` and `(1, N)`."""
    (rows, depth), columns = a.shape, b.shape[1]
    if 0 in (rows, depth, columns):
        return jnp.zeros((rows, columns), jnp.float32)
    m, k, n, scratch = _plan(site, rows, depth, columns, multiplier)
    options = {"scratch": scratch} if name == "cuda" else {}
    matmul: Callable[..., jax.Array] = functools.partial(MATMUL.implementations[name], multiplier=multiplier, **options)
    dtype = jnp.int32 if depth <= exact_length(multiplier) else jnp.float32

    def block(row: Any, column: Any) -> jax.Array:
        left, right = lax.dynamic_slice_in_dim(a_scale, row, m, 0), lax.dynamic_slice_in_dim(b_scale, column, n, 1)

        def run(start: Any, length: int) -> jax.Array:
            x, w = lax.dynamic_slice(a, (row, start), (m, length)), lax.dynamic_slice(b, (start, column), (length, n))
            return matmul(site, encode(x, left, multiplier), encode(w, right, multiplier)).astype(dtype)

        return decode(sum_of_runs(run, depth, k), left, right)

    return tiled(block, (rows, columns), (m, n))


def _prefer(site: Site, a: Any, a_scale: Any, b: Any, b_scale: Any, *, multiplier: Table) -> Any:
    return MATMUL.prefer(site, jax.ShapeDtypeStruct(a.shape, code_dtype(multiplier)), b, multiplier=multiplier)


QUANTIZED_MATMUL = Operation(
    "approx_quantized_matmul",
    {name: functools.partial(_multiply, name) for name in MATMUL.implementations},
    prefer=_prefer,
    merge_rows=2,
)
