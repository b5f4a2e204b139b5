"""A device from outside the package: its memory is PyTorch tensors, and its queue is a thread.

Importing this adds `ctx="torch:0"`. Running it trains a small ResNet there and prints the plan.
It has rules for a ResNet's layers; the loss and the optimizer fall back to the CPU.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from resnet import resnet

import hetu_bn as ht
from hetu_bn.extend import Declined, Kernel

CHANNELS_LAST = (0, 2, 3, 1)


class Queue:
    """Does jobs in order, in the background. A job's error is raised by the next `wait`."""

    def __init__(self):
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._errors = []

    def put(self, job, *arguments):
        self._worker.submit(self._do, job, arguments)

    def _do(self, job, arguments):
        try:
            job(*arguments)
        except Exception as error:
            self._errors.append(error)

    def wait(self):
        errors = self._worker.submit(self._take_errors).result()
        if errors:
            raise errors[0]

    def _take_errors(self):
        errors, self._errors = self._errors, []
        return errors


queue = Queue()


class TorchDevice(ht.extend.Device):
    def __init__(self, device_id):
        if device_id != 0:
            raise ValueError("there is only torch:0")

    def allocate(self, nbytes):
        try:
            return torch.empty(nbytes, dtype=torch.uint8)
        except RuntimeError as error:
            raise MemoryError(str(error)) from error

    def view(self, buffer, offset, shape, dtype, strides):
        piece = buffer[offset : offset + math.prod(shape) * dtype.itemsize]
        steps = [stride // dtype.itemsize for stride in strides]
        return piece.view(getattr(torch, dtype.name)).as_strided(shape, steps)

    def from_host(self, target, source):
        # By way of bytes, since PyTorch does not know NumPy's bfloat16.
        staged = self.allocate(source.nbytes)
        staged.numpy()[:] = source.reshape(-1).view(np.uint8)
        self.copy(target, staged.view(target.dtype).reshape(target.shape))

    def to_host(self, array):
        staged = self.allocate(array.nbytes)
        self.copy(staged.view(array.dtype).reshape(array.shape), array)
        queue.wait()
        return staged.numpy().view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)

    def copy(self, target, source):
        queue.put(target.copy_, source)


# For each op, a function from the node and its tensors' shapes to a function of the tensors.
# That one returns the output, or a tuple of all outputs.


def window_of(node, x_shape, weight_shape):
    if len(x_shape) != 4:
        raise Declined("only 2-D convolutions")
    axes = node.window.resolve(x_shape, weight_shape[2:])
    if any(axis.low != axis.high for axis in axes):
        raise Declined("uneven padding")
    return {
        "stride": [axis.stride for axis in axes],
        "padding": [axis.low for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "groups": node.groups,
    }


def convolution(node, inputs, outputs):
    return functools.partial(torch.conv2d, **window_of(node, inputs[0].shape, inputs[1].shape))


def data_gradient(node, inputs, outputs):
    window = window_of(node, outputs[0].shape, inputs[1].shape)
    return lambda dy, weight: torch.nn.grad.conv2d_input(outputs[0].shape, weight, dy, **window)


def filter_gradient(node, inputs, outputs):
    window = window_of(node, inputs[0].shape, outputs[0].shape)
    return lambda x, dy: torch.nn.grad.conv2d_weight(x, outputs[0].shape, dy, **window)


def by_channel(node, tensors):
    """A batch norm's inputs by role, in float64, with the channels as the last axis."""
    given = {role: tensor.double() for role, tensor in zip(node.roles, tensors, strict=True)}
    for role, tensor in given.items():
        if role in ("x", "dy"):
            given[role] = tensor.movedim(node.settings.axis, -1)
        elif role != "stats":
            given[role] = tensor.flatten()
    return given


def batch_norm(node, inputs, outputs):
    if not set(node.roles) <= {"x", "scale", "bias", "mean", "var"}:
        raise Declined("no masks, and no statistics from other ranks")

    def forward(*tensors):
        given = by_channel(node, tensors)
        x = given["x"]
        if node.settings.training:
            rows = x.flatten(0, -2)
            mean, count = rows.mean(0), len(rows)
            mean += (rows - mean).mean(0)  # takes out the first sum's rounding
            var = (rows - mean).square().mean(0)
        else:
            mean, var, count = given["mean"], given["var"], 0
        gain = given.get("scale", 1) / torch.sqrt(var + node.settings.eps)
        y = (x - mean) * gain + given.get("bias", 0)
        stats = torch.stack([mean, var, torch.full_like(mean, count)])
        return y.movedim(-1, node.settings.axis), stats

    return forward


def batch_norm_gradient(node, inputs, outputs):
    if not set(node.roles) <= {"x", "dy", "scale", "stats"}:
        raise Declined("no masks, and no sums from other ranks")

    def backward(*tensors):
        given = by_channel(node, tensors)
        dy, (mean, var, count) = given["dy"], given["stats"]
        inverse_std = 1 / torch.sqrt(var + node.settings.eps)
        normalised = (given["x"] - mean) * inverse_std
        dbias, dscale = (term.flatten(0, -2).sum(0) for term in (dy, dy * normalised))
        dx = dy - (dbias + normalised * dscale) / count if node.settings.training else dy
        dx = dx * (given.get("scale", 1) * inverse_std)
        dx, dy = (each.movedim(-1, node.settings.axis) for each in (dx, dy))
        return dx, dscale, dbias, dy, torch.stack([dbias, dscale])

    return backward


def matmul(node, inputs, outputs):
    def product(a, b, bias=0):
        return (a.mT if node.trans_A else a) @ (b.mT if node.trans_B else b) + bias

    return product


def relu_gradient(node, inputs, outputs):
    return lambda y, dy: torch.where(y > 0, dy, dy * node.slope if node.slope else 0)


def mean(node, inputs, outputs):
    if node.axes is not None and not (node.axes and inputs[0].shape):
        raise Declined("no axis to reduce")
    return lambda x: x.mean(node.axes, dtype=torch.float64).reshape(outputs[0].shape)


FUNCTIONS = {
    "Conv2dOp": convolution,
    "Conv2dGradientOfDataOp": data_gradient,
    "Conv2dGradientOfFilterOp": filter_gradient,
    "BatchNormOp": batch_norm,
    "BatchNormGradientOp": batch_norm_gradient,
    "MatMulOp": matmul,
    "ReduceMeanOp": mean,
    "ReluOp": lambda *_: torch.relu,
    "ReluGradientOp": relu_gradient,
    "AddOp": lambda *_: torch.add,
    "MulOp": lambda *_: torch.mul,
}


def function_for(node, inputs, outputs):
    if node.op_type not in FUNCTIONS:
        raise Declined(f"no {node.op_type}")
    types = {tensor.dtype.name for tensor in (*inputs, outputs[0])}
    if not types <= {"float32", "float64"}:
        raise Declined("only float32 and float64")
    if len(types) > 1 and not node.op_type.startswith("BatchNorm"):
        raise Declined("mixed types")
    if any(0 in tensor.shape for tensor in (*inputs, *outputs)):
        raise Declined("an empty tensor")
    return FUNCTIONS[node.op_type](node, inputs, outputs)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def queued(function, inputs, outputs):
    """A kernel that queues the function, and wants its images channels-last."""

    def job(inputs, outputs):
        for out, result in zip(outputs, as_tuple(function(*inputs)), strict=True):
            if out is not None:
                out.copy_(result)

    def images(tensors):
        return {i: CHANNELS_LAST for i, tensor in enumerate(tensors) if len(tensor.shape) == 4}

    return Kernel(functools.partial(queue.put, job), images(inputs), images(outputs))


def single(node, inputs, outputs):
    return queued(function_for(node, inputs, outputs), inputs, outputs)


def fused(parts, inputs, outputs):
    """One job for several ops, whose values in between never reach the device's arena."""
    functions = [function_for(*part) for part in parts]

    def in_turn(*tensors):
        values = {spec.id: tensor for spec, tensor in zip(inputs, tensors, strict=True)}
        for part, function in zip(parts, functions, strict=True):
            results = as_tuple(function(*(values[spec.id] for spec in part.inputs)))
            for spec, result in zip(part.outputs, results, strict=True):
                values[spec.id] = result.to(getattr(torch, spec.dtype.name))
        return tuple(values[spec.id] for spec in outputs)

    return queued(in_turn, inputs, outputs)


ht.extend.register_device("torch", TorchDevice)
ht.extend.register_backend("pytorch", dict.fromkeys(FUNCTIONS, single), device="torch", fused=fused)


def train(ctx="torch:0", steps=10):
    """Fits a small ResNet to one batch. Returns the executor and each step's loss."""
    x, labels = ht.placeholder_op("images"), ht.placeholder_op("labels")
    logits = resnet(x, blocks=1, widths=(8, 16))
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    executor = ht.Executor([loss, ht.optim.MomentumOptimizer(0.1).minimize(loss)], ctx=ctx, seed=0)
    feeds = {x: np.random.default_rng(0).standard_normal((8, 3, 16, 16)), labels: np.arange(8)}
    return executor, [float(executor.run(feed_dict=feeds)[0]) for _ in range(steps)]


if __name__ == "__main__":
    executor, losses = train()
    print(executor.plan())
    print("losses:", " ".join(f"{loss:.3f}" for loss in losses))
