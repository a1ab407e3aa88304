"""Chooses the tiles of an approximate product on tensor cores. The sizes follow kernels/approx_terms.cuh."""

import dataclasses
import itertools

from . import Gpu, Unsupported, ceil_div

_SCRATCH_BYTES = 60 * 2**20  # What expanded weights may take, however small the operands are.


@dataclasses.dataclass(frozen=True)
class Problem:
    """Sizes of one item. `columns` and `channels` are a group's, and a step of 16 of K takes `products` products."""

    rows: int
    columns: int
    channels: int
    taps: int
    groups: int
    element_bytes: int
    products: int
    codes: int  # How many a table has, or 0.
    convolution: bool

    @property
    def steps(self) -> int:
        return ceil_div(self.taps * self.channels, 16)

    @property
    def skewed(self) -> bool:
        return not self.convolution and self.channels * self.element_bytes % 16 != 0

    @property
    def bytes(self) -> int:
        """Of the operands and the result, roughly."""
        operands = self.channels * (self.rows + self.taps * self.columns) * self.element_bytes
        return self.groups * (operands + 4 * self.rows * self.columns)


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    row_tiles: int  # A block has 128 rows for each.
    columns: int
    steps: int  # In a stage.
    raw: bool  # Whether each block expands the weights itself.

    @property
    def column_tiles(self) -> int:
        return self.problem.groups * ceil_div(self.problem.columns, self.columns)

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.rows, 128 * self.row_tiles) * self.column_tiles

    @property
    def step_bytes(self) -> int:
        """Of the weights' terms."""
        return self.problem.products * 32 * self.columns

    @property
    def _factor_bytes(self) -> int:
        return (1 + self.raw) * self.problem.products // 2 * self.problem.codes * 4

    @property
    def copies(self) -> int:
        """Of a table's factors in shared memory: up to one for each bank, in about 32 KB."""
        return 32 >> min(5, (max(1, self._factor_bytes // 1024) - 1).bit_length())

    @property
    def _stage_bytes(self) -> int:
        p, rows = self.problem, 128 * self.row_tiles
        row_bytes = self.steps * 16 * p.element_bytes
        x = rows * (row_bytes + 16) if p.skewed else (rows + 1) * row_bytes
        return self.steps * self.step_bytes + self.raw * self.columns * row_bytes + 128 * ceil_div(x + 32, 128)

    @property
    def _other_bytes(self) -> int:
        p = self.problem
        origins, scratch = p.convolution * 128 * self.row_tiles * 16, 1152 * (8 if p.columns % 4 else 1)
        return 256 + origins + scratch + self._factor_bytes * self.copies

    def stages(self, gpu: Gpu) -> int:
        return min((gpu.shared_bytes - self._other_bytes) // self._stage_bytes, 6 if gpu.wgmma else 3)

    def shared_bytes(self, gpu: Gpu) -> int:
        return self.stages(gpu) * self._stage_bytes + self._other_bytes


def plan(gpu: Gpu, items: int, problem: Problem) -> Tiling:
    """The largest tiles that fill the GPU and leave room for three stages, or failing that for two."""
    widest = 128 if gpu.wgmma or problem.codes else 64  # Floats need a second set of accumulators.
    width = min(widest, max(16, 1 << (problem.columns - 1).bit_length()))
    # Expanding the weights beforehand pays if several tiles of rows read them, and there is room.
    expanded = problem.steps * problem.products * 32 * problem.groups * width * ceil_div(problem.columns, width)
    raw = problem.rows <= 256 or expanded > max(_SCRATCH_BYTES // items, problem.bytes // 4)

    def fitting(row_tiles: int) -> Tiling:
        widths = [width >> i for i in range(4) if width >> i >= 16]
        for is_raw, columns, stages, steps in itertools.product((raw, False), widths, (3, 2), (4, 2, 1)):
            tiling = Tiling(problem, row_tiles, columns, steps, is_raw)
            short = steps == 1 or (steps < 2 * problem.steps and steps * problem.products <= 20)
            if short and tiling.stages(gpu) >= stages:
                return tiling
        raise Unsupported(f"{problem.products} products a step do not fit in {gpu.shared_bytes} bytes of shared memory")

    def cost(tiling: Tiling) -> float:
        waves = ceil_div(items * tiling.tiles, gpu.multiprocessors)
        return waves * (tiling.row_tiles + 0.4) * (tiling.columns + 16)

    # Floats in the largest tiles have no registers to spare for a long sum's extra work.
    crowded = width == 128 and not problem.codes and problem.products > 6 and (raw or problem.skewed)
    return min(map(fitting, (1,) if crowded else (2, 1)), key=cost)
