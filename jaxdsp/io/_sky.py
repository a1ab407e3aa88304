"""Directions on the sky, and their unit vectors at a site."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._antennas import Site
from ._observation import MJD_TO_JD, Observation


class Horizontal(NamedTuple):
    """A direction that is fixed to the ground. Degrees; azimuth runs from north through east."""

    azimuth: float
    elevation: float


class Equatorial(NamedTuple):
    """A direction that turns with the sky. ICRS (J2000) degrees."""

    right_ascension: float
    declination: float


type Direction = Horizontal | Equatorial


def unit_vectors(
    directions: Sequence[Direction], observation: Observation, seconds: float, site: Site | None, dut1: float = 0.0
) -> NDArray[np.float64]:
    """`(direction, 3)`, east, north and up, so many seconds after the start. `dut1` is UT1 - UTC in seconds."""
    angles = np.radians(np.array(directions, float))
    if tracked := [i for i, direction in enumerate(directions) if isinstance(direction, Equatorial)]:
        if site is None:
            raise ValueError("site is None, but equatorial directions need one")
        angles[tracked] = _observed(angles[tracked], observation.mjd(seconds), site, dut1)
    azimuth, elevation = angles.T
    return np.stack([np.sin(azimuth) * np.cos(elevation), np.cos(azimuth) * np.cos(elevation), np.sin(elevation)], 1)


def _observed(angles: NDArray[np.float64], mjd: tuple[int, NDArray], site: Site, dut1: float) -> NDArray[np.float64]:
    """Azimuths and elevations, with precession, nutation and aberration. Refraction cancels across a level array."""
    try:
        import erfa
    except ImportError as error:
        raise ImportError('tracking the sky needs pyerfa, from the `sky` extra: pip install ".[sky]"') from error
    place = np.radians(site.longitude), np.radians(site.latitude), site.height
    motion, pole, weather = (0, 0, 0, 0), (0, 0), (0, 0, 0, 0)
    frame, _ = erfa.apco13(MJD_TO_JD + mjd[0], mjd[1], dut1, *place, *pole, *weather)
    azimuth, zenith_angle, *_ = erfa.atioq(*erfa.atciq(*angles.T, *motion, frame), frame)
    return np.stack([azimuth, np.pi / 2 - zenith_angle], axis=1)
