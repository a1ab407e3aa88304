"""Plans and launches the int8 tensor-core beamformers, kernels/beamform_int8.cu and beamform_int8_deep.cu."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, TensorMap, Unsupported, ceil_div, launch, scratch_room
from .beam_problem import Problem

_MOST_REGISTERS = 250
_RING = 6  # Buffers for the weights in the deep kernel.
_DEEP_COST = 1.45  # Of its products, against those of weights that stay in shared memory.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the kernel divides a problem. Its source explains each of these, under the same name in capitals."""

    problem: Problem
    wgmma: bool
    joint: int
    lanes: int = 1
    steps: int = 1
    width: int = 16
    passes: int = 1
    depth: int = 1
    streamed: bool = False
    warps: int = 8
    stages: int = 2
    resident: int = 1
    rounds: int = 1
    staggered: bool = False
    prefetching: bool = False

    @property
    def deep(self) -> bool:
        return self.wgmma and self.streamed

    @property
    def chunks(self) -> int:
        return 1 if self.problem.antennas <= 96 else ceil_div(self.problem.antennas, 64)

    @property
    def slices(self) -> int:
        return 4 if self.deep else ceil_div(self.problem.antennas, 16 * self.chunks)

    @property
    def parts(self) -> int:
        return self.problem.parts(self.lanes, self.steps)

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.windows * self.parts * self.lanes, 16)

    @property
    def splits(self) -> int:
        return ceil_div(self.tiles, self.warps * self.rounds)

    @property
    def beam_blocks(self) -> int:
        return ceil_div(self.problem.beams, self.width * self.passes)

    @property
    def loaded(self) -> int:
        return min(self.joint, self.problem.voltage_pols)

    @property
    def shared_bytes(self) -> int:
        pols = self.problem.weight_pols
        if self.deep:
            weights = _RING * min(pols, self.joint) * 128 * self.width + 1024
        else:
            chunks = 2 * min(pols, self.joint) if self.streamed else pols * self.chunks
            weights = chunks * 32 * self.slices * self.width * self.passes * (2 if self.wgmma else 1)
        return weights + self.warps * self.stages * self.loaded * 16 * (32 * self.slices + 16)

    @property
    def registers(self) -> int:
        """An upper estimate of what a thread needs."""
        products = {"voltage": 0, "power": 1, "coherency": 4}[self.problem.detector]
        sums = products * self.width * self.passes // (4 if self.lanes > 1 else 2)
        fragments = 4 * self.slices * self.loaded * (1 if self.wgmma and not self.deep else 2)
        addresses = 26 + 8 * (self.problem.antennas % 8 > 0) + 16 * (self.chunks > 1)
        if self.deep:  # Voltages that are stored pol by pol keep their addresses meanwhile.
            addresses += 4 + self.width * (not products and self.problem.pols > self.joint)
        elif self.streamed:
            addresses += 16 + ceil_div(self.joint * self.slices * self.width * self.passes, 4 * self.warps)
        addresses += 0 if self.wgmma else 28 if products else 48
        return self.depth * self.joint * self.width + sums + fragments + addresses

    @property
    def tile_cost(self) -> float:
        """The time for one tile, in units of one pol's step."""
        return self.steps * self.problem.pols + math.log2(2 * max(self.lanes, 2)) / 2

    def kernel(self) -> Kernel:
        names = [field.name for field in dataclasses.fields(self)[1:]] + ["chunks", "slices", "parts", "splits"]
        constants = self.problem.constants | {name.upper(): getattr(self, name) for name in names}
        maps: tuple[TensorMap, ...] = ()
        if self.deep:
            shape = self.problem.beams, self.problem.weight_pols, 16 * ceil_div(self.problem.antennas, 8)
            constants, maps = constants | {"RING": _RING}, (TensorMap(1, shape, (self.width, 1, 128)),)
        return Kernel(
            "beamform_int8_deep.cu" if self.deep else "beamform_int8.cu",
            constants,
            blocks=self.problem.sections * self.beam_blocks * self.splits,
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes,
            maps=maps,
            wgmma={"wgmma_s8": f"m64n{self.width * (1 if self.deep else 2)}k32.s32.s8.s8"} if self.wgmma else {},
        )


def _choose_rows(tiling: Tiling, gpu: Gpu, items: int) -> Tiling:
    """Shares each window among enough rows to fill the tiles and the GPU, and no more."""

    def cost(option: Tiling) -> float:
        tiles = items * ceil_div(option.problem.beams, 256) * 4 * ceil_div(option.tiles, 4)
        waves = tiles / (8 * gpu.multiprocessors) + 0.5
        return waves * option.tile_cost * (1.2 if option.lanes == 1 else 1)  # One row a window doubles the sums.

    shapes = tiling.problem.segment_shapes(16)
    return min((dataclasses.replace(tiling, lanes=lanes, steps=steps) for lanes, steps in shapes), key=cost)


def _pass_shapes(tiling: Tiling) -> list[tuple[int, int, int]]:
    """The width, passes and depth that the kernel can take."""
    if tiling.deep or not tiling.wgmma:  # The compiler would merge several passes of mma.sync anyway.
        return [(width, 1, 1) for width in range(16, 129, 16)]
    if tiling.chunks > 1:
        return [(width, passes, passes) for width in range(8, 65, 8) for passes in (1, 2, 3)]
    shapes = itertools.product(range(8, 64 // tiling.joint + 1, 8), range(1, 9), (2, 1))
    return [(width, passes, depth) for width, passes, depth in shapes if depth <= passes and width * passes <= 256]


def _choose_beams(tiling: Tiling, gpu: Gpu) -> Tiling:
    """Gives a block as many beams as its registers and shared memory hold, since they share each sample's load."""
    # With few samples, two small blocks share a multiprocessor, so that one multiplies while the other stages weights.
    wanted_warps, room = (4, gpu.shared_bytes // 2 - 1024) if tiling.tiles <= 16 else (8, gpu.shared_bytes)

    def cost(one: Tiling) -> tuple[bool, bool, float]:
        streaming = _DEEP_COST * 64 * one.chunks / one.problem.antennas if one.deep else 1.7 if one.streamed else 1
        products = one.passes * (one.width + 6) * streaming * (1.2 if one.depth < min(one.passes, 2) else 1)
        return one.warps != wanted_warps, one.shared_bytes > room, one.beam_blocks * (products + 48)

    options = (
        dataclasses.replace(kind, width=width, passes=passes, depth=depth, warps=warps)
        for kind in (dataclasses.replace(tiling, streamed=streamed) for streamed in {False, tiling.chunks > 1})
        for width, passes, depth in _pass_shapes(kind)
        for warps in (8, 4)
    )
    fitting = (one for one in options if one.registers <= _MOST_REGISTERS and one.shared_bytes <= gpu.shared_bytes)
    return min(fitting, key=cost)


def _choose_buffers(tiling: Tiling, gpu: Gpu) -> Tiling:
    """Spends spare registers on more blocks to a multiprocessor, and then spare shared memory on prefetching."""
    by_registers = 65536 // (32 * tiling.warps * 8 * ceil_div(tiling.registers, 8))
    options = (
        dataclasses.replace(tiling, resident=resident, stages=stages)
        for resident in range(min(by_registers, 16 // tiling.warps), 0, -1)
        for stages in (4, 3, 2)
    )
    return next(one for one in options if one.resident * (one.shared_bytes + 1024) <= gpu.shared_bytes + 1024)


def _choose_rounds(tiling: Tiling, gpu: Gpu, items: int) -> Tiling:
    """Splits the time axis over blocks so that the last wave of them is full, without staging weights too often."""
    total, slots = ceil_div(tiling.tiles, tiling.warps), gpu.multiprocessors * tiling.resident
    if tiling.resident > 1 and tiling.warps == 8 and tiling.chunks == 1:
        # Memory is the limit and weights are few. Short blocks then even out the multiprocessors' shares of it.
        return dataclasses.replace(tiling, rounds=min(math.ceil(16 / tiling.tile_cost), ceil_div(items * total, slots)))
    options = (
        dataclasses.replace(tiling, rounds=ceil_div(total, splits)) for splits in range(1, min(total, slots) + 1)
    )
    return min(
        options,
        key=lambda one: ceil_div(items * one.beam_blocks * one.splits, slots) * (one.rounds * one.tile_cost + 6),
    )


def _worth_preparing(problem: Problem, items: int) -> bool:
    """Whether `_deep_operands` takes little time and memory beside the product."""
    copied = problem.beams * problem.weight_pols if problem.antennas % 8 else 0
    row_bytes = 2 * items * problem.antennas
    room = scratch_room(row_bytes * problem.samples * problem.voltage_pols)
    return problem.samples >= 128 and problem.sections == 1 and row_bytes * copied <= room


def _deep_operands(tiling: Tiling, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights in rows that the copy engine can address, and the sums of their imaginary parts."""
    rows = weights.reshape(*weights.shape[:2], -1)
    sums = jnp.where(jnp.arange(rows.shape[-1]) % 2, rows, 0).sum(-1, jnp.int32).T
    padded_sums = jnp.pad(sums, ((0, 0), (0, -len(rows) % tiling.width)))
    return jnp.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[-1] % 16))), padded_sums


def plan(gpu: Gpu, items: int, problem: Problem) -> Tiling:
    gpu.require(80)
    if problem.samples >= 1 << 30:
        raise Unsupported(f"it serves fewer than 2^30 samples a channel, and there are {problem.samples}")
    if problem.antennas >= 1 << 16:
        raise Unsupported(f"its int32 sums hold 65,535 antennas, and there are {problem.antennas:,}")
    # Power needs only one pol at a time, but reads both where there is little work to do on each.
    together = problem.pols == 2 and (
        problem.detector != "power" or problem.beams <= 32 or (gpu.wgmma and problem.antennas <= 32)
    )
    tiling = _choose_rows(Tiling(problem, gpu.wgmma, joint=2 if together else 1), gpu, items)
    tiling = _choose_beams(tiling, gpu)
    if tiling.deep and not _worth_preparing(problem, items):
        return plan(dataclasses.replace(gpu, wgmma=False), items, problem)
    tiling = _choose_rounds(_choose_buffers(tiling, gpu), gpu, items)
    staggered = (
        gpu.wgmma and tiling.warps == 8 and tiling.beam_blocks > 1 and tiling.rounds >= 8 and not tiling.streamed
    )
    return dataclasses.replace(tiling, staggered=staggered, prefetching=tiling.beam_blocks == 1)


def beamform(
    gpu: Gpu,
    items: int,
    voltages: jax.Array,
    weights: jax.Array,
    *,
    detector: str,
    integrate: int,
    average: bool,
    sections: int,
) -> jax.Array:
    """One item's result, for operands that are both int8."""
    problem = Problem.of(voltages, weights, detector, integrate, average, sections)
    tiling = plan(gpu, items * sections, problem)
    operands = voltages, *(_deep_operands(tiling, weights) if tiling.deep else (weights,))
    return problem.total(launch(gpu, tiling.kernel(), operands, problem.result(tiling.parts)))
