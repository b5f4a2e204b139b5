"""What this machine offers the back ends, and how to get what it lacks."""

import ctypes
import importlib
import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

from hetu_bn.backends import registry
from hetu_bn.backends.threads import usable_threads
from hetu_bn.core.devices import open_device
from hetu_bn.core.errors import DeviceError
from hetu_bn.core.placement import HOST, gpu

_VECTOR_EXTENSIONS = ("avx2", "fma", "f16c", "avx512f", "avx512bf16", "amx-tile", "neon", "sve")


class Finding(NamedTuple):
    subject: str
    found: str
    location: str = ""
    remedy: str = ""


def package(name: str, remedy: str) -> Finding:
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a broken installation can raise anything
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        return Finding(name, "missing", remedy=remedy if absent else f"{error}; {remedy}")
    version = getattr(module, "__version__", "found")
    return Finding(name, version, os.path.dirname(module.__file__ or ""))


class _Symbol(ctypes.Structure):
    """Dl_info."""

    _fields_ = [("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]


def _location(library: ctypes.CDLL, function: str) -> str:
    """The file that the loader chose, which the name that it was asked for may not tell."""
    symbol, address = _Symbol(), ctypes.cast(library[function], ctypes.c_void_p)
    dladdr = getattr(ctypes.CDLL(None), "dladdr", None) if os.name == "posix" else None
    if dladdr and dladdr(address, ctypes.byref(symbol)):
        return os.path.normpath(os.fsdecode(symbol.file))
    return str(library._name)


def native_libraries() -> Iterator[Finding]:
    from cpu_links import openmp
    from cpu_links.onednn import library
    from gpu_links.cudnn import library as cudnn

    try:
        version = ".".join(map(str, library.version()))
        yield Finding("oneDNN", version, _location(library.load(), "dnnl_version"))
    except ImportError as error:
        yield Finding("oneDNN", "missing", remedy=str(error))
    try:
        major, rest = divmod(cudnn.load().cudnnGetVersion(), 10000)
        version = f"{major}.{rest // 100}.{rest % 100}"
        yield Finding("cuDNN", version, _location(cudnn.load(), "cudnnGetVersion"))
    except ImportError as error:
        yield Finding("cuDNN", "missing", remedy=str(error))
    if (runtime := openmp.runtime()) is not None:
        yield Finding("OpenMP", "found", _location(runtime, "omp_get_max_threads"))
    else:
        yield Finding("OpenMP", "missing", remedy="only oneDNN needs it")


def backends() -> Iterator[Finding]:
    for name in registry.DEFAULTS:
        if isinstance(error := registry.load(name), ImportError):
            yield Finding(f"back end {name}", "missing", remedy=str(error))
        else:
            yield Finding(f"back end {name}", "ready")


def _instruction_set() -> str:
    try:
        features = importlib.import_module("llvmlite.binding").get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        features = {}
    return " ".join([platform.machine(), *filter(features.get, _VECTOR_EXTENSIONS)])


def _memory(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


def hardware() -> Iterator[Finding]:
    yield Finding("instruction set", _instruction_set())
    yield Finding("threads", f"{usable_threads(None)} of {os.cpu_count()} logical CPUs")
    yield Finding(str(HOST), _memory(open_device(HOST).capacity()))
    for device in map(gpu, range(64)):
        try:
            yield Finding(str(device), _memory(open_device(device).capacity()))
        except DeviceError as error:
            if not device.device_id:
                remedy = (
                    f"{error}. It takes an NVIDIA GPU and driver: see if `nvidia-smi` lists one"
                )
                yield Finding(str(device), "missing", remedy=remedy)
            break
