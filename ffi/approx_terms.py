"""Plans and launches approximate matmuls and convolutions as sums of exact tensor-core products.

Images are `(image, height, width, channel)`, and results `(output pixel, feature)`. With no `window`, `x` is a matrix.
The second operand comes as its terms, `(term, tap, channel // groups, feature)`. kernels/approx_terms.cuh has the rest.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from . import Gpu, Kernel, Unsupported, ceil_div, launch
from .approx_grid import braced, split_depth, sum_splits


class Window(Protocol):
    """A convolution's geometry, with two spatial axes."""

    @property
    def window(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def padding(self) -> tuple[tuple[int, int], ...]: ...
    @property
    def dilation(self) -> tuple[int, ...]: ...
    @property
    def output_size(self) -> tuple[int, ...]: ...
    @property
    def groups(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Problem:
    """Sizes of one item. `columns` and `channels` are a group's, and a step of 16 of K takes `products` products."""

    rows: int
    columns: int
    channels: int
    taps: int
    groups: int
    element_bytes: int
    products: int
    codes: int  # How many a table has, or 0.
    convolution: bool

    @property
    def steps(self) -> int:
        return ceil_div(self.taps * self.channels, 16)

    @property
    def skewed(self) -> bool:
        return self.channels * self.element_bytes % 4 != 0


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    row_tiles: int  # A block has 128 rows for each.
    columns: int
    steps: int  # In a stage.
    copies: int  # Of a table's factors in shared memory.

    @property
    def tiles(self) -> int:
        p = self.problem
        return ceil_div(p.rows, 128 * self.row_tiles) * p.groups * ceil_div(p.columns, self.columns)

    @property
    def plane_padding(self) -> int:
        """Bytes between steps of x, which put the copies of one row in different banks."""
        return 16 * self.problem.element_bytes

    @property
    def stage_bytes(self) -> int:
        p = self.problem
        x = (self.steps + p.skewed) * (128 * self.row_tiles * 16 * p.element_bytes + self.plane_padding)
        return 128 * ceil_div(x, 128) + self.steps * p.products * 32 * self.columns

    @property
    def other_bytes(self) -> int:
        p = self.problem
        return 256 + p.convolution * 128 * self.row_tiles * 16 + p.products // 2 * p.codes * 4 * self.copies

    def stages(self, gpu: Gpu) -> int:
        return min((gpu.shared_bytes - self.other_bytes) // self.stage_bytes, 6 if gpu.wgmma else 3)


def plan(gpu: Gpu, items: int, problem: Problem) -> Tiling:
    """The largest tiles that fill the GPU and leave room for three stages, or failing that for two."""
    widest = 128 if gpu.wgmma or problem.codes else 64  # Floats need a second set of accumulators.
    width = min(widest, max(16, 1 << (problem.columns - 1).bit_length()))
    copies = 32 >> min(3, (problem.products // 2 * problem.codes // 512).bit_length())

    def fitting(row_tiles: int) -> Tiling:
        for columns in (width >> i for i in range(4) if width >> i >= 16):
            for stages in (3, 2):
                for steps in (4, 2, 1):
                    tiling = Tiling(problem, row_tiles, columns, steps, copies)
                    short = steps == 1 or (steps < 2 * problem.steps and steps * problem.products <= 32)
                    if short and tiling.stages(gpu) >= stages:
                        return tiling
        raise Unsupported(f"{problem.products} products a step do not fit in {gpu.shared_bytes} bytes of shared memory")

    def cost(tiling: Tiling) -> float:
        waves = ceil_div(items * tiling.tiles, gpu.multiprocessors)
        return waves * (tiling.row_tiles + 0.4) * (tiling.columns + 16)

    return min(map(fitting, (2, 1)), key=cost)


def truncated(
    gpu: Gpu,
    items: int,
    x: jax.Array,
    spans: Sequence[tuple[int, int]],
    terms: jax.Array,
    window: Window | None = None,
) -> jax.Array:
    """The sum over `i` of significand bits `spans[i]` of float32 `x`, times bfloat16 `terms[i]`."""
    first, last = zip(*spans, strict=True)
    constants = {"Element": "float", "Sum": "float", "FIRST_BITS": braced(first), "LAST_BITS": braced(last)}
    return _multiply(gpu, items, x, terms, np.zeros((0, 1), np.int32), window, constants)


def factored(
    gpu: Gpu, items: int, x: jax.Array, factors: np.ndarray, terms: jax.Array, window: Window | None = None
) -> jax.Array:
    """The sum over `i` of `factors[x, i]` times `terms[i]`, both int8, for codes `x`."""
    # Only a matrix of bytes can be copied from any address. The terms of added channels are zero.
    spare = -terms.shape[2] % (4 // x.itemsize) if window or x.itemsize > 1 else 0
    if spare:
        groups = x.reshape(*x.shape[:-1], -1, terms.shape[2])
        x = jnp.pad(groups, [(0, 0)] * x.ndim + [(0, spare)]).reshape(*x.shape[:-1], -1)
    terms = jnp.pad(terms, [(0, -len(terms) % 4), (0, 0), (0, spare), (0, 0)])
    constants = {"Element": f"u{8 * x.itemsize}", "Sum": "int", "FIRST_BITS": "{0}", "LAST_BITS": "{0}"}
    return _multiply(gpu, items, x, terms, factor_words(factors), window, constants)


def factor_words(factors: np.ndarray) -> np.ndarray:
    """int8 `(code, term)` as int32 `(word, code)`, four terms a word."""
    return np.ascontiguousarray(np.pad(factors, [(0, 0), (0, -factors.shape[1] % 4)])).view(np.int32).T


def _multiply(
    gpu: Gpu,
    items: int,
    x: jax.Array,
    terms: jax.Array,
    factors: np.ndarray,
    window: Window | None,
    constants: dict[str, Any],
) -> jax.Array:
    gpu.require(80)
    count, taps, channels, features = terms.shape
    is_table, groups = len(factors) > 0, window.groups if window else 1
    problem = Problem(
        rows=len(x) * (math.prod(window.output_size) if window else 1),
        columns=features // groups,
        channels=channels,
        taps=taps,
        groups=groups,
        element_bytes=x.itemsize,
        products=count // 2 if is_table else count,
        codes=factors.shape[1] if is_table else 0,
        convolution=window is not None,
    )
    if max(problem.rows, taps * channels) >= 2**30:
        raise Unsupported("it takes fewer than 2^30 rows, of fewer than 2^30 elements")
    tiling = plan(gpu, items, problem)
    splits, run = split_depth(ceil_div(problem.steps, tiling.steps), items * tiling.tiles, gpu.multiprocessors, 4)
    stages = tiling.stages(gpu)
    shared_bytes = stages * tiling.stage_bytes + tiling.other_bytes
    instruction = f"m64n{tiling.columns}" + ("k32.s32.s8.s8" if is_table else "k16.f32.bf16.bf16")
    kernel = Kernel(
        "approx_wgmma.cu" if gpu.wgmma else "approx_mma.cu",
        {
            **constants,
            **_geometry(x.shape, window),
            "ROWS": problem.rows,
            "COLUMNS": problem.columns,
            "CHANNELS": channels,
            "GROUPS": groups,
            "PRODUCTS": problem.products,
            "CODES": problem.codes,
            "SKEWED": problem.skewed,
            "COPY_BYTES": 16 if problem.skewed else math.gcd(16, channels * x.itemsize),
            "ROW_TILES": tiling.row_tiles,
            "TILE_COLUMNS": tiling.columns,
            "STEPS": tiling.steps,
            "COPIES": tiling.copies,
            "PLANE_PADDING": tiling.plane_padding,
            "STAGES": stages,
            "SHARED_BYTES": shared_bytes,
            "SPLITS": splits,
            "RUN": run,
            "PENDING": PENDING,
        },
        blocks=splits * tiling.tiles,
        threads=384 if gpu.wgmma else 256,
        shared_bytes=shared_bytes,
        max_blocks=gpu.multiprocessors if gpu.wgmma else None,
        wgmma={"product": instruction} if gpu.wgmma else {},
    )
    weights = _arrange(terms, tiling, splits * run * tiling.steps)
    result = jax.ShapeDtypeStruct((splits, problem.rows, features), jnp.int32 if is_table else jnp.float32)
    return sum_splits(launch(gpu, kernel, (x, weights, jnp.asarray(factors) if is_table else weights), result))


PENDING = 1


def _geometry(shape: tuple[int, ...], window: Window | None) -> dict[str, int]:
    """A matrix is a batch of images of one pixel."""
    pairs = {
        ("HEIGHT", "WIDTH"): shape[1:3] if window else (1, 1),
        ("OUT_HEIGHT", "OUT_WIDTH"): window.output_size if window else (1, 1),
        ("TAP_ROWS", "TAP_COLUMNS"): window.window if window else (1, 1),
        ("STRIDE_Y", "STRIDE_X"): window.strides if window else (1, 1),
        ("DILATION_Y", "DILATION_X"): window.dilation if window else (1, 1),
        ("PAD_TOP", "PAD_LEFT"): [before for before, _ in window.padding] if window else (0, 0),
    }
    sizes = {name: value for names, values in pairs.items() for name, value in zip(names, values, strict=True)}
    return {"CONVOLUTION": window is not None, "IMAGES": shape[0], **sizes}


def _arrange(terms: jax.Array, tiling: Tiling, steps: int) -> jax.Array:
    """The terms in the order of shared memory, tile by tile, with zeros to fill `steps` steps and the last tile."""
    p = tiling.problem
    terms = terms.reshape(len(terms), p.taps * p.channels, p.groups, p.columns)
    terms = jnp.pad(terms, [(0, 0), (0, 16 * steps - terms.shape[1]), (0, 0), (0, -p.columns % tiling.columns)])
    # Column 4 r + 2 b + c of sixteen (u) of tile t goes to row 2 r + c of block b. Element 4 q + i of K in step s goes
    # to thread q: for a table i is product j and half h, with four terms e a word, and for floats it is h and e.
    columns = (-1, tiling.columns // 16, 4, 2, 2)
    if p.codes:
        return jnp.einsum(
            "wesqjhturbc->tswjubhrcqe", terms.reshape(len(terms) // 4, 4, steps, 4, 2, 2, *columns)
        ).ravel()
    return jnp.einsum("psqheturbc->tspubhrcqe", terms.reshape(len(terms), steps, 4, 2, 2, *columns)).ravel()
