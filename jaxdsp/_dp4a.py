"""The DP4A instruction as an array operation."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _checks
from ._operation import Implementation, Operation, Site
from .ffi import dp4a as kernels


@functools.partial(jax.jit, static_argnames="implementation")
def dp4a(
    a: ArrayLike, b: ArrayLike, c: ArrayLike | None = None, *, implementation: Implementation | None = None
) -> jax.Array:
    """`c[i] + sum_k a[4 i + k] b[4 i + k]` for k from 0 to 3. It wraps, as the instruction does.

    Args:
        a: int8 `(..., 4 n)`.
        b: int8 `(..., 4 n)`.
        c: int32 `(..., n)`, or None for zeros.
        implementation: One by name, or None for the fastest.

    Returns:
        int32 `(..., n)`.
    """
    operands = {"a": _checks.typed("a", a, jnp.int8), "b": _checks.typed("b", b, jnp.int8)}
    if c is not None:
        operands["c"] = _checks.typed("c", c, jnp.int32)
    for name, operand in operands.items():
        _checks.axes(name, operand, ("n" if name == "c" else "4 n",))
    length = operands["a"].shape[-1]
    if length % 4:
        raise ValueError(f"a has {length} elements on its last axis, but needs a multiple of 4")
    for name, operand in operands.items():
        if operand.shape[-1] != (needed := length // 4 if name == "c" else length):
            raise ValueError(f"{name} has {operand.shape[-1]} elements on its last axis, but needs {needed} to match a")
    _checks.batches(**{name: operand.shape[:-1] for name, operand in operands.items()})
    return _dp4a(*operands.values(), ranks=[1] * len(operands), implementation=implementation)


def _reference(site: Site, a: jax.Array, b: jax.Array, *c: jax.Array) -> jax.Array:
    products = (a.astype(jnp.int32) * b.astype(jnp.int32)).reshape(len(a) // 4, 4)
    return sum(c, products.sum(-1, jnp.int32))


def _cuda(site: Site, *operands: jax.Array) -> jax.Array:
    return kernels.dp4a(site.gpu, *operands)


def _pallas(site: Site, *operands: jax.Array) -> jax.Array:
    from .pallas_kernels import dp4a

    return dp4a.dp4a(*operands, interpret=site.interpret)


_dp4a = Operation("dp4a", {"reference": _reference, "cuda": _cuda, "cuda_simt": _cuda, "pallas": _pallas})
