"""Makes each compute call of the binding on the real cuDNN, with no handle and made-up addresses.

Each runs in a forked child, since some crash once they have logged their arguments.
"""

import contextlib
import os
import resource
import sys
from types import SimpleNamespace

import fake_cupy
import numpy as np

from gpu_links.cudnn import convolution, library
from gpu_links.cudnn.batch_norm import BatchNorm
from gpu_links.cudnn.pooling import MAX, Pooling
from hetu_bn.kernels.convolution import Axis, Convolution


def at(address):
    return SimpleNamespace(data=SimpleNamespace(ptr=address))


def calls():
    x, w, y, dx, dy, work = map(at, range(0x1000, 0x7000, 0x1000))
    for direction in convolution.PASSES:
        axes = Axis(17, 3, 2, 2, 1, 1), Axis(13, 2, 3, 4, 2, 2)
        problem = convolution.Request(Convolution(direction, 2, 6, 4, 2, axes), "float32", False)
        descriptors = problem.descriptors(problem.math)
        yield convolution.Algorithm(problem, 1, descriptors, 77).bind(x, w, y, work)
        yield lambda p=problem: convolution.search(p)
        yield lambda p=problem, d=descriptors: convolution.workspace_size(p, 1, d)
    pooling = Pooling(MAX, 2, 3, [Axis(11, 3, 2, 1, 1, 1), Axis(9, 4, 3, 1, 2, 2)], "float32", True)
    yield pooling.forward(x, y)
    yield pooling.backward(x, y, dy, dx)
    norm, scratch = BatchNorm(2, 3, 5, "float32", False), fake_cupy.empty(1024, np.uint8)
    print(f"scratch at {scratch.data.ptr:#x}", flush=True)
    stats = fake_cupy.asarray(np.ones((3, 3)))
    arrays = {"x": x, "y": y, "dy": dy, "dx": dx, "stats": stats, "mean": stats[0], "var": stats[1]}
    for method in (norm.training, norm.inference, norm.backward):
        yield method(arrays, scratch, 0.125)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    library.handle = lambda: None
    for call in calls():
        if not os.fork():
            with contextlib.suppress(library.CuDNNError):
                call()
            sys.stdout.flush()
            os._exit(0)
        os.wait()
