"""Plans the tiled `mma.sync` product of packed signs, which serves every shape."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Gpu, Kernel, ceil_div, launch
from .binary_problem import Product


class _Tile(NamedTuple):
    """A block's warps, and each warp's patches of 16 x 32 results."""

    warps_down: int
    warps_across: int
    patches_down: int
    patches_across: int

    @property
    def shape(self) -> tuple[int, int]:
        return 16 * self.warps_down * self.patches_down, 32 * self.warps_across * self.patches_across


def multiply(gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    offsets, parts = _offsets(product, b, *thresholds), _count_parts(gpu, items, product)
    tile = _choose_tile(gpu, items * parts, product)
    if parts == 1:
        return launch(gpu, _kernel(product, tile, 1), [a, b, offsets], product.result)
    plain, result = product.in_parts(parts)
    partial = launch(gpu, _kernel(plain, tile, parts), [a, b, jnp.zeros_like(offsets)], result)
    return product.total(gpu, partial, offsets[0, 0, : product.columns])


def _count_parts(gpu: Gpu, items: int, product: Product) -> int:
    """Among how many blocks to share a tile's words, where tiles alone would leave most of the GPU idle."""
    return max(1, min(product.most_parts(128), 2 * gpu.multiprocessors // (items * product.tiles(128, 128))))


def _choose_tile(gpu: Gpu, items: int, product: Product) -> _Tile:
    """The largest tile that is mostly full and leaves no multiprocessor idle."""
    # The largest tile leaves no registers for gathering windows in narrow copies, or for Blackwell's emulated product.
    wide_copies = ceil_div(product.length, 32) % 4 == 0 and product.columns % 4 == 0
    roomy = gpu.capability < 100 and (product.is_matrix or wide_copies)
    for tile in (_Tile(2, 2, 4 if roomy else 2, 2), _Tile(4, 1, 2, 2), _Tile(4, 1, 2, 1)):
        tiles = product.tiles(*tile.shape)
        filled = product.rows * product.columns / (tiles * math.prod(tile.shape))
        if items * tiles >= 0.9 * gpu.multiprocessors and filled > 0.7:
            return tile
    return _Tile(4, 1, 1, 1)


def _kernel(product: Product, tile: _Tile, parts: int) -> Kernel:
    (rows, columns), stages = tile.shape, 4
    shape = {name.upper(): value for name, value in tile._asdict().items()}
    return Kernel(
        "binary_mma.cu",
        product.constants | shape | {"STAGES": stages, "PARTS": parts, "BAND": 16},
        blocks=parts * product.tiles(rows, columns),
        threads=32 * tile.warps_down * tile.warps_across,
        shared_bytes=stages * 64 * (rows + columns + 8),
    )


def _offsets(product: Product, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    """What each column adds to its sums, for each kind of window: `(y kind, x kind, columns padded to 32)`."""
    taps = b.reshape(product.y.window, product.x.window, -1, product.columns)
    used = np.full((taps.shape[2], 1), 2**32 - 1, np.uint32)
    used[-1] >>= -product.length % 32
    ones = lax.population_count(taps & used[None, None] if product.length % 32 else taps).sum(2, dtype=jnp.int32)
    # Each tap adds `length - 2 ones`, its sum against zero bits. A tap on padding adds its sum against the padding.
    inside = product.y.border()[2][:, None, :, None] & product.x.border()[2][None, :, None, :]
    factors = np.where(inside, 1, -product.pad_value).astype(np.int32)
    offsets = (factors[..., None] * (product.length - 2 * ones)[None, None]).sum((2, 3), dtype=jnp.int32)
    offsets += product.threshold_offsets(*thresholds)[None, None]
    return jnp.pad(offsets, ((0, 0), (0, 0), (0, -product.columns % 32)))
