"""Layers of a frozen binary network. Between them, uint32 arrays are signs packed along the last axis."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from .._batch import with_rank
from .._signs import pack_bits, pack_signs, signed_numbers, unpack_signs
from ._binary_layers import BinaryLayer, Flatten, MaxPool


class Frozen(nnx.Variable[jax.Array]):
    """Packed weights, thresholds and masks, which no optimiser touches."""


class Layers(nnx.Module):
    """A frozen model's `nnx.List`. Orbax cannot restore the original, whose keys mix numbers and names."""

    def __init__(self, layers: nnx.List) -> None:
        self.count = len(layers)
        for i, layer in enumerate(layers):
            holds_data = any(map(nnx.is_data, jax.tree.leaves(layer, nnx.is_data)))  # A tuple of modules, say.
            setattr(self, f"layer_{i}", nnx.data(layer) if holds_data else layer)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, f"layer_{i}") for i in range(self.count))

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]


class FrozenLayer(nnx.Module):
    """A binary layer with packed weights. If it takes signs, it takes them as numbers or packed.

    Attributes:
        layer: The settings of the trained layer, and its scale and bias unless they are in the thresholds.
        words: The weights' signs, packed along the input features.
        thresholds: If not None, the output is packed, with bits set where the integer sums reach these.
    """

    def __init__(self, layer: BinaryLayer, words: jax.Array, length: int, thresholds: jax.Array | None = None) -> None:
        self.layer, self.words, self.length = nnx.clone(layer), Frozen(words), length
        self.thresholds = nnx.data(None) if thresholds is None else Frozen(thresholds)
        for name in ("kernel",) if thresholds is None else ("kernel", "scale", "bias"):
            setattr(self.layer, name, nnx.data(None))

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        layer, dtype = self.layer, self.layer.weight_dtype
        if not layer.takes_bits:
            return layer.apply(inputs, unpack_signs(self.words[...], self.length, -2, dtype), out_sharding)
        if inputs.dtype != jnp.uint32:
            layer.check_features(inputs)
            inputs = pack_signs(signed_numbers("inputs", inputs).astype(dtype))
        if self.thresholds is None:
            return layer.finish(layer.packed_sums(inputs, self.words[...], None), dtype, out_sharding)
        return layer.packed_sums(inputs, self.words[...], self.thresholds[...])


class PackedMaxPool(nnx.Module):
    """Max pooling ahead of a threshold, done on the bits behind it: OR, or AND on channels that are `falling`."""

    def __init__(self, pool: MaxPool, falling: jax.Array) -> None:
        self.pool, self.falling = pool, Frozen(pack_bits(falling))

    def __call__(self, words: jax.Array) -> jax.Array:
        falling, pool = with_rank(self.falling[...], words.ndim), self.pool
        pooled = nnx.pool(words ^ falling, np.uint32(0), lax.bitwise_or, pool.window_shape, pool.strides, pool.padding)
        return pooled ^ falling


class PackedFlatten(nnx.Module):
    """`Flatten`, which also closes the gaps that spare bits leave between pixels."""

    def __init__(self, flatten: Flatten, channels: int) -> None:
        self.flatten, self.channels = flatten, channels

    def __call__(self, words: jax.Array) -> jax.Array:
        if self.channels % 32 == 0:
            return self.flatten(words)
        return pack_signs(self.flatten(unpack_signs(words, self.channels, dtype=jnp.int8)))


class Unpack(nnx.Module):
    """Gives signs to a layer that needs numbers."""

    def __init__(self, channels: int, dtype: Any) -> None:
        self.channels, self.dtype = channels, dtype

    def __call__(self, words: jax.Array) -> jax.Array:
        return unpack_signs(words, self.channels, dtype=self.dtype)
