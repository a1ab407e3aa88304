"""Beams of int8 or of complex64 operands, as real matrix products with the detector fused in.

A program forms a tile of beams by segments. A segment is a window, or every `parts`-th sample of a long one, and the
program loops over its samples. So summing over time is element-wise, and beam voltages never reach memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

_MOST_STEPS = 128  # Samples that one float32 sum runs over, which bounds its rounding error.
_PROGRAMS = 1024  # Enough to fill a GPU.

type Detect = Callable[[Sequence[jax.Array], str], list[jax.Array]]


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])


def _kernel(
    x: Any,
    w: Any,
    out: Any,
    *,
    detect: Detect,
    detector: str,
    integrate: int,
    parts: int,
    columns: int,
    chunk: int,
    precision: Any,
) -> None:
    """x is (sample, pol, k), w this tile's (row set, pol, beam, k), and out (beam, segment, term)."""
    integer, pols, beams = x.dtype == jnp.int8, max(x.shape[1], w.shape[1]), w.shape[2]
    beam = pl.program_id(0) * beams + lax.iota(jnp.int32, beams)[:, None]
    segment = pl.program_id(1) * columns + lax.iota(jnp.int32, columns)
    steps, chunks = pl.cdiv(integrate, parts), x.shape[2] // chunk
    zeros = functools.partial(jnp.zeros, (beams, columns))
    exact = jnp.int32 if integer else jnp.float32

    def sample_of(step: jax.Array, pol: int, first: jax.Array | int) -> jax.Array:
        within = (step * parts + segment % parts)[:, None]
        sample, k = segment[:, None] // parts * integrate + within, first + lax.iota(jnp.int32, chunk)[None]
        view = x.at[sample, pol % x.shape[1], k]
        if out.shape[1] % columns == 0 and integrate % parts == 0:
            return view[...]
        inside = (segment[:, None] < out.shape[1]) & (within < integrate)
        return triton.load(view, mask=jnp.broadcast_to(inside, (columns, chunk)), other=0)

    def beam_of(pol: int, sets: int) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        """A function from the step to the beam voltages of one pol. Weights that fit a chunk are read only once."""

        def rows_of(first: jax.Array | int) -> list[jax.Array]:
            return [w[i, pol % w.shape[1], :, pl.ds(first, chunk)] for i in range(sets)]

        def add(y: Sequence[jax.Array], rows: Sequence[jax.Array], samples: jax.Array) -> Sequence[jax.Array]:
            y = list(y)
            for i, row in enumerate(rows):
                y[i % 2] += lax.dot_general(row, samples, (((1,), (1,)), ((), ())), precision, exact)
            return y

        kept = rows_of(0) if chunks == 1 else []

        def at(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            def add_chunk(i: jax.Array, y: Sequence[jax.Array]) -> Sequence[jax.Array]:
                return add(y, rows_of(i * chunk), sample_of(step, pol, i * chunk))

            start = [zeros(exact)] * 2
            re, im = add(start, kept, sample_of(step, pol, 0)) if kept else lax.fori_loop(0, chunks, add_chunk, start)
            return re.astype(jnp.float32), im.astype(jnp.float32)

        return at

    def total(sums: list[jax.Array], together: Sequence[int], sets: int) -> list[jax.Array]:
        forms = [beam_of(pol, sets) for pol in together]

        def add_step(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            terms = detect([part for form in forms for part in form(step)], detector)
            return [a + b for a, b in zip(sums, terms, strict=True)]

        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_step, sums)

    def run(sets: int) -> None:
        sums = [zeros(jnp.float32)] * out.shape[2]
        for together in [[pol] for pol in range(pols)] if detector == "power" else [list(range(pols))]:
            sums = total(sums, together, sets)
        inside = (beam < out.shape[0]) & (segment[None] < out.shape[1])
        for term, values in enumerate(sums):
            triton.store(out.at[beam, segment[None], term], values, mask=inside)

    if not integer:
        return run(2)

    def any_lowest(i: jax.Array, found: jax.Array) -> jax.Array:
        marks = w[2, i // chunks, :, pl.ds(i % chunks * chunk, chunk)]
        return jnp.maximum(found, marks.astype(jnp.int32).max())

    found = lax.fori_loop(jnp.int32(0), jnp.int32(w.shape[1] * chunks), any_lowest, jnp.int32(0))
    return lax.cond(found > 0, lambda: run(3), lambda: run(2))


def _row_sets(weights: jax.Array) -> jax.Array:
    """The rows that give the real part and the imaginary part. int8 lacks +128, so a third set adds what 127 misses."""
    if weights.dtype != jnp.int8:
        re, im = weights.real, weights.imag
        sets = [(re, -im), (im, re)]
    else:
        re, im = weights[..., 0], weights[..., 1]
        sets = [(re, -jnp.maximum(im, -127)), (im, re), (jnp.zeros_like(re), (im == -128).astype(jnp.int8))]
    return jnp.stack([jnp.stack(pair, -1).reshape(*re.shape[:2], -1) for pair in sets]).swapaxes(1, 2)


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
    x = (voltages if integer else jnp.stack([voltages.real, voltages.imag], -1)).reshape(*voltages.shape[:2], -1)
    chunk = min(max(pl.next_power_of_2(x.shape[2]), 32), 128 if integer else 32)
    rows, columns = min(max(pl.next_power_of_2(beams), 16), 64), 64 if detector == "power" else 32
    wanted = pl.cdiv(max(_PROGRAMS // (items * pl.cdiv(beams, rows)), 1) * columns, windows)
    parts = max(pl.cdiv(integrate, _MOST_STEPS), min(wanted, pl.cdiv(integrate, 8)))
    terms = {"voltage": 2 * max(x.shape[1], weights.shape[1]), "power": 1, "coherency": 4}[detector]
    # Three TF32 products have float32 accuracy. The interpreter has no TF32.
    precision = None if integer else lax.Precision.HIGHEST if interpret else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    sets = _padded(_padded(_row_sets(weights), 2, rows), 3, chunk)
    sums = pl.pallas_call(
        functools.partial(
            _kernel,
            detect=detect,
            detector=detector,
            integrate=integrate,
            parts=parts,
            columns=columns,
            chunk=chunk,
            precision=precision,
        ),
        jax.ShapeDtypeStruct((beams, windows * parts, terms), jnp.float32),
        grid=(pl.cdiv(beams, rows), pl.cdiv(windows * parts, columns)),
        in_specs=[pl.BlockSpec(), pl.BlockSpec((*sets.shape[:2], rows, sets.shape[3]), lambda i, _: (0, 0, i, 0))],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="jaxdsp_beamform_pallas",
    )(_padded(x, 2, chunk), sets)
    if detector == "voltage":
        return lax.complex(sums[..., 0::2], sums[..., 1::2])
    sums = sums.reshape(beams, windows, parts, terms).sum(2) / (integrate if average else 1)
    return sums[..., 0] if detector == "power" else sums
