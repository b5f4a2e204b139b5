"""hetu_bn: its default back ends, ("onednn", "numpy"), and the floor beneath batch norm."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

import hetu_bn as ht
from benchmarks import networks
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
    logits, feeds = work.logits(x), {x: work.inputs(1)[0]}
    if work.kind == "inference":
        return [logits], feeds
    loss = networks.loss(logits, labels, work.network.per_pixel)
    update = ht.optim.MomentumOptimizer(RATE, MOMENTUM).minimize(loss)
    return [loss, update], {**feeds, labels: work.labels()}


def make(work, variant, threads):
    if work.name and variant != "default":
        return None
    if variant == "floor":
        return _stream(work)
    nodes, feeds = graph(work)
    backends = None if variant == "default" else ("onednn", "numpy")
    executor = ht.Executor(nodes, seed=0, backends=backends, num_threads=threads)
    if work.kind == "inference":
        executor.load_dict(work.weights())
    return lambda: executor.run(feed_dict=feeds, convert_to_numpy_ret_vals=True)


@contextlib.contextmanager
def exported(work):
    """The path of an ONNX file with the network, for this one shape."""
    x = ht.placeholder_op("x", shape=work.shape)
    logits = work.logits(x)
    executor = ht.Executor([logits], backends=["numpy"])
    executor.load_dict(work.weights())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        ht.onnx.export(executor, [x], [logits], path)
        yield path


def _stream(work):
    """Reads as many bytes as the inputs have and writes as many as the results, in one copy."""
    size = int(np.prod(work.shape) * (2 if work.kind == "bn" else 3.5))
    return copier(np.ones(size, np.float32), np.ones(size, np.float32))


def copier(source, target):
    """A copy on all threads."""
    primitive = unary(Algorithm.ELTWISE_LINEAR, dense([source.size]), 1.0)
    return lambda: primitive.bind([source, target])() and None
