"""Convolutions of signs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from . import _checks as checks
from . import _convolution as convolution
from ._binary_product import (
    as_signs,
    as_words,
    check_terms,
    check_thresholds,
    count_sums,
    differentiable,
    finish,
    in_cached_rows,
    result_dtype,
    used_bits,
)
from ._convolution import Geometry, Padding, PerAxis
from ._operation import FASTEST_FIRST, Implementation, Operation, Site
from ._signs import Surrogate, check_words, signed_numbers, unpack_signs
from .ffi import binary as kernels
from .ffi import binary_groups
from .ffi.binary_problem import Axis, Product


def binary_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    pad_value: int = 0,
    surrogate: Surrogate = "clipped",
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The convolution of `sign(x)` with `sign(kernel)`, computed on packed signs and differentiable.

    Args:
        x: Floats or signed integers `(..., *spatial, channel)`, with one or two spatial axes.
        kernel: Floats or signed integers `(*window, channel // groups, feature)`.
        strides: An integer, or one for each spatial axis. So are `dilation`, of the kernel, and `input_dilation`.
        padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL" (one spatial axis), an integer, or for each spatial axis an
            integer or a `(before, after)` pair.
        pad_value: What stands around the signs of `x`, and between them if they are dilated: 0, +1 or -1.
        surrogate: The derivative of both signs, as in `sign`.
        precision: That of the derivatives' convolutions. The value is always exact.

    Returns:
        float32 `(..., *spatial, feature)`.
    """
    x, kernel = signed_numbers("x", x), signed_numbers("kernel", kernel)
    geometry = convolution.geometry(
        x.shape,
        kernel.shape,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
    )
    return _binary_conv(x, kernel, geometry, check_pad_value(pad_value), surrogate, precision, implementation)


def xnor_conv(
    x_words: ArrayLike,
    kernel_words: ArrayLike,
    *,
    channels: int,
    thresholds: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    pad_value: int = 0,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`binary_conv` for signs that are packed along their channels. Spare bits of both operands are ignored.

    Args:
        x_words: `pack_signs(x)`.
        kernel_words: `pack_signs(kernel, axis=-2)`.
        channels: How many `x` has.
        thresholds: int32 `(feature,)`.

    The other arguments are those of `binary_conv`.

    Returns:
        Exact int32 `(..., *spatial, feature)`. With `thresholds`, the next layer's operand instead: uint32
        `(..., *spatial, ceil(feature / 32))`, whose bits are set where the sum is at least the threshold.
    """
    x, kernel = checks.typed("x_words", x_words, jnp.uint32), checks.typed("kernel_words", kernel_words, jnp.uint32)
    if kernel.ndim not in (3, 4) or x.ndim < kernel.ndim - 1:
        raise ValueError(
            f"x_words has shape {x.shape} and kernel_words {kernel.shape}, but they need (..., *spatial, word) and "
            "(*window, word, feature), with one or two spatial axes"
        )
    check_words("x_words", x, -1, "channels", channels)
    if channels % checks.integer("groups", groups):
        raise ValueError(f"groups is {groups!r}, but needs to divide the {channels} channels")
    check_words("kernel_words", kernel, -2, "channels // groups", channels // groups)
    *size, _, features = kernel.shape
    shapes = (*x.shape[:-1], channels), (*size, channels // groups, features)
    geometry = convolution.geometry(
        *shapes, strides=strides, padding=padding, dilation=dilation, input_dilation=input_dilation, groups=groups
    )
    operands = x, kernel, *check_thresholds(thresholds, features)
    return _convolve(operands, geometry, channels // groups, check_pad_value(pad_value), implementation)


def check_pad_value(pad_value: int) -> int:
    if pad_value not in (0, 1, -1):
        raise ValueError(f"pad_value is {pad_value!r}, but needs to be 0, 1 or -1")
    return int(pad_value)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _binary_conv(
    x: jax.Array,
    kernel: jax.Array,
    geometry: Geometry,
    pad_value: int,
    surrogate: Surrogate,
    precision: lax.PrecisionLike,
    implementation: Implementation | None,
) -> jax.Array:
    def fast(*operands: jax.Array) -> jax.Array:
        return _convolve(operands, geometry, kernel.shape[-2], pad_value, implementation)

    ordinary = functools.partial(convolution.convolve, geometry=geometry, fill=pad_value, precision=precision)
    return differentiable(fast, ordinary, x, kernel, surrogate)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _convolve(
    operands: Sequence[jax.Array], geometry: Geometry, length: int, pad_value: int, implementation: str | None
) -> jax.Array:
    """Makes each image a batch item of its own, so that images can be sharded. On one device they merge again."""
    check_terms(geometry.taps * length)
    x, kernel, *thresholds = operands
    added = (-4, -3)[: 3 - geometry.rank]
    y = CONV(
        jnp.expand_dims(x, added),
        kernel[None] if geometry.rank == 1 else kernel,
        *thresholds,
        ranks=(4, 4, 1)[: len(operands)],
        implementation=implementation,
        geometry=geometry.planar(),
        length=length,
        pad_value=pad_value,
    )
    return y.squeeze(added)


# Each implementation takes `x` (image, y, x, channel) and `kernel` as numbers, or both as words and then perhaps
# thresholds. `length` is the number of channels in a group.


def _has_narrow_groups(kernel: Any, geometry: Geometry, length: int) -> bool:
    """Whether most bits of each word, or most columns of each tile, would be empty."""
    return geometry.groups > 1 and (length < 16 or kernel.shape[-1] < 8 * geometry.groups)


def _by_groups(
    product: Callable[..., jax.Array],
    site: Site | None,
    x: jax.Array,
    kernel: jax.Array,
    *thresholds: jax.Array,
    geometry: Geometry,
    length: int,
) -> jax.Array:
    """Packs the operands, and gives each group's to `product(dtype, x, kernel matrix, *thresholds)`."""
    groups, features = geometry.groups, kernel.shape[-1]
    grouped = x
    if x.dtype == jnp.uint32 and groups > 1 and length % 32:  # Each group must start on a new word.
        grouped = unpack_signs(x, groups * length, dtype=jnp.int8)
    words = as_words(grouped.reshape(*x.shape[:-1], groups, grouped.shape[-1] // groups), -1, site)
    matrices = convolution.kernel_matrices(as_words(kernel, -2, site), geometry)
    if groups == 1:
        y = product(result_dtype(x, *thresholds), words[..., 0, :], matrices[0], *thresholds)
        return y.reshape(len(x), *geometry.output_size, y.shape[-1])
    if thresholds and features % (32 * groups) == 0:  # Each group fills whole words of the result.
        limits = thresholds[0].reshape(groups, features // groups)
        y = jax.vmap(functools.partial(product, jnp.uint32), (3, 0, 0), 1)(words, matrices, limits)
        return y.reshape(len(x), *geometry.output_size, features // 32)
    sums = jax.vmap(functools.partial(product, jnp.int32), (3, 0), 1)(words, matrices)
    return finish(sums.reshape(len(x), *geometry.output_size, features), x, *thresholds)


def _reference(
    site: Site, x: jax.Array, kernel: jax.Array, *thresholds: jax.Array, geometry: Geometry, length: int, pad_value: int
) -> jax.Array:
    if _has_narrow_groups(kernel, geometry, length):
        signs = as_signs(x, geometry.groups * length, -1, jnp.float32), as_signs(kernel, length, -2, jnp.float32)
        sums = jnp.round(convolution.convolve(*signs, geometry, fill=pad_value))  # cuDNN's fast algorithms round.
        return finish(sums.astype(jnp.int32), x, *thresholds)

    def rows(words: jax.Array, fill: int) -> jax.Array:
        patches = convolution.patches(words, dataclasses.replace(geometry, groups=1), fill)
        return patches.reshape(math.prod(patches.shape[:3]), patches.shape[-1])

    def product(dtype: Any, words: jax.Array, matrix: jax.Array, *thresholds: jax.Array) -> jax.Array:
        every, used = 2**32 - 1, jnp.tile(used_bits(length), geometry.taps)[None]
        if pad_value == 0:
            used &= rows(jnp.full(words.shape, every, jnp.uint32), 0)
        sums = count_sums(rows(words, every if pad_value > 0 else 0), matrix, used)
        return finish(sums, x, *thresholds) if thresholds else sums.astype(dtype)

    def convolve(images: jax.Array) -> jax.Array:
        return _by_groups(product, None, images, kernel_words, *thresholds, geometry=geometry, length=length)

    kernel_words = as_words(kernel, -2)
    return in_cached_rows(site, convolve, x, math.prod(geometry.output_size) * kernel.shape[-1])


def _cuda(
    multiply: Callable[..., jax.Array],
    site: Site,
    *operands: jax.Array,
    geometry: Geometry,
    length: int,
    pad_value: int,
) -> jax.Array:
    g, before = geometry, [pads[0] for pads in geometry.padding]
    y, x = map(Axis, g.size, g.window, g.strides, before, g.dilation, g.input_dilation, g.output_size)

    def product(dtype: Any, words: jax.Array, matrix: jax.Array, *thresholds: jax.Array) -> jax.Array:
        plan = Product(len(words) * y.output * x.output, matrix.shape[1], length, dtype, y, x, pad_value)
        return multiply(site.gpu, site.items * geometry.groups, plan, words, matrix, *thresholds)

    if not binary_groups.fits(g.taps, g.groups * length, g.groups):
        return _by_groups(product, site, *operands, geometry=geometry, length=length)
    images, kernel, *thresholds = operands
    dtype = result_dtype(images, *thresholds)
    plan = Product(len(images) * y.output * x.output, kernel.shape[-1], g.groups * length, dtype, y, x, pad_value)
    words = as_words(images, -1, site), as_words(kernel, -2, site)
    result = binary_groups.convolve(site.gpu, site.items, plan, g.groups, *words, *thresholds)
    return result.reshape(len(images), *g.output_size, result.shape[-1])


def _pallas(
    site: Site, x: jax.Array, kernel: jax.Array, *thresholds: jax.Array, geometry: Geometry, length: int, pad_value: int
) -> jax.Array:
    from .pallas_kernels.binary import multiply_signs

    patches = convolution.patches(as_signs(x, geometry.groups * length, -1, jnp.int8), geometry, pad_value)
    matrices = convolution.kernel_matrices(as_signs(kernel, length, -2, jnp.int8), geometry)
    multiply = functools.partial(multiply_signs, items=site.items * geometry.groups, interpret=site.interpret)
    sums = jax.vmap(multiply, (1, 0), 1)(lax.collapse(patches, 0, 3), matrices.swapaxes(1, 2))
    return finish(sums.reshape(*patches.shape[:3], kernel.shape[-1]), x, *thresholds)


def _prefer(
    site: Site, x: Any, kernel: Any, *thresholds: Any, geometry: Geometry, length: int, **_: Any
) -> Sequence[str]:
    has_kernel = binary_groups.fits(geometry.taps, geometry.groups * length, geometry.groups)
    return ("reference",) if _has_narrow_groups(kernel, geometry, length) and not has_kernel else FASTEST_FIRST


CONV = Operation(
    "binary_conv",
    {
        "reference": _reference,
        "cuda": functools.partial(_cuda, kernels.tensor_cores),
        "cuda_simt": functools.partial(_cuda, kernels.simt),
        "pallas": _pallas,
    },
    prefer=_prefer,
    merge_rows=1,
)
