"""Layers of binary networks, for training. They keep real weights and use their signs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .. import _convolution as convolution
from .._batch import with_rank
from .._binary_conv import binary_conv, check_pad_value, xnor_conv
from .._binary_matmul import binary_matmul, xnor_matmul
from .._operation import Implementation
from .._signs import Surrogate, sign, signed_numbers, slope_of


class BinaryLayer(nnx.Module):
    """What `BinaryLinear` and `BinaryConv` add to the Flax layer that follows this class among their bases."""

    kernel: nnx.Param[jax.Array]
    bias: nnx.Param[jax.Array] | None
    in_features: int
    dtype: Any
    param_dtype: Any
    precision: Any
    promote_dtype: Any
    preferred_element_type: Any

    def __init__(
        self,
        *args: Any,
        use_scale: bool = False,
        binarize_input: bool = True,
        surrogate: Surrogate = "clipped",
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        slope_of(surrogate)
        self.binarize_input, self.surrogate, self.implementation = binarize_input, surrogate, implementation
        magnitudes = jnp.abs(self.kernel[...]).mean(range(self.kernel.ndim - 1))
        self.scale = nnx.Param(magnitudes) if use_scale else nnx.data(None)

    @property
    def takes_bits(self) -> bool:
        """Whether both operands are signs, and so can be packed."""
        return self.binarize_input

    @property
    def weight_dtype(self) -> Any:
        return self.dtype or self.param_dtype

    @property
    def real_product(self) -> dict[str, Any]:
        """The options of a product in floats. TF32 would change signs further on, so it is not the default."""
        return {"precision": self.precision or "highest", "preferred_element_type": self.preferred_element_type}

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return self.apply(inputs, self.kernel[...], out_sharding)

    def apply(self, inputs: jax.Array, kernel: jax.Array, out_sharding: Any) -> jax.Array:
        self.check_features(inputs)
        if self.binarize_input:  # Only the signs of the inputs count, so their dtype is not the result's.
            inputs, kernel = self.promote_dtype((signed_numbers("inputs", inputs), kernel), dtype=self.weight_dtype)
        else:
            inputs, kernel = self.promote_dtype((inputs, kernel), dtype=self.dtype)
        return self.finish(self.sums(inputs, kernel), kernel.dtype, out_sharding)

    def check_features(self, inputs: jax.Array) -> None:
        if jnp.shape(inputs)[-1:] != (self.in_features,):
            raise ValueError(f"inputs has shape {jnp.shape(inputs)}, but needs {self.in_features} features")

    def finish(self, sums: jax.Array, dtype: Any, out_sharding: Any = None) -> jax.Array:
        """Scales the sums and adds the bias."""
        y = sums.astype(self.preferred_element_type or dtype)
        for combine, parameter in ((jnp.multiply, self.scale), (jnp.add, self.bias)):
            if parameter is not None:
                y = combine(y, with_rank(parameter[...].astype(y.dtype), y.ndim))
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    def sums(self, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        """The products with the kernel's signs, before scale and bias."""
        raise NotImplementedError

    def packed_sums(self, inputs: jax.Array, kernel: jax.Array, thresholds: jax.Array | None) -> jax.Array:
        """The same for packed operands, compared with the thresholds if there are any."""
        raise NotImplementedError


class BinaryLinear(BinaryLayer, nnx.Linear):
    """`scale * (sign(inputs) @ sign(kernel)) + bias`. It takes the arguments of `nnx.Linear`, and these.

    Args:
        use_scale: Whether to learn a scale for each output feature. It starts as the mean magnitude of its weights.
        binarize_input: False keeps the inputs real, as a first layer needs: pixels are never negative.
        surrogate: The derivative of the signs, as in `jaxdsp.sign`.
        implementation: As in `jaxdsp.binary_matmul`.
    """

    def sums(self, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        if not self.binarize_input:
            along = (((inputs.ndim - 1,), (0,)), ((), ()))
            return self.dot_general(inputs, sign(kernel, surrogate=self.surrogate), along, **self.real_product)
        y = binary_matmul(
            _as_rows(inputs),
            kernel,
            surrogate=self.surrogate,
            precision=self.precision,
            implementation=self.implementation,
        )
        return y.reshape(*inputs.shape[:-1], self.out_features)

    def packed_sums(self, inputs: jax.Array, kernel: jax.Array, thresholds: jax.Array | None) -> jax.Array:
        y = xnor_matmul(
            _as_rows(inputs), kernel, length=self.in_features, thresholds=thresholds, implementation=self.implementation
        )
        return y.reshape(*inputs.shape[:-1], y.shape[-1])


class BinaryConv(BinaryLayer, nnx.Conv):
    """`BinaryLinear` as a convolution over one or two axes. It takes the arguments of `nnx.Conv` too, and `pad_value`.

    Args:
        pad_value: What stands around the input's signs: 0, +1 or -1.

    Weights under the zeros of a `mask` count as 0. One bit cannot hold that, so such a layer computes in floats.
    """

    def __init__(self, *args: Any, pad_value: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pad_value = check_pad_value(pad_value)
        if len(self.kernel_size) not in (1, 2):
            raise ValueError(f"kernel_size is {self.kernel_size}, but needs one or two axes")
        if self.mask is not None and self.mask.shape != self.kernel_shape:
            raise ValueError(f"mask has shape {self.mask.shape}, but needs the kernel's, {self.kernel_shape}")
        if self.conv_general_dilated is not lax.conv_general_dilated:
            raise ValueError("conv_general_dilated was given, but BinaryConv has a convolution of its own")

    @property
    def takes_bits(self) -> bool:
        return self.binarize_input and self.mask is None

    def sums(self, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        x, window = self._window(inputs)
        if self.takes_bits:
            names = "pad_value", "surrogate", "precision", "implementation"
            return binary_conv(x, kernel, **window, **{name: getattr(self, name) for name in names})
        x = sign(x, surrogate=self.surrogate) if self.binarize_input else x
        signs = sign(kernel, surrogate=self.surrogate)
        if self.mask is not None:
            signs *= jnp.asarray(self.mask, signs.dtype)
        geometry = convolution.geometry(x.shape, kernel.shape, **window)
        return convolution.convolve(x, signs, geometry, fill=self.pad_value, **self.real_product)

    def packed_sums(self, inputs: jax.Array, kernel: jax.Array, thresholds: jax.Array | None) -> jax.Array:
        x, window = self._window(inputs)
        window |= {"pad_value": self.pad_value, "implementation": self.implementation}
        return xnor_conv(x, kernel, channels=self.in_features, thresholds=thresholds, **window)

    def _window(self, x: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        """The input and the keywords that place the kernel. Padding that copies pixels is done here."""
        rank, padding = len(self.kernel_size), self.padding
        dilation = convolution.per_axis("kernel_dilation", self.kernel_dilation, rank)
        if padding in ("CIRCULAR", "REFLECT"):
            reaches = [(n - 1) * d for n, d in zip(self.kernel_size, dilation, strict=True)]
            pads = [(0, 0)] * (x.ndim - rank - 1) + [(n // 2, n - n // 2) for n in reaches] + [(0, 0)]
            x, padding = jnp.pad(x, pads, "wrap" if padding == "CIRCULAR" else "reflect"), "VALID"
        return x, {
            "strides": self.strides,
            "padding": padding,
            "dilation": dilation,
            "input_dilation": self.input_dilation,
            "groups": self.feature_group_count,
        }


class MaxPool(nnx.Module):
    """`nnx.max_pool` as a layer, which `freeze` can run on packed signs. The strides default to the window."""

    def __init__(
        self, window_shape: Sequence[int], strides: convolution.PerAxis = None, padding: Any = "VALID"
    ) -> None:
        if not isinstance(window_shape, Sequence):
            raise TypeError(f"window_shape is {window_shape!r}, but needs a size for each spatial axis, such as (2, 2)")
        rank = len(window_shape)
        self.window_shape = convolution.per_axis("window_shape", window_shape, rank)
        self.strides = convolution.per_axis("strides", window_shape if strides is None else strides, rank)
        self.padding = padding if isinstance(padding, str) else convolution.explicit_pads(padding, rank)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return nnx.max_pool(inputs, self.window_shape, self.strides, self.padding)


class Flatten(nnx.Module):
    """Merges the last `axes` axes: by default an image's rows, columns and channels."""

    def __init__(self, axes: int = 3) -> None:
        if axes < 1:
            raise ValueError(f"axes is {axes}, but needs to be 1 or more")
        self.axes = axes

    def __call__(self, inputs: jax.Array) -> jax.Array:
        if inputs.ndim < self.axes:
            raise ValueError(f"inputs has shape {inputs.shape}, but needs at least {self.axes} axes")
        return lax.collapse(inputs, inputs.ndim - self.axes)


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
