"""Chooses the tiles of an approximate product on tensor cores. The sizes follow kernels/approx_terms.cuh."""

import dataclasses
import itertools

from . import Gpu, Unsupported, ceil_div
from .approx_grid import BYTES_A_CYCLE, LAUNCH, depth_cycles, split_bytes, split_depth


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
    def weight_bytes(self) -> int:
        return self.element_bytes if self.codes else 4

    @property
    def skewed(self) -> bool:
        return not self.convolution and self.channels * self.element_bytes % 16 != 0


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    row_tiles: int  # A block has 128 rows for each.
    columns: int
    steps: int  # In a stage.
    raw: bool  # Whether each block expands the weights itself.
    factor_room: int  # The bytes of shared memory that copies of a table's factors may fill.
    launches: int = 1  # Each expands some of the weights' columns, and fills those of the result.

    @property
    def column_tiles(self) -> int:
        return self.problem.groups * ceil_div(self.problem.columns, self.columns)

    @property
    def strips(self) -> int:
        """How many of the column tiles a launch takes."""
        return ceil_div(self.column_tiles, self.launches)

    @property
    def tiles(self) -> int:
        """Of a launch."""
        return ceil_div(self.problem.rows, 128 * self.row_tiles) * self.strips

    @property
    def step_bytes(self) -> int:
        """Of the weights' terms."""
        return self.problem.products * 32 * self.columns

    @property
    def _factor_bytes(self) -> int:
        return (1 + self.raw) * ceil_div(self.problem.products, 2) * self.problem.codes * 4

    @property
    def copies(self) -> int:
        """Of a table's factors in shared memory: up to one for each bank."""
        return next((count for count in (32, 16, 8, 4, 2) if count * self._factor_bytes <= self.factor_room), 1)

    @property
    def _stage_bytes(self) -> int:
        p, rows = self.problem, 128 * self.row_tiles
        row_bytes = self.steps * 16 * p.element_bytes
        x = rows * (row_bytes + 16) if p.skewed else (rows + 1) * row_bytes
        raw = 16 * (self.columns * p.weight_bytes + 32) if self.raw else 0
        return self.steps * (self.step_bytes + raw) + 128 * ceil_div(x + 32, 128)

    @property
    def _other_bytes(self) -> int:
        p = self.problem
        origins, scratch = p.convolution * 128 * self.row_tiles * 16, 1152 * (8 if p.columns % 4 else 1)
        return 256 + origins + scratch + self._factor_bytes * self.copies

    def stages(self, gpu: Gpu) -> int:
        return min((gpu.shared_bytes - self._other_bytes) // self._stage_bytes, 6 if gpu.wgmma else 3)

    def shared_bytes(self, gpu: Gpu) -> int:
        return self.stages(gpu) * self._stage_bytes + self._other_bytes

    @property
    def _result_bytes(self) -> int:
        return 4 * self.problem.rows * self.problem.groups * self.problem.columns

    @property
    def _slowdown(self) -> float:
        """From expanding raw weights in each tile."""
        if not self.raw:
            return 1
        return 1.3 if self.problem.codes else 1.05 if self.row_tiles == 2 and not self.problem.skewed else 1.2

    def waves(self, gpu: Gpu, items: int, splits: int, run: int) -> float:
        """A launch's time, over that of one whole tile, where `splits` blocks share each sum and take `run` stages."""
        p = self.problem
        step = 16 * depth_cycles(p.products, not p.codes, self.row_tiles, self.columns)
        block = run * self.steps * step * self._slowdown + LAUNCH
        multiplying = ceil_div(items * self.tiles * splits, gpu.multiprocessors) * block
        adding = LAUNCH + 2 * items * splits * self._result_bytes / (BYTES_A_CYCLE * gpu.multiprocessors)
        return (multiplying + (splits > 1) * adding) / (p.steps * step)

    def split(self, gpu: Gpu, items: int, scratch: int) -> tuple[int, int]:
        """How many blocks share a tile's sum, and the stages of each.

        They make one wave, or a few where those are fuller and the partial sums fit in an item's `scratch` bytes.
        """

        def fits(splits: int, run: int) -> bool:
            expanded = 0 if self.raw else self.strips * splits * run * self.steps * self.step_bytes
            return splits * self._result_bytes + expanded <= scratch

        def time(cut: tuple[int, int]) -> float:
            return self.waves(gpu, items, *cut)

        stages, blocks = ceil_div(self.problem.steps, self.steps), items * self.launches * self.tiles
        rooms = (waves * gpu.multiprocessors for waves in range(1, 5 if gpu.wgmma and self.launches == 1 else 2))
        one, *more = (split_depth(stages, blocks, room, 4) for room in rooms)
        return min((cut for cut in more if fits(*cut) and time(cut) < 0.92 * time(one)), key=time, default=one)


def plan(gpu: Gpu, items: int, problem: Problem, scratch: int) -> Tiling:
    """The largest tiles that fill the GPU and leave room for three stages, or failing that for two.

    Expanded weights and partial sums take at most `scratch` bytes an item.
    """
    widest = 128 if gpu.wgmma or problem.codes else 64  # Floats need a second set of accumulators.
    width = min(widest, max(16, 1 << (problem.columns - 1).bit_length()))
    room = scratch - split_bytes(items, problem.rows * problem.groups * problem.columns)
    factor_rooms = [gpu.shared_bytes * 3 // 7] * (problem.steps >= 16) + [33 * 1024]  # Filling it takes time, too.

    def fitting(row_tiles: int, width: int, raw: bool) -> Tiling | None:
        # Floats in the largest tiles have no registers to spare for a long sum's extra work.
        long = not problem.codes and problem.products > (6 if gpu.wgmma else 20)
        if long and row_tiles * width == 2 * widest and (raw or problem.skewed):
            return None
        widths = [width >> i for i in range(4) if width >> i >= 16]
        for columns, stages, factor_room, steps in itertools.product(widths, (3, 2), factor_rooms, (4, 2, 1)):
            tiling = Tiling(problem, row_tiles, columns, steps, raw, factor_room)
            short = steps == 1 or (steps < 2 * problem.steps and steps * problem.products <= 20)
            if short and tiling.stages(gpu) >= stages:
                return tiling
        return None

    def within_room(tiling: Tiling) -> list[Tiling]:
        """A few more launches than the fewest may fill their waves better."""
        strips = room // (problem.steps * tiling.step_bytes)
        if tiling.raw or strips >= tiling.column_tiles:
            return [tiling]
        if items > 1:  # They may be sharded, and then no launch can write into another's result.
            return []
        counts = {ceil_div(tiling.column_tiles, size) for size in range(strips, max(0, strips // 2), -1)}
        return [dataclasses.replace(tiling, launches=count) for count in sorted(counts)]

    def cost(tiling: Tiling) -> float:
        waves = tiling.launches * (tiling.waves(gpu, items, *tiling.split(gpu, items, scratch)) + 0.1)
        terms = 192 if problem.codes else 16  # Making x's terms costs as much as so many columns.
        return waves * (tiling.row_tiles + 0.4) * (tiling.columns + terms)

    tilings = [tiling for rows in (2, 1) for raw in (False, True) if (tiling := fitting(rows, width, raw))]
    if gpu.wgmma and problem.codes and problem.columns > 128:
        wide = fitting(1, 256, False)  # It looks up half as many of x's factors.
        tilings += [wide] if wide and wide.stages(gpu) >= 3 else []
    if not tilings:
        raise Unsupported(f"{problem.products} products a step do not fit in {gpu.shared_bytes} bytes of shared memory")
    allowed = [choice for tiling in tilings for choice in within_room(tiling)] or tilings
    # Expanding the weights beforehand pays only if several tiles of rows read them.
    return min(allowed, key=lambda tiling: (problem.rows <= 256 and not tiling.raw, cost(tiling)))
