import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
from jaxdsp._tiles import product_in_runs
from jaxdsp._wide import Wide
from operations.correlate import visibilities
from support import assert_close, complex64, int8


@pytest.fixture
def correlate(implementation):
    return functools.partial(jaxdsp.correlate, implementation=implementation)


def as_pairs(matrix):
    return np.stack([matrix.real, matrix.imag], -1).astype(np.int64)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("inputs", "samples"),
    [
        (1, 1),
        (3, 7),
        (33, 1001),
        (61, 7),
        (64, 640),
        (66, 515),
        (90, 512),
        (104, 700),
        (122, 1001),
        (128, 576),
        (129, 1),
        (129, 1001),
        (144, 640),
        (152, 1100),
        (159, 523),
        (300, 1001),
        (184, 600),
        (256, 520),
    ],
)
def test_any_size_is_exact(correlate, rng, inputs, samples):
    x = int8(rng, 3, samples, 1, inputs, 2)
    assert_close(correlate(x), visibilities(x))


@pytest.mark.parametrize(("inputs", "samples"), [(1, 2**18), (2, 90_003), (5, 12_003)])
def test_much_data_of_few_inputs_is_exact(correlate, implementation, rng, inputs, samples):
    if implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("the interpreter takes minutes")
    x = int8(rng, 2**23 // (inputs * samples) + 1, samples, 1, inputs, 2)
    assert_close(correlate(x), visibilities(x))


@pytest.mark.parametrize("inputs", [2, 100, 150, 200])
def test_extreme_values_are_exact(correlate, rng, inputs):
    x = rng.choice(np.array([-128, 127], np.int8), (3, 600, 1, inputs, 2))
    x[0], x[1, ..., 0] = -128, -128
    assert_close(correlate(x, dtype=jnp.int32), as_pairs(visibilities(x)))


@pytest.mark.parametrize("samples", [65_535, 65_536, 1_000_000])
def test_long_sums_do_not_wrap(correlate, samples):
    x = np.full((samples, 1, 2, 2), -128, np.int8)
    assert_close(correlate(x), np.full((1, 2, 1, 2), 32768.0 * samples))


def test_long_sums_are_rounded_once_or_kept_whole(correlate, rng):
    x = int8(rng, 200_003, 1, 1, 2) | (int8(rng, 200_003, 2, 3, 2) & 15)  # Correlated, so that the sums are large.
    expected = visibilities(x)
    assert abs(expected.real).min() > 2**31
    assert_close(correlate(x), expected)
    with jax.enable_x64(True):
        whole = correlate(x, dtype=jnp.int64)
    assert whole.dtype == np.int64
    assert_close(whole, as_pairs(expected))


def test_wide_sums_round_as_numpy_does(rng):
    ties = [(2**24 + odd << shift) + nudge for odd in (1, 3) for shift in (0, 7, 8, 9, 30) for nudge in (-1, 0, 1)]
    values = np.array([0, 2**31, 2**32, *ties, *(rng.integers(2**62, size=500) >> rng.integers(62, size=500))])
    values = np.concatenate([values, -values])
    wide = Wide(jnp.asarray((values >> 32).astype(np.int32)), jnp.asarray(values.astype(np.uint32)))
    assert_close(jax.jit(Wide.to_float32)(wide), values.astype(np.float32))


def test_many_channels(correlate, implementation, rng):
    if implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("the interpreter has no limit on its grid, and takes minutes")
    x = int8(rng, 70_000, 4, 1, 3, 2)
    assert_close(correlate(x), visibilities(x))


@pytest.mark.parametrize("integrate", [1, 3, 40, 80, 240])
def test_windows(correlate, rng, integrate):
    x = int8(rng, 240, 1, 5, 2)
    expected = visibilities(x.reshape(-1, integrate, 1, 5, 2))
    assert_close(correlate(x, integrate=integrate, average=True), expected / integrate, 2e-7)


def test_phase_is_first_minus_second(correlate):
    phases = np.array([0.3, -1.1, 1.2])
    x = np.rint(120 * np.stack([np.cos(phases), np.sin(phases)], -1)).astype(np.int8)
    angles = np.angle(correlate(x[None, None])[0, :, 0, :])
    np.testing.assert_allclose(angles, phases[:, None] - phases, atol=0.01)


def test_cross_hands_land_in_the_right_places(correlate):
    x = np.zeros((4, 2, 3, 2), np.int8)
    x[:, 0, 0], x[:, 1, 1] = (0, 2), (3, 0)  # 2j in antenna 0's X, and 3 in antenna 1's Y.
    expected = np.zeros((2, 3, 2, 3), complex)
    expected[0, 0, 0, 0], expected[1, 1, 1, 1], expected[0, 0, 1, 1], expected[1, 1, 0, 0] = 16, 36, 24j, -24j
    assert_close(matrix := correlate(x), expected)
    listed, antennas = jaxdsp.baselines(matrix)
    assert antennas.tolist() == [[0, 0], [0, 1], [0, 2], [1, 1], [1, 2], [2, 2]]
    assert_close(listed[1], np.array([[0, 24j], [0, 0]]))


def test_baselines_of_batched_integer_sums(rng):
    x = int8(rng, 3, 9, 2, 4, 2)
    listed, antennas = jaxdsp.baselines(jaxdsp.correlate(x, dtype=jnp.int32), autos=False)
    expected = as_pairs(visibilities(x))
    assert len(antennas) == 6
    assert_close(listed, np.stack([expected[:, :, i, :, j] for i, j in antennas], 1))


@pytest.mark.parametrize("shape", [(0, 2, 3, 2), (5, 0, 3, 2), (5, 2, 0, 2), (0, 5, 2, 3, 2)])
def test_empty_axes(correlate, shape):
    x = np.zeros(shape, np.int8)
    assert_close(correlate(x), visibilities(x))


def test_complex128_keeps_its_precision(rng):
    x = complex64(rng, 50, 2, 3).astype(np.complex128) / 3
    with jax.enable_x64(True):
        assert_close(jaxdsp.correlate(x), visibilities(x), 1e-14)


def test_long_complex_sums_have_float32_accuracy(rng):
    x = complex64(rng, 2_500_000, 1, 2) + np.complex64(3)
    assert_close(jaxdsp.correlate(x), visibilities(x), 2e-6)


@pytest.mark.parametrize("rows", [5, 96, 101])
def test_a_product_in_runs_leaves_no_row_out(rng, rows):
    a, b = complex64(rng, rows, 3), complex64(rng, rows, 2)
    assert_close(product_in_runs(a, b, 16), a.T.astype(complex) @ b, 2e-6)


@pytest.mark.large
@pytest.mark.parametrize(("channels", "samples", "inputs"), [(1100, 8192, 128), (1, 2**24 + 5, 66), (66, 2, 4096)])
def test_more_than_2_to_the_31_elements(correlate, implementation, rng, channels, samples, inputs):
    if implementation in ("reference", "pallas") and inputs > 1000:
        pytest.skip("its Gram matrix needs twice the result's memory again")
    tail = int8(rng, 2, 1, inputs, 2)
    x = jax.jit(lambda: jnp.zeros((channels, samples, 1, inputs, 2), jnp.int8).at[-1, -2:].set(tail))()
    result = correlate(x, dtype=jnp.int32 if inputs > 1000 else None)
    assert max(x.size, result.size) > 2**31
    assert_close(result[-1], as_pairs(visibilities(tail)) if inputs > 1000 else visibilities(tail))
    assert channels == 1 or not result[0].any()


@pytest.mark.parametrize(
    ("shape", "given", "options", "error", "message"),
    [
        ((8, 2, 3, 2), np.int16, {}, TypeError, "voltages has dtype int16, but must be complex64, or int8"),
        ((8, 2, 3, 2), np.uint8, {}, TypeError, "voltages has dtype uint8"),
        ((8, 2, 3), np.float32, {}, TypeError, "voltages has dtype float32"),
        ((8, 2, 3, 4), np.int8, {}, ValueError, r"voltages has shape \(8, 2, 3, 4\).*time, pol, antenna, 2"),
        ((8, 3), np.complex64, {}, ValueError, r"voltages has shape \(8, 3\).*time, pol, antenna"),
        ((8, 2, 3, 2), np.int8, {"integrate": 3}, ValueError, "integrate is 3, but must divide the 8 samples"),
        ((8, 2, 3, 2), np.int8, {"integrate": 0}, ValueError, "integrate is 0, but must be at least 1"),
        ((8, 2, 3, 2), np.int8, {"integrate": 2.0}, TypeError, "integrate is 2.0, but must be an integer"),
        ((0, 2, 3, 2), np.int8, {"average": True}, ValueError, "needs at least one sample"),
        ((65536, 1, 1, 2), np.int8, {"dtype": np.int32}, ValueError, "at most 65,535 samples, but a window has 65,536"),
        ((8, 2, 3, 2), np.int8, {"dtype": np.int64}, ValueError, "dtype is int64, which needs x64 on"),
        ((8, 2, 3, 2), np.int8, {"dtype": np.int32, "average": True}, ValueError, "average=True needs a complex"),
        ((8, 2, 3), np.complex64, {"dtype": np.int32}, TypeError, "dtype is int32, but for complex64 voltages"),
        ((8, 2, 3, 2), np.int8, {"implementation": "fast"}, ValueError, "implementation is 'fast'.*'cuda_simt'"),
    ],
)
def test_bad_input_is_named_while_tracing(shape, given, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(jaxdsp.correlate, **options), jax.ShapeDtypeStruct(shape, given))
