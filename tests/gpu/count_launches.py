"""Counts what a training step of each benchmark network queues on a GPU. It needs no GPU.

The steps go through the real CuPy, as in dry_run_cupy.py, and compute nothing. Each kernel, each
copy and each call of cuDNN or cuBLAS counts as one launch, though a library may start several.
"""

import argparse
import json
import os
import sys
import warnings

import dry_run_cupy
import numpy as np

cublas, cudnn = dry_run_cupy.install()

import hetu_bn as ht  # noqa: E402
from benchmarks import networks  # noqa: E402
from gpu_links.cudnn.api import Constant  # noqa: E402
from gpu_links.kernels import compiler  # noqa: E402

GPU = ht.gpu(0)


def uses_tensor_cores(call):
    tensors = [desc for name, desc in vars(call).items() if name in ("xDesc", "dxDesc", "wDesc")]
    return call.convDesc.mathType == Constant.TENSOR_OP_MATH and all(
        desc.dataType == Constant.DATA_BFLOAT16 and Constant.TENSOR_NHWC in desc.formats
        for desc in tensors
    )


def count(name, dtype, batch, show_plan):
    network = networks.NETWORKS[name]
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels", dtype=np.int64)
    with ht.autocast(dtype):
        loss = networks.loss(network.define(networks.HetuLayers(), x), labels, network.per_pixel)
    executor = ht.Executor([loss, ht.optim.MomentumOptimizer(0.1).minimize(loss)], ctx=GPU)
    feeds = {
        x: ht.empty((batch, *network.shape[1:]), GPU),
        labels: np.zeros((batch, *network.shape[2:] * network.per_pixel), np.int64),
    }
    compiler._kernel.cache_clear()
    executor.run(feed_dict=feeds)
    for log in (dry_run_cupy.queued, dry_run_cupy.waits, cudnn.calls, cublas.products):
        log.clear()
    executor.run(feed_dict=feeds)
    if show_plan:
        print(executor.plan(), file=sys.stderr)
    convolutions = [call for function, call in cudnn.calls if function.startswith("Conv")]
    return {
        "launches": len(dry_run_cupy.queued) + len(cudnn.calls) + len(cublas.products),
        "CuPy's kernels": sorted(set(dry_run_cupy.queued) - {"run", "memcpy", "memset"}),
        "kernels to compile": compiler._kernel.cache_info().currsize,
        "waits": len(dry_run_cupy.waits),
        "convolutions": len(convolutions),
        "on tensor cores": sum(map(uses_tensor_cores, convolutions)),
        "products": sorted({element for element, _ in cublas.products}),
        "references": [s.op_type for s in executor.plan().steps if s.implementation == "reference"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(networks.NETWORKS))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--plan", action="store_true", help="also print each plan")
    given = parser.parse_args()
    warnings.simplefilter("ignore", ht.BatchNormWarning)  # they are about memory that nothing wrote
    for name in given.networks:
        for dtype in ("float32", "bfloat16"):
            counts = count(name, dtype, given.batch, given.plan)
            print(json.dumps({"network": name, "dtype": dtype, **counts}), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # CuPy's destructors would outlive the replacements
