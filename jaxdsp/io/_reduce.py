"""Whole streams to visibilities and to detected beams, in memory that does not grow with their length."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from .. import _checks
from .._accumulate import accumulate
from .._beamform import beamform_power
from .._correlate import correlate
from .._steering import SPEED_OF_LIGHT, steering_weights
from ..ffi import ceil_div
from ._antennas import Antennas, Site
from ._header import FileError, Header, warn
from ._observation import Integrations
from ._sky import Direction, Equatorial, unit_vectors
from ._stream import Stream

CHUNK_BYTES = {"cpu": 2**22, "gpu": 2**26}
MAX_CHUNK_BYTES = 2**30
COPIES = 8  # Of a chunk and of its result, in all stages together.
SKY_RADIANS_PER_SECOND = 7.3e-5
MAX_DRIFT_RADIANS = 0.1
MAX_DELAY_SAMPLES = 0.25  # The longest baseline then keeps 90% of its signal.


def correlate_stream(stream: Stream, integrate: int) -> Iterator[Integrations]:
    """Batches of visibilities, each summed over `integrate` samples. The last integration may be shorter."""
    o = stream.observation
    inputs = o.pols * o.antennas
    # A chunk should outweigh the sums that it is added to.
    cuts = _Cuts(stream, integrate, result_bytes=8 * o.channels * inputs**2, least=32 * inputs)
    if cuts.split:
        sums = cuts.reduce(lambda total, voltages, _: accumulate(total, voltages), _rounded)
    else:
        sums = cuts.reduce(lambda _, voltages, __: correlate(voltages, integrate=cuts.integrate))
    return (Integrations(matrices[:, : len(counts)].swapaxes(0, 1), counts) for matrices, counts in sums)


@jax.jit
def _rounded(total: Any) -> jax.Array:
    return total.visibilities[:, None]


def beamform_stream(
    stream: Stream,
    antennas: Antennas,
    directions: Sequence[Direction],
    integrate: int,
    *,
    site: Site | None = None,
    dut1: float | None = None,
) -> Iterator[NDArray[np.float32]]:
    """Stretches of power `(channel, beam, time)`: the mean over the valid samples of each integration, or else 0.

    Equatorial directions need `site`, and are tracked. `dut1` is UT1 - UTC in seconds; by default the header's
    DUT1, or else 0, with a warning if the array can resolve the difference.
    """
    o = stream.observation
    antennas.require(o)
    tracking = any(isinstance(direction, Equatorial) for direction in directions)
    wavelengths = np.linalg.norm(np.ptp(antennas.positions, axis=0)) * abs(o.frequencies).max() / SPEED_OF_LIGHT
    fringe_rate = 2 * np.pi * wavelengths * SKY_RADIANS_PER_SECOND * tracking
    drift, dut1 = fringe_rate * o.sample_time, _recorded_dut1(stream, fringe_rate) if dut1 is None else dut1
    most = max(1, int(MAX_DRIFT_RADIANS / drift)) if drift else None
    cuts = _Cuts(stream, integrate, result_bytes=4 * o.channels * len(directions), least=256, most=most)
    placement = stream.sharding and NamedSharding(stream.sharding.mesh, PartitionSpec(*stream.sharding.spec[:1]))

    def steer(seconds: float) -> jax.Array:
        vectors = unit_vectors(directions, o, seconds, site, dut1)
        delays, gains = antennas.delays[: o.pols], 1.0 - antennas.flagged
        weights = steering_weights(antennas.positions, vectors, o.frequencies, delays=delays, gains=gains)
        return jax.device_put((weights if o.channel_width > 0 else weights.conj()).astype(jnp.complex64), placement)

    _check_geometry(stream, antennas, directions, unit_vectors(directions, o, 0.0, site, dut1))
    first = steer(0.0)

    def add(total: jax.Array | None, voltages: jax.Array, span: range) -> jax.Array:
        weights = steer((span.start + span.stop) / 2 * o.sample_time) if drift else first
        power = beamform_power(voltages, weights, integrate=min(cuts.integrate, cuts.length))
        return power if total is None else total + power

    return (power[..., : len(counts)] / np.maximum(counts, 1).astype(np.float32) for power, counts in cuts.reduce(add))


def _recorded_dut1(stream: Stream, fringe_rate: float) -> float:
    header = Header(stream.recording.paths[0], stream.recording.header)
    if "DUT1" not in header and fringe_rate > MAX_DRIFT_RADIANS:  # UT1 - UTC stays within a second.
        warn(header.path, f"it has no DUT1, so phases may be off by up to {fringe_rate:.2g} radians; give --dut1")
    return header.number("DUT1", 0) if fringe_rate else 0


def _check_geometry(stream: Stream, antennas: Antennas, directions: Sequence[Direction], vectors: NDArray) -> None:
    """Warns of beams that cannot show what was meant."""
    o, path = stream.observation, stream.recording.paths[0]
    if antennas.flagged.all():
        raise ValueError("every antenna is flagged, but a beam needs at least one")
    for direction, vector in zip(directions, vectors, strict=True):
        if vector[2] < 0:
            warn(path, f"{direction} is below the horizon at its start")
    lags = antennas.delays[: o.pols] - (vectors @ antennas.positions.T)[:, None] / SPEED_OF_LIGHT
    spread = np.ptp(lags[..., ~antennas.flagged], axis=-1).max() * abs(o.channel_width)
    if spread > MAX_DELAY_SAMPLES:
        enough = (stream.fine_channels or 1) * 2 ** math.ceil(math.log2(spread / MAX_DELAY_SAMPLES))
        warn(path, f"delays differ by {spread:.2g} samples, too many for phases alone; use --fine-channels {enough}")


class _Cuts:
    """A stream in chunks of one length, so that all compile once. A chunk is whole integrations, or part of one.

    Args:
        result_bytes: of one integration.
        least: samples that a chunk should have.
        most: samples that it may have.
    """

    def __init__(self, stream: Stream, integrate: int, *, result_bytes: int, least: int, most: int | None = None):
        o, device = stream.observation, stream.device
        self.stream, self.integrate = stream, min(_checks.integer("integrate", integrate), o.samples)
        sample_bytes = o.channels * o.pols * o.antennas * (8 if stream.fine_channels else 2)
        budget = CHUNK_BYTES.get(device.platform, CHUNK_BYTES["gpu"])
        wanted = max(budget // sample_bytes, min(max(least, 256), MAX_CHUNK_BYTES // sample_bytes), 1)
        wanted = min(wanted, most or wanted)
        self.split = self.integrate > wanted
        if self.split:
            self.group = self.integrate
            self.length = min(wanted, 64 * ceil_div(self.integrate, 64 * ceil_div(self.integrate, wanted)))
        else:
            windows = min(wanted // self.integrate, max(1, budget // result_bytes), o.window_count(self.integrate))
            self.group = self.length = windows * self.integrate

        devices = stream.sharding.num_devices if stream.sharding else 1
        needed = COPIES * (result_bytes + sample_bytes * self.length) / devices
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > (memory := (device.memory_stats() or {}).get("bytes_limit", host)):
            cause = f"{o.channels} channels of {o.antennas} antennas need {needed / 1e9:.3g} GB of memory"
            raise FileError(
                stream.recording.paths[0], f"{cause}, and there are {memory / 1e9:.3g}; take fewer --channels"
            )

    def reduce(
        self, add: Callable[[Any, jax.Array, range], Any], finish: Callable[[Any], jax.Array] = lambda total: total
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
        """For each group of chunks, `finish` of what `add(total, voltages, span)` makes of them, and its counts."""
        samples = self.stream.observation.samples
        spans, to_read = itertools.tee(self._spans(samples))
        counts = np.zeros(self.group // self.integrate, np.int64)
        total: Any = None
        waiting: list[tuple[jax.Array, NDArray[np.int64]]] = []
        for span, chunk in zip(spans, self.stream.read(to_read, self.length), strict=True):
            before, total = total, add(total, chunk.voltages, span)
            counts = counts + np.count_nonzero(chunk.valid.reshape(len(counts), -1), axis=1)
            # The device now has work for as long as the last result takes to fetch and write, and never more.
            jax.block_until_ready(before)
            yield from _fetched(waiting)
            waiting = []
            if span.stop % self.group == 0 or span.stop == samples:
                result = finish(total)
                result.copy_to_host_async()
                waiting = [(result, counts[: ceil_div(len(span), self.integrate)])]
                total, counts = None, np.zeros_like(counts)
        yield from _fetched(waiting)

    def _spans(self, samples: int) -> Iterator[range]:
        for first in range(0, samples, self.group):
            group = range(first, min(first + self.group, samples))
            yield from (group[start : start + self.length] for start in range(0, len(group), self.length))


def _fetched(results: Iterable[tuple[jax.Array, NDArray[np.int64]]]) -> list[tuple[NDArray[Any], NDArray[np.int64]]]:
    return [(np.asarray(result), counts) for result, counts in results]
