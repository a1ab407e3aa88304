"""Visibilities as UVH5, through pyuvdata."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._antennas import Antennas, Site
from ._header import PathLike
from ._observation import MJD_TO_JD, Integrations, Observation
from ._output import whole_files

PRODUCTS = ((0, 0), (1, 1), (0, 1), (1, 0))  # In the order of their AIPS codes.
BYTES_PER_PRODUCT = 8
SHORTEST_BASELINE = 1e-3  # Metres. pyuvdata refuses a file with a shorter one.


def write_uvh5(
    path: PathLike,
    integrations: Iterable[Integrations],
    observation: Observation,
    antennas: Antennas,
    site: Site,
    *,
    integrate: int,
    overwrite: bool = False,
) -> None:
    """Write visibilities as they come, unphased, in pyuvdata's conventions and in ascending frequency.

    Each value is the mean over its samples, with the antennas' delays removed. `nsample_array` is the share of the
    integration that was recorded. Empty integrations and the baselines of flagged antennas are flagged.
    """
    o = observation
    antennas.require(o)
    first, second = np.triu_indices(o.antennas)
    _require_apart(antennas, first, second)
    p, q = np.array(PRODUCTS[: o.pols**2]).T
    size = BYTES_PER_PRODUCT * o.window_count(integrate) * len(first) * o.channels * len(p)
    with whole_files([path], overwrite=overwrite, size=size) as (partial,):
        uvdata = _metadata(o, antennas, site, integrate, np.stack([first, second], axis=1))
        uvdata.initialize_uvh5_file(str(partial), data_write_dtype="c8")

        # Everything below is (baseline, channel, product), after a time axis.
        lag = antennas.delays[p, first[:, None]] - antennas.delays[q, second[:, None]]
        unwind = np.exp(-2j * np.pi * o.frequencies[:, None] * lag[:, None])
        flagged = (antennas.flagged[first] | antennas.flagged[second])[:, None, None]
        own = (first == second)[:, None, None] & (p == q)
        lengths = o.windows(integrate)[1]
        for times, batch in o.placed(integrations, integrate):
            counts = np.reshape(batch.counts, (-1, 1, 1, 1))
            sums = np.asarray(batch.visibilities)[:, :, p, first[:, None], q, second[:, None]].swapaxes(1, 2)
            # pyuvdata wants conj(x1) x2 of the sky's voltages. A lower sideband has conjugated them already.
            means = (sums.conj() if o.channel_width > 0 else sums) * unwind / np.maximum(counts, 1)
            arrays = {
                "data_array": np.where(own, means.real, means).astype(np.complex64),
                "flag_array": flagged | (counts == 0),
                "nsample_array": (counts / lengths[times, None, None, None]).astype(np.float32),
            }
            uvdata.write_uvh5_part(
                str(partial),
                blt_inds=np.arange(times.start * len(first), times.stop * len(first)),
                check_header=False,
                **{
                    key: np.broadcast_to(array, sums.shape).reshape(-1, *sums.shape[2:])[:, o.ascending]
                    for key, array in arrays.items()
                },
            )


def _require_apart(antennas: Antennas, first: np.ndarray, second: np.ndarray) -> None:
    lengths = np.linalg.norm(antennas.positions[first] - antennas.positions[second], axis=1)
    if (together := (lengths <= SHORTEST_BASELINE) & (first != second)).any():
        names = " and ".join(repr(antennas.names[ends[together.argmax()]]) for ends in (first, second))
        raise ValueError(
            f"antennas {names} have the same position, but UVH5 needs them over 1 mm apart, flagged or not"
        )


def _metadata(o: Observation, antennas: Antennas, site: Site, integrate: int, baselines: np.ndarray) -> Any:
    try:
        import pyuvdata
        from astropy.coordinates import EarthLocation
    except ImportError as error:
        raise ImportError('UVH5 needs pyuvdata, from the `uvh5` extra: pip install ".[uvh5]"') from error

    location = EarthLocation.from_geodetic(site.longitude, site.latitude, site.height)
    centre = [coordinate.to_value("m") for coordinate in location.geocentric]
    telescope = pyuvdata.Telescope.new(
        name=_ascii(o.telescope),
        location=location,
        antenna_positions=pyuvdata.utils.ECEF_from_ENU(antennas.positions, center_loc=location) - centre,
        antenna_names=list(map(_ascii, antennas.names)),
        antenna_numbers=list(range(o.antennas)),
        instrument=_ascii(o.telescope),
        update_from_known=False,
    )
    middles, lengths = o.windows(integrate)
    day, fractions = o.mjd(middles)
    times = MJD_TO_JD + day + fractions
    if np.any(np.diff(times) <= 0):
        raise ValueError(f"UVH5 cannot tell integrations of {integrate * o.sample_time:g} s apart; use 0.1 ms or more")
    codes = (-5, -6, -7, -8) if o.feed == "linear" else (-1, -2, -3, -4)
    return pyuvdata.UVData.new(
        freq_array=np.asarray(o.frequencies[o.ascending], float),
        channel_width=np.full(o.channels, abs(o.channel_width), float),
        polarization_array=list(codes[: o.pols**2]),
        times=times,
        integration_time=lengths * float(o.sample_time),
        antpairs=baselines,
        do_blt_outer=True,
        time_axis_faster_than_bls=False,
        telescope=telescope,
        update_telescope_from_known=False,
        history=f"Correlated by jaxdsp. Source: {_ascii(o.source)}. ",
    )


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
