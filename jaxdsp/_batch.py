"""Batch axes: how operands' leading axes broadcast and are sharded, and how a function of one item maps over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ._tiles import even_size, tiled


def batch_shape(operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*(operand.shape[:rank] for operand in operands))


def batch_spec(avals: Sequence[Any], rank: int) -> tuple:
    """The explicit mesh axes of each batch axis, from the first operand that is sharded along it."""
    columns = zip(*((*aval.sharding.spec, *[None] * rank)[:rank] for aval in avals), strict=True)
    return tuple(next((axes for axes in column if axes), None) for column in columns)


def mesh_of(avals: Sequence[Any]) -> Any:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), avals[0].sharding.mesh)


def align(operands: Sequence[jax.Array], rank: int) -> list[jax.Array]:
    """Shards operands alike along their batch axes, and not within an item. In `shard_map`, they all vary alike."""
    avals = [jax.typeof(operand) for operand in operands]
    mesh, spec = mesh_of(avals), batch_spec(avals, rank)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    aligned = []
    for operand, aval in zip(operands, avals, strict=True):
        wanted = [None if axis >= rank or size == 1 else spec[axis] for axis, size in enumerate(aval.shape)]
        if any(wanted) or any(aval.sharding.spec):
            operand = jax.reshard(operand, NamedSharding(mesh, PartitionSpec(*wanted)))
        aligned.append(jax.lax.pcast(operand, tuple(sorted(varying - aval.manual_axis_type.varying)), to="varying"))
    return aligned


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    """`x` with leading axes of size 1, up to `rank` axes."""
    return jax.lax.expand_dims(x, range(rank - x.ndim))


def matmul(a: jax.Array, b: jax.Array, *, precision: jax.lax.PrecisionLike) -> jax.Array:
    """`jnp.matmul` that also broadcasts under strict rank promotion, and against explicitly sharded batch axes."""
    rank = max(a.ndim, b.ndim)
    return jnp.matmul(*align([with_rank(a, rank), with_rank(b, rank)], rank - 2), precision=precision)


def reshape_items(x: jax.Array, rank: int, shape: Sequence[int]) -> jax.Array:
    """Reshapes the axes after the first `rank`, which keep their explicit sharding."""
    aval = jax.typeof(x)
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*batch_spec([aval], rank)))
    return jnp.reshape(x, (*x.shape[:rank], *shape), out_sharding=sharding if any(aval.sharding.spec) else None)


def by_row_shards(function: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> jax.Array:
    """`function(matrix)`, for a function that takes batch axes and whose rows do not affect each other.

    No item is ever sharded. So that each device can keep its own rows, they become an item of their own.
    """
    sharding, rows = jax.typeof(matrix).sharding, len(matrix)
    if sharding.spec and sharding.spec[0]:
        shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[0]))
    else:
        shards = math.gcd(rows, 1 if sharding.mesh.empty else sharding.mesh.size)
    if shards == 1 or rows == 0:
        return function(matrix)
    result = function(matrix.reshape(shards, rows // shards, matrix.shape[1]))
    return result.reshape(rows, result.shape[2])


def map_items(function: Callable[..., Any], operands: Sequence[jax.Array], rank: int) -> Any:
    """Applies `function` to each item. An operand is shared, not copied, along a batch axis of size 1."""
    if rank == 0:
        return function(*operands)
    axes = [None if operand.shape[0] == 1 else 0 for operand in operands]
    inner = [operand[0] if axis is None else operand for operand, axis in zip(operands, axes, strict=True)]
    if 0 not in axes:
        return jax.tree.map(lambda result: result[None], map_items(function, inner, rank - 1))
    return jax.vmap(lambda *items: map_items(function, items, rank - 1), axes)(*inner)


def in_groups(function: Callable[[list[jax.Array]], Any], operands: Sequence[jax.Array], rank: int, most: int) -> Any:
    """`function(operands)`, for a function that takes batch axes, on at most `most` items at a time."""
    lengths, sizes = batch_shape(operands, rank), [1] * rank
    for axis in reversed(range(rank)):
        sizes[axis] = even_size(lengths[axis], most // math.prod(sizes))

    def part(x: jax.Array, corner: Sequence[Any]) -> jax.Array:
        for axis, (start, size) in enumerate(zip(corner, sizes, strict=True)):
            x = x if x.shape[axis] <= size else jax.lax.dynamic_slice_in_dim(x, start, size, axis)
        return x

    return tiled(lambda *corner: function([part(x, corner) for x in operands]), lengths, sizes)


def sum_to(cotangent: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes broadcasting, for the cotangent of an operand of this shape."""
    shared = [axis for axis, size in enumerate(shape) if size != cotangent.shape[axis]]
    return jnp.sum(cotangent, shared, keepdims=True) if shared else cotangent
