"""Binary products, and frozen networks beside the same networks in bfloat16."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdsp

from . import Workload, random

SWEEP: dict[str, Any] = {"headline": False}


def with_blas(m: int, k: int, n: int) -> Callable[[], Any]:
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    return lambda: a @ b


def xnor(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    """XLA gets int8 signs, with the summed axis last in both operands and padded with zeros, as it is fastest."""
    words = -(-k // 32)

    def as_int8(x: jax.Array) -> jax.Array:
        return jnp.pad(jaxdsp.unpack_signs(x, k, dtype=jnp.int8), ((0, 0), (0, -k % 32)))

    return Workload(
        name,
        f"M, K, N = {m:,}, {k:,}, {n:,}, packed",
        functools.partial(jaxdsp.xnor_matmul, length=k),
        lambda shrink: [random(0, (max(1, m // shrink), words), jnp.uint32), random(1, (words, n), jnp.uint32)],
        xla=lambda a, b: jnp.einsum("mk,nk->mn", a, b, preferred_element_type=jnp.int32),
        xla_operands=lambda a, b: (as_int8(a), as_int8(b.T)),
        numpy=lambda a, b: with_blas(len(a), k, n),
        work={"bit": 2 * m * k * n},
        **fields,
    )


def signs(
    name: str, m: int, k: int, n: int, dtype: Any = jnp.bfloat16, batch: tuple[int, ...] = (), **fields: Any
) -> Workload:
    return Workload(
        name,
        f"{''.join(f'{size} x ' for size in batch)}M, K, N = {m:,}, {k:,}, {n:,}, from {jnp.dtype(dtype)}",
        jaxdsp.binary_matmul,
        lambda shrink: [random(0, (*batch, max(1, m // shrink), k), dtype), random(1, (*batch, k, n), dtype)],
        xla=lambda a, b: jnp.matmul(
            *(jaxdsp.sign(x).astype(jnp.bfloat16) for x in (a, b)), preferred_element_type="f4"
        ),
        numpy=lambda a, b: with_blas(a.size // k, k, n),
        work={"bit": 2 * math.prod(batch) * m * k * n},
        **fields,
    )


def conv(
    name: str,
    images: int,
    size: tuple[int, ...],
    channels: int,
    features: int | None = None,
    *,
    frozen: bool,
    window: int = 3,
    stride: int = 1,
    groups: int = 1,
    **fields: Any,
) -> Workload:
    """A frozen convolution goes from packed signs to packed signs. XLA does the bfloat16 convolution alone."""
    features, rank, options = features or channels, len(size), {"strides": stride, "groups": groups}
    taps = (window,) * rank

    def operands(shrink: int) -> list[jax.Array]:
        x = random(0, (max(1, images // shrink), *size, channels), jnp.bfloat16)
        kernel = random(1, (*taps, channels // groups, features), jnp.bfloat16)
        if not frozen:
            return [x, kernel]
        return [jaxdsp.pack_signs(x), jaxdsp.pack_signs(kernel, -2), random(2, (features,), jnp.int8).astype(jnp.int32)]

    def packed(x: jax.Array, kernel: jax.Array, thresholds: jax.Array, **options: Any) -> jax.Array:
        return jaxdsp.xnor_conv(x, kernel, channels=channels, thresholds=thresholds, **options)

    def unpacked(x: jax.Array, kernel: jax.Array, _: jax.Array) -> list[jax.Array]:
        unpack = functools.partial(jaxdsp.unpack_signs, dtype=jnp.bfloat16)
        return [unpack(x, channels), unpack(kernel, channels // groups, -2)]

    def in_bfloat16(x: jax.Array, kernel: jax.Array) -> jax.Array:
        axes = tuple(layout.replace("HW", "HW"[-rank:]) for layout in ("NHWC", "HWIO", "NHWC"))
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * rank, "SAME", None, None, axes, groups)  # type: ignore[arg-type]

    words = [
        " x ".join(map(str, taps)) if rank > 1 else f"{window} taps",
        *[f"stride {stride}"] * (stride > 1),
        f"{channels}{f' to {features}' * (features != channels)} channels{f' in {groups} groups' * (groups > 1)}",
        " x ".join(f"{n:,}" for n in (images, *size)),
        "packed in and out" if frozen else "from bfloat16",
    ]
    pixels = images * math.prod(-(-n // stride) for n in size)
    return Workload(
        name,
        ", ".join(words),
        functools.partial(packed if frozen else jaxdsp.binary_conv, **options),  # type: ignore[arg-type]
        operands,
        xla=in_bfloat16,
        xla_operands=unpacked if frozen else lambda *numbers: map(jaxdsp.sign, numbers),  # type: ignore[arg-type]
        work={"bit": 2 * pixels * window**rank * channels // groups * features},
        **fields,
    )


def perceptron(batch: int, width: int, depth: int) -> Workload:
    """Binary layers with batch normalisation, from packed input to bfloat16 scores."""

    def frozen(implementation: Any = None) -> Any:
        from flax import nnx

        from jaxdsp import nn

        options: dict[str, Any] = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        linear = functools.partial(nn.BinaryLinear, width, width, use_bias=False, implementation=implementation)
        blocks = [nnx.Sequential(linear(**options), nnx.BatchNorm(width, **options)) for _ in range(depth)]
        return nn.freeze(nnx.Sequential(*blocks))

    @functools.cache
    def structure(implementation: Any) -> Any:
        return jax.tree.structure(jax.eval_shape(lambda: frozen(implementation)))

    def function(x: jax.Array, leaves: list[jax.Array], implementation: Any) -> jax.Array:
        # Flattening a module at every call would take longer than the network does.
        return structure(implementation).unflatten(leaves)(x)

    def in_bfloat16(x: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
        for i, (kernel, scale, bias) in enumerate(layers):
            x = (jaxdsp.sign(x) if i else x) @ kernel * scale + bias
        return x

    def as_bfloat16(x: jax.Array, _: Any) -> tuple:
        kernels = (jaxdsp.sign(random(i, (width, width), jnp.bfloat16)) for i in range(depth))
        layers = [[kernel, *random(0, (2, width), jnp.bfloat16)] for kernel in kernels]
        return jaxdsp.unpack_signs(x, width, dtype=jnp.bfloat16), layers

    return Workload(
        "frozen-perceptron",
        f"{depth} layers of {width:,}, batch {batch:,}, from packed input",
        function,
        lambda shrink: [random(0, (batch // shrink, width // 32), jnp.uint32), jax.tree.leaves(frozen())],
        xla=in_bfloat16,
        xla_operands=as_bfloat16,
        work={"bit": 2 * batch * width**2 * depth},
        implementations=("mma", "cuda_simt"),
        cpu_shrink=32,
    )


WORKLOADS = [
    xnor("xnor-16", 16, 8192, 8192, required=0.007, goal=0.004, quoted={"original": 0.015}, cpu_shrink=1),
    xnor("xnor-4096", 4096, 4096, 4096, required=0.042, goal=0.026, quoted={"original": 0.598}),
    xnor("xnor-8192", 8192, 8192, 8192, required=0.18, goal=0.11, quoted={"original": 4.52, "ccglib": 0.32}),
    xnor(
        "xnor-deep",
        8192,
        32768,
        8192,
        required=0.45,
        goal=0.34,
        quoted={"original": 18.4, "ccglib": 1.27},
        cpu_shrink=64,
    ),
    signs("sign-8192", 8192, 8192, 8192, required=0.30, goal=0.20, quoted={"cuBLAS bfloat16": 1.25}),
    *([perceptron(8192, 4096, 3)] if importlib.util.find_spec("flax") else []),
    conv("frozen-conv", 64, (56, 56), 256, frozen=True, implementations=("cuda_simt", "pallas")),
    xnor("xnor-15-ragged", 15, 8161, 8191, neighbour="xnor-16", **SWEEP),
    xnor("xnor-4093-ragged", 4093, 4063, 4091, neighbour="xnor-4096", **SWEEP),
    xnor("xnor-8191-ragged", 8192, 8191, 8192, neighbour="xnor-8192", **SWEEP),
    xnor("xnor-8159-ragged", 8190, 8159, 8189, neighbour="xnor-8192", **SWEEP),
    signs("sign-8191-ragged", 8191, 8191, 8191, neighbour="sign-8192", **SWEEP),
    conv("frozen-conv-ragged", 63, (55, 55), 250, frozen=True, neighbour="frozen-conv", **SWEEP),
    xnor("xnor-1", 1, 4096, 4096, **SWEEP),
    xnor("xnor-256", 256, 8192, 8192, **SWEEP),
    xnor("xnor-1024", 1024, 1024, 1024, **SWEEP),
    xnor("xnor-narrow", 65536, 1024, 10, **SWEEP),
    xnor("xnor-long", 256, 1_048_576, 256, **SWEEP),
    xnor("xnor-long-thin", 8, 65536, 2048, **SWEEP),
    xnor("xnor-one-sum", 1, 1_048_576, 1, **SWEEP),
    signs("sign-float32", 1024, 4096, 4096, jnp.float32, **SWEEP),
    conv("sign-conv", 64, (56, 56), 256, frozen=False, **SWEEP),
    conv("frozen-conv-64", 128, (32, 32), 64, frozen=True, **SWEEP),
    conv("frozen-conv-small", 1, (14, 14), 512, frozen=True, **SWEEP),
    # Layers of BinaryNet's perceptron, BERT, windowed attention, ResNet-18, ReActNet, ResNeXt, MobileNet and a
    # network for speech.
    signs("sign-small", 256, 784, 256, jnp.float32, **SWEEP),
    signs("sign-bert", 4096, 768, 3072, **SWEEP),
    signs("sign-attention", 512, 64, 512, batch=(96,), **SWEEP),
    signs("sign-windows", 32, 32, 32, batch=(4096,), **SWEEP),
    conv("frozen-conv-7x7", 256, (7, 7), 512, frozen=True, **SWEEP),
    conv("frozen-conv-stride", 64, (56, 56), 64, 128, frozen=True, stride=2, **SWEEP),
    conv("frozen-conv-1x1", 64, (14, 14), 512, frozen=True, window=1, **SWEEP),
    conv("frozen-conv-groups", 64, (14, 14), 1024, frozen=True, groups=32, **SWEEP),
    conv("frozen-conv-depthwise", 64, (28, 28), 256, frozen=True, groups=256, **SWEEP),
    conv("frozen-conv-1d", 32, (4000,), 256, frozen=True, window=9, **SWEEP),
]
