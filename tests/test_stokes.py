"""Waves of known polarisation, through both kinds of feed."""

import jax
import numpy as np
import pytest

from jaxdsp import beamform_coherency, stokes

HALF = np.sqrt(0.5)
FEEDS = {"linear": np.eye(2), "circular": HALF * np.array([[1, 1j], [1, -1j]])}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ((1, 0), (1, 1, 0, 0)),
        ((0, 1), (1, -1, 0, 0)),
        ((HALF, HALF), (1, 0, 1, 0)),
        ((HALF, -1j * HALF), (1, 0, 0, 1)),  # x = cos, y = sin: from north to east, which is right-handed.
        ((HALF, 1j * HALF), (1, 0, 0, -1)),
        ((0.6, 0.8 * np.exp(-1j * np.pi / 6)), (1, -0.28, 0.96 * np.cos(np.pi / 6), 0.48)),
    ],
)
def test_known_polarisations(feed, field, expected):
    carrier = np.exp(0.7j * np.arange(8))
    voltages = np.outer(carrier, FEEDS[feed] @ field)[..., None].astype(np.complex64)
    coherency = beamform_coherency(voltages, np.ones((1, 2, 1), np.complex64), integrate=8, average=True)
    np.testing.assert_allclose(stokes(coherency, feed=feed), [[expected]], atol=1e-6)


def test_derivative():
    expected = [[1, 1, 0, 0], [1, -1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 2]]
    np.testing.assert_array_equal(jax.jacrev(stokes)(np.ones(4, np.float32)), expected)


def test_bad_input():
    with pytest.raises(ValueError, match=r"coherency has shape \(4, 2\).*\(\.\.\., 4\)"):
        stokes(np.ones((4, 2)))
    with pytest.raises(TypeError, match="coherency has dtype complex64"):
        stokes(np.ones(4, np.complex64))
    with pytest.raises(ValueError, match="feed is 'xy'"):
        stokes(np.ones(4), feed="xy")
