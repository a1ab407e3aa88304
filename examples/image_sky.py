"""Images the whole sky twice, from visibilities and from beams, and marks the true sources.

python examples/image_sky.py                  a simulated array
python examples/image_sky.py lwana_sun.npz    a recording, with the keys that `simulate` returns
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxdsp

type Observation = Mapping[str, np.ndarray]


def upward(east_north: np.ndarray) -> np.ndarray:
    """Unit vectors above the horizon, from their east and north components."""
    return np.column_stack([east_north, np.sqrt(1 - (east_north**2).sum(1))])


def simulate(antennas: int = 64, channels: int = 12, samples: int = 256) -> Observation:
    """An array 80 m across with unequal cables, which sees four sources that are fainter than its noise."""
    rng = np.random.default_rng(0)
    spiral = 40 * np.sqrt(rng.uniform(size=antennas)) * np.exp(2.4j * np.arange(antennas))
    positions = np.column_stack([spiral.real, spiral.imag, np.zeros(antennas)])
    frequencies = np.linspace(45e6, 60e6, channels)
    cables = rng.uniform(0, 1e-6, (2, antennas))
    sources = upward(np.array([[0.35, -0.2], [-0.5, 0.45], [-0.15, -0.6], [0.1, 0.3]]))
    powers = np.array([0.1, 0.07, 0.05, 0.04])

    def noise(*shape: int) -> np.ndarray:
        return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)

    # A source reaches each antenna with the phase that its steering weight undoes.
    response = np.conj(jaxdsp.steering_weights(positions, sources, frequencies, delays=cables))
    signals = np.sqrt(powers) * noise(channels, samples, 2, len(sources))
    field = np.einsum("ctps,cspa->ctpa", signals, response) + noise(channels, samples, 2, antennas)
    return {
        "voltages": np.asarray(jaxdsp.quantize(field, 30)),
        "freq_hz": frequencies,
        "antenna_enu_m": positions,
        "cable_delay_s": np.broadcast_to(cables, (channels, 2, antennas)),
        "good": np.ones((2, antennas), bool),
        "source_names": np.array(list("ABCD")),
        "source_enu": sources,
    }


@jax.jit
def powers(voltages: jax.Array, weights: jax.Array) -> jax.Array:
    """Each beam's power over all channels and samples: from visibilities, and from int8 beams."""
    visibilities = jnp.einsum("cpipj->cpij", jaxdsp.correlate(voltages))
    weighted = jnp.einsum("cbpi,cpij->cbpj", weights, visibilities, precision="highest")
    beams = jaxdsp.beamform_power(voltages, jaxdsp.quantize(weights, 127), integrate=voltages.shape[1])
    return jnp.stack([(weighted * weights.conj()).real.sum((0, 2, 3)), beams.sum((0, 2)) / 127**2])


def image(observation: Observation, pixels: int) -> np.ndarray:
    """Two images (north, east), in units of the antennas' summed power. Below the horizon they are NaN."""
    axis = np.linspace(-1, 1, pixels)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    visible = (grid**2).sum(-1) <= 1
    directions = upward(grid[visible])
    voltages, good = observation["voltages"], observation["good"]

    total = np.zeros((2, len(directions)))
    for channel in range(len(voltages)):  # One channel's weights are 13 MB for 64 antennas.
        band = slice(channel, channel + 1)
        frequencies, cables = observation["freq_hz"][band], observation["cable_delay_s"][band]
        weights = jaxdsp.steering_weights(
            observation["antenna_enu_m"], directions, frequencies, delays=cables, gains=good
        )
        total += powers(voltages[band], weights)
    images = np.full((2, pixels, pixels), np.nan)
    images[:, visible] = total / (good[..., None] * voltages.astype(float) ** 2).sum()
    return images


def peak(sky: np.ndarray) -> np.ndarray:
    """The direction of the brightest pixel."""
    north, east = np.unravel_index(np.nanargmax(sky), sky.shape)
    return upward(np.linspace(-1, 1, len(sky))[np.array([[east, north]])])[0]


def draw(images: np.ndarray, observation: Observation, path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(12, 5.4), layout="constrained", sharey=True)
    edge = 1 + 1 / (images.shape[1] - 1)
    style = {"origin": "lower", "cmap": "magma", "vmin": np.nanmin(images), "vmax": np.nanmax(images)}
    for axis, sky, title in zip(axes, images, ["From visibilities", "From int8 beams"], strict=True):
        shown = axis.imshow(sky, extent=(-edge, edge, -edge, edge), **style)
        axis.set(title=title, xlabel="East (direction cosine)", xlim=(edge, -edge), facecolor="0.3")
        for name, (east, north, up) in zip(observation["source_names"], observation["source_enu"], strict=True):
            if up > 0:
                axis.plot(east, north, "o", markersize=22, fillstyle="none", color="cyan")
                axis.annotate(name, (east, north), (0, -24), textcoords="offset points", ha="center", color="cyan")
    axes[0].set_ylabel("North (direction cosine)")
    figure.colorbar(shown, ax=axes, label="Beam power / summed antenna power")
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", nargs="?", type=Path, help="an .npz file; the default is a simulation")
    parser.add_argument("--pixels", type=int, default=129, help="along each side")
    parser.add_argument("--output", type=Path, default=Path("sky.png"))
    options = parser.parse_args(arguments)
    if options.pixels < 3:
        parser.error(f"--pixels is {options.pixels}, but needs to be 3 or more")

    observation = dict(np.load(options.recording)) if options.recording else simulate()
    channels, samples, _, antennas, _ = observation["voltages"].shape
    print(
        f"Imaging {antennas} antennas, {channels} x {samples} (channel, time) samples on {jax.devices()[0].device_kind}"
    )
    images = image(observation, options.pixels)
    for sky, method in zip(images, ["visibilities", "beams"], strict=True):
        brightest = peak(sky)
        degrees = np.degrees(np.arccos(np.minimum(observation["source_enu"] @ brightest, 1)))
        print(
            f"From {method}: peak {np.nanmax(sky):.3f} at east {brightest[0]:.4f}, north {brightest[1]:.4f}, "
            f"{degrees.min():.2f} degrees from {observation['source_names'][degrees.argmin()]}"
        )
    draw(images, observation, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
