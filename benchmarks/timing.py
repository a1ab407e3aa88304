"""How a function is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

_REPEAT_SECONDS = 0.02
_DISPATCH_MS = 0.1  # Below this, Python's dispatch blurs the wall clock.


def wall_ms(function: Callable[..., Any], *operands: Any, repeats: int = 5) -> float:
    """The median, over repeats of at least 20 ms of back-to-back calls."""

    def seconds_each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = 1
    while (each := seconds_each(calls)) * calls < _REPEAT_SECONDS:
        calls = max(2 * calls, int(1.1 * _REPEAT_SECONDS / each))
    return 1e3 * statistics.median(seconds_each(calls) for _ in range(repeats if each < 0.1 else 1))


def kernel_ms(function: Callable[..., Any], *operands: Any) -> dict[str, float]:
    """The median time of each kernel that `function` runs on the GPU, from CUPTI."""
    from jax.experimental.mosaic.gpu import profiler

    _, runs = profiler.measure(function, aggregate=False, iterations=15)(*operands)
    names = [name for name, _ in runs[0]]
    return {f"{i}:{name}": statistics.median(run[i][1] for run in runs) for i, name in enumerate(names)}


def milliseconds(function: Callable[..., Any], *operands: Any, dispatch: bool = False) -> float:
    """Wall time. For a GPU call about as short as its dispatch it is device time, unless `dispatch` is to count."""
    wall = wall_ms(function, *operands)
    if wall >= 2 * _DISPATCH_MS or dispatch or jax.default_backend() != "gpu":
        return wall
    device = sum(kernel_ms(function, *operands).values())
    return device if device < _DISPATCH_MS else wall
