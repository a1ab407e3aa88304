"""The definition of the beamformers in `jax.numpy`, worked in tiles so that beam voltages stay small."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ._wide import Wide

INT32_ANTENNAS = 65_535  # An int8 antenna adds at most 2 * 128**2 to a sum.
_TILE = 1 << 21  # Real numbers in one tile of voltages or of beam voltages, over all batch items.


def _pairs(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.int8 else jnp.stack([x.real, x.imag], -1)


def _products(x: jax.Array, rows: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Real dot products of x (time, pol, antenna, 2) and rows (pol, part, beam, antenna, 2)."""
    x, rows = lax.collapse(x, 2), lax.collapse(rows, 3)
    if x.shape[1] == len(rows):
        return jnp.einsum("pcbk,tpk->pcbt", rows, x, precision="highest", preferred_element_type=dtype)
    if x.shape[1] == 1:
        return jnp.einsum("pcbk,tk->pcbt", rows, x[:, 0], precision="highest", preferred_element_type=dtype)
    return jnp.einsum("cbk,tpk->pcbt", rows[0], x, precision="highest", preferred_element_type=dtype)


def _integer_sums(x: jax.Array, w: jax.Array) -> jax.Array:
    """-wi does not fit int8 for -128, so this multiplies by ~wi = -wi - 1 and adds the sum of xi."""
    rows = jnp.stack([w ^ jnp.array([0, -1], jnp.int8).reshape(1, 1, 1, 2), w[..., ::-1]], 1)
    missing = x[..., 1].sum(-1, jnp.int32).T
    return _products(x, rows, jnp.dtype(jnp.int32)) + jnp.stack([missing, jnp.zeros_like(missing)], 1)[:, :, None]


def _exact(int32_sum: Callable[[slice], jax.Array], antennas: int) -> jax.Array:
    """A sum over any number of antennas, rounded once to float32."""
    groups = [int32_sum(slice(first, first + INT32_ANTENNAS)) for first in range(0, max(antennas, 1), INT32_ANTENNAS)]
    return groups[0].astype(jnp.float32) if len(groups) == 1 else Wide.total(jnp.stack(groups)).to_float32()


def sample_power(voltages: jax.Array) -> jax.Array:
    """`abs(x)**2` summed over pols and antennas."""
    if voltages.dtype != jnp.int8:
        return (voltages.real**2 + voltages.imag**2).sum((-2, -1))
    x = voltages.reshape(*voltages.shape[:-3], math.prod(voltages.shape[-3:-1]), 2)
    return _exact(lambda some: (x[..., some, :].astype(jnp.int32) ** 2).sum((-2, -1), jnp.int32), x.shape[-2])


def beam_voltages(voltages: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The real and the imaginary part, each (pol, beam, time), of one item's beams."""
    x, w = _pairs(voltages), _pairs(weights).swapaxes(0, 1)
    if x.dtype == w.dtype == jnp.int8:
        y = _exact(lambda some: _integer_sums(x[:, :, some], w[:, :, some]), x.shape[2])
        return y[:, 0], y[:, 1]
    dtype = jnp.dtype(jnp.float64 if jnp.float64 in (x.dtype, w.dtype) else jnp.float32)
    x, w = x.astype(dtype), w.astype(dtype)
    y = _products(x, jnp.stack([jnp.stack([w[..., 0], -w[..., 1]], -1), w[..., ::-1]], 1), dtype)
    return y[:, 0], y[:, 1]


def _detect(voltages: jax.Array, weights: jax.Array, detector: str) -> jax.Array:
    """The result for voltages (window, sample, pol, antenna[,2]), each window summed."""
    parts = beam_voltages(lax.collapse(voltages, 0, 2), weights)
    re, im = (y.reshape(*y.shape[:2], *voltages.shape[:2]) for y in parts)
    if detector == "voltage":
        return jnp.moveaxis(lax.complex(re, im)[..., 0], 0, -1)
    power = (re * re + im * im).sum(-1)
    if detector == "power":
        return power.sum(0)
    cross = (re[0] * re[1] + im[0] * im[1]).sum(-1), (im[0] * re[1] - re[0] * im[1]).sum(-1)
    return jnp.stack([*power, *cross], -1)


def _even(length: int, limit: int) -> int:
    """The size of the fewest equal tiles of at most `limit` that cover `length`."""
    return math.ceil(length / math.ceil(length / max(limit, 1)))


def _tiled(tile: Callable[..., jax.Array], lengths: tuple[int, int], sizes: tuple[int, int]) -> jax.Array:
    """Assembles `tile(row, column)` over two axes. The last tile of an axis overlaps the one before."""
    if lengths == sizes:
        return tile(0, 0)
    rows, columns = (math.ceil(length / size) for length, size in zip(lengths, sizes, strict=True))

    def place(index: jax.Array, result: jax.Array) -> jax.Array:
        row = jnp.minimum(index // columns * sizes[0], lengths[0] - sizes[0])
        column = jnp.minimum(index % columns * sizes[1], lengths[1] - sizes[1])
        corner = (row, column, *[jnp.zeros_like(row)] * (result.ndim - 2))
        return lax.dynamic_update_slice(result, jax.checkpoint(tile)(row, column), corner)

    like = jax.eval_shape(tile, 0, 0)
    return lax.fori_loop(0, rows * columns, place, jnp.zeros((*lengths, *like.shape[2:]), like.dtype))


def beamform(
    items: int, voltages: jax.Array, weights: jax.Array, *, detector: str, integrate: int, average: bool
) -> jax.Array:
    """One item's result. `items` of them are computed side by side, and share the room for a tile."""
    (samples, _, antennas), pols = voltages.shape[:3], max(voltages.shape[1], weights.shape[1])
    windows = voltages.reshape(samples // integrate, integrate, *voltages.shape[1:])
    if voltages.size == 0 or weights.size == 0:
        return _detect(windows, weights, detector)
    room = max(_TILE // (2 * pols * items), 1)  # Beams times samples.
    beams = _even(len(weights), max(math.isqrt(room), room // samples))
    span = max(room // max(beams, antennas), 1)  # Samples in a tile.
    count, piece = _even(len(windows), span // integrate), min(span, integrate)

    def tile(beam: jax.Array | int, window: jax.Array | int) -> jax.Array:
        w = lax.dynamic_slice_in_dim(weights, beam, beams)

        def part(first: jax.Array | int, length: int) -> jax.Array:
            x = lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(windows, window, count), first, length, 1)
            return _detect(x, w, detector)

        pieces = math.ceil(integrate / piece) - 1
        total = part(pieces * piece, integrate - pieces * piece)
        if pieces:
            total += lax.map(jax.checkpoint(lambda i: part(i * piece, piece)), jnp.arange(pieces)).sum(0)
        return total / integrate if average else total

    return _tiled(tile, (len(weights), len(windows)), (beams, count))
