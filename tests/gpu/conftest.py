"""A test that takes `gpu` runs twice: on a simulated GPU, and on a real one if there is one."""

import functools
import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1]))

import cuda_on_cpu
import fake_cudnn
import fake_cupy
import pytest

import hetu_bn as ht
from gpu_links import cuda
from gpu_links.cudnn import convolution, library
from gpu_links.kernels import compiler
from hetu_bn.backends import registry
from hetu_bn.core import devices
from hetu_bn.planner import memory


def _forget_devices():
    for cached in (devices.open_device, memory._capacity, compiler._kernel):
        cached.cache_clear()
    library.load.cache_clear()
    convolution._fastest.cache_clear()
    library._handles.by_device.clear()


@pytest.fixture
def fresh(monkeypatch):
    """Forgets every GPU and GPU library that this process has opened, before and after."""
    on_cpu = {k: v for k, v in registry._loaded.items() if registry.DEFAULTS.get(k) != "gpu"}
    monkeypatch.setattr(registry, "_loaded", on_cpu)
    monkeypatch.setattr(registry, "_warned", set(registry._warned) - {"cupy", "cudnn"})
    for name in ("cupy", "cudnn"):  # importing these packages is what looks for the libraries
        sys.modules.pop(f"hetu_bn.backends.{name}", None)
    _forget_devices()
    yield
    _forget_devices()


@pytest.fixture
def simulated(monkeypatch, fresh):
    if reason := cuda_on_cpu.why_unusable():
        pytest.skip(reason)
    # Some of the real CuPy's modules load on first touch, and would then meet the stand-in.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("cupy", "cupyx")]:
        monkeypatch.delitem(sys.modules, name)
    for name, module in fake_cupy.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    state, cudnn = fake_cupy.State(), fake_cudnn.Library()
    monkeypatch.setattr(fake_cupy, "state", state)
    monkeypatch.setattr(library, "_open", lambda: cudnn)
    yield SimpleNamespace(real=False, cupy=fake_cupy, state=state, cudnn=cudnn)
    gc.collect(0)
    assert not state.overruns, "a kernel wrote past the end of an allocation"
    assert state.current == 0


@pytest.fixture(params=["late", "prompt", pytest.param("real", marks=pytest.mark.real_gpu)])
def gpu_at_any_pace(request):
    """Like `gpu`, with a simulated GPU that lags behind the host and with one that keeps up."""
    if request.param == "real":
        return request.getfixturevalue("real")
    simulated = request.getfixturevalue("simulated")
    simulated.state.prompt = request.param == "prompt"
    return simulated


@functools.cache
def _why_no_gpu():
    try:
        ht.empty((1,), ht.gpu(0))
    except ht.DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def few_packages(monkeypatch):
    """A machine with a GPU may have little more than CuPy. So a test for one prints no table and
    draws no graph, and a missing back end for the CPU is no fault."""
    for name in ("wcwidth", "graphviz"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(registry, "_warned", registry._warned | {"numba", "onednn"})


@pytest.fixture
def real(few_packages):
    if reason := _why_no_gpu():
        # `make test-gpu` must not pass by skipping.
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(reason)
    return SimpleNamespace(real=True, cupy=cuda.cupy())


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.real_gpu)])
def gpu(request, few_packages):
    return request.getfixturevalue(request.param)
