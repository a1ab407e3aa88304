import functools

import binary_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxdsp import binary_conv, binary_matmul, xnor_conv, xnor_matmul
from support import assert_close, small_gpu


def check_packed(product, expected, rng):
    """`product(thresholds=)` gives the sums, and their comparison with thresholds that are often met exactly."""
    thresholds = expected.reshape(-1, expected.shape[-1])[0].astype(np.int32) + rng.integers(
        -1, 2, expected.shape[-1], np.int32
    )
    thresholds[1:3] = np.int32([-(2**31), 2**31 - 1])[: len(thresholds) - 1]
    sums, words = jax.jit(lambda t: (product(), product(thresholds=t)))(thresholds)
    assert_array_equal(sums, expected.astype(np.int32), strict=True)
    assert_array_equal(words, oracle.pack(expected - thresholds), strict=True)


def check_xnor_matmul(m, k, n, implementation, rng):
    a, b = (rng.integers(0, 2**32, shape, np.uint32) for shape in ((m, -(-k // 32)), (-(-k // 32), n)))
    a[0], b[:, 0] = 2**32 - 1, 2**32 - 1  # The largest count.
    product = functools.partial(xnor_matmul, a, b, length=k, implementation=implementation)
    check_packed(product, oracle.unpack(a, k) @ oracle.unpack(b, k, 0), rng)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (4, 16, 7), (6, 31, 33), (1, 33, 65), (4, 511, 3), (6, 513, 35), (70, 1100, 132), (3, 100001, 5)],
    ids=str,
)
def test_xnor_matmul_ignores_spare_bits(shape, implementation, rng):
    check_xnor_matmul(*shape, implementation, rng)


def large_tiles(implementation):
    if not implementation.startswith("cuda"):
        pytest.skip("only CUDA kernels choose tiles by the GPU's size")
    return small_gpu(2)


@pytest.mark.parametrize(
    "shape",
    [
        (384, 8192, 512),
        pytest.param((1100, 2047, 253), marks=pytest.mark.ragged),
        pytest.param((500, 4129, 250), marks=pytest.mark.ragged),
        (1000, 600, 500),
        (250, 12000, 252),
        (200, 65535, 500),
        (200, 65536, 504),
        pytest.param((20, 70001, 31), marks=pytest.mark.ragged),
        pytest.param((130, 70001, 70), marks=pytest.mark.ragged),
        (1000, 200, 66),
        (3000, 1024, 10),
        pytest.param((63, 5000, 101), marks=pytest.mark.ragged),
    ],
    ids=str,
)
def test_every_tile(shape, implementation, rng):
    with large_tiles(implementation):
        check_xnor_matmul(*shape, implementation, rng)


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, None), (0, None, 0), (None, None, 0)], ids=str)
def test_batches_of_large_tiles(axes, implementation, rng):
    a, b = rng.integers(0, 2**32, (3, 200, 66), np.uint32), rng.integers(0, 2**32, (3, 66, 250), np.uint32)
    a, b, t = (
        x if axis == 0 else x[:1]
        for x, axis in zip((a, b, rng.integers(-30, 30, (3, 250), np.int32)), axes, strict=True)
    )
    with large_tiles(implementation):
        words = xnor_matmul(a, b, length=2100, thresholds=t, implementation=implementation)
    assert_array_equal(words, oracle.pack(oracle.unpack(a, 2100) @ oracle.unpack(b, 2100, 1) - t[:, None]))


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"),
    [
        (jnp.bfloat16, 70, 264, 264),
        pytest.param(jnp.float16, 37, 257, 301, marks=pytest.mark.ragged),
        (jnp.float32, 70, 100, 36),
        (jnp.float32, 4, 34, 1),
        (jnp.int8, 6, 200, 35),
        (jnp.int32, 1, 31, 5),
    ],
)
def test_binary_matmul_sums_in_no_narrow_type(dtype, m, k, n, implementation, rng):
    a, b = (rng.integers(-128, 128, shape).astype(dtype) for shape in ((m, k), (k, n)))
    a[0], b[:, 0] = 1, 1
    y = binary_matmul(a, b, implementation=implementation)
    assert y[0, 0] == k
    assert_array_equal(y, (oracle.signs(a) @ oracle.signs(b)).astype(np.float32), strict=True)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)], ids=str)
def test_empty_matrices(shape, implementation):
    m, k, n = shape
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    assert_array_equal(binary_matmul(a, b, implementation=implementation), np.zeros((m, n)))


def test_gradient_is_one_at_clipped_weights_and_keeps_dtypes():
    a, b = np.int8([[3, -2, 0]]), np.array([[1], [-1], [1.5]], jnp.bfloat16)
    assert_array_equal(
        jax.grad(lambda b: binary_matmul(a, b).sum())(b), np.array([[1], [-1], [0]], b.dtype), strict=True
    )


@pytest.mark.parametrize(("pad_value", "corner", "edge"), [(0, 4, 6), (1, 9, 9), (-1, -1, 3)])
def test_padding_is_zero_unless_asked(pad_value, corner, edge, implementation):
    ones = np.ones((3, 3, 1, 1), np.float32)
    y = binary_conv(ones[..., 0], ones, pad_value=pad_value, implementation=implementation)
    assert_array_equal(y[..., 0], [[corner, edge, corner], [edge, 9, edge], [corner, edge, corner]])


NONE = ((0, 0), (0, 0))
CONVOLUTIONS = {  # The image, the window, features, options, and the padding that they mean.
    "same-3": ((2, 5, 6, 3), (3, 3), 5, {}, ((1, 1), (1, 1))),
    "same-stride-33": ((2, 6, 7, 33), (3, 3), 35, {"strides": (2, 2)}, ((0, 1), (1, 1))),
    "1x1": ((3, 4, 5, 300), (1, 1), 8, {}, NONE),
    "1x1-stride": ((2, 5, 4, 33), (1, 1), 3, {"strides": (2, 2), "padding": "VALID"}, NONE),
    "1x1-padded": ((2, 3, 4, 3), (1, 1), 4, {"padding": 1, "pad_value": 1}, ((1, 1), (1, 1))),
    "dilated": ((1, 7, 3, 128), (3, 3), 33, {"dilation": (2, 2), "pad_value": -1}, ((2, 2), (2, 2))),
    "narrow-groups": ((2, 4, 5, 9), (2, 3), 6, {"groups": 3, "pad_value": 1}, ((0, 1), (1, 1))),
    "ragged-groups": ((2, 4, 3, 99), (3, 2), 27, {"groups": 3}, ((1, 1), (0, 1))),
    "whole-groups": ((1, 3, 3, 64), (2, 2), 16, {"groups": 2, "padding": "VALID"}, NONE),
    "word-groups": ((2, 3, 4, 128), (2, 3), 64, {"groups": 2}, ((0, 1), (1, 1))),
    "transposed-cropped": ((1, 4, 4, 40), (3, 2), 4, {"input_dilation": (2, 3), "padding": [(2, -1), (-1, 3)]}, None),
}


def check_conv(image, window, features, options, pads, implementation, rng):
    x = rng.standard_normal(image, np.float32)
    kernel = rng.standard_normal((*window, image[-1] // options.get("groups", 1), features), np.float32)
    expected = oracle.convolve(
        oracle.signs(x), oracle.signs(kernel), **options | {"padding": pads or options["padding"]}
    )
    options = options | {"implementation": implementation}
    assert_array_equal(binary_conv(x, kernel, **options), expected.astype(np.float32), strict=True)
    words = oracle.pack(x, spare=rng), oracle.pack(kernel, -2, spare=rng)
    check_packed(functools.partial(xnor_conv, *words, channels=image[-1], **options), expected, rng)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv_equals_a_gather_and_a_loop(name, implementation, rng):
    check_conv(*CONVOLUTIONS[name], implementation, rng)


@pytest.mark.parametrize(
    ("channels", "features"), [(256, 128), pytest.param(70, 125, marks=pytest.mark.ragged), (64, 64), (32, 30)]
)
def test_conv_on_large_tiles(channels, features, implementation, rng):
    with large_tiles(implementation):
        check_conv((3, 13, 12, channels), (3, 3), features, {}, ((1, 1), (1, 1)), implementation, rng)


@pytest.mark.parametrize(
    ("groups", "length", "features", "side", "pad_value"),
    [
        pytest.param(290, 1, 1, 3, 0, marks=pytest.mark.ragged),
        (33, 1, 2, 7, 1),
        (32, 4, 4, 3, -1),
        pytest.param(21, 7, 3, 5, 0, marks=pytest.mark.ragged),
        (5, 31, 9, 3, 1),
        (3, 32, 32, 3, 0),
    ],
)
def test_groups_of_at_most_a_word(groups, length, features, side, pad_value, implementation, rng):
    options, pads = {"groups": groups, "pad_value": pad_value}, ((side // 2, side // 2),) * 2
    with large_tiles(implementation):
        check_conv((3, 9, 11, groups * length), (side, side), groups * features, options, pads, implementation, rng)


def test_causal_padding_keeps_the_length(implementation, rng):
    x, kernel = rng.standard_normal((2, 29, 3), np.float32), rng.standard_normal((2, 3, 5), np.float32)
    expected = oracle.convolve(oracle.signs(x[:, None]), oracle.signs(kernel[None]), ((0, 0), (1, 0)))[:, 0]
    assert expected.shape == (2, 29, 5)
    assert_array_equal(binary_conv(x, kernel, padding="CAUSAL", implementation=implementation), expected)


@pytest.mark.parametrize(
    ("x", "kernel", "shape"),
    [((0, 4, 3), (2, 3, 5), (0, 3, 5)), ((2, 1, 3), (2, 3, 5), (2, 0, 5)), ((2, 4, 0), (2, 0, 5), (2, 3, 5))],
)
def test_empty_convolutions(x, kernel, shape, implementation):
    y = binary_conv(np.ones(x, np.float32), np.ones(kernel, np.float32), padding="VALID", implementation=implementation)
    assert_array_equal(y, np.zeros(shape, np.float32), strict=True)


def test_conv_gradient_counts_the_padding(rng):
    x, kernel = rng.standard_normal((1, 3, 4, 2), np.float32), rng.uniform(-1, 1, (3, 3, 2, 2)).astype(np.float32)
    tangent = jax.jvp(lambda kernel: binary_conv(x, kernel, pad_value=-1), (kernel,), (kernel,))[1]
    assert_close(tangent, oracle.convolve(oracle.signs(x), kernel, ((1, 1), (1, 1)), pad_value=-1), 1e-6)


def test_a_training_step_runs_no_float_product_forward():
    def loss(a, b):
        return (binary_matmul(a, b) ** 2).sum()

    a = jax.ShapeDtypeStruct((64, 64), np.float32)
    assert "dot_general" not in jax.jit(binary_matmul).lower(a, a).as_text()
    step = jax.jit(jax.value_and_grad(loss, 1)).lower(a, a).compile()
    assert step.as_text().count(" dot(") <= 1  # The weights' gradient.


@pytest.mark.large
@pytest.mark.parametrize("implementation", ["cuda", "cuda-mma", "cuda_simt"], indirect=True)
def test_result_above_2_31_elements(implementation, rng):
    a, b = rng.integers(0, 2**32, (66_000, 32), np.uint32), rng.integers(0, 2**32, (32, 33_000), np.uint32)
    y = xnor_matmul(a, b, length=1024, implementation=implementation)
    assert_array_equal(y[-70:], oracle.unpack(a[-70:], 1024) @ oracle.unpack(b, 1024, 0))


@pytest.mark.large
@pytest.mark.parametrize("implementation", ["cuda", "pallas"], indirect=True)
def test_operand_above_2_31_elements(implementation, rng):
    rows, b = rng.integers(-9, 9, (7, 4096), np.int8), rng.integers(-9, 9, (4096, 8), np.int8)
    y = jax.jit(lambda rows: binary_matmul(jnp.tile(rows, (80_000, 1)), b, implementation=implementation))(rows)
    assert_array_equal(y, np.tile(oracle.signs(rows) @ oracle.signs(b), (80_000, 1)))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def words(*shape):
    return ones(*shape, dtype=np.uint32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xnor_matmul(ones(2, 1), words(1, 2), length=9), TypeError, "a_words has dtype float32"),
        (lambda: xnor_matmul(words(2, 1), words(2, 2), length=9), ValueError, "b_words has 2 words .* need 1"),
        (lambda: xnor_matmul(words(1), words(1, 2), length=9), ValueError, r"a_words has shape \(1,\)"),
        (
            lambda: xnor_matmul(words(2, 1), words(1, 2), length=9, thresholds=ones(2)),
            TypeError,
            "thresholds has dtype",
        ),
        (
            lambda: xnor_matmul(words(2, 1), words(1, 2), length=9, thresholds=np.int32([1])),
            ValueError,
            "last axis of 2",
        ),
        (lambda: xnor_matmul(words(0, 2**24), words(2**24, 0), length=2**29), ValueError, "at most 268435456"),
        (lambda: binary_matmul(words(2, 3), ones(3, 2)), TypeError, "a has dtype uint32"),
        (lambda: binary_matmul(ones(2, 3), ones(4, 2)), ValueError, "b has shape .* needs 3 rows"),
        (lambda: binary_matmul(ones(2, 2, 3), ones(3, 3, 2)), ValueError, "batch axes"),
        (lambda: binary_conv(ones(4, 4, 3), ones(3, 3, 2, 5)), ValueError, "x has 3 channels.* needs 2"),
        (lambda: binary_conv(ones(4, 3), ones(3, 3)), ValueError, "kernel has shape"),
        (lambda: binary_conv(ones(4, 3), ones(3, 3, 3, 5)), ValueError, "x has shape"),
        (lambda: binary_conv(ones(4, 4, 3), ones(3, 3, 3, 5), padding="CAUSAL"), ValueError, "padding is 'CAUSAL'"),
        (lambda: binary_conv(ones(4, 3), ones(3, 3, 5), strides=0), ValueError, "strides is 0"),
        (lambda: binary_conv(ones(4, 3), ones(3, 3, 5), dilation=(1, 2)), ValueError, r"dilation is \(1, 2\)"),
        (lambda: binary_conv(ones(4, 6), ones(3, 3, 5), groups=2), ValueError, "groups is 2"),
        (lambda: binary_conv(ones(4, 3), ones(3, 3, 5), pad_value=0.5), ValueError, "pad_value is 0.5"),
        (lambda: xnor_conv(words(4, 1), words(3, 1, 5), channels=33), ValueError, "x_words has 1 words"),
        (lambda: xnor_conv(words(4, 2), words(3, 2, 4), channels=64, groups=2), ValueError, "kernel_words has 2 words"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
