import jax
import numpy as np
import pytest

import jaxdsp
from operations.correlate import dot_fours
from support import assert_close, int8


@pytest.mark.ragged
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (3, 2999), (2, 2048), (700, 2), (2, 0)])
def test_any_size(implementation, rng, rows, groups):
    a, b = int8(rng, rows, 4 * groups), int8(rng, 4 * groups)
    assert_close(jaxdsp.dp4a(a, b, implementation=implementation), dot_fours(a, b))


def test_sums_wrap(implementation):
    a, c = np.full(4, -128, np.int8), np.array([2**31 - 1], np.int32)
    assert jaxdsp.dp4a(a, a, c, implementation=implementation).tolist() == [65535 - 2**31]


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ([(8, "u1"), (8, "i1")], TypeError, "a has dtype uint8, but must be int8"),
        ([(8, "i1"), (8, "i1"), (2, "f4")], TypeError, "c has dtype float32, but must be int32"),
        ([((), "i1"), (8, "i1")], ValueError, r"a has shape \(\), but needs the axes"),
        ([(6, "i1"), (6, "i1")], ValueError, "a has 6 elements on its last axis, but needs a multiple of 4"),
        ([(8, "i1"), (4, "i1")], ValueError, "b has 4 elements on its last axis, but needs 8"),
        ([(8, "i1"), (8, "i1"), (8, "i4")], ValueError, "c has 8 elements on its last axis, but needs 2"),
        ([((2, 8), "i1"), ((3, 8), "i1")], ValueError, r"a has \(2,\) and b has \(3,\)"),
    ],
)
def test_bad_input_is_named(operands, error, message):
    with pytest.raises(error, match=message):
        jaxdsp.dp4a(*(np.zeros(*operand) for operand in operands))


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 1])
def test_a_loop_reads_and_writes_large_slices_at_any_address(first, rng):
    a, length = int8(rng, 2**25 + 4), 2**24

    def step(i, carry):
        x, sums = carry
        part = jax.lax.dynamic_slice_in_dim(x, i * length + first, length)
        return x, jax.lax.dynamic_update_slice_in_dim(sums, jaxdsp.dp4a(part, part), i * (length // 4) + first, 0)

    _, sums = jax.jit(lambda *carry: jax.lax.fori_loop(0, 2, step, carry))(a, np.zeros(2**23 + 1, np.int32))
    expected = (a[first : first + 2**25].astype(np.int32) ** 2).reshape(-1, 4).sum(-1)
    assert_close(sums, np.pad(expected, (first, 1 - first)))
