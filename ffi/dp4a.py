"""The launch of the dp4a kernel."""

import math

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, ceil_div, launch


def dp4a(gpu: Gpu, a: jax.Array, b: jax.Array, *c: jax.Array) -> jax.Array:
    gpu.require(61)
    groups = len(a) // 4
    vector = math.gcd(groups, 4)
    vectors, depth = groups // vector, 4 // vector
    items = max(1, 256 * depth // vectors)
    sizes = dict(GROUPS=groups, VECTOR=vector, DEPTH=depth, ITEMS_PER_BLOCK=items)
    constants: dict[str, int | str] = {**sizes, "ACCUMULATE": str(len(c))}
    kernel = Kernel("dp4a.cu", constants, ceil_div(vectors, 256 * depth), threads=256, items_per_block=items)
    return launch(gpu, kernel, [a, b, *c], jax.ShapeDtypeStruct((groups,), jnp.int32))
