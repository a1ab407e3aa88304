"""Plans the packing of signs."""

import math

import jax
import jax.numpy as jnp

from . import Gpu, Kernel, ceil_div, launch

_SMALLEST_ITEM = 2048  # A block packs 8,192 elements of one item.


def suits(items: int, x: jax.Array, axis: int) -> bool:
    """Whether the kernel takes this dtype, and its blocks would be full enough to beat XLA."""
    inner = math.prod(x.shape[axis:][1:])
    full = (inner == 1 or inner >= 32) and (items == 1 or x.size >= _SMALLEST_ITEM)
    return full and x.dtype in ("int8", "float16", "bfloat16", "float32")


def pack(gpu: Gpu, x: jax.Array, axis: int) -> jax.Array:
    """The signs of floats or signed integers of up to 32 bits, packed along `axis`."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    words, bits = ceil_div(length, 32), 8 * x.dtype.itemsize
    span = 248 if (length if inner == 1 else inner) % 8 else 256
    blocks = ceil_div(outer * words, span) if inner == 1 else outer * words * ceil_div(inner, span)
    normal, infinite = 0, 2 ** (bits - 1) - 1
    if jnp.issubdtype(x.dtype, jnp.floating):
        info = jnp.finfo(x.dtype)
        normal, infinite = 1 << info.nmant, (1 << info.nexp) - 1 << info.nmant
    constants: dict[str, int | str] = {
        "OUTER": outer,
        "LENGTH": length,
        "INNER": inner,
        "BITS": f"u{bits}",
        "NORMAL": normal,
        "INFINITE": infinite,
        "SPAN": span,
        "BLOCKS": blocks,
    }
    result = jax.ShapeDtypeStruct((*x.shape[:axis], words, *x.shape[axis + 1 :]), jnp.uint32)
    return launch(gpu, Kernel("binary_pack.cu", constants, blocks, 256), [x], result)
