"""Launches approximate matmuls and convolutions as sums of exact tensor-core products.

Images are `(image, height, width, channel)`, and results `(output pixel, feature)`. With no `window`, `x` is a matrix.
Weights are `(tap, channel // groups, feature)`. kernels/approx_terms.cuh has the rest.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from . import Gpu, Kernel, Unsupported, ceil_div, launch
from .approx_grid import Term, braced, scratch_bytes, split_depth, sum_splits
from .approx_tiling import Problem, plan

_TYPES = {1: "u8", 2: "u16", 4: "float"}  # By their bytes.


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


def truncated(
    gpu: Gpu, items: int, x: jax.Array, weights: jax.Array, terms: Sequence[Term], window: Window | None = None
) -> jax.Array:
    """The float32 sums over `terms` of a span of `x`'s significand bits times a span of the weights', none above 8."""
    constants: dict[str, Any] = {"Sum": "float", "PRODUCTS": len(terms), "CODES": 0}
    for prefix, spans in zip(("", "WEIGHT_"), zip(*terms, strict=True), strict=True):
        first, last = zip(*spans, strict=True)
        constants |= {f"{prefix}FIRST_BITS": braced(first), f"{prefix}LAST_BITS": braced(last)}
    rows = len(x) * (math.prod(window.output_size) if window else 1)
    scratch = scratch_bytes(items, x.nbytes + weights.nbytes + 4 * rows * weights.shape[-1])
    # Where the high halves of x's floats are all that counts, a copy of them pays if the tiles read it many times.
    reads = rows * math.prod(weights.shape[:2]) * ceil_div(weights.shape[-1], 128) / x.size
    if max(last for (_, last), _ in terms) <= 8 and reads >= 8 and 2**20 <= x.size <= scratch // 3:
        x, scratch = (x.view(jnp.uint32) >> 16).astype(jnp.uint16), scratch - 2 * x.size
    return _multiply(gpu, items, x, weights, np.zeros(1, np.int32), window, constants, scratch)


def factored(
    gpu: Gpu,
    items: int,
    x: jax.Array,
    weights: jax.Array,
    factors: tuple[np.ndarray, np.ndarray],
    window: Window | None = None,
    scratch: int | None = None,
) -> jax.Array:
    """The int32 sums of `left[x] . right[weights]`, for codes and their int8 `factors` `(code, term)`.

    Intermediate arrays take at most `scratch` bytes an item, or by default what `scratch_bytes` allows.
    """
    words = np.stack([factor_words(np.pad(side, [(0, 1), (0, 0)])) for side in factors])
    products = ceil_div(factors[0].shape[1], 2)
    constants = {"Sum": "int", "PRODUCTS": products, "CODES": words.shape[2]}
    no_spans = dict.fromkeys(["FIRST_BITS", "LAST_BITS", "WEIGHT_FIRST_BITS", "WEIGHT_LAST_BITS"], "{0}")
    return _multiply(gpu, items, x, weights, words, window, constants | no_spans, scratch)


def factor_words(factors: np.ndarray) -> np.ndarray:
    """int8 `(code, term)` as int32 `(word, code)`, four terms a word."""
    return np.ascontiguousarray(np.pad(factors, [(0, 0), (0, -factors.shape[1] % 4)])).view(np.int32).T


def _pad_groups(x: jax.Array, size: int, padded: int) -> jax.Array:
    """Pads each run of `size` on the last axis with zeros."""
    groups = x.reshape(*x.shape[:-1], -1, size)
    return jnp.pad(groups, [(0, 0)] * x.ndim + [(0, padded - size)]).reshape(*x.shape[:-1], -1)


def _copied_channels(channels: int, element_bytes: int) -> int:
    """A window's taps are copied whole, in pieces of 16 bytes if that adds little, and of at least 4."""
    wide, narrow = (ceil_div(channels * element_bytes, size) * size // element_bytes for size in (16, 4))
    return wide if 3 * wide <= 4 * narrow else narrow


def _multiply(
    gpu: Gpu,
    items: int,
    x: jax.Array,
    weights: jax.Array,
    factors: np.ndarray,
    window: Window | None,
    constants: dict[str, Any],
    scratch: int | None,
) -> jax.Array:
    gpu.require(80)
    taps, true_channels, features = weights.shape
    groups = window.groups if window else 1
    problem = Problem(
        rows=len(x) * (math.prod(window.output_size) if window else 1),
        columns=features // groups,
        channels=_copied_channels(true_channels, x.itemsize) if window else true_channels,
        taps=taps,
        groups=groups,
        element_bytes=x.itemsize,
        products=constants["PRODUCTS"],
        codes=constants["CODES"],
        convolution=window is not None,
    )
    if max(problem.rows // 4, taps * problem.channels * groups, features) >= 2**28:
        raise Unsupported("it takes fewer than 2^30 rows, and fewer than 2^28 columns and elements of a row")
    tiling = plan(gpu, items, problem, scratch)
    blocks = items * tiling.launches * tiling.tiles
    splits, run = split_depth(ceil_div(problem.steps, tiling.steps), blocks, gpu.multiprocessors, 4)

    x = _pad_groups(x, true_channels, problem.channels)
    weights = jnp.pad(weights, [(0, 0), (0, problem.channels - true_channels), (0, 0)])
    weight_columns = problem.columns
    if tiling.raw and weight_columns * weights.itemsize % 4:  # No asynchronous copy is shorter than 4 bytes.
        weight_columns += -weight_columns % 16
        weights = _pad_groups(weights, problem.columns, weight_columns)
    constants = constants | {
        "Element": _TYPES[x.itemsize],
        "Weight": _TYPES[weights.itemsize],
        "COLUMNS": problem.columns,
        "WEIGHT_COLUMNS": weight_columns,
        "TAPS": taps,
        "CHANNELS": problem.channels,
        "TRUE_CHANNELS": true_channels,
        "GROUPS": groups,
        "TILE_COLUMNS": tiling.columns,
        "STRIPS": tiling.strips,
    }
    steps = splits * run * tiling.steps
    expand = Kernel("approx_expand.cu", constants | {"ALL_STEPS": steps}, tiling.strips * steps, 2 * tiling.columns)

    constants |= _geometry(x.shape, window) | {
        "ROWS": problem.rows,
        "SKEWED": problem.skewed,
        "COPY_BYTES": 16 if problem.skewed else math.gcd(16, problem.channels * x.itemsize),
        "WEIGHT_COPY_BYTES": max(4, math.gcd(16, weight_columns * weights.itemsize)),
        "RAW_WEIGHTS": tiling.raw,
        "ROW_TILES": tiling.row_tiles,
        "STEPS": tiling.steps,
        "COPIES": tiling.copies,
        "STAGES": tiling.stages(gpu),
        "SHARED_BYTES": tiling.shared_bytes(gpu),
        "SPLITS": splits,
        "RUN": run,
    }
    instruction = f"m64n{tiling.columns}" + ("k32.s32.s8.s8" if problem.codes else "k16.f32.bf16.bf16")
    kernel = Kernel(
        "approx_wgmma.cu" if gpu.wgmma else "approx_mma.cu",
        constants,
        blocks=splits * tiling.tiles,
        threads=384 if gpu.wgmma else 256,
        shared_bytes=tiling.shared_bytes(gpu),
        max_blocks=gpu.multiprocessors if gpu.wgmma else None,
        wgmma={"product": instruction} if gpu.wgmma else {},
    )
    result = jax.ShapeDtypeStruct((splits, problem.rows, features), jnp.int32 if problem.codes else jnp.float32)
    expanded = jax.ShapeDtypeStruct((expand.blocks, tiling.step_bytes), jnp.uint8)
    lookup = jnp.asarray(factors)

    def fill_columns(index: int | jax.Array, earlier: jax.Array | None) -> jax.Array:
        # The last launch overlaps its neighbour.
        start = jnp.full(1, jnp.minimum(index * tiling.strips, tiling.column_tiles - tiling.strips), jnp.int32)
        common = lookup, start, start if earlier is None else earlier
        terms = weights if tiling.raw else launch(gpu, expand, (weights, *common), expanded)
        return launch(gpu, dataclasses.replace(kernel, in_place=earlier is not None), (x, terms, *common), result)

    first = fill_columns(0, None)
    return sum_splits(jax.lax.fori_loop(1, tiling.launches, fill_columns, first) if tiling.launches > 1 else first)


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
