"""The beamformers against NumPy in complex128, which holds sums of int8 operands exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
from jaxdsp import _beamform_reference
from jaxdsp._operation import Site
from operations.beamform import TOLERANCE, beams, coherency, each_way, incoherent, power
from support import assert_close, complex64, int8, small_gpu


def check(detector, x, w, integrate, implementation):
    """Beam voltages of int8 operands are exact, and all else has float32 accuracy."""
    if detector == "voltage":
        exact = x.dtype == w.dtype == np.int8
        return assert_close(
            jaxdsp.beamform(x, w, implementation=implementation), beams(x, w), 0 if exact else TOLERANCE
        )
    function, oracle = (jaxdsp.beamform_power, power) if detector == "power" else (jaxdsp.beamform_coherency, coherency)
    assert_close(function(x, w, integrate=integrate, implementation=implementation), oracle(x, w, integrate), TOLERANCE)


def operands(rng, samples, pols, antennas, count, integer=True, channels=2):
    shapes = (channels, samples, pols[0], antennas), (channels, count, pols[1], antennas)
    return [int8(rng, *shape, 2) if integer else complex64(rng, *shape) for shape in shapes]


@pytest.mark.parametrize(
    ("detector", "samples", "pols", "antennas", "count", "integrate"),
    [
        ("voltage", 1, (1, 1), 1, 1, 1),
        ("voltage", 7, (2, 2), 300, 33, 1),
        ("voltage", 130, (3, 1), 64, 270, 1),
        ("power", 1001, (2, 2), 3, 5, 1),
        ("power", 1001, (1, 1), 61, 33, 7),
        ("power", 1001, (1, 2), 33, 1, 1001),
        ("power", 130, (2, 1), 90, 70, 1),
        ("power", 240, (2, 2), 129, 133, 3),
        ("power", 2080, (2, 2), 64, 300, 16),
        ("power", 240, (3, 3), 24, 5, 80),
        ("power", 160, (2, 2), 1001, 130, 16),
        ("power", 390, (1, 3), 520, 133, 1),
        ("power", 2100, (2, 1), 200, 20, 2100),
        ("voltage", 131, (2, 2), 457, 70, 1),
        ("voltage", 128, (3, 3), 640, 9, 1),
        ("coherency", 140, (2, 2), 448, 100, 7),
        ("coherency", 129, (1, 2), 899, 50, 1),
        ("coherency", 7, (2, 2), 2056, 45, 1),
        ("coherency", 400, (1, 2), 38, 7, 40),
        ("coherency", 1040, (2, 1), 32, 140, 80),
        ("coherency", 5003, (2, 2), 5, 3, 5003),
    ],
)
def test_int8_of_any_size(implementation, rng, detector, samples, pols, antennas, count, integrate):
    x, w = operands(rng, samples, pols, antennas, count)
    above = np.stack([w[0], np.maximum(w[1], -127)])  # Kernels take a shorter path where no weight is -128.
    for way in each_way(implementation, antennas):
        with way:
            check(detector, x, w, integrate, implementation)
            check(detector, x, above, integrate, implementation)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("detector", "samples", "pols", "antennas", "count", "integrate"),
    [("voltage", 7, (2, 2), 61, 33, 1), ("power", 1001, (1, 1), 3, 5, 1001), ("coherency", 160, (1, 2), 129, 1, 80)],
)
def test_complex64_of_any_size(implementation, rng, detector, samples, pols, antennas, count, integrate):
    check(detector, *operands(rng, samples, pols, antennas, count, integer=False), integrate, implementation)


def test_every_pair_of_extremes_is_exact(implementation):
    pairs = np.array([(re, im) for re in (-128, -127, 0, 127) for im in (-128, -127, 0, 127)], np.int8)
    x = w = np.broadcast_to(pairs[:, None, None], (16, 2, 64, 2))
    check("voltage", x, w, 1, implementation)
    assert jaxdsp.beamform(x, w, implementation=implementation)[0, 0, 0] == 64 * 32768j


@pytest.mark.ragged
def test_a_few_long_sums_are_rounded_once(implementation, rng):
    x, w = (rng.integers(-128, -120, (n, 1, 4001, 2), np.int8) for n in (5, 3))
    check("voltage", x, w, 1, implementation)


def test_power_beyond_int32(implementation):
    x, w = np.full((4, 1, 64, 2), (127, 0), np.int8), np.full((1, 1, 64, 2), (6, 0), np.int8)
    assert_close(jaxdsp.beamform_power(x, w, implementation=implementation), np.full((1, 4), 48768.0**2))


@pytest.mark.parametrize("name", [None, pytest.param("cuda_simt", marks=pytest.mark.gpu)])
def test_sums_over_antennas_never_wrap(name, rng):
    x, w = np.full((2, 1, 70_001, 2), -128, np.int8), np.full((1, 1, 70_001, 2), -128, np.int8)
    x[1] = rng.integers(-128, -124, x[1].shape)
    assert abs(beams(x, w)).min() > 2**31
    check("voltage", x, w, 1, name)
    assert_close(jaxdsp.incoherent_power(x), incoherent(x), 1e-7)


def test_a_million_equal_samples_keep_float32_accuracy(implementation):
    x, w = np.full((1_000_000, 1, 3, 2), (-128, 77), np.int8), np.full((1, 1, 3, 2), (-128, 53), np.int8)
    mean = jaxdsp.beamform_power(x, w, integrate=len(x), average=True, implementation=implementation)
    assert_close(mean, power(x[:1], w), 3e-6)


def test_signal_in_one_antenna_of_each_pol(implementation):
    x = np.zeros((4, 2, 2, 2), np.int8)
    x[:, 0, 0], x[:, 1, 1] = (0, 3), (2, 0)
    w = np.full((1, 1, 2, 2), (1, 0), np.int8)
    result = jaxdsp.beamform_coherency(x, w, integrate=4, average=True, implementation=implementation)
    assert result.tolist() == [[[9, 4, 0, 6]]]


def test_70000_channels(implementation, rng):
    if implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("the interpreter has no grid limit to test, and is slow")
    check("power", *operands(rng, 2, (1, 1), 3, 2, channels=70_000), 2, implementation)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("detector", "samples", "antennas", "count"),
    [("power", 3621, 61, 261), ("coherency", 3621, 38, 133), ("voltage", 3621, 3, 40), ("power", 411, 701, 99)],
)
def test_a_block_takes_many_tiles(implementation, rng, detector, samples, antennas, count):
    with small_gpu(1):
        check(detector, *operands(rng, samples, (2, 2), antennas, count), 3, implementation)


@pytest.mark.large
def test_operand_and_result_above_2_to_the_31(implementation, rng):
    x, w = int8(rng, 1021, 1, 64, 2), int8(rng, 130, 1, 64, 2)
    repeats = (2, 8500)
    tall = jnp.tile(x, (*repeats, 1, 1, 1))
    result = jaxdsp.beamform_power(tall, w, implementation=implementation)
    assert min(tall.size, result.size) > 2**31
    assert_close((result[0, :, :1021], result[-1, :, -1021:]), (power(x, w),) * 2, TOLERANCE)


@pytest.mark.parametrize(("detector", "integrate"), [("voltage", 1), ("power", 3), ("coherency", 201)])
def test_reference_in_small_tiles(rng, detector, integrate):
    x, w = complex64(rng, 201, 2, 3), complex64(rng, 17, 2, 3)

    def energy_and_gradients(items):
        def energy(x, w):
            result = _beamform_reference.beamform(
                Site(items, "cpu"), x, w, detector=detector, integrate=integrate, average=False
            )
            return (abs(result) ** 2).sum(), result

        return jax.jit(jax.grad(energy, (0, 1), has_aux=True))(x, w)

    (gradients, result), (whole_gradients, _) = energy_and_gradients(items=5000), energy_and_gradients(items=1)
    oracle = {"voltage": lambda x, w, _: beams(x, w), "power": power, "coherency": coherency}[detector]
    assert_close(result, oracle(x, w, integrate), TOLERANCE)
    assert_close(gradients, whole_gradients, 1e-5)


def test_reference_as_it_runs_off_the_cpu(rng):
    x, w = int8(rng, 7, 2, 601, 2), int8(rng, 3, 2, 601, 2)
    x[0], w[0] = -128, -128
    reference = functools.partial(_beamform_reference.beamform, Site(1, "other"), integrate=1, average=False)
    assert_close(jax.jit(reference, static_argnames="detector")(x, w, detector="voltage"), beams(x, w))


def test_complex128_keeps_its_precision(rng):
    x, w = int8(rng, 6, 2, 5, 2), rng.standard_normal((3, 2, 5, 2)).view(np.complex128)[..., 0]
    with jax.enable_x64(True):
        assert_close(jaxdsp.beamform_coherency(x, w, integrate=3), coherency(x, w, 3), 1e-14)
        assert_close(jaxdsp.beamform(w, w.astype(np.complex64)), beams(w, w.astype(np.complex64)), 1e-14)
        assert_close(jaxdsp.incoherent_power(w), incoherent(w), 1e-14)


@pytest.mark.parametrize(("samples", "antennas", "count"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty_axes(implementation, rng, samples, antennas, count):
    x, w = operands(rng, samples, (2, 2), antennas, count)
    for detector in ("voltage", "power", "coherency"):
        check(detector, x, w, 2, implementation)


@pytest.mark.parametrize(
    ("shape", "integrate"), [((3, 1001, 2, 61), 7), ((80, 1, 1), 80), ((0, 2, 3), 1), ((4, 2, 0), 2)]
)
def test_incoherent_power(rng, shape, integrate):
    for x in (int8(rng, *shape, 2), complex64(rng, *shape)):
        mean = jaxdsp.incoherent_power(x, integrate=integrate, average=True)
        assert_close(mean, incoherent(x, integrate) / integrate, TOLERANCE)


def test_beanfarmer_layout_needs_no_transpose(rng):
    """Flat buffers in its order: antenna fastest, then pol, then time or beam, then channel."""
    channels, samples, count, antennas, accumulate = 2, 4, 3, 4, 2
    flat_x, flat_w = int8(rng, channels * samples * 2 * antennas, 2), int8(rng, channels * count * 2 * antennas, 2)
    expected = np.zeros(channels * count * samples // accumulate)
    for channel, beam, sample, pol in np.ndindex(channels, count, samples, 2):
        x = flat_x[((channel * samples + sample) * 2 + pol) * antennas :][:antennas] @ [1, 1j]
        w = flat_w[((channel * count + beam) * 2 + pol) * antennas :][:antennas] @ [1, 1j]
        expected[((channel * count + beam) * samples + sample) // accumulate] += abs(x @ w) ** 2
    x, w = flat_x.reshape(channels, samples, 2, antennas, 2), flat_w.reshape(channels, count, 2, antennas, 2)
    assert_close(jaxdsp.beamform_power(x, w, integrate=accumulate).ravel(), expected, TOLERANCE)


def zeros(*shape, dtype=np.int8):
    return np.zeros(shape, dtype)


X, W = zeros(8, 2, 3, 2), zeros(5, 2, 3, 2)


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "message"),
    [
        (X.astype(np.int16), W, {}, TypeError, "voltages has dtype int16"),
        (X, W.astype(np.uint8), {}, TypeError, "weights has dtype uint8"),
        (X, zeros(5, 2, 3, dtype=np.float32), {}, TypeError, "weights has dtype float32"),
        (X[..., 0], W, {}, ValueError, r"voltages has shape \(8, 2, 3\)"),
        (X, zeros(2, 3, dtype=np.complex64), {}, ValueError, r"weights has shape \(2, 3\)"),
        (X, zeros(5, 2, 4, 2), {}, ValueError, "weights has 4 antennas.* the 3 of voltages"),
        (X, zeros(5, 3, 3, 2), {}, ValueError, "weights has 3 pols.* 1 or the 2 of voltages"),
        (X[:, :1], W[:, :1], {}, ValueError, "voltages has 1 pols and weights has 1, but a coherency needs 2"),
        (zeros(2, *X.shape), zeros(3, *W.shape), {}, ValueError, r"voltages has \(2,\) and weights has \(3,\)"),
        (X, W, {"integrate": 3}, ValueError, "integrate is 3, but must divide the 8 samples"),
        (X, W, {"integrate": 0}, ValueError, "integrate is 0"),
        (X, W, {"integrate": 2.0}, TypeError, "integrate is 2.0"),
        (X, W, {"precision": "low"}, ValueError, "precision is 'low'"),
        (X, W, {"implementation": "fast"}, ValueError, "implementation is 'fast'"),
    ],
)
def test_bad_input_is_named(x, w, options, error, message):
    with pytest.raises(error, match=message):
        jaxdsp.beamform_coherency(x, w, **options)


@pytest.mark.parametrize("name", ["cuda_simt", "pallas"])
def test_mixed_operands_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"implementation='{name}' cannot serve"):
        jaxdsp.beamform(X, zeros(5, 2, 3, dtype=np.complex64), implementation=name)
