"""A GPU's memory, through CuPy. Work goes to CuPy's current stream, and only reading waits."""

import collections
import contextlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_links import cuda
from hetu_bn.core.devices import Call, Device, Host, NumPyStyleDriver, Reader, open_device
from hetu_bn.core.dtypes import Array, DType, conversion_of, is_number
from hetu_bn.core.errors import DeviceError, OutOfMemoryError
from hetu_bn.core.placement import gpu
from hetu_bn.core.shapes import Shape


def open_gpu(device_id: int) -> Device:
    """The GPU with this number, or a `DeviceError` that says why it cannot be used."""
    name = f"gpu:{device_id}"
    try:
        runtime = cuda.cupy().cuda.runtime
    except ImportError as error:
        raise DeviceError(f"{name} cannot be used. {error}") from error
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if not str(error).startswith("cudaErrorNoDevice"):
            problem = "the NVIDIA driver is missing, or too old for this build of CuPy"
            raise DeviceError(f"{name} cannot be used: {problem} ({error})") from error
        count = 0
    if device_id >= count:
        found = ", ".join(f"gpu:{index}" for index in range(count)) or "no GPU"
        raise DeviceError(f"there is no {name}: this process can see {found}")
    return Gpu(device_id, alone=count == 1)


class _Download:
    """Copies of small arrays on their way to the host, and who reads them once they are there."""

    def __init__(self, arrays: Sequence[Any], reader: Reader) -> None:
        cupy = cuda.cupy()
        pieces = [array.reshape(-1).view(np.uint8) for array in arrays]
        joined = pieces[0] if len(pieces) == 1 else cupy.concatenate(pieces)
        pinned = cupy.cuda.alloc_pinned_memory(max(joined.size, 1))
        self._bytes = np.frombuffer(pinned, np.uint8, joined.size)
        joined.get(out=self._bytes, blocking=False)
        self.arrival = cupy.cuda.get_current_stream().record()
        self._forms = [(array.shape, array.dtype, array.nbytes) for array in arrays]
        self._reader = reader

    def deliver(self) -> None:
        starts = itertools.accumulate((nbytes for _, _, nbytes in self._forms), initial=0)
        forms = zip(self._forms, starts, strict=False)
        self._reader([np.ndarray(shape, kind, self._bytes, at) for (shape, kind, _), at in forms])


class _Checks(threading.local):
    def __init__(self) -> None:
        self.waiting: list[_Download] = []


class Gpu(NumPyStyleDriver):
    """One NVIDIA GPU. `alone` says that the process sees no other, so it is always current."""

    def __init__(self, device_id: int, alone: bool) -> None:
        self._cupy = cuda.cupy()
        self._id = device_id
        self._alone = alone
        self._sources: dict[int, Array] = {}  # by the id of each upload that is still alive
        self._reports: collections.deque[_Download] = collections.deque()
        # Other libraries' arrays, each with the event after which no kernel of ours reads it.
        self._borrowed: collections.deque[tuple[Any, Any]] = collections.deque()
        self._lock = threading.Lock()  # for taking from the front of those two
        self._checks = _Checks()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this GPU current inside a `with` block."""
        return contextlib.nullcontext() if self._alone else self._cupy.cuda.Device(self._id)

    def confine(self, call: Call) -> Call:
        """Wraps a call so that this GPU is current during it."""
        return call if self._alone else cuda.on_device(self._id, call)

    def capacity(self) -> int:
        """The GPU's total memory in bytes."""
        with self.current():
            return int(self._cupy.cuda.runtime.memGetInfo()[1])

    def _fitting(self, nbytes: int, make: Callable[[], Any]) -> Any:
        with self.current():
            try:
                return make()
            except self._cupy.cuda.memory.OutOfMemoryError as error:
                free, total = self._cupy.cuda.runtime.memGetInfo()
                problem = f"{nbytes:,} more bytes are needed, and {free:,} of {total:,} are free"
                raise OutOfMemoryError(f"gpu:{self._id} is out of memory: {problem}") from error

    def allocate(self, nbytes: int) -> Any:
        """A buffer from CuPy's memory pool."""
        return self._fitting(nbytes, lambda: self._cupy.empty(nbytes, np.uint8))

    def view(self, buffer: Any, offset: int, shape: Shape, dtype: DType, strides: Shape) -> Any:
        """A CuPy array in the buffer."""
        start = buffer.data + offset if math.prod(shape) else buffer.data
        return self._cupy.ndarray(shape, dtype, start, strides)

    def accept(self, value: object, dtype: DType) -> Any:
        """Uploads a host value. An array on this GPU is used in place if it is dense."""
        with conversion_of(value):
            array = cuda.as_device_array(value)
        if array is not None and array.device.id == self._id:
            if not is_number(array.dtype):
                raise ValueError(f"expected an array of real numbers, got type {array.dtype}")
            own: Any = value if array is value else self._borrow(array)
            return self._fitting(own.size * dtype.itemsize, lambda: cuda.dense(own, dtype))
        if array is not None:
            value = open_device(gpu(array.device.id)).to_host(array)
        source = Host().accept(value, dtype)
        # CuPy copies it to pinned memory first, so this neither waits nor sees later changes.
        upload = self._fitting(source.nbytes, lambda: self._cupy.asarray(source))
        self._sources[id(upload)] = source
        weakref.finalize(upload, self._sources.pop, id(upload), None)
        return upload

    def _borrow(self, array: Any) -> Any:
        """A view of another library's array, whose memory is held until our kernels are done.

        That library knows only of its own stream, and would reuse the memory at once.
        """

        def give_back() -> None:
            with self.current():
                self._borrowed.append((self._cupy.cuda.get_current_stream().record(), array))

        self._release_borrowed()
        view = array.view()
        weakref.finalize(view, give_back).atexit = False
        return view

    def _release_borrowed(self) -> None:
        with self._lock:
            while self._borrowed and self._borrowed[0][0].done:
                self._borrowed.popleft()

    def from_host(self, target: Any, source: Array) -> None:
        """Queues an upload, by way of pinned memory."""
        self.copy(target, self.accept(source, target.dtype))

    def host_source(self, array: Any) -> Array | None:
        """The host array that `accept` uploaded this one from, if there is one."""
        return self._sources.get(id(array))

    def to_host(self, array: Any) -> Array:
        """Waits for the stream, downloads the array, and delivers the reports."""
        with self.current():
            result: Array = array.get(order="C")
        self.deliver_reports()
        return result

    def report(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Queues a download, which a later `deliver_reports` gives to the reader."""
        # Nothing is delivered here: a reader that raised would stop the run that is under way, or
        # not, depending on how far the GPU has got.
        with self.current():
            self._reports.append(_Download(arrays, reader))

    def deliver_reports(self) -> None:
        """Calls the readers of the downloads that have arrived. It does not wait."""
        self._release_borrowed()
        while True:
            with self._lock:
                if not (self._reports and self._reports[0].arrival.done):
                    return
                download = self._reports.popleft()
            download.deliver()

    def check(self, arrays: Sequence[Any], reader: Reader) -> None:
        """Queues a download, which `finish_checks` gives to the reader."""
        with self.current():
            self._checks.waiting.append(_Download(arrays, reader))

    def finish_checks(self) -> None:
        """Waits for this thread's checks, and calls their readers."""
        waiting, self._checks.waiting = self._checks.waiting, []
        if waiting:  # for all at once: if one raises, no copy may still be bound for freed memory
            waiting[-1].arrival.synchronize()
        for download in waiting:
            download.deliver()
