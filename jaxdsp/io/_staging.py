"""Bytes to a GPU by way of pinned memory, which many threads fill at once.

`jax.device_put` stages a NumPy array on one thread, which copies several times more slowly than a GPU's link carries.
"""

import ctypes
import threading
from collections.abc import Iterable
from concurrent.futures import Executor

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

PART_BYTES = 2**22


class Staging(threading.local):
    """Each thread that calls `put` has its own buffers, and they share the `copiers`."""

    def __init__(self, copiers: Executor) -> None:
        self._copiers = copiers
        self._buffers: dict[tuple[jax.Device, tuple[int, ...]], jax.Array] = {}

    def put(
        self, pieces: Iterable[tuple[tuple[slice, ...], NDArray[np.int8]]], shape: tuple[int, ...], device: jax.Device
    ) -> jax.Array:
        """An array on `device` with each piece at its index, and zeros elsewhere. Pieces do not overlap."""
        target = jax.sharding.SingleDeviceSharding(device)
        if (device, shape) not in self._buffers:
            zeros = jnp.zeros(shape, jnp.int8, device=target)
            self._buffers[device, shape] = jax.device_put(zeros, target.with_memory_kind("pinned_host"))
        pinned = self._buffers[device, shape].block_until_ready()
        # JAX has no writable view of pinned memory. Nothing else sees this array, and no transfer of it is under way.
        buffer = np.ctypeslib.as_array(
            ctypes.cast(pinned.unsafe_buffer_pointer(), ctypes.POINTER(ctypes.c_int8)), shape
        )
        pieces = list(pieces)
        if sum(piece.size for _, piece in pieces) < buffer.size:
            buffer.fill(0)
        copies = [
            self._copiers.submit(np.copyto, to, source)
            for index, piece in pieces
            for to, source in zip(_parts(buffer[index]), _parts(piece), strict=True)
        ]
        for error in [copy.exception() for copy in copies]:  # All have to end before the buffer may go.
            if error:
                raise error
        return jax.device_put(pinned, target, may_alias=False).block_until_ready()


def _parts(array: NDArray[np.int8]) -> list[NDArray[np.int8]]:
    """Views of about `PART_BYTES`, cut along the slowest axis that is long enough."""
    count = max(1, min(array.size // PART_BYTES, max(array.shape)))
    return np.array_split(array, count, next(axis for axis, size in enumerate(array.shape) if size >= count))
