"""Beamformers with a complex64 operand, and their gradients, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
from operations.beamform import TOLERANCE, beams, each_way
from operations.beamform_float import cotangents, detected, function, operand
from support import assert_close, complex64

F, I8 = "complex64", "int8"

# The detector and its window; the voltages' dtype, samples and pols; the weights' dtype, beams and pols; antennas.
CASES = [
    ("coherency", 40, F, 440, 1, F, 33, 2, 38),
    ("coherency", 3, F, 201, 2, F, 5, 1, 61),
    ("coherency", 1, I8, 1001, 2, F, 5, 2, 33),
    ("coherency", 80, F, 160, 2, I8, 70, 2, 64),
    ("coherency", 7, I8, 7, 1, F, 33, 2, 1000),
    ("coherency", 6, I8, 42, 2, F, 33, 2, 200),
    ("power", 16, I8, 1120, 2, F, 130, 2, 64),
    ("power", 8, I8, 200, 2, F, 65, 2, 65),
    ("power", 1001, I8, 1001, 2, F, 1, 2, 129),
    ("power", 1, F, 1, 1, F, 1, 1, 1),
    ("power", 4, I8, 12, 2, F, 300, 1, 20),
    ("power", 1, F, 7, 3, I8, 33, 3, 3),
    ("power", 5, F, 335, 2, F, 70, 2, 300),
    ("power", 70000, F, 140000, 1, F, 2, 2, 2),
    ("coherency", 40, F, 33000, 1, F, 3, 2, 14),
    ("power", 1, F, 32771, 2, F, 2, 1, 4),
    ("voltage", 1, F, 32768, 2, F, 1, 2, 2),
    ("power", 6, F, 42, 2, F, 1, 1, 130),
    ("coherency", 7, F, 35, 2, F, 1, 2, 1000),
    ("voltage", 1, I8, 9, 1, F, 1, 2, 260),
    ("voltage", 1, F, 131, 2, F, 33, 2, 40),
    ("voltage", 1, I8, 70, 1, F, 5, 3, 44),
    ("voltage", 1, F, 65, 2, I8, 70, 1, 300),
]
cases = pytest.mark.parametrize(
    "case",  # The sanitizer takes those with an odd number of antennas.
    [pytest.param(case, id="-".join(map(str, case)), marks=[pytest.mark.ragged] * (case[-1] % 2)) for case in CASES],
)


def operands(rng, case):
    _, _, x_dtype, samples, x_pols, w_dtype, count, w_pols, antennas = case
    return operand(rng, x_dtype, 2, samples, x_pols, antennas), operand(rng, w_dtype, 2, count, w_pols, antennas)


def like(rng, result):
    return complex64(rng, *result.shape) if result.dtype == F else rng.standard_normal(result.shape, np.float32)


def skip_unless_served(implementation, x, w):
    if implementation in ("cuda_simt", "pallas") and x.dtype != w.dtype:
        pytest.skip("the implementation does not serve mixed dtypes")


def averaging_even_windows(case, implementation):
    """The case's function, and what it divides its sums by."""
    if case[1] % 2:
        return function(*case[:2], implementation=implementation), 1
    return function(*case[:2], implementation=implementation, average=True), case[1]


@cases
def test_sizes_and_windows(case, implementation, rng):
    x, w = operands(rng, case)
    skip_unless_served(implementation, x, w)
    forward, divisor = averaging_even_windows(case, implementation)
    for way in each_way(implementation, case[-1]):
        with way:
            assert_close(forward(x, w), detected(*case[:2], x, w) / divisor, TOLERANCE)


@cases
def test_gradients(case, implementation, rng):
    if implementation in ("cuda_simt", "pallas"):
        pytest.skip("its gradient is the default's")
    x, w = operands(rng, case)
    forward, divisor = averaging_even_windows(case, implementation)
    cotangent = like(rng, jax.eval_shape(forward, x, w))
    pulled = jax.jit(lambda x, w, cotangent: jax.vjp(forward, x, w)[1](cotangent))(x, w, cotangent)
    expected = cotangents(*case[:2], x, w, cotangent)
    for primal, got, wanted in zip((x, w), pulled, expected, strict=True):
        if primal.dtype != np.int8:
            assert_close(got, wanted / divisor, 2 * TOLERANCE)


@pytest.mark.parametrize(("detector", "integrate"), [("voltage", 1), ("power", 2), ("coherency", 6)])
def test_short_items_that_share_weights_join_up_in_chunks(detector, integrate, monkeypatch, rng):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", 0)
    x, w, forward = complex64(rng, 23, 6, 2, 3), complex64(rng, 5, 2, 3), function(detector, integrate)
    result, backward = jax.vjp(jax.vmap(forward, (0, None)), x, w)
    cotangent = like(rng, result)
    for_x, for_each = cotangents(detector, integrate, x, np.stack([w] * 23), cotangent)
    assert_close(result, detected(detector, integrate, x, w), TOLERANCE)
    assert_close(backward(cotangent), (for_x, for_each.sum(0)), 2 * TOLERANCE)


def test_antennas_of_very_different_levels(implementation, rng):
    """Weights that undo gains of 1e-15 to 1e15, and that flag an antenna at 1e30. No shared scale could serve."""
    levels = np.float32(10.0 ** rng.integers(-15, 16, 40))
    x, w = complex64(rng, 24, 2, 40) * levels, complex64(rng, 5, 2, 40) / levels
    x[..., 7], w[..., 7] = 1e30, 0
    assert_close(jaxdsp.beamform(x, w, implementation=implementation), beams(x, w), TOLERANCE)


def test_nan_stays_in_its_window_and_beam(implementation, rng):
    x, w = complex64(rng, 60, 2, 13), complex64(rng, 6, 2, 13)
    x[24, 0, 0], w[2, 1, 12] = np.nan, np.nan
    power = jaxdsp.beamform_power(x, w, integrate=3, implementation=implementation)
    np.testing.assert_array_equal(np.isnan(power), (np.arange(6) == 2)[:, None] | (np.arange(20) == 8))


def test_a_coherent_sum_does_not_drift(implementation, rng):
    """Tensor cores round toward zero, which adds up when all 2,000 products have the same sign."""
    x, w = (rng.uniform(1, 2, (n, 1, 2000)).astype(np.complex64) for n in (16, 8))
    for way in each_way(implementation, 2000):
        with way:
            assert_close(jaxdsp.beamform(x, w, implementation=implementation), beams(x, w), TOLERANCE)


def test_a_long_window_of_equal_samples_does_not_drift(implementation):
    x, w = np.full((51200, 2, 3), 0.7 - 0.1j, np.complex64), np.full((9, 2, 3), 0.3j, np.complex64)
    power = jaxdsp.beamform_power(x, w, integrate=51200, average=True, implementation=implementation)
    assert_close(power, detected("power", 1, x[:1], w), 2 * TOLERANCE)


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("highest", 0, 4e-7), ("high", 1e-6, 1e-5), ("default", 1e-3, 4e-3)]
)
@pytest.mark.parametrize("dtype", [F, I8])
def test_precision(precision, least, most, dtype, implementation, rng):
    x, w = operand(rng, dtype, 64, 2, 64), complex64(rng, 16, 2, 64)
    skip_unless_served(implementation, x, w)
    y = np.asarray(jaxdsp.beamform(x, w, precision=precision, implementation=implementation))
    error = np.linalg.norm(y - beams(x, w)) / np.linalg.norm(y)
    assert least <= error <= most if implementation == "cuda" else error <= 4e-7


@pytest.mark.gpu
def test_many_channels_with_shared_weights(implementation, rng):
    x, w = complex64(rng, 70000, 2, 1, 3), complex64(rng, 2, 2, 3)
    coherency = jaxdsp.beamform_coherency(x, w, integrate=2, implementation=implementation)
    assert_close(coherency, detected("coherency", 2, x, w), TOLERANCE)


@pytest.mark.large
def test_more_than_two_billion_elements(rng):
    """One item's voltages, and its beams' power, each pass 2^31 elements."""
    period, repeats = operand(rng, I8, 1021, 2, 32), 34000
    x, w = jnp.tile(jnp.asarray(period), (repeats, 1, 1, 1)), complex64(rng, 64, 2, 32)
    assert min(x.size // 2, len(x) * len(w)) > 2**31
    assert_close(jaxdsp.beamform_power(x, w)[:, -1021:], detected("power", 1, period, w), TOLERANCE)
    gradient = jax.grad(lambda w, x: jaxdsp.beamform_power(x, w, integrate=1021).sum())(w, x)
    expected = cotangents("power", 1021, period[None], w[None], np.full((1, 64, 1), repeats))[1][0]
    assert_close(gradient, expected, 2 * TOLERANCE)
