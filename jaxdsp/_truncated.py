"""The truncated floating-point multiplier, and its exact expansion into ordinary products."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from . import _checks as checks
from .ffi.approx_grid import Term

type Span = tuple[int, int]  # Significand bits from `first` to before `last`. Bit 0 is the hidden bit.

BITS = 24  # In a float32 significand.
_NEGLIGIBLE = 26  # All partial products this far below the leading one sum to less than 2^-20 of it.


@dataclasses.dataclass(frozen=True)
class Truncated:
    """A float32 multiplier with short operands and no low partial products.

    Each operand keeps its leading `frac_bits` significand bits, the hidden bit included, as an integer. Bit `i` of one
    times bit `j` of the other is dropped where `i + j < trunc_bits`. The rest is summed and rounded once to float32,
    and then the signs and exponents are applied. Subnormal operands and results are zero, and a non-finite operand
    never gives a finite result.
    """

    frac_bits: int
    trunc_bits: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "frac_bits", checks.integer("frac_bits", self.frac_bits))
        object.__setattr__(self, "trunc_bits", checks.integer("trunc_bits", self.trunc_bits, minimum=0))
        if self.frac_bits > 32:
            raise ValueError(f"frac_bits is {self.frac_bits}, but must be at most 32")

    @property
    def T(self) -> "Truncated":
        """The multiplier with its operands swapped, which is itself."""
        return self

    @property
    def terms(self) -> int:
        """How many ordinary float32 products make up one of this multiplier's."""
        return sum(first < last for (first, last), _ in expansion(self, BITS))


def expansion(multiplier: Truncated, width: int, *, for_sums: bool = False) -> tuple[Term, ...]:
    """Pairs of spans, none wider than `width`, whose products add up to the multiplier's product before rounding.

    Counted from the top, bit `p` times bit `q` is kept where `p + q <= reach`. That staircase is cut into squares of
    `width`, and each square into one rectangle a step. `for_sums` allows differences below float32's accuracy.
    A multiplier that keeps nothing gets one term of empty spans, through which non-finite operands still pass.
    """
    bits, reach = min(multiplier.frac_bits, BITS), 2 * multiplier.frac_bits - 2 - multiplier.trunc_bits
    if for_sums and reach >= _NEGLIGIBLE:
        reach = 2 * BITS
    terms: list[Term] = []
    for p, q in itertools.product(range(0, bits, width), repeat=2):
        if for_sums and p + q >= BITS:
            continue
        ends = {bit: min(p + width, bits, reach - bit + 1) for bit in range(q, min(q + width, bits))}
        for end, step in itertools.groupby(ends, ends.__getitem__):
            if end > p:
                same = list(step)
                terms.append(((p, end), (same[0], same[-1] + 1)))
    # The smallest come first, so that a running sum loses less of them.
    return tuple(sorted(terms, key=lambda term: (-term[0][0], -term[1][0]))) or (((1, 1), (1, 1)),)


def bit_span(x: jax.Array, span: Span | jax.Array) -> jax.Array:
    """The part of float32 `x` that these bits of its significand make. The span may be traced."""

    def top(bits: int | jax.Array) -> jax.Array:
        mask = jnp.where(bits > 0, -1 << (BITS - bits), 0) if isinstance(bits, jax.Array) else -1 << (BITS - bits)
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & jnp.int32(mask), jnp.float32)

    first, last = span
    return top(last) if isinstance(first, int) and first == 0 else top(last) - top(first)


def multiply(a: jax.Array, b: jax.Array, multiplier: Truncated) -> jax.Array:
    """The bit-exact products of float32 arrays of one shape, with 32-bit integers only."""
    a_bits, b_bits = (lax.bitcast_convert_type(x, jnp.int32) for x in (a, b))

    def half(bits: jax.Array, span: Span) -> jax.Array:
        first, last = span
        return ((bits | 1 << 23) & (2 ** (BITS - first) - 2 ** (BITS - last))) >> (12 if first < 12 else 0)

    # The 48-bit product, as sums of products of 12-bit halves.
    limbs = [jnp.zeros_like(a_bits)] * 3
    for a_span, b_span in expansion(multiplier, 12):
        limbs[a_span[0] // 12 + b_span[0] // 12] += half(a_bits, a_span) * half(b_bits, b_span)
    high, middle, low = limbs
    low += (middle & 0xFFF) << 12
    high += (middle >> 12) + (low >> 24)
    # Both addends are exact, so this is the one rounding. It is 0, or from 1 to 4.
    rounded = high.astype(jnp.float32) * 2.0**-22 + (low & 0xFFFFFF).astype(jnp.float32) * 2.0**-46

    a_exponent, b_exponent = a_bits >> 23 & 0xFF, b_bits >> 23 & 0xFF
    bits = lax.bitcast_convert_type(rounded, jnp.int32)
    exponent = (bits >> 23) + a_exponent + b_exponent - 254
    magnitude = jnp.where(exponent >= 255, 0xFF << 23, exponent << 23 | bits & 0x7FFFFF)
    magnitude = jnp.where((exponent <= 0) | (bits == 0) | (a_exponent == 0) | (b_exponent == 0), 0, magnitude)
    product = lax.bitcast_convert_type(magnitude | (a_bits ^ b_bits) & jnp.int32(-(2**31)), jnp.float32)
    return jnp.where((a_exponent == 255) | (b_exponent == 255), a * b, product)
