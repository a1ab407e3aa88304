"""Plans and launches the approximate matmuls that need no tensor core: by rows of a table, and product by product.

A table is `(256, 256)` integers, and its operands are codes as kernels/approx.cuh describes them.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import Gpu, Kernel, Unsupported, ceil_div, launch
from .approx_grid import Term, braced, split_depth, sum_splits


def table_rows(gpu: Gpu, items: int, a: jax.Array, b: jax.Array, table: np.ndarray) -> jax.Array:
    """The int32 sums of `table[a, b]`, for a table of any rank."""
    rows, depth, columns = _sizes(a, b)
    stage, column_tiles = 16 // a.itemsize, ceil_div(columns, 32)

    def tiles_of(thread_rows: int) -> int:
        return ceil_div(rows, 64 * thread_rows) * column_tiles

    def cost(thread_rows: int) -> float:
        waves = items * tiles_of(thread_rows) / gpu.multiprocessors  # Less than a wave is spread along K.
        return (math.ceil(waves) if waves > 0.5 else waves) * (thread_rows + 8)  # A slice costs as much as 512 rows.

    thread_rows = min((16, 12, 8, 4, 2) if a.itemsize == 1 else (10, 8, 4, 2), key=cost)  # Signs take registers.
    tiles = tiles_of(thread_rows)
    splits, run = split_depth(ceil_div(depth, stage), items * tiles, gpu.multiprocessors, 2)
    spare = splits * run * stage - depth
    offset = min(0, int(table.min()))
    base = depth * offset - spare * (int(table[0, 0]) - offset)
    shared_bytes = 65536 + 64 * (32 * thread_rows + 4) + 16  # Slices and codes.
    shared_table = shared_bytes + 2 * table.size <= gpu.shared_bytes
    shared_bytes += shared_table * 2 * table.size
    constants: dict[str, Any] = {
        "Code": f"u{8 * a.itemsize}",
        "ROWS": rows,
        "DEPTH": depth,
        "COLUMNS": columns,
        "THREAD_ROWS": thread_rows,
        "SPLITS": splits,
        "RUN": run,
        "BASE": base % 2**32,
        "SHARED_TABLE": shared_table,
        "SHARED_BYTES": shared_bytes,
    }
    kernel = Kernel("approx_rows.cu", constants, blocks=splits * tiles, threads=256, shared_bytes=shared_bytes)
    operands = a, jnp.pad(b, [(0, spare), (0, -columns % 32)]), jnp.asarray((table.T - offset).astype(np.uint16))
    return sum_splits(launch(gpu, kernel, operands, jax.ShapeDtypeStruct((splits, rows, columns), jnp.int32)))


def each_table(gpu: Gpu, items: int, a: jax.Array, b: jax.Array, table: np.ndarray) -> jax.Array:
    """The int32 sums of `table[a, b]`, one lookup a product."""
    signed = bool(table.min() < 0)
    types = {"Element": f"u{8 * a.itemsize}", "Entry": "i16" if signed else "u16", "Sum": "int"}
    entries = jnp.asarray(table.astype(np.int16 if signed else np.uint16))
    return _each(gpu, items, (a, b, entries), jnp.int32, types, [((0, 1), (0, 1))])


def each_truncated(gpu: Gpu, items: int, a: jax.Array, b: jax.Array, terms: Sequence[Term]) -> jax.Array:
    """The float32 sums of products, each the integer sum over `terms` of a span of a's bits times a span of b's."""
    return _each(gpu, items, (a, b, b), jnp.float32, {"Element": "float", "Entry": "u16", "Sum": "float"}, terms)


def _each(
    gpu: Gpu,
    items: int,
    operands: tuple[jax.Array, jax.Array, jax.Array],
    dtype: Any,
    types: dict[str, str],
    terms: Sequence[Term],
) -> jax.Array:
    rows, depth, columns = _sizes(*operands[:2])
    thread_columns = min(4, ceil_div(columns, 32))
    tiles = ceil_div(rows, 16) * ceil_div(columns, 32 * thread_columns)
    splits, run = split_depth(depth, items * tiles, 8 * gpu.multiprocessors, 32)
    bits = max(last for term in terms for _, last in term)
    a_masks, b_masks = (
        [2 ** (bits - first) - 2 ** (bits - last) for first, last in s] for s in zip(*terms, strict=True)
    )
    constants: dict[str, Any] = {
        **types,
        "Product": "u32" if bits <= 16 else "u64",
        "KEPT_BITS": bits,
        "A_MASKS": braced(a_masks),
        "B_MASKS": braced(b_masks),
        "ROWS": rows,
        "DEPTH": depth,
        "COLUMNS": columns,
        "THREAD_COLUMNS": thread_columns,
        "SPLITS": splits,
        "RUN": run,
    }
    kernel = Kernel("approx_simt.cu", constants, blocks=splits * tiles, threads=128)
    return sum_splits(launch(gpu, kernel, operands, jax.ShapeDtypeStruct((splits, rows, columns), dtype)))


def _sizes(a: jax.Array, b: jax.Array) -> tuple[int, int, int]:
    if max(*a.shape, *b.shape) >= 2**30:
        raise Unsupported(f"it takes axes shorter than 2^30, and the operands have shapes {a.shape} and {b.shape}")
    return a.shape[0], a.shape[1], b.shape[1]
