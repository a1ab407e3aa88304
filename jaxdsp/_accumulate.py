"""Visibilities of a stream of any length, with flags."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from . import _checks
from ._correlate import correlate, exact_sums
from ._operation import Implementation
from ._wide import Wide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulator:
    """What `accumulate` has summed. Every result has the axes `(..., pol, antenna, pol, antenna)`.

    Attributes:
        sums: For int8 voltages, exact integers with a last axis of 2. For complex ones, a sum and its rounding error.
        samples: The exact counts.
    """

    sums: Wide | tuple[jax.Array, jax.Array]
    samples: Wide

    @staticmethod
    def zeros_like(voltages: ArrayLike) -> "Accumulator":
        """The empty state for such voltages, which is what `lax.scan` needs in place of None."""
        x = _checks.complex_array("voltages", voltages, _checks.VOLTAGE_AXES)
        if x.dtype == jnp.int8:
            zeros = correlate(x[..., :0, :, :, :], dtype=jnp.int32)
            return Accumulator(Wide.of(zeros), Wide.of(zeros[..., 0]))
        zeros = correlate(x[..., :0, :, :])
        return Accumulator((zeros, jnp.zeros_like(zeros)), Wide.of(jnp.zeros_like(zeros, jnp.int32)))

    @property
    def visibilities(self) -> jax.Array:
        """The complex sums, rounded once."""
        if not isinstance(self.sums, Wide):
            return self.sums[0]
        pairs = self.sums.to_float32()
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])

    @property
    def counts(self) -> jax.Array:
        """float32: how many samples were valid in both inputs, rounded once (so exact up to 2^24)."""
        return self.samples.to_float32()

    @property
    def mean(self) -> jax.Array:
        """The visibilities over their counts, and 0 where there was no sample."""
        visibilities = self.visibilities
        return visibilities / jnp.maximum(self.counts, 1).astype(visibilities.dtype)

    def exact(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sums of int8 voltages, with a last axis of 2, and the counts. Both are int64, on the host."""
        if not isinstance(self.sums, Wide):
            raise TypeError("the voltages were complex floats, but exact sums need int8 ones")
        sums, samples = jax.device_get((self.sums, self.samples))
        return sums.to_int64(), samples.to_int64()


@functools.partial(jax.jit, static_argnames="implementation")
def accumulate(
    state: Accumulator | None,
    voltages: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Accumulator:
    """Adds `correlate(voltages)` to a running sum, and counts the samples of each baseline.

    Sums of int8 voltages are exact with x64 on or off, so they do not depend on how the stream is cut. Those of
    complex voltages carry their rounding error along, and so do not lose accuracy with length.

    Args:
        state: From the last call, or None to start.
        voltages: `(..., time, pol, antenna)` complex64, or int8 with a last axis of 2.
        valid: Bool, false for samples to leave out; broadcasts to `(..., time, pol, antenna)`.
        implementation: That of `correlate`.
    """
    x = _checks.complex_array("voltages", voltages, _checks.VOLTAGE_AXES)
    shape = _checks.complex_shape(x)
    if shape[-3] >= 2**31:
        raise ValueError(f"voltages has {shape[-3]} samples, but one call takes fewer than 2^31")
    state = Accumulator.zeros_like(x) if state is None else _continued(state, x)
    mask = _checks.mask("valid", True if valid is None else valid, shape)
    if valid is not None:
        x = jnp.where(mask[..., None] if x.dtype == jnp.int8 else mask, x, 0)

    sums: Wide | tuple[jax.Array, jax.Array]
    if isinstance(state.sums, Wide):
        sums = state.sums.plus(exact_sums(x, implementation))
    else:
        total, term = state.sums[0], state.sums[1] + correlate(x, implementation=implementation)
        new = total + term
        added = new - total
        sums = new, (total - (new - added)) + (term - added)  # Knuth's two-sum.
    return Accumulator(sums, state.samples.plus(_counts(mask, shape[-3], implementation)))


def _continued(state: Accumulator, x: jax.Array) -> Accumulator:
    if not isinstance(state, Accumulator):
        raise TypeError(f"state is a {type(state).__name__}, but must be None or the state from the last call")
    *batch, _, pols, antennas = _checks.complex_shape(x)
    dtype, shape = np.dtype(np.int8) if isinstance(state.sums, Wide) else state.sums[0].dtype, state.samples.low.shape
    if x.dtype != dtype or shape != (*batch, pols, antennas, pols, antennas):
        raise ValueError(f"voltages is {x.dtype} {x.shape}, but the state needs {dtype} ones with visibilities {shape}")
    return state


def _counts(mask: jax.Array, samples: int, implementation: Implementation | None) -> Wide:
    """Counts that broadcast to the baselines. Only a mask that varies in both time and input needs correlating."""
    if mask.shape[-3] == 1:
        inputs = mask[..., 0, :, :].astype(jnp.int32)
        return Wide.of(samples * inputs[..., None, None] * inputs[..., None, None, :, :])
    if mask.shape[-2:] == (1, 1):
        return Wide.of(mask.sum(-3, jnp.int32)[..., None, None])
    ones = jnp.stack([mask, jnp.zeros_like(mask)], -1).astype(jnp.int8)
    return Wide(*(half[..., 0] for half in exact_sums(ones, implementation)))
