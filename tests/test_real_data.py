"""Values that were computed apart from this package, for recordings of LWA North Arm and of TART."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
from support import as_complex, has_gpu

AXIS = np.linspace(-1, 1, 129)


@pytest.fixture(scope="module")
def lwa(data):
    return dict(np.load(data / "lwana_sun.npz"))


def steer(lwa, directions, **changes):
    options = {"delays": lwa["cable_delay_s"], "gains": lwa["good"]} | changes
    return np.asarray(jaxdsp.steering_weights(lwa["antenna_enu_m"], directions, lwa["freq_hz"], **options))


def antenna_power(lwa):
    return (lwa["good"] * abs(as_complex(lwa["voltages"])) ** 2).sum()


def beam_power(lwa, weights, implementation):
    """Each beam's power over the band, in units of the antennas' summed power."""
    voltages = lwa["voltages"]
    if weights.dtype != np.int8 and implementation in ("cuda_simt", "pallas"):  # These take no mixed dtypes.
        voltages = as_complex(voltages).astype(np.complex64)
    power = np.asarray(jaxdsp.beamform_power(voltages, weights, implementation=implementation), float)
    return power.sum((0, 2)) / antenna_power(lwa) / (127**2 if weights.dtype == np.int8 else 1)


def test_sources_in_beams(lwa, implementation):
    weights = steer(lwa, lwa["source_enu"][:2])
    assert list(lwa["source_names"][:2]) == ["Sun", "CasA"]
    assert beam_power(lwa, weights, implementation) == pytest.approx([1.3773, 1.1948], abs=5e-5)
    assert beam_power(lwa, jaxdsp.quantize(weights, 127), implementation)[0] == pytest.approx(1.3775, abs=5e-5)


def test_the_sun_in_visibilities(lwa, implementation):
    visibilities = as_complex(jaxdsp.correlate(lwa["voltages"], implementation=implementation))
    assert np.einsum("cpipi->", visibilities) == 407252
    assert visibilities[:, 0, 0, 0, 1].sum() == 105 - 90j
    w = steer(lwa, lwa["source_enu"][:1])[:, 0]
    power = np.einsum("cpi,cpipj,cpj->", w, visibilities, w.conj())
    assert power / antenna_power(lwa) == pytest.approx(1.3773, abs=5e-5)


def test_faults_lose_the_sun(lwa, implementation):
    """Conjugated, with no cable delays, with the channels reversed, and with the pols swapped."""
    sun = lwa["source_enu"][:1]
    w = steer(lwa, sun)
    faulty = np.concatenate([w.conj(), steer(lwa, sun, delays=None), w[::-1], w[:, :, ::-1]], axis=1)
    assert beam_power(lwa, faulty, implementation) == pytest.approx([1.013, 0.938, 1.092, 1.224], abs=5e-4)


@pytest.fixture(scope="module")
def sky(lwa):
    """Directions and their int8 weights: the whole sky on a GPU, and otherwise 7 x 7 pixels around the Sun."""
    grid = np.stack(np.meshgrid(AXIS, AXIS), -1).reshape(-1, 2)
    reach = 2 if has_gpu() else 3.5 / 64
    grid = grid[((grid**2).sum(1) <= 1) & (abs(grid - lwa["source_enu"][0, :2]).max(1) < reach)]
    directions = np.column_stack([grid, np.sqrt(1 - (grid**2).sum(1))])
    blocks = np.array_split(directions, len(directions) // 1024 + 1)
    return directions, jnp.concatenate([jaxdsp.quantize(steer(lwa, block), 127) for block in blocks], axis=1)


def test_the_brightest_pixel_is_the_sun(lwa, sky, implementation):
    directions, weights = sky
    brightest = directions[beam_power(lwa, weights, implementation).argmax()]
    assert brightest[:2] == pytest.approx([0.3906, -0.1406], abs=5e-5)
    assert np.degrees(np.arccos(brightest @ lwa["source_enu"][0])) == pytest.approx(0.16, abs=5e-3)


def test_gps_visibilities(data, implementation):
    voltages = np.load(data / "tart_gps.npz")["voltages"]
    exact = as_complex(jaxdsp.correlate(voltages, dtype=jnp.int32, implementation=implementation))[0, 0, :, 0]
    assert np.trace(exact) == 1257254745
    assert exact[0, 1] == -5158930 + 4240510j
    rounded = jaxdsp.correlate(voltages, implementation=implementation)[0, 0, :, 0]
    np.testing.assert_array_equal(rounded, exact.astype(np.complex64))
