"""How far a multiplier's products lie from the exact ones."""

from typing import NamedTuple

import jax
import numpy as np

from ._approx import approx_multiply, check_multiplier
from ._approx_products import Multiplier
from ._table import Table, operand_values


class ErrorMetrics(NamedTuple):
    """Statistics of `error_map`. Relative errors leave out the pairs whose exact product is 0."""

    mean_error: float  # The bias.
    mean_absolute_error: float
    worst_error: float
    mean_squared_error: float
    error_probability: float  # From 0 to 1.
    mean_relative_error: float
    worst_relative_error: float


def error_map(multiplier: Multiplier) -> np.ndarray:
    """`(256, 256)`: the multiplier's product less the exact one, with the first operand as row.

    For a `Table` it is int64, for every pair of operands, and indexed `[a & 255, b & 255]` like the table. For a
    `Truncated` it is float64, and row or column `i` is a float32 in the `i`-th 256th of the range from 1 to 2, whose
    other 15 bits follow a fixed, evenly spread sequence. Signs and exponents only scale these errors.
    """
    products, exact = _products(multiplier)
    return products - exact


def error_metrics(multiplier: Multiplier) -> ErrorMetrics:
    """The usual measures of an approximate circuit, over the operands of `error_map`."""
    products, exact = _products(multiplier)
    errors = (products - exact).astype(np.float64)
    relative = np.abs(errors[exact != 0] / exact[exact != 0])
    return ErrorMetrics(
        mean_error=float(errors.mean()),
        mean_absolute_error=float(np.abs(errors).mean()),
        worst_error=float(np.abs(errors).max()),
        mean_squared_error=float(np.square(errors).mean()),
        error_probability=float(np.mean(errors != 0)),
        mean_relative_error=float(relative.mean()),
        worst_relative_error=float(relative.max()),
    )


def _products(multiplier: Multiplier) -> tuple[np.ndarray, np.ndarray]:
    check_multiplier(multiplier)
    if isinstance(multiplier, Table):
        operands = operand_values(multiplier.signed)
        return multiplier.values, np.outer(operands, operands)
    index = np.arange(256)
    operands = 1 + (index * 2**15 + index * 20251 % 2**15) / 2**23  # 20251 / 2^15 is the golden section.
    floats = operands.astype(np.float32)
    with jax.ensure_compile_time_eval():
        products = approx_multiply(floats[:, None], floats[None, :], multiplier)
    return np.asarray(products, np.float64), np.outer(operands, operands)
