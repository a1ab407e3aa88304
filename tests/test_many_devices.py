"""Pipelines with their channels on several devices, and in two processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from recordings import write_guppi

import jaxdsp
from jaxdsp import io
from operations.correlate import visibilities
from support import as_complex, assert_close, assert_nothing_gathered, int8


@pytest.fixture
def voltages(rng):
    return int8(rng, 8, 96, 2, 3, 2)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def sharding(request):
    return NamedSharding(jax.make_mesh((4,), ("channel",), (request.param,), devices=jax.devices("cpu")), P("channel"))


def test_a_sharded_stream_gives_what_one_device_does(tmp_path, voltages, sharding):
    recording = io.open_recording(write_guppi(tmp_path / "a.raw", voltages, 32))
    stream = io.Stream(recording, sharding=sharding)
    state = None
    for chunk in stream.chunks(48):
        assert [shard.data.shape[0] for shard in chunk.voltages.addressable_shards] == [2] * 4
        state = jaxdsp.accumulate(state, *chunk)
    assert_close(as_complex(state.exact()[0]), visibilities(voltages))
    assert not state.counts.sharding.is_fully_replicated

    def results(**where):
        stream, antennas = io.Stream(recording, fine_channels=2, **where), io.Antennas.at(np.eye(3))
        beams = io.beamform_stream(stream, antennas, [io.Horizontal(10, 20)], 16)
        return list(io.correlate_stream(stream, 16)), list(beams)

    assert_close(results(sharding=sharding), results(), 1e-6)


def test_coarse_channels_are_split_and_correlated_where_they_lie(voltages, sharding):
    def pipeline(coarse):
        options = {"delays": np.arange(3.0), "valid": jnp.arange(96)[:, None, None] != 50, "return_valid": True}
        fine, _, valid = jaxdsp.channelize(coarse, jaxdsp.filter_taps(2, 4), gains=0.25, dtype=np.int8, **options)
        state = jaxdsp.accumulate(None, fine, valid)
        return state.visibilities, state.counts

    sharded = jax.device_put(voltages, sharding)
    compiled = jax.jit(pipeline).lower(sharded).compile()
    assert_nothing_gathered(compiled)
    assert_close(compiled(sharded), jax.jit(pipeline)(jax.device_put(voltages, jax.devices("cpu")[0])))


WORKER = """
import sys
import jax, numpy as np

address, process, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address)

import jaxdsp
from jaxdsp import io

read, channels_read = io.Recording.stored, set()

def watched(self, span, length, channels):
    channels_read.update(range(8)[channels])
    return read(self, span, length, channels)

io.Recording.stored = watched
sharding = jax.NamedSharding(jax.make_mesh((4,), ("channel",)), jax.P("channel"))
state = None
for chunk in io.Stream(io.open_recording(f"{folder}/a.raw"), sharding=sharding).chunks(48):
    state = jaxdsp.accumulate(state, *chunk)
own = np.concatenate([shard.data for shard in state.visibilities.addressable_shards])
np.savez(f"{folder}/{process}.npz", visibilities=own, channels=sorted(channels_read))
"""


def test_two_processes_each_read_their_own_channels(tmp_path, voltages):
    hosts = map(str.split, Path("/etc/hosts").read_text().splitlines())
    if not any(socket.gethostname() in names and names[0].startswith("127.") for names in hosts):
        pytest.skip("JAX's CPU collectives listen at the host's name, which is not loopback here")
    write_guppi(tmp_path / "a.raw", voltages, 32)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()} | {"JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, address, str(n), tmp_path], env=env) for n in (0, 1)]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    results = [np.load(tmp_path / f"{process}.npz") for process in (0, 1)]
    assert [result["channels"].tolist() for result in results] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert_close(np.concatenate([result["visibilities"] for result in results]), visibilities(voltages))
