"""hetu_bn: its default back ends, ("onednn", "numpy"), and the floor beneath both."""

import numpy as np

import hetu_bn as ht
from benchmarks.works import MOMENTUM, RATE
from cpu_links.onednn.elementwise import unary
from cpu_links.onednn.library import Algorithm
from cpu_links.onednn.memory import dense


def graph(work):
    """The nodes to fetch, and their feeds."""
    if work.kind in ("bn", "bn2"):
        arrays = work.inputs(2 if work.kind == "bn" else 3)
        x, dy, *u = slots = [ht.placeholder_op("input") for _ in arrays]
        scale, bias = (ht.Variable("weight", value) for value in work.scale_and_bias())
        data_format = "NHWC" if work.channels_last else "NCHW"
        y = ht.batch_normalization_op(x, scale, bias, data_format=data_format)
        grads = ht.gradients(y, [x, scale, bias], dy)
        second = ht.gradients(grads[0], [x, scale, dy], u[0]) if u else []
        return [y, *grads, *second], dict(zip(slots, arrays, strict=True))
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    logits, feeds = work.network(x), {x: work.inputs(1)[0]}
    if work.kind == "resnet18":
        return [logits], feeds
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    update = ht.optim.MomentumOptimizer(RATE, MOMENTUM).minimize(loss)
    return [loss, update], {**feeds, labels: work.labels()}


def make(work, variant, threads):
    if variant == "floor" and work.kind in ("bn", "bn2"):
        return _stream(work)
    nodes, feeds = graph(work)
    backends = None if variant == "default" else ("onednn", "numpy")
    executor = ht.Executor(nodes, seed=0, backends=backends, num_threads=threads)
    if variant == "floor":
        return _bare_primitives(executor, feeds)
    return lambda: executor.run(feed_dict=feeds, convert_to_numpy_ret_vals=True)


def _stream(work):
    """Reads as many bytes as the inputs have and writes as many as the results, in one copy."""
    size = int(np.prod(work.shape) * (2 if work.kind == "bn" else 3.5))
    return copier(np.ones(size, np.float32), np.ones(size, np.float32))


def copier(source, target):
    """A copy on all threads."""
    primitive = unary(Algorithm.ELTWISE_LINEAR, dense([source.size]), 1.0)
    return lambda: primitive.bind([source, target])() and None


def _bare_primitives(executor, feeds):
    """oneDNN's direct convolutions and matmuls from the step, and nothing else."""
    calls = []

    def collect(step, inputs, outputs, call):
        call()
        if step.op_type.startswith(("Conv2d", "MatMul")):
            calls.append(call)

    executor._run("default", None, feeds, None, collect, commit=False)

    def step(keep_alive=(executor, feeds)):
        for call in calls:
            call()

    return step
