"""Approximate multipliers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsp
from jaxdsp._approx_products import Multiplier
from jaxdsp._table import encode, fitted_scale
from jaxdsp._truncated import bit_span, expansion

from . import Workload, random

type Sizes = tuple[int, int, int]  # M, K, N

SIZES = 65536, 800, 128
RAGGED = 65531, 799, 127

_BYTES = np.arange(256).astype(np.int8).astype(np.int64)
# An array multiplier without its three lowest columns of partial products. It has rank 4, like mul8s_1KVL.
LOW_RANK = jaxdsp.Table(
    np.outer(_BYTES & -8, _BYTES) + sum(np.outer(_BYTES & 1 << i, _BYTES & -8 >> i) for i in range(3)), signed=True
)
ONE_TERM = jaxdsp.Table(np.outer(_BYTES & -2, _BYTES & -2), signed=True)  # It has rank 1, like mul8s_1L2H.
_LEFT, _RIGHT = np.random.default_rng(0).integers(-20, 20, (2, 256, 18))
MEDIUM_RANK = jaxdsp.Table(_LEFT @ _RIGHT.T, signed=True)
FULL_RANK = jaxdsp.Table(np.random.default_rng(0).integers(-32768, 32768, (256, 256)), signed=True)
SHORT, LONG, EXACT = jaxdsp.Truncated(8, 4), jaxdsp.Truncated(16, 12), jaxdsp.Truncated(30, 1)


def plain_xla(multiplier: Multiplier, a: jax.Array, b: jax.Array) -> jax.Array:
    """The same sum of exact products, unfused; or one gather for a table that has no factors."""
    if isinstance(multiplier, jaxdsp.Truncated):
        terms = expansion(multiplier, 8, for_sums=True)
        pairs = [(bit_span(a, p).astype(jnp.bfloat16), bit_span(b, q).astype(jnp.bfloat16)) for p, q in terms]
        return sum(jnp.matmul(*pair, preferred_element_type=jnp.float32) for pair in pairs)  # type: ignore[return-value]
    if a.dtype == jnp.float32:
        a_scale, b_scale = fitted_scale(a, multiplier, None), fitted_scale(b, multiplier, 0)
        codes = encode(a, a_scale, multiplier), encode(b, b_scale, multiplier)
        return plain_xla(multiplier, *codes).astype(jnp.float32) * (a_scale * b_scale)
    a, b = a.view(jnp.uint8), b.view(jnp.uint8)
    if multiplier.factors is None:
        return jnp.asarray(multiplier.values).ravel()[a[:, None].astype(jnp.int32) * 256 + b.T].sum(-1)
    left, right = map(jnp.asarray, multiplier.factors)
    return jnp.einsum("mkr,nkr->mn", left[a], right[b.T], preferred_element_type=jnp.int32)


def with_blas(terms: int, a: jax.Array, b: jax.Array) -> Callable[[], Any]:
    """One float32 matmul for each term, and none of the work of making the terms."""
    left, right = np.asarray(a, np.float32), np.asarray(b, np.float32)
    return lambda: [left @ right for _ in range(terms)]


def work(multiplier: Multiplier, products: int) -> dict[str, float]:
    if isinstance(multiplier, jaxdsp.Truncated):
        return {"bfloat16": 2 * products * len(expansion(multiplier, 8, for_sums=True))}
    return {"int8": 2 * products * multiplier.terms} if multiplier.terms else {}


def words(multiplier: Multiplier) -> str:
    if isinstance(multiplier, jaxdsp.Truncated):
        return f"Truncated({multiplier.frac_bits}, {multiplier.trunc_bits})"
    return f"a table of {multiplier.terms} terms" if multiplier.terms else "a random table"


def row(name: str, multiplier: Multiplier, sizes: Sizes = SIZES, *, quantized: bool = False, **fields: Any) -> Workload:
    m, k, n = sizes
    dtype = jnp.float32 if quantized or isinstance(multiplier, jaxdsp.Truncated) else jnp.int8
    return Workload(
        name,
        f"M, K, N = {m:,}, {k:,}, {n:,}; {'floats through ' * quantized}{words(multiplier)}",
        functools.partial(jaxdsp.approx_matmul, multiplier=multiplier),
        lambda shrink: [random(0, (max(1, m // shrink), k), dtype), random(1, (k, n), dtype)],
        xla=functools.partial(plain_xla, multiplier),
        numpy=functools.partial(with_blas, multiplier.terms) if multiplier.terms else None,
        work=work(multiplier, m * k * n),
        **fields,
    )


def other(name: str, multiplier: Multiplier, sizes: Sizes, neighbour: str | None = None, **fields: Any) -> Workload:
    return row(name, multiplier, sizes, neighbour=neighbour, headline=False, **fields)


def plain_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def conv(name: str, images: int, size: int, channels: int, **fields: Any) -> Workload:
    return Workload(
        name,
        f"3 x 3, {channels} channels on {images} x {size} x {size}; {words(SHORT)}. XLA is exact, in bfloat16",
        functools.partial(jaxdsp.approx_conv, multiplier=SHORT),
        lambda shrink: [
            random(0, (max(1, images // shrink), size, size, channels), jnp.float32),
            random(1, (3, 3, channels, channels), jnp.float32),
        ],
        xla=plain_conv,
        xla_operands=lambda *operands: [x.astype(jnp.bfloat16) for x in operands],
        work=work(SHORT, images * size**2 * 9 * channels**2),
        **fields,
    )


WORKLOADS = [
    row("trunc-8-4", SHORT, required=0.23, goal=0.11, quoted={"original": 28.1}),
    row("trunc-16-12", LONG, required=1.1, goal=0.50, quoted={"original": 35.9}),
    row("trunc-30-1", EXACT, required=0.35, goal=0.20, quoted={"original": 27.8, "cuBLAS float32": 0.32}),
    row("table-low", LOW_RANK, required=0.40, goal=0.10),
    row("table-full", FULL_RANK, required=1.1, goal=0.60, quoted={"tuned XLA": 19.6}, cpu_shrink=256),
    conv("trunc-conv", 128, 32, 64),
    other("trunc-8-4-ragged", SHORT, RAGGED, "trunc-8-4"),
    other("trunc-16-12-ragged", LONG, RAGGED, "trunc-16-12"),
    other("trunc-30-1-ragged", EXACT, RAGGED, "trunc-30-1"),
    other("table-low-ragged", LOW_RANK, RAGGED, "table-low"),
    other("table-full-ragged", FULL_RANK, RAGGED, "table-full", implementations=(), cpu_shrink=256),
    conv("trunc-conv-ragged", 127, 31, 61, neighbour="trunc-conv", headline=False, implementations=()),
    other("trunc-square", SHORT, (4096, 4096, 4096)),  # Llama 2 7B's attention.
    other(
        "trunc-llama", SHORT, (8192, 4096, 11008), implementations=("mma",), cpu_shrink=256
    ),  # Its feed-forward layer.
    other("trunc-few-rows", SHORT, (16, 4096, 4096)),  # The same attention, a token at a time.
    other("trunc-deep", SHORT, (128, 262144, 128)),
    other("trunc-small", SHORT, (256, 784, 256)),  # An MNIST perceptron.
    other("trunc-one-term", jaxdsp.Truncated(8), (4096, 4096, 4096)),
    other("trunc-two-terms", jaxdsp.Truncated(8, 1), (4096, 4096, 4096)),
    # Tiles that fill some of the GPU, but not all.
    other("trunc-one-term-mid", jaxdsp.Truncated(8), (1384, 3232, 936)),
    other("trunc-few-tiles", jaxdsp.Truncated(11), (310, 7533, 1976)),
    other("table-one-term", ONE_TERM, (4096, 4096, 4096)),
    other("table-low-square", LOW_RANK, (4096, 4096, 4096)),
    other("table-low-bert", LOW_RANK, (2048, 768, 3072)),  # BERT base's feed-forward layer.
    # The patches of 256 images in ResNet-50's first 3 x 3 layer, and of 64 in one of its third stage.
    other("table-low-floats", LOW_RANK, (802816, 576, 64), quantized=True, implementations=("mma",), cpu_shrink=256),
    other("table-medium-resnet", MEDIUM_RANK, (12544, 2304, 256)),
    other("table-full-few-rows", FULL_RANK, (16, 4096, 4096)),
    other("table-full-tiny", FULL_RANK, (32, 120, 84)),  # LeNet-5's second dense layer.
]
