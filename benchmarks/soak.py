"""Makes 10,000 calls from four threads over 20 compiled shapes, and prints host and device memory as it goes."""

import functools
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

import jaxdsp

from .workloads import random


def calls_of_size(n: int) -> list[Callable[[], jax.Array]]:
    voltages, weights = random(0, (3, 640, 2, n, 2), jnp.int8), random(1, (3, 33, 2, n, 2), jnp.int8)
    a, b = random(2, (10 * n, 300), jnp.float32), random(3, (300, n), jnp.float32)
    return [
        functools.partial(jaxdsp.correlate, voltages),
        functools.partial(jaxdsp.beamform_power, voltages, weights, integrate=16),
        functools.partial(jaxdsp.beamform_coherency, voltages, random(4, (3, 7, 2, n), jnp.complex64), integrate=40),
        functools.partial(jaxdsp.binary_matmul, a, b),
        functools.partial(jaxdsp.approx_matmul, a, b, jaxdsp.Truncated(8, 4)),
    ]


def main() -> None:
    calls = [call for n in (3, 19, 32, 61) for call in calls_of_size(n)]
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda call: jax.device_get(call()), calls))

        def repeats_itself(i: int) -> bool:
            return bool((jax.device_get(calls[i % len(calls)]()) == firsts[i % len(calls)]).all())

        for done in range(2000, 10_001, 2000):
            changed = 2000 - sum(pool.map(repeats_itself, range(2000)))
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0) / 2**20
            print(f"{done:6} calls: host peak {host:.1f} MiB, device {device:.2f} MiB, {changed} results changed")


if __name__ == "__main__":
    main()
