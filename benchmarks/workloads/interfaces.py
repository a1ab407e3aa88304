"""A small and a large row of each family, called as programs call it: eagerly, under `vmap` and `grad`, in a layer."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxdsp

from . import Workload, approx, beamform, beamform_float, binary, channelize, correlate, gradient_of, random

type Function = Callable[..., Any]

ROWS = {w.name: w for m in (approx, beamform, beamform_float, binary, channelize, correlate) for w in m.WORKLOADS}


def variant(base: Workload, suffix: str, note: str, **fields: Any) -> Workload:
    plain: dict[str, Any] = {"headline": False, "eager": True, "implementations": (), "neighbour": None, "numpy": None}
    untargeted: dict[str, Any] = {"required": None, "goal": None, "quoted": {}}
    return dataclasses.replace(
        base, name=f"{base.name}-{suffix}", shape=f"{base.shape}; {note}", **plain | untargeted | fields
    )


def vmapped(base: Workload, shared: int = 0, pieces: int | None = None) -> Workload:
    """Maps all but the last `shared` operands: over channels, or over `pieces` of the first operand's first axis."""

    def over(function: Function) -> Function:
        def mapped(*operands: jax.Array, **options: Any) -> Any:
            axes = [0] * (len(operands) - shared) + [None] * shared
            return jax.vmap(functools.partial(function, **options), axes)(*operands)

        return mapped

    def operands(shrink: int) -> list[jax.Array]:
        first, *others = base.operands(shrink)
        if pieces:
            first = first[: len(first) // pieces * pieces].reshape(pieces, -1, *first.shape[1:])
        return [first, *others]

    def xla_operands(first: jax.Array, *others: jax.Array) -> list[jax.Array]:
        return [jax.vmap(lambda x: base.xla_operands(x, *others)[0])(first), *base.xla_operands(first[0], *others)[1:]]

    fields: dict[str, Any] = {"function": over(base.function), "operands": operands}
    if pieces and base.xla:
        fields |= {"xla": over(base.xla), "xla_operands": xla_operands}
    return variant(base, "vmap", f"`vmap` over {f'{pieces} pieces' if pieces else 'channels'}", **fields)


def scanned(base: Workload, pieces: int) -> Workload:
    """Loops over pieces of the only operand's first axis."""

    def over(function: Any) -> Function:
        return lambda x, **options: jax.lax.map(functools.partial(function, **options), x)

    def operands(shrink: int) -> list[jax.Array]:
        return [x.reshape(pieces, -1, *x.shape[1:]) for x in base.operands(shrink)]

    fields = {"function": over(base.function), "xla": over(base.xla), "operands": operands, "eager": False}
    return variant(base, "scan", f"`scan` over {pieces} pieces", **fields)


def differentiated(base: Workload, xla: Function | None = None) -> Workload:
    """The second operand's gradient of the result's energy. `work` counts the forward pass alone."""
    xla = xla or base.xla
    assert xla is not None
    fields = {"function": gradient_of(base.function), "xla": gradient_of(xla)}
    return variant(base, "grad", "with the second operand's gradient", **fields)


def approximate_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Plain JAX's approximate product, with the exact one's derivatives in float32. XLA drops the exact value."""
    product = jax.custom_jvp(functools.partial(approx.plain_xla, approx.SHORT))
    exact = functools.partial(jnp.matmul, precision="highest")
    product.defjvp(lambda primals, tangents: (product(*primals), jax.jvp(exact, primals, tangents)[1]))
    return product(a, b)


def sign_product(a: jax.Array, b: jax.Array, precision: Any = None) -> jax.Array:
    return jnp.matmul(jaxdsp.sign(a), jaxdsp.sign(b), precision=precision)


def layer_rows(name: str, layer: str, product: Function, **options: Any) -> Iterator[Workload]:
    """A Flax layer's forward pass and a step of gradient descent, beside the same layer around a plain `product`."""
    from flax import nnx

    from jaxdsp import nn

    base = ROWS[name]

    def forward(x: jax.Array, kernel: jax.Array, bias: jax.Array, implementation: Any) -> jax.Array:
        graph = structure(*kernel.shape, implementation)
        return nnx.merge(graph, {"kernel": nnx.Param(kernel), "bias": nnx.Param(bias)})(x)

    @functools.cache
    def structure(inputs: int, outputs: int, implementation: Any) -> Any:
        make = functools.partial(getattr(nn, layer), inputs, outputs, implementation=implementation, **options)
        return nnx.graphdef(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))

    def step(forward: Function) -> Function:
        def descend(x: jax.Array, *parameters: jax.Array, **options: Any) -> Any:
            back, *slopes = jax.grad(lambda *a: (forward(*a, **options) ** 2).mean(), (0, 1, 2))(x, *parameters)
            return back, [value - 0.01 * slope for value, slope in zip(parameters, slopes, strict=True)]

        return descend

    def plain(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return product(x, kernel) + bias

    def operands(shrink: int) -> list[jax.Array]:
        x, kernel = base.operands(shrink)
        return [x, kernel, random(2, kernel.shape[1:], kernel.dtype)]

    yield variant(base, "layer", f"`{layer}`", function=forward, xla=plain, operands=operands)
    yield variant(
        base, "step", f"`{layer}`'s training step", function=step(forward), xla=step(plain), operands=operands
    )


def float_spectra(name: str) -> Workload:
    """A filter bank's row with complex64 out, whose taps have a gradient."""

    def function(samples: jax.Array, taps: jax.Array, gains: jax.Array, **options: Any) -> jax.Array:
        return jaxdsp.channelize(samples, taps, gains=gains, real=True, **options)[0]

    def plain(samples: jax.Array, taps: jax.Array, gains: jax.Array) -> jax.Array:
        frames = samples.reshape(-1, taps.shape[1], samples[0].size).transpose(2, 0, 1).astype(jnp.float32)
        filtered = sum(frames[:, i : i + frames.shape[1] - len(taps) + 1] * tap for i, tap in enumerate(taps))
        return gains * jnp.fft.rfft(filtered)[..., :-1]

    shape = ROWS[name].shape.replace("int8 out", "complex64 out")
    return dataclasses.replace(ROWS[name], shape=shape, function=function, xla=plain)


def streams(name: str, count: int) -> Workload:
    """A filter bank's row, with its inputs shared among streams that `vmap` maps over."""
    base = ROWS[name]

    def operands(shrink: int) -> list[jax.Array]:
        samples, *others = base.operands(shrink)
        return [jnp.concatenate(jnp.split(samples, count, 2)), *others]

    return vmapped(dataclasses.replace(base, operands=operands), shared=2, pieces=count)


BINARY, APPROXIMATE = ("sign-small", "sign-float32"), ("trunc-small", "trunc-8-4")
WORKLOADS = [
    *(vmapped(ROWS[name]) for name in ("corr-tiny", "corr-128", "beam-tiny", "flag-25x14", "flag-500x14")),
    vmapped(dataclasses.replace(ROWS["beam-64x32"], xla=None)),  # XLA takes half a minute to compile it.
    *(vmapped(ROWS[name], shared=1, pieces=4) for name in ("xnor-1024", "xnor-4096", *APPROXIMATE)),
    *(streams(name, 2) for name in ("pfb-short", "pfb-chime")),
    *(differentiated(ROWS[name]) for name in ("flag-25x14", "flag-500x14", "float-shared-weights")),
    scanned(ROWS["corr-64"], 8),
    *(differentiated(float_spectra(name)) for name in ("pfb-short", "pfb-chime")),
    *(differentiated(ROWS[name], functools.partial(sign_product, precision="highest")) for name in BINARY),
    *(differentiated(ROWS[name], approximate_product) for name in APPROXIMATE),
]
if importlib.util.find_spec("flax"):
    for name in BINARY:
        WORKLOADS += layer_rows(name, "BinaryLinear", sign_product)
    for name in APPROXIMATE:
        WORKLOADS += layer_rows(name, "ApproxLinear", approximate_product, multiplier=approx.SHORT)
