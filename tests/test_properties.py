"""Every operation equals its oracle, on seeded random shapes, options, batch axes and values.

Each test compiles one problem for one implementation, and runs a case for each kind of values. pytest-xdist compiles
them in parallel. JAXDSP_TEST_SEEDS, such as "100:120", asks for other problems, on every implementation.
"""

import contextlib
import functools
import os

import jax
import numpy as np
import pytest

import operations
from operations import pick
from support import assert_close, has_gpu, small_gpu

DRAWS = operations.collect("DRAWS")
SEEDS = os.environ.get("JAXDSP_TEST_SEEDS")


def extremes(x, rng):
    """Integers at the ends of their range, and floats of one sign and another magnitude."""
    if x.dtype.kind in "iu":
        return rng.choice(np.array([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], x.dtype), x.shape)
    return (abs(x) * 2.0 ** rng.integers(-8, 8)).astype(x.dtype)


def sparse(x, rng):
    """Mostly zeros, of both signs, and no -128: kernels take a shorter path without it."""
    return (np.maximum(x, -127) if x.dtype == np.int8 else x) * (rng.random(x.shape) < 0.3)


def lowest(x, rng):
    """Integers whose sums are the largest."""
    return np.full_like(x, np.iinfo(x.dtype).min or np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else x


VALUES = {"uniform": lambda x, rng: x, "extremes": extremes, "sparse": sparse, "lowest": lowest}


def problems():
    """Each problem runs on "cuda" and on one other implementation, which take turns for each draw."""
    seeds = range(*map(int, SEEDS.split(":"))) if SEEDS else range(4 if has_gpu() else 1)
    for number, draw in enumerate(DRAWS):
        for seed in seeds:
            key = [seed, DRAWS[:number].count(draw), *draw.__name__.encode()]
            entry = draw(np.random.default_rng(key))
            others = [name for name in entry.implementations if name != "cuda"]
            first = ["cuda"] * ("cuda" in entry.implementations and has_gpu())
            others = others + ["cuda-mma"] * len(first) if has_gpu() else [n for n in others if n != "cuda_simt"]
            for name in first + (others if SEEDS else [others[(number + seed) % len(others)]]):
                yield pytest.param(entry, key, name, id=f"{draw.__name__[5:]}-{seed}.{key[1]}-{name}")


PROBLEMS = list(problems())


def batched(function, shared):
    """`function` over two items along each of these axes. For each axis, `shared` says which operands lack it."""
    for mix in reversed(shared):
        function = jax.vmap(function, [None if flag else 0 for flag in mix])
    return function


def looped(oracle, shared, operands):
    if not shared:
        return oracle(*operands)
    items = ([x if flag else x[i] for x, flag in zip(operands, shared[0], strict=True)] for i in range(2))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *(looped(oracle, shared[1:], item) for item in items))


@pytest.mark.parametrize(("entry", "key", "implementation"), PROBLEMS, indirect=["implementation"])
def test_random_problem(entry, key, implementation):
    rng = np.random.default_rng([*key, 1])
    count = len(entry.operands(rng))
    shared = [
        rng.permutation([False, *(rng.random(count - 1) < 0.5)]).tolist() for _ in range(pick(rng, 0, 0, 1, 1, 2))
    ]
    batches = [[2 for mix in shared if not mix[i]] for i in range(count)]
    function = jax.jit(batched(functools.partial(entry.function, implementation=implementation), shared))
    gpu = contextlib.nullcontext()
    if (multiprocessors := (1, None, 3)[key[0] % 3]) and implementation.startswith("cuda"):
        gpu = small_gpu(multiprocessors)
    with gpu:
        for kind, values in VALUES.items():
            print(f"{entry.name}; {kind} values, batch axes {batches}, {multiprocessors=}")
            items = [entry.operands(rng) for _ in range(2 ** len(shared))]
            operands = [
                values(np.reshape(xs[: 2 ** len(batch)], (*batch, *xs[0].shape)), rng)
                for xs, batch in zip(zip(*items, strict=True), batches, strict=True)
            ]
            assert_close(function(*operands), looped(entry.oracle, shared, operands), entry.tolerance)


@pytest.mark.gpu
@pytest.mark.skipif(bool(SEEDS), reason="JAXDSP_TEST_SEEDS chooses the problems")
def test_the_problems_are_many_and_reach_every_implementation():
    cases = [problem.values for problem in PROBLEMS]
    assert len(cases) * len(VALUES) >= 500
    assert len({entry.name for entry, _, _ in cases}) >= 60
    assert {name for _, _, name in cases} == {*operations.ALL, "cuda-mma"}
