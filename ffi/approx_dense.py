"""Plans large approximate matmuls of few terms on Hopper: each operand's terms go to memory, then one plain product."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import Gpu, Kernel, ceil_div, launch
from .approx_grid import BYTES_A_CYCLE, ELEMENT_TYPES, LAUNCH, braced, depth_cycles, in_launches, instruction

MAX_TERM_BYTES = 4  # Of one element. With more, the tensor cores hide the making of terms in approx_wgmma.cu.
TILE_ROWS = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    """Pairs are of the result's rows and columns. A launch takes a `block` of tiles, or one of `parts` of K."""

    size: tuple[int, int]
    depth: int
    terms: int
    element_bytes: int
    tile: tuple[int, int]
    block: tuple[int, int]
    parts: int = 1

    @property
    def floats(self) -> bool:
        return self.element_bytes == 4

    @property
    def pieces(self) -> int:
        return 8 * ceil_div(self.depth, self.parts * (64 if self.floats else 128))

    @property
    def line_bytes(self) -> int:
        """Of the terms of a row or a column."""
        return 16 * self.pieces * self.terms

    @property
    def tiles(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.size, self.tile))

    @property
    def launches(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.tiles, self.block))

    @property
    def count(self) -> int:
        return math.prod(self.launches) * self.parts

    def is_spread_once(self, side: int) -> bool:
        return self.launches[side] * self.parts == 1

    def cycles(self, gpu: Gpu, items: int) -> float:
        (height, width), line_bytes = self.tile, self.line_bytes + self.depth // self.parts * self.element_bytes
        waves = ceil_div(items * math.prod(self.block), gpu.multiprocessors)
        tile = self.line_bytes * max(height * width / 4096, (height + width) / 56) + height * width / 8
        lines = sum((1 if self.is_spread_once(i) else self.count) * self.block[i] * self.tile[i] for i in (0, 1))
        spread = items * lines * line_bytes / (BYTES_A_CYCLE * gpu.multiprocessors)
        return self.count * (waves * tile + 2 * LAUNCH) + spread

    def cycles_without(self, gpu: Gpu, items: int) -> float:
        """Those of approx_wgmma.cu, which splits sums among blocks where tiles do not fill the GPU."""
        (rows, columns), products = self.size, self.terms if self.floats else ceil_div(self.terms, 2)
        squares = items * ceil_div(rows, 128) * ceil_div(columns, 128)
        if splits := gpu.multiprocessors // squares:
            tile = self.depth * depth_cycles(products, self.floats, row_tiles=1) + LAUNCH
            multiplying = tile / splits + (5 if splits > 1 else 2) * LAUNCH
        else:
            tile = self.depth * depth_cycles(products, self.floats) + 2 * LAUNCH
            multiplying = ceil_div(squares, 2 * gpu.multiprocessors) * tile + 2 * LAUNCH
        weights = items * self.depth * columns * (self.element_bytes + 2 * products)
        # It expands the weights beforehand, or else more slowly in each tile.
        expanding = min(weights / (BYTES_A_CYCLE * gpu.multiprocessors), multiplying * (0.15 if self.floats else 0.3))
        return multiplying + expanding


def _within(whole: Plan, room: int) -> Iterator[Plan]:
    """Ways to cut a product whose launches' terms fit in `room`. A few more than the fewest may fill waves better."""
    (rows, columns), (height, width) = whole.tiles, whole.tile
    for across in sorted({ceil_div(columns, count) for count in range(1, columns + 1)}):
        most = min(rows, (room // whole.line_bytes - across * width) // height)
        for count in sorted({ceil_div(rows, down) for down in range(most, max(most // 2, 0), -1)}):
            yield dataclasses.replace(whole, block=(ceil_div(rows, count), across))
    stages = room // ((rows * height + columns * width) * 128 * whole.terms)
    if whole.floats and stages > 0:
        yield dataclasses.replace(whole, parts=ceil_div(whole.pieces // 8, stages))


def plan(gpu: Gpu, items: int, a: jax.Array, b: jax.Array, terms: int, room: int) -> Plan | None:
    """The fastest way to keep an item's terms within `room` bytes, or None where this kernel does not pay."""
    size, floats = (len(a), b.shape[1]), a.itemsize == 4
    if not gpu.wgmma or terms * (1 + floats) > MAX_TERM_BYTES or min(size) <= TILE_ROWS or max(a.shape + size) >= 2**28:
        return None
    plans: list[Plan] = []
    for tile in (TILE_ROWS, 256), (TILE_ROWS, 128):
        down, across = map(ceil_div, size, tile)
        plans += _within(Plan(size, len(b), terms, a.itemsize, tile, (down, across)), room)
    # A batch may be sharded, and then no launch can write into another's result.
    best = min((p for p in plans if items == 1 or p.count == 1), key=lambda p: p.cycles(gpu, items), default=None)
    return best if best and best.cycles(gpu, items) < 0.95 * best.cycles_without(gpu, items) else None


def multiply(
    gpu: Gpu, plan: Plan, a: jax.Array, b: jax.Array, factors: np.ndarray, spans: tuple[Mapping[str, str], ...]
) -> jax.Array:
    """For each operand, `factors` has a table's int8 `(term, code)`, and `spans` has the bits of a float's terms."""
    (rows, columns), (height, width), (down, across) = plan.size, plan.tile, plan.block
    common: dict[str, Any] = {
        "COLUMNS": columns,
        "TERMS": plan.terms,
        "PIECES": plan.pieces,
        "ALL_TILES": braced(plan.tiles),
        "LAUNCH_TILES": braced(plan.block),
        "DEPTH_PARTS": plan.parts,
        "CODES": 0 if plan.floats else factors.shape[2],
    }

    def spread(side: int, index: jax.Array, earlier: jax.Array) -> jax.Array:
        lines = plan.block[side] * plan.tile[side]
        constants: dict[str, Any] = common | {"Element": ELEMENT_TYPES[a.itemsize], "SECOND": bool(side), **spans[side]}
        constants |= {"LINES": plan.size[side], "DEPTH": len(b), "HEIGHT": plan.tile[side], "TILES": plan.block[side]}
        kernel = Kernel("approx_spread.cu", constants, blocks=lines * plan.pieces // 256, threads=256)
        operands = (a, b)[side], jnp.asarray(factors[side]), index, earlier
        return launch(gpu, kernel, operands, jax.ShapeDtypeStruct((lines, plan.line_bytes), jnp.uint8))

    other_bytes, stage_bytes = 10 * 1024, 128 * (height + width)
    stages = (gpu.shared_bytes - other_bytes) // stage_bytes
    shared_bytes = stages * stage_bytes + other_bytes
    pair, max_blocks = gpu.pairs(down)
    constants: dict[str, Any] = common | {"Sum": "float" if plan.floats else "int", "ADD": False, "PAIR": pair}
    constants |= {"ROWS": rows, "DOWN": down, "ACROSS": across, "TILE_COLUMNS": width}
    kernel = Kernel(
        "approx_dense.cu",
        constants | {"STAGES": stages, "SHARED_BYTES": shared_bytes},
        blocks=down * across,
        threads=384,
        shared_bytes=shared_bytes,
        max_blocks=max_blocks,
        wgmma={"product": instruction(width, plan.floats)},
    )
    later = dataclasses.replace(kernel, constants={**kernel.constants, "ADD": plan.parts > 1}, in_place=True)
    result = jax.ShapeDtypeStruct(plan.size, jnp.float32 if plan.floats else jnp.int32)
    first = jnp.int32(0)
    once = [spread(side, first, first) if plan.is_spread_once(side) else None for side in (0, 1)]

    def fill(index: Any, earlier: jax.Array | None) -> jax.Array:
        common = (first, first) if earlier is None else (jnp.int32(index), earlier)
        terms = [spread(side, *common) if whole is None else whole for side, whole in enumerate(once)]
        return launch(gpu, kernel if earlier is None else later, (*terms, *common), result)

    return in_launches(fill, plan.count)
