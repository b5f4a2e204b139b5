"""Memory on a device. The planner, arena and store reach hardware only through this."""

import abc
import contextlib
import functools
import math
import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array, DType, as_numbers, conversion_of
from hetu_bn.core.errors import DeviceError, OutOfMemoryError
from hetu_bn.core.first_use import MadeOnce
from hetu_bn.core.placement import KINDS, Context, gpu
from hetu_bn.core.shapes import Shape

Call = Callable[[], object]
Reader = Callable[[Sequence[Array]], None]
# Of every value within an arena. cuBLASLt's workspace needs this much, and cuDNN prefers 128.
ALIGNMENT = 256
BYTE: DType = np.dtype(np.uint8)
_PAGE = 4096
_CUDA_MEMORY = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


def aligned(nbytes: int) -> int:
    """Rounded up, so that what follows in memory is aligned."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Device(abc.ABC):
    """One device's memory and queue. Subclass it, and pass the subclass to `register_device`.

    Buffers and arrays may be objects of any type: hetu_bn only hands them back to these methods
    and to the kernels of the device's back ends. Copies and kernels may return before their work
    is done, as long as the device does the work in the order of the calls. hetu_bn may drop a
    buffer while work on it is queued, so the queue must keep it alive.
    """

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Returns a new buffer, with any contents. Raises MemoryError if there is no room."""

    @abc.abstractmethod
    def view(self, buffer: Any, offset: int, shape: Shape, dtype: DType, strides: Shape) -> Any:
        """Returns an array that shares a buffer's memory.

        `offset` and `strides` are in bytes, and `offset` is a multiple of 256. The elements leave
        no gaps, but the axes may lie in any order. `dtype` is a NumPy type.
        """

    @abc.abstractmethod
    def from_host(self, target: Any, source: Array) -> None:
        """Copies a C-contiguous NumPy array into an array of the same shape and type.

        The caller may change `source` as soon as this returns.
        """

    @abc.abstractmethod
    def to_host(self, array: Any) -> Array:
        """Waits for all queued work, and returns a NumPy copy of the array."""

    @abc.abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Copies between two arrays of one shape and type, whose strides may differ."""

    def capacity(self) -> int:
        """The device's memory in bytes. A plan that needs more is refused. Optional."""
        return 2**63


class Driver(Device):
    """A device as the runtime uses it. Its arrays have a `shape` and a NumPy `dtype`.

    These methods need only the `Device` protocol. The CPU and the GPU have faster ones.
    """

    # Whether Ctrl-C could come between two calls from `copier`.
    copies_in_python = True

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """A C-contiguous, uninitialised array."""
        strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return self.view(self.allocate(dtype.itemsize * math.prod(shape)), 0, shape, dtype, strides)

    def accept(self, value: object, dtype: DType) -> Any:
        """`value` as a contiguous array here, copied only if need be. ValueError if not numbers."""
        source = Host().accept(value, dtype)
        array = self.empty(source.shape, dtype)
        self.from_host(array, source)
        return array

    def copier(self, target: Any, source: Any) -> Call:
        """Returns a call that does `copy` later."""
        return functools.partial(self.copy, target, source)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """A context manager, inside which kernels and copies go to this device."""
        return contextlib.nullcontext()

    def confine(self, call: Call) -> Call:
        """Wraps a call so that it runs as inside `current`, without any Python code around it."""
        return call

    def host_source(self, array: Any) -> Array | None:
        """The values of an array from `accept`, if the host has them."""
        return None

    def report(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Gives the reader these arrays' present values, now or once the device has them.

        A later `deliver_reports` or `to_host` then raises what the reader raises.
        """
        reader([self.to_host(array) for array in arrays])

    def deliver_reports(self) -> None:
        """Passes on the reports that have arrived, without waiting for the others."""

    def check(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Like `report`, but at the latest during this thread's next `finish_checks`."""
        self.report(arrays, reader)

    def finish_checks(self) -> None:
        """Waits for this thread's checks, and raises what their readers raise."""


class NumPyStyleDriver(Driver):
    """For arrays that follow NumPy, where a copy is one call into C."""

    copies_in_python = False

    def copier(self, target: Any, source: Any) -> Call:
        """An assignment, as a call that runs no Python code."""
        return self.confine(functools.partial(operator.setitem, target, Ellipsis, source))

    def copy(self, target: Any, source: Any) -> None:
        """Assigns `source` to `target`."""
        self.copier(target, source)()


def _readable(value: Any, dtype: DType) -> object:
    """Another library's array in a form that NumPy can read, wherever it lives."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    with conversion_of(value):
        memory, device_id = value.__dlpack_device__()
        if memory not in _CUDA_MEMORY:
            return value if hasattr(value, "__array__") else np.from_dlpack(value)
        device = open_device(gpu(device_id))
    return device.to_host(device.accept(value, dtype))


class Host(NumPyStyleDriver):
    """The CPU's memory, as NumPy arrays."""

    def capacity(self) -> int:
        """The physical memory, or the container's limit if that is lower."""
        limits = [2**47]
        with contextlib.suppress(AttributeError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return min(limits)

    def allocate(self, nbytes: int) -> Array:
        """An aligned array of bytes."""
        # NumPy's large arrays start just into a page. A kernel that reads one takes up to a fifth
        # longer if its result starts a cache line or two further in.
        alignment = _PAGE if nbytes > 16 * _PAGE else ALIGNMENT
        raw = np.empty(nbytes + alignment, np.uint8)
        start = -raw.ctypes.data % alignment
        return raw[start : start + nbytes]

    def view(self, buffer: Array, offset: int, shape: Shape, dtype: DType, strides: Shape) -> Array:
        """A NumPy array in the buffer."""
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def accept(self, value: object, dtype: DType) -> Array:
        """A contiguous, aligned NumPy array. One that is so already is not copied."""
        if type(value) is np.ndarray and value.dtype == dtype:
            array = value
        else:
            array = as_numbers(_readable(value, dtype))
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        return array.astype(dtype, order="C")

    def from_host(self, target: Array, source: Array) -> None:
        """A plain copy."""
        target[...] = source

    copy = from_host

    def to_host(self, array: Array) -> Array:
        """A C-contiguous copy."""
        return array.copy(order="C")

    def host_source(self, array: Array) -> Array | None:
        """The array itself."""
        return array

    def report(self, arrays: Sequence[Array], reader: Reader) -> None:
        """Calls the reader at once, without a copy."""
        reader(arrays)


@dataclass(frozen=True, eq=False, slots=True)
class ForeignArray:
    """An array of another package's device, with what the runtime has to know about it."""

    native: Any  # from the device's `view`
    buffer: Any  # from its `allocate`
    offset: int
    shape: Shape
    dtype: DType
    driver: "Adapter"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.driver.to_host(self), dtype)


class Adapter(Driver):
    """Drives another package's device, and never looks into its arrays."""

    def __init__(self, device: Device, ctx: Context) -> None:
        self._device = device
        self._ctx = ctx

    def capacity(self) -> int:
        """What the device says."""
        return self._device.capacity()

    def allocate(self, nbytes: int) -> ForeignArray:
        """A buffer of the device. Its MemoryError becomes an `OutOfMemoryError`."""
        try:
            buffer = self._device.allocate(nbytes)
        except MemoryError as error:
            problem = f"{self._ctx} is out of memory: {nbytes:,} more bytes are needed"
            raise OutOfMemoryError(problem) from error
        native = self._device.view(buffer, 0, (nbytes,), BYTE, (1,))
        return ForeignArray(native, buffer, 0, (nbytes,), BYTE, self)

    def view(
        self, buffer: ForeignArray, offset: int, shape: Shape, dtype: DType, strides: Shape
    ) -> ForeignArray:
        """The device's view, wrapped with its shape and type."""
        start = buffer.offset + offset
        native = self._device.view(buffer.buffer, start, shape, dtype, strides)
        return ForeignArray(native, buffer.buffer, start, shape, dtype, self)

    def accept(self, value: object, dtype: DType) -> Any:
        """Uploads the value, unless it is on this device and has this type."""
        if isinstance(value, ForeignArray) and value.driver is self and value.dtype == dtype:
            return value
        return super().accept(value, dtype)

    def from_host(self, target: ForeignArray, source: Array) -> None:
        """Passes the upload on to the device."""
        self._device.from_host(target.native, source)

    def to_host(self, array: ForeignArray) -> Array:
        """The device's download, after checking its shape and type."""
        result = np.asarray(self._device.to_host(array.native), order="C")
        if (result.shape, result.dtype) != (array.shape, array.dtype):
            raise DeviceError(
                f"{self._ctx}: to_host must return {array.dtype} of shape {array.shape}, "
                f"got {result.dtype} of shape {result.shape}"
            )
        return result

    def copy(self, target: ForeignArray, source: ForeignArray) -> None:
        """The device's copy. A source that has to be broadcast goes through the host."""
        if source.shape != target.shape:  # a variable's first value may be one number
            spread = np.broadcast_to(self.to_host(source), target.shape)
            self.from_host(target, spread.copy(order="C"))
        else:
            self._device.copy(target.native, source.native)


_openers: dict[str, Callable[[int], Device]] = {}


def register_device(kind: str, opener: Callable[[int], Device]) -> None:
    """Adds a kind of device, so that `ctx="npu:0"` can name one.

    Args:
        kind: The name, such as "npu": lower-case letters, digits and underscores. A name can be
            registered only once.
        opener: Called with a device's number on its first use; returns a `Device`. It may be the
            subclass itself. If it raises, that use fails with a `DeviceError`.
    """
    if not isinstance(kind, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", kind):
        raise DeviceError(f"a kind of device must be a lower-case name such as 'npu', got {kind!r}")
    if not callable(opener):
        raise DeviceError(f"the opener of {kind!r} must be a function or a class, got {opener!r}")
    if _openers.setdefault(kind, opener) is not opener:
        raise DeviceError(f"the kind of device {kind!r} is already registered")
    KINDS.add(kind)


@MadeOnce
def open_device(ctx: Context) -> Driver:
    """The driver of this device, opened on first use. Raises `DeviceError` if it cannot be."""
    if ctx.kind not in _openers:
        raise DeviceError(f"{ctx} is of no known kind; expected one of {', '.join(_openers)}")
    try:
        device = _openers[ctx.kind](ctx.device_id)
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(f"{ctx} cannot be used: {error}") from error
    if not isinstance(device, Device):
        raise DeviceError(f"the opener of {ctx} must return an ht.extend.Device, got {device!r}")
    return device if isinstance(device, Driver) else Adapter(device, ctx)


register_device("cpu", lambda device_id: Host())
