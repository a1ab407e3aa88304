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

from . import Gpu, Kernel, Unsupported, approx_dense, ceil_div, launch, scratch_room
from .approx_grid import ELEMENT_TYPES, Term, braced, in_launches, instruction, sum_splits
from .approx_tiling import Problem, plan

_NO_SPANS = ({"FIRST_BITS": "{0}", "LAST_BITS": "{0}"},) * 2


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
    spans = tuple(
        {"FIRST_BITS": braced(first for first, _ in side), "LAST_BITS": braced(last for _, last in side)}
        for side in zip(*terms, strict=True)
    )
    rows, scratch = _rows(x, window), _room(items, x, weights, window)
    if not window and (dense := approx_dense.plan(gpu, items, x, weights[0], len(terms), scratch)):
        return approx_dense.multiply(gpu, dense, x, weights[0], np.zeros((2, 1), np.int32), spans)
    # Where the high halves of x's floats are all that counts, a copy of them pays if the tiles read it many times.
    reads = rows * math.prod(weights.shape[:2]) * ceil_div(weights.shape[-1], 128) / x.size
    if max(last for (_, last), _ in terms) <= 8 and reads >= 8 and 2**20 <= x.size <= scratch // 3:
        x, scratch = (x.view(jnp.uint32) >> 16).astype(jnp.uint16), scratch - 2 * x.size
    constants = {"Sum": "float", "PRODUCTS": len(terms), "CODES": 0} | _span_constants(spans)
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

    Intermediate arrays take at most `scratch` bytes an item, or by default what `scratch_room` allows.
    """
    room = _room(items, x, weights, window) if scratch is None else scratch
    if not window and (dense := approx_dense.plan(gpu, items, x, weights[0], factors[0].shape[1], room)):
        return approx_dense.multiply(gpu, dense, x, weights[0], np.stack([side.T for side in factors]), _NO_SPANS)
    words = np.stack([factor_words(np.pad(side, [(0, 1), (0, 0)])) for side in factors])
    products = ceil_div(factors[0].shape[1], 2)
    constants = {"Sum": "int", "PRODUCTS": products, "CODES": words.shape[2]} | _span_constants(_NO_SPANS)
    return _multiply(gpu, items, x, weights, words, window, constants, room)


def _span_constants(spans: Sequence[dict[str, str]]) -> dict[str, Any]:
    return spans[0] | {f"WEIGHT_{name}": bits for name, bits in spans[1].items()}


def _rows(x: jax.Array, window: Window | None) -> int:
    return len(x) * (math.prod(window.output_size) if window else 1)


def _room(items: int, x: jax.Array, weights: jax.Array, window: Window | None) -> int:
    return scratch_room(x.nbytes + weights.nbytes + 4 * _rows(x, window) * weights.shape[-1], items)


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
    scratch: int,
) -> jax.Array:
    gpu.require(80)
    taps, true_channels, features = weights.shape
    groups = window.groups if window else 1
    problem = Problem(
        rows=_rows(x, window),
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
    splits, run = tiling.split(gpu, items, scratch)

    x = _pad_groups(x, true_channels, problem.channels)
    weights = jnp.pad(weights, [(0, 0), (0, problem.channels - true_channels), (0, 0)])
    weight_columns = problem.columns
    if tiling.raw and weight_columns * weights.itemsize % 4:  # No asynchronous copy is shorter than 4 bytes.
        weight_columns += -weight_columns % 16
        weights = _pad_groups(weights, problem.columns, weight_columns)
    constants = constants | {
        "Element": ELEMENT_TYPES[x.itemsize],
        "Weight": ELEMENT_TYPES[weights.itemsize],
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
    kernel = Kernel(
        "approx_wgmma.cu" if gpu.wgmma else "approx_mma.cu",
        constants,
        blocks=splits * tiling.tiles,
        threads=384 if gpu.wgmma else 256,
        shared_bytes=tiling.shared_bytes(gpu),
        max_blocks=gpu.multiprocessors if gpu.wgmma else None,
        wgmma={"product": instruction(tiling.columns, not problem.codes)} if gpu.wgmma else {},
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

    return sum_splits(in_launches(fill_columns, tiling.launches))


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
