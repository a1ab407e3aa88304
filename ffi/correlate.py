"""Tiles for the correlator's kernels. An item is int8 voltages `(time, input, 2)`."""

import dataclasses

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, ceil_div, launch

_PANEL_SAMPLES = 64  # A panel holds this many samples of each input: a row of 128 bytes.
_MAX_SPAN = 65_535  # The most samples whose sums fit int32.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A kernel whose blocks each sum one tile of the lower triangle over one of `parts` runs of time."""

    kernel: Kernel
    parts: int


def rounded(gpu: Gpu, tiling: Tiling, x: jax.Array, divisor: int) -> jax.Array:
    """complex64 `(input, input)`: the sums over `divisor`, for a tiling with one part."""
    return _run(gpu, tiling, x, divisor, jax.ShapeDtypeStruct((x.shape[1],) * 2, jnp.complex64))


def partial_sums(gpu: Gpu, tiling: Tiling, x: jax.Array) -> jax.Array:
    """int32 `(part, input, input, 2)`."""
    return _run(gpu, tiling, x, 0, jax.ShapeDtypeStruct((tiling.parts, x.shape[1], x.shape[1], 2), jnp.int32))


def _run(gpu: Gpu, tiling: Tiling, x: jax.Array, divisor: int, result: jax.ShapeDtypeStruct) -> jax.Array:
    kernel = dataclasses.replace(tiling.kernel, constants={**tiling.kernel.constants, "DIVISOR": divisor})
    return launch(gpu, kernel, [x], result)


def plan_tensor_cores(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    gpu.require(80)
    # wgmma's tile has 128 rows: it pays where inputs fill most of them, and time is long enough to hide its epilogue.
    if gpu.wgmma and samples >= 512 and (80 < inputs <= 128 or inputs > 160):
        return plan_wgmma(gpu, items, samples, inputs)
    return plan_mma(gpu, items, samples, inputs)


def plan_wgmma(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    width = _tile_width(inputs, 128)
    columns = _round_up(width, 16)
    kernel = Kernel(
        "correlate_wgmma.cu",
        {"COLUMNS": columns, "RAW_PANELS": 8, "READY_PANELS": 6},
        blocks=1,
        threads=384,
        shared_bytes=14 * 16384 + 1024,
        wgmma={"multiply_wide": f"m64n{columns}k32.s32.s8.s8", "multiply_narrow": "m64n64k32.s32.s8.s8"},
    )
    return _tiling(kernel, items, samples, inputs, width, slots=gpu.multiprocessors, overhead=768)


def plan_mma(gpu: Gpu, items: int, samples: int, inputs: int) -> Tiling:
    """A team of warps, one for each 32 x 32 visibilities, covers a tile. A block's teams take turns along time."""
    whole = inputs <= 160 and _tile_bytes(inputs) <= gpu.shared_bytes
    # Short sums are bound by writing the result, which small tiles overlap best.
    width = inputs if whole else _tile_width(inputs, 128 if samples >= 512 and gpu.shared_bytes > 150_000 else 64)
    side = ceil_div(width, 32)
    team = side * (side + 1) // 2 if whole else side * side
    teams = max(1, min(8 // team, ceil_div(samples, 2 * _PANEL_SAMPLES)))
    rows = _round_up(width, 16) if whole else _round_up(width + (7 if inputs % 8 else 0), 64)
    stage_bytes = teams * (1 if whole else 2) * rows * 128
    room = (gpu.shared_bytes - 2048) // stage_bytes
    ready = 2 if team > 1 and room >= 4 else 1
    stages = min(3, room - ready)
    constants = {"TEAM": team, "TEAMS": teams, "ROWS": rows, "RAW_STAGES": stages, "READY_STAGES": ready}
    shared = max((stages + ready) * stage_bytes, _tile_bytes(width))
    kernel = Kernel("correlate_mma.cu", constants, blocks=1, threads=32 * team * teams, shared_bytes=shared)
    resident = max(1, min(gpu.shared_bytes // (shared + 1024), 16 // (team * teams)))
    return _tiling(kernel, items, samples, inputs, width, slots=resident * gpu.multiprocessors, overhead=512 * teams)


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
        adding = 0 if parts == 1 else 4 * overhead + 8 * inputs * items * parts * tiles / slots
        return ceil_div(items * tiles * parts, slots) * (span(parts) + overhead) + adding

    fewest = 1 if samples <= _MAX_SPAN else ceil_div(samples, _MAX_SPAN // _PANEL_SAMPLES * _PANEL_SAMPLES)
    spare = max(2**26, items * samples * inputs // 2) // (8 * items * inputs**2)  # What the partial sums may take.
    length = span(min(range(fewest, max(fewest, min(spare, fewest + slots)) + 1), key=cost))
    parts = ceil_div(samples, length)
    constants = {"SAMPLES": samples, "INPUTS": inputs, "WIDTH": width, "SPAN": length, **kernel.constants}
    return Tiling(dataclasses.replace(kernel, constants=constants, blocks=tiles * parts), parts)


def _tile_width(inputs: int, most: int) -> int:
    """Equal tiles of at most `most` inputs. Where rows are not aligned, a tile's loads start up to 7 inputs early."""
    if inputs <= most:
        return inputs
    return _round_up(ceil_div(inputs, ceil_div(inputs, most - 8 if inputs % 8 else most)), 8)


def _tile_bytes(width: int) -> int:
    """The size of `Visibilities` in correlate.cuh."""
    return 2 * 4 * width * (width | 1)


def _round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
