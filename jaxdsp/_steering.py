"""Beamforming weights from an array's geometry."""

import warnings
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import _checks

SPEED_OF_LIGHT = 299_792_458.0
_LONGEST_DIRECTION = 1.5  # This catches angles and positions, yet admits the corners of a square all-sky grid.
_HARMLESS_TURNS = 1000  # float32 holds so many within 0.05 degrees.

# Float64 NumPy where a value is concrete, and a JAX array where it is traced.
type Values = Any


def steering_weights(
    positions: ArrayLike,
    directions: ArrayLike,
    frequencies: ArrayLike,
    *,
    delays: ArrayLike | None = None,
    gains: ArrayLike | None = None,
    delay_offsets: ArrayLike | None = None,
    direction_offsets: ArrayLike | None = None,
) -> jax.Array:
    """`gain * exp(2 pi i f (delay - r.s / c))`: the weights that point beams in `directions`.

    Concrete arguments are reduced to fractions of a turn in float64 on the host, so this function is not jitted.
    With x64 off a traced argument is float32, which costs degrees on long baselines and draws a warning. To track or
    fit under `jit` or `grad`, keep the geometry concrete and trace only `gains` and the two small offsets.

    Args:
        positions: metres, `(antenna, 3)`.
        directions: unit vectors towards the sky, in the frame of `positions`, `(beam, 3)`.
        frequencies: Hz on the sky, `(channel,)`.
        delays: seconds by which each signal path is late; broadcasts to `(channel, pol, antenna)`.
        gains: real or complex factors; broadcasts to `(channel, pol, antenna)`.
        delay_offsets: seconds added to `delays`; broadcasts to `(channel, pol, antenna)`.
        direction_offsets: added to `directions`, with no normalisation; broadcasts to `(beam, 3)`.

    Returns:
        complex64 `(channel, beam, pol, antenna)`. The pol axis is 1 unless a delay or gain has one. With x64 on,
        double-precision `gains` or offsets give complex128.
    """
    r = _vectors("positions", positions, "antenna")
    s = _vectors("directions", directions, "beam")
    if isinstance(s, np.ndarray) and (too_long := np.linalg.norm(s, axis=1) > _LONGEST_DIRECTION).any():
        raise ValueError(f"directions holds {s[too_long.argmax()].tolist()}, but needs unit vectors")
    f = _real("frequencies", frequencies)
    if f.ndim != 1:
        raise ValueError(f"frequencies has shape {f.shape}, but needs (channel,)")

    corrections = [jnp.asarray(c) for c in (gains, delay_offsets, direction_offsets) if c is not None]
    double = any(c.dtype in (np.float64, np.complex128) and not c.weak_type for c in corrections)
    real, complex_ = (np.float64, np.complex128) if double else (np.float32, np.complex64)

    named_delays = {"delays": delays, "delay_offsets": delay_offsets}
    paths = {name: _real(name, value) for name, value in named_delays.items() if value is not None}
    if gains is not None:
        paths["gains"] = jnp.asarray(gains).astype(complex_)
    paths = _per_path(paths, len(f), len(r))
    gain = paths.pop("gains", None)
    _warn_of_rounding(positions=r, directions=s, frequencies=f, delays=paths.get("delays", np.zeros(1)))

    seconds = [_geometric_delays(r, s), *paths.values()]
    if direction_offsets is not None:
        offsets = _real("direction_offsets", direction_offsets)
        offsets = _checks.broadcastable("direction_offsets", offsets, s.shape)
        seconds.append(_geometric_delays(r, _namespace(offsets).broadcast_to(offsets, s.shape)))
    turns = sum(jnp.asarray(_fraction_of_turn(f, delay).astype(real)) for delay in seconds)
    phase = 2 * np.pi * turns
    weights = jax.lax.complex(jnp.cos(phase), jnp.sin(phase))
    return weights if gain is None else weights * gain


def _namespace(*values: object) -> ModuleType:
    """NumPy if all the values are concrete, and otherwise jax.numpy."""
    return jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)) else np


def _real(name: str, value: ArrayLike) -> Values:
    """The value as floats of the widest type that can hold it."""
    array = _namespace(value).asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} has dtype {array.dtype}, but needs real numbers")
    return array.astype(float)


def _vectors(name: str, value: ArrayLike, axis: str) -> Values:
    array = _real(name, value)
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} has shape {array.shape}, but needs ({axis}, 3)")
    return array


def _per_path(arrays: dict[str, Values], channels: int, antennas: int) -> dict[str, Values]:
    """Values that broadcast to (channel, pol, antenna), each with the four axes of the weights."""
    for name, a in arrays.items():
        if a.ndim == 2 and len(a) == channels > 3:
            raise ValueError(
                f"{name} has shape {a.shape}, which would mean {channels} pols. For a value in each channel it needs "
                f"(channel, pol, antenna): pass {name}[:, None]"
            )
    pols = next((a.shape[-2] for a in arrays.values() if a.ndim > 1 and a.shape[-2] != 1), 1)
    shape = (channels, pols, antennas)
    return {name: _checks.broadcastable(name, a, shape)[:, None] for name, a in arrays.items()}


def _warn_of_rounding(**geometry: Values) -> None:
    """Warns of traced float32 geometry, unless the concrete part shows that it has few enough turns."""
    traced = [name for name, values in geometry.items() if values.dtype == np.float32]
    if traced == ["directions"]:
        largest = {name: np.abs(values).max(initial=0) for name, values in geometry.items() if name not in traced}
        if largest["frequencies"] * largest["positions"] / SPEED_OF_LIGHT < _HARMLESS_TURNS:
            return
    if traced:
        warnings.warn(
            f"steering_weights got {', '.join(traced)} as traced float32, which can cost degrees of phase on long "
            "baselines or delays. Keep them concrete and trace delay_offsets= or direction_offsets=, or turn x64 on",
            RuntimeWarning,
            stacklevel=3,
        )


def _geometric_delays(positions: Values, directions: Values) -> Values:
    """`-r.s / c`, with the four axes of the weights. It is no matrix product, which a GPU would take in TF32."""
    metres: Values = sum(directions[:, None, axis] * positions[None, :, axis] for axis in range(3))
    return metres[None, :, None, :] / -SPEED_OF_LIGHT


def _fraction_of_turn(frequencies: Values, seconds: Values) -> Values:
    turns = frequencies[:, None, None, None] * seconds
    return turns - _namespace(turns).round(turns)
