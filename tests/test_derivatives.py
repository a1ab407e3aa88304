"""Forward, reverse and second derivatives of every operation with floating-point operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import operations
from support import assert_close, complex64

TOLERANCE = 2e-5


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_differentiable(entry):
    operands = entry.operands(np.random.default_rng(0))
    return any(map(is_float, operands)) and is_float(jax.tree.leaves(jax.eval_shape(entry.function, *operands))[0])


ENTRIES = list(filter(is_differentiable, operations.collect("ENTRIES")))
pytestmark = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)


@pytest.fixture
def function(entry, implementation):
    """The operation's first result."""
    if implementation not in entry.implementations:
        pytest.skip("the implementation does not serve these operands")
    return lambda *operands: jax.tree.leaves(entry.function(*operands, implementation=implementation))[0]


def direction(rng, like):
    values = complex64(rng, *like.shape)
    return values if jnp.iscomplexobj(like) else values.real.astype(like.dtype)


def along(function, operands, index):
    return lambda x: function(*operands[:index], x, *operands[index + 1 :])


def moved_oracle(entry, operands, index, tangent, step):
    wide = [x.astype(np.complex128 if jnp.iscomplexobj(x) else np.float64) if is_float(x) else x for x in operands]
    return jax.tree.leaves(along(entry.oracle, wide, index)(wide[index] + np.float64(step) * tangent))[0]


def expected_tangent(entry, operands, index, tangent):
    if entry.tangent:
        tangents = [tangent if i == index else 0 * x if is_float(x) else None for i, x in enumerate(operands)]
        return entry.tangent(operands, tangents)
    moved = functools.partial(moved_oracle, entry, operands, index, tangent)
    return (moved(1e-5) - moved(-1e-5)) / 2e-5


def float_indices(operands):
    return [i for i, x in enumerate(operands) if is_float(x)]


def assert_same_sum(left, right):
    left, right = np.asarray(left, np.complex128), np.asarray(right, np.complex128)
    assert abs(left.sum().real - right.sum().real) <= TOLERANCE * (np.linalg.norm(left) + np.linalg.norm(right))


def test_jvp_and_jacfwd(entry, function, rng):
    operands = entry.operands(rng)
    for index in float_indices(operands):
        tangent, partial = direction(rng, operands[index]), along(function, operands, index)
        expected = expected_tangent(entry, operands, index, tangent)

        def both(x, tangent, partial=partial):
            jacobian = jax.jacfwd(lambda steps: partial(x + steps[0].astype(x.dtype) * tangent))(jnp.zeros(2))
            return jax.jvp(partial, (x,), (tangent,))[1], jacobian

        jacobian = np.stack([expected, 0 * expected], -1)
        assert_close(jax.jit(both)(operands[index], tangent), (expected, jacobian), TOLERANCE)


def test_grad_of_vmap_for_each_operand(entry, function, rng):
    """The first operand is batched and the others are shared, so their gradients sum over the batch."""
    first, *others = entry.operands(rng)
    operands = (np.stack([first, entry.operands(rng)[0]]), *others)
    batched = jax.vmap(jax.checkpoint(function), (0, *[None] * len(others)))
    cotangent = direction(rng, jax.eval_shape(batched, *operands))
    for index in float_indices(operands):
        loss = jax.grad(lambda *operands: (batched(*operands) * cotangent).real.sum(), index)
        gradient, tangent = jax.jit(loss)(*operands), direction(rng, operands[index])
        pushed = [
            expected_tangent(entry, (operands[0][n], *others), index, tangent if index else tangent[n]) for n in (0, 1)
        ]
        assert gradient.dtype == operands[index].dtype
        assert_same_sum(np.asarray(gradient) * tangent, cotangent * np.stack(pushed))


def test_second_order(entry, function, rng):
    """The curvature of the result's squared norm along a direction, by forward over reverse and by reverse twice."""
    operands = entry.operands(rng)
    index = float_indices(operands)[-1]
    x, partial = operands[index], along(function, operands, index)
    tangent = direction(rng, x)
    gradient = jax.grad(lambda x: (partial(x) * partial(x).conj()).real.sum() / 2)

    @jax.jit
    def both(x):
        return jax.jvp(gradient, (x,), (tangent,))[1], jax.grad(lambda x: (gradient(x) * tangent).real.sum())(x)

    expected = abs(expected_tangent(entry, operands, index, tangent)) ** 2
    if not entry.tangent:  # Straight-through rules are piecewise linear in each operand.
        moved = functools.partial(moved_oracle, entry, operands, index, tangent)
        expected = expected + (moved(0).conj() * (moved(1e-3) - 2 * moved(0) + moved(-1e-3)) / 1e-6).real
    for product in both(x):
        assert_same_sum(np.asarray(product) * tangent, expected)
