"""An array: its site, and its antennas' positions, delays and flags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._observation import Observation


class Site(NamedTuple):
    """The origin of antenna positions: geodetic degrees (east is positive), and metres above the WGS84 ellipsoid."""

    latitude: float
    longitude: float
    height: float


@dataclass(frozen=True, eq=False)
class Antennas:
    """An array's antennas, in the order of the voltages' antenna axis.

    Attributes:
        positions: metres east, north and up, `(antenna, 3)`.
        delays: seconds by which each signal path is late, `(2, antenna)` for the two polarisations.
        flagged: which antennas to leave out, `(antenna,)`.
    """

    names: tuple[str, ...]
    positions: NDArray[np.float64]
    delays: NDArray[np.float64]
    flagged: NDArray[np.bool_]

    @classmethod
    def at(cls, positions: NDArray[np.float64]) -> "Antennas":
        """Numbered antennas with no delays and no flags."""
        count = len(positions)
        return cls(tuple(map(str, range(count))), np.asarray(positions), np.zeros((2, count)), np.zeros(count, bool))

    def require(self, observation: Observation) -> None:
        if len(self.names) != observation.antennas:
            raise ValueError(f"antennas has {len(self.names)} rows, but the observation has {observation.antennas}")

    def take(self, rows: list[int]) -> "Antennas":
        return Antennas(
            tuple(self.names[i] for i in rows), self.positions[rows], self.delays[:, rows], self.flagged[rows]
        )
