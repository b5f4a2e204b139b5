"""A device as a careful author would write it from the manual, in float32 and by the textbook.

Its queue does nothing until the host waits. Ops without a textbook kernel here use NumPy's.
"""

import functools
import itertools
import math

import numpy as np

import hetu_bn as ht
from hetu_bn.backends.numpy import evaluate
from hetu_bn.graph.builtin import Builtin
from hetu_bn.testing.report import _is_in_the_table

BASES = ("DescribedOp", "ElementwiseOp", "ForEachOp", "PlannedOp")
# These are steps only on the CPU and the GPU, or never. The last has to stop a run at once.
ELSEWHERE = (
    "TransferOp",
    "RoundOp",
    "MergeRowsOp",
    "PutRowsOp",
    "CheckedPowOp",
    "CheckInvertibleOp",
)
CTX, queue = "textbook:0", []


class Device(ht.extend.Device):
    def __init__(self, device_id):
        pass

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def view(self, buffer, offset, shape, dtype, strides):
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def from_host(self, target, source):
        self.copy(target, source.copy())

    def to_host(self, array):
        try:
            with np.errstate(all="ignore"):
                for job in queue:
                    job()
        finally:
            queue.clear()
        return array.copy()

    def copy(self, target, source):
        queue.append(functools.partial(np.copyto, target, source))


ht.extend.register_device("textbook", Device)
erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(node, x):
    return 1 / (1 + np.exp(-x))


def softplus(node, x):
    return np.where(x > 20, x, np.log(1 + np.exp(x)))


def softmax(node, x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(node, x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(node, x, labels):
    return -np.where(labels != 0, labels * log_softmax(node, x), 0).sum(-1)


def matmul(node, a, b, bias=0):
    return (a.mT if node.trans_A else a) @ (b.mT if node.trans_B else b) + bias


def windows(axes, x, fill=0):
    """For each place in the kernel, what it meets of the padded image."""
    padded = np.pad(
        x, [(0, 0), (0, 0), *((a.low, max(a.end, 0)) for a in axes)], constant_values=fill
    )
    for tap in itertools.product(*(range(a.kernel) for a in axes)):
        starts = (t * a.dilation for t, a in zip(tap, axes, strict=True))
        spans = zip(starts, axes, strict=True)
        yield (
            tap,
            padded[
                (..., *(slice(s, s + (a.output - 1) * a.stride + 1, a.stride) for s, a in spans))
            ],
        )


def conv(node, x, weight, bias=None):
    axes, (filters, channels) = node.window.resolve(x.shape, weight.shape[2:]), weight.shape[:2]
    shape = (len(x), filters, *(a.output for a in axes))
    total = 0
    for tap, pixels in windows(axes, x):
        columns = pixels.reshape(len(x), node.groups, channels, math.prod(shape[2:]))
        total = total + weight[(..., *tap)].reshape(node.groups, -1, channels) @ columns
    return total.reshape(shape) + (0 if bias is None else bias.reshape(-1, *[1] * len(axes)))


def max_pool(node, x):
    met = windows(node.window.resolve(x.shape, node.kernel), x, -np.inf)
    return functools.reduce(np.maximum, (pixels for _, pixels in met))


def by_channel(node, inputs):
    """The inputs by role with the channels last, and a sum for each channel."""
    given = dict(zip(node.roles, inputs, strict=True))
    for role, x in given.items():
        if role != "stats":
            given[role] = (
                np.moveaxis(x, node.settings.axis, -1) if role in ("x", "dy") else x.ravel()
            )
    return given, lambda x: x.sum(tuple(range(x.ndim - 1)), np.float64)


def batch_norm(node, *inputs):
    given, total = by_channel(node, inputs)
    x, count = given["x"], math.prod(given["x"].shape[:-1]) * node.settings.training
    mean = total(x) / max(count, 1) if node.settings.training else given["mean"]
    var = total((x - mean) ** 2) / max(count, 1) if node.settings.training else given["var"]
    gain = np.float32(given.get("scale", 1) / np.sqrt(var + node.settings.eps))
    y = (x - np.float32(mean)) * gain + given.get("bias", 0)
    return np.moveaxis(y, -1, node.settings.axis), np.stack([mean, var, np.full(len(var), count)])


def batch_norm_gradient(node, *inputs):
    given, total = by_channel(node, inputs)
    dy, (mean, var, count) = given["dy"], given["stats"]
    inverse_std = np.float32(1 / np.sqrt(var + node.settings.eps))
    normalised = (given["x"] - np.float32(mean)) * inverse_std
    dbias, dscale = total(dy), total(dy * normalised)
    if node.settings.training:
        dy = dy - np.float32(dbias / count) - normalised * np.float32(dscale / count)
    dx = dy * (given.get("scale", 1) * inverse_std)
    return np.moveaxis(dx, -1, node.settings.axis), dscale, dbias, None, None


def reduce_sum(node, x):
    """One term after the other."""
    moved = np.moveaxis(x, node.axes, range(len(node.axes)))
    terms = moved.reshape(math.prod(moved.shape[: len(node.axes)]), *moved.shape[len(node.axes) :])
    return np.cumsum(terms, 0)[-1] if len(terms) else terms.sum(0)


TEXTBOOK = {
    "SigmoidOp": sigmoid,
    "SiluOp": lambda node, x: x * sigmoid(node, x),
    "GeluOp": lambda node, x: 0.5 * x * (1 + erf(x * 0.5**0.5)),
    "SoftplusOp": softplus,
    "MishOp": lambda node, x: x * np.tanh(softplus(node, x)),
    "EluOp": lambda node, x: np.where(x > 0, x, np.exp(x) - 1),
    "HardswishOp": lambda node, x: x * np.clip(x + 3, 0, 6) / 6,
    "DivByConstOp": lambda node, x: x * (1 / np.float32(node.divisor)),
    "ReluGradientOp": lambda node, y, dy: np.where(
        y <= 0, dy * node.slope if node.slope else 0, dy
    ),
    "SoftmaxOp": softmax,
    "LogSoftmaxOp": log_softmax,
    "SoftmaxCrossEntropyOp": cross_entropy,
    "SoftmaxCrossEntropyGradientOp": lambda node, x, labels, dy: (
        (softmax(node, x) * labels.sum(-1, keepdims=True) - labels) * dy
    ),
    "BinaryCrossEntropyWithLogitsOp": lambda node, x, y: (
        np.maximum(x, 0) - x * y + np.log(1 + np.exp(-np.abs(x)))
    ),
    "MatMulOp": matmul,
    "BatchMatMulOp": matmul,
    "Conv2dOp": conv,
    "MaxPool2dOp": max_pool,
    "BatchNormOp": batch_norm,
    "BatchNormGradientOp": batch_norm_gradient,
    "ReduceSumOp": reduce_sum,
}


def right(node, inputs, outputs):
    """The device's kernel for any op."""
    is_plain = all(x.dtype == np.float32 or i == "stats" for x, i in zip_roles(node, inputs))
    if node.op_type not in TEXTBOOK or not is_plain or "mask" in node.roles:
        return evaluate(node, outputs, inputs)
    results = TEXTBOOK[node.op_type](node, *inputs)
    for out, y in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
        if out is not None:
            out[...] = np.reshape(y, out.shape) if np.size(y) == out.size else y


def zip_roles(node, inputs):
    return itertools.zip_longest(inputs, node.roles[: len(inputs)])


def _rule(kernel, node, inputs, outputs):
    run = functools.partial(kernel, node)
    return lambda inputs, outputs: queue.append(functools.partial(run, inputs, outputs))


def register(**faults):
    """Gives the device a rule for every op. `faults` replace kernels, by `op_type`."""
    every = [kind for kind in ht.extend._op_classes(Builtin) if _is_in_the_table(kind)]
    names = {kind.__name__ for kind in every if ht.extend._can_be_a_step(kind)}
    names = {name for name in names if name.endswith("Op") and name not in BASES + ELSEWHERE}
    assert faults.keys() <= names
    rules = {name: functools.partial(_rule, faults.get(name, right)) for name in sorted(names)}
    ht.extend.register_backend("textbook", rules, device="textbook")
