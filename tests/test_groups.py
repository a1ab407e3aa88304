"""A CPU takes the items of a large batch, and the rows of a large item, a few at a time."""

import jax
import numpy as np
import pytest
from binary_oracle import convolve, signs

import jaxdsp
from operations.beamform import TOLERANCE, power
from operations.correlate import visibilities
from support import assert_close, complex64, int8


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_ragged_groups_of_operands_that_broadcast(rng):
    x, w = int8(rng, 7, 1, 4000, 2, 9, 2), complex64(rng, 1, 2, 3, 2, 9)
    assert_close(jaxdsp.beamform_power(x, w, integrate=8), power(x, w, 8), TOLERANCE)


def test_the_gradient_of_shared_weights_counts_each_item_once(rng):
    x, w = int8(rng, 7, 9000, 2, 9, 2), complex64(rng, 3, 2, 9)
    gradient = jax.grad(lambda w: jaxdsp.beamform_power(x, w, integrate=9000).sum())(w)
    matrices = np.einsum("cpipj->pij", visibilities(x))
    assert_close(gradient, 2 * np.einsum("pij,bpj->bpi", matrices, w.conj()), 1e-5)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jaxdsp.correlate, [(64, 16384, 2, 64)]),
        (jaxdsp.correlate, [(2**21, 2, 32)]),
        (jaxdsp.incoherent_power, [(64, 16384, 2, 64)]),
        (jaxdsp.beamform_power, [(64, 1, 2, 64), (64, 16384, 2, 64)]),
    ],
)
def test_a_gigabyte_of_complex_operands_is_not_copied(function, shapes):
    compiled = function.lower(*(jax.ShapeDtypeStruct(shape, np.complex64) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


def test_binary_products_take_a_few_rows_or_images_at_a_time(rng):
    a, b = rng.standard_normal((1001, 40), np.float32), rng.standard_normal((40, 1100), np.float32)
    assert_close(jaxdsp.binary_matmul(a, b), signs(a) @ signs(b))
    x, kernel = rng.standard_normal((7, 30, 30, 3), np.float32), rng.standard_normal((2, 2, 3, 200), np.float32)
    assert_close(jaxdsp.binary_conv(x, kernel), convolve(signs(x), signs(kernel), ((0, 1), (0, 1))))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1000, 2100), (700, 1100, 1)])
def test_thin_truncated_products_take_short_runs_or_few_rows(rng, rows, depth, columns):
    a, b = (rng.integers(-128, 128, shape).astype(np.float32) for shape in [(rows, depth), (depth, columns)])
    assert_close(jaxdsp.approx_matmul(a, b, jaxdsp.Truncated(8)), a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("samples", [1, 511, 512, 513])
def test_correlations_of_few_samples_are_exact_at_the_largest_sums(rng, samples):
    x = np.where(rng.random((5, samples, 1, 300, 2)) < 0.002, np.int8(-127), np.int8(-128))
    expected = visibilities(x)
    assert_close(jaxdsp.correlate(x, dtype=np.int32), np.stack([expected.real, expected.imag], -1))
