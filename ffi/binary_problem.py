"""The shape of a product of packed signs, as its kernels see it. kernels/binary.cuh describes the layouts."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from . import Gpu, Unsupported, ceil_div
from .binary_pack import pack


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

    def threshold_offsets(self, thresholds: jax.Array | None = None) -> jax.Array:
        """What each column adds to its sums so that their signs are the packed result. Nothing overflows."""
        most = self.taps * self.length
        return jnp.zeros(self.columns, jnp.int32) if thresholds is None else -jnp.clip(thresholds, -most, most + 1)

    def most_parts(self, words: int) -> int:
        """Among how many blocks a sum can be shared, so many `words` each. Sharing a short one does not pay."""
        return self.words // words if self.is_matrix and self.words >= 2048 else 1

    def in_parts(self, parts: int) -> tuple[Self, jax.ShapeDtypeStruct]:
        """The product and the result of a kernel that shares each sum among `parts` blocks."""
        partial = jax.ShapeDtypeStruct((parts, self.rows, self.columns), jnp.int32)
        return dataclasses.replace(self, dtype=jnp.int32), partial

    def total(self, gpu: Gpu, partial: jax.Array, offsets: jax.Array) -> jax.Array:
        """The result, from such a kernel's and each column's offset."""
        sums = partial.sum(0, dtype=jnp.int32) + offsets[None]
        return pack(gpu, sums, 1) if self.packed else sums.astype(self.dtype)


def kernel_operands(a: jax.Array, b: jax.Array, thresholds: jax.Array | None = None) -> list[jax.Array]:
    return [a, b, b if thresholds is None else thresholds]  # A kernel that needs no thresholds does not read them.
