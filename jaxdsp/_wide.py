"""Exact 64-bit sums that work with x64 off."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Wide(NamedTuple):
    """The integers `high * 2**32 + low`, with `high` int32 and `low` uint32."""

    high: jax.Array
    low: jax.Array

    @staticmethod
    def of(values: jax.Array) -> "Wide":
        """Widens int32 values."""
        return Wide(values >> 31, lax.bitcast_convert_type(values, jnp.uint32))

    @staticmethod
    def total(parts: jax.Array) -> "Wide":
        """Sums int32 values over their first axis, which has fewer than 65,536 entries."""
        upper = jnp.sum(parts >> 16, 0, jnp.int32)
        lower = jnp.sum((parts & 0xFFFF).astype(jnp.uint32), 0, jnp.uint32)
        return Wide(upper >> 16, Wide.of(upper << 16).low).plus(Wide(jnp.zeros_like(upper), lower))

    def plus(self, other: "Wide") -> "Wide":
        low = self.low + other.low
        return Wide(self.high + other.high + (low < self.low).astype(jnp.int32), low)

    def to_float32(self) -> jax.Array:
        """The nearest float32, rounded once."""
        negative = self.high < 0
        low = jnp.where(negative, -self.low, self.low)
        high = jnp.where(negative, ~self.high + (self.low == 0).astype(jnp.int32), self.high).astype(jnp.uint32)
        # Keep the leading 32 bits, and fold the others into the last one, which then breaks ties as they would.
        kept = lax.clz(high)
        dropped = 32 - kept
        leading = high << kept | low >> dropped | (low << kept != 0).astype(jnp.uint32)
        magnitude = leading.astype(jnp.float32) * lax.bitcast_convert_type((127 + dropped) << 23, jnp.float32)
        return jnp.where(negative, -magnitude, magnitude)

    def to_int64(self) -> jax.Array:
        """Needs x64 on, unless both fields are NumPy arrays."""
        return self.high.astype(np.int64) << 32 | self.low.astype(np.int64)
