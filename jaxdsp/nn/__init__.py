"""Flax NNX layers on top of jaxdsp's operations."""

try:
    import flax.nnx as _nnx  # noqa: F401
except ImportError as error:
    raise ImportError('jaxdsp.nn needs the flax extra: pip install ".[flax]"') from error

from ._approximate import ApproxConv, ApproxLinear, approximate
from ._binary_layers import BinaryConv, BinaryLinear, Flatten, MaxPool
from ._clipping import clip_weights
from ._drop_ins import attention_fn, conv_general_dilated, dot_general, einsum
from ._freeze import freeze

__all__ = [
    "ApproxConv",
    "ApproxLinear",
    "BinaryConv",
    "BinaryLinear",
    "Flatten",
    "MaxPool",
    "approximate",
    "attention_fn",
    "clip_weights",
    "conv_general_dilated",
    "dot_general",
    "einsum",
    "freeze",
]
