"""Flax NNX layers on top of jaxdsp's operations."""

try:
    import flax.nnx as _nnx  # noqa: F401
except ImportError as error:
    raise ImportError('jaxdsp.nn needs the flax extra: pip install ".[flax]"') from error

from ._binary_layers import BinaryConv, BinaryLinear, Flatten, MaxPool
from ._clipping import clip_weights
from ._freeze import freeze

__all__ = [
    "BinaryConv",
    "BinaryLinear",
    "Flatten",
    "MaxPool",
    "clip_weights",
    "freeze",
]
