"""Tiles for the correlator's kernels. An item is int8 voltages `(time, input, 2)`."""

import dataclasses

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, ceil_div, launch, scratch_room

_PANEL_SAMPLES = 64  # A panel holds this many samples of each input: a row of 128 bytes.
_MAX_SPAN = 65_535  # The most samples whose sums fit int32.
_LONG = 512  # From this many samples on, summing takes longer than writing the result.
_SUM_REGISTERS = 184  # How many of a thread's 255 registers can hold sums, with no spill.
_FOLDED = 16  # The most inputs that folding makes.
_WIDEST, _WIDEST_WGMMA = 192, 160  # The most inputs that mma.sync and wgmma take as one tile.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A kernel whose blocks each sum one tile of the lower triangle over one of `parts` runs of time."""

    kernel: Kernel
    parts: int
    fold: int = 1  # The kernel sees this many samples of each input as one sample of as many inputs.

    @property
    def whole(self) -> bool:
        return self.parts == self.fold == 1


def rounded(gpu: Gpu, tiling: Tiling, x: jax.Array, divisor: int) -> jax.Array:
    """complex64 `(input, input)`: the sums over `divisor`, for a whole tiling."""
    return _run(gpu, tiling, x, divisor, jax.ShapeDtypeStruct((x.shape[1],) * 2, jnp.complex64))


def partial_sums(gpu: Gpu, tiling: Tiling, x: jax.Array) -> jax.Array:
    """int32 `(part, input, input, 2)`."""
    fold, inputs = tiling.fold, x.shape[1]
    result = jax.ShapeDtypeStruct((tiling.parts, fold, inputs, fold, inputs, 2), jnp.int32)
    sums = _run(gpu, tiling, x, 0, result)
    return jnp.concatenate([sums[:, i, :, i] for i in range(fold)])


def _run(gpu: Gpu, tiling: Tiling, x: jax.Array, divisor: int, result: jax.ShapeDtypeStruct) -> jax.Array:
    kernel = dataclasses.replace(tiling.kernel, constants={**tiling.kernel.constants, "DIVISOR": divisor})
    return launch(gpu, kernel, [x], result)


def plan_tensor_cores(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    gpu.require(80)
    # wgmma pays where inputs fill most of its 128 rows, and time is long enough to hide its epilogue.
    if gpu.wgmma and samples >= _LONG and (80 < inputs <= _WIDEST_WGMMA or inputs > _WIDEST):
        return plan_wgmma(gpu, items, samples, inputs)
    # A panel of few inputs is too little work for a warp. Folding costs a second kernel, which small calls would feel.
    folding = samples * inputs >= 2**15 and items * samples * inputs >= 2**23
    fold = max(n for n in range(1, max(1, folding * _FOLDED // inputs) + 1) if samples % n == 0)
    return dataclasses.replace(plan_mma(gpu, items, samples // fold, inputs * fold), fold=fold)


def plan_wgmma(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    width = inputs if inputs <= _WIDEST_WGMMA else _tile_width(inputs, 128)
    columns = _round_up(width, 16)
    kernel = Kernel(
        "correlate_wgmma.cu",
        {"COLUMNS": columns, "STMATRIX": True},
        blocks=1,
        threads=512,
        shared_bytes=14 * 128 * 128 + 1024,
        wgmma={"multiply_wide": f"m64n{columns}k32.s32.s8.s8", "multiply_narrow": f"m64n{columns - 64}k32.s32.s8.s8"},
    )
    return _tiling(kernel, items, samples, inputs, width, slots=gpu.multiprocessors, overhead=768)


def plan_mma(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    """A team of warps covers a tile, and a block's teams take turns along time."""
    # Short sums are bound by writing the result, which many small warps and tiles overlap best.
    long = samples >= _LONG
    if inputs <= _WIDEST and _tile_bytes(inputs, inputs) < gpu.shared_bytes - 1024:
        width, column_blocks = inputs, ceil_div(inputs, 16)
        row_sets, planes, slots = _share_triangle(column_blocks, _SUM_REGISTERS if long else 96)
        team = len(row_sets) * 2 // planes
        rows = 16 * column_blocks
    else:
        width = _tile_width(inputs, 128 if long and gpu.shared_bytes > 150_000 else 64)
        row_sets, planes, slots, column_blocks = [0b11], 2, 8, 2
        team = ceil_div(width, 32) ** 2
        rows = _round_up(width + (7 if inputs % 8 else 0), 64)
    teams = max(1, min(4 // team, ceil_div(samples, 2 * _PANEL_SAMPLES)))
    stage_bytes = teams * (1 if width == inputs else 2) * rows * 128
    ready = 2 if team > 1 and 4 * stage_bytes < gpu.shared_bytes - 1024 else 1
    shared = max((2 + ready) * stage_bytes, _tile_bytes(width, inputs))
    sums = 4 * planes * slots
    warps = 16 if sums <= 64 and width == inputs else 12 if sums <= 96 and team == 1 else 8  # What the registers allow.
    resident = max(1, min(gpu.shared_bytes // (shared + 1024), warps // (team * teams)))
    constants: dict[str, int | str] = {
        "ROW_SETS": ", ".join(map(bin, row_sets)),
        "COLUMN_BLOCKS": column_blocks,
        "PLANES": planes,
        "SLOTS": slots,
        "UNROLL": 4 if sums <= 96 else 2 if sums <= 168 else 1,
        "TEAM": team,
        "TEAMS": teams,
        "RESIDENT": resident,
        "ROWS": rows,
        "RAW_STAGES": 2,
        "READY_STAGES": ready,
        "STMATRIX": gpu.wgmma or gpu.capability >= 100,
    }
    kernel = Kernel("correlate_mma.cu", constants, blocks=1, threads=32 * team * teams, shared_bytes=shared)
    return _tiling(kernel, items, samples, inputs, width, slots=resident * gpu.multiprocessors, overhead=512 * teams)


def _share_triangle(blocks: int, registers: int) -> tuple[list[int], int, int]:
    """The smallest team for a triangle of 16 x 16 blocks: masks of rows, a warp's planes, and its 16 x 8 products."""
    if 8 * blocks * (blocks + 1) <= registers:
        return [2**blocks - 1], 2, blocks * (blocks + 1)
    for count in (1, 2, 4, 8):  # With two warps for each set, these load a multiprocessor's four schedulers evenly.
        sets = [(0, 0)] * count
        for row in reversed(range(blocks)):
            (slots, mask), *others = sorted(sets)
            sets = [(slots + 2 * (row + 1), mask | 1 << row), *others]
        if 4 * max(sets)[0] <= registers:
            break
    return [mask for _, mask in sets], 1, max(sets)[0]


def plan_dp4a(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    gpu.require(61)
    width = min(_round_up(inputs, 16), 64)
    kernel = Kernel("correlate_dp4a.cu", {}, blocks=1, threads=256)
    return _tiling(kernel, items, samples, inputs, width, slots=3 * gpu.multiprocessors, overhead=256)


def _tiling(kernel: Kernel, items: int, samples: int, inputs: int, width: int, slots: int, overhead: int) -> Tiling:
    """Cuts time into the runs that finish soonest on `slots` resident blocks, each `overhead` samples slow to start."""
    side = ceil_div(inputs, width)
    tiles = side * (side + 1) // 2

    def span(parts: int) -> int:
        return samples if parts == 1 else _round_up(ceil_div(samples, parts), _PANEL_SAMPLES)

    def cost(parts: int) -> float:
        adding = 0 if parts == 1 else overhead + 8 * width * items * parts * tiles / slots
        return ceil_div(items * tiles * parts, slots) * (span(parts) + overhead) + adding

    fewest = 1 if samples <= _MAX_SPAN else ceil_div(samples, _MAX_SPAN // _PANEL_SAMPLES * _PANEL_SAMPLES)
    spare = scratch_room(2 * items * samples * inputs) // (8 * items * inputs**2)  # What the partial sums may take.
    length = span(min(range(fewest, max(fewest, min(spare, fewest + slots)) + 1), key=cost))
    parts = ceil_div(samples, length)
    constants = {"SAMPLES": samples, "INPUTS": inputs, "WIDTH": width, "SPAN": length, **kernel.constants}
    return Tiling(dataclasses.replace(kernel, constants=constants, blocks=tiles * parts), parts)


def _tile_width(inputs: int, most: int) -> int:
    """Equal tiles of at most `most` inputs. Where rows are not aligned, a tile's loads start up to 7 inputs early."""
    if inputs <= most:
        return inputs
    return _round_up(ceil_div(inputs, ceil_div(inputs, most - 8 if inputs % 8 else most)), 8)


def _tile_bytes(width: int, inputs: int) -> int:
    """The size of `Visibilities` in correlate.cuh."""
    return 4 * (width if width == inputs else 2 * width) * (width + 1 | 1)


def _round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
