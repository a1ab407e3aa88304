"""What every operation becomes on CUDA. None of this needs a GPU."""

import functools

import approx_oracle
import jax
import numpy as np
import pytest

import jaxdsp
import operations
from jaxdsp import _operation
from jaxdsp.ffi import _nvrtc
from support import count_launches, lower_for_cuda, pretend_gpu

CAPABILITIES = [75, 80, 89, 90, 100, 120]
CALLS = operations.collect("KERNEL_CALLS")
COMPILE = _nvrtc.compile_cubin


@pytest.mark.quick
@pytest.mark.parametrize(
    ("entry", "name"),
    [
        pytest.param(entry, name, id=f"{entry.name}-{name}")
        for entry in operations.collect("ENTRIES")
        for name in entry.implementations
        if name != "reference" and (name != "pallas" or _operation.HAS_TRITON)
    ],
)
def test_vmap_adds_no_launch(entry, name, rng):
    function, operands = functools.partial(entry.function, implementation=name), entry.operands(rng)
    with pretend_gpu():
        alone = lower_for_cuda(function, *operands)
        batched = lower_for_cuda(jax.vmap(function), *(np.stack([x] * 13) for x in operands))
    assert 1 <= count_launches(batched) <= count_launches(alone)
    assert batched.count("stablehlo.while") <= alone.count("stablehlo.while")


@pytest.mark.parametrize(("columns", "launches"), [(1, 0), (2, 0), (3, 1)])
def test_a_table_with_no_factors_is_gathered_for_few_columns(columns, launches):
    table = approx_oracle.multiplier("random")
    operands = (jax.ShapeDtypeStruct(shape, np.int8) for shape in [(65536, 800), (800, columns)])
    with pretend_gpu():
        text = lower_for_cuda(functools.partial(jaxdsp.approx_matmul, multiplier=table), *operands)
    assert count_launches(text) == launches


@pytest.mark.parametrize(("beams", "antennas", "launches"), [(1, 128, 0), (1, 127, 1), (2, 128, 1)])
def test_one_float_beam_of_many_antennas_is_a_plain_sum(beams, antennas, launches):
    operands = (jax.ShapeDtypeStruct((8, rows, 2, antennas), np.complex64) for rows in (8192, beams))
    with pretend_gpu():
        assert count_launches(lower_for_cuda(jaxdsp.beamform_power, *operands)) == launches


def kernels_of(call, capability):
    """The `(source, name, architecture)` of each kernel that `call` launches on such a GPU."""
    kernels = []

    def record(*kernel):
        kernels.append(kernel)
        return _nvrtc.Cubin(b"no code", "")

    # Turing has none of the tensor-core shapes, and gets whatever the default is there.
    name = None if capability < 80 and call.implementation == "cuda" else call.implementation
    with pretend_gpu(jaxdsp.Gpu.of(capability), record):
        lower_for_cuda(functools.partial(call.function, implementation=name), *call.abstract_operands())
    return kernels


@pytest.mark.nvrtc
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_kernels_compile_without_spills_or_warnings(call):
    try:
        _nvrtc.library()
    except jaxdsp.ffi.Unavailable as error:
        pytest.skip(str(error))
    for capability in CAPABILITIES:
        for source, name, architecture in kernels_of(call, capability):
            cubin = COMPILE(source, name, architecture)
            assert cubin.image.startswith(b"\x7fELF")
            assert not cubin.log, f"{name} for {architecture}: {cubin.log}"


def test_the_calls_reach_every_kernel():
    reached = {name for call in CALLS for capability in (89, 90) for _, name, _ in kernels_of(call, capability)}
    assert reached == {f"jaxdsp_{path.stem}" for path in _nvrtc.KERNELS.glob("*.cu")}
