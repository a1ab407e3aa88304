"""Recovers unknown antenna gains by gradient descent through the beamformer.

The array watches a calibrator of known power and direction. Beams all over the sky should then hold a known pattern,
and the corrections that restore that pattern are the inverse gains, but for a common phase.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdsp

ANTENNAS, BEAMS, SAMPLES, NOISE, SCALE = 24, 200, 512, 0.1, 30
FREQUENCIES = np.array([148e6, 152e6])

rng = np.random.default_rng(0)
spiral = 2 * np.sqrt(np.arange(ANTENNAS)) * np.exp(2.4j * np.arange(ANTENNAS))
positions = np.column_stack([spiral.real, spiral.imag, np.zeros(ANTENNAS)])
east_north = np.vstack([[0.2, -0.1], rng.uniform(-0.7, 0.7, (BEAMS - 1, 2))])  # The first is the calibrator's.
directions = np.column_stack([east_north, np.sqrt(1 - (east_north**2).sum(1))])
ideal = np.asarray(jaxdsp.steering_weights(positions, directions, FREQUENCIES))
response = ideal[:, :1].conj()  # Of perfect antennas to the calibrator: (channel, 1, pol, antenna).


def observe(gains: np.ndarray) -> jax.Array:
    """int8 voltages of a calibrator of unit power in noise."""
    signal = np.exp(2j * np.pi * rng.uniform(size=(len(FREQUENCIES), SAMPLES, 1, 1)))
    noise = rng.normal(0, np.sqrt(NOISE / 2), (len(FREQUENCIES), SAMPLES, 1, ANTENNAS, 2)) @ [1, 1j]
    return jaxdsp.quantize(gains * (signal * response + noise), SCALE)


def calibrate(voltages: jax.Array, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The gains, relative to the first antenna's phase, and the loss at each step."""
    pattern = np.sqrt(np.abs((ideal * response).sum((2, 3))) ** 2 + NOISE * ANTENNAS)

    def loss(corrections: jax.Array) -> jax.Array:
        weights = jaxdsp.steering_weights(positions, directions, FREQUENCIES, gains=corrections)
        power = jaxdsp.beamform_power(voltages, weights, integrate=SAMPLES, average=True)[..., 0]
        return jnp.mean((jnp.sqrt(power) / SCALE - pattern) ** 2)

    def step(corrections: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(corrections)
        return corrections - 0.5 * gradient.conj(), value  # JAX's gradient is the conjugate of the steepest ascent.

    corrections, losses = jax.lax.scan(step, jnp.ones(ANTENNAS, jnp.complex64), length=steps)
    gains = 1 / np.asarray(corrections)
    return gains * np.exp(-1j * np.angle(gains[0])), np.asarray(losses)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gains.png"))
    output = parser.parse_args(arguments).output

    true = rng.uniform(0.6, 1.4, ANTENNAS) * np.exp(1j * np.append(0, rng.uniform(-1.5, 1.5, ANTENNAS - 1)))
    found, losses = calibrate(observe(true), steps=150)
    error = np.abs(found / true - 1).max()
    print(f"The loss fell from {losses[0]:.3g} to {losses[-1]:.3g}. The worst gain is off by {error:.1%}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.8), layout="constrained")
    left.semilogy(losses)
    left.set(title="Mismatch of the beam pattern", xlabel="Step", ylabel="Loss")
    right.plot(true.real, true.imag, "o", markersize=10, fillstyle="none", label="True")
    right.plot(found.real, found.imag, "+", label="Recovered")
    right.set(title="Antenna gains", xlabel="Real part", ylabel="Imaginary part")
    right.axis("equal")
    right.legend()
    figure.savefig(output, dpi=110)
    plt.close(figure)
    print(f"Saved {output}")
    return error


if __name__ == "__main__":
    main()
