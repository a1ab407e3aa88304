"""Detected beams as SIGPROC filterbank files."""

import math
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._header import PathLike, warn
from ._observation import Observation
from ._output import whole_files
from ._sky import Direction, Equatorial, Horizontal

TELESCOPE_IDS = {
    "arecibo": 1,
    "ooty": 2,
    "nancay": 3,
    "parkes": 4,
    "jodrell": 5,
    "gbt": 6,
    "gmrt": 7,
    "effelsberg": 8,
    "ata": 9,
    "srt": 10,
    "meerkat": 64,
}
MAX_TEXT = 79  # SIGPROC reads strings into buffers of 80 bytes.


def write_filterbanks(
    paths: Sequence[PathLike],
    powers: Iterable[NDArray[np.float32]],
    observation: Observation,
    directions: Sequence[Direction | None],
    *,
    integrate: int,
    overwrite: bool = False,
) -> None:
    """Write one file of 32-bit total intensity for each beam, in descending frequency, as pulsar searches expect.

    Args:
        powers: consecutive stretches of `(channel, beam, time)`, as `jaxdsp.beamform_power` gives them.
        directions: of each beam, for its header. None stands for where the telescope points.
    """
    o = observation
    if not len({Path(path).resolve() for path in paths}) == len(paths) == len(directions):
        raise ValueError(f"paths needs a different file for each of the {len(directions)} directions")
    if o.start is None:
        warn(Path(paths[0]), "the start time is not known, so tstart is 0")
    size = 4 * len(paths) * o.channels * o.window_count(integrate)
    with whole_files(paths, overwrite=overwrite, size=size) as partial:
        for beam, (path, direction) in enumerate(zip(partial, directions, strict=True)):
            path.write_bytes(_header(o, direction, beam, len(paths), integrate))
        for power in powers:
            if power.ndim != 3 or power.shape[:2] != (o.channels, len(paths)):
                raise ValueError(f"powers has shape {power.shape}, but needs ({o.channels}, {len(paths)}, time)")
            for path, spectra in zip(partial, np.asarray(power)[o.ascending][::-1].transpose(1, 2, 0), strict=True):
                with path.open("ab") as file:  # One at a time, since beams can outnumber file descriptors.
                    file.write(np.ascontiguousarray(spectra, "<f4").data)


def _header(o: Observation, direction: Direction | None, beam: int, beams: int, integrate: int) -> bytes:
    right_ascension, declination = direction if isinstance(direction, Equatorial) else (0, 0)
    if direction is None and o.pointing:
        right_ascension, declination = o.pointing
    azimuth, elevation = direction if isinstance(direction, Horizontal) else (0, 90)
    values: dict[str, str | int | float] = {
        "source_name": o.source,
        "telescope_id": TELESCOPE_IDS.get(o.telescope.lower(), 0),
        "machine_id": 0,
        "data_type": 1,
        "barycentric": 0,
        "src_raj": _packed_angle(right_ascension % 360 / 15),
        "src_dej": _packed_angle(declination),
        "az_start": float(azimuth % 360),
        "za_start": float(90 - elevation),
        "nbeams": beams,
        "ibeam": beam,
        "fch1": float(o.frequencies.max() / 1e6),
        "foff": -abs(o.channel_width) / 1e6,
        "nchans": o.channels,
        "nifs": 1,
        "nbits": 32,
        "tstart": 0.0 if o.start is None else float(np.add(*o.mjd())),
        "tsamp": float(integrate * o.sample_time),
    }
    items = ["HEADER_START", *(item for pair in values.items() for item in pair), "HEADER_END"]
    return b"".join(map(_encoded, items))


def _encoded(value: str | int | float) -> bytes:
    if isinstance(value, str):
        text = value.encode("ascii", "replace")[:MAX_TEXT]
        return struct.pack("<i", len(text)) + text
    return struct.pack("<d" if isinstance(value, float) else "<i", value)


def _packed_angle(value: float) -> float:
    """The number that reads `ddmmss.s` in decimal."""
    minutes, seconds = divmod(round(abs(value) * 3600, 5), 60)
    whole, minutes = divmod(minutes, 60)
    return math.copysign(whole * 10000 + minutes * 100 + seconds, value)
