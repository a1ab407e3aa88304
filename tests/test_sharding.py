"""Channel-sharded operands on four CPU devices: right values, and no device gathers another's channels."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdsp
import operations
from jaxdsp import ffi
from jaxdsp._operation import Operation, Site
from jaxdsp.ffi import _launch, _nvrtc
from support import assert_close, assert_nothing_gathered

HOPPER = jaxdsp.Gpu.of(90)
ENTRIES = operations.collect("ENTRIES")
each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
each_mode = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])


def sharded(function, operands, axes, mode):
    """Compiles `function` for operands whose first axis is split where `axes` has 0. Returns its result lazily."""
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("channel",), (kind,), devices=jax.devices("cpu"))
    specs = tuple(P() if axis is None else P("channel") for axis in axes)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("channel"))
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(operands, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *args: function(*args)).lower(*placed).compile()
    assert_nothing_gathered(compiled)
    return lambda: compiled(*placed)


def channels(entry, rng, shared):
    """Eight channels' items, the operands that hold them, and their axes. All but the first operand may be shared."""
    items = [entry.operands(rng) for _ in range(8)]
    axes = tuple(None if shared and i else 0 for i in range(len(items[0])))
    items = [[items[0][i] if axis is None else item[i] for i, axis in enumerate(axes)] for item in items]
    return (
        items,
        [x[0] if axis is None else np.stack(x) for x, axis in zip(zip(*items, strict=True), axes, strict=True)],
        axes,
    )


@each_entry
@pytest.mark.parametrize(("mode", "shared"), [("auto", False), ("auto", True), ("explicit", True), ("shard_map", True)])
def test_the_reference_runs_on_each_device_s_channels(entry, mode, shared, rng):
    items, operands, axes = channels(entry, rng, shared)
    function = entry.function if entry.broadcasts else jax.vmap(entry.function, axes)
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *(entry.oracle(*item) for item in items))
    assert_close(sharded(function, operands, axes, mode)(), expected, entry.tolerance)


@each_mode
def test_gradients_of_shared_weights_sum_over_devices(mode, rng):
    voltages, weights = (rng.standard_normal(shape).astype(np.complex64) for shape in [(8, 6, 2, 3), (5, 2, 3)])
    expected = 2 * np.einsum("fbtp,ftpa->bpa", np.einsum("ftpa,bpa->fbtp", voltages, weights), voltages)

    def gradient(voltages, weights):
        whole = jax.grad(lambda w: jaxdsp.beamform_power(voltages, w).sum())(weights)
        return jnp.broadcast_to(whole, (len(voltages), *whole.shape))

    assert_close(sharded(gradient, [voltages, weights], (0, None), mode)()[0], expected, 1e-5)


def test_explicit_channels_meet_replicated_weights_for_each_channel(rng):
    a, b = (rng.integers(-128, 128, (8, 12), np.int8) for _ in range(2))
    expected = (a.astype(int) * b).reshape(8, 3, 4).sum(-1)
    assert_close(sharded(jaxdsp.dp4a, [a, b], (0, None), "explicit")(), expected)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    source, library = Path(__file__).parents[1] / "ffi/stand_in.cc", tmp_path_factory.mktemp("ffi") / "stand_in.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    subprocess.run([compiler, *flags, source, "-o", library], check=True)
    jax.ffi.register_ffi_target("stand_in", jax.ffi.pycapsule(ctypes.CDLL(library).StandIn), platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable("stand_in")
    return "stand_in"


@pytest.fixture
def cpu_launches(stand_in):
    """The CPU lowers "cuda" as Hopper does, and launches go to the stand-in."""
    with (
        mock.patch.object(_launch, "TARGETS", (stand_in, stand_in)),
        mock.patch.object(Site, "gpu", HOPPER),
        mock.patch.object(_nvrtc, "compile_cubin", lambda *_: _nvrtc.Cubin(b"no code", "")),
    ):
        yield


WEIGHTED_SUM = Operation(
    "weighted_sum",
    {
        "reference": lambda site, a, b: jnp.full(3, a.sum() + 2 * b.sum()),
        "cuda": lambda site, a, b: ffi.launch(
            site.gpu, ffi.Kernel("dp4a.cu", {}, 1, 1), [a, b], jax.ShapeDtypeStruct((3,), jnp.int32)
        ),
    },
)


def weighted_sum(a, b):
    return WEIGHTED_SUM(a, b, ranks=[1, 1], implementation="cuda")


def expected_sum(a, b):
    return np.repeat((a.sum(-1) + 2 * b.sum(-1))[..., None], 3, -1)


@each_mode
@pytest.mark.parametrize("batch", [(), (1, 1), (8, 1), (1, 3), (8, 3)])
def test_a_partitioned_launch_finds_each_item(cpu_launches, mode, batch, rng):
    """XLA's partitioner gives wrong values for an operand with a batch axis of size 1, unless it is expanded."""
    a, b = rng.integers(99, size=(8, 3, 5), dtype=np.int32), rng.integers(99, size=(*batch, 7), dtype=np.int32)
    axes = (0, 0 if batch[:1] == (8,) else None)
    assert_close(sharded(weighted_sum, [a, b], axes, mode)(), expected_sum(a, b))


@pytest.mark.parametrize(
    ("first", "second"), [((), ()), ((1,), (1,)), ((2, 1, 4), (3, 1)), ((2, 3, 1, 5, 1), (2, 3, 4, 1, 2))]
)
def test_a_launch_on_one_device_finds_each_item(cpu_launches, first, second, rng):
    a, b = (rng.integers(99, size=(*batch, 5), dtype=np.int32) for batch in (first, second))
    assert_close(jax.jit(weighted_sum)(*jax.device_put((a, b), jax.devices("cpu")[0])), expected_sum(a, b))


@pytest.mark.parametrize("entry", [e for e in ENTRIES if "cuda" in e.implementations], ids=lambda entry: entry.name)
def test_kernels_are_partitioned_too(cpu_launches, entry, rng):
    _, operands, axes = channels(entry, rng, shared=True)
    sharded(jax.vmap(functools.partial(entry.function, implementation="cuda"), axes), operands, axes, "auto")
