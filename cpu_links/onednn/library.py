"""Finds libdnnl and declares the part of its C API that we call (the same in 3.2 to 3.13)."""

import ctypes
import ctypes.util
import functools
import operator
import os
import site
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from cpu_links import openmp
from hetu_bn.core.first_use import MadeOnce

INSTALL = (
    "install it with `pip install onednn-cpu-gomp` (Linux x86-64) "
    "or `conda install -c conda-forge 'onednn=*=omp*'`"
)


class OneDNNError(RuntimeError):
    """A oneDNN call failed."""


class Unimplemented(OneDNNError):
    """oneDNN has no kernel for this problem."""


class Arg(IntEnum):
    SRC = 1
    SRC_1 = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_SCALE = 255
    DIFF_SHIFT = 256


class Prop(IntEnum):
    FORWARD_TRAINING = 64
    FORWARD_INFERENCE = 96
    BACKWARD = 128


class Algorithm(IntEnum):
    CONVOLUTION_DIRECT = 1
    ELTWISE_RELU = 32
    ELTWISE_TANH = 33
    ELTWISE_ELU = 34
    ELTWISE_ABS = 36
    ELTWISE_SQRT = 37
    ELTWISE_LINEAR = 38
    ELTWISE_LOGISTIC = 41
    ELTWISE_GELU_ERF = 49
    BINARY_ADD = 131056
    BINARY_MUL = 131057
    BINARY_MAX = 131058
    BINARY_DIV = 131060
    BINARY_SUB = 131061


class Query(IntEnum):
    IMPL_INFO_STR = 8
    EXEC_ARG_MD = 255


class Version(ctypes.Structure):
    _fields_ = [
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
    ]


class ExecArg(ctypes.Structure):
    _fields_ = [("arg", c_int), ("memory", c_void_p)]


# Argument types, a letter each. Every one of these returns a status.
_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "f": c_float, "z": c_size_t}
_SIGNATURES = {
    "engine_create": "piz",
    "stream_create": "ppu",
    "stream_destroy": "p",
    "memory_desc_create_with_strides": "pipip",
    "memory_desc_create_with_tag": "pipii",
    "memory_desc_clone": "pp",
    "memory_desc_destroy": "p",
    "memory_create": "pppp",
    "memory_set_data_handle": "pp",
    "memory_destroy": "p",
    "post_ops_create": "p",
    "post_ops_append_sum": "pfii",
    "post_ops_append_eltwise": "piff",
    "post_ops_destroy": "p",
    "primitive_attr_create": "p",
    "primitive_attr_set_scratchpad_mode": "pi",
    "primitive_attr_set_post_ops": "pp",
    "primitive_attr_destroy": "p",
    "primitive_desc_next_impl": "p",
    "primitive_desc_query": "piip",
    "primitive_desc_destroy": "p",
    "primitive_create": "pp",
    "primitive_execute": "ppip",
    "primitive_destroy": "p",
    "reorder_primitive_desc_create": "pppppp",
    "binary_primitive_desc_create": "ppipppp",
    "eltwise_forward_primitive_desc_create": "ppiippffp",
    "eltwise_backward_primitive_desc_create": "ppipppffpp",
    "matmul_primitive_desc_create": "ppppppp",
    "convolution_forward_primitive_desc_create": "ppiippppppppp",
    "convolution_backward_data_primitive_desc_create": "ppippppppppp",
    "convolution_backward_weights_primitive_desc_create": "ppipppppppppp",
    "pooling_forward_primitive_desc_create": "ppiipppppppp",
    "pooling_backward_primitive_desc_create": "ppippppppppp",
    "batch_normalization_forward_primitive_desc_create": "ppippfup",
    "batch_normalization_backward_primitive_desc_create": "ppipppfupp",
}
_GETTERS = {
    "version": ("", ctypes.POINTER(Version)),
    "memory_desc_equal": ("pp", c_int),
    "memory_desc_get_size": ("p", c_size_t),
    "primitive_desc_query_md": ("pii", c_void_p),
}
_OUT_OF_MEMORY, _UNIMPLEMENTED, _LAST_IMPL_REACHED = 1, 3, 4
_CPU_ENGINE = 1
_OPENMP_RUNTIME = 2


def location() -> str:
    if chosen := os.environ.get("HETU_BN_ONEDNN"):
        return chosen
    prefixes = [sys.prefix, site.getuserbase(), sys.base_prefix, f"{sys.prefix}/local"]
    names = ["lib/libdnnl.so.3", "lib/libdnnl.3.dylib", "Library/bin/dnnl.dll"]
    paths = [Path(prefix, name) for prefix in prefixes for name in names]
    found = next((str(path) for path in paths if path.exists()), None)
    return found or ctypes.util.find_library("dnnl") or "libdnnl.so.3"


def _check(status: int, function: Any, _: object) -> int:
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"oneDNN ran out of memory in {function.__name__}")
    if status in (_UNIMPLEMENTED, _LAST_IMPL_REACHED):
        raise Unimplemented("oneDNN has no kernel for this problem")
    if status:
        raise OneDNNError(f"{function.__name__} failed with status {status}")
    return status


@functools.cache
def load() -> ctypes.CDLL:
    """The library, or an ImportError that says how to install it."""
    try:
        library = ctypes.CDLL(location())
        for name, letters in _SIGNATURES.items():
            function = getattr(library, f"dnnl_{name}")
            function.argtypes = [_TYPES[letter] for letter in letters]
            if not name.endswith("_destroy"):  # see Handle
                function.errcheck = _check
        for name, (letters, result) in _GETTERS.items():
            function = getattr(library, f"dnnl_{name}")
            function.argtypes = [_TYPES[letter] for letter in letters]
            function.restype = result
    except (OSError, AttributeError) as error:
        raise ImportError(f"oneDNN 3 could not be loaded ({error}); {INSTALL}") from error
    openmp.runtime()
    return library


def version() -> tuple[int, int, int]:
    found = load().dnnl_version().contents
    return found.major, found.minor, found.patch


def uses_openmp() -> bool:
    """Whether this build runs on OpenMP, as opposed to TBB, SYCL or a single thread."""
    return bool(load().dnnl_version().contents.cpu_runtime == _OPENMP_RUNTIME)


class Handle:
    """Owns one oneDNN object, made by `dnnl_<maker>` and freed by `dnnl_<kind>_destroy`."""

    # Python discards a KeyboardInterrupt that is raised inside a finalizer. It raises one only
    # while it runs Python code, so this finalizer consists of C functions alone.
    __del__ = property(operator.attrgetter("_destroy"))
    _destroy: Callable[[], object] = object  # until there is something to free

    def __init__(self, kind: str, maker: str, *args: object) -> None:
        self._as_parameter_ = pointer = c_void_p()
        getattr(load(), f"dnnl_{maker}")(ctypes.byref(pointer), *args)
        self._destroy = functools.partial(getattr(load(), f"dnnl_{kind}_destroy"), pointer)


@MadeOnce
def engine() -> c_void_p:
    handle = c_void_p()
    load().dnnl_engine_create(ctypes.byref(handle), _CPU_ENGINE, 0)
    return handle
