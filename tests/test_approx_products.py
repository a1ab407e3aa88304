"""Approximate matmuls and convolutions against loops over the multipliers' definitions."""

import functools
import math

import approx_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
from jaxdsp import Table, Truncated, _approx_products
from jaxdsp.ffi import approx_dense
from support import assert_close, small_gpu


def assert_sums(actual, expected_of, a, b, multiplier, tolerance=1e-6):
    """Exact int32, or float32 within `tolerance` of each sum of magnitudes."""
    expected = expected_of(a, b, multiplier)
    assert actual.shape == expected.shape
    if isinstance(multiplier, Table):
        assert actual.dtype == np.int32
        np.testing.assert_array_equal(actual, expected)
    else:
        assert actual.dtype == np.float32
        assert (np.abs(np.asarray(actual) - expected) <= tolerance * expected_of(abs(a), abs(b), multiplier)).all()


def check_matmul(name, m, k, n, implementation):
    multiplier = oracle.multiplier(name)
    a, b = oracle.operands(multiplier, (m, k), (k, n))
    assert_sums(jaxdsp.approx_matmul(a, b, multiplier, implementation=implementation), oracle.matmul, a, b, multiplier)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("name", "m", "k", "n"),
    [
        ((8, 4), 1, 1, 1),
        ((8, 4), 6, 513, 131),
        ((1, 0), 4, 16, 3),
        ((8, 12), 300, 31, 18),
        ((16, 12), 6, 33, 65),
        ((24, 23), 4, 34, 129),
        ((30, 1), 1, 511, 7),
        ("low", 1, 1, 1),
        ("low", 260, 511, 131),
        ("low", 4, 16, 5),
        ("offset", 270, 35, 250),
        ("offset", 6, 33, 3),
        ("medium", 4, 516, 67),
        ("random", 1, 31, 35),
        ("random", 1030, 16, 9),
        ("random-unsigned", 6, 513, 3),
        ("random-unsigned", 4, 33, 64),
    ],
    ids=str,
)
def test_matmul_of_ragged_shapes(name, m, k, n, implementation):
    check_matmul(name, m, k, n, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [(8, 4), (16, 12), "low", "medium", "random"], ids=str)
def test_matmul_with_more_tiles_than_multiprocessors(name, implementation):
    multiplier = oracle.multiplier(name)
    distinct, b = oracle.operands(multiplier, (101, 203), (203, 130))
    rows = np.random.default_rng(0).integers(0, 101, 70_001)
    actual = jaxdsp.approx_matmul(distinct[rows], b, multiplier, implementation=implementation)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[rows], distinct, b, multiplier)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n"), [(9, 3), (16, 16), (32, 10), (64, 3), (31, 64), (32, 128), (100, 3)])
@pytest.mark.parametrize("name", [(8, 0), (8, 4), (16, 12)], ids=str)
def test_cuda_short_sums_of_many_rows(name, k, n, rng):
    multiplier, rows = oracle.multiplier(name), rng.integers(0, 101, 65536)
    a, b = oracle.operands(multiplier, (101, k), (k, n))
    actual = jaxdsp.approx_matmul(a[rows], b, multiplier)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[rows], a, b, multiplier)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("m", "n"), [(101, 301), (301, 101)])
@pytest.mark.parametrize("name", [(8, 4), "medium"], ids=str)
def test_cuda_sums_split_over_several_waves(name, m, n, rng):
    multiplier = oracle.multiplier(name)
    a, b = oracle.operands(multiplier, (7, 4099), (4099, 11))
    rows, columns = rng.integers(0, 7, m), rng.integers(0, 11, n)
    with small_gpu(5):  # Three tiles leave two multiprocessors idle.
        actual = jaxdsp.approx_matmul(a[rows], b[:, columns], multiplier)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[rows][:, columns], a, b, multiplier)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [(8, 4), (16, 12), "low", "medium"], ids=str)
def test_weights_too_large_to_expand_beforehand(name):
    multiplier, rng = oracle.multiplier(name), np.random.default_rng(0)
    a, b = oracle.operands(multiplier, (7, 4099), (4099, 11))
    rows, columns = rng.integers(0, 7, 2050), rng.integers(0, 11, 4201)
    actual = jaxdsp.approx_matmul(a[rows], b[:, columns], multiplier)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[rows][:, columns], a, b, multiplier)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "k"), [((16, 12), 1001), ("low", 6001)], ids=str)
def test_weights_expanded_a_few_columns_at_a_time(name, k, monkeypatch):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", 0)
    multiplier, rng = oracle.multiplier(name), np.random.default_rng(0)
    a, b = oracle.operands(multiplier, (7, k), (k, 11))
    rows, columns = rng.integers(0, 7, 4090), rng.integers(0, 11, 3901)
    actual = jaxdsp.approx_matmul(a[rows], b[:, columns], multiplier)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[rows][:, columns], a, b, multiplier)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("name", "m", "k", "n", "batch", "scratch"),
    [
        ((8, 0), 270, 1201, 771, (), 2**26),
        ((7, 1), 256, 100, 512, (), 2**26),
        ((5, 0), 384, 64, 260, (2,), 2**26),
        ("one-term", 300, 1, 769, (), 2**26),
        ("one-term", 257, 656, 512, (2,), 2**26),
        ("low", 384, 131, 257, (), 2**26),
        ((7, 1), 380, 1001, 500, (), 0),
        ((7, 1), 380, 1001, 501, (), 0),
        ((7, 1), 500, 5001, 500, (), 0),
        ((8, 0), 2500, 300, 130, (), 0),
        ("one-term", 1100, 1300, 800, (), 0),
    ],
    ids=str,
)
def test_cuda_matmul_of_few_terms_from_memory(name, m, k, n, batch, scratch, monkeypatch, rng):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", scratch)
    monkeypatch.setattr(approx_dense.Plan, "cycles_without", lambda *_: math.inf)
    multiplier = oracle.multiplier(name)
    a, b = oracle.operands(multiplier, (*batch, 7, k), (*batch, k, 11))
    rows, columns = rng.integers(0, 7, m), rng.integers(0, 11, n)
    with small_gpu(3):
        actual = jaxdsp.approx_matmul(a[..., rows, :], b[..., columns], multiplier)
    assert_sums(actual, lambda *operands: oracle.matmul(*operands)[..., rows, :][..., columns], a, b, multiplier)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one-term", "halved"])
def test_many_floats_through_a_table_of_few_terms(name, rng):
    table = oracle.table(name)
    a, b = rng.standard_normal((7, 304), np.float32), rng.standard_normal((304, 11), np.float32)
    rows, columns = np.arange(2000) % 7, np.arange(1999) % 11
    (a_codes, a_scale), (b_codes, b_scale) = oracle.quantized(a, table), oracle.quantized(b, table, axis=0)
    expected = oracle.matmul(a_codes, b_codes, table) * a_scale * b_scale
    np.testing.assert_allclose(jaxdsp.approx_matmul(a[rows], b[:, columns], table), expected[rows][:, columns], 1e-6)


@pytest.mark.large
@pytest.mark.parametrize("name", ["low", "random"])
@pytest.mark.parametrize("implementation", ["cuda", "pallas"], indirect=True)
def test_an_operand_above_2_to_the_31_elements(name, implementation):
    table = oracle.table(name)
    distinct, b = oracle.operands(table, (1021, 2048), (2048, 8))
    actual = jaxdsp.approx_matmul(jnp.tile(distinct, (1030, 1)), b, table, implementation=implementation)
    np.testing.assert_array_equal(actual, np.tile(oracle.matmul(distinct, b, table), (1030, 1)))


@pytest.mark.gpu
def test_long_sums_of_one_term_stay_accurate_in_a_large_product():
    multiplier = Truncated(8)
    a, b = map(abs, oracle.operands(multiplier, (4, 16384), (16384, 5)))
    rows, columns = np.arange(4096) % 4, np.arange(4096) % 5
    actual = jaxdsp.approx_matmul(jnp.asarray(a)[rows], jnp.asarray(b)[:, columns], multiplier)
    np.testing.assert_allclose(actual, oracle.matmul(a, b, multiplier)[rows][:, columns], rtol=2e-6)


@pytest.mark.parametrize("name", [(8, 4), (16, 12)], ids=str)
def test_long_sums_of_positive_products_stay_accurate(name, implementation):
    multiplier = Truncated(*name)
    distinct, b = map(abs, oracle.operands(multiplier, (4, 16384), (16384, 5)))
    rows = np.arange(20_000 if jax.default_backend() == "gpu" else 4) % 4  # Too many rows for blocks to share a sum.
    actual = jaxdsp.approx_matmul(jnp.asarray(distinct)[rows], b, multiplier, implementation=implementation)
    np.testing.assert_allclose(actual, oracle.matmul(distinct, b, multiplier)[rows], rtol=5e-6)


@pytest.mark.parametrize("name", [(8, 15), (8, 4), (16, 12)], ids=str)
def test_non_finite_operands_spoil_their_sums_and_no_others(name, implementation):
    a, b = np.full((4, 5), 3e38, np.float32), np.full((5, 3), 1e-30, np.float32)
    a[0, 1], a[1, 4], b[2, 0] = np.inf, np.uint32(0x7F800001).view(np.float32), -np.inf
    actual = np.asarray(jaxdsp.approx_matmul(a, b, Truncated(*name), implementation=implementation))
    np.testing.assert_array_equal(np.isfinite(actual), np.outer([0, 0, 1, 1], [0, 1, 1]))
    assert_close(actual[2:, 1:], oracle.matmul(a[2:], b[:, 1:], Truncated(*name)), 1e-6)


@pytest.mark.parametrize("name", ["low", "random"])
def test_every_entry_of_a_table_is_reached(name, implementation):
    table, every = oracle.table(name), np.arange(256).astype(np.int8)
    actual = jaxdsp.approx_matmul(every[:, None], every[None], table, implementation=implementation)
    assert not np.array_equal(table.values, table.values.T)
    np.testing.assert_array_equal(actual, table.values)


def test_published_tables(data, implementation):
    for name, values in np.load(data / "evoapprox.npz").items():
        table = Table(values, signed=name.startswith("mul8s"))
        a, b = oracle.operands(table, (6, 33), (33, 5))
        a[0], b[:, 0] = 0, 0
        assert_sums(jaxdsp.approx_matmul(a, b, table, implementation=implementation), oracle.matmul, a, b, table)


@pytest.mark.parametrize("name", ["offset", "random-unsigned"])
def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(name, implementation):
    table = oracle.table(name)
    row, column = np.unravel_index(table.values.argmax(), (256, 256))
    longest = (2**31 - 1) // int(table.values.max())
    a, b = np.full((1, longest + 1), row, np.uint8), np.full((longest + 1, 1), column, np.uint8)
    matmul = functools.partial(jaxdsp.approx_matmul, multiplier=table, implementation=implementation)
    assert matmul(a[:, 1:], b[1:]).item() == longest * int(table.values.max())
    with pytest.raises(ValueError, match=f"overflow int32.*at most {longest}"):
        matmul(a, b)


def test_quantized_floats_have_no_limit_of_length():
    table = Table(np.outer(np.arange(256), np.arange(256)), signed=False)
    ones = np.ones((1, 70_000), np.float32)
    np.testing.assert_allclose(jaxdsp.approx_matmul(ones, -ones.T, table), [[-70_000]], rtol=1e-6)


@pytest.mark.parametrize("name", ["low", "offset", "random", "random-unsigned"])
def test_floats_are_quantized_per_tensor_and_per_column(name, implementation, rng):
    table = oracle.table(name)
    a, b = rng.standard_normal((2, 6, 33), np.float32), rng.standard_normal((33, 5), np.float32)
    a, b = a * (a > -1), b * np.float32([1, 10, 100, 0.1, 5])
    (a_codes, a_scale), (b_codes, b_scale) = oracle.quantized(a, table), oracle.quantized(b, table, axis=0)
    actual = jaxdsp.approx_matmul(a, b, table, implementation=implementation)
    np.testing.assert_allclose(actual, oracle.matmul(a_codes, b_codes, table) * a_scale * b_scale, rtol=1e-6)


@pytest.mark.parametrize("sizes", [(301, 130, 23), (5, 1030, 7), (23, 130, 301), (151, 150, 149)], ids=str)
def test_floats_are_quantized_in_blocks_that_join_up(sizes, monkeypatch, rng):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", 0)
    table = oracle.table("offset")
    a, b = rng.standard_normal(sizes[:2], np.float32), rng.standard_normal(sizes[1:], np.float32)
    (a_codes, a_scale), (b_codes, b_scale) = oracle.quantized(a, table, axis=1), oracle.quantized(b, table, axis=0)
    actual = jaxdsp.approx_matmul(a, b, table, scales=(a_scale, None))
    np.testing.assert_allclose(actual, oracle.matmul(a_codes, b_codes, table) * a_scale * b_scale, rtol=1e-6)


@pytest.mark.parametrize("name", ["low", "offset"])
def test_fixed_scales_round_to_even_and_saturate_and_pass_gradients(name):
    table, steps = oracle.table(name), np.float32([0.25, 2])
    a, b = np.float32([[0.25, 0.75, -1.25, 500, -500]]), np.arange(-30, 70, 10, dtype=np.float32).reshape(5, 2)
    limit = 127 if table.signed else 255
    expected = oracle.matmul([[0, 2, -2, limit, -limit]], oracle.quantized(b, table, scale=steps)[0], table) * steps / 2

    def total(a, scale):
        return jaxdsp.approx_matmul(a, b, table, scales=(scale, steps)).sum()

    assert_close(jaxdsp.approx_matmul(a, b, table, scales=(0.5, steps)), expected)
    assert_close(jax.jit(jax.grad(total, (0, 1)))(a, 0.5), (b.sum(1)[None], 0))


@pytest.mark.parametrize("product", [jaxdsp.approx_matmul, jaxdsp.approx_multiply])
def test_quantized_results_survive_steps_whose_product_underflows(product):
    table, ones = oracle.table("low"), np.ones((3, 3), np.float32)
    actual = product(ones * 2.0**-60, ones * 2.0**-60, table)
    np.testing.assert_allclose(actual, product(ones, ones, table) * 2.0**-120, rtol=1e-6)


def test_quantized_zeros_give_zeros_and_nans_spread():
    table, ones = oracle.table("offset"), np.ones((3, 3), np.float32)
    assert not jaxdsp.approx_matmul(0 * ones, ones, table).any()
    for bad in (np.nan, np.inf):
        actual = jaxdsp.approx_matmul(ones, ones * np.float32([1, bad, 1]), table)
        np.testing.assert_array_equal(np.isfinite(actual), ones * [1, 0, 1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_floats_give_float32_and_gradients_of_their_own_dtype(dtype):
    multiplier = Truncated(8, 4)
    a, b = (x.astype(dtype) for x in oracle.operands(multiplier, (3, 9), (9, 2)))
    with jax.enable_x64(dtype == np.float64):
        assert_sums(jaxdsp.approx_matmul(a, b, multiplier), oracle.matmul, a, b, multiplier)
        assert jax.grad(lambda a: jaxdsp.approx_matmul(a, b, multiplier).sum())(a).dtype == dtype


@pytest.mark.parametrize("name", [(8, 4), "offset", "random"], ids=str)
@pytest.mark.parametrize("sizes", [(0, 3, 2), (2, 0, 3), (2, 3, 0)], ids=str)
def test_empty_axes(name, sizes):
    multiplier = oracle.multiplier(name)
    for operands_of in (multiplier, Truncated(1)):
        a, b = oracle.operands(operands_of, sizes[:2], sizes[1:])
        assert_close(jaxdsp.approx_matmul(a, b, multiplier), np.zeros(sizes[::2]))


@pytest.mark.parametrize("name", [(8, 4), "low", "random"], ids=str)
def test_chunks_join_up(name, implementation, monkeypatch):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", 20_000)
    monkeypatch.setattr(_approx_products, "_CACHE_BYTES", 20_000)
    check_matmul(name, 1027, 9, 5, implementation)
    multiplier = oracle.multiplier(name)
    x, kernel = oracle.operands(multiplier, (7, 12, 12, 4), (3, 3, 4, 2))
    actual = jaxdsp.approx_conv(x, kernel, multiplier, padding="VALID", implementation=implementation)
    assert_sums(actual, oracle.conv, x, kernel, multiplier)


@pytest.mark.parametrize(("size", "window"), [((41, 37), (3, 2)), ((1, 1101), (1, 3))], ids=str)
def test_parts_of_a_large_image_join_up(size, window, implementation, monkeypatch):
    monkeypatch.setattr(jaxdsp.ffi, "SCRATCH_BYTES", 0)
    monkeypatch.setattr(_approx_products, "_CACHE_BYTES", 0)
    table, options = oracle.table("random"), {"strides": (2, 2), "dilation": (1, 2), "padding": ((1, 0), (2, 1))}
    x, kernel = oracle.operands(table, (2, *size, 2), (*window, 2, 3))
    actual = jaxdsp.approx_conv(x, kernel, table, **options, implementation=implementation)
    assert_sums(actual, functools.partial(oracle.conv, **options), x, kernel, table)


@pytest.mark.parametrize(
    ("name", "x_shape", "kernel_shape", "options"),
    [
        ((8, 4), (2, 5, 4, 33), (1, 1, 33, 5), {}),
        ((8, 4), (2, 5, 4, 3), (1, 1, 3, 5), {"strides": (2, 2)}),
        ((8, 4), (3, 12, 11, 8), (3, 3, 8, 17), {"padding": ((1, 1), (1, 1))}),
        ((16, 12), (1, 7, 8, 3), (3, 2, 3, 4), {"dilation": (2, 2), "padding": ((2, 0), (1, 3))}),
        ((8, 4), (2, 6, 5, 6), (2, 3, 2, 9), {"groups": 3, "strides": (1, 2)}),
        ((8, 4), (2, 5, 4, 3), (3, 2, 1, 6), {"groups": 3, "padding": ((1, 1), (1, 0))}),
        ("offset", (2, 5, 4, 3), (2, 2, 1, 3), {"groups": 3, "padding": ((1, 1), (1, 0))}),
        ("low", (2, 5, 6, 16), (3, 3, 16, 4), {"padding": ((1, 1), (1, 1)), "strides": (2, 1)}),
        ("offset", (2, 4, 5, 33), (3, 2, 11, 6), {"groups": 3, "padding": ((1, 1), (1, 0))}),
        ("random", (2, 5, 5, 6), (2, 2, 3, 4), {"groups": 2, "padding": ((1, 1), (1, 1)), "dilation": (2, 1)}),
    ],
    ids=str,
)
def test_conv_equals_a_loop(name, x_shape, kernel_shape, options, implementation):
    multiplier = oracle.multiplier(name)
    x, kernel = oracle.operands(multiplier, x_shape, kernel_shape)
    actual = jaxdsp.approx_conv(x, kernel, multiplier, **{"padding": "VALID", **options}, implementation=implementation)
    assert_sums(actual, functools.partial(oracle.conv, **options), x, kernel, multiplier)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [(8, 4), "low"], ids=str)
def test_conv_with_more_tiles_than_multiprocessors(name, implementation):
    multiplier, images = oracle.multiplier(name), np.arange(1000) % 3
    x, kernel = oracle.operands(multiplier, (3, 9, 10, 16), (3, 3, 16, 72))
    actual = jaxdsp.approx_conv(x[images], kernel, multiplier, implementation=implementation)
    assert_sums(actual, lambda *operands: oracle.conv(*operands, padding=[(1, 1)] * 2)[images], x, kernel, multiplier)


@pytest.mark.gpu
def test_conv_that_keeps_only_the_high_halves_of_its_floats():
    multiplier, images = Truncated(8, 4), np.arange(600) % 3
    x, kernel = oracle.operands(multiplier, (3, 9, 10, 21), (3, 3, 21, 40))
    actual = jaxdsp.approx_conv(x[images], kernel, multiplier)
    assert_sums(actual, lambda *operands: oracle.conv(*operands, padding=[(1, 1)] * 2)[images], x, kernel, multiplier)


def test_same_padding_adds_nothing(implementation):
    x, kernel = np.ones((3, 3, 1), np.float32), np.ones((3, 3, 1, 1), np.float32)
    actual = jaxdsp.approx_conv(x, kernel, Truncated(8, 4), implementation=implementation)
    np.testing.assert_array_equal(actual[..., 0], [[4, 6, 4], [6, 9, 6], [4, 6, 4]])


@pytest.mark.ragged
def test_causal_conv_of_quantized_floats(implementation, rng):
    table = oracle.table("offset")
    x, kernel = rng.standard_normal((2, 29, 3), np.float32), rng.standard_normal((2, 3, 4), np.float32)
    (x_codes, x_scale), (codes, scale) = oracle.quantized(x, table), oracle.quantized(kernel, table, axis=(0, 1))
    expected = oracle.conv(x_codes[:, None], codes[None], table, padding=((0, 0), (1, 0)))[:, 0] * x_scale * scale
    actual = jaxdsp.approx_conv(x, kernel, table, padding="CAUSAL", implementation=implementation)
    assert actual.shape == (2, 29, 4)
    assert_close(actual, expected, 1e-6)


@pytest.mark.ragged
def test_input_dilation_and_cropping(implementation):
    multiplier = Truncated(8, 4)
    x, kernel = oracle.operands(multiplier, (1, 4, 3, 4), (2, 3, 4, 2))
    spread = np.zeros((1, 7, 7, 4), np.float32)
    spread[:, ::2, ::3] = x
    for given, options in [(x, {"input_dilation": (2, 3)}), (spread, {})]:
        options |= {"padding": ((-1, 0), (0, -2)), "implementation": implementation}
        actual = jaxdsp.approx_conv(given, kernel, multiplier, **options)
        assert_sums(actual, oracle.conv, spread[:, 1:, :-2], kernel, multiplier)


def test_channels_first():
    multiplier = Truncated(8, 4)
    x, kernel = oracle.operands(multiplier, (2, 6, 5, 4), (3, 2, 2, 6))
    first = x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    actual = jaxdsp.approx_conv(*first, multiplier, padding="VALID", groups=2, channels_first=True)
    assert_sums(actual.transpose(0, 2, 3, 1), functools.partial(oracle.conv, groups=2), x, kernel, multiplier)


FLOATS, BYTES = np.ones((2, 2), np.float32), np.ones((2, 2), np.int8)


@pytest.mark.parametrize(
    ("a", "b", "name", "options", "error", "message"),
    [
        (BYTES, BYTES, (8, 4), {}, TypeError, "a has dtype int8.*needs floats"),
        (BYTES, BYTES, "offset", {}, TypeError, "needs both floats or both uint8"),
        (BYTES, FLOATS, "low", {}, TypeError, "b has dtype float32.*both int8"),
        (BYTES.astype(np.int16), BYTES, "low", {}, TypeError, "a has dtype int16"),
        (FLOATS.astype(np.complex64), FLOATS, (8, 4), {}, TypeError, "complex64"),
        (FLOATS[0], FLOATS, (8, 4), {}, ValueError, r"a has shape \(2,\)"),
        (FLOATS, FLOATS[:1], (8, 4), {}, ValueError, r"\(..., K, N\)"),
        (np.stack([FLOATS] * 2), np.stack([FLOATS] * 3), (8, 4), {}, ValueError, "broadcast"),
        (FLOATS, FLOATS, (8, 4), {"scales": (1, 1)}, ValueError, "needs a Table"),
        (BYTES, BYTES, "low", {"scales": (1, 1)}, ValueError, "float operands"),
        (FLOATS, FLOATS, "low", {"scales": 1}, TypeError, "needs a pair"),
        (FLOATS, FLOATS, "low", {"scales": (0, None)}, ValueError, r"scales\[0\] is 0"),
        (FLOATS, FLOATS, "low", {"scales": (None, FLOATS)}, ValueError, r"scales\[1\] has shape \(2, 2\)"),
        (FLOATS, FLOATS, (8, 4), {"implementation": "fast"}, ValueError, "implementation is 'fast'"),
    ],
)
def test_bad_matmul_arguments(a, b, name, options, error, message):
    with pytest.raises(error, match=message):
        jaxdsp.approx_matmul(a, b, oracle.multiplier(name), **options)


def test_bad_conv_arguments():
    with pytest.raises(TypeError, match="multiplier is a tuple"):
        jaxdsp.approx_conv(FLOATS, FLOATS[None], (8, 4))
    with pytest.raises(ValueError, match="with channels_first"):
        jaxdsp.approx_conv(FLOATS, FLOATS, Truncated(8), channels_first=True)
    with pytest.raises(ValueError, match="overflow int32"):
        jaxdsp.approx_conv(np.ones((9, 9000), np.int8), np.ones((9, 9000, 1), np.int8), oracle.table("random"))
