"""The correlator: visibilities from voltages."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from . import _checks, ffi
from ._batch import reshape_items
from ._operation import Implementation, Operation, Site
from ._tiles import product_in_runs, sum_of_runs
from ._wide import Wide
from .ffi import correlate as kernels

INT32_SAMPLES = 65_535  # A sample adds at most 2 * 128**2 to a visibility.
_CHUNK_ELEMENTS = 2**23  # XLA may copy or widen an operand, so the reference takes this many values at a time.


@functools.partial(jax.jit, static_argnames=("integrate", "average", "dtype", "implementation"))
def correlate(
    voltages: ArrayLike,
    *,
    integrate: int | None = None,
    average: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`V[p, i, q, j] = sum_t x[t, p, i] conj(x[t, q, j])`.

    Sums of int8 voltages are exact, for every value and any length, and are then rounded once to `dtype`.

    Args:
        voltages: `(..., time, pol, antenna)` complex64, or int8 with a last axis of 2.
        integrate: Samples in each window. It must divide the time axis. By default the whole axis is one sum.
        average: Whether to divide each sum by its length.
        dtype: complex64 by default, or complex128 for complex128 voltages. For int8 voltages, int32 gives the exact
            sums of at most 65,535 samples, and int64 (with x64 on) those of any number.
        implementation: One by name, or None for the fastest.

    Returns:
        `(..., pol, antenna, pol, antenna)`. With `integrate`, an axis of windows precedes these four. An integer
        `dtype` adds a last axis of 2.
    """
    x = _checks.complex_array("voltages", voltages, _checks.VOLTAGE_AXES)
    samples = _checks.complex_shape(x)[-3]
    length = samples if integrate is None else _checks.window(integrate, samples)
    windows = () if integrate is None else (samples // length,)
    if average and length == 0:
        raise ValueError(f"voltages has shape {x.shape}, but average=True needs at least one sample")
    dtype = _result_dtype(dtype, x.dtype, length, average)
    return _matrices(x, windows, length, implementation=implementation, dtype=dtype, average=bool(average))


def exact_sums(x: jax.Array, implementation: Implementation | None) -> Wide:
    """`correlate` of int8 voltages of any length as integers, with x64 on or off."""
    samples = x.shape[-4]
    if samples <= INT32_SAMPLES:
        return Wide.of(correlate(x, dtype=jnp.int32, implementation=implementation))
    return Wide(*_matrices(x, (), samples, implementation=implementation, dtype=None, average=False))


def _matrices(x: jax.Array, windows: tuple[int, ...], length: int, **options: Any) -> Any:
    """Applies the operation, whose item is one window with its pols and antennas on one axis."""
    *batch, _, pols, antennas = shape = _checks.complex_shape(x)
    item = (length, pols * antennas, *x.shape[len(shape) :])
    matrices = _correlate(reshape_items(x, len(batch), (*windows, *item)), ranks=[len(item)], **options)
    rank = len(batch) + len(windows)

    def split(matrix: jax.Array) -> jax.Array:
        # One axis at a time: under vmap, JAX cannot carry an explicit sharding through a reshape that splits two.
        rows = reshape_items(matrix, rank, (pols, antennas, *matrix.shape[rank + 1 :]))
        return reshape_items(rows, rank + 2, (pols, antennas, *matrix.shape[rank + 2 :]))

    return jax.tree.map(split, matrices)


def baselines(visibilities: ArrayLike, *, autos: bool = True) -> tuple[jax.Array, np.ndarray]:
    """Lists the baselines of `correlate`'s matrices: (0, 0), (0, 1), ..., (1, 1), (1, 2), ...

    Args:
        visibilities: `(..., pol, antenna, pol, antenna)` complex, or integers with a last axis of 2.
        autos: Whether to include each antenna with itself.

    Returns:
        The visibilities `(..., baseline, pol, pol)`, with their axis of 2 if they had one, and the antennas
        `(baseline, 2)`. For antennas `(i, j)`, entry `[p, q]` is `V[p, i, q, j]`.
    """
    v = _checks.array("visibilities", visibilities)
    pair = v.shape[-1:] if jnp.issubdtype(v.dtype, jnp.integer) else ()
    start = v.ndim - 4 - len(pair)
    if start < 0 or v.shape[start : start + 2] != v.shape[start + 2 : start + 4] or pair not in ((), (2,)):
        raise ValueError(
            f"visibilities has shape {v.shape}, but needs the axes (..., pol, antenna, pol, antenna), "
            "and as integers a last axis of 2"
        )
    first, second = np.triu_indices(v.shape[start + 1], 0 if autos else 1)
    by_antenna = jnp.moveaxis(v, (start + 1, start + 3), (start, start + 1))
    return by_antenna[(*[slice(None)] * start, first, second)], np.stack([first, second], -1)


def _result_dtype(asked: DTypeLike | None, given: np.dtype, samples: int, average: bool) -> np.dtype:
    allowed = ["complex64", "complex128", *(["int32", "int64"] if given == jnp.int8 else [])]
    dtype = np.dtype(asked if asked is not None else "complex128" if given == jnp.complex128 else "complex64")
    if dtype.name not in allowed:
        raise TypeError(f"dtype is {dtype}, but for {given} voltages must be one of {', '.join(allowed)}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"dtype is {dtype}, which needs x64 on: jax.config.update('jax_enable_x64', True)")
    if average and dtype.kind == "i":
        raise ValueError(f"dtype is {dtype}, but average=True needs a complex one")
    if dtype == jnp.int32 and samples > INT32_SAMPLES:
        raise ValueError(
            f"dtype is int32, which holds sums of at most {INT32_SAMPLES:,} samples, but a window has {samples:,}. "
            "Use a smaller integrate, complex64 or int64"
        )
    return dtype


def _finish(sums: jax.Array | Wide, samples: int, dtype: np.dtype | None, average: bool) -> jax.Array | Wide:
    """The result, from exact sums `(input, input, 2)`. With no `dtype` it is those sums."""
    if dtype is None or dtype == jnp.int32:
        return sums
    if dtype == jnp.complex64:
        pairs = sums.to_float32() if isinstance(sums, Wide) else sums.astype(jnp.float32)
    else:
        exact = sums.to_int64() if isinstance(sums, Wide) else sums.astype(jnp.int64)
        if dtype == jnp.int64:
            return exact
        pairs = exact.astype(jnp.float64)
    pairs = pairs / float(samples) if average else pairs
    return lax.complex(pairs[..., 0], pairs[..., 1])


def _total(parts: jax.Array, samples: int) -> jax.Array | Wide:
    return parts.sum(0, jnp.int32) if samples <= INT32_SAMPLES else Wide.total(parts)


def _from_gram(gram: jax.Array) -> jax.Array:
    """Visibilities `(..., input, input, 2)` from the products of all real and imaginary parts, interleaved."""
    inputs = gram.shape[-1] // 2
    g = gram.reshape(*gram.shape[:-2], inputs, 2, inputs, 2)
    return jnp.stack([g[..., 0, :, 0] + g[..., 1, :, 1], g[..., 1, :, 0] - g[..., 0, :, 1]], -1)


def _int8_sums(x: jax.Array) -> jax.Array:
    samples, inputs, _ = x.shape
    if jax.__version_info__ >= (0, 12):
        parts = x.reshape(samples, 2 * inputs)
        return _from_gram(jnp.einsum("ti,tj->ij", parts, parts, preferred_element_type=jnp.int32))
    rows = jnp.concatenate([x[..., 0].T, x[..., 1].T])  # Before 0.12 only this layout gets a fast int8 product.
    gram = jnp.einsum("it,jt->ij", rows, rows, preferred_element_type=jnp.int32)
    return _from_gram(gram.reshape(2, inputs, 2, inputs).transpose(1, 0, 3, 2).reshape(gram.shape))


def _float32_sums(x: jax.Array) -> jax.Array:
    parts = x.reshape(len(x), 2 * x.shape[1]).astype(jnp.bfloat16)
    return _from_gram(jnp.einsum("ti,tj->ij", parts, parts, preferred_element_type=jnp.float32).astype(jnp.int32))


def _complex_sums(x: jax.Array) -> jax.Array:
    parts = jnp.stack([x.real, x.imag], -1).reshape(len(x), 2 * x.shape[1])
    return lax.complex(*jnp.unstack(_from_gram(jnp.einsum("ti,tj->ij", parts, parts, precision="highest")), axis=-1))


def _is_short(x: jax.Array) -> bool:
    """Whether a CPU spends more on the result than on the products. float32 holds the sum of 512 int8 samples."""
    return x.shape[0] <= min(2 * x.shape[1], 512)


def _short_sums(x: jax.Array) -> jax.Array:
    """Visibilities `(input, input, 2)` from one product, which writes them in their final order."""
    re, im = jnp.unstack(x.astype(jnp.float32), axis=-1)
    turned = jnp.concatenate([jnp.stack([re, -im], -1), jnp.stack([im, re], -1)])
    return jnp.einsum("ti,tjc->ijc", jnp.concatenate([re, im]), turned, precision="highest").astype(jnp.int32)


def _reference(site: Site, x: jax.Array, *, dtype: np.dtype | None, average: bool) -> jax.Array | Wide:
    (samples, inputs), on_cpu = x.shape[:2], site.platform == "cpu"
    length = max(_CHUNK_ELEMENTS // max(2 * site.items * inputs, 1), 4 * inputs, 1024)
    if x.dtype != jnp.int8 and dtype == jnp.complex128:
        x = x.astype(jnp.complex128)

    def of_run(sums_of: Callable[[jax.Array], Any]) -> Callable[..., Any]:
        return lambda start, count: sums_of(lax.dynamic_slice_in_dim(x, start, count))

    if x.dtype != jnp.int8:
        if on_cpu:  # XLA's real products are faster there than its complex ones.
            matrix = sum_of_runs(of_run(_complex_sums), samples, length)
        elif samples > 8 * (run := max(2048, 4 * inputs)):
            matrix = product_in_runs(x, x.conj(), run)
        else:
            matrix = jnp.matmul(x.T, x.conj(), precision="highest")
        return (matrix / float(samples) if average else matrix).astype(dtype)

    # XLA's int8 products came out doubled on a GPU, for some short sums. float32 is exact for 1,024 samples.
    sums_of, length = (_int8_sums, min(length, INT32_SAMPLES)) if on_cpu else (_float32_sums, 1024)
    if on_cpu and _is_short(x):
        sums = _short_sums(x)
    elif samples <= INT32_SAMPLES:
        sums = sum_of_runs(of_run(sums_of), samples, length)
    else:
        sums = sum_of_runs(of_run(lambda run: Wide.of(sums_of(run))), samples, length, Wide.plus)
    return _finish(sums, samples, dtype, average)


def _require_int8(x: jax.Array) -> None:
    if x.dtype != jnp.int8:
        raise ffi.Unsupported(f"its kernels take int8 voltages, and these are {x.dtype}")


def _cuda(plan: Callable, site: Site, x: jax.Array, *, dtype: np.dtype | None, average: bool) -> jax.Array | Wide:
    _require_int8(x)
    samples, inputs, _ = x.shape
    tiling = plan(site.gpu, site.items, samples, inputs)
    if dtype == jnp.complex64 and tiling.whole:
        return kernels.rounded(site.gpu, tiling, x, samples if average else 1)
    return _finish(_total(kernels.partial_sums(site.gpu, tiling, x), samples), samples, dtype, average)


def _pallas(site: Site, x: jax.Array, *, dtype: np.dtype | None, average: bool) -> jax.Array | Wide:
    from .pallas_kernels.correlate import gram

    _require_int8(x)
    parts = gram(x.reshape(len(x), -1), site.items, site.interpret)
    return _finish(_total(_from_gram(parts), len(x)), len(x), dtype, average)


_correlate = Operation(
    "correlate",
    {
        "reference": _reference,
        "cuda": functools.partial(_cuda, kernels.plan_tensor_cores),
        "cuda_simt": functools.partial(_cuda, kernels.plan_dp4a),
        "pallas": _pallas,
    },
    cpu_groups=lambda x: x.dtype != jnp.int8 or _is_short(x),  # A long product reads int8 in place, with no copy.
)
