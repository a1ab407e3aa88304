"""Nulls an interferer with minimum-variance distortionless (MVDR) weights, computed from `correlate`.

A faint pulsar hides under a transmitter that comes in through a sidelobe. The weights that keep the pulsar's direction
at unit gain with the least output power put a null on the transmitter, without being told where it is.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdsp

ANTENNAS, SAMPLES, WINDOW = 16, 32768, 256
TARGET, INTERFERER = 10.0, -24.0  # Degrees from the zenith.


def steer(degrees: np.ndarray | list[float]) -> jax.Array:
    """Weights (beam, pol, antenna) for a line of antennas half a wavelength apart."""
    positions, angles = np.outer(np.arange(ANTENNAS), [1.0, 0, 0]), np.radians(degrees)
    directions = np.column_stack([np.sin(angles), np.zeros_like(angles), np.cos(angles)])
    return jaxdsp.steering_weights(positions, directions, np.array([150e6]))[0]


def observe() -> jax.Array:
    """int8 voltages (time, pol, antenna, 2), in which the noise has unit power and the interferer 200."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, np.sqrt(0.5), (SAMPLES, 2 + ANTENNAS, 2)) @ [1, 1j]
    pulses = np.arange(SAMPLES) // WINDOW % 32 == 16
    signals = noise[:, :2] * np.sqrt(np.column_stack([0.1 * pulses, np.full(SAMPLES, 200)]))
    field = signals @ np.conj(steer([TARGET, INTERFERER])[:, 0]) + noise[:, 2:]
    return jaxdsp.quantize(field[:, None], 3)


@jax.jit
def mvdr(voltages: jax.Array, steering: jax.Array) -> jax.Array:
    """The weights `conj(V^-1 a) / (a^H V^-1 a)`, where the array's response `a` is the conjugate of `steering`."""
    visibilities = jaxdsp.correlate(voltages, average=True)[0, :, 0, :]
    solved = jnp.linalg.solve(visibilities, steering[:, 0].conj().T).T[:, None]
    return (solved / (steering * solved).sum(-1, keepdims=True)).conj()


def main(arguments: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("nulling.png"))
    output = parser.parse_args(arguments).output

    voltages, steering = observe(), steer([TARGET])
    weights = jnp.concatenate([steering / ANTENNAS, mvdr(voltages, steering)])
    series = jaxdsp.beamform_power(voltages, weights, integrate=WINDOW, average=True)

    def gain_db(degrees: np.ndarray | list[float]) -> np.ndarray:
        """Each beam's response to a plane wave from each angle."""
        return 10 * np.log10(jaxdsp.beamform_power(steer(degrees).conj(), weights))

    gains = gain_db([TARGET, INTERFERER])
    print(f"Gain towards the interferer: {gains[0, 1]:.0f} dB when steered, {gains[1, 1]:.0f} dB with MVDR")

    angles, labels = np.linspace(-90, 90, 721), ["Steered", "MVDR"]
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
    left.plot(angles, gain_db(angles).T, label=labels)
    left.axvline(TARGET, color="gray", linestyle="--", label="Pulsar")
    left.axvline(INTERFERER, color="red", linestyle=":", label="Interferer")
    left.set(title="Beam pattern", xlabel="Degrees from the zenith", ylabel="Gain (dB)", ylim=(-80, 5))
    left.legend()
    right.semilogy(series.T, label=labels)
    right.set(title="Beam power: four pulses", xlabel=f"Window of {WINDOW} samples", ylabel="Mean power")
    right.legend()
    figure.savefig(output, dpi=110)
    plt.close(figure)
    print(f"Saved {output}")
    return gains


if __name__ == "__main__":
    main()
