"""Rearranges beamformer calls whose items are too small to fill a kernel's tiles, or too few to fill a GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import _beamform_reference as reference
from ._batch import mesh_of
from ._operation import Operation, Site
from ._tiles import in_chunks
from .ffi import ceil_div, scratch_room

_FEW_SAMPLES = 32  # Such an item leaves most of a tile empty.
_MANY_SAMPLES = 1024  # Such an item pays for loading its weights.
_EXACT_ANTENNAS = 512  # float32 holds the sum of so many int8 antennas.


class Beamformer(Operation):
    """Joins short items that share their weights along time. Their gradient is then one sum, not one for each item."""

    def bind(self, operands: Sequence[jax.Array], *, rank: int, **static: Any) -> list[jax.Array]:
        (x, w), params = operands, dict(static["params"])
        batch, items, windows = x.shape[:rank], math.prod(x.shape[:rank]), x.shape[rank] // params["integrate"]
        beam_bytes = windows * (4 if params["detector"] == "power" else 16)
        # The result has to be transposed afterwards, so it should be small beside the weights.
        short = x.shape[rank] <= _FEW_SAMPLES or beam_bytes <= w.shape[rank + 1] * w.shape[rank + 2]
        shared = items > 1 == math.prod(w.shape[:rank]) and mesh_of([jax.typeof(x), jax.typeof(w)]).empty
        if not (short and shared and x.shape[rank] < _MANY_SAMPLES and x.size and w.size):
            return super().bind(operands, rank=rank, **static)
        weights = w.reshape(w.shape[rank:])

        def joined(some: jax.Array) -> jax.Array:
            (beams,) = self.bind([lax.collapse(some, 0, 2), weights], rank=0, **static)
            return beams.reshape(len(beams), len(some), windows, *beams.shape[2:]).swapaxes(0, 1)

        item_bytes = len(weights) * beam_bytes + x.nbytes // items
        result = in_chunks(joined, lax.collapse(x, 0, rank), scratch_room(items * item_bytes) // item_bytes)
        return [result.reshape(*batch, *result.shape[1:])]


def section_antennas(site: Site, x: jax.Array, w: jax.Array) -> int:
    """How many antennas one block should sum: all, unless samples and beams alone leave most of the GPU idle."""
    antennas, exact = x.shape[2], x.dtype == w.dtype == jnp.int8
    idle = site.gpu.multiprocessors // (site.items * ceil_div(len(x), 256) * ceil_div(len(w), 64))
    beam_bytes = 8 * site.items * len(x) * len(w) * max(x.shape[1], w.shape[1])

    def microseconds(size: int) -> float:
        count = ceil_div(antennas, size)
        moved = count * beam_bytes + (antennas % size > 0) * site.items * (x.nbytes + w.nbytes)
        if count > 1 and (moved > scratch_room(0) or (exact and antennas > reference.INT32_ANTENNAS)):
            return math.inf
        return size * ceil_div(count, max(idle, 1)) * (0.02 if exact else 0.08) + (count > 1) * (4 + moved / 1.5e6)

    return min([antennas, *(n for n in range(64, _EXACT_ANTENNAS + 1, 16) if n < antennas)], key=microseconds)


def by_sections(form: Callable[..., jax.Array], x: jax.Array, w: jax.Array, size: int) -> jax.Array:
    """Beam voltages, as the sum of those that `form(x, w, sections=)` gives for each `size` antennas."""
    count = ceil_div(x.shape[2], size)
    padded = (jnp.pad(v, [(0, -v.shape[2] % size * (axis == 2)) for axis in range(v.ndim)]) for v in (x, w))
    parts = form(*padded, sections=count).reshape(count, len(w), len(x), -1)
    if not x.dtype == w.dtype == jnp.int8:
        return parts.sum(0)
    return lax.complex(*(p.astype(jnp.int32).sum(0, jnp.int32).astype(jnp.float32) for p in (parts.real, parts.imag)))
