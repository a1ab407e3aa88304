"""What the plans of the approximate multipliers' kernels share."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from . import ceil_div

type Term = tuple[tuple[int, int], tuple[int, int]]  # Each operand's significand bits: first, and one past the last.

SCRATCH_BYTES = 60 * 2**20  # What intermediate arrays may take, however small the operands are.
_MULTIPROCESSORS = 192  # No GPU has more.


def scratch_bytes(items: int, array_bytes: int) -> int:
    """What intermediate arrays may take for each item, if its operands and result take `array_bytes`."""
    return max(SCRATCH_BYTES // items, array_bytes // 4)


def split_bytes(items: int, sums: int, tile: int = 128 * 128) -> int:
    """What to set aside for each item's partial sums. Only a result that fills at most half the GPU has any."""
    return 4 * _MULTIPROCESSORS * tile // items if 2 * items * sums <= _MULTIPROCESSORS * tile else 0


def split_depth(length: int, blocks: int, room: int, shortest: int) -> tuple[int, int]:
    """Cuts a sum of `length` pieces among blocks, where `blocks` leave `room` unfilled: how many runs, and how long."""
    run = ceil_div(length, max(1, min(room // blocks, length // shortest)))
    return ceil_div(length, run), run


def sum_splits(partial: jax.Array) -> jax.Array:
    return partial[0] if len(partial) == 1 else jnp.sum(partial, axis=0, dtype=partial.dtype)


def braced(values: Iterable[int]) -> str:
    """A C++ initialiser list."""
    return "{" + ", ".join(map(str, values)) + "}"
