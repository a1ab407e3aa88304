"""Recorded voltages, whatever their format: where the samples lie in which files, and how to get them out."""

import bisect
import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from .._unpack import unpack_4bit
from ._header import FileError, warn
from ._observation import Observation

MAX_CHANNELS = 2**24
MAX_MISSING = 1000  # Missing samples for each recorded one.
VOLTAGE_ORDER = "FTPA"


class Segment(NamedTuple):
    """`stored` samples at byte `offset` of a file. The first has time index `start`; `skip` of them are repeats."""

    path: Path
    offset: int
    start: int
    stored: int
    skip: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.stored


@dataclass(frozen=True)
class Layout:
    """How samples are stored.

    Attributes:
        order: the axes, slowest first: F (channel), T (time), P (pol) and A (antenna).
        bits: of a real or imaginary part, which is in two's complement.
        real: whether samples have no imaginary part.
        centred: whether zero frequency in the samples is the middle of a channel, rather than its edge.
    """

    order: str
    bits: int = 8
    real: bool = False
    centred: bool = True

    @property
    def sample_bytes(self) -> int:
        return self.bits * (1 if self.real else 2) // 8

    def shape(self, channels: int, samples: int, pols: int, antennas: int) -> tuple[int, ...]:
        sizes = dict(zip(VOLTAGE_ORDER, (channels, samples, pols, antennas), strict=True))
        return *(sizes[axis] for axis in self.order), self.sample_bytes

    def index(self, channels: slice, times: slice) -> tuple[slice, ...]:
        return tuple({"F": channels, "T": times}.get(axis, slice(None)) for axis in self.order)

    def decode[Array: (NDArray[np.int8], jax.Array)](self, stored: Array) -> Array:
        """Stored bytes as voltages `(channel, time, pol, antenna[,2])`, on the host or the device that has them."""
        ordered = stored.transpose(*map(self.order.index, VOLTAGE_ORDER), 4)
        if self.bits == 8:
            return ordered[..., 0] if self.real else ordered
        unpacked = unpack_4bit(ordered[..., 0])
        return np.asarray(unpacked) if isinstance(stored, np.ndarray) else unpacked


@dataclass(frozen=True, eq=False)
class Recording:
    """The files of one recording. It holds no file open: each read maps what it needs, and lets it go again.

    Attributes:
        observation: the band, times and sizes.
        header: the keywords of the first header, as text.
    """

    observation: Observation
    layout: Layout
    segments: tuple[Segment, ...]
    header: dict[str, str]

    def __post_init__(self) -> None:
        missing, samples = self.missing, self.observation.samples
        if missing > MAX_MISSING * (samples - missing):
            cause = f"its counters leave a gap of {missing} samples among {samples - missing} recorded ones"
            raise FileError(self.paths[0], f"{cause}; they are corrupt, or these are separate recordings")
        if missing:
            warn(self.paths[0], f"{missing} of {samples} samples are missing, and are counted as such")

    def __repr__(self) -> str:
        o = self.observation
        return (
            f"<Recording {self.paths[0]}: {o.channels} channels, {o.samples} samples, {o.pols} x {o.antennas} inputs>"
        )

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(segment.path for segment in self.segments))

    @property
    def missing(self) -> int:
        """The number of samples that were lost between recorded ones."""
        return self.observation.samples - sum(segment.stored - segment.skip for segment in self.segments)

    def read(self, start: int = 0, stop: int | None = None, *, channels: slice = slice(None)) -> NDArray[np.int8]:
        """Samples `start` to `stop` as int8 `(channel, time, pol, antenna[,2])`. Missing ones are 0."""
        span = range(self.observation.samples)[start:stop]
        return np.array(self.layout.decode(self.stored(span, len(span), channels)), order="C")

    def valid(self, start: int = 0, stop: int | None = None) -> NDArray[np.bool_]:
        """Which of the samples `start` to `stop` were recorded: bool `(time, 1, 1)`."""
        span = range(self.observation.samples)[start:stop]
        valid = np.zeros((len(span), 1, 1), bool)
        for _, _, wanted in self._pieces(span):
            valid[wanted] = True
        return valid

    def stored_shape(self, samples: int, channels: slice) -> tuple[int, ...]:
        o = self.observation
        return self.layout.shape(len(range(o.channels)[channels]), samples, o.pols, o.antennas)

    def stored(self, span: range, length: int, channels: slice) -> NDArray[np.int8]:
        """The bytes of a span of time in the file's own order, with zeros where it has none and up to `length`.

        Where one segment has them all, this is a view of the file.
        """
        out = np.zeros(self.stored_shape(length, channels), np.int8)  # Its pages cost nothing until they are used.
        for segment, held, wanted in self._pieces(span):
            piece = self._map(segment)[self.layout.index(channels, held)]
            if piece.shape == out.shape:
                return piece
            out[self.layout.index(slice(None), wanted)] = piece
        return out

    def _pieces(self, span: range) -> Iterator[tuple[Segment, slice, slice]]:
        """The segments that meet a span, each with the common samples as it counts them and as the span does."""
        for index in range(bisect.bisect(self.segments, span.start, key=lambda s: s.stop), len(self.segments)):
            segment = self.segments[index]
            start, stop = max(span.start, segment.start + segment.skip), min(span.stop, segment.stop)
            if start >= span.stop:
                return
            held = slice(start - segment.start, stop - segment.start)
            yield segment, held, slice(start - span.start, stop - span.start)

    def _map(self, segment: Segment) -> NDArray[np.int8]:
        shape = self.stored_shape(segment.stored, slice(None))
        lead = segment.offset % mmap.ALLOCATIONGRANULARITY
        with segment.path.open("rb") as file:
            try:
                size, offset = lead + math.prod(shape), segment.offset - lead
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
            except ValueError:
                raise FileError(segment.path, "it has become shorter since it was opened") from None
        return np.frombuffer(mapped, np.int8, offset=lead).reshape(shape)
