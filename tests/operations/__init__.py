"""The entries of the shared suite. Each module here lists a family's `ENTRIES`, `KERNEL_CALLS` and `DRAWS`.

A draw is a function from a random generator to an `Entry` with random sizes and options.
"""

import dataclasses
import importlib
import math
import pkgutil
from collections.abc import Callable

import jax

ALL = ("reference", "cuda", "cuda_simt", "pallas")


@dataclasses.dataclass(frozen=True)
class Entry:
    """An operation on small, ragged operands, which the suite puts through every transform.

    Attributes:
        function: `(*operands, implementation=)`, giving an array or a tuple of arrays.
        operands: `(rng)` to the NumPy operands of one item, with no batch axes.
        oracle: The same function in NumPy. Derivatives are its differences, so it keeps float64 operands' precision.
        tolerance: Of the largest expected magnitude. With 0, results are the oracle's, rounded once.
        broadcasts: Whether `function` itself takes leading batch axes on every operand.
        tangent: `(operands, tangents)` in NumPy, where the derivative is a rule and not the oracle's own. An integer
            operand's tangent is None.
    """

    name: str
    function: Callable
    operands: Callable
    oracle: Callable
    tolerance: float = 0.0
    implementations: tuple[str, ...] = ALL
    broadcasts: bool = True
    tangent: Callable | None = None


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A call at a real size, which is compiled for every architecture but never run.

    Together a family's calls reach each of its kernel files. `operands` are `(shape, dtype)` pairs.
    """

    name: str
    function: Callable
    operands: tuple
    implementation: str = "cuda"

    def abstract_operands(self):
        return [jax.ShapeDtypeStruct(*operand) for operand in self.operands]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng, most):
    """From 1 to `most`: often 1, or on or beside a multiple of a tile's side, and otherwise of any magnitude."""
    kind = rng.random()
    if kind < 0.1:
        return 1
    if kind < 0.55:
        side = 2 ** int(rng.integers(most.bit_length() // 2, most.bit_length()))
        return min(most, max(1, side * int(rng.integers(1, most // side + 1)) + pick(rng, -1, 0, 0, 1)))
    return round(most ** math.sqrt(rng.random()))


def window(rng, *, padding):
    """An image's size, a kernel's, and options that place it at least once. `padding` is the least on a side."""
    taps, dilation, strides, spare = (tuple(rng.integers(1, most + 1, 2).tolist()) for most in (3, 2, 3, 12))
    pads = tuple(map(tuple, rng.integers(padding, 4, (2, 2)).tolist()))
    image = (max(2, (k - 1) * d + n - sum(p)) for k, d, n, p in zip(taps, dilation, spare, pads, strict=True))
    return tuple(image), taps, {"strides": strides, "dilation": dilation, "padding": pads}


def collect(name):
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [item for module in modules for item in getattr(module, name, ())]
