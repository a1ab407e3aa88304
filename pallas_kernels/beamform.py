"""Beams of int8 or of complex64 operands, as real matrix products with the detector fused in.

A program forms a tile of beams by segments. A segment is a window, or every `parts`-th sample of a long one, and the
program loops over its samples. So summing over time is element-wise, and beam voltages never reach memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from ._operands import padded, reachable

_MOST_STEPS = 128  # Samples that one float32 sum runs over, which bounds its rounding error.
_PROGRAMS = 1024  # Enough to fill a GPU.
_KEPT_CHUNKS = 3  # Weights of so few chunks are read once, ahead of the loop.

type Detect = Callable[[Sequence[jax.Array], str], list[jax.Array]]


class Tile(NamedTuple):
    """What one product spans. `chunk` counts real numbers, two to an antenna."""

    beams: int
    segments: int
    chunk: int
    precision: Any
    segments_first: bool = False
    warps: int = 4
    stages: int = 3


def _tile(integer: bool, beams: int, length: int, detector: str, interpret: bool) -> Tile:
    beams = min(max(pl.next_power_of_2(beams), 16), 64)
    if integer:
        return Tile(beams, 64 if detector == "power" else 32, min(max(pl.next_power_of_2(length), 32), 128), None)
    # Three TF32 products have float32 accuracy. The interpreter has no TF32.
    precision = lax.Precision.HIGHEST if interpret else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    return Tile(16, 64, 32, precision, True, stages=2)


def _kernel(x: Any, w: Any, out: Any, *, detect: Detect, detector: str, integrate: int, parts: int, tile: Tile) -> None:
    """x is (sample, pol, k), w this tile's (row set, pol, beam, k), and out (term, beam, segment)."""
    terms, beams, segments = out.shape
    integer, pols, chunks = x.dtype != jnp.float32, max(x.shape[1], w.shape[1]), x.shape[2] // tile.chunk
    beam = pl.program_id(0) * tile.beams + lax.iota(jnp.int32, tile.beams)
    segment = pl.program_id(1) * tile.segments + lax.iota(jnp.int32, tile.segments)
    shape = (tile.segments, tile.beams) if tile.segments_first else (tile.beams, tile.segments)
    dtype, sum_type = (jnp.int8, jnp.int32) if integer else (jnp.float32, jnp.float32)

    def samples_of(step: jax.Array, pol: int, chunk: jax.Array | int) -> jax.Array:
        within = (step * parts + segment % parts)[:, None]
        k = chunk * tile.chunk + lax.iota(jnp.int32, tile.chunk)[None]
        view = x.at[segment[:, None] // parts * integrate + within, pol, k]
        if segments % tile.segments == 0 and integrate % parts == 0:
            return view[...].astype(dtype)
        inside = (segment[:, None] < segments) & (within < integrate)
        return triton.load(view, mask=jnp.broadcast_to(inside, view.shape), other=0).astype(dtype)

    def rows_of(row_set: int, pol: jax.Array | int, chunk: jax.Array | int) -> jax.Array:
        return w[row_set, pol % w.shape[1], :, pl.ds(chunk * tile.chunk, tile.chunk)].astype(dtype)

    def add_pols(sums: list[jax.Array], together: Sequence[int], sets: int) -> list[jax.Array]:
        """Adds the terms of pols that are detected together, over all samples."""

        def weights_of(chunk: jax.Array | int) -> list[list[jax.Array]]:
            return [[rows_of(row_set, pol, chunk) for row_set in range(sets)] for pol in together]

        def add_chunk(step: jax.Array, chunk: Any, y: list[jax.Array], weights: list) -> list[jax.Array]:
            samples, y = {pol: samples_of(step, pol, chunk) for pol in {pol % x.shape[1] for pol in together}}, list(y)
            for n, pol in enumerate(together):
                for row_set, rows in enumerate(weights[n]):
                    a, b = (samples[pol % x.shape[1]], rows)[:: 1 if tile.segments_first else -1]
                    y[2 * n + row_set % 2] += lax.dot_general(a, b, (((1,), (1,)), ((), ())), tile.precision, sum_type)
            return y

        kept = [weights_of(chunk) for chunk in range(chunks)] if chunks <= (1 if integer else _KEPT_CHUNKS) else []

        def add_step(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            y = [jnp.zeros(shape, sum_type)] * (2 * len(together))
            for chunk, weights in enumerate(kept):
                y = add_chunk(step, chunk, y, weights)
            if not kept:
                y = _loop(chunks, lambda chunk, y: add_chunk(step, chunk, y, weights_of(chunk)), y)
            return [a + b for a, b in zip(sums, detect([v.astype(jnp.float32) for v in y], detector), strict=True)]

        return _loop(pl.cdiv(integrate, parts), add_step, sums)

    def run(sets: int) -> None:
        sums = [jnp.zeros(shape, jnp.float32)] * terms
        for together in [[pol] for pol in range(pols)] if detector == "power" else [list(range(pols))]:
            sums = add_pols(sums, together, sets)
        b, s = (beam[None], segment[:, None]) if tile.segments_first else (beam[:, None], segment[None])
        for term, values in enumerate(sums):
            triton.store(out.at[term, b, s], values, mask=(b < beams) & (s < segments))

    def mark_lowest(i: jax.Array, found: jax.Array) -> jax.Array:
        return jnp.maximum(found, rows_of(2, i // chunks, i % chunks).astype(jnp.int32).max())

    if integer:
        lax.cond(_loop(w.shape[1] * chunks, mark_lowest, jnp.int32(0)) > 0, lambda: run(3), lambda: run(2))
    else:
        run(2)


def _loop(count: int, body: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, start)


def _reals(re: jax.Array, im: jax.Array) -> jax.Array:
    """One axis of real numbers: in pairs, as int8 voltages come, or in halves, which are quicker to make of floats."""
    return lax.collapse(jnp.stack([re, im], -1 if re.dtype == jnp.int8 else -2), 2)


def _row_sets(weights: jax.Array) -> jax.Array:
    """The rows that give the real and the imaginary part. int8 lacks +128, so a third set adds what 127 misses."""
    if weights.dtype != jnp.int8:
        re, im = weights.real, weights.imag
        sets = [(re, -im), (im, re)]
    else:
        re, im = weights[..., 0], weights[..., 1]
        sets = [(re, -jnp.maximum(im, -127)), (im, re), (jnp.zeros_like(re), (im == -128).astype(jnp.int8))]
    return jnp.stack([_reals(*pair) for pair in sets]).swapaxes(1, 2)


def beamform(
    items: int,
    voltages: jax.Array,
    weights: jax.Array,
    *,
    detect: Detect,
    detector: str,
    integrate: int,
    average: bool,
    interpret: bool,
) -> jax.Array:
    """One item's result, for operands that are both int8 or both complex64. `detect` turns beams into terms to sum."""
    integer, beams, windows = voltages.dtype == jnp.int8, len(weights), len(voltages) // integrate
    x = lax.collapse(voltages, 2) if integer else _reals(voltages.real, voltages.imag)
    tile = _tile(integer, beams, x.shape[2], detector, interpret)
    wanted = pl.cdiv(max(_PROGRAMS // (items * pl.cdiv(beams, tile.beams)), 1) * tile.segments, windows)
    parts = max(pl.cdiv(integrate, _MOST_STEPS), min(wanted, pl.cdiv(integrate, 8)))
    terms = {"voltage": 2 * max(x.shape[1], weights.shape[1]), "power": 1, "coherency": 4}[detector]
    sets = reachable(padded(_row_sets(weights), tile.beams, tile.chunk), items)
    sums = pl.pallas_call(
        functools.partial(_kernel, detect=detect, detector=detector, integrate=integrate, parts=parts, tile=tile),
        jax.ShapeDtypeStruct((terms, beams, windows * parts), jnp.float32),
        grid=(pl.cdiv(beams, tile.beams), pl.cdiv(windows * parts, tile.segments)),
        in_specs=[
            pl.BlockSpec(),
            pl.BlockSpec((*sets.shape[:2], tile.beams, sets.shape[3]), lambda i, _: (0, 0, i, 0)),
        ],
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name="jaxdsp_beamform_pallas",
    )(reachable(padded(x, tile.chunk), items), sets)
    if detector == "voltage":
        return jnp.stack([lax.complex(sums[i], sums[i + 1]) for i in range(0, terms, 2)], -1)
    sums = sums.reshape(terms, beams, windows, parts).sum(-1) / (integrate if average else 1)
    return sums[0] if detector == "power" else jnp.stack(list(sums), -1)
