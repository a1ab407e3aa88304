"""What every convolution shares: its arguments, checked and normalised, its patches and its exact value.

Images are `(..., *spatial, channel)` and kernels `(*window, channel // groups, feature)`, with one or two spatial axes.
"""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

type PerAxis = int | Sequence[int] | None
type Padding = str | int | Sequence[int | Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Where a window visits an image. Each tuple has one entry per spatial axis."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # Before and after. Negative values crop.
    dilation: tuple[int, ...]
    input_dilation: tuple[int, ...]
    groups: int

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.size)

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return math.prod(self.window)

    @property
    def output_size(self) -> tuple[int, ...]:
        """The result's spatial shape."""
        axes = zip(self.after_padding().size, _dilated(self.window, self.dilation), self.strides, strict=True)
        return tuple(max(0, (n - span) // stride + 1) for n, span, stride in axes)

    def after_padding(self) -> "Geometry":
        """The same convolution of the image that `pad` gives."""
        size = tuple(
            max(0, n + sum(p)) for n, p in zip(_dilated(self.size, self.input_dilation), self.padding, strict=True)
        )
        return dataclasses.replace(self, size=size, padding=((0, 0),) * self.rank, input_dilation=(1,) * self.rank)

    def planar(self) -> "Geometry":
        """The same convolution with two spatial axes: a sequence becomes an image of one row."""
        if self.rank == 2:
            return self
        return Geometry(
            (1, *self.size),
            (1, *self.window),
            (1, *self.strides),
            ((0, 0), *self.padding),
            (1, *self.dilation),
            (1, *self.input_dilation),
            self.groups,
        )


def geometry(
    x_shape: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
) -> Geometry:
    """Check the shapes and arguments of a convolution, as lax and Flax take them. The kernel sets the rank."""
    x_shape, kernel_shape = tuple(x_shape), tuple(kernel_shape)
    if len(kernel_shape) not in (3, 4) or 0 in kernel_shape[:-2]:
        raise ValueError(
            f"kernel has shape {kernel_shape}; it needs (*window, channel // groups, feature) "
            "with one or two window axes, none empty"
        )
    *window, group_channels, features = kernel_shape
    rank = len(window)
    if len(x_shape) <= rank:
        raise ValueError(f"x has shape {x_shape}; this kernel needs {rank} spatial axes and then a channel axis")
    if not _is_integer(groups) or groups < 1 or features % groups:
        raise ValueError(f"groups is {groups!r}; it needs to be a positive divisor of the kernel's {features} features")
    if x_shape[-1] != group_channels * groups:
        raise ValueError(
            f"x has {x_shape[-1]} channels; a kernel of shape {kernel_shape} with groups={groups} "
            f"needs {group_channels * groups}"
        )
    size = x_shape[-rank - 1 : -1]
    strides = per_axis("strides", strides, rank)
    dilation = per_axis("dilation", dilation, rank)
    input_dilation = per_axis("input_dilation", input_dilation, rank)
    pads = _pads(padding, _dilated(size, input_dilation), _dilated(window, dilation), strides)
    return Geometry(size, tuple(window), strides, pads, dilation, input_dilation, int(groups))


def per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    """One positive integer for each spatial axis. None means 1."""
    given = 1 if value is None else value
    values = tuple(given) if isinstance(given, Sequence) else (given,) * rank
    if len(values) != rank or not all(_is_integer(n) and n > 0 for n in values):
        raise ValueError(f"{name} is {value!r}; it needs a positive integer, or a sequence of {rank}")
    return tuple(map(int, values))


def pad(x: jax.Array, geometry: Geometry, fill: float = 0) -> jax.Array:
    """The image that the window slides over: `fill` stands around it, and between its dilated pixels."""
    spatial = [(*p, d - 1) for p, d in zip(geometry.padding, geometry.input_dilation, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - geometry.rank - 1) + spatial + [(0, 0, 0)])


def tap_views(x: jax.Array, geometry: Geometry, fill: float = 0) -> list[jax.Array]:
    """For each position in the window, in row-major order, the `(..., *output_size, channel)` pixels under it."""
    if 0 in geometry.output_size:
        shape = (*x.shape[: -geometry.rank - 1], *geometry.output_size, x.shape[-1])
        return [jnp.zeros(shape, x.dtype)] * geometry.taps
    x = pad(x, geometry, fill)
    first = x.ndim - geometry.rank - 1
    views = []
    for tap in itertools.product(*map(range, geometry.window)):
        view = x
        axes = zip(tap, geometry.dilation, geometry.strides, geometry.output_size, strict=True)
        for axis, (i, dilation, stride, n) in enumerate(axes, first):
            view = lax.slice_in_dim(view, i * dilation, i * dilation + (n - 1) * stride + 1, stride, axis)
        views.append(view)
    return views


def patches(x: jax.Array, geometry: Geometry, fill: float = 0) -> jax.Array:
    """`(..., *output_size, group, taps * channel // groups)`: the rows to multiply by `kernel_matrices`."""
    groups, group_channels = geometry.groups, x.shape[-1] // geometry.groups
    views = [view.reshape(*view.shape[:-1], groups, group_channels) for view in tap_views(x, geometry, fill)]
    return jnp.concatenate(views, axis=-1)


def kernel_matrices(kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """The kernel as `(group, taps * channel // groups, feature // groups)`."""
    *_, group_channels, features = kernel.shape
    return kernel.reshape(geometry.taps * group_channels, geometry.groups, features // geometry.groups).swapaxes(0, 1)


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    geometry: Geometry,
    *,
    fill: float = 0,
    preferred_element_type: DTypeLike | None = None,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> jax.Array:
    """The ordinary convolution, padded with `fill`. `x` may have any number of leading axes."""
    if fill:
        x, geometry = pad(x, geometry, fill), geometry.after_padding()
    batch, spatial = x.shape[: -geometry.rank - 1], "HW"[: geometry.rank]
    y = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *x.shape[len(batch) :]),
        kernel,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        geometry.groups,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    return y.reshape(*batch, *y.shape[1:])


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _dilated(lengths: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(0, (n - 1) * d + 1) for n, d in zip(lengths, dilation, strict=True))


def _pads(
    padding: Padding, size: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    name = padding.upper() if isinstance(padding, str) else None
    if name in ("SAME", "SAME_LOWER", "VALID"):
        padding = lax.padtype_to_pads(size, spans, strides, name)
    elif name == "CAUSAL" and len(size) == 1:
        padding = [(spans[0] - 1, 0)]
    return explicit_pads(padding, len(size))


def explicit_pads(padding: Padding, rank: int) -> tuple[tuple[int, int], ...]:
    """A `(before, after)` pair for each spatial axis, from padding that is given in numbers."""
    entries: Sequence[Any] = padding if isinstance(padding, Sequence) else (padding,) * rank
    pairs = [tuple(entry) if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(pair) == 2 and all(map(_is_integer, pair)) for pair in pairs):
        raise ValueError(
            f"padding is {padding!r}; it needs 'SAME', 'SAME_LOWER', 'VALID', 'CAUSAL' (one spatial axis only), "
            f"an integer, or {rank} integers or (before, after) pairs"
        )
    return tuple((int(before), int(after)) for before, after in pairs)
