"""The sizes of one beamformer call, as all of its kernels see them."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from . import ceil_div

_MOST_STEPS = 64  # Samples that one float32 sum runs over, which bounds its rounding error.
_DETECTORS = ("voltage", "power", "coherency")  # Numbered as in kernels/detect.cuh.


@dataclass(frozen=True)
class Problem:
    """One batch item: voltages (sample, pol, antenna[,2]) and weights (beam, pol, antenna[,2]).

    The antennas may be cut into `sections` of `antennas` each, a multiple of 16. Each then gives beam voltages of its
    own, one section's beams after the other's.
    """

    samples: int
    voltage_pols: int
    weight_pols: int
    antennas: int
    beams: int
    detector: str
    integrate: int
    average: bool
    sections: int

    @classmethod
    def of(
        cls, voltages: jax.Array, weights: jax.Array, detector: str, integrate: int, average: bool, sections: int = 1
    ) -> Self:
        (samples, voltage_pols, antennas), (beams, weight_pols) = voltages.shape[:3], weights.shape[:2]
        return cls(
            samples, voltage_pols, weight_pols, antennas // sections, beams, detector, integrate, average, sections
        )

    @property
    def pols(self) -> int:
        return max(self.voltage_pols, self.weight_pols)

    @property
    def windows(self) -> int:
        return self.samples // self.integrate

    @property
    def constants(self) -> dict[str, int]:
        sizes = (
            "samples",
            "voltage_pols",
            "weight_pols",
            "pols",
            "antennas",
            "sections",
            "beams",
            "windows",
            "integrate",
        )
        constants = {name.upper(): getattr(self, name) for name in sizes}
        return constants | {"DETECTOR": _DETECTORS.index(self.detector), "AVERAGE": int(self.average)}

    def segment_shapes(self, most_lanes: int) -> list[tuple[int, int]]:
        """Ways to sum a window: on some lanes side by side, for some steps each. What is left over makes more parts."""
        whole = [(1 << n, ceil_div(self.integrate, 1 << n)) for n in range(most_lanes.bit_length())]
        counts = [ceil_div(self.integrate, most_lanes * steps) for steps in (_MOST_STEPS, 16, 4)]
        split = [(most_lanes, ceil_div(self.integrate, most_lanes * parts)) for parts in counts if parts > 1]
        return [(lanes, steps) for lanes, steps in whole if lanes < 2 * self.integrate and steps <= _MOST_STEPS] + split

    def parts(self, lanes: int, steps: int) -> int:
        return ceil_div(self.integrate, lanes * steps)

    def result(self, parts: int = 1) -> jax.ShapeDtypeStruct:
        """What a kernel writes, if it leaves each window as `parts` partial sums."""
        if self.detector == "voltage":
            return jax.ShapeDtypeStruct((self.sections * self.beams, self.samples, self.pols), jnp.complex64)
        products = (4,) if self.detector == "coherency" else ()
        return jax.ShapeDtypeStruct((self.beams, self.windows * parts, *products), jnp.float32)

    def total(self, partial: jax.Array) -> jax.Array:
        """The result, from the partial sums that `result` describes."""
        if partial.shape[1] == self.windows:
            return partial
        return partial.reshape(self.beams, self.windows, -1, *partial.shape[2:]).sum(2)
