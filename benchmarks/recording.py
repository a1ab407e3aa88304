"""Correlates a GUPPI RAW file from the page cache, beside the host-to-device rate, and reports peak memory.

Each length runs in its own process, since a process's peak memory never falls. Start-up and compilation are timed
apart from the run itself.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdsp import io

from . import timing

# 32 antennas of 128 channels, in blocks of 64 MiB.
HEADER = {"NANTS": 32, "OBSNCHAN": 4096, "NPOL": 2, "NBITS": 8, "OBSFREQ": 1400, "OBSBW": 64, "TBIN": 2e-6}
BLOCK_BYTES = 2**26
INTEGRATE = 65_536


def write(path: Path, blocks: int) -> None:
    samples = np.random.default_rng(0).bytes(BLOCK_BYTES)
    with path.open("wb") as file:
        for block in range(blocks):
            cards = [
                f"{key:8}= {value}" for key, value in (HEADER | {"BLOCSIZE": BLOCK_BYTES, "PKTIDX": block}).items()
            ]
            file.write("".join(card.ljust(80) for card in (*cards, "END")).encode())
            file.write(samples)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def correlate(path: Path) -> dict[str, float]:
    def run() -> None:
        stream = io.Stream(io.open_recording(path))
        sums = io.correlate_stream(stream, INTEGRATE)
        io.write_npz(path.with_suffix(".npz"), sums, stream.observation, integrate=INTEGRATE, overwrite=True)

    first, later = seconds(run), statistics.median(seconds(run) for _ in range(3))
    return {
        "bytes": (size := path.stat().st_size),
        "first_run_s": first,
        "gb_per_s": size / later / 1e9,
        "peak_host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "peak_device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0),
    }


def transfer_rates() -> dict[str, Any]:
    """GB/s of `jax.device_put`, from a NumPy array and from pinned memory."""
    device, host = jax.devices()[0], np.random.default_rng(0).integers(0, 256, 2**28, np.uint8)
    target = jax.device_put(0, device).sharding
    pinned = jax.device_put(host, target.with_memory_kind("pinned_host"))

    def rate(source: Any) -> float:
        jax.device_put(source, target).block_until_ready()
        return host.size / 1e6 / timing.wall_ms(lambda: jax.device_put(source, target).block_until_ready())

    return {"device": device.device_kind, "device_put_gb_per_s": rate(host), "pinned_gb_per_s": rate(pinned)}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    parser.add_argument("blocks", nargs="*", type=int, default=[32, 20, 200], help="lengths, in blocks of 64 MiB")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/recording.json"))
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    report = in_new_process(transfer_rates)
    print(report, flush=True)
    report["runs"] = []
    for blocks in arguments.blocks:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "benchmark.raw"), blocks)
            report["runs"].append(run := in_new_process(correlate, path))
        print(run, flush=True)
    arguments.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
