"""Every operation, on every implementation, under JAX's transforms and settings."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsp
import operations
from support import assert_close, has_gpu

ENTRIES = operations.collect("ENTRIES")
pytestmark = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)


@pytest.fixture
def function(entry, implementation):
    if implementation not in entry.implementations:
        pytest.skip("the implementation does not serve these operands")
    return functools.partial(entry.function, implementation=implementation)


def stack(results):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def batch_of(entry, rng, size):
    """`size` items, and the same stacked."""
    items = [entry.operands(rng) for _ in range(size)]
    return items, stack(items)


@pytest.mark.quick
def test_numpy_operands_under_strict_promotion(entry, function, rng):
    operands = entry.operands(rng)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(function(*operands), entry.oracle(*operands), entry.tolerance)


def test_x64_changes_neither_values_nor_dtypes(entry, function, rng):
    operands = entry.operands(rng)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(jax.eval_shape(function, *operands))]
    with jax.enable_x64(True):
        result = function(*operands)
    assert [leaf.dtype for leaf in jax.tree.leaves(result)] == dtypes
    assert_close(result, entry.oracle(*operands), entry.tolerance)


def test_vmap_with_each_mix_of_axes(entry, function, rng):
    items, stacked = batch_of(entry, rng, 13)
    mixes = [mix for mix in itertools.product([None, 0, 1], repeat=len(stacked)) if set(mix) != {None}]
    if not has_gpu() or len(stacked) > 2:  # Each operand still takes each axis, and compiling stays short.
        mixes = [mix for mix in mixes if all(a != b for a, b in itertools.pairwise(mix))][:: max(1, len(mixes) // 4)]
    for mix in mixes:
        mix = [min(axis, x.ndim - 1) if axis else axis for x, axis in zip(stacked, mix, strict=True)]
        operands = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(stacked, mix, strict=True)]
        picked = ([items[0 if axis is None else n][i] for i, axis in enumerate(mix)] for n in range(13))
        expected = stack([entry.oracle(*item) for item in picked])
        assert_close(jax.jit(jax.vmap(function, tuple(mix)))(*operands), expected, entry.tolerance)


def test_nested_vmap_and_broadcasting(entry, function, rng):
    """The first operand varies along the outer axis, and the others along the inner one."""
    (outer, (first, *_)), (inner, (_, *others)) = batch_of(entry, rng, 2), batch_of(entry, rng, 3)
    expected = stack([stack([entry.oracle(a[0], *b[1:]) for b in inner]) for a in outer])
    first = np.repeat(first[:, None], 1 if others else 3, 1)
    if others:
        nested = jax.vmap(jax.vmap(function, (None, *[0] * len(others))), (0, *[None] * len(others)))
        assert_close(jax.jit(nested)(first[:, 0], *others), expected, entry.tolerance)
    else:
        assert_close(jax.jit(jax.vmap(jax.vmap(function)))(first), expected, entry.tolerance)
    if entry.broadcasts:
        assert_close(function(first, *others), expected, entry.tolerance)


def test_scan_of_remat(entry, function, rng):
    items, stacked = batch_of(entry, rng, 3)
    _, results = jax.lax.scan(lambda _, item: (None, jax.checkpoint(function)(*item)), None, stacked)
    assert_close(results, stack([entry.oracle(*item) for item in items]), entry.tolerance)


@pytest.mark.gpu
def test_operands_that_are_slices_at_odd_addresses(entry, function, rng):
    """XLA would leave a slice in place, whatever its address, if its size is a multiple of 256 bytes."""
    items, stacked = batch_of(entry, rng, 2)
    operands = [np.concatenate([x] * 128) for x in stacked]

    def of_slices(*flat):
        return jax.vmap(function)(*(f[1:].reshape(x.shape) for f, x in zip(flat, operands, strict=True)))

    results = jax.jit(of_slices)(*(np.insert(x, 0, 0) for x in operands))
    last = jax.tree.map(lambda leaf: np.asarray(leaf)[-2:], results)
    assert_close(last, stack([entry.oracle(*item) for item in items]), entry.tolerance)


def test_disable_jit(entry, function, rng):
    operands = entry.operands(rng)
    with jax.disable_jit():
        assert_close(function(*map(jnp.asarray, operands)), entry.oracle(*operands), entry.tolerance)


def test_empty_batch(entry, function, rng):
    operands = entry.operands(rng)
    results = jax.jit(jax.vmap(function))(*(x[None][:0] for x in operands))
    assert_close(results, jax.tree.map(lambda leaf: np.asarray(leaf)[None][:0], entry.oracle(*operands)))


def test_export_round_trips(entry, function, rng):
    pytest.importorskip("flatbuffers", reason="jax.export serialises with flatbuffers")
    operands = entry.operands(rng)
    targets = [*jaxdsp.ffi.TARGETS, "__gpu$xla.gpu.triton", "triton_kernel_call", "triton_kernel_call_ffi"]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    exported = jax.export.export(jax.jit(function), disabled_checks=allowed)(*operands)
    result = jax.export.deserialize(exported.serialize()).call(*operands)
    assert_close(result, entry.oracle(*operands), entry.tolerance)


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_operands(entry, function, rng):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CUDNN"}
    captured = jax.jit(function, compiler_options=options if jax.default_backend() == "gpu" else None)
    for _ in range(4):
        operands = entry.operands(rng)
        assert_close(captured(*operands), entry.oracle(*operands), entry.tolerance)
