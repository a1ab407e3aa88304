"""The definition of the beamformers in `jax.numpy`, worked in tiles so that beam voltages stay small."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ._operation import Site
from ._tiles import even_size, tiled
from ._wide import Wide

INT32_ANTENNAS = 65_535  # An int8 antenna adds at most 2 * 128**2 to a sum.
_FLOAT32_TERMS = 512  # A sum of so many int8 products is exact in float32.
_FEW_BEAMS = 16  # Fewer make a poor matrix product, so their parts and pols share one.
_TILE = 1 << 20  # Real numbers in one tile of voltages or of beam voltages, over all items. A GPU takes 8 times more.


def _pairs(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.int8 else jnp.stack([x.real, x.imag], -1)


def _dot(rows: jax.Array, x: jax.Array, on_cpu: bool) -> jax.Array:
    """`rows @ x.T`, in exact int32 for int8."""
    if x.dtype != jnp.int8:
        return jnp.einsum("bk,tk->bt", rows, x, precision="highest")
    if on_cpu:
        return jnp.einsum("bk,tk->bt", rows, x, preferred_element_type=jnp.int32)
    # XLA's int8 products are wrong for some shapes on GPUs. bfloat16 holds int8, and float32 a short sum.
    groups = math.ceil(x.shape[1] / _FLOAT32_TERMS)
    padded = (jnp.pad(v, ((0, 0), (0, -v.shape[1] % groups))).reshape(len(v), groups, -1) for v in (rows, x))
    sums = jnp.einsum("bgk,tgk->gbt", *(v.astype(jnp.bfloat16) for v in padded), preferred_element_type=jnp.float32)
    return sums.astype(jnp.int32).sum(0, jnp.int32)


def _sums(x: jax.Array, weights: list[jax.Array], on_cpu: bool) -> list[jax.Array]:
    """The real and the imaginary part, in turn, of the beams that each of `weights` makes of x (time, antenna, 2)."""
    # -wi does not fit int8 for -128, so that multiplies by ~wi = -wi - 1 and adds the sum of xi.
    negate = jnp.invert if x.dtype == jnp.int8 else jnp.negative
    pairs = ((jnp.stack([w[..., 0], negate(w[..., 1])], -1), w[..., ::-1]) for w in weights)
    row_sets, samples = [lax.collapse(rows, 1) for rows in itertools.chain(*pairs)], lax.collapse(x, 1)
    if len(weights[0]) >= _FEW_BEAMS:
        sums = [_dot(rows, samples, on_cpu) for rows in row_sets]
    else:
        sums = jnp.split(_dot(jnp.concatenate(row_sets), samples, on_cpu), len(row_sets))
    if x.dtype == jnp.int8:
        sums[::2] = [real + x[None, ..., 1].sum(-1, jnp.int32) for real in sums[::2]]
    return sums


def _exact(int32_sums: Callable[[slice], list[jax.Array]], antennas: int) -> list[jax.Array]:
    """Sums over any number of antennas, each rounded once to float32."""
    groups = [int32_sums(slice(first, first + INT32_ANTENNAS)) for first in range(0, max(antennas, 1), INT32_ANTENNAS)]
    if len(groups) == 1:
        return [total.astype(jnp.float32) for total in groups[0]]
    return [Wide.total(jnp.stack(parts)).to_float32() for parts in zip(*groups, strict=True)]


def sample_power(site: Site, sample: jax.Array) -> jax.Array:
    """`abs(x)**2` summed over one sample's pols and antennas."""
    if sample.dtype != jnp.int8:
        return (sample.real**2 + sample.imag**2).sum()
    x = lax.collapse(sample, 0, 2)
    return _exact(lambda some: [(x[some].astype(jnp.int32) ** 2).sum(dtype=jnp.int32)], len(x))[0]


def _beam_voltages(voltages: jax.Array, weights: jax.Array, on_cpu: bool) -> list[jax.Array]:
    """The real and the imaginary part of each pol in turn, each (beam, time)."""
    if len(voltages) < len(weights):  # The sums are symmetric, and the second operand is the one that is doubled.
        return [y.T for y in _beam_voltages(weights, voltages, on_cpu)]
    x, w = _pairs(voltages), _pairs(weights)
    if x.dtype != w.dtype:
        dtype = jnp.float64 if jnp.float64 in (x.dtype, w.dtype) else jnp.float32
        x, w = x.astype(dtype), w.astype(dtype)

    def sums(some: slice) -> list[jax.Array]:
        if x.shape[1] == 1:
            return _sums(x[:, 0, some], [w[:, pol, some] for pol in range(w.shape[1])], on_cpu)
        return [y for pol in range(x.shape[1]) for y in _sums(x[:, pol, some], [w[:, pol % w.shape[1], some]], on_cpu)]

    return _exact(sums, x.shape[2]) if x.dtype == jnp.int8 else sums(slice(None))


def detect(y: Sequence[jax.Array], detector: str) -> list[jax.Array]:
    """One sample's terms, from the real and the imaginary part of each pol in turn."""
    powers = [re * re + im * im for re, im in zip(y[::2], y[1::2], strict=True)]
    if detector != "coherency":
        return powers if detector == "power" else list(y)
    xr, xi, yr, yi = y
    return [*powers, xr * yr + xi * yi, xi * yr - xr * yi]


def _windows(voltages: jax.Array, weights: jax.Array, detector: str, on_cpu: bool) -> jax.Array:
    """The result for voltages (window, sample, pol, antenna[,2]), each window summed."""
    y = [
        part.reshape(-1, *voltages.shape[:2]) for part in _beam_voltages(lax.collapse(voltages, 0, 2), weights, on_cpu)
    ]
    return _sum_windows(y, detector)


def _sum_windows(y: Sequence[jax.Array], detector: str) -> jax.Array:
    """The result, from the real and the imaginary part of each pol in turn, each (beam, window, sample)."""
    sums = [terms.sum(-1) for terms in detect(y, detector)]
    if detector == "voltage":
        return lax.complex(jnp.stack(sums[::2], -1), jnp.stack(sums[1::2], -1))
    return functools.reduce(jnp.add, sums) if detector == "power" else jnp.stack(sums, -1)


def detected(y: jax.Array, *, detector: str, integrate: int, average: bool) -> jax.Array:
    """The result, from beam voltages."""
    pols = jnp.unstack(y.reshape(len(y), -1, integrate, y.shape[-1]), axis=-1)
    sums = _sum_windows([part for pol in pols for part in (pol.real, pol.imag)], detector)
    return sums / integrate if average else sums


def is_one_reduction(x: jax.Array, w: jax.Array, on_cpu: bool) -> bool:
    """Whether there is one float beam of so many antennas that a plain sum over them beats tiles of products."""
    if on_cpu and x.dtype != w.dtype:  # It would widen all the voltages in memory.
        return False
    return w.shape[0] == 1 and w.dtype != jnp.int8 and x.shape[2] >= (256 if x.dtype == jnp.int8 else 128)


def _one_beam(x: jax.Array, w: jax.Array, on_cpu: bool) -> jax.Array:
    """`(time, pol)`, in one pass over voltages that are never copied."""
    x = lax.complex(*jnp.unstack(x.astype(jnp.float32), axis=-1)) if x.dtype == jnp.int8 else x
    dtype = jnp.complex128 if jnp.complex128 in (x.dtype, w.dtype) else jnp.complex64
    x, w = x.astype(dtype), w.astype(dtype)
    if not on_cpu:
        return (x * w[None]).sum(-1)
    # A CPU's fused sum is slow. Products of unlike pols cost less than a copy that parts the pols.
    y = jnp.einsum("tpa,qa->tpq", x, w, precision="highest")
    return jnp.stack([y[:, pol % x.shape[1], pol % len(w)] for pol in range(max(y.shape[1:]))], -1)


def beamform(
    site: Site, voltages: jax.Array, weights: jax.Array, *, detector: str, integrate: int, average: bool
) -> jax.Array:
    """One item's result. The site's items are computed side by side, and share the room for a tile."""
    samples, pols, antennas = voltages.shape[:3]
    pols = weights.shape[1] if pols == 1 else pols
    windows = voltages.reshape(samples // integrate, integrate, *voltages.shape[1:])
    if voltages.size == 0 or weights.size == 0:
        wide = jnp.complex128 in (voltages.dtype, weights.dtype)
        if detector == "voltage":
            return jnp.zeros((len(weights), samples, pols), jnp.complex128 if wide else jnp.complex64)
        products = (4,) if detector == "coherency" else ()
        return jnp.zeros((len(weights), len(windows), *products), jnp.float64 if wide else jnp.float32)
    on_cpu = site.platform == "cpu"
    if is_one_reduction(voltages, weights, on_cpu):
        y = _one_beam(voltages, weights[0], on_cpu)
        return detected(y[None], detector=detector, integrate=integrate, average=average)
    room = max(_TILE * (1 if on_cpu else 8) // (2 * pols * site.items), 1)  # Beams times samples.
    beams = even_size(len(weights), max(math.isqrt(room), room // max(samples, antennas)))
    span = max(room // max(beams, antennas), 1)  # Samples in a tile.
    count, piece = even_size(len(windows), span // integrate), min(span, integrate)

    def tile(beam: jax.Array | int, window: jax.Array | int) -> jax.Array:
        w = lax.dynamic_slice_in_dim(weights, beam, beams)

        def part(first: jax.Array | int, length: int) -> jax.Array:
            x = lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(windows, window, count), first, length, 1)
            return _windows(x, w, detector, on_cpu)

        pieces = math.ceil(integrate / piece) - 1
        total = part(pieces * piece, integrate - pieces * piece)
        if pieces:
            total += lax.map(jax.checkpoint(lambda i: part(i * piece, piece)), jnp.arange(pieces)).sum(0)
        return total / integrate if average else total

    return tiled(tile, (len(weights), len(windows)), (beams, count))
