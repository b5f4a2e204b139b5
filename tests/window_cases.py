"""Seeded random convolutions and poolings, each written for us and for PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from support import slots

import hetu_bn as ht


class Problem(NamedTuple):
    ours: Callable
    theirs: Callable
    shapes: list
    settings: dict


class Dice:
    def __init__(self, seed):
        self.rng, self.rank = np.random.default_rng(seed), seed % 3 + 1

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, *choices):
        return [self.one(*choices) for _ in range(self.rank)]

    def padding(self, reach, stride, size, most):
        """Our argument, and the (low, high) pairs that it stands for."""
        kind = self.one("even", "even", "uneven", "uneven", "same", "valid")
        if kind == "same":
            outputs = -(-np.array(size) // stride)
            totals = np.maximum((outputs - 1) * stride + reach - size, 0).tolist()
            return kind, [(total // 2, total - total // 2) for total in totals]
        if kind == "valid":
            return kind, [(0, 0)] * self.rank
        low, high = (self.rng.integers(0, np.add(most, 1)).tolist() for _ in range(2))
        pairs = list(zip(low, low if kind == "even" else high, strict=True))
        return low if kind == "even" else pairs, pairs


def _reach(kernel, dilation):
    return (np.array(kernel) - 1) * dilation + 1


def _padded(x, pairs, fill=0.0):
    return F.pad(x, [side for pair in reversed(pairs) for side in pair], value=fill)


def conv(seed):
    dice = Dice(seed)
    kernel, stride, dilation = dice.each(1, 2, 3, 4), dice.each(1, 1, 2, 3), dice.each(1, 1, 2)
    reach, groups = _reach(kernel, dilation), dice.one(1, 1, 2, 8)
    size = (reach + dice.each(0, 1, 4, 5)).tolist()
    padding, pairs = dice.padding(reach, stride, size, [2] * dice.rank)
    channels, filters = dice.one(1, 3, 8, 17), groups * dice.one(1, 2, 9)
    shapes = [(dice.one(1, 3), channels * groups, *size), (filters, channels, *kernel), (filters,)]
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    return Problem(
        lambda *inputs: ht.conv_op(*inputs, padding=padding, **settings),
        lambda x, *rest: getattr(F, f"conv{dice.rank}d")(_padded(x, pairs), *rest, **settings),
        shapes[: dice.one(2, 3)],
        settings | {"padding": padding},
    )


def conv_transpose(seed):
    dice = Dice(seed)
    kernel, stride, dilation = dice.each(1, 2, 3, 4), dice.each(1, 2, 2, 3), dice.each(1, 1, 1, 2)
    reach, groups, size = _reach(kernel, dilation), dice.one(1, 1, 2, 8), dice.each(1, 2, 5)
    padding, pairs = dice.padding(reach, stride, np.multiply(size, stride), (reach - 1) // 2)
    extra = dice.rng.integers(0, np.maximum(stride, dilation)).tolist()
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    ours = settings | {"padding": padding, "output_padding": 0 if padding == "same" else extra}
    if padding == "same":
        extra = np.maximum(stride - reach, 0).tolist()

    def theirs(*inputs):
        y = getattr(F, f"conv_transpose{dice.rank}d")(*inputs, output_padding=extra, **settings)
        return _padded(y, [(-low, -high) for low, high in pairs])

    channels, filters = groups * dice.one(1, 3, 8), dice.one(1, 2, 9)
    shapes = [(dice.one(1, 3), channels, *size), (channels, filters, *kernel), (filters * groups,)]
    return Problem(
        lambda *inputs: ht.conv_transpose_op(*inputs, **ours),
        theirs,
        shapes[: dice.one(2, 3)],
        ours,
    )


def _pool(seed, maximum):
    dice = Dice(seed)
    kernel, stride = dice.each(1, 2, 3, 4), dice.each(1, 2, 2, 3)
    dilation = dice.each(1, 1, 1, 2) if maximum else [1] * dice.rank
    reach = _reach(kernel, dilation)
    size = (reach + dice.each(0, 1, 4, 5)).tolist()
    padding, pairs = dice.padding(reach, stride, size, np.array(kernel) // 2)
    is_even, counted = all(low == high for low, high in pairs), dice.one(False, True)
    shared = {
        "stride": stride,
        "ceil_mode": is_even and padding != "same" and dice.one(False, True),
    }
    shared |= {"dilation": dilation} if maximum else {"count_include_pad": counted}
    pool = getattr(F, f"{'max' if maximum else 'avg'}_pool{dice.rank}d")

    def theirs(x):
        if is_even and all(low <= k // 2 for (low, _), k in zip(pairs, kernel, strict=True)):
            return pool(x, kernel, padding=[low for low, _ in pairs], **shared)
        if maximum:
            return pool(_padded(x, pairs, -np.inf), kernel, **shared)
        share = pool(_padded(torch.ones_like(x), pairs, float(counted)), kernel, **shared)
        return pool(_padded(x, pairs), kernel, **shared) / share

    op = ht.max_pool_op if maximum else ht.avg_pool_op
    return Problem(
        lambda x: op(x, kernel, padding=padding, **shared),
        theirs,
        [(dice.one(1, 3), dice.one(1, 3, 8, 19), *size)],
        shared | {"kernel": kernel, "padding": padding},
    )


def max_pool(seed):
    return _pool(seed, True)


def avg_pool(seed):
    return _pool(seed, False)


def adaptive_avg_pool(seed):
    dice = Dice(seed)
    wanted = dice.one([1] * dice.rank, *[dice.each(1, 2, 3, 5, 7) for _ in range(4)])
    if dice.rank > 1 and seed % 4 == 0:
        wanted[0] = None
    return Problem(
        lambda x: ht.adaptive_avg_pool_op(x, wanted),
        lambda x: getattr(F, f"adaptive_avg_pool{dice.rank}d")(x, wanted),
        [(dice.one(1, 3), dice.one(1, 3, 8, 19), *dice.each(1, 4, 6, 7, 13))],
        {"output_size": wanted},
    )


KINDS = [conv, conv_transpose, max_pool, avg_pool, adaptive_avg_pool]


def arrays_for(problem, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in problem.shapes]


def to_second_order(problem, dtype):
    """Nodes for a value and its first and second derivatives, feeds, and PyTorch's in float64."""
    arrays = arrays_for(problem, dtype)
    tensors = [torch.tensor(np.float64(array), requires_grad=True) for array in arrays]
    y = problem.theirs(*tensors)
    weights = np.random.default_rng(1).uniform(0.5, 1.5, y.shape)
    first = torch.autograd.grad((y * y * torch.tensor(weights)).sum(), tensors, create_graph=True)
    second = torch.autograd.grad(sum((grad * grad).sum() for grad in first), tensors)
    expected = [tensor.detach().numpy() for tensor in (y, *first, *second)]

    inputs, feeds = slots(*arrays)
    node = problem.ours(*inputs)
    grads = ht.gradients(node * node * weights, inputs)
    return [node, *grads, *ht.gradients([grad * grad for grad in grads], inputs)], feeds, expected


def window_steps(executor):
    """The steps that convolve or pool, but for the one that no library has."""
    steps = executor.plan().steps
    found = (step for step in steps if "Conv" in step.op_type or "Pool" in step.op_type)
    return [step for step in found if step.op_type != "MaxPool2dGatherOp"]


def crops(step):
    """Whether `output_padding` reaches beyond all that a forward convolution would read."""
    padding = step.op.window.padding if "Conv" in step.op_type else ""
    return not isinstance(padding, str) and any(high < 0 for _, high in padding)
