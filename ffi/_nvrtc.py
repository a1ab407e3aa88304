"""Compiles a kernel to a cubin with NVRTC, which the `cuda12` and `cuda13` extras install."""

import ctypes
import ctypes.util
import dataclasses
import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from ._errors import Unavailable

KERNELS = Path(__file__).parent / "kernels"
_OPTIONS = ["-std=c++20", "-default-device", f"-I{KERNELS}", "-Xptxas=--warn-on-spills"]


@dataclasses.dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str  # The compiler's warnings, register spills among them.

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(self.image).hexdigest()


def _find() -> str:
    if chosen := os.environ.get("JAXDSP_NVRTC"):
        return chosen
    names = ["cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"]
    if importlib.util.find_spec("jax_cuda12_plugin"):  # Its driver may be too old for CUDA 13's cubins.
        names.reverse()
    wheels = importlib.util.find_spec("nvidia")
    for name in names:
        for folder in (wheels and wheels.submodule_search_locations) or ():
            if Path(folder, name).exists():
                return str(Path(folder, name))
    return ctypes.util.find_library("nvrtc") or "libnvrtc.so"


@functools.cache
def library() -> ctypes.CDLL:
    """NVRTC: the file that JAXDSP_NVRTC names, or else NVIDIA's wheel, or else the system's."""
    path = _find()
    try:
        if os.path.isabs(path):  # NVRTC opens its built-ins by name, and finds them only if they are loaded.
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(builtins)
        nvrtc = ctypes.CDLL(path)
    except OSError as error:
        raise Unavailable(
            f"NVRTC did not load ({error}). Install the `cuda12` or `cuda13` extra, or set JAXDSP_NVRTC to libnvrtc.so"
        ) from error
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return nvrtc


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


@functools.lru_cache(maxsize=1024)
def compile_cubin(source: str, name: str, architecture: str) -> Cubin:
    """Compiles `source`, whose entry point `kernel` gets the symbol `name`, so that profiles tell kernels apart."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [*_OPTIONS, f"-arch={architecture}", f"-Dkernel={name}"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None)
    try:
        arguments = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), arguments)
        log = _read(program, "ProgramLog").decode(errors="replace").strip("\0\n ")
        if status:
            reason = nvrtc.nvrtcGetErrorString(status).decode()
            raise RuntimeError(f"NVRTC {version()} did not compile {name} for {architecture}: {reason}\n{log}")
        return Cubin(_read(program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
