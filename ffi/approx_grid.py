"""What the plans of the approximate multipliers' kernels share."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from . import ceil_div

type Term = tuple[tuple[int, int], tuple[int, int]]  # Each operand's significand bits: first, and one past the last.

ELEMENT_TYPES = {1: "u8", 2: "u16", 4: "float"}  # By their bytes.
_MULTIPROCESSORS = 192  # No GPU has more.

# Costs on Hopper, in cycles of a multiprocessor.
LAUNCH = 3000
BYTES_A_CYCLE = 11


def depth_cycles(products: int, floats: bool, row_tiles: int = 2, columns: int = 128) -> float:
    """What each element of K costs a tile of approx_wgmma.cu, of `128 * row_tiles` rows."""
    return (22 + 15 * products if floats else 19 + 12 * products) * (row_tiles + 0.4) / 2.4 * (columns + 16) / 144


def instruction(columns: int, floats: bool) -> str:
    """The `wgmma` shape that multiplies terms."""
    return f"m64n{columns}" + ("k16.f32.bf16.bf16" if floats else "k32.s32.s8.s8")


def in_launches(fill: Callable[[Any, jax.Array | None], jax.Array], count: int) -> jax.Array:
    """A result of which `fill(index, earlier result or None)` writes one part after another, in place."""
    return jax.lax.fori_loop(1, count, fill, fill(0, None)) if count > 1 else fill(0, None)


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
