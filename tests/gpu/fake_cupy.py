"""A stand-in for CuPy: two GPUs in host memory, which refuse what CuPy refuses.

Arrays do not mix with NumPy's, work only while their device is current, start out as NaN, have
guard bytes behind them, and turn to NaN again when freed. `state.waits` counts each time the host
would wait for a device, as it does for new pinned memory. The device is as late as it can be: it
passes an event, and a copy to the host arrives, only when the host waits. With `state.prompt` it
passes each event at once.
"""

import collections
import functools
import math
import sys
import types
import weakref

import cuda_on_cpu
import fake_cublas
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

GUARD, POISON = 256, 0xFF


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class State:
    def __init__(self):
        self.count, self.current, self.failure = 2, 0, None
        self.memory = self.largest_allocation = 2**33
        self.streams = [Stream(0)]
        self.waits = 0
        self.clock = self.finished = 0  # events recorded, and events that the device has passed
        self.cublas, self.compute_capability = fake_cublas.Library(), "90"
        self.launches = []  # (kernel, stream)
        self.overruns = 0
        self.prompt = False
        self.pending = collections.deque()  # (time, what happens once the device gets there)
        self.pinned = collections.Counter()  # the pool's free blocks, by size
        self.freed = collections.deque(maxlen=64)  # kept, so that a stale pointer finds the poison

    def wait(self, until=None):
        self.waits += 1
        self.advance(self.clock if until is None else until)

    def advance(self, until):
        self.finished = max(self.finished, until)
        while self.pending and self.pending[0][0] <= self.finished:
            self.pending.popleft()[1]()

    def enqueue(self, effect):
        self.clock += 1
        self.pending.append((self.clock, effect))
        if self.prompt:
            self.advance(self.clock)


class Event:
    def __init__(self):
        state.enqueue(lambda: None)
        self._time = state.clock

    @property
    def done(self):
        return self._time <= state.finished

    def synchronize(self):
        state.wait(self._time)


class Stream:
    def __init__(self, ptr=0x5EED):
        self.ptr = ptr

    def record(self):
        return Event()

    def synchronize(self):
        state.wait()

    def __enter__(self):
        state.streams.append(self)
        return self

    def __exit__(self, *error):
        state.streams.pop()


class Device:
    def __init__(self, device_id):
        self.id = device_id

    @property
    def compute_capability(self):
        return state.compute_capability

    def __enter__(self):
        self._previous, state.current = state.current, self.id

    def __exit__(self, *error):
        state.current = self._previous


state = State()


class MemoryPointer:
    def __init__(self, owner, ptr, device_id):
        self.owner, self.ptr, self.device_id = owner, ptr, device_id

    def __add__(self, offset):
        return MemoryPointer(self.owner, self.ptr + offset, self.device_id)


def _host(value):
    """The NumPy arrays behind these arguments."""
    if isinstance(value, ndarray):
        assert value.device.id == state.current, "the array's device is not current"
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, dict):
        return {key: _host(item) for key, item in value.items()}
    return type(value)(map(_host, value)) if isinstance(value, list | tuple) else value


def _wrap(value, device_id=None):
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = object.__new__(ndarray)
    array._array = np.asarray(value)
    array.device = Device(state.current if device_id is None else device_id)
    return array


def _dispatch(function, args, kwargs):
    assert function not in (np.ones, np.full), "with like=, NumPy passes what CuPy does not take"
    return _wrap(function(*_host(args), **_host(kwargs)))


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, memptr, strides):
        owner = memptr.owner
        while owner.base is not None and isinstance(owner.base, np.ndarray):
            owner = owner.base
        memory = owner.ravel("K").view(np.uint8)
        offset = memptr.ptr - memory.ctypes.data if math.prod(shape) else 0
        self._array = np.ndarray(shape, dtype, memory, offset, strides)
        self.device = Device(memptr.device_id)

    @property
    def data(self):
        return MemoryPointer(self._array, self._array.ctypes.data, self.device.id)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "ndim", "nbytes", "strides", "flags", "itemsize"):
            return getattr(self._array, name)
        if name in ("view", "transpose", "swapaxes", "reshape", "ravel"):
            return functools.partial(self._view, name)
        if name in ("astype", "copy", "sum", "max", "any", "all", "argmax"):
            return functools.partial(self._compute, name)
        raise AttributeError(name)

    def _view(self, name, *args):
        result = getattr(self._array, name)(*args)
        if result.size and not np.may_share_memory(result, self._array):
            _host(self)  # a copy is work
        return _wrap(result, self.device.id)

    def _compute(self, name, *args, **kwargs):
        return _wrap(getattr(_host(self), name)(*args, **kwargs))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        assert method == "__call__" and set(kwargs) <= {"out", "dtype"}
        return _dispatch(ufunc, inputs, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _dispatch(function, args, kwargs)

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        if isinstance(index, ndarray):
            state.wait()  # the result's size has to come from the device
            return _wrap(_host(self)[_host(index)])
        parts = index if isinstance(index, tuple) else (index,)
        view = self._array[parts if ... in parts else (*parts, ...)]
        return _wrap(view, self.device.id)

    def __setitem__(self, index, value):
        _host(self)[index] = _host(value)

    def get(self, order="C", out=None, blocking=True):
        if blocking:
            state.wait()
        if out is None:
            return _host(self).copy(order)
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        arrive = functools.partial(np.copyto, out, _host(self).copy())
        arrive() if blocking else state.enqueue(arrive)
        return out

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **options):
        return self


def _free(raw, end):
    state.overruns += bool((raw[end:] != POISON).any())
    raw[:] = POISON
    state.freed.append(raw)


def alloc_pinned_memory(nbytes):
    """From a pool, as in CuPy. Only a new block makes the host wait for the device."""
    size, pool = max(512, 1 << (nbytes - 1).bit_length()), state.pinned
    if pool[size]:
        pool[size] -= 1
    else:
        state.wait()
    block = _Pinned(bytes([POISON]) * size)
    weakref.finalize(block, pool.update, [size])
    return block


class _Pinned(bytearray):
    pass


def empty(shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if nbytes > state.largest_allocation:
        raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
    raw = np.full(nbytes + 2 * GUARD, POISON, np.uint8)
    start = -raw.ctypes.data % GUARD
    owner = np.frombuffer(memoryview(raw)[start : start + nbytes], np.uint8)
    weakref.finalize(owner, _free, raw, start + nbytes)
    return _wrap(owner.view(dtype).reshape(shape))


def asarray(value):
    if isinstance(value, ndarray):
        return value
    source = np.asarray(value)
    result = empty(source.shape, source.dtype)
    result._array[...] = source
    staging = alloc_pinned_memory(source.nbytes)
    state.enqueue(lambda: staging)  # in use until the device has copied it
    return result


class RawKernel:
    def __init__(self, code, name, options):
        self._arguments = code, name, options

    def compile(self):
        self._launch = cuda_on_cpu.kernel(*self._arguments)
        self._device_id = state.current

    def __call__(self, grid, block, args):
        assert self._device_id == state.current, "launched on another device than it was bound on"
        state.launches.append((self._arguments[1], state.streams[-1].ptr))
        assert all(struct.size == 1 for struct in args)
        self._launch(grid, block, [s.ctypes.data for s in args], sum(s.nbytes for s in args))


def _device_count():
    if state.failure:
        raise CUDARuntimeError(state.failure)
    return state.count


def _erfc(x):
    return _wrap(np.vectorize(math.erfc, otypes=[x.dtype])(_host(x)))


def from_dlpack(value):
    shared = value.__dlpack__(stream=1)
    return _wrap(shared._array, shared.device.id)


class _Package(types.SimpleNamespace):
    @property
    def cublas(self):
        return state.cublas


concatenate, may_share_memory = np.concatenate, np.may_share_memory
cuda = _Package(
    get_cublas_handle=lambda: 1 + state.current,
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: state.streams[-1],
    alloc_pinned_memory=alloc_pinned_memory,
    memory=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=types.SimpleNamespace(
        CUDA_R_32F=0,
        CUDA_R_64F=1,
        CUDA_R_16F=2,
        CUDA_R_16BF=14,
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=_device_count,
        deviceSynchronize=lambda: state.wait(),
        getDevice=lambda: state.current,
        setDevice=lambda device_id: setattr(state, "current", device_id),
        memGetInfo=lambda: (state.largest_allocation, state.memory),
    ),
)
MODULES = {"cupy": sys.modules[__name__], "cupyx.scipy.special": types.SimpleNamespace(erfc=_erfc)}
