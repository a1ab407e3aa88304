"""Plans the products of packed signs, and the packing. kernels/binary.cuh describes the layouts."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from . import Gpu, Kernel, TensorMap, Unsupported, ceil_div, launch


class Axis(NamedTuple):
    """How a convolution's window moves along one spatial axis. The default is a matrix product's."""

    size: int = 1
    window: int = 1
    stride: int = 1
    before: int = 0
    dilation: int = 1
    input_dilation: int = 1
    output: int = 1

    def border(self) -> tuple[int, int, np.ndarray]:
        """How many outputs at each end may see padding, and for each kind of output, which taps see the image."""
        at = np.arange(self.output)[:, None] * self.stride - self.before + np.arange(self.window) * self.dilation
        inside = (at >= 0) & (at < self.size * self.input_dilation) & (at % self.input_dilation == 0)
        whole = inside.all(axis=1)
        low = int(np.argmax(np.append(whole, True)))
        end = low + int(np.argmin(np.append(whole[low:], False)))
        return low, self.output - end, np.delete(inside, slice(low + 1, end), axis=0)

    def template_arguments(self) -> str:
        return ", ".join(map(str, (*self, *self.border()[:2])))


@dataclasses.dataclass(frozen=True)
class Product:
    """`rows` windows of `length` signs a tap, times `columns` columns.

    Attributes:
        dtype: int32 or float32 for the sums, or uint32 for their packed comparison with thresholds.
    """

    rows: int
    columns: int
    length: int
    dtype: DTypeLike
    y: Axis = Axis()  # noqa: RUF009
    x: Axis = Axis()  # noqa: RUF009
    pad_value: int = 0

    def __post_init__(self) -> None:
        image_pixels = math.prod(axis.size * axis.input_dilation for axis in (self.y, self.x))
        if max(self.rows, self.columns, image_pixels * ceil_div(self.length, 32)) >= 2**31 - 2**10:
            raise Unsupported("its kernels count rows, columns and the words of an image in 31 bits")

    @property
    def taps(self) -> int:
        return self.y.window * self.x.window

    @property
    def words(self) -> int:
        return self.taps * ceil_div(self.length, 32)

    @property
    def is_matrix(self) -> bool:
        """Whether the rows are the first operand's pixels, just as they lie."""
        return all(axis == Axis(size=axis.size, output=axis.size) for axis in (self.y, self.x))

    @property
    def packed(self) -> bool:
        return self.dtype == jnp.uint32

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, ceil_div(self.columns, 32 if self.packed else 1)), self.dtype)

    @functools.cached_property
    def constants(self) -> dict[str, int | str]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "LENGTH": self.length,
            "TAPS": self.taps,
            "PACKED": self.packed,
            "FLOAT32": self.dtype == jnp.float32,
            "Y_AXIS": self.y.template_arguments(),
            "X_AXIS": self.x.template_arguments(),
            "PAD_VALUE": self.pad_value,
        }

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


def tensor_cores(
    gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array
) -> jax.Array:
    """The product of `a` (..., words of a tap) and `b` (words, columns), on the kernel that suits its shape."""
    gpu.require(80)
    if product.is_matrix and (parts := _parts(gpu, items, product)) > 1:
        return _mma_in_parts(gpu, items, product, parts, a, b, *thresholds)
    if product.is_matrix and _suits_direct(gpu, items, product):
        return _direct(gpu, items, product, a, b, *thresholds)
    if product.is_matrix and gpu.wgmma and _suits_wgmma(gpu, items, product):
        return _wgmma(gpu, product, a, b, *thresholds)
    return _mma(gpu, items, product, a, b, *thresholds)


def simt(gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array) -> jax.Array:
    """The same product by XOR and population count."""
    large = product.rows > 16 and product.columns > 64 and items * product.tiles(32, 128) >= 2 * gpu.multiprocessors
    warps, warp_rows, lane_columns, step = (4, 8, 4, 32) if large else (8, 2, 1, 128 if product.words > 64 else 32)
    constants = {"WARPS": warps, "WARP_ROWS": warp_rows, "LANE_COLUMNS": lane_columns, "STEP": step}
    blocks = product.tiles(warps * warp_rows, 32 * lane_columns)
    kernel = Kernel("binary_simt.cu", product.constants | constants, blocks, 32 * warps)
    return launch(gpu, kernel, _operands(a, b, *thresholds), product.result)


def pack(gpu: Gpu, x: jax.Array, axis: int) -> jax.Array:
    """The signs of a float or signed integer array, packed along `axis`."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    words, bits = ceil_div(length, 32), 8 * x.dtype.itemsize
    span = 248 if (length if inner == 1 else inner) % 8 else 256
    blocks = ceil_div(outer * words, span) if inner == 1 else outer * words * ceil_div(inner, span)
    normal, infinite = 0, 2 ** (bits - 1) - 1
    if jnp.issubdtype(x.dtype, jnp.floating):
        info = jnp.finfo(x.dtype)
        normal, infinite = 1 << info.nmant, (1 << info.nexp) - 1 << info.nmant
    constants: dict[str, int | str] = {
        "OUTER": outer,
        "LENGTH": length,
        "INNER": inner,
        "BITS": f"u{bits}",
        "NORMAL": normal,
        "INFINITE": infinite,
        "SPAN": span,
        "BLOCKS": blocks,
    }
    result = jax.ShapeDtypeStruct((*x.shape[:axis], words, *x.shape[axis + 1 :]), jnp.uint32)
    return launch(gpu, Kernel("binary_pack.cu", constants, blocks, 256), [x], result)


def _operands(a: jax.Array, b: jax.Array, thresholds: jax.Array | None = None) -> list[jax.Array]:
    return [a, b, b if thresholds is None else thresholds]  # A kernel that needs no thresholds does not read them.


def _parts(gpu: Gpu, items: int, product: Product) -> int:
    """Among how many blocks to share a tile's words, where tiles alone would leave most of the GPU idle."""
    if product.words < 2048 or (product.rows <= 32 and items * product.tiles(16, 32) >= gpu.multiprocessors):
        return 1
    return min(product.words // 128, 2 * gpu.multiprocessors // (items * product.tiles(128, 128)))


def _suits_direct(gpu: Gpu, items: int, product: Product) -> bool:
    """Whether preparing the operands would cost more than it saves."""
    return product.words >= 8 and (
        product.rows <= 64 or items * product.tiles(32, 32) * product.words <= 512 * gpu.multiprocessors
    )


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
        and copies < max(2**26, own // 4)
    )


def _direct(
    gpu: Gpu, items: int, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array, patches: int = 0
) -> jax.Array:
    if not patches:
        patches = min(4, ceil_div(product.rows, 16))
        while patches > 1 and items * product.tiles(16 * patches, 32) < gpu.multiprocessors:
            patches //= 2
    warps = min(16 // patches, ceil_div(product.words, 16))
    constants = product.constants | {"PATCHES_DOWN": patches, "WARPS": warps}
    kernel = Kernel("binary_direct.cu", constants, product.tiles(16 * patches, 32), 32 * warps)
    return launch(gpu, kernel, _operands(a, b, *thresholds), product.result)


def _wgmma(
    gpu: Gpu, product: Product, a: jax.Array, b: jax.Array, *thresholds: jax.Array, band: int = 2, ordered: bool = False
) -> jax.Array:
    rows, columns, words = product.rows, 32 * ceil_div(product.columns, 32), product.words
    a_stride, b_stride = 4 * ceil_div(words, 4), 8 * ceil_div(words, 8)
    a = a.reshape(rows, words)
    warps, rows_per_warp, stages = min(8, ceil_div(words, 32)), 4, 4
    kernel = Kernel(
        "binary_prepare.cu",
        product.constants | {"WARPS": warps, "ROWS_PER_WARP": rows_per_warp},
        blocks=columns // 32 + ceil_div(rows, warps * rows_per_warp),
        threads=32 * warps,
    )
    shapes = ((columns, b_stride), jnp.uint32), ((rows,), jnp.int32), ((columns,), jnp.int32)
    prepared = launch(gpu, kernel, _operands(a, b, *thresholds), tuple(jax.ShapeDtypeStruct(*s) for s in shapes))
    kernel = Kernel(
        "binary_wgmma.cu",
        product.constants | {"STAGES": stages, "BAND": band, "ORDERED": ordered},
        blocks=product.tiles(128, 256),
        threads=384,
        shared_bytes=stages * (128 + 256) * 128 + 1024,
        max_blocks=gpu.multiprocessors,
        maps=(TensorMap(0, (rows, 4 * a_stride), (128, 128)), TensorMap(1, (columns, 4 * b_stride), (256, 128))),
        wgmma={"and_popc": "m64n256k256.s32.b1.b1.and.popc"},
    )
    aligned = jnp.pad(a, ((0, 0), (0, a_stride - words)))  # The copy engine needs rows on multiples of 16 bytes.
    return launch(gpu, kernel, [aligned, *prepared], product.result)


class _Tile(NamedTuple):
    """A block's warps, and each warp's patches of 16 x 32 results."""

    warps_down: int
    warps_across: int
    patches_down: int
    patches_across: int

    @property
    def shape(self) -> tuple[int, int]:
        return 16 * self.warps_down * self.patches_down, 32 * self.warps_across * self.patches_across


def _mma_tile(gpu: Gpu, items: int, product: Product) -> _Tile:
    """The largest tile that is mostly full and leaves no multiprocessor idle."""
    # Gathering windows in narrow copies takes registers that the largest tile does not leave.
    roomy = product.is_matrix or (ceil_div(product.length, 32) % 4 == 0 and product.columns % 4 == 0)
    for tile in (_Tile(2, 2, 4 if roomy else 2, 2), _Tile(4, 1, 2, 2), _Tile(4, 1, 2, 1)):
        tiles = product.tiles(*tile.shape)
        filled = product.rows * product.columns / (tiles * math.prod(tile.shape))
        if items * tiles >= 0.9 * gpu.multiprocessors and filled > 0.7:
            return tile
    return _Tile(4, 1, 1, 1)


def _mma_kernel(product: Product, tile: _Tile, parts: int = 1, stages: int = 4, band: int = 16) -> Kernel:
    rows, columns = tile.shape
    shape = {name.upper(): value for name, value in tile._asdict().items()}
    return Kernel(
        "binary_mma.cu",
        product.constants | shape | {"STAGES": stages, "PARTS": parts, "BAND": band},
        blocks=parts * product.tiles(rows, columns),
        threads=32 * tile.warps_down * tile.warps_across,
        shared_bytes=stages * 64 * (rows + columns + 8),
    )


def _mma(
    gpu: Gpu,
    items: int,
    product: Product,
    a: jax.Array,
    b: jax.Array,
    *thresholds: jax.Array,
    tile: Any = None,
    **kw: Any,
) -> jax.Array:
    kernel = _mma_kernel(product, tile or _mma_tile(gpu, items, product), **kw)
    return launch(gpu, kernel, [a, b, _offsets(product, b, *thresholds)], product.result)


def _mma_in_parts(
    gpu: Gpu, items: int, product: Product, parts: int, a: jax.Array, b: jax.Array, *thresholds: jax.Array
) -> jax.Array:
    integers, offsets = dataclasses.replace(product, dtype=jnp.int32), _offsets(product, b, *thresholds)[0]
    kernel = _mma_kernel(integers, _mma_tile(gpu, items * parts, product), parts)
    result = jax.ShapeDtypeStruct((parts, product.rows, product.columns), jnp.int32)
    sums = (
        launch(gpu, kernel, [a, b, jnp.zeros_like(offsets)], result).sum(0, dtype=jnp.int32)
        + offsets[:, : product.columns]
    )
    return pack(gpu, sums, 1) if product.packed else sums.astype(product.dtype)


def _offsets(product: Product, b: jax.Array, thresholds: jax.Array | None = None) -> jax.Array:
    """What each column adds to its sums, for each kind of window: `(y kind, x kind, columns padded to 32)`."""
    taps = b.reshape(product.y.window, product.x.window, -1, product.columns)
    used = np.full((taps.shape[2], 1), 2**32 - 1, np.uint32)
    used[-1] >>= -product.length % 32
    ones = lax.population_count(taps & used[None, None] if product.length % 32 else taps).sum(2, dtype=jnp.int32)
    # Each tap adds `length - 2 ones`, its sum against zero bits. A tap on padding adds its sum against the padding.
    inside = product.y.border()[2][:, None, :, None] & product.x.border()[2][None, :, None, :]
    factors = np.where(inside, 1, -product.pad_value).astype(np.int32)
    offsets = (factors[..., None] * (product.length - 2 * ones)[None, None]).sum((2, 3), dtype=jnp.int32)
    if thresholds is not None:
        most = product.taps * product.length
        offsets -= jnp.clip(thresholds, -most, most + 1)[None, None]
    return jnp.pad(offsets, ((0, 0), (0, 0), (0, -product.columns % 32)))
