"""Computing a result tile by tile, so that intermediate arrays stay small."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .ffi import ceil_div


def even_size(length: int, limit: int) -> int:
    """The size of the fewest equal tiles of at most `limit` that cover `length`."""
    return ceil_div(length, ceil_div(length, max(limit, 1)))


def tiled(tile: Callable[..., Any], lengths: Sequence[int], sizes: Sequence[int]) -> Any:
    """Assembles arrays whose leading axes have `lengths` from the parts of `sizes` that `tile(*corner)` gives.

    The last tile of an axis overlaps the one before, so all have one shape. A backward pass computes each again.
    """
    counts, origin = list(map(ceil_div, lengths, sizes)), [0] * len(lengths)
    if math.prod(counts) == 1:
        return tile(*origin)

    def place(index: jax.Array, results: Any) -> Any:
        places = (index // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts))
        corner = [jnp.minimum(i * size, n - size) for i, n, size in zip(places, lengths, sizes, strict=True)]

        def update(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice(whole, part, corner + [jnp.zeros_like(index)] * (part.ndim - len(corner)))

        return jax.tree.map(update, results, jax.checkpoint(tile)(*corner))

    parts = jax.eval_shape(tile, *origin)
    zeros = jax.tree.map(lambda part: jnp.zeros((*lengths, *part.shape[len(lengths) :]), part.dtype), parts)
    return lax.fori_loop(0, math.prod(counts), place, zeros)


def in_chunks(function: Callable[[jax.Array], jax.Array], x: jax.Array, limit: int) -> jax.Array:
    """`function(x)`, for a function that treats rows apart, on at most `limit` of them at a time."""
    if len(x) <= max(limit, 1):
        return function(x)
    size = even_size(len(x), limit)
    return tiled(lambda start: function(lax.dynamic_slice_in_dim(x, start, size)), [len(x)], [size])


def sum_of_runs(run: Callable[[Any, int], Any], depth: int, length: int, add: Callable[..., Any] = jnp.add) -> Any:
    """The sum of `run(start, length)` over pieces of `depth`. The last may be shorter."""
    if depth <= length:
        return run(0, depth)
    (runs, rest), whole = divmod(depth, length), jax.checkpoint(lambda i: run(i * length, length))
    total = run(runs * length, rest) if rest else jax.tree.map(jnp.zeros_like, jax.eval_shape(whole, 0))
    return lax.fori_loop(0, runs, lambda i, total: add(total, whole(i)), total)


def product_in_runs(a: jax.Array, b: jax.Array, longest: int) -> jax.Array:
    """`a.T @ b` of tall matrices, as runs of at most `longest` rows side by side.

    On a GPU, XLA may otherwise sum all rows one after another, which is slow and lets rounding errors grow.
    """
    rows = len(a)
    length = next((n for n in range(longest, longest // 4, -1) if rows % n == 0), even_size(rows, longest))
    runs = (
        jnp.pad(x, ((0, -rows % length), (0, 0))).reshape(ceil_div(rows, length), length, x.shape[1]) for x in (a, b)
    )
    return jnp.einsum("rti,rtj->rij", *runs, precision="highest").sum(0)
