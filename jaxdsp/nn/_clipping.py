"""Weight clipping, which keeps the real weights of binary layers where their surrogate gradient is not zero."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ._binary_layers import BinaryLayer


def clip_weights(model: nnx.Module | None = None, *, limit: float = 1.0) -> optax.GradientTransformation:
    """Shortens updates so that weights stay within `-limit` and `limit`. It goes last in `optax.chain`.

    Args:
        model: Only the kernels of its binary layers are clipped. With no model, every parameter is, and
            `optax.masked` can choose among them.
    """
    if not limit > 0:
        raise ValueError(f"limit is {limit}, but needs to be positive")
    kernels = None
    if model is not None:
        kernels = {
            _names((*path, "kernel")) for path, layer in nnx.iter_modules(model) if isinstance(layer, BinaryLayer)
        }
        if not kernels:
            raise ValueError("model has no BinaryLinear or BinaryConv, so there is nothing to clip")

    def clip(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("params is None, but clip_weights needs the parameters")
        missing = set(kernels or ())

        def clip_leaf(path: tuple, update: jax.Array, weights: jax.Array) -> jax.Array:
            names = _names(jax.tree_util.keystr((key,), simple=True) for key in path)
            if kernels is not None and kernels.isdisjoint({names, names[:-1]}):  # A Variable adds one key, `value`.
                return update
            missing.difference_update({names, names[:-1]})
            return jnp.clip(update, (-limit - weights).astype(update.dtype), (limit - weights).astype(update.dtype))

        clipped = jax.tree.map_with_path(clip_leaf, updates, params)
        if kernels and missing == kernels:
            raise ValueError("params has none of the model's binary kernels. Pass the model that is being optimised")
        return clipped

    return optax.stateless(clip)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(map(str, path))
