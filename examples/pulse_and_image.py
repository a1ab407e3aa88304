"""Takes simulated raw voltages through the filter bank to an image and to a dispersed pulse in a beam, in one jit."""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdsp

ANTENNAS, CHANNELS, TAPS, INTEGRATE, WINDOWS, PIXELS = 32, 64, 8, 16, 96, 49
SAMPLE_HZ, CENTRE_HZ, APERTURE_M = 4e6, 150e6, 20.0
PULSAR, GALAXY = (0.3, -0.25), (-0.35, 0.2)  # Direction cosines, east and north.
DISPERSION_MEASURE, PULSE_S, WIDTH_S = 1.2, 0.012, 3e-4
FREQUENCIES = CENTRE_HZ + np.fft.fftshift(np.fft.fftfreq(CHANNELS, 1 / SAMPLE_HZ))
WINDOW_S = INTEGRATE * CHANNELS / SAMPLE_HZ
COSINES = np.linspace(-0.6, 0.6, PIXELS)
DISPERSION = 4.148808e15 * DISPERSION_MEASURE  # The pulse is this / f^2 seconds late.


class Array(NamedTuple):
    positions: np.ndarray
    cables: np.ndarray  # Seconds, (antenna,).


def upward(east_north: np.ndarray) -> np.ndarray:
    return np.column_stack([east_north, np.sqrt(1 - (east_north**2).sum(1))])


def simulate() -> tuple[Array, np.ndarray]:
    """An array with unequal cables, and its int8 samples (time, pol, antenna, 2) of a steady source and one pulse."""
    rng = np.random.default_rng(0)
    spiral = APERTURE_M / 2 * np.sqrt(np.arange(ANTENNAS) / ANTENNAS) * np.exp(2.4j * np.arange(ANTENNAS))
    array = Array(np.column_stack([spiral.real, spiral.imag, np.zeros(ANTENNAS)]), rng.uniform(0, 5e-6, ANTENNAS))
    length = (WINDOWS * INTEGRATE + TAPS) * CHANNELS  # One frame more than the spectra need, for the delays.

    def noise(*shape: int) -> np.ndarray:
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)

    sky_hz = CENTRE_HZ + np.fft.fftfreq(length, 1 / SAMPLE_HZ)
    envelope = np.exp(-0.25 * ((np.arange(length) / SAMPLE_HZ - PULSE_S) / WIDTH_S) ** 2)
    chirp = np.exp(2j * np.pi * DISPERSION * (sky_hz - CENTRE_HZ) ** 2 / (CENTRE_HZ**2 * sky_hz))
    sources = np.fft.fft(0.7 * envelope * noise(length)) * chirp, np.fft.fft(0.15 * noise(length))
    lateness = array.cables - upward(np.array([PULSAR, GALAXY])) @ array.positions.T / 299_792_458
    spectra = sum(s * np.exp(-2j * np.pi * np.outer(late, sky_hz)) for s, late in zip(sources, lateness, strict=True))
    field = np.fft.ifft(spectra).T + noise(length, ANTENNAS)
    return array, np.asarray(jaxdsp.quantize(field[:, None].astype(np.complex64), 30))


def observe(array: Array, samples: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The image (north, east), the pulsar's beam (channel, time), and each input's count of clipped voltages."""
    grid = upward(np.stack(np.meshgrid(COSINES, COSINES), -1).reshape(-1, 2))

    @jax.jit
    def pipeline(samples: jax.Array, pixels: jax.Array, beam: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        voltages, state = jaxdsp.channelize(
            samples,
            jaxdsp.filter_taps(TAPS, CHANNELS),
            delays=array.cables * SAMPLE_HZ,
            phases=2 * np.pi * (array.cables * CENTRE_HZ % 1),  # What the cables did before the mixer.
            dtype=jnp.int8,
            dither=jax.random.key(0),
        )
        crossed = jaxdsp.accumulate(None, voltages).mean[:, 0, :, 0] * (1 - np.eye(ANTENNAS))
        image = jnp.einsum("cbi,cij,cbj->b", pixels[:, :, 0], crossed, pixels[:, :, 0].conj()).real
        power = jaxdsp.beamform_power(voltages, beam, integrate=INTEGRATE, average=True)
        return image.reshape(PIXELS, PIXELS), power[:, 0], state.clipped

    directions = grid, upward(np.array([PULSAR]))
    return pipeline(samples, *(jaxdsp.steering_weights(array.positions, s, FREQUENCIES) for s in directions))


def dedisperse(power: np.ndarray) -> np.ndarray:
    """The signal-to-noise ratio against time at the band's centre."""
    shifts = np.rint(DISPERSION * (FREQUENCIES**-2 - CENTRE_HZ**-2) / WINDOW_S).astype(int)
    series = sum(np.roll(row, -shift) for row, shift in zip(power, shifts, strict=True))
    deviations = series - np.median(series)
    return deviations / (1.4826 * np.median(abs(deviations)))


def draw(image: np.ndarray, power: np.ndarray, path: Path) -> None:
    figure, axes = plt.subplot_mosaic("ab;ac", height_ratios=[1, 3], figsize=(12, 5.4), layout="constrained")
    axes["a"].pcolormesh(COSINES, COSINES, image, cmap="magma")
    axes["a"].set(title="From visibilities", xlabel="East (direction cosine)", ylabel="North", aspect=1)
    axes["a"].invert_xaxis()
    for name, place in (("pulsar", PULSAR), ("galaxy", GALAXY)):
        axes["a"].annotate(name, place, (0, -36), textcoords="offset points", ha="center", color="cyan")
    milliseconds = 1e3 * WINDOW_S * np.arange(WINDOWS)
    axes["b"].plot(milliseconds, dedisperse(power))
    axes["b"].set(title="The beam on the pulsar", ylabel="Dedispersed S/N")
    axes["c"].pcolormesh(milliseconds, FREQUENCIES / 1e6, power, cmap="magma")
    axes["c"].set(xlabel="Time (ms)", ylabel="Frequency (MHz)")
    axes["b"].sharex(axes["c"])
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("pulse_and_image.png"))
    output = parser.parse_args(arguments).output
    image, power, clipped = map(np.asarray, observe(*simulate()))
    for name, side in (("pulsar", COSINES > 0), ("galaxy", COSINES < 0)):
        north, east = np.unravel_index((image * side).argmax(), image.shape)
        print(f"The {name} is at east {COSINES[east]:.2f}, north {COSINES[north]:.2f}")
    ratio = dedisperse(power)
    print(f"The pulse peaks at {1e3 * WINDOW_S * ratio.argmax():.0f} ms with S/N {ratio.max():.0f}")
    print(f"{clipped.sum()} voltages were clipped")
    draw(image, power, output)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
