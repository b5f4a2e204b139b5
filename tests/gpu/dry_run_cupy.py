"""Runs the op table and a ResNet through the real CuPy, with the CUDA calls beneath it replaced.

CuPy checks every argument and picks every kernel, but nearly nothing is computed. With
--compile, NVRTC also builds each kernel that CuPy generates, which takes minutes.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "tests", "examples")]

import cuda_on_cpu
import fake_cublas
import fake_cudnn
import ml_dtypes
import numpy as np
from cupy_backends.cuda.api import driver, runtime

C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}
keep, handles = [], itertools.count(1)
settings = SimpleNamespace(runs_own_kernels=False)
own_kernels, kernel_names = {}, {}  # by handle
queued, waits = [], []  # the name of each launch or copy; what the host has waited for


def replace(module, name, function):
    """CuPy's Cython modules call each other through capsules, which they fetch on import."""
    get_name, new = ctypes.pythonapi.PyCapsule_GetName, ctypes.pythonapi.PyCapsule_New
    get_name.restype, get_name.argtypes = ctypes.c_char_p, [ctypes.py_object]
    new.restype, new.argtypes = (
        ctypes.py_object,
        [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p],
    )
    signature = get_name(module.__pyx_capi__[name])
    result, _, listed = signature.decode().rstrip(")").partition("(")
    given = [p for p in listed.split(", ") if p != "void" and "skip_dispatch" not in p]
    kinds = [C_TYPES.get(kind.strip(), ctypes.c_void_p) for kind in (result, *given)]
    callback = ctypes.PYFUNCTYPE(*kinds)(function)
    keep.append((signature, callback))
    module.__pyx_capi__[name] = new(callback, signature, None)
    setattr(module, name, function)


def allocate(nbytes, flags=0):
    """Zeros, which take no memory until they are touched."""
    keep.append(mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE))
    return ctypes.addressof(ctypes.c_char.from_buffer(keep[-1]))


def copy(target, source, nbytes, *others):
    queued.append("memcpy")
    ctypes.memmove(target, source, nbytes)


def fill(target, value, nbytes, stream):
    queued.append("memset")
    ctypes.memset(target, value, nbytes)


def get_function(module, name):
    number = next(handles)
    kernel_names[number] = name
    if module in own_kernels:
        source, options = own_kernels[module]
        own_kernels[number] = cuda_on_cpu.kernel(source, name, options)
    return number


def launch(function, *arguments):
    queued.append(kernel_names[function])
    if settings.runs_own_kernels and function in own_kernels:
        pointers = (ctypes.c_void_p * 1).from_address(arguments[8])
        own_kernels[function](arguments[:2], arguments[3:4], pointers)


def replace_cuda():
    attributes = {75: 9}  # cudaDevAttrComputeCapabilityMajor
    replacements = {
        **dict.fromkeys(
            ("setDevice", "free", "freeHost", "eventRecord", "eventDestroy", "_ensure_context"),
            lambda *arguments: None,
        ),
        **dict.fromkeys(("malloc", "hostAlloc"), allocate),
        **dict.fromkeys(("memcpy", "memcpyAsync"), copy),
        **dict.fromkeys(("streamSynchronize", "eventSynchronize"), waits.append),
        **dict.fromkeys(("getDevice", "eventQuery", "streamIsCapturing"), lambda *arguments: 0),
        "pointerGetMemoryType": lambda pointer: 0,
        "eventCreateWithFlags": lambda flags: next(handles),
        "getDeviceCount": lambda: 1,
        "deviceGetAttribute": lambda which, device: attributes.get(which, 0),
        "memGetInfo": lambda: (2**36, 2**36),
        "memsetAsync": fill,
    }
    for name, function in replacements.items():
        replace(runtime, name, function)
    replace(driver, "moduleLoadData", lambda image: next(handles))
    replace(driver, "moduleUnload", lambda module: None)
    replace(driver, "moduleGetFunction", get_function)
    replace(driver, "launchKernel", launch)


def replace_compiler(compiles):
    from cupy.cuda import compiler, function

    real = compiler._compile_module_with_cache

    def build(source, options=(), *others, **keywords):
        if compiles:
            module = real(source, options, *others, **keywords)
        else:
            module = function.Module()
            module.load(b"")
        if "KERNEL run(" in source:
            own_kernels[module.ptr] = source, options
        return module

    compiler._compile_module_with_cache = build


def install(compiles=False):
    """Call it before CuPy is imported. Returns the stand-ins for cuBLAS and cuDNN."""
    # CUB calls CUDA by itself; and TF32 must stay off even if the environment asks for it.
    os.environ.update(CUPY_ACCELERATORS="", CUPY_TF32="1")
    replace_cuda()
    import cupy_backends.cuda.libs

    from gpu_links.cudnn import library

    replace_compiler(compiles)
    cublas, cudnn = fake_cublas.Library(computes=False), fake_cudnn.Library(computes=False)
    # CuPy's own calls, for the handle and for the ops' references, do nothing.
    module = mock.MagicMock(
        **{name: getattr(cublas, name) for name in dir(cublas) if name[0] != "_"}
    )
    module.create.return_value = 1
    sys.modules["cupy_backends.cuda.libs.cublas"] = cupy_backends.cuda.libs.cublas = module
    library._open = lambda: cudnn
    return cublas, cudnn


def main():
    cublas, _ = install(compiles="--compile" in sys.argv)
    import cupy
    from batch_norm_cases import exact, normal
    from gpu_models import Square, Training
    from known_answers import CASES
    from support import built, error, run, slots

    import gpu_links
    import hetu_bn as ht

    gpu = ht.gpu(0)

    # Our kernels get their arguments by CuPy's own launch.
    settings.runs_own_kernels = True
    arrays = normal(8, 6, 20, 20), normal(8, 6, 20, 20, seed=1)
    (x, dy), feeds = slots(*arrays)
    y = ht.batch_normalization_op(x, None, None)
    values, _ = run([y, *ht.gradients(y, [x], dy)], feeds, ctx=gpu)
    assert max(map(error, values, exact(*arrays, 1, 0))) < 1e-5
    settings.runs_own_kernels = False
    warnings.simplefilter("ignore", ht.BatchNormWarning)  # they are about memory that nothing wrote
    run([Square(y) + 1], {x: cupy.asarray(arrays[0])}, ctx=gpu)

    for backends in (None, ["cudnn"]):
        model = Training(ctx=gpu, backends=backends, allow_tf32=bool(backends))
        model.step(), model.predict(), model.executor.load_dict(model.executor.state_dict())
        waits.clear()
        model.step(), model.step()
        assert not waits
        precision = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if backends else cublas.CUBLAS_COMPUTE_32F
        assert cublas.products[-1] == ("float32", precision)

    inputs = arrays[0], np.ones((4, 6))  # for cuDNN, and for our kernels
    for given, dtype in itertools.product(inputs, (np.float32, ml_dtypes.bfloat16)):
        image = ht.array(given, gpu, dtype)
        vectors = [ht.array(np.ones(6), gpu) for _ in range(6)]
        gpu_links.CuDNN_Batch_Normalization(image, *vectors[:2], image, *vectors[2:])
        gpu_links.CuDNN_Batch_Normalization_gradient(image, image, None, image, *vectors[2:])

    dtypes = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64]
    for case, dtype in itertools.product(CASES, dtypes):
        node, feeds, _, _ = built(case, dtype)
        first = ht.gradients(node * node, list(feeds))
        nodes = [node, *first, *ht.gradients(first, list(feeds))]
        with contextlib.suppress(ht.LabelError):  # after the last launch, from an unwritten report
            run(nodes, feeds, inference=False, ctx=gpu, backends=["cupy"])
    print("CuPy took every call.", flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # CuPy's destructors would outlive the replacements
