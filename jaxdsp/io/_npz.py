"""Visibilities as a NumPy archive."""

import math
import zipfile
from collections.abc import Iterable

import numpy as np

from ._header import PathLike
from ._observation import DAY, UNIX_MJD, Integrations, Observation
from ._output import whole_files


def write_npz(
    path: PathLike,
    integrations: Iterable[Integrations],
    observation: Observation,
    *,
    integrate: int,
    overwrite: bool = False,
) -> None:
    """Write visibilities as they come, so that memory holds only one batch of them.

    The keys are `visibilities`, complex64 `(time, channel, pol, antenna, pol, antenna)`; `counts`, the samples in each
    sum; `frequencies` and `channel_width` in Hz; `sample_time`; `times`, the middle of each integration in seconds
    from the first sample; and `start_unix`, the time of that sample or NaN.
    """
    o = observation
    shape = (o.window_count(integrate), o.channels, o.pols, o.antennas, o.pols, o.antennas)
    with (
        whole_files([path], overwrite=overwrite, size=8 * math.prod(shape)) as (partial,),
        zipfile.ZipFile(partial, "w") as archive,
    ):
        counts = np.zeros(shape[0], np.int64)
        with archive.open("visibilities.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<c8", "fortran_order": False, "shape": shape})
            for times, batch in o.placed(integrations, integrate):
                member.write(np.ascontiguousarray(batch.visibilities, "<c8").data)
                counts[times] = batch.counts
        day, fraction = o.mjd() if o.start is not None else (0, math.nan)
        others = {
            "counts": counts,
            "frequencies": o.frequencies,
            "channel_width": o.channel_width,
            "sample_time": o.sample_time,
            "times": o.windows(integrate)[0],
            "start_unix": (day - UNIX_MJD) * DAY + fraction * DAY,
        }
        for key, value in others.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value))
