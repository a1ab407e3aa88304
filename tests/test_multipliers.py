"""The multipliers themselves: single products, tables, their factors, and error metrics."""

import pickle

import approx_oracle as oracle
import jax
import numpy as np
import pytest

import jaxdsp
from jaxdsp import Table, Truncated, approx_multiply
from jaxdsp._truncated import expansion

UNSIGNED = np.arange(256)
SIGNED = UNSIGNED.astype(np.int8).astype(np.int64)


def products_of_each(a, b, settings):
    return jax.jit(lambda a, b: [approx_multiply(a, b, Truncated(*setting)) for setting in settings])(a, b)


def test_truncated_equals_the_original_bit_for_bit(data):
    recorded = np.load(data / "truncated_products.npz")
    actual = products_of_each(recorded["weight"], recorded["input"], recorded["settings"])
    np.testing.assert_array_equal(actual, recorded["product"])


@pytest.mark.quick
def test_truncated_follows_its_definition(rng):
    settings = [(1, 0), (8, 4), (8, 15), (13, 9), (24, 0), (24, 30), (28, 33), (32, 0), (32, 60)]
    a, b = (rng.standard_normal((2, 2000)) * 2.0 ** rng.integers(-40, 40, (2, 2000))).astype(np.float32)
    a[:3], b[:3] = [0, np.nextafter(np.float32(2), 0), 1], np.nextafter(np.float32(2), 0)
    expected = [oracle.truncated_products(a, b, *setting) for setting in settings]
    np.testing.assert_array_equal(products_of_each(a, b, settings), expected)


@pytest.mark.parametrize("width", [8, 12, 24])
def test_expansions_hold_each_kept_partial_product_once(width):
    p, q = np.ogrid[:24, :24]
    for frac_bits in range(1, 33):
        for trunc_bits in range(2 * frac_bits + 1):
            multiplier, counts = Truncated(frac_bits, trunc_bits), np.zeros((2, 24, 24))
            for for_sums, count in enumerate(counts):
                for rows, columns in expansion(multiplier, width, for_sums=bool(for_sums)):
                    assert max(rows[1] - rows[0], columns[1] - columns[0]) <= width
                    count[slice(*rows), slice(*columns)] += 1
            kept = (np.maximum(p, q) < frac_bits) & ((frac_bits - 1 - p) + (frac_bits - 1 - q) >= trunc_bits)
            assert (counts[0] == kept).all()
            assert (abs(counts[1] - kept) * 0.5 ** (p + q)).sum() < 2**-20
            if frac_bits <= 24:
                assert multiplier.terms == max(0, min(trunc_bits + 1, 2 * frac_bits - 1 - trunc_bits))


def test_truncated_at_the_ends_of_the_range():
    tiny, huge = np.finfo(np.float32).tiny, np.finfo(np.float32).max
    cases = [
        (1e-40, 1e30, 0),
        (tiny, 0.75, 0),
        (tiny, -1, -tiny),
        (1.5 * tiny, 0.75, 1.125 * tiny),
        (huge, 1, huge),
        (huge, -1.5, -np.inf),
        (2.0**127, 2.0**-126, 2),
        (np.inf, -2, -np.inf),
        (np.inf, 0, np.nan),
        (np.nan, 1, np.nan),
    ]
    a, b, expected = np.float32(cases).T
    np.testing.assert_array_equal(approx_multiply(a, b, Truncated(24)), expected)
    np.testing.assert_array_equal(np.isfinite(approx_multiply(a, b, Truncated(8, 15))), np.isfinite(a))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "frac_bits is 0"),
        ((33,), ValueError, "frac_bits is 33"),
        ((8, -1), ValueError, "trunc_bits is -1"),
        ((8.0,), TypeError, "frac_bits is 8.0"),
    ],
)
def test_bad_truncated(arguments, error, message):
    with pytest.raises(error, match=message):
        Truncated(*arguments)


@pytest.mark.parametrize("name", ["random", "random-unsigned"])
def test_table_products_have_the_first_operand_as_row(name):
    table = oracle.table(name)
    every = UNSIGNED.astype(np.int8 if table.signed else np.uint8)
    actual = approx_multiply(every[:, None], every, table)
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, table.values)
    np.testing.assert_array_equal(approx_multiply(every, every[:, None], table.T), table.values)


@pytest.mark.parametrize("name", ["low", "offset"])
def test_table_products_of_floats(name):
    table = oracle.table(name)
    a, b = oracle.operands(Truncated(1), (4, 1), (5,))
    (a_codes, a_scale), (b_codes, b_scale) = oracle.quantized(a, table), oracle.quantized(b, table)
    expected = oracle.products(a_codes, b_codes, table) * a_scale * b_scale
    np.testing.assert_allclose(approx_multiply(a, b, table), expected, rtol=1e-6)


def test_tables_from_functions_and_files(tmp_path):
    signed = Table.from_function(lambda a, b: a * (b | 1), signed=True)
    assert approx_multiply(np.int8([-128, -1]), np.int8([-128, 1]), signed).tolist() == [16256, -1]
    unsigned = Table.from_function(lambda a, b: 256 * a + b, signed=False)
    path = tmp_path / "multiplier.bin"
    path.write_bytes(b"".join(n.to_bytes(2, "little") for n in range(65536)))
    assert Table.from_file(path) == unsigned
    assert Table.from_file(path, signed=True).values[255, 254] == -2
    path.write_bytes(bytes(100))
    with pytest.raises(ValueError, match="has 100 bytes; a table needs 131072"):
        Table.from_file(path)


@pytest.mark.parametrize("signed", [False, True])
def test_any_file_loads_exactly_or_is_refused(signed, rng, tmp_path):
    path = tmp_path / "multiplier.bin"
    for size in [0, 1, 65536, 131071, 131073, 262144, *rng.integers(0, 300_000, 10)]:
        path.write_bytes(rng.bytes(size))
        with pytest.raises(ValueError, match=f"has {size} bytes"):
            Table.from_file(path, signed=signed)
    for content in (rng.bytes(131072), bytes(131072), b"\xff" * 131072, b"\x00\x80" * 65536):
        path.write_bytes(content)
        expected = [int.from_bytes(content[i : i + 2], "little", signed=signed) for i in range(0, 131072, 2)]
        table = Table.from_file(path, signed=signed)
        assert table.values.ravel().tolist() == expected
        if table.terms:
            assert_factored(table, 8)


def test_tables_are_immutable_values():
    values = np.outer(SIGNED, SIGNED | 1)
    table, twin = Table(values, signed=True), Table(values.T, signed=True).T
    values[:] = 0
    assert table == twin == pickle.loads(pickle.dumps(table)) != table.T
    assert hash(table) == hash(twin)
    assert table.values[2, 2] == 6
    with pytest.raises(ValueError, match="read-only"):
        table.values[0, 0] = 1


@pytest.mark.parametrize(
    ("values", "signed", "error", "message"),
    [
        (np.zeros((255, 256), int), True, ValueError, r"shape \(255, 256\)"),
        (np.zeros((256, 256)), True, TypeError, "dtype float64"),
        (np.outer(UNSIGNED, UNSIGNED), True, ValueError, "0 to 65025.*-32768 to 32767"),
        (np.outer(SIGNED, SIGNED), False, ValueError, "-16256 to 16384.*0 to 65535"),
        (np.zeros((256, 256), int), "yes", TypeError, "signed is 'yes'"),
    ],
)
def test_bad_tables(values, signed, error, message):
    with pytest.raises(error, match=message):
        Table(values, signed=signed)


def assert_factored(table, most_terms):
    left, right = table.factors
    assert left.dtype == right.dtype == np.int8
    assert table.terms <= most_terms
    np.testing.assert_array_equal(left.astype(np.int64) @ right.T, table.values)


def test_short_factorizations_are_found():
    assert_factored(Table(np.zeros((256, 256), int), signed=True), 1)
    assert_factored(Table(np.outer(SIGNED, SIGNED), signed=True), 1)
    assert_factored(Table(np.outer(UNSIGNED, UNSIGNED), signed=False), 4)
    assert_factored(Table(np.full((256, 256), 65535), signed=False), 8)
    assert_factored(oracle.table("medium"), 18)
    assert oracle.table("random").factors is None


def test_one_wrong_entry_is_not_factored_away():
    values = np.outer(SIGNED, SIGNED)
    values[200, 77] += 1
    assert_factored(Table(values, signed=True), 4)


@pytest.mark.parametrize(
    ("name", "mean", "worst", "percent", "most_terms"),
    [
        ("mul8s_1L2H", 53, 255, 74.61, 1),
        ("mul8s_1KVL", 101, 449, 91.89, 4),
        ("mul8u_2AC", 25, 79, 98.12, 24),
        ("mul8u_FTA", 581, 2809, 98.74, 24),
        ("mul8u_NGR", 42, 161, 96.37, None),
        ("mul8u_12N4", 284, 1408, 87.31, None),
    ],
)
def test_published_figures(data, name, mean, worst, percent, most_terms):
    table = Table(np.load(data / "evoapprox.npz")[name], signed=name.startswith("mul8s"))
    metrics = jaxdsp.error_metrics(table)
    assert (round(metrics.mean_absolute_error), metrics.worst_error) == (mean, worst)
    assert round(100 * metrics.error_probability, 2) == percent
    if most_terms:
        assert_factored(table, most_terms)


def test_errors_of_a_table_with_one_fault():
    values = np.outer(SIGNED, SIGNED)
    values[-2, 5] -= 4
    table = Table(values, signed=True)
    assert jaxdsp.error_map(table)[-2, 5] == jaxdsp.error_map(table).sum() == -4
    expected = -4 / 65536, 4 / 65536, 4, 16 / 65536, 1 / 65536, 0.4 / 255**2, 0.4
    assert jaxdsp.error_metrics(table) == pytest.approx(expected)


def test_errors_of_truncated_multipliers():
    # Truncated(1) gives 1 for any two operands from 1 to 2.
    metrics = jaxdsp.error_metrics(Truncated(1))
    assert metrics.mean_error == pytest.approx(1 - 1.5**2, rel=1e-3)
    assert metrics.mean_relative_error == pytest.approx(1 - np.log(2) ** 2, rel=1e-3)
    assert 0 < jaxdsp.error_metrics(Truncated(24)).worst_relative_error <= 2**-24
    errors = jaxdsp.error_map(Truncated(16, 12))
    assert errors.shape == (256, 256)
    assert -(2**-12) < errors.min() < -(2**-15)
