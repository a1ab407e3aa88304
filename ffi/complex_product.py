"""Plans the product of kernels/complex_product.cuh, which the float beamformer and its gradient share."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.lax import Precision

from . import Gpu, Unsupported, ceil_div
from .beam_problem import Problem

_PIECES = {Precision.HIGHEST: 3, Precision.HIGH: 2, Precision.DEFAULT: 1}
_TYPES = {jnp.dtype(jnp.int8): "char2", jnp.dtype(jnp.complex64): "float2"}


@dataclasses.dataclass(frozen=True)
class Product:
    """Rows in registers times columns in shared memory, over `chunks` of `8 * steps` antennas."""

    row_type: str
    column_type: str
    pieces: int
    chunks: int
    steps: int
    run: int
    wgmma: bool

    @classmethod
    def of(cls, gpu: Gpu, problem: Problem, rows: jax.Array, columns: jax.Array, precision: Precision) -> Self:
        gpu.require(80)
        for operand in (rows, columns):
            if operand.dtype not in _TYPES:
                raise Unsupported(f"it takes int8 and complex64, not {operand.dtype}")
        if max(problem.samples, problem.beams, 256 * problem.pols * problem.antennas) > 2**30:
            raise Unsupported("it takes up to 2^30 samples or beams, and 2^22 inputs")
        packed, steps = rows.dtype == jnp.int8, ceil_div(problem.antennas, 8)
        usual = 8 if packed else 4
        chunks = 1 if 4 * steps <= 5 * usual else ceil_div(steps, usual)  # A few more antennas make no second chunk.
        steps = ceil_div(steps, chunks)
        run = next(n for n in (4, 2, 1) if n == 1 or (packed and problem.antennas % (2 * n) == steps % n == 0))
        return cls(_TYPES[rows.dtype], _TYPES[columns.dtype], _PIECES[precision], chunks, steps, run, gpu.wgmma)

    @property
    def constants(self) -> dict[str, int]:
        return {name.upper(): getattr(self, name) for name in ("pieces", "chunks", "steps", "run", "wgmma")}

    @property
    def row_registers(self) -> int:
        """A thread's registers for one chunk in pieces and the next one as loaded."""
        return self.steps * (4 + 2 if self.row_type == "char2" else 4 * self.pieces + 8)

    def tile_bytes(self, columns: int) -> int:
        """Shared memory for one chunk of the columns."""
        return 64 * self.steps * columns * (1 if self.column_type == "char2" else self.pieces)

    def instructions(self, columns: int) -> dict[str, str]:
        widths = {"wgmma_straight": 2 * columns, "wgmma_transposed": 16 * self.steps}
        return {name: f"m64n{n}k16.f32.bf16.bf16" for name, n in widths.items()} if self.wgmma else {}
