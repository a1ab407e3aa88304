"""steering_weights against its formula in NumPy float64, and its derivatives against finite differences."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxdsp import beamform_power, steering_weights

rng = np.random.default_rng(0)
POSITIONS = rng.uniform(-4000, 4000, (5, 3))
DIRECTIONS = np.array([[0, 0, 1], [0.6, 0, 0.8], [0.36, -0.48, 0.8], [1, 0, 0]])
FREQUENCIES = 1.4e9 + 208_984.375 * np.arange(3)
DELAYS = 25e-6 + rng.uniform(0, 1e-6, (3, 2, 5))
GAINS = (rng.normal(size=(2, 5)) + 1j * rng.normal(size=(2, 5))).astype(np.complex64)
GEOMETRY = POSITIONS, DIRECTIONS, FREQUENCIES


def formula(positions=POSITIONS, directions=DIRECTIONS, frequencies=FREQUENCIES, delays=0.0, gains=1.0, pols=2):
    shape = (len(frequencies), pols, len(positions))
    delays, gains = np.broadcast_to(delays, shape), np.broadcast_to(gains, shape)
    weights = np.empty((len(frequencies), len(directions), *shape[1:]), complex)
    for c, b, p, a in np.ndindex(weights.shape):
        seconds = delays[c, p, a] - positions[a] @ directions[b] / 299_792_458
        weights[c, b, p, a] = gains[c, p, a] * np.exp(2j * np.pi * frequencies[c] * seconds)
    return weights


def degrees_off(weights, expected):
    assert weights.shape == expected.shape
    return np.abs(np.angle(np.asarray(weights) / expected, deg=True)).max()


def test_long_delays_keep_their_phase_with_x64_off():
    weights = steering_weights(*GEOMETRY, delays=DELAYS)
    assert weights.dtype == np.complex64
    assert degrees_off(weights, formula(delays=DELAYS)) < 1e-4


def test_traced_corrections_leave_concrete_geometry_exact():
    delay, direction = np.float32(rng.normal(0, 1e-9, 5)), np.float32(rng.normal(0, 1e-5, (4, 3)))
    corrected = jax.jit(lambda **corrections: steering_weights(*GEOMETRY, delays=DELAYS, **corrections))
    weights = corrected(gains=GAINS, delay_offsets=delay, direction_offsets=direction)
    expected = formula(directions=DIRECTIONS + direction, delays=DELAYS + delay, gains=GAINS)
    np.testing.assert_allclose(weights, expected, rtol=2e-5)


def test_traced_geometry_is_float32_unless_x64_is_on():
    expected = formula(delays=DELAYS)
    with pytest.warns(RuntimeWarning, match="positions, directions, frequencies, delays as traced float32"):
        assert 0.1 < degrees_off(jax.jit(steering_weights)(*GEOMETRY, delays=DELAYS), expected) < 10
    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        assert degrees_off(jax.jit(steering_weights)(*GEOMETRY, delays=DELAYS), expected) < 1e-4


def test_traced_directions_warn_only_where_they_lose_phase():
    def weights(metres):
        positions = POSITIONS * metres / np.abs(POSITIONS).max()
        traced = jax.jit(lambda directions: steering_weights(positions, directions, FREQUENCIES))(DIRECTIONS)
        return traced, steering_weights(positions, DIRECTIONS, FREQUENCIES)

    with warnings.catch_warnings(action="error"):
        assert degrees_off(*weights(200)) < 0.1
    with pytest.warns(RuntimeWarning, match="got directions as traced"):
        weights(4000)


@pytest.mark.parametrize(
    ("shape", "pols"), [((), 1), ((5,), 1), ((2, 5), 2), ((2, 1), 2), ((3, 1, 5), 1), ((3, 2, 5), 2)]
)
@pytest.mark.parametrize("name", ["delays", "gains"])
def test_delays_and_gains_broadcast(name, shape, pols):
    value = {name: np.random.default_rng(1).uniform(1e-6, 2e-6, shape)}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        weights = steering_weights(*GEOMETRY, **value)
    np.testing.assert_allclose(weights, formula(**value, pols=pols), rtol=2e-6)


def test_lists_integers_and_empty_axes():
    weights = steering_weights([[0, 0, 0], [0, 0, 1]], [[0, 0, 1]], [299_792_458 / 4])
    np.testing.assert_allclose(weights, [[[[1, -1j]]]], atol=1e-6)
    assert steering_weights(POSITIONS, np.empty((0, 3)), FREQUENCIES).shape == (3, 0, 1, 5)


def test_double_precision_corrections_are_not_narrowed():
    with jax.enable_x64():
        assert steering_weights(*GEOMETRY, delays=DELAYS, gains=2.0).dtype == np.complex64
        weights = steering_weights(*GEOMETRY, delays=DELAYS, gains=GAINS.astype(complex))
    np.testing.assert_allclose(weights, formula(delays=DELAYS, gains=GAINS), rtol=1e-9)


def test_vmap_over_offsets():
    offsets = np.float32(rng.normal(0, 1e-5, (2, 3)))
    weights = jax.vmap(lambda offset: steering_weights(*GEOMETRY, direction_offsets=offset))(offsets)
    np.testing.assert_allclose(weights, [formula(directions=DIRECTIONS + o, pols=1) for o in offsets], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "unit", "start"),
    [
        ("direction_offsets", 1e-5, np.zeros((4, 3))),
        ("delay_offsets", 1e-10, np.zeros(5)),
        ("gains", 1, GAINS.astype(complex)),
    ],
)
def test_derivatives_of_beam_power(name, unit, start):
    voltages = np.random.default_rng(2).integers(-4, 5, (3, 6, 2, 5, 2), np.int8)

    @jax.jit
    def power(value):
        weights = steering_weights(*GEOMETRY, delays=DELAYS, **{name: unit * value})
        return beamform_power(voltages, weights, integrate=6, average=True)

    with jax.enable_x64():
        check_grads(power, (jnp.asarray(start),), order=1, modes=("fwd", "rev"))
        expected = jax.grad(lambda value: power(value).sum())(start)
    single = jax.grad(lambda value: power(value).sum())(start)
    np.testing.assert_allclose(single, expected, atol=1e-5 * np.abs(np.asarray(expected)).max())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"positions": POSITIONS.T}, ValueError, r"positions has shape \(3, 5\).*\(antenna, 3\)"),
        ({"directions": DIRECTIONS[0]}, ValueError, r"directions has shape \(3,\).*\(beam, 3\)"),
        ({"directions": [[0, 0, 1], [180, 45, 0]]}, ValueError, r"directions holds \[180.0, 45.0, 0.0\].*unit"),
        ({"frequencies": 1e9}, ValueError, r"frequencies has shape \(\).*\(channel,\)"),
        ({"delays": np.zeros(4)}, ValueError, r"delays has shape \(4,\).*\(3, 1, 5\)"),
        ({"gains": np.ones((1, 3, 2, 5))}, ValueError, r"gains has shape \(1, 3, 2, 5\)"),
        ({"delays": np.zeros((2, 5)), "gains": np.ones((3, 5))}, ValueError, r"gains has shape \(3, 5\).*\(3, 2, 5\)"),
        ({"direction_offsets": np.zeros(2)}, ValueError, r"direction_offsets has shape \(2,\).*\(4, 3\)"),
        ({"frequencies": np.ones(4), "gains": np.ones((4, 5))}, ValueError, "gains has shape .* would mean 4 pols"),
        ({"delay_offsets": 1j}, TypeError, "delay_offsets has dtype complex128.*real"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        steering_weights(**{"positions": POSITIONS, "directions": DIRECTIONS, "frequencies": FREQUENCIES} | change)
