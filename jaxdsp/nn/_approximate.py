"""Flax layers with an approximate multiplier, and switching an existing model to one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import attention
from jax import lax

from .._approx import Scales, check_multiplier
from .._approx_products import Multiplier
from .._operation import Implementation
from . import _drop_ins as drop_ins
from ._binary_layers import BinaryLayer


class ApproxLinear(nnx.Linear):
    """`nnx.Linear`, with its arguments and parameters, whose products are those of `approx_matmul(inputs, kernel)`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        multiplier: Multiplier,
        scales: Scales = None,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        product = drop_ins.dot_general(multiplier, scales=scales, implementation=implementation)
        super().__init__(in_features, out_features, dot_general=product, **options)


class ApproxConv(nnx.Conv):
    """`nnx.Conv`, with its arguments and parameters, whose products are those of `approx_conv(inputs, kernel)`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        multiplier: Multiplier,
        scales: Scales = None,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        product = drop_ins.conv_general_dilated(multiplier, scales=scales, implementation=implementation)
        super().__init__(in_features, out_features, kernel_size, strides, conv_general_dilated=product, **options)


# For each kind of layer: the attribute through which it multiplies, the exact function, and its replacement.
_HOOKS: dict[type, tuple[str, Any, type[drop_ins.DropIn]]] = {
    nnx.Linear: ("dot_general", lax.dot_general, drop_ins.DotGeneral),
    nnx.LinearGeneral: ("dot_general", lax.dot_general, drop_ins.DotGeneral),
    nnx.Conv: ("conv_general_dilated", lax.conv_general_dilated, drop_ins.ConvGeneralDilated),
    nnx.Einsum: ("einsum_op", jnp.einsum, drop_ins.Einsum),
    nnx.MultiHeadAttention: ("attention_fn", attention.dot_product_attention, drop_ins.Attention),
}
_WITHOUT_HOOK = (nnx.ConvTranspose, nnx.LoRA, BinaryLayer)


def approximate[Model: nnx.Module](
    model: Model,
    multiplier: Multiplier | None,
    *,
    where: nnx.filterlib.Filter = ...,
    scales: Scales = None,
    implementation: Implementation | None = None,
) -> Model:
    """Switches the layers of `model` to `multiplier`, in place, and returns it. Its weights stay as they are.

    It switches `Linear`, `LinearGeneral`, `Conv`, `Einsum` and all six products of `MultiHeadAttention`. If a chosen
    layer multiplies in a way that cannot be switched, it raises `ValueError` and changes nothing.

    Args:
        multiplier: None switches back to exact products.
        where: An NNX filter that chooses layers: a type, `nnx.PathContains(name)`, or a function of a layer's path and
            the layer.
        scales: Fixed quantiser steps for the chosen layers' weights and inputs, as in `approx_matmul`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; it needs an nnx.Module")
    if multiplier is not None:
        check_multiplier(multiplier)
    is_chosen, layers = nnx.filterlib.to_predicate(where), []
    for path, layer in nnx.iter_modules(model):
        if multiplier is None and isinstance(layer, _WITHOUT_HOOK):
            continue  # It cannot have been switched.
        if isinstance(layer, (*_HOOKS, *_WITHOUT_HOOK)) and is_chosen(path, layer):
            layers.append((path, layer))
            if isinstance(layer, nnx.MultiHeadAttention):
                layers += [((*path, name), getattr(layer, name)) for name in ("query", "key", "value", "out")]
    if not layers:
        raise ValueError(f"where={where!r} chooses no layer of the model that multiplies; it needs at least one")
    changes = [(layer, *_switch(path, layer, multiplier, scales, implementation)) for path, layer in layers]
    for layer, attribute, function in changes:
        setattr(layer, attribute, function)
    return model


def _switch(
    path: tuple, layer: nnx.Module, multiplier: Multiplier | None, scales: Scales, implementation: Implementation | None
) -> tuple[str, Any]:
    """The attribute of `layer` to set, and its new value."""
    refusal = ValueError(
        f"the {type(layer).__name__} at {path} multiplies in a way of its own, which cannot be switched; "
        "leave it out with where="
    )
    if isinstance(layer, _WITHOUT_HOOK) or getattr(layer, "dot_general_cls", None):
        raise refusal
    attribute, exact, drop_in = next(hook for kind, hook in _HOOKS.items() if isinstance(layer, kind))
    current, keywords = getattr(layer, attribute), {}
    if isinstance(current, functools.partial) and "rope" in current.keywords:
        keywords, exact = current.keywords, attention.dot_product_attention_with_rope
        current = current.func
    if not (current is None or current is exact or isinstance(current, drop_in)):
        raise refusal
    scales = None if drop_in is drop_ins.Attention else scales
    function: Any = exact if multiplier is None else drop_in(multiplier, scales, implementation)
    return attribute, functools.partial(function, **keywords) if keywords else function
