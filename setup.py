"""Builds the launcher, the package's one extension module. Everything else is in pyproject.toml."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildStableAbi(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # Python 3.15's own suffix for the stable ABI is not found by 3.12 or 3.14.
        return str(Path(*fullname.split("."))) + ".abi3.so"


jaxlib = Path(importlib.util.find_spec("jaxlib").origin).parent
launcher = Extension(
    "jaxdsp.ffi._launcher",
    ["ffi/launcher.cc"],
    depends=["ffi/arguments.h", "ffi/kernels/batch.cuh"],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-isystem", str(jaxlib / "include")],
    libraries=["dl"],
    py_limited_api=True,
    optional=True,  # The CPU needs no launcher, so its users need no compiler.
)
setup(
    ext_modules=[launcher],
    cmdclass={"build_ext": BuildStableAbi},
    options={"bdist_wheel": {"py_limited_api": "cp312"}},
)
