import jax
import numpy as np
import pytest

from jaxdsp import quantize


def test_rounds_half_to_even_and_clips_symmetrically():
    x = np.complex64([0.25 + 0.75j, 1.25 - 0.25j, -0.75 - 1.25j, 63.75 - 64j, 1e30 - 1e30j])
    result = quantize(x, 2)
    assert result.dtype == np.int8
    np.testing.assert_array_equal(result, [[0, 2], [2, 0], [-2, -2], [127, -127], [127, -127]])


def test_a_non_finite_part_leaves_the_other_alone():
    x = np.float32([[np.nan, 3], [np.inf, -5], [7, -np.inf]]).view(np.complex64)[:, 0]
    np.testing.assert_array_equal(quantize(x, 1.0), [[0, 3], [127, -5], [7, -127]])
    np.testing.assert_array_equal(quantize(x, np.nan), np.zeros((3, 2)))


@pytest.mark.parametrize("scale", [np.int8([1, 30, 90]), np.float32([[0.7], [55.1]]), np.complex64(32j)])
def test_scale_broadcasts(scale):
    x = np.random.default_rng(0).standard_normal((4, 2, 3, 2), np.float32).view(np.complex64)[..., 0]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result = quantize(x, scale)
    scaled = x.astype(complex) * scale
    np.testing.assert_array_equal(result, np.rint(np.stack([scaled.real, scaled.imag], -1)).clip(-127, 127))


def test_complex128_is_not_narrowed():
    with jax.enable_x64():
        np.testing.assert_array_equal(quantize(np.complex128(0.5 + 1e-12), 1), [1, 0])


def test_bad_input():
    with pytest.raises(TypeError, match=r"x has dtype float32.*complex64"):
        quantize(np.ones(2, np.float32), 1)
    with pytest.raises(ValueError, match=r"scale has shape \(3,\).*\(2,\)"):
        quantize(np.ones(2, np.complex64), np.ones(3))
