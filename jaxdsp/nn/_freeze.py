"""Turns a trained binary network into one that computes on packed signs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .._binary_product import used_bits
from .._signs import is_plus, pack_signs, sign
from ._binary_layers import BinaryLayer, Flatten, MaxPool
from ._frozen_layers import FrozenLayer, Layers, PackedFlatten, PackedMaxPool, Unpack

type Layer = Callable[..., Any]

_RISING_FUNCTIONS = (jax.nn.hard_tanh, jnp.tanh)


def freeze(model: nnx.Module) -> Any:
    """A copy of `model` for inference, which gives its predictions in evaluation mode.

    Every binary layer keeps one bit a weight. Within an `nnx.Sequential`, all that stands between a binary layer and
    the next sign becomes one integer threshold a channel, and the activations stay packed. That may be `nnx.BatchNorm`,
    `nnx.Dropout`, `MaxPool`, `Flatten`, `jaxdsp.sign`, `nnx.hard_tanh` and `nnx.tanh`. Other layers stay as they are.

    A frozen layer that binarises its input also takes it as `pack_signs` gives it.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nnx.Module")
    if not any(isinstance(layer, BinaryLayer) for _, layer in nnx.iter_modules(model)):
        raise ValueError("model has no BinaryLinear or BinaryConv, so there is nothing to freeze")
    if any(isinstance(layer, FrozenLayer) for _, layer in nnx.iter_modules(model)):
        raise ValueError("model is frozen already, in whole or in part, but must be the trained model")
    model = nnx.clone(model)
    model.eval()
    for step in (_pack, _fold_sequence, _make_restorable):
        model = _replace_modules(step, model)
    return model


def _replace_modules(replace: Callable[[Any], Any], model: nnx.Module) -> Any:
    """Replaces each module in place, innermost first. Unlike `nnx.recursive_map`, it enters lists, tuples and dicts."""
    seen: dict[int, list[Any]] = {}  # Each module, which must outlive its id, and then its replacement.

    def visit(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if type(node) is dict:
            return {key: visit(value) for key, value in node.items()}
        if not isinstance(node, nnx.Pytree):
            return node
        if id(node) not in seen:
            seen[id(node)] = [node]
            vars(node).update(visit(vars(node)))
            seen[id(node)].append(replace(node))
        return seen[id(node)][-1]

    return visit(model)


def _acts_as(layer: Any, kind: type) -> bool:
    """Whether `layer` is a `kind`, and no subclass has changed what it computes."""
    return isinstance(layer, kind) and type(layer).__call__ is kind.__call__


def _function(layer: Layer) -> Layer:
    return layer.func if isinstance(layer, functools.partial) else layer


def _pack(node: Any) -> Any:
    """Packs a binary layer's weights, and makes a sequence of sequences one plain list."""
    if _acts_as(node, BinaryLayer):
        kernel = node.kernel[...]
        return FrozenLayer(node, pack_signs(kernel.astype(node.dtype or kernel.dtype), -2), kernel.shape[-2])
    if _acts_as(node, nnx.Sequential):
        nested = (layer.layers if _acts_as(layer, nnx.Sequential) else [layer] for layer in node.layers)
        layers = itertools.chain.from_iterable(nested)
        node.layers = nnx.List([_as_module(layer) for layer in layers if not _acts_as(layer, nnx.Dropout)])
    return node


def _as_module(layer: Layer) -> Layer:
    """`MaxPool` in place of Flax's usual way to put pooling in a sequence."""
    if isinstance(layer, functools.partial) and layer.func is nnx.max_pool:
        window = layer.keywords["window_shape"]
        return MaxPool(**layer.keywords | {"strides": layer.keywords.get("strides") or (1,) * len(window)})
    return layer


def _fold_sequence(node: Any) -> Any:
    if _acts_as(node, nnx.Sequential):
        remaining, layers = list(node.layers), []
        while remaining:
            folded, remaining = _fold(remaining[0], remaining[1:])
            layers += folded
        node.layers = nnx.List(layers)
    return node


def _make_restorable(node: Any) -> Any:
    return Layers(node) if type(node) is nnx.List else node


def _takes_bits(layer: Layer) -> bool:
    if not isinstance(layer, FrozenLayer):
        return False
    stacked = layer.words.ndim > 2 + len(getattr(layer.layer, "kernel_size", ()))  # By `nnx.vmap`.
    return layer.layer.takes_bits and not stacked


def _foldable(layers: Sequence[Layer]) -> list[Layer]:
    """The leading layers that move pixels, or map each channel's values monotonically."""
    run: list[Layer] = []
    for layer in layers:
        # After flattening, the last axis holds more than channels.
        flattened = any(isinstance(earlier, Flatten) for earlier in run)
        by_channel = _acts_as(layer, MaxPool) or (_acts_as(layer, nnx.BatchNorm) and layer.axis == -1)  # type: ignore[attr-defined]
        if not (
            _function(layer) in (sign, *_RISING_FUNCTIONS)
            or ((by_channel or _acts_as(layer, Flatten)) and not flattened)
        ):
            break
        run.append(layer)
    return run


def _fold(first: Any, rest: list[Any]) -> tuple[list[Layer], list[Layer]]:
    """The layers that replace `first` and those that fold into it, and the layers left after those."""
    if not _takes_bits(first):
        return [first], rest
    run = _foldable(rest)
    consumer = next(filter(_takes_bits, rest[len(run) : len(run) + 1]), None)
    if consumer is None:  # Numbers are needed next, so only an explicit sign ends the run.
        run = list(itertools.takewhile(lambda layer: not isinstance(layer, Flatten), run))
        while run and _function(run[-1]) is not sign:
            run.pop()
        if not run:
            return [first], rest

    def activate(sums: jax.Array) -> jax.Array:
        """The trained layers themselves, on one row of sums, so that the thresholds round exactly as they do."""
        y = first.layer.finish(sums[None], first.layer.weight_dtype)
        for layer in run:
            y = y if isinstance(layer, MaxPool | Flatten) else layer(y)
        return y[0] if consumer is None else y[0].astype(consumer.layer.weight_dtype)

    words = first.words[...]
    channels, terms = words.shape[-1], math.prod(words.shape[:-2]) * first.length
    falling, thresholds = _find_thresholds(lambda sums: is_plus(activate(sums)), channels, terms)
    # Negating a channel's weights negates its sums, which turns `sum <= t` into `sum >= -t`.
    negation = jnp.where(falling[None], used_bits(first.length)[:, None], jnp.uint32(0))
    folded: list[Layer] = [
        FrozenLayer(first.layer, words ^ jnp.broadcast_to(negation, words.shape), first.length, thresholds)
    ]
    for i, layer in enumerate(run):
        if isinstance(layer, MaxPool):
            folded.append(PackedMaxPool(layer, _falls(run[i:], channels)))
        elif isinstance(layer, Flatten):
            folded.append(PackedFlatten(layer, channels))
    if consumer is None:
        folded.append(Unpack(channels, jax.eval_shape(activate, thresholds).dtype))
    return folded, rest[len(run) :]


def _find_thresholds(fires: Callable[[jax.Array], jax.Array], channels: int, terms: int) -> tuple[jax.Array, jax.Array]:
    """For each channel, whether `fires` falls as the sum grows, and the least sum (negated if so) at which it is true.

    A channel that never fires gets `terms + 1`, and one that always does gets `-terms`.
    """
    most = jnp.full(channels, terms, jnp.int32)
    falling = fires(-most) & ~fires(most)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        below, at = bounds
        middle = (below + at + 1) >> 1
        fired = fires(jnp.where(falling, -middle, middle))
        return jnp.where(fired, below, middle), jnp.where(fired, middle, at)

    return falling, lax.fori_loop(0, (2 * terms + 2).bit_length(), halve, (-most - 1, most + 1))[1]


def _falls(layers: Sequence[Layer], channels: int) -> jax.Array:
    """The channels whose order these layers reverse."""
    scales = (layer.scale for layer in layers if isinstance(layer, nnx.BatchNorm) and layer.scale is not None)
    return functools.reduce(jnp.logical_xor, (scale[...] < 0 for scale in scales), jnp.zeros(channels, bool))
