"""Plans and launches the beamformer that needs no tensor cores, kernels/beamform_simt.cu."""

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, ceil_div, launch
from .beam_problem import Problem

_MOST_ELEMENTS = 40  # In a chunk of 64 rows. It keeps shared memory under 48 KiB, which every GPU has.


def beamform(
    gpu: Gpu, items: int, voltages: jax.Array, weights: jax.Array, *, detector: str, integrate: int, average: bool
) -> jax.Array:
    """One item's result, for operands that are both int8 or both complex64."""
    problem, int8 = Problem.of(voltages, weights, detector, integrate, average), voltages.dtype == jnp.int8
    elements = ceil_div(problem.antennas, 4 if int8 else 1)
    beam_blocks = ceil_div(problem.beams, 32)
    warps, chunks = ceil_div(problem.beams, 4 * beam_blocks), ceil_div(elements, _MOST_ELEMENTS)
    depth = 4 if detector == "power" and elements <= _MOST_ELEMENTS // 2 else 2

    def row_blocks(lanes: int, steps: int) -> int:
        return ceil_div(problem.windows * problem.parts(lanes, steps) * lanes, 32 * depth)

    def cost(shape: tuple[int, int]) -> float:
        waves = items * beam_blocks * row_blocks(*shape) * warps / (16 * gpu.multiprocessors) + 1
        return waves * (shape[1] + shape[0].bit_length() / 16)

    lanes, steps = min(problem.segment_shapes(32), key=cost)
    parts = problem.parts(lanes, steps)
    constants = {
        "INT8": int8,
        "PART": "int" if int8 else "float",
        "TOTAL": ("int" if problem.antennas < 1 << 16 else "i64") if int8 else "float",
        "CHUNK": ceil_div(elements, chunks),
        "WARPS": warps,
        "DEPTH": depth,
        "LANES": lanes,
        "STEPS": steps,
        "PARTS": parts,
    }
    blocks = beam_blocks * row_blocks(lanes, steps)
    kernel = Kernel("beamform_simt.cu", {**problem.constants, **constants}, blocks=blocks, threads=32 * warps)
    return problem.total(launch(gpu, kernel, (voltages, weights), problem.result(parts)))
