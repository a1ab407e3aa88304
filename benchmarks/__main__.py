"""Times workloads beside plain XLA, and on the CPU beside NumPy, and writes the figures as JSON."""

import argparse
import contextlib
import dataclasses
import datetime
import fnmatch
import functools
import json
import platform
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdsp
from jaxdsp import ffi
from jaxdsp._operation import HAS_TRITON

from . import timing
from .workloads import CEILINGS, Workload, collect


def size(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def rivals(workload: Workload, peers: list[str]) -> list[str]:
    """Those of `peers` that run this workload under `jit` here."""
    own = workload.implementations if jax.default_backend() == "gpu" else ()
    names = (*["xla"] * bool(workload.xla), *own)
    return [name for name in names if name in peers and (name != "pallas" or HAS_TRITON)]


def time_contender(workload: Workload, name: str | None, operands: Any) -> dict[str, float]:
    """Times the workload under `jit`: in plain XLA, on an implementation, or with None by default."""
    function: Any = functools.partial(workload.function, implementation="cuda" if name == "mma" else name)
    if name == "xla":
        function, operands = workload.xla, tuple(workload.xla_operands(*operands))
    function = jax.jit(function)
    context: Any = contextlib.nullcontext()
    if name == "mma":
        context = jaxdsp.compile_for(dataclasses.replace(ffi.usable_gpu(), wgmma=False))
    with context:
        start = time.perf_counter()
        moved = size(operands) + size(jax.block_until_ready(function(*operands)))
        first_call = time.perf_counter() - start
        scratch = function.lower(*operands).compile().memory_analysis().temp_size_in_bytes
        ms = timing.milliseconds(function, *operands)
    return {"ms": ms, "first_call_s": first_call, "bytes": moved, "scratch_bytes": scratch}


def measure(workload: Workload, peers: list[str]) -> dict[str, Any]:
    on_gpu = jax.default_backend() == "gpu"
    shrink = 1 if on_gpu else workload.cpu_shrink
    operands = jax.block_until_ready(workload.operands(shrink))
    described = ("name", "shape", "headline", "neighbour", "required", "goal", "quoted", "work")
    row = {field: getattr(workload, field) for field in described} | time_contender(workload, None, operands)
    row["shrink"] = shrink
    row["others"] = {name: time_contender(workload, name, operands)["ms"] for name in rivals(workload, peers)}
    if (workload.headline or workload.eager) and "eager" in peers:
        eager = functools.partial(workload.function, implementation=None)
        jax.block_until_ready(eager(*operands))
        row["others"]["eager"] = timing.milliseconds(eager, *operands, dispatch=True)
    if on_gpu:
        row["floor_ms"] = 1e3 * max(n / CEILINGS[unit] for unit, n in {**workload.work, "bytes": row["bytes"]}.items())
        row["share_of_floor"] = row["floor_ms"] / row["ms"]
    elif workload.numpy and "numpy" in peers:
        row["others"]["numpy"] = timing.wall_ms(workload.numpy(*operands))
    if workload.signal_seconds:
        row["times_real_time"] = 1e3 * workload.signal_seconds / (row["ms"] * shrink)
    return row


def environment() -> dict[str, str]:
    versions = {"python": platform.python_version(), "jax": jax.__version__, "numpy": np.__version__}
    if jax.default_backend() == "gpu":
        versions["nvrtc"] = ".".join(map(str, ffi.nvrtc_version()))
    return {"device": jax.devices()[0].device_kind, "date": str(datetime.date.today()), **versions}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns, such as 'corr-*' (default: all)")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/benchmark.json"))
    parser.add_argument(
        "--beside", default="xla,numpy,eager,mma,cuda_simt,pallas", help="what to time beside the default"
    )
    arguments = parser.parse_args()
    workloads = [w for w in collect() if any(fnmatch.fnmatch(w.name, pattern) for pattern in arguments.rows)]
    if not workloads:
        parser.error(f"no row matches {arguments.rows}. The rows are {', '.join(w.name for w in collect())}")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {**environment(), "rows": []}
    for workload in workloads:
        report["rows"].append(row := measure(workload, arguments.beside.split(",")))
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")
        others = "".join(f"  {name} {ms:.4g}" for name, ms in row["others"].items())
        costs = f"first call {row['first_call_s']:.1f} s, scratch {row['scratch_bytes'] / 2**20:.0f} MiB"
        print(f"{row['name']:28}{row['ms']:10.4g} ms{others}  ({costs})", flush=True)


if __name__ == "__main__":
    main()
