"""Plans a convolution of packed signs whose groups have at most a word of channels."""

import jax

from . import Gpu, Kernel, ceil_div, launch
from .binary_problem import Product, kernel_operands

_SHARED_BYTES = 40 * 1024


def fits(taps: int, channels: int, groups: int) -> bool:
    """Whether a column's weights fit in registers, and a few rows' windows in shared memory."""
    length = channels // groups
    if groups == 1 or not 0 < length <= 32:
        return False
    return taps <= min(256, 49 * (32 // length)) and _most_rows(taps, channels) >= 2


def _most_rows(taps: int, channels: int) -> int:
    return min(32, _SHARED_BYTES // (16 * ceil_div(taps, 4) * ceil_div(channels, 32)))


def convolve(
    gpu: Gpu, items: int, product: Product, groups: int, a: jax.Array, b: jax.Array, *thresholds: jax.Array
) -> jax.Array:
    """`product.length` counts the channels of all groups, which `a` packs together. `b` has one word a tap."""
    rows = min(_most_rows(product.taps, product.length), ceil_div(items * product.rows, 4 * gpu.multiprocessors))
    warps = min(8, ceil_div(product.columns, 32))
    constants = product.constants | {"GROUP_LENGTH": product.length // groups, "TILE_ROWS": rows, "WARPS": warps}
    kernel = Kernel("binary_groups.cu", constants, ceil_div(product.rows, rows), 32 * warps)
    return launch(gpu, kernel, kernel_operands(a, b, *thresholds), product.result)
