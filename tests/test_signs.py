import binary_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxdsp import binary_matmul, pack_signs, sign, unpack_signs


def special_values(dtype):
    info = jnp.finfo(dtype)
    tiny, least = float(info.tiny), float(info.smallest_subnormal)
    plus = [0.0, -0.0, least, -least, least - tiny, tiny, 300, np.inf]
    minus = [np.nan, -np.nan, -tiny, -300, -np.inf]
    return np.array(plus + minus).astype(dtype), np.array([1] * len(plus) + [-1] * len(minus))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_zeros_and_subnormals_are_plus_and_nan_is_minus(dtype):
    x, expected = special_values(dtype)
    assert sign(x).dtype == dtype
    assert_array_equal(sign(x).astype(int), expected)
    assert_array_equal(pack_signs(x), oracle.pack(expected))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_products_pack_special_values_alike(dtype, implementation):
    x, expected = special_values(dtype)
    a = np.repeat(x[:, None], 40, 1)
    assert_array_equal(binary_matmul(a, a.T, implementation=implementation), 40 * np.outer(expected, expected))


def test_large_and_tiny_values_keep_their_sign_under_grad():
    x = np.float32([1e8, -1e8, -1e-40])
    assert_array_equal(jax.jvp(sign, (x,), (np.ones_like(x),))[0], [1, -1, 1])
    assert_array_equal(sign(np.int8([-128, -1, 0, 127])), np.int8([-1, -1, 1, 1]), strict=True)


@pytest.mark.parametrize(
    ("surrogate", "slopes"),
    [
        ("clipped", [0, 1, 1, 1, 1, 0]),
        ("identity", [1, 1, 1, 1, 1, 1]),
        ("triangle", [0, 0, 2, 1.5, 0, 0]),
        (lambda x: x * x, [2.25, 1, 0, 0.0625, 1, 4]),
    ],
)
def test_surrogate_gradients_in_both_modes(surrogate, slopes):
    x = np.float32([-1.5, -1, 0, 0.25, 1, 2])
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_array_equal(jacobian(lambda x: sign(x, surrogate=surrogate))(x), np.diag(slopes))


def test_second_derivative_is_that_of_the_surrogate():
    assert_allclose(jax.grad(jax.grad(lambda x: sign(x, surrogate=jnp.cos)))(0.5), -np.sin(0.5), rtol=1e-6)


def test_a_surrogate_may_depend_on_a_traced_temperature():
    def loss(x, temperature):
        options = {"surrogate": lambda x: temperature * x}
        return sign(x, **options).sum() + binary_matmul(x, -np.ones((2, 3), np.float32), **options).sum()

    gradient = jax.jit(jax.grad(loss))
    for temperature in (2.0, 3.0):
        assert_array_equal(gradient(np.float32([[0.5, -1]]), temperature), [[-temperature, 2 * temperature]])


def test_bit_order():
    x = -np.ones(35, np.float32)
    x[[0, 31, 34]] = 1
    assert_array_equal(pack_signs(x), np.uint32([0x80000001, 4]), strict=True)


@pytest.mark.parametrize(("length", "axis"), [(0, 1), (1, 0), (31, -1), (32, 1), (33, -3), (513, -2)])
def test_packing_along_any_axis(length, axis):
    rng = np.random.default_rng(length)
    x = np.moveaxis(rng.standard_normal((2, 3, length), np.float32), -1, axis)
    assert_array_equal(pack_signs(x, axis), oracle.pack(x, axis), strict=True)
    unpacked = unpack_signs(oracle.pack(x, axis, spare=rng), length, axis, jnp.int8)
    assert_array_equal(unpacked, oracle.signs(x).astype(np.int8), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sign(np.ones(2, np.uint8)), TypeError, "x has dtype uint8"),
        (lambda: pack_signs(np.ones(2, np.complex64)), TypeError, "x has dtype complex64"),
        (lambda: sign(1.0, surrogate="tanh"), ValueError, "surrogate is 'tanh'"),
        (lambda: pack_signs(np.ones(2), 1), ValueError, "axis is 1"),
        (lambda: unpack_signs(np.ones(2, np.int32), 64), TypeError, "words has dtype int32"),
        (lambda: unpack_signs(np.ones(2, np.uint32), 65), ValueError, "65 signs .* need 3"),
        (lambda: unpack_signs(np.ones(2, np.uint32), -1), ValueError, "length is -1"),
        (lambda: unpack_signs(np.ones(2, np.uint32), 64, dtype=np.uint8), TypeError, "dtype is uint8"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
