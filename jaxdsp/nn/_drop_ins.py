"""Replacements for the functions through which Flax's layers multiply, with an approximate multiplier inside.

Each is an object that compares by value, so that rebuilding a model does not compile it again.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from flax.nnx.nn import attention, dtypes
from jax import lax

from .._approx import Scales, approx_conv, approx_matmul, check_multiplier
from .._approx_products import Multiplier
from .._operation import Implementation


@dataclasses.dataclass(frozen=True)
class DropIn:
    multiplier: Multiplier
    scales: Any = None
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        check_multiplier(self.multiplier)
        if isinstance(self.scales, tuple | list):  # Arrays cannot be hashed.
            plain = [None if s is None else float(s) if np.ndim(s) == 0 else tuple(map(float, s)) for s in self.scales]
            object.__setattr__(self, "scales", tuple(plain))

    def _options(self, precision: lax.PrecisionLike) -> dict[str, Any]:
        return {"scales": self.scales, "precision": precision or "highest", "implementation": self.implementation}

    @functools.partial(jax.jit, static_argnums=(0, 1, 4))
    def _contract(self, subscripts: str, a: jax.Array, b: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
        """An einsum as one matmul. Unlike `jnp.einsum`, it never swaps the operands."""
        inputs, output, _ = opt_einsum.parser.parse_einsum_input((subscripts, a, b))
        left, right = inputs.split(",")
        batch = "".join(c for c in output if c in left and c in right)
        # An axis that only one operand has is summed last, so that every product goes through the multiplier.
        rows = "".join(dict.fromkeys(c for c in output + left if c not in right))
        columns = "".join(dict.fromkeys(c for c in output + right if c not in left))
        summed = "".join(dict.fromkeys(c for c in left if c in right and c not in output))
        a, b = jnp.einsum(f"{left}->{batch}{rows}{summed}", a), jnp.einsum(f"{right}->{batch}{summed}{columns}", b)
        leading, a_summed = a.shape[: len(batch + rows)], a.shape[len(batch + rows) :]
        b_summed, features = b.shape[len(batch) : len(batch + summed)], b.shape[len(batch + summed) :]
        if a_summed != b_summed:
            raise ValueError(f"the summed axes of {subscripts!r} have sizes {a_summed} and {b_summed}; they must agree")
        # All of the rows' axes but the last become batch axes, which can be sharded.
        a = a.reshape(*leading, *[1] * (not rows), math.prod(a_summed))
        shared = [1] * (a.ndim - 2 - len(batch)) if batch else []
        b = b.reshape(*b.shape[: len(batch)], *shared, math.prod(b_summed), math.prod(features))
        y = approx_matmul(a, b, self.multiplier, **self._options(precision))
        return jnp.einsum(f"{batch}{rows}{columns}->{output}", y.reshape(*y.shape[: len(leading)], *features))


def _deliver(y: jax.Array, a: jax.Array, b: jax.Array, dtype: Any, sharding: Any) -> jax.Array:
    """Floats keep the operands' dtype, as in lax. Integer sums stay int32."""
    y = y.astype(dtype or (jnp.result_type(a, b) if y.dtype == jnp.float32 else y.dtype))
    return y if sharding is None else jax.reshard(y, sharding)


class Einsum(DropIn):
    def __call__(
        self,
        subscripts: str,
        *operands: jax.Array,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        if len(operands) != 2:
            raise ValueError(f"einsum got {len(operands)} operands; an approximate product needs 2")
        a, b = operands
        return _deliver(self._contract(subscripts, a, b, precision), a, b, preferred_element_type, out_sharding)


@functools.lru_cache(maxsize=1024)
def _subscripts(lhs: tuple[int, ...], rhs: tuple[int, ...], axes: tuple[tuple[int, ...], ...]) -> str:
    """The einsum that `dot_general` is, for operands of these shapes."""
    left_summed, right_summed, left_batch, right_batch = axes
    check = functools.partial(
        lax.dot_general, dimension_numbers=((left_summed, right_summed), (left_batch, right_batch))
    )
    jax.eval_shape(check, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (lhs, rhs)))
    left, right = string.ascii_lowercase[: len(lhs)], list(string.ascii_uppercase[: len(rhs)])
    for i, j in zip(left_summed + left_batch, right_summed + right_batch, strict=True):
        right[j] = left[i]
    output = [left[i] for i in left_batch] + [c for c in left if c not in right] + [c for c in right if c not in left]
    return f"{left},{''.join(right)}->{''.join(output)}"


class DotGeneral(DropIn):
    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        axes = tuple(tuple(side) for pair in dimension_numbers for side in pair)
        y = self._contract(_subscripts(lhs.shape, rhs.shape, axes), lhs, rhs, precision)
        return _deliver(y, lhs, rhs, preferred_element_type, out_sharding)


class ConvGeneralDilated(DropIn):
    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        window_strides: Sequence[int],
        padding: str | Sequence[tuple[int, int]],
        lhs_dilation: Sequence[int] | None = None,
        rhs_dilation: Sequence[int] | None = None,
        dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        if batch_group_count != 1:
            raise ValueError(f"batch_group_count is {batch_group_count}; an approximate convolution needs 1")
        x_axes, kernel_axes, y_axes = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
        y = approx_conv(
            jnp.transpose(lhs, (x_axes[0], *x_axes[2:], x_axes[1])),
            jnp.transpose(rhs, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0])),
            self.multiplier,
            strides=window_strides,
            padding=padding,
            dilation=rhs_dilation,
            input_dilation=lhs_dilation,
            groups=feature_group_count,
            **self._options(precision),
        )
        y = jnp.moveaxis(y, range(y.ndim), (y_axes[0], *y_axes[2:], y_axes[1]))
        return _deliver(y, lhs, rhs, preferred_element_type, out_sharding)


class Attention(DropIn):
    # Every option is named, since Linen passes only those that it finds in the signature.
    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: lax.PrecisionLike = None,
        module: Any = None,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        is_causal: bool = False,
        *,
        rope: Callable[..., jax.Array] | None = None,
        input_positions: jax.Array | None = None,
    ) -> jax.Array:
        if rope is not None:
            rotate = jax.vmap(rope, (-2, None if input_positions is None else -1), -2)
            query, key = rotate(query, input_positions), rotate(key, input_positions)
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        *batch, queries, heads, depth = query.shape
        if heads % key.shape[-2] or heads % value.shape[-2]:
            raise ValueError(f"query has {heads} heads; they need to be a multiple of those of key and of value")
        grouped = (query / math.sqrt(depth)).reshape(*batch, queries, key.shape[-2], -1, depth)
        logits = self._contract("...qhgd,...khd->...hgqk", grouped, key, precision).astype(query.dtype)
        logits = logits.reshape(*batch, heads, *logits.shape[-2:])
        # Flax masks, normalises, records and drops out, given the logits as the bias of a product of zeros.
        weights = attention.dot_product_attention_weights(
            jnp.zeros_like(query[..., :1]),
            jnp.zeros_like(key[..., :1]),
            logits if bias is None else logits + bias,
            mask,
            broadcast_dropout,
            dropout_rng,
            dropout_rate,
            deterministic,
            dtype,
            module=module,
            promote_dtype=promote_dtype,
            is_causal=is_causal,
        )
        weights = weights.reshape(*batch, value.shape[-2], -1, *weights.shape[-2:])
        y = self._contract("...hgqk,...khd->...qhgd", weights, value, precision)
        return y.reshape(*batch, queries, heads, value.shape[-1]).astype(query.dtype)


def dot_general(
    multiplier: Multiplier, *, scales: Scales = None, implementation: Implementation | None = None
) -> DotGeneral:
    """A function with the signature of `lax.dot_general`, for the `dot_general=` of a Flax layer.

    `scales` is a scalar for `lhs`, and a scalar or a vector over all of the free axes of `rhs`.
    """
    return DotGeneral(multiplier, scales, implementation)


def conv_general_dilated(
    multiplier: Multiplier, *, scales: Scales = None, implementation: Implementation | None = None
) -> ConvGeneralDilated:
    """A function with the signature of `lax.conv_general_dilated`, for the argument of that name of `nnx.Conv`."""
    return ConvGeneralDilated(multiplier, scales, implementation)


def einsum(multiplier: Multiplier, *, scales: Scales = None, implementation: Implementation | None = None) -> Einsum:
    """`jnp.einsum` of two operands, for the `einsum_op=` of `nnx.Einsum`. `scales` is as in `dot_general`."""
    return Einsum(multiplier, scales, implementation)


def attention_fn(multiplier: Multiplier, *, implementation: Implementation | None = None) -> Attention:
    """`nnx.dot_product_attention` with both products approximate, for the `attention_fn=` of `nnx.MultiHeadAttention`.

    Queries and attention weights are the first operands. It also takes the `rope=` of Flax's rotary variant.
    """
    return Attention(multiplier, None, implementation)
