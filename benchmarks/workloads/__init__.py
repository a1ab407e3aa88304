"""The benchmark's rows. Each module here lists a family's `WORKLOADS`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    """One call to time.

    Attributes:
        shape: The sizes, in words.
        function: `(*operands, implementation=)`, the public call.
        operands: `(shrink)` to random operands on the device. `shrink` is 1 on a GPU. On the CPU it is `cpu_shrink`, by
            which the workload divides one of its sizes.
        xla: What a JAX user would write without this package, on the same operands.
        xla_operands: `(*operands)` to those of `xla`, where it keeps its data in another form.
        numpy: `(*operands)` to a function of no arguments that does the same work with NumPy's BLAS.
        work: Operations, by the ceiling in `CEILINGS` that bounds them. Bytes are counted from operands and results.
        signal_seconds: How long the telescope takes to record the operands.
        required, goal: Targets in milliseconds on an H200.
        quoted: Milliseconds on an H200 of peers that this command cannot run, by name.
        implementations: Those to time beside the default. "mma" is "cuda" with `wgmma` forbidden.
        neighbour: The row of which this one is a ragged neighbour.
        headline: Whether the row is one of the main table's, or else of the sweep over other shapes.
        eager: Whether to time it without `jit` too, as the main table's rows are.
    """

    name: str
    shape: str
    function: Callable[..., Any]
    operands: Callable[[int], Sequence[Any]]
    xla: Callable[..., Any] | None = None
    xla_operands: Callable[..., Sequence[Any]] = lambda *operands: operands
    numpy: Callable[..., Callable[[], Any]] | None = None
    work: Mapping[str, float] = dataclasses.field(default_factory=dict)
    signal_seconds: float | None = None
    required: float | None = None
    goal: float | None = None
    quoted: Mapping[str, float] = dataclasses.field(default_factory=dict)
    implementations: tuple[str, ...] = ("mma", "cuda_simt", "pallas")
    neighbour: str | None = None
    headline: bool = True
    eager: bool = False
    cpu_shrink: int = 16


# Measured on an H200, each second.
CEILINGS = {"bytes": 4.3e12, "int8": 1928e12, "bit": 15295e12, "bfloat16": 880e12, "float32": 67e12}


_resize = jax.jit(jnp.resize, static_argnums=1)


def random(seed: int, shape: Sequence[int], dtype: Any) -> jax.Array:
    """Uniform integers or normal floats. Large arrays repeat a prime number of values, which is quick."""
    rng, dtype, size = np.random.default_rng(seed), jnp.dtype(dtype), int(np.prod(shape))
    count = min(size, 1_048_573)
    if jnp.issubdtype(dtype, jnp.integer):
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)
    elif jnp.issubdtype(dtype, jnp.complexfloating):
        values = (rng.standard_normal(count) + 1j * rng.standard_normal(count)).astype(dtype)
    else:
        values = rng.standard_normal(count).astype(dtype)
    return _resize(values, tuple(shape))


def gradient_of(function: Callable[..., Any], operand: int = 1) -> Callable[..., Any]:
    """An operand's gradient of the first result's energy, which takes a forward and a backward pass."""

    def loss(*operands: jax.Array, **options: Any) -> jax.Array:
        return (abs(jax.tree.leaves(function(*operands, **options))[0]) ** 2).sum()

    return jax.grad(loss, operand)


def collect() -> list[Workload]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [workload for module in modules for workload in module.WORKLOADS]
