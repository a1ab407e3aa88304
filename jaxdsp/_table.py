"""Any 8 x 8-bit multiplier, as its truth table; and the codes through which operands reach it.

A code is uint8, an operand's own bits, or uint16 for an unsigned table's signed operands: 256 if negative, plus the
magnitude.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._factorization import Factors, factorize

MAX_TERMS = 64  # Longer sums of int8 products lose to looking the products up.


class Table:
    """A multiplier of two 8-bit integers with a 16-bit product: `values[a & 255, b & 255]`.

    Tables are immutable, and equal if their contents are, so they can be static arguments and attributes of layers.

    Args:
        values: `(256, 256)` integers, with the first operand as row.
        signed: Whether operands are int8 and products int16, or uint8 and uint16.
    """

    def __init__(self, values: ArrayLike, *, signed: bool) -> None:
        if not isinstance(signed, bool | np.bool_):
            raise TypeError(f"signed is {signed!r}; it needs True or False")
        array = np.asarray(values)
        if array.shape != (256, 256):
            raise ValueError(f"values has shape {array.shape}; it needs (256, 256), one product for each pair of bytes")
        if not np.issubdtype(array.dtype, np.integer):
            raise TypeError(f"values has dtype {array.dtype}; it needs integers")
        limits = np.iinfo(np.int16 if signed else np.uint16)
        if array.min() < limits.min or array.max() > limits.max:
            raise ValueError(
                f"values runs from {array.min()} to {array.max()}; with signed={signed} "
                f"it needs 16-bit products, from {limits.min} to {limits.max}"
            )
        self._values, self._signed = np.array(array, np.int32, order="C"), bool(signed)
        self._values.flags.writeable = False
        self._digest = hashlib.sha256(self._values).hexdigest()

    @classmethod
    def from_function(cls, function: Callable[[int, int], int], *, signed: bool) -> "Table":
        """Calls `function(a, b)` with every pair of Python integers from -128 to 127, or from 0 to 255."""
        operands = operand_values(signed).tolist()
        return cls(np.array([[function(a, b) for b in operands] for a in operands]), signed=signed)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, signed: bool = False) -> "Table":
        """Reads a TFApprox `.bin` file: 65,536 little-endian 16-bit products, the second operand running fastest."""
        if (size := Path(path).stat().st_size) != 2 * 65536:
            raise ValueError(f"{path} has {size} bytes; a table needs 131072, which is 65,536 products of 16 bits")
        return cls(np.fromfile(path, "<i2" if signed else "<u2").reshape(256, 256), signed=signed)

    @property
    def values(self) -> np.ndarray:
        """The products, as read-only int32."""
        return self._values

    @property
    def signed(self) -> bool:
        return self._signed

    @functools.cached_property
    def T(self) -> "Table":
        """The multiplier with its operands swapped."""
        return Table(self.values.T, signed=self.signed)

    @property
    def factors(self) -> Factors | None:
        """int8 `(256, term)` arrays with `left @ right.T == values`, or None if products have to be looked up."""
        return code_factors(self, 1)

    @property
    def terms(self) -> int | None:
        """How many int8 products make up one of this table's, or None if products have to be looked up."""
        return None if self.factors is None else self.factors[0].shape[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and (self.signed, self._digest) == (other.signed, other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Table(<{self._digest[:8]}>, signed={self.signed})"


def operand_values(signed: bool) -> np.ndarray:
    """The operand that each row or column of a table stands for."""
    return np.arange(256).astype(np.int8 if signed else np.uint8).astype(np.int64)


@functools.lru_cache(maxsize=256)
def code_factors(table: Table, code_bytes: int) -> Factors | None:
    """The table's factors, with a row for each code of this size."""
    factors = factorize(table.values, MAX_TERMS, lowest=-128 if code_bytes == 1 else -127)
    if factors is None:
        return None
    left, right = factors if code_bytes == 1 else (np.concatenate([side, -side]) for side in factors)
    left.flags.writeable = right.flags.writeable = False
    return left, right


def look_up(a: jax.Array, b: jax.Array, values: Any) -> jax.Array:
    """The int32 products of codes that broadcast, from a table's flattened `values`."""
    has_signs, a, b = a.dtype == jnp.uint16, a.astype(jnp.int32), b.astype(jnp.int32)
    products = values[(a & 255) << 8 | b & 255].astype(jnp.int32)
    return jnp.where((a ^ b) >= 256, -products, products) if has_signs else products


def flat_values(table: Table) -> jax.Array:
    return jnp.asarray(table.values.ravel().astype(np.int16 if table.signed else np.uint16))


def exact_length(table: Table) -> int:
    """The most products whose sum is certain to fit in int32."""
    return (2**31 - 1) // max(1, int(np.abs(table.values).max()))


def fitted_scale(x: jax.Array, table: Table, axis: int | tuple[int, ...] | None) -> jax.Array:
    """The step at which the largest magnitude along `axis` gets the largest code."""
    return jnp.max(jnp.abs(x), axis, keepdims=axis is not None, initial=0) / _largest(table)


def encode(x: jax.Array, scale: jax.Array, table: Table) -> jax.Array:
    """The codes of `x / scale`, rounded half to even and clipped. NaN gives 0."""
    steps = jnp.clip(jnp.rint(x / scale), -_largest(table), _largest(table))
    whole = jnp.where(jnp.isnan(steps), 0, steps).astype(jnp.int32)
    return (whole if table.signed else jnp.where(whole < 0, 256 - whole, whole)).astype(code_dtype(table))


def decode(sums: jax.Array, a_scale: jax.Array, b_scale: jax.Array) -> jax.Array:
    """Sums of the codes' products as float32, even where the product of the scales alone would underflow."""
    sums, step = sums.astype(jnp.float32), a_scale * b_scale
    return jnp.where(step < jnp.finfo(jnp.float32).tiny, sums * a_scale * b_scale, sums * step)


def code_dtype(table: Table) -> np.dtype:
    """That of `encode`'s results."""
    return np.dtype(np.uint8 if table.signed else np.uint16)


def _largest(table: Table) -> int:
    return 127 if table.signed else 255
