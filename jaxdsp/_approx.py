"""Products, matmuls and convolutions through an approximate multiplier, with the exact product's derivatives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from . import _checks as checks
from . import _convolution as convolution
from . import _table, _truncated
from ._approx_products import CONV, MATMUL, Multiplier
from ._approx_quantized import QUANTIZED_MATMUL
from ._batch import by_row_shards, matmul, with_rank
from ._convolution import Geometry, Padding, PerAxis
from ._operation import Implementation
from ._table import Table
from ._truncated import Truncated

type Scales = tuple[ArrayLike | None, ArrayLike | None] | None
type _Scales = tuple[jax.Array | None, jax.Array | None]


def approx_multiply(a: ArrayLike, b: ArrayLike, multiplier: Multiplier, *, scales: Scales = None) -> jax.Array:
    """`a * b` element by element, bit for bit as the multiplier gives it.

    Args:
        a, b: Floats that broadcast; or for a `Table`, both int8 if it is signed and both uint8 if not.
        scales: For floats and a `Table`, each operand's quantiser step. None fits one to the largest magnitude.

    Returns:
        float32, whose derivatives are those of the exact product, or int32.
    """
    a, b = _operands(multiplier, a=a, b=b)
    checks.batches(a=a.shape, b=b.shape)
    return _apply(_Multiply(multiplier), a, b, _scales(scales, multiplier, a, a.shape, b.shape))


def approx_matmul(
    a: ArrayLike,
    b: ArrayLike,
    multiplier: Multiplier,
    *,
    scales: Scales = None,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`sum over k of approx_multiply(a[..., m, k], b[..., k, n])`.

    Args:
        a, b: `(..., M, K)` and `(..., K, N)` floats; or for a `Table`, both int8 if it is signed and both uint8 if not.
        scales: For floats and a `Table`, quantiser steps that broadcast to `(..., M, 1)` and `(..., 1, N)`. None fits
            one step to the largest magnitude of all of `a`, or of each column of `b`.
        precision: That of the derivatives' matmuls. It does not affect the value.

    Returns:
        `(..., M, N)`: float32, whose derivatives are those of the exact product, or the exact int32 sums.
    """
    a, b = _operands(multiplier, a=a, b=b)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}; they need (..., M, K) and (..., K, N)")
    checks.batches(a=a.shape[:-2], b=b.shape[:-2])
    if a.dtype != jnp.float32:
        _check_length(a.shape[-1], multiplier, "a and b")
    fixed = _scales(scales, multiplier, a, (*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1]))
    return _apply(_Matmul(multiplier, precision, implementation), a, b, fixed)


def approx_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    multiplier: Multiplier,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    channels_first: bool = False,
    scales: Scales = None,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`lax.conv_general_dilated` with every product from the multiplier, `x` being its first operand.

    The zeros of padding and of input dilation go through the multiplier like any other pixel.

    Args:
        x: `(..., *spatial, channel)`, with one or two spatial axes and the dtypes of `approx_matmul`.
        kernel: `(*window, channel // groups, feature)`.
        strides: An integer, or one for each spatial axis. So are `dilation`, of the kernel, and `input_dilation`.
        padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL" (one spatial axis), an integer, or for each spatial axis an
            integer or a `(before, after)` pair.
        channels_first: PyTorch's order: `x` is `(..., channel, *spatial)`, `kernel` is
            `(feature, channel // groups, *window)` and the result is `(..., feature, *spatial)`.
        scales: For floats and a `Table`, quantiser steps: a scalar for `x`, and a scalar or `(feature,)` for `kernel`.
            None fits one step to the largest magnitude of all of `x`, or of each feature's weights.
        precision: That of the derivatives' convolutions. It does not affect the value.

    Returns:
        `(..., *spatial, feature)`: float32, whose derivatives are those of the exact convolution, or exact int32.
    """
    x, kernel = _operands(multiplier, x=x, kernel=kernel)
    channel = 1 - kernel.ndim
    if channels_first:
        if not 2 < kernel.ndim <= x.ndim + 1:
            raise ValueError(
                f"x has shape {x.shape} and kernel {kernel.shape}; with channels_first they need "
                "(..., channel, *spatial) and (feature, channel // groups, *window)"
            )
        x, kernel = jnp.moveaxis(x, channel, -1), jnp.moveaxis(kernel, (0, 1), (-1, -2))
    geometry = convolution.geometry(
        x.shape,
        kernel.shape,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
    )
    _check_length(geometry.taps * kernel.shape[-2], multiplier, "x and kernel")
    fixed = _scales(scales, multiplier, x, (), kernel.shape[-1:])
    y = _apply(_Conv(multiplier, geometry, precision, implementation), x, kernel, fixed)
    return jnp.moveaxis(y, -1, channel) if channels_first else y


def check_multiplier(multiplier: Any) -> None:
    if not isinstance(multiplier, Truncated | Table):
        raise TypeError(f"multiplier is a {type(multiplier).__name__}; it needs a jaxdsp.Truncated or a jaxdsp.Table")


def _operands(multiplier: Multiplier, **operands: ArrayLike) -> list[jax.Array]:
    """Both as float32, or both as the table's integers."""
    check_multiplier(multiplier)
    arrays = [checks.array(name, operand) for name, operand in operands.items()]
    if all(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        return [array.astype(jnp.float32) for array in arrays]
    needs = "floats"
    if isinstance(multiplier, Table):
        integer = np.dtype(np.int8 if multiplier.signed else np.uint8)
        if all(array.dtype == integer for array in arrays):
            return arrays
        needs = f"both floats or both {integer}"
    got = " and ".join(f"{name} has dtype {array.dtype}" for name, array in zip(operands, arrays, strict=True))
    raise TypeError(f"{got}; {multiplier} needs {needs}")


def _check_length(length: int, multiplier: Multiplier, names: str) -> None:
    if isinstance(multiplier, Table) and length > (limit := _table.exact_length(multiplier)):
        raise ValueError(
            f"{names} make sums of {length} products, which could overflow int32; this table allows at most {limit}"
        )


def _scales(scales: Scales, multiplier: Multiplier, operand: jax.Array, *shapes: tuple[int, ...]) -> _Scales:
    """The scales that the caller has fixed, each with the rank of its entry of `shapes`."""
    if scales is None:
        return None, None
    if not isinstance(multiplier, Table) or operand.dtype != jnp.float32:
        raise ValueError(f"scales is given with {multiplier} and {operand.dtype}; it needs a Table and float operands")
    if not isinstance(scales, tuple | list) or len(scales) != 2:
        raise TypeError(f"scales is {scales!r}; it needs a pair, with a step or None for each operand")

    def checked(i: int) -> jax.Array | None:
        if (given := scales[i]) is None:
            return None
        if not isinstance(given, jax.core.Tracer) and not np.all(np.isfinite(given) & (np.asarray(given) > 0)):
            raise ValueError(f"scales[{i}] is {given}; it needs to be positive and finite")
        return checks.broadcastable(f"scales[{i}]", jnp.asarray(given, jnp.float32), shapes[i])

    return checked(0), checked(1)


# Each kind of product has `exact(a, b)`, `approximate(a, b)` of floats or codes, and the axes of its second operand
# that share a quantiser step.


@dataclasses.dataclass(frozen=True)
class _Multiply:
    multiplier: Multiplier
    shared_axes = None

    def exact(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.multiply(*jnp.broadcast_arrays(a, b))

    def approximate(self, a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = jnp.broadcast_arrays(a, b)
        if isinstance(self.multiplier, Truncated):
            return _truncated.multiply(a, b, self.multiplier)
        return _table.look_up(a, b, _table.flat_values(self.multiplier))


@dataclasses.dataclass(frozen=True)
class _Matmul:
    multiplier: Multiplier
    precision: lax.PrecisionLike
    implementation: Implementation | None
    shared_axes = (-2,)

    def exact(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if b.ndim == 2:
            return jnp.tensordot(a, b, 1, precision=self.precision)
        return matmul(a, b, precision=self.precision)

    def approximate(self, a: jax.Array, b: jax.Array) -> jax.Array:
        def multiply(a: jax.Array) -> jax.Array:
            return MATMUL(a, b, ranks=(2, 2), implementation=self.implementation, multiplier=self.multiplier)

        return by_row_shards(multiply, a) if a.ndim == b.ndim == 2 else multiply(a)

    def quantized(self, a: jax.Array, a_scale: jax.Array, b: jax.Array, b_scale: jax.Array) -> jax.Array:
        """What `approximate` gives for the codes of floats, times the scales."""
        a_scale = with_rank(a_scale, a.ndim) + jnp.zeros_like(a.sum(-1, keepdims=True))  # One for each row.
        b_scale = jnp.broadcast_to(b_scale, (*b_scale.shape[:-1], b.shape[-1])) if b_scale.shape[-1] == 1 else b_scale

        def multiply(rows: jax.Array) -> jax.Array:
            operands = rows, a_scale.reshape(*rows.shape[:-1], 1), b, b_scale
            static: dict[str, Any] = {"implementation": self.implementation, "multiplier": self.multiplier}
            return QUANTIZED_MATMUL(*operands, ranks=(2, 2, 2, 2), **static)

        return by_row_shards(multiply, a) if a.ndim == b.ndim == 2 else multiply(a)


@dataclasses.dataclass(frozen=True)
class _Conv:
    multiplier: Multiplier
    geometry: Geometry
    precision: lax.PrecisionLike
    implementation: Implementation | None

    @property
    def shared_axes(self) -> tuple[int, ...]:
        return tuple(range(self.geometry.rank + 1))

    def exact(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return convolution.convolve(x, kernel, self.geometry, precision=self.precision)

    def approximate(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Every image is an item of its own, so that a batch of them can be sharded.
        first = x.ndim - self.geometry.rank - 1
        added = range(first, first + 3 - self.geometry.rank)
        static: dict[str, Any] = {"implementation": self.implementation, "multiplier": self.multiplier}
        y = CONV(
            lax.expand_dims(x, added), with_rank(kernel, 4), ranks=(4, 4), geometry=self.geometry.planar(), **static
        )
        return lax.squeeze(y, added)


type _Product = _Multiply | _Matmul | _Conv


@functools.partial(jax.jit, static_argnums=0)
def _apply(product: _Product, a: jax.Array, b: jax.Array, scales: _Scales) -> jax.Array:
    if a.dtype == jnp.float32:
        return _of_floats(product, a, b, scales)
    return product.approximate(a.view(jnp.uint8), b.view(jnp.uint8))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _of_floats(product: _Product, a: jax.Array, b: jax.Array, scales: _Scales) -> jax.Array:
    if isinstance(table := product.multiplier, Truncated):
        return product.approximate(a, b)
    a_scale = _table.fitted_scale(a, table, None) if scales[0] is None else scales[0]
    b_scale = _table.fitted_scale(b, table, product.shared_axes) if scales[1] is None else scales[1]
    if isinstance(product, _Matmul):
        return product.quantized(a, a_scale, b, b_scale)
    sums = product.approximate(_table.encode(a, a_scale, table), _table.encode(b, with_rank(b_scale, b.ndim), table))
    b_scale = b_scale.reshape(b_scale.shape[-1:]) if isinstance(product, _Conv) else b_scale
    return _table.decode(sums, with_rank(a_scale, sums.ndim), with_rank(b_scale, sums.ndim))


@functools.partial(_of_floats.defjvp, symbolic_zeros=True)
def _straight_through(product: _Product, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (a, b, _), (da, db, _) = primals, tangents
    y = _of_floats(product, *primals)
    pairs = [pair for pair in [(da, b), (a, db)] if not any(isinstance(x, SymbolicZero) for x in pair)]
    parts = [product.exact(*pair) for pair in pairs]
    return y, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(y)
