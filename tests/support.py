"""Inputs and comparisons that tests share."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np

import jaxdsp
from jaxdsp.ffi import _nvrtc


def has_gpu():
    return jax.default_backend() == "gpu"


def int8(rng, *shape):
    """Uniform over the whole range, with -128 in about one element of eight."""
    values = rng.integers(-128, 128, shape, np.int8)
    return np.where(rng.random(shape) < 1 / 8, np.int8(-128), values)


def complex64(rng, *shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(np.complex64)


def as_complex(x):
    """A complex array, or int8 pairs, as complex128."""
    x = np.asarray(x)
    return x[..., 0] + 1j * x[..., 1].astype(np.float64) if x.dtype.kind == "i" else x.astype(np.complex128)


def assert_close(actual, expected, tolerance=0.0):
    """Equal after rounding to the result's dtype, or within `tolerance` of the largest expected magnitude."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        elif tolerance:
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))
        else:
            np.testing.assert_array_equal(got, wanted.astype(got.dtype))


def assert_nothing_gathered(compiled):
    """No device needs another's operands, except those of an FFT in older JAX, whose XLA cannot partition it."""
    text = compiled.as_text()
    assert "all-gather" not in text or (jax.__version_info__ < (0, 12, 1) and " fft(" in text)


def small_gpu(multiprocessors):
    """A context in which small shapes get the tiles of large ones, and persistent blocks loop."""
    return jaxdsp.compile_for(dataclasses.replace(jaxdsp.ffi.usable_gpu(), multiprocessors=multiprocessors))


@contextlib.contextmanager
def pretend_gpu(gpu=None, compile_cubin=lambda *_: _nvrtc.Cubin(b"no code", "")):
    """Lets operations lower for `gpu` (Hopper by default) with no launcher, and by default with no NVRTC either."""
    gpu = gpu or jaxdsp.Gpu.of(90)
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")  # What Triton lowers for.
    with (
        jaxdsp.compile_for(gpu),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        mock.patch.object(jaxdsp.ffi, "usable_gpu", lambda: gpu),
        mock.patch.object(_nvrtc, "compile_cubin", compile_cubin),
    ):
        yield


def lower_for_cuda(function, *operands):
    """The StableHLO of `function`, as text. Call it inside `pretend_gpu`."""
    # A new function each time, so that JAX never takes a pretended lowering from its cache.
    traced = jax.jit(lambda *args: function(*args)).trace(*operands)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def count_launches(text):
    return sum(
        map(text.count, [*(f"@{name}(" for name in jaxdsp.ffi.TARGETS), "xla.gpu.triton", "@triton_kernel_call"])
    )
