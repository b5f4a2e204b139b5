"""Finds cuDNN, and calls it with arguments by name, so that none can land in the wrong place."""

import ctypes
import functools
import importlib.util
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.cudnn.api import PARAMETERS, RESULTS, Constant

_SONAME = "libcudnn.so.9"
DATA_TYPES = {
    "float32": Constant.DATA_FLOAT,
    "float64": Constant.DATA_DOUBLE,
    "float16": Constant.DATA_HALF,
    "bfloat16": Constant.DATA_BFLOAT16,
}


class CuDNNError(RuntimeError):
    """A cuDNN call failed."""


class Unsupported(CuDNNError):
    """cuDNN cannot do this problem."""


def _locations() -> Iterator[str]:
    """NVIDIA's wheel first: PyTorch loads that one too, and two in one process do not mix."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(folder, "cudnn", "lib", _SONAME)).exists():
            yield str(path)
    yield _SONAME


def _open() -> Any:
    return ctypes.CDLL(next(_locations()))


@functools.cache
def load() -> Any:
    """Opens cuDNN, or raises an ImportError that says how to install it."""
    try:
        library = _open()
        for name, parameters in PARAMETERS.items():
            function = getattr(library, f"cudnn{name}")
            function.argtypes, function.restype = tuple(parameters.values()), RESULTS[name]
    except (OSError, AttributeError) as error:
        raise ImportError(f"cuDNN 9 cannot be loaded ({error}): {cuda.INSTALL}") from error
    return library


def _check(name: str, status: int) -> None:
    if status == Constant.STATUS_SUCCESS:
        return
    details = ctypes.create_string_buffer(1024)
    load().cudnnGetLastErrorString(details, len(details))
    parts = f"cudnn{name}".encode(), load().cudnnGetErrorString(status), details.value
    message = b": ".join(filter(None, parts)).decode(errors="replace")
    if status == Constant.STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
        raise MemoryError(message)
    refused = status // 1000 * 1000 in (Constant.STATUS_BAD_PARAM, Constant.STATUS_NOT_SUPPORTED)
    raise (Unsupported if refused else CuDNNError)(message)


def _in_order(name: str, arguments: dict[str, Any]) -> list[Any]:
    if set(arguments) != set(PARAMETERS[name]):
        raise TypeError(f"cudnn{name} takes {list(PARAMETERS[name])}, got {list(arguments)}")
    values = [arguments[parameter] for parameter in PARAMETERS[name]]
    return [cuda.address(v) if hasattr(getattr(v, "data", None), "ptr") else v for v in values]


def call(name: str, **arguments: Any) -> None:
    """Calls `cudnn<name>` now, and raises if it fails."""
    _check(name, getattr(load(), f"cudnn{name}")(*_in_order(name, arguments)))


class Object:
    """A descriptor or a handle, which ctypes passes as its pointer."""

    def __init__(self, kind: str) -> None:
        library, pointer = load(), ctypes.c_void_p()
        _check(f"Create{kind}", getattr(library, f"cudnnCreate{kind}")(ctypes.byref(pointer)))
        self._as_parameter_ = pointer
        # At exit the driver may be gone already.
        finalizer: Any = weakref.finalize(self, getattr(library, f"cudnnDestroy{kind}"), pointer)
        finalizer.atexit = False


class _Handles(threading.local):
    """A handle belongs to one device, and only one thread may use it at a time."""

    def __init__(self) -> None:
        self.by_device: dict[int, Object] = {}


_handles = _Handles()


def handle() -> Object:
    """The handle for the current device, set to CuPy's current stream."""
    device_id = cuda.current_device()
    if (found := _handles.by_device.get(device_id)) is None:
        found = _handles.by_device[device_id] = Object("")
    _check("SetStream", load().cudnnSetStream(found, cuda.cupy().cuda.get_current_stream().ptr))
    return found


def bind(name: str, **arguments: Any) -> Call:
    """A call of a function whose first parameter is the handle. Arrays stand for their address."""
    function = getattr(load(), f"cudnn{name}")
    values = _in_order(name, {"handle": None, **arguments})[1:]

    def run(keep: object = arguments) -> None:
        _check(name, function(handle(), *values))

    return run


def factors(element: str) -> tuple[Any, Any]:
    """Alpha and beta that make a call overwrite its output."""
    kind = ctypes.c_double if element == "float64" else ctypes.c_float
    return ctypes.pointer(kind(1)), ctypes.pointer(kind(0))


def _ints(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int]":
    if max(values) >= 2**31:
        raise Unsupported(f"sizes must fit in 32 bits, got {tuple(values)}")
    return (ctypes.c_int * len(values))(*values)


def spatial(values: Sequence[int], neutral: int) -> "ctypes.Array[ctypes.c_int]":
    """A window's setting for each axis. cuDNN needs two axes, so one gets another before it."""
    return _ints([neutral, *values] if len(values) == 1 else values)


def _sizes(shape: Sequence[int], element: str) -> list[int]:
    # Descriptors accept more than the calls that use them do.
    if element not in DATA_TYPES:
        raise Unsupported(f"{element} is not supported")
    if not 3 <= len(shape) <= 5:
        raise Unsupported(f"a tensor must have 1 to 3 spatial axes, got shape {shape}")
    if not 0 < math.prod(shape) < 2**31:
        raise Unsupported(f"a tensor must have from 1 to 2^31 - 1 elements, got shape {shape}")
    return [*shape[:2], *spatial(shape[2:], 1)]


def tensor(shape: Sequence[int], element: str, channels_last: bool) -> Object:
    """A tensor descriptor. `shape` is (N, C, ...) in either layout."""
    sizes, result = _sizes(shape, element), Object("TensorDescriptor")
    axes = range(len(sizes))
    order = [0, *axes[2:], 1] if channels_last else list(axes)
    strides = [math.prod(sizes[inner] for inner in order[order.index(a) + 1 :]) for a in axes]
    call(
        "SetTensorNdDescriptor",
        tensorDesc=result,
        dataType=DATA_TYPES[element],
        nbDims=len(sizes),
        dimA=_ints(sizes),
        strideA=_ints(strides),
    )
    return result


def filters(shape: Sequence[int], element: str, channels_last: bool) -> Object:
    """A filter descriptor. `shape` is (outputs, inputs per group, ...) in either layout."""
    sizes, result = _sizes(shape, element), Object("FilterDescriptor")
    call(
        "SetFilterNdDescriptor",
        filterDesc=result,
        dataType=DATA_TYPES[element],
        format=Constant.TENSOR_NHWC if channels_last else Constant.TENSOR_NCHW,
        nbDims=len(sizes),
        filterDimA=_ints(sizes),
    )
    return result
