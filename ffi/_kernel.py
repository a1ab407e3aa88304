"""The description of a kernel launch: which source, with which constants, on how many threads."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import PurePath

from ._nvrtc import KERNELS
from ._wgmma import wgmma_source


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A view of one item of a buffer, for Hopper's copy engine (TMA). Axes are listed outermost first.

    The launcher adds the buffer's items as one more, outermost axis. Elements outside the view read as zero.

    Attributes:
        buffer: The index among the operands followed by the results.
        shape: Up to four sizes, in elements.
        box: How many elements of each axis one copy spans.
        strides: Bytes between neighbours on every axis but the last, each a multiple of 16. Dense by default.
        swizzle: 0, 32, 64 or 128 bytes.
        steps: A copy takes every `steps[i]`-th element of the box's axis `i`.
    """

    buffer: int
    shape: tuple[int, ...]
    box: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    element_bytes: int = 1
    swizzle: int = 128
    steps: tuple[int, ...] | None = None

    def words(self) -> list[int]:
        """This view as `struct View` of arguments.h."""
        rank = len(self.shape)
        strides = self.strides or [self.element_bytes * math.prod(self.shape[i:]) for i in range(1, rank)]
        words = [self.buffer, self.element_bytes, self.swizzle, rank]
        for column in (self.shape, (*strides, self.element_bytes), self.box, self.steps or (1,) * rank):
            words += [*reversed(column), *[0] * (4 - rank)]
        return words


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A file of kernels/ and how to launch it, on a grid of `blocks * ceil(items / items_per_block)` blocks.

    Attributes:
        constants: They precede the source: numbers as `constexpr` values, strings (types, say) as macros.
        max_blocks: A cap on the grid, for a kernel that loops over its work.
        shared_bytes: Dynamic shared memory.
        wgmma: Functions to define, each a name and an instruction shape (see `wgmma_source`).
        zeroed: Whether the results must hold zeros when the kernel starts.
        in_place: Whether the last operand becomes the first result, which keeps what the kernel does not write.
            It serves one item only: XLA forgets that the two are one buffer when it shards a batch.
    """

    file: str
    constants: Mapping[str, int | bool | float | str]
    blocks: int
    threads: int
    shared_bytes: int = 0
    items_per_block: int = 1
    max_blocks: int | None = None
    maps: tuple[TensorMap, ...] = ()
    wgmma: Mapping[str, str] = dataclasses.field(default_factory=dict)
    zeroed: bool = False
    in_place: bool = False

    @property
    def name(self) -> str:
        return "jaxdsp_" + PurePath(self.file).stem

    def source(self) -> str:
        return "\n".join(
            [
                '#include "common.cuh"',
                *(_define(name, value) for name, value in self.constants.items()),
                *(wgmma_source(name, shape) for name, shape in self.wgmma.items()),
                f'#line 1 "{self.file}"',
                (KERNELS / self.file).read_text(),
            ]
        )


def _define(name: str, value: int | bool | float | str) -> str:
    if isinstance(value, str):
        return f"#define {name} {value}"
    # C++ makes an integer literal `int` where it fits, and 64 bits wide where it does not.
    literal = f"{value.hex()}f" if isinstance(value, float) else str(value).lower()
    return f"[[maybe_unused]] constexpr auto {name} = {literal};"
