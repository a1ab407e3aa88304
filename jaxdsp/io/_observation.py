"""What a stream of voltages shows: its band, its times and its target."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MJD_ZERO = np.datetime64("1858-11-17")
UNIX_MJD = 40587
MJD_TO_JD = 2400000.5
DAY = 86400


class Integrations(NamedTuple):
    """Consecutive integrations.

    Attributes:
        visibilities: sums, `(time, channel, pol, antenna, pol, antenna)`, each as `jaxdsp.correlate` gives it.
        counts: the number of samples in each, `(time,)`.
    """

    visibilities: NDArray[np.complex64]
    counts: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Observation:
    """The description of voltages `(channel, time, pol, antenna)` that the writers need.

    Attributes:
        frequencies: Hz on the sky at the centre of each channel, evenly spaced.
        channel_width: Hz from one channel to the next. It is negative in a lower sideband, whose voltages are the
            complex conjugates of the sky's.
        sample_time: seconds from one sample to the next.
        samples: the length of the time axis, missing samples included.
        start: UTC at which the first sample begins, if known.
        pointing: right ascension and declination in degrees, if known.
    """

    frequencies: NDArray[np.float64]
    channel_width: float
    sample_time: float
    samples: int
    pols: int
    antennas: int
    start: np.datetime64 | None = None
    feed: Literal["linear", "circular"] = "linear"
    source: str = "unknown"
    telescope: str = "unknown"
    pointing: tuple[float, float] | None = None
    antenna_names: tuple[str, ...] = ()

    @property
    def channels(self) -> int:
        return len(self.frequencies)

    @property
    def duration(self) -> float:
        return self.samples * self.sample_time

    @property
    def ascending(self) -> slice:
        """The index that puts channels in order of rising frequency."""
        return slice(None, None, 1 if self.channel_width > 0 else -1)

    def select(self, channels: slice) -> "Observation":
        return replace(self, frequencies=self.frequencies[channels])

    def window_count(self, integrate: int) -> int:
        """The number of integrations, of which the last may be short."""
        if integrate < 1:
            raise ValueError(f"integrate is {integrate}, but needs to be at least 1")
        return -(-self.samples // integrate)

    def placed(self, integrations: Iterable[Integrations], integrate: int) -> Iterator[tuple[slice, Integrations]]:
        """Each batch with its place among all integrations, which the batches must fill."""
        shape, stop = (self.channels, *(self.pols, self.antennas) * 2), 0
        for batch in map(Integrations._make, integrations):
            if batch.visibilities.shape[1:] != shape:
                raise ValueError(f"visibilities has shape {batch.visibilities.shape}, but needs (time, *{shape})")
            start, stop = stop, stop + len(batch.visibilities)
            if stop > self.window_count(integrate):
                break
            yield slice(start, stop), batch
        if stop != self.window_count(integrate):
            raise ValueError(f"integrations has {stop} times, but the observation needs {self.window_count(integrate)}")

    def windows(self, integrate: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The middle of each integration in seconds from the start, and its length in samples."""
        firsts = np.arange(0, self.samples, integrate)
        lengths = np.minimum(integrate, self.samples - firsts)
        return (firsts + lengths / 2) * self.sample_time, lengths

    def mjd(self, seconds: ArrayLike = 0.0) -> tuple[int, NDArray[np.float64]]:
        """The modified Julian date so long after the start, in two parts for precision: a day, and days since."""
        if self.start is None:
            raise ValueError("the observation has no start time")
        day = self.start.astype("datetime64[D]")
        since = (self.start - day) / np.timedelta64(1, "s") + np.asarray(seconds, np.float64)
        return int((day - MJD_ZERO).astype(int)), since / DAY


def utc(day: int, *seconds: float) -> np.datetime64 | None:
    """The time so many seconds after a modified Julian day began, or None unless it lies between 1900 and 2200."""
    nanoseconds = (day - UNIX_MJD) * DAY * 10**9 + sum(int(s) * 10**9 + round((s - int(s)) * 1e9) for s in seconds)
    return np.datetime64(nanoseconds, "ns") if -2.2e18 < nanoseconds < 7.3e18 else None


def channel_centres(centre: float, width: float, channels: int) -> NDArray[np.float64]:
    return centre + (np.arange(channels, dtype=np.float64) - (channels - 1) / 2) * width
