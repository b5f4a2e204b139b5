"""Memory on a device. The planner, arena and store reach hardware only through this."""

import contextlib
import functools
import importlib
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hetu_bn.dtypes import Array, DType, as_numbers
from hetu_bn.graph.shapes import Shape
from hetu_bn.placement import Context

Call = Callable[[], object]
Reader = Callable[[Sequence[Array]], None]
ALIGNMENT = 64
_PAGE = 4096
_CUDA_MEMORY = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


class Device(Protocol):
    def capacity(self) -> int:
        """The most bytes that a plan may ask for."""

    def allocate(self, nbytes: int) -> Any:
        """An aligned, uninitialised array of bytes."""

    def view(self, buffer: Any, offset: int, shape: Shape, dtype: DType, strides: Shape) -> Any:
        """Offset and strides are in bytes."""

    def accept(self, value: object, dtype: DType) -> Any:
        """`value` as a contiguous array here, copied only if need be. ValueError if not numbers."""

    def to_host(self, array: Any) -> Array:
        """A contiguous NumPy copy."""

    def copier(self, target: Any, source: Any) -> Call:
        """A copy within this device that runs no Python code, so that no interrupt can split it."""

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, work on this device's arrays goes to this device."""

    def confine(self, call: Call) -> Call:
        """The same for one call, without any Python code around it."""

    def host_source(self, array: Any) -> Array | None:
        """The values of an array from `accept`, if the host has them."""

    def report(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Gives the reader these arrays' present values without waiting for the device.

        That is at the latest during the next `to_host`, which then raises what the reader raises.
        """

    def check(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Like `report`, but at the latest during this thread's next `finish_checks`."""

    def finish_checks(self) -> None: ...


def _readable(value: Any) -> object:
    """Another library's array in a form that NumPy can read, wherever it lives."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    if value.__dlpack_device__()[0] in _CUDA_MEMORY:
        return importlib.import_module("hetu_bn.backends.gpu_device").download(value)
    try:
        return value if hasattr(value, "__array__") else np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"NumPy cannot read this {type(value).__name__}: {error}") from error


class Host:
    def capacity(self) -> int:
        limits = [2**47]
        with contextlib.suppress(AttributeError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return min(limits)

    def allocate(self, nbytes: int) -> Array:
        # NumPy's large arrays start just into a page. A kernel that reads one takes up to a fifth
        # longer if its result starts a cache line or two further in.
        alignment = _PAGE if nbytes > 16 * _PAGE else ALIGNMENT
        raw = np.empty(nbytes + alignment, np.uint8)
        start = -raw.ctypes.data % alignment
        return raw[start : start + nbytes]

    def view(self, buffer: Array, offset: int, shape: Shape, dtype: DType, strides: Shape) -> Array:
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def accept(self, value: object, dtype: DType) -> Array:
        if type(value) is np.ndarray and value.dtype == dtype:
            array = value
        else:
            array = as_numbers(_readable(value))
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        return array.astype(dtype, order="C")

    def to_host(self, array: Array) -> Array:
        return array.copy(order="C")

    def copier(self, target: Array, source: Array) -> Call:
        return functools.partial(operator.setitem, target, Ellipsis, source)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def confine(self, call: Call) -> Call:
        return call

    def host_source(self, array: Array) -> Array | None:
        return array

    def report(self, arrays: Sequence[Array], reader: Reader) -> None:
        reader(arrays)

    check = report

    def finish_checks(self) -> None:
        pass


@functools.cache
def open_device(ctx: Context) -> Device:
    if ctx.kind == "cpu":
        return Host()
    device: Device = importlib.import_module("hetu_bn.backends.gpu_device").open_gpu(ctx.device_id)
    return device
