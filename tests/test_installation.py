"""What users see when a part of the installation is missing, and what survives a process."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import jaxdsp
from jaxdsp import _operation, cli, ffi
from jaxdsp.ffi import _launch, _nvrtc
from support import count_launches, has_gpu, lower_for_cuda, pretend_gpu

pytestmark = pytest.mark.quick
VOLTAGES = np.ones((8, 2, 3, 2), np.int8)


def named(implementation):
    return lambda voltages: jaxdsp.correlate(voltages, implementation=implementation)


@pytest.fixture(params=["launcher", "nvrtc", "driver"])
def cause(request, monkeypatch):
    """Takes one part away, and gives the words that should name it."""
    _operation._warn_once.cache_clear()
    monkeypatch.setattr(_launch, "register", _launch.register.__wrapped__)
    if request.param == "driver":
        monkeypatch.setattr(jax, "local_devices", mock.Mock(side_effect=RuntimeError("Unknown backend cuda")))
        return "JAX sees no NVIDIA GPU. It needs the driver"
    monkeypatch.setattr(ffi, "current_gpu", lambda: jaxdsp.Gpu.of(90))
    if request.param == "nvrtc":
        monkeypatch.setenv("JAXDSP_NVRTC", "/nowhere/libnvrtc.so.13")
        monkeypatch.setattr(_nvrtc, "library", _nvrtc.library.__wrapped__)
        return "NVRTC did not load.*Install the `cuda12` or `cuda13` extra"
    monkeypatch.setattr(_nvrtc, "library", lambda: None)
    monkeypatch.setitem(sys.modules, "jaxdsp.ffi._launcher", None)
    return r"launcher was not built.*Install a C\+\+ compiler"


def test_the_default_warns_once_of_a_missing_part(cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        texts = [lower_for_cuda(named(None), voltages) for voltages in (VOLTAGES, VOLTAGES[:5])]
    assert len(caught) == 1
    assert list(map(count_launches, texts)) == [0, 0]


def test_a_named_kernel_raises_for_a_missing_part(cause):
    with pytest.raises(RuntimeError, match=cause):
        lower_for_cuda(named("cuda"), VOLTAGES)


@pytest.mark.parametrize("name", ["cuda", "cuda_simt"])
def test_a_named_kernel_never_falls_back(name):
    with pytest.raises(ValueError, match=f"implementation='{name}' cannot serve.*needs an NVIDIA GPU"):
        named(name)(jax.device_put(VOLTAGES, jax.devices("cpu")[0]))
    with pretend_gpu(), pytest.raises(ValueError, match="take int8 voltages, and these are complex64"):
        lower_for_cuda(named(name), np.ones((8, 2, 3), np.complex64))


def test_pallas_names_its_extra_on_a_jax_without_triton(monkeypatch):
    monkeypatch.setattr(_operation, "HAS_TRITON", False)
    with pytest.raises(ValueError, match=r"no Triton back end. Install the `pallas` extra"):
        lower_for_cuda(named("pallas"), VOLTAGES)


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [(75, "correlate_dp4a"), (80, "correlate_mma"), (90, "correlate_wgmma"), (120, "correlate_mma")],
)
def test_the_default_suits_the_gpu_and_warns_of_nothing(capability, kernel):
    with pretend_gpu(jaxdsp.Gpu.of(capability)), warnings.catch_warnings(action="error"):
        assert f'"jaxdsp_{kernel}"' in lower_for_cuda(named(None), jax.ShapeDtypeStruct((256, 4096, 2, 64, 2), "i1"))


def test_info_names_each_operation_s_implementation(capsys):
    assert cli.main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.split() == ["jax", jax.__version__] for line in lines)
    choice = "cuda" if has_gpu() else "reference: the operands are not on an NVIDIA GPU"
    for name in ("dp4a", "correlate", "beamform_power", "binary_matmul", "approx_matmul", "channelize"):
        assert any(line.strip().startswith(f"{name}(") and choice in line for line in lines)


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    program = """
import jax, jaxdsp, numpy as np
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("/cache_hits")))
x = np.ones((5, 64, 2, 3, 2), np.int8)
results = jax.device_get(jax.jit(lambda x: (jaxdsp.correlate(x), jaxdsp.beamform_power(x, x[:, :4])))(x))
print(sum(hits), *(result.real.max() for result in results))
"""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    printed = [subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) for _ in range(2)]
    assert printed == ["0 128.0 72.0\n", "1 128.0 72.0\n"]
