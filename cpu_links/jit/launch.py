"""Compiles kernels, and launches them on a team of threads.

A kernel is a module with JOB, the record that holds its arguments, and `run(job, like)`, which
every thread of the team enters. Going straight to OpenMP, and not through `prange`, gives barriers,
a launch that runs no Python code, a quick compile, and one pool whatever else is installed.
"""

import ctypes
import functools
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from cpu_links import openmp
from cpu_links.calls import Array, Call, Mover, address
from cpu_links.jit.simd import pointer

_F = TypeVar("_F", bound=Callable[..., Any])
_TEAM = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
# Below this many elements for each thread, waking another costs more than it saves.
_GRAIN = 16384


def device_function(function: _F) -> _F:
    """A function that kernels call. Unlike `njit`, this compiles no copy for each constant."""
    options = {"no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
    return cast(_F, register_jitable(forceinline=True, **options)(function))


@intrinsic
def keep_small(_: Any) -> Any:
    """Keeps the calling function out of line. Unrolled in every caller, loops take seconds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optsize")

    return types.void(), generate


def inlined(function: _F) -> _F:
    """For the outer layers of a kernel. Numba optimises all that a function calls once more."""
    return cast(_F, numba.njit(inline="always")(function))


def job_type(integers: str, floats: str = "") -> np.dtype[Any]:
    """Addresses are integers too; 0 stands for an array that is absent. `address` is its own."""
    names = ["address", *_TEAM, *integers.split()]
    return np.dtype([(name, "i8") for name in names] + [(name, "f8") for name in floats.split()])


def team_size(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _GRAIN))


def tagged(array: Array | None) -> int:
    """The address of a float32 or float64 vector, with the lowest bit set for float64."""
    return 0 if array is None else address(array) | (array.itemsize == 8)


@device_function
def read(vector: int, index: int, default: float) -> Any:
    """From a `tagged` address."""
    if vector == 0:
        return default
    if vector & 1:
        return pointer(vector - 1, 0.0)[index]
    return np.float64(pointer(vector, np.float32(0))[index])


@device_function
def write(vector: int, index: int, value: float) -> None:
    if vector & 1:
        pointer(vector - 1, 0.0)[index] = value
    elif vector:
        pointer(vector, np.float32(0))[index] = value


@intrinsic
def call_c(_: Any, function: Any, args: Any) -> Any:
    """Calls the function at this address with a tuple of integers. Its result is a C int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, values[1]), args, strict=True)
        ]
        kind = ir.FunctionType(ir.IntType(32), [value.type for value in integers])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), integers)

    return types.int32(types.int64, args), generate


@device_function
def team(job: Any) -> tuple[int, int]:
    """This thread's number, and how many there are."""
    if job.GOMP_barrier == 0:
        return 0, 1
    return int(call_c(job.omp_get_thread_num, ())), int(call_c(job.omp_get_num_threads, ()))


@device_function
def barrier(job: Any) -> None:
    if job.GOMP_barrier:
        call_c(job.GOMP_barrier, ())


@device_function
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@functools.cache
def source_stamp() -> int:
    """For a kernel's closure. Numba's cache watches one file, but a kernel spans several."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return int.from_bytes(hashlib.sha256(b"".join(sources)).digest()[:7]) | 1


def compile_cached(function: Any, name: str, signature: Any) -> Any:
    # A cache file each: processes that compile at once could mix up the entries of a shared one.
    function.__qualname__ = name
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # nowhere to keep a cache
        return numba.cfunc(signature, error_model="numpy")(function)


@functools.cache
def _compiled(module: Any, element: str) -> Any:
    like, stamp = np.dtype(element).type(0), source_stamp()

    def kernel(job: Any) -> None:
        if stamp:
            module.run(numba.carray(job, 1, module.JOB)[0], like)

    return compile_cached(kernel, f"{module.__name__}.{element}", types.void(types.voidptr))


class Launcher:
    """One kernel with one set of arguments, which `bind` completes and may later change."""

    def __init__(self, module: ModuleType, element: str, threads: int, **fields: float) -> None:
        self._module, self._element, self._threads = module, element, threads
        self._job = np.zeros(1, module.JOB)
        self._record = self._job[0]
        self.set("address", address(self._job))
        for name, value in fields.items():
            self.set(name, value)

    def bind(self, **fields: float) -> Call:
        for name, value in fields.items():
            self.set(name, value)
        return self._launch

    def set(self, name: str, value: float) -> None:
        self._record[name] = value

    def setter(self, name: str) -> Mover:
        return functools.partial(operator.setitem, self._record, name)

    def get(self, name: str) -> int:
        return int(self._record[name])

    @functools.cached_property
    def _launch(self) -> Call:
        kernel = _compiled(self._module, self._element)
        job = self._job.ctypes.data_as(ctypes.c_void_p)  # keeps the record alive
        library = openmp.runtime()
        if self._threads == 1 or library is None:
            return functools.partial(kernel.ctypes, job)
        for name in _TEAM:
            self.set(name, ctypes.cast(library[name], ctypes.c_void_p).value or 0)
        entry = ctypes.c_void_p(kernel.address)
        return functools.partial(library.GOMP_parallel, entry, job, self._threads, 0)
