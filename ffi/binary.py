"""Chooses and plans the kernel of a product of packed signs."""

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, TensorMap, binary_mma, ceil_div, launch, scratch_room
from .binary_problem import Product, kernel_operands


def tensor_cores(
    gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array
) -> jax.Array:
    """The product of `a` (..., words of a tap) and `b` (words, columns), on the kernel that suits its shape."""
    gpu.require(80)
    if product.is_matrix and _suits_direct(gpu, items, product):
        return _direct(gpu, items, product, a, b, *thresholds)
    if product.is_matrix and gpu.wgmma and _suits_wgmma(gpu, items, product):
        return _wgmma(gpu, product, a, b, *thresholds)
    return binary_mma.multiply(gpu, items, product, a, b, *thresholds)


def simt(gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    """The same product by XOR and population count."""
    large = product.rows > 16 and product.columns > 64 and items * product.tiles(32, 128) >= 2 * gpu.multiprocessors
    warps, warp_rows, lane_columns, step = (4, 8, 4, 32) if large else (8, 2, 1, 128 if product.words > 64 else 32)
    if large and not product.is_matrix:  # Each row's window takes registers too.
        warps, warp_rows = 8, 4
    constants = {"WARPS": warps, "WARP_ROWS": warp_rows, "LANE_COLUMNS": lane_columns, "STEP": step}
    blocks = product.tiles(warps * warp_rows, 32 * lane_columns)
    kernel = Kernel("binary_simt.cu", product.constants | constants, blocks, 32 * warps)
    return launch(gpu, kernel, kernel_operands(a, b, *thresholds), product.result)


def _suits_direct(gpu: Gpu, items: int, product: Product) -> bool:
    """Whether preparing the operands would cost more than it saves."""
    blocks = items * product.tiles(32, 32)
    return product.words >= 8 and (product.rows <= 64 or blocks * product.words <= 512 * gpu.multiprocessors)


def _suits_wgmma(gpu: Gpu, items: int, product: Product) -> bool:
    """Whether the large tiles are many and mostly full, and the prepared copies fit the allowance for temporaries."""
    rows, columns, words = product.rows, product.columns, product.words
    tiles = product.tiles(128, 256)
    copies = 4 * items * words * (columns + (rows if words % 4 else 0))
    own = 4 * items * (words * (rows + columns) + product.result.size)
    return (
        words > 16
        and 4 * items * tiles >= 3 * gpu.multiprocessors
        and 2 * rows * columns > tiles * 128 * 256
        and copies < scratch_room(own)
    )


def _direct(gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    patches, most_parts = min(4, ceil_div(product.rows, 16)), product.most_parts(256)
    while patches > 1 and items * most_parts * product.tiles(16 * patches, 32) < gpu.multiprocessors:
        patches //= 2
    tiles = product.tiles(16 * patches, 32)
    parts = max(1, min(most_parts, gpu.multiprocessors // (items * tiles)))
    warps = min(16 // patches, ceil_div(product.words, 16))
    launched, result = product.in_parts(parts) if parts > 1 else (product, product.result)
    constants = launched.constants | {"PATCHES_DOWN": patches, "WARPS": warps, "PARTS": parts}
    kernel = Kernel("binary_direct.cu", constants, parts * tiles, 32 * warps)
    sums = launch(gpu, kernel, kernel_operands(a, b, *thresholds), result)
    return product.total(gpu, sums, product.threshold_offsets(*thresholds)) if parts > 1 else sums


def _wgmma(gpu: Gpu, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    a, turned, ones, offsets = _prepare(gpu, product, a.reshape(product.rows, product.words), b, *thresholds)
    stages, (pair, max_blocks) = 4, gpu.pairs(ceil_div(product.rows, 128))
    kernel = Kernel(
        "binary_wgmma.cu",
        product.constants | {"STAGES": stages, "BAND": 4, "PAIR": pair},
        blocks=product.tiles(128, 256),
        threads=384,
        shared_bytes=stages * (128 + 256) * 128 + 1024,
        max_blocks=max_blocks,
        maps=(
            TensorMap(0, (len(a), 4 * a.shape[1]), (128, 128)),
            TensorMap(1, (len(turned), 4 * turned.shape[1]), (256 // pair, 128)),
        ),
        wgmma={"and_popc": "m64n256k256.s32.b1.b1.and.popc"},
    )
    return launch(gpu, kernel, [a, turned, ones, offsets], product.result)


def _prepare(gpu: Gpu, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> tuple[jax.Array, ...]:
    """The operands of the `wgmma` kernel. The copy engine needs rows that start on multiples of 16 bytes."""
    rows, columns, stride = product.rows, 32 * ceil_div(product.columns, 32), 8 * ceil_div(product.words, 8)
    warps, rows_per_warp, copy_rows = min(8, ceil_div(product.words, 32)), 4, product.words % 4 != 0
    kernel = Kernel(
        "binary_prepare.cu",
        product.constants | {"WARPS": warps, "ROWS_PER_WARP": rows_per_warp},
        blocks=columns // 32 + ceil_div(rows, warps * rows_per_warp),
        threads=32 * warps,
    )
    results = (
        jax.ShapeDtypeStruct((columns, stride), jnp.uint32),
        jax.ShapeDtypeStruct((rows,), jnp.int32),
        jax.ShapeDtypeStruct((columns,), jnp.int32),
        jax.ShapeDtypeStruct((rows if copy_rows else 1, stride), jnp.uint32),
    )
    *prepared, aligned = launch(gpu, kernel, kernel_operands(a, b, *thresholds), results)
    return aligned if copy_rows else a, *prepared
