"""Plans the kernel for the beamformers' reverse derivatives."""

import dataclasses

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, Unsupported, ceil_div, launch
from .beam_problem import Problem
from .complex_product import Product

_TILE_ROWS = 64


def pullback(
    gpu: Gpu,
    items: int,
    voltages: jax.Array,
    weights: jax.Array,
    cotangent: jax.Array,
    *,
    for_weights: bool,
    detector: str,
    integrate: int,
    average: bool,
    precision: jax.lax.Precision,
) -> jax.Array:
    """The cotangent of one item's weights, or of its voltages."""
    problem = Problem.of(voltages, weights, detector, integrate, average)
    rows, columns = (weights, voltages) if for_weights else (voltages, weights)
    product = Product.of(gpu, problem, rows, columns, precision)
    own_chunks = min(product.chunks, 2)
    product = dataclasses.replace(product, chunks=own_chunks * ceil_div(product.chunks, own_chunks))
    tiles = product.chunks * (columns.shape[1] if detector == "coherency" else 1)
    widest = (32 if gpu.wgmma else 16) // (2 if detector == "coherency" else 1)  # As registers allow.
    widths = (n for n in (8, 16, 32) if n <= min(widest, len(columns) + 7))
    fitting = [n for n in widths if tiles * product.tile_bytes(n) <= gpu.shared_bytes]
    if not fitting:
        raise Unsupported(f"{problem.antennas} antennas do not fit in shared memory")
    tile_columns = max(fitting)
    tile_bytes, chunk_bytes = tiles * product.tile_bytes(tile_columns), 32 * _TILE_ROWS * product.pieces * product.steps
    row_chunks = product.chunks * {"voltage": 0, "power": 1, "coherency": rows.shape[1]}[detector]
    spare = max(0, gpu.shared_bytes // 2 - 1024 - tile_bytes)  # With two blocks at once.
    stashed = min(row_chunks, spare // chunk_bytes)
    buffers = 2 if gpu.wgmma and spare - stashed * chunk_bytes >= tile_bytes else 1

    blocks = ceil_div(len(rows), _TILE_ROWS) * problem.pols * product.chunks // own_chunks
    # Parts of the columns fill the GPU several times over, and keep running sums short.
    column_tiles = ceil_div(len(columns), tile_columns)
    parts = max(min(16 * gpu.multiprocessors // (items * blocks), column_tiles // 8), ceil_div(column_tiles, 4096))
    constants: dict[str, int | str] = {
        "Column": product.column_type,
        "FOR_WEIGHTS": for_weights,
        "THREADS": 2 * _TILE_ROWS,
        "TILE_COLUMNS": tile_columns,
        "OWN_CHUNKS": own_chunks,
        "STASHED": stashed,
        "BUFFERS": buffers,
        "PARTS": parts,
    }
    kernel = Kernel(
        "beamform_gradient.cu",
        problem.constants | product.constants | constants,
        blocks=blocks * parts,
        threads=2 * _TILE_ROWS,
        shared_bytes=buffers * tile_bytes + stashed * chunk_bytes,
        wgmma=product.instructions(tile_columns),
    )
    result = jax.ShapeDtypeStruct((parts, len(rows), problem.pols, problem.antennas), jnp.complex64)
    partial = launch(gpu, kernel, (rows, columns, cotangent), result)
    return partial.sum(0) if rows.shape[1] == problem.pols else partial.sum((0, 2))[:, None]
