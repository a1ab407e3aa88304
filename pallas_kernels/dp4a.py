"""Dot products of four int8, from words that hold them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton


def dp4a(a: jax.Array, b: jax.Array, *c: jax.Array, interpret: bool) -> jax.Array:
    groups = len(a) // 4
    block = min(pl.next_power_of_2(groups), 1024)

    def kernel(*refs: Any) -> None:
        *operands, result = (ref.at[pl.ds(pl.program_id(0) * block, block)] for ref in refs)
        inside = jnp.arange(block, dtype=jnp.int32) < groups - pl.program_id(0) * block
        x, y, *start = (triton.load(operand, mask=inside, other=0) for operand in operands)
        products = ((x << shift >> 24) * (y << shift >> 24) for shift in (0, 8, 16, 24))
        triton.store(result, functools.reduce(jnp.add, [*products, *start]), mask=inside)

    words = (lax.bitcast_convert_type(operand.reshape(groups, 4), jnp.int32) for operand in (a, b))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((groups,), jnp.int32),
        grid=(pl.cdiv(groups, block),),
        compiler_params=triton.CompilerParams(num_warps=4),
        interpret=interpret,
    )(*words, *c)
