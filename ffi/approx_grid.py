"""What the plans of the approximate multipliers' kernels share."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from . import ceil_div

type Term = tuple[tuple[int, int], tuple[int, int]]  # Each operand's significand bits: first, and one past the last.


def split_depth(length: int, blocks: int, room: int, shortest: int) -> tuple[int, int]:
    """Cuts a sum of `length` pieces among blocks, where `blocks` leave `room` unfilled: how many runs, and how long."""
    run = ceil_div(length, max(1, min(room // blocks, length // shortest)))
    return ceil_div(length, run), run


def sum_splits(partial: jax.Array) -> jax.Array:
    return partial[0] if len(partial) == 1 else jnp.sum(partial, axis=0, dtype=partial.dtype)


def braced(values: Iterable[int]) -> str:
    """A C++ initialiser list."""
    return "{" + ", ".join(map(str, values)) + "}"
