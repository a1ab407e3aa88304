"""The entries of the shared suite. Each module here lists a family's `ENTRIES` and `KERNEL_CALLS`."""

import dataclasses
import importlib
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


def collect(name):
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [item for module in modules for item in getattr(module, name)]
