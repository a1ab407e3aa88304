"""A recording as voltages on the device, with reading and transfer running ahead of the computation."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from .. import _checks
from .._channelize import channelize, filter_taps
from ._header import FileError
from ._observation import Observation
from ._recording import MAX_CHANNELS, Layout, Recording

READERS = 12  # One thread copies far more slowly than a GPU's link carries.
AHEAD_BYTES = 2**30


class Chunk(NamedTuple):
    """Voltages `(channel, time, pol, antenna[,2])` on the device, and on the host which times are valid.

    `valid` is bool `(time, 1, 1)`. Voltages are zero where it is false.
    """

    voltages: jax.Array
    valid: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Stream:
    """Some channels of a recording, on their way to one or more devices.

    Attributes:
        channels: which of the recorded channels to read.
        fine_channels: if given, a filter bank of `taps` taps splits each channel into so many, of complex64.
        sharding: how channels, the first axis of the voltages, lie on devices. A process reads only its own.
        progress: called with the share of the stream that has been handed on.
    """

    recording: Recording
    channels: slice = field(default_factory=lambda: slice(None))
    fine_channels: int | None = None
    taps: int = 8
    sharding: NamedSharding | None = None
    progress: Callable[[float], None] | None = None

    def __post_init__(self) -> None:
        recorded, path = self.recording.observation, self.recording.paths[0]
        ends = (self.channels.start or 0, self.channels.stop or 0)
        if self.channels.step not in (None, 1) or not self._channels or max(map(abs, ends)) > recorded.channels:
            span = f"{self.channels.start or 0}:{self.channels.stop or ''}"
            raise FileError(path, f"it has channels 0:{recorded.channels}, and {span} is no stretch of them")
        if self.sharding is not None and any(self.sharding.spec[1:]):
            raise ValueError(f"sharding is {self.sharding.spec}, but can only split the first axis, of channels")
        if self.fine_channels is None:
            if self.recording.layout.real:
                raise FileError(
                    path, "its samples are real, and need --fine-channels (fine_channels=) to become voltages"
                )
        elif _checks.integer("fine_channels", self.fine_channels) * len(self._channels) > MAX_CHANNELS:
            raise ValueError(f"fine_channels is {self.fine_channels}, but can make at most {MAX_CHANNELS} channels")
        elif recorded.samples < (needed := _checks.integer("taps", self.taps) * self._frame):
            raise FileError(path, f"it has {recorded.samples} samples, but the filter bank needs {needed}")

    @functools.cached_property
    def observation(self) -> Observation:
        """The description of the voltages that come out."""
        o = self.recording.observation.select(self.channels)
        if self.fine_channels is None:
            return o
        width, spacing = o.channel_width / self.fine_channels, o.sample_time * self._frame
        zero = self.fine_channels // 2 if self.recording.layout.centred else self.fine_channels / 2
        lag = np.timedelta64(round((self.taps - 1) / 2 * spacing * 1e9), "ns")
        return replace(
            o,
            frequencies=(o.frequencies[:, None] + (np.arange(self.fine_channels) - zero) * width).ravel(),
            channel_width=width,
            sample_time=spacing,
            samples=o.samples // self._frame - self._history,
            start=None if o.start is None else o.start + lag,
        )

    @property
    def device(self) -> jax.Device:
        """One of this process's devices that the voltages go to."""
        return next(iter(self._placement.addressable_devices))

    def chunks(self, samples: int) -> Iterator[Chunk]:
        """The whole stream, so many samples at a time. The last chunk may be shorter."""
        whole = range(self.observation.samples)
        return self.read(whole[start : start + samples] for start in whole[:: _checks.integer("samples", samples)])

    def read(self, spans: Iterable[range], length: int | None = None) -> Iterator[Chunk]:
        """A chunk for each span of time. With `length`, all are padded to it with invalid samples."""
        pending: collections.deque[tuple[range, Future]] = collections.deque()
        threads = 1 if self.device.platform == "cpu" else READERS
        with ThreadPoolExecutor(threads) as readers:
            for span in spans:
                samples = length or len(span)
                pending.append((span, readers.submit(self._load, span, samples)))
                size = math.prod(self.recording.stored_shape(samples * self._frame, self.channels))
                if len(pending) > min(threads, max(1, AHEAD_BYTES // size)):
                    yield from self._hand_on(*pending.popleft())
            while pending:
                yield from self._hand_on(*pending.popleft())

    def _hand_on(self, span: range, loading: Future) -> Iterator[Chunk]:
        stored, valid = loading.result()
        layout = self.recording.layout
        voltages = _split(stored, self._weights, valid, layout) if self.fine_channels else _decode(stored, layout)
        yield Chunk(voltages, valid)
        if self.progress:
            self.progress(span.stop / self.observation.samples)

    @property
    def _channels(self) -> range:
        return range(self.recording.observation.channels)[self.channels]

    @property
    def _frame(self) -> int:
        """Recorded samples for each that comes out."""
        return (self.fine_channels or 1) * (2 if self.recording.layout.real else 1)

    @property
    def _history(self) -> int:
        """Further frames that a sample draws on."""
        return self.taps - 1 if self.fine_channels else 0

    @functools.cached_property
    def _placement(self) -> Sharding:
        """The sharding of bytes in the file's order."""
        if self.sharding is None:
            return jnp.zeros(()).sharding
        before = [None] * self.recording.layout.order.index("F")
        return NamedSharding(self.sharding.mesh, PartitionSpec(*before, *self.sharding.spec[:1]))

    def _load(self, span: range, length: int) -> tuple[jax.Array, NDArray[np.bool_]]:
        recording, frame, history = self.recording, self._frame, self._history
        recorded, samples = range(span.start * frame, (span.stop + history) * frame), (length + history) * frame

        def shard(index: Any) -> NDArray[np.int8]:
            own = self._channels[index[recording.layout.order.index("F")]]
            return recording.stored(recorded, samples, slice(own.start, own.stop))

        stored = jax.make_array_from_callback(recording.stored_shape(samples, self.channels), self._placement, shard)
        present = recording.valid(recorded.start, recorded.stop)
        if self.fine_channels:
            frames = present.reshape(-1, frame).all(1)
            present = np.lib.stride_tricks.sliding_window_view(frames, self.taps).all(1)[:, None, None]
        return stored.block_until_ready(), np.pad(present, [(0, length - len(span)), (0, 0), (0, 0)])

    @functools.cached_property
    def _weights(self) -> jax.Array:
        return jnp.asarray(filter_taps(self.taps, self._frame))


@functools.partial(jax.jit, static_argnames="layout")
def _decode(stored: jax.Array, layout: Layout) -> jax.Array:
    return layout.decode(stored)


@functools.partial(jax.jit, static_argnames="layout")
def _split(stored: jax.Array, taps: jax.Array, valid: jax.Array, layout: Layout) -> jax.Array:
    voltages, _ = channelize(layout.decode(stored), taps, real=layout.real)
    if not layout.centred and not layout.real:
        voltages = jnp.fft.ifftshift(voltages, axes=1)
    return jnp.where(valid[None], jax.lax.collapse(voltages, 0, 2), 0)
