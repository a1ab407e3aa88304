"""The GPU that kernels are planned and compiled for."""

import dataclasses
from contextlib import AbstractContextManager

import jax

from ._errors import Unavailable, Unsupported

# The most shared memory that a block may ask for, by compute capability.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What kernels need to know of a GPU.

    Attributes:
        capability: The compute capability without its dot: 90 for Hopper.
        multiprocessors: How many it has.
        shared_bytes: The most shared memory that a block may use.
        wgmma: Whether kernels may use Hopper's own instructions.
    """

    capability: int
    multiprocessors: int
    shared_bytes: int
    wgmma: bool

    @classmethod
    def of(cls, capability: int, multiprocessors: int = 132) -> "Gpu":
        """A GPU with all the features of its compute capability."""
        shared_kib = _SHARED_KIB.get(capability, 99 if capability >= 80 else 48)
        return cls(capability, multiprocessors, 1024 * shared_kib, wgmma=capability == 90)

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.wgmma else ''}"

    def pairs(self, tiles_down: int) -> tuple[int, int]:
        """PAIR of kernels/pair.cuh for so many rows of tiles, and the most persistent blocks that make whole pairs."""
        pair = 2 if tiles_down % 2 == 0 and self.multiprocessors > 1 else 1
        return pair, self.multiprocessors // pair * pair

    def require(self, capability: int) -> None:
        if self.capability < capability:
            raise Unsupported(
                f"it needs compute capability {capability / 10} or more, and the GPU has {self.capability / 10}"
            )


_chosen = jax.make_user_context(None)


def compile_for(gpu: Gpu) -> AbstractContextManager[None]:
    """A context in which operations compile for `gpu`, whatever is installed.

    Use it to export for CUDA on a machine with no GPU, or to run the `mma.sync` kernels on Hopper.
    """
    return _chosen(gpu)


def current_gpu() -> Gpu:
    """The GPU of `compile_for`, or else the kind that this process has."""
    if _chosen.value is not None:
        return _chosen.value
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise Unavailable(
            "JAX sees no NVIDIA GPU. It needs the driver and the `cuda12` or `cuda13` extra; "
            "to compile with no GPU, use jaxdsp.compile_for"
        ) from error
    capabilities = {int(device.compute_capability.replace(".", "")) for device in devices}
    if len(capabilities) > 1:
        raise Unavailable(
            f"the GPUs have different compute capabilities {sorted(capabilities)}. "
            "Choose one kind with CUDA_VISIBLE_DEVICES or jaxdsp.compile_for"
        )
    return Gpu.of(capabilities.pop(), devices[0].core_count)
