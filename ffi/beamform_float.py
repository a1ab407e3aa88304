"""Plans the beamformer kernel for calls with a complex64 operand."""

import dataclasses
import math
from collections.abc import Iterator

import jax
from jax.lax import Precision

from . import Gpu, Kernel, Unsupported, ceil_div, launch, scratch_room
from .beam_problem import Problem
from .complex_product import Product

_FEW_SAMPLES = 48  # Up to here, splitting the weights into shared memory costs more than using them.
_MOST_TURNS = 32  # Longer running sums would lose float32 accuracy.
# Of a thread's 255, for the arrays that `_registers` counts. mma.sync takes its second operand in registers too.
_MOST_REGISTERS = {"wgmma": 192, "mma": 152}


@dataclasses.dataclass(frozen=True)
class Tile:
    """What one block holds. The names are those of kernels/beamform_float.cu."""

    beams: int
    resident: bool
    shared_bytes: int
    warp_groups: int
    blocks_per_sm: int


@dataclasses.dataclass(frozen=True)
class Walk:
    """How the blocks of one tile of beams share out time."""

    lanes: int
    parts: int
    turns: int
    slices: int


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
    precision: Precision,
) -> jax.Array:
    """One item's beam voltages, power or coherency."""
    problem = Problem.of(voltages, weights, detector, integrate, average, sections)
    room = scratch_room(items * (voltages.nbytes + weights.nbytes))
    swapped = Problem.of(weights, voltages, detector, 1, False, sections)
    if problem.samples > min(_FEW_SAMPLES, problem.beams // 2) or items * _bytes(swapped.result()) > room:
        return _run(gpu, items, problem, voltages, weights, precision, room)
    # A beam is symmetric in its operands. With few samples, it is the weights that should stream past the others.
    each = _run(gpu, items, swapped, weights, voltages, precision, room)
    each = jax.lax.collapse(each.reshape(sections, problem.samples, *each.shape[1:]).swapaxes(1, 2), 0, 2)
    return problem.total(each) / integrate if average else problem.total(each)


def _bytes(array: jax.ShapeDtypeStruct) -> int:
    return array.size * array.dtype.itemsize


def _run(
    gpu: Gpu, items: int, problem: Problem, voltages: jax.Array, weights: jax.Array, precision: Precision, room: int
) -> jax.Array:
    product = Product.of(gpu, problem, voltages, weights, precision)
    tile = _tile(gpu, problem, product)
    walk = _walk(gpu, items * problem.sections, problem, tile, room)
    threads, columns = 128 * tile.warp_groups, tile.beams * problem.pols // problem.voltage_pols
    constants = {
        "Voltage": product.row_type,
        "Weight": product.column_type,
        "THREADS": threads,
        "BLOCKS_PER_SM": tile.blocks_per_sm,
        "TILE_BEAMS": tile.beams,
        "RESIDENT": tile.resident,
        **{name.upper(): value for name, value in dataclasses.asdict(walk).items()},
    }
    kernel = Kernel(
        "beamform_float.cu",
        problem.constants | product.constants | constants,
        blocks=problem.sections * ceil_div(problem.beams, tile.beams) * walk.slices,
        threads=threads,
        shared_bytes=tile.shared_bytes,
        wgmma=product.instructions(columns),
    )
    result = problem.result(walk.parts if problem.integrate > 1 else 1)
    return problem.total(launch(gpu, kernel, (voltages, weights), result))


def _registers(problem: Problem, product: Product, beams: int, resident: bool) -> int:
    """A thread's registers for samples, beam voltages, sums or addresses, and for splitting weights meanwhile."""
    columns = beams * problem.pols // problem.voltage_pols
    held = columns if problem.detector == "power" else beams * problem.pols
    sums = {"voltage": beams // 2, "power": beams // 2, "coherency": beams}[problem.detector]
    return product.row_registers + held + columns * (product.chunks > 1) + sums + (0 if resident else 32)


def _tile(gpu: Gpu, problem: Problem, product: Product) -> Tile:
    """As many beams as registers allow, resident unless that would make the tile narrow."""
    fan = problem.pols // problem.voltage_pols
    unit = max(4, 8 // math.gcd(fan, 8))  # A product's columns come in eights.

    def shared_bytes(beams: int, resident: bool) -> int:
        return product.tile_bytes(beams * fan) * (problem.weight_pols // fan * product.chunks if resident else 2)

    def widest(resident: bool) -> int:
        fitting = (
            beams
            for beams in range(unit, min((64 if gpu.wgmma else 48) // fan, problem.beams + unit - 1) + 1, unit)
            if shared_bytes(beams, resident) <= gpu.shared_bytes
            and _registers(problem, product, beams, resident) <= _MOST_REGISTERS["wgmma" if gpu.wgmma else "mma"]
        )
        return max(fitting, default=0)

    resident = 2 * widest(True) >= widest(False)
    if not (most := widest(resident)):
        raise Unsupported(f"its registers do not hold the beams of {problem.pols} polarisations")
    beams = unit * ceil_div(problem.beams, unit * ceil_div(problem.beams, most))
    size, registers = shared_bytes(beams, resident), _registers(problem, product, beams, resident)
    if problem.detector == "power":  # The compiler may square one pol's beams while it forms the next.
        registers += beams * (problem.voltage_pols > 1)
    groups = 2 if registers > 128 or not (resident and gpu.wgmma) else 3 if registers > 72 else 4
    blocks = max(n for n in range(1, groups + 1) if groups % n == 0 and n * (size + 1024) <= gpu.shared_bytes + 1024)
    blocks = blocks if resident else 1  # Then more rows share the work of splitting the weights.
    return Tile(beams, resident, size, groups // blocks, blocks)


def _spans(problem: Problem, warp_groups: int) -> Iterator[tuple[int, int, int]]:
    """Ways to cut a window, as lanes, parts and turns."""
    if problem.integrate == 1:
        yield 8, ceil_div(problem.samples, 16), 1
        return
    for lanes in (1, 2, 4, 8):
        tile_spans = 32 * warp_groups // lanes
        fewest = ceil_div(problem.integrate, 2 * lanes * _MOST_TURNS)
        whole_tiles = tile_spans // math.gcd(tile_spans, problem.windows)
        for parts in (least << n for least in (fewest, whole_tiles * ceil_div(fewest, whole_tiles)) for n in range(5)):
            yield lanes, parts, ceil_div(problem.integrate, 2 * lanes * parts)


def _walk(gpu: Gpu, items: int, problem: Problem, tile: Tile, room: int) -> Walk:
    """The walk that ends soonest, whose partial sums fit in `room` bytes. Times are counted in turns."""
    slots, beam_tiles = gpu.multiprocessors * tile.blocks_per_sm, items * ceil_div(problem.beams, tile.beams)
    windows = problem.windows if problem.integrate > 1 else 1
    walks = []
    for lanes, parts, turns in _spans(problem, tile.warp_groups):
        summed = parts > 1 and problem.integrate > 1
        excess = summed * max(0, items * _bytes(problem.result(parts)) - room)
        tiles = ceil_div(windows * parts * lanes, 32 * tile.warp_groups)
        tile_time = turns + 0.1 * lanes.bit_length() + 0.2 * summed
        for slices in {min(tiles, max(1, waves * slots // beam_tiles)) for waves in (1, 2, 3, 4, 6, 8, 16, 32)}:
            start = 2 if tile.resident else 0.5
            time = ceil_div(beam_tiles * slices, slots) * (start + ceil_div(tiles, slices) * tile_time) + 3 * summed
            walks.append((excess, time, slices, Walk(lanes, parts, turns, slices)))
    return min(walks, key=lambda walk: walk[:3])[-1]
