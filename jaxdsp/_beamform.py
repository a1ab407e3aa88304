"""The beamformers: one operation, whose detector gives beam voltages, power or polarisation products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from . import _beamform_reference as reference
from . import _checks, ffi
from ._beamform_regroup import Beamformer, by_sections, section_antennas
from ._operation import FASTEST_FIRST, Implementation, Operation, Site
from ._tiles import product_in_runs
from .ffi import beamform as int8_kernel
from .ffi import beamform_float as float_kernel
from .ffi import beamform_gradient as gradient_kernel
from .ffi import beamform_simt as simt_kernel

_MANY_SAMPLES = 2**16  # Over all items. With fewer, a gradient is fastest in one kernel.
_VOLTAGES: dict[str, Any] = {"detector": "voltage", "integrate": 1, "average": False}
_STATIC = ("integrate", "average", "precision", "implementation")


@functools.partial(jax.jit, static_argnames=("precision", "implementation"))
def beamform(
    voltages: ArrayLike,
    weights: ArrayLike,
    *,
    precision: lax.PrecisionLike = "highest",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`y[b, t, p] = sum_a w[b, p, a] x[t, p, a]`. The weights are not conjugated.

    Sums of int8 operands are exact, for every value and any number of antennas, and are then rounded once.

    Args:
        voltages: `(..., time, pol, antenna)` complex64, or int8 with a last axis of 2.
        weights: `(..., beam, pol, antenna)`, likewise. A pol axis of size 1 broadcasts, in either operand.
        precision: "highest" has float32 accuracy. "high" and "default" let kernels trade it for speed where an operand
            is complex64.
        implementation: One by name, or None for the fastest.

    Returns:
        complex64 `(..., beam, time, pol)`, or complex128 if an operand is.
    """
    return _form(voltages, weights, "voltage", 1, False, precision, implementation)


@functools.partial(jax.jit, static_argnames=_STATIC)
def beamform_power(
    voltages: ArrayLike,
    weights: ArrayLike,
    *,
    integrate: int = 1,
    average: bool = False,
    precision: lax.PrecisionLike = "highest",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`abs(y)**2` of `beamform`'s beams, summed over pols and over each window. The beams never reach memory.

    Args:
        integrate: Samples in each window. It must divide the time axis.
        average: Whether to divide each sum by `integrate`.

    The other arguments are those of `beamform`.

    Returns:
        float32 `(..., beam, time // integrate)`, or float64 if an operand is complex128.
    """
    return _form(voltages, weights, "power", integrate, average, precision, implementation)


@functools.partial(jax.jit, static_argnames=_STATIC)
def beamform_coherency(
    voltages: ArrayLike,
    weights: ArrayLike,
    *,
    integrate: int = 1,
    average: bool = False,
    precision: lax.PrecisionLike = "highest",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`X conj(X)`, `Y conj(Y)`, `Re X conj(Y)` and `Im X conj(Y)` of each beam's two pols, summed over each window.

    The arguments are those of `beamform_power`. The voltages, the weights or both have 2 pols.

    Returns:
        float32 `(..., beam, time // integrate, 4)`, or float64 if an operand is complex128.
    """
    return _form(voltages, weights, "coherency", integrate, average, precision, implementation)


@functools.partial(jax.jit, static_argnames=("integrate", "average"))
def incoherent_power(voltages: ArrayLike, *, integrate: int = 1, average: bool = False) -> jax.Array:
    """`abs(x)**2` summed over antennas, pols and each window: the power of the whole field of view.

    The arguments are those of `beamform_power`.

    Returns:
        float32 `(..., time // integrate)`, or float64 for complex128 voltages.
    """
    x = _checks.complex_array("voltages", voltages, _checks.VOLTAGE_AXES)
    *batch, samples, _, _ = _checks.complex_shape(x)
    length = _checks.window(integrate, samples)
    power = _sample_power(x, ranks=[x.ndim - len(batch) - 1], implementation=None)
    power = power.reshape(*batch, samples // length, length).sum(-1)
    return power / length if average else power


def _form(
    voltages: ArrayLike,
    weights: ArrayLike,
    detector: str,
    integrate: int,
    average: bool,
    precision: lax.PrecisionLike,
    implementation: Implementation | None,
) -> jax.Array:
    x = _checks.complex_array("voltages", voltages, _checks.VOLTAGE_AXES)
    w = _checks.complex_array("weights", weights, ("beam", "pol", "antenna"))
    *x_batch, samples, x_pols, antennas = _checks.complex_shape(x)
    *w_batch, _, w_pols, w_antennas = _checks.complex_shape(w)
    if w_antennas != antennas:
        raise ValueError(f"weights has {w_antennas} antennas, in shape {w.shape}, but needs the {antennas} of voltages")
    if w_pols != x_pols and 1 not in (w_pols, x_pols):
        raise ValueError(f"weights has {w_pols} pols, in shape {w.shape}, but needs 1 or the {x_pols} of voltages")
    if detector == "coherency" and (x_pols, w_pols) not in ((2, 2), (1, 2), (2, 1)):
        raise ValueError(f"voltages has {x_pols} pols and weights has {w_pols}, but a coherency needs 2 in one or both")
    _checks.batches(voltages=tuple(x_batch), weights=tuple(w_batch))
    return _beamform(
        x,
        w,
        ranks=[x.ndim - len(x_batch), w.ndim - len(w_batch)],
        implementation=implementation,
        detector=detector,
        integrate=_checks.window(integrate, samples),
        average=bool(average),
        precision=_precision(precision),
    )


def _precision(precision: Any) -> lax.Precision:
    if precision not in (None, "highest", "high", "default", *lax.Precision):
        raise ValueError(f"precision is {precision!r}, but must be 'highest', 'high' or 'default'")
    return lax.Precision("highest" if precision is None else precision)


def _require_alike(x: jax.Array, w: jax.Array) -> None:
    if x.dtype != w.dtype or x.dtype == jnp.complex128:
        raise ffi.Unsupported(f"it takes two int8 or two complex64 operands, and these are {x.dtype} and {w.dtype}")


def _reference(site: Site, x: jax.Array, w: jax.Array, *, precision: lax.Precision, **detection: Any) -> jax.Array:
    return reference.beamform(site, x, w, **detection)


def _cuda(site: Site, x: jax.Array, w: jax.Array, *, precision: lax.Precision, **detection: Any) -> jax.Array:
    if jnp.complex128 in (x.dtype, w.dtype):
        raise ffi.Unsupported("its kernels take int8 and complex64 operands, and one of these is complex128")
    kernel: Callable[..., jax.Array] = int8_kernel.beamform
    if not x.dtype == w.dtype == jnp.int8:
        kernel = functools.partial(float_kernel.beamform, precision=precision)
    form = functools.partial(kernel, site.gpu, site.items)
    if (size := section_antennas(site, x, w)) == x.shape[2]:
        return form(x, w, sections=1, **detection)
    return reference.detected(by_sections(functools.partial(form, **_VOLTAGES), x, w, size), **detection)


def _cuda_simt(site: Site, x: jax.Array, w: jax.Array, *, precision: lax.Precision, **detection: Any) -> jax.Array:
    _require_alike(x, w)
    return simt_kernel.beamform(site.gpu, site.items, x, w, **detection)


def _pallas(site: Site, x: jax.Array, w: jax.Array, *, precision: lax.Precision, **detection: Any) -> jax.Array:
    from .pallas_kernels import beamform as kernel

    _require_alike(x, w)
    if x.dtype == jnp.int8 and x.shape[2] > reference.INT32_ANTENNAS:
        raise ffi.Unsupported(f"its sums hold {reference.INT32_ANTENNAS:,} int8 antennas, and there are {x.shape[2]:,}")
    return kernel.beamform(site.items, x, w, detect=reference.detect, interpret=site.interpret, **detection)


def _weights_pullback_in_xla(
    site: Site, x: jax.Array, w: jax.Array, cotangent: jax.Array, *, precision: lax.Precision, **detection: Any
) -> jax.Array:
    """The weights' cotangent, from stored beam voltages and one product with the complex64 voltages."""
    y = _cuda(site, x, w, precision=precision, **_VOLTAGES)
    (z,) = jax.vjp(functools.partial(reference.detected, **detection), y)[1](cotangent)
    products = product_in_runs(lax.collapse(z.swapaxes(0, 1), 1), lax.collapse(x, 1), 1024)
    by_pols = products.reshape(len(w), -1, *x.shape[1:])
    each = jnp.stack([by_pols[:, pol, pol % x.shape[1]] for pol in range(y.shape[-1])], 1)
    return each if each.shape == w.shape else each.sum(1, keepdims=True)


def _cuda_pullback(
    site: Site, x: jax.Array, w: jax.Array, cotangent: jax.Array, *, wrt: tuple[int, ...], **params: Any
) -> list[jax.Array]:
    # The kernel takes 64 beams at a time. With few it mostly idles, and their voltages are small enough to store.
    few = len(w) <= 16 and 2 * len(w) * w.shape[1] <= x.shape[1] * x.shape[2] and site.items * len(x) >= _MANY_SAMPLES
    return [
        _weights_pullback_in_xla(site, x, w, cotangent, **params)
        if i == 1 and few and x.dtype == jnp.complex64
        else gradient_kernel.pullback(site.gpu, site.items, x, w, cotangent, for_weights=i == 1, **params)
        for i in wrt
    ]


def _prefer(site: Site, x: jax.Array, w: jax.Array, **params: Any) -> tuple[str, ...]:
    return ("reference",) if reference.is_one_reduction(x, w, on_cpu=False) else FASTEST_FIRST


_sample_power = Operation("sample_power", {"reference": reference.sample_power})
_beamform = Beamformer(
    "beamform",
    {"reference": _reference, "cuda": _cuda, "cuda_simt": _cuda_simt, "pallas": _pallas},
    prefer=_prefer,
    cpu_groups=lambda x, w: not reference.is_one_reduction(x, w, on_cpu=True),
    pullback={"cuda": _cuda_pullback},
)
