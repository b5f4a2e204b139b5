"""The position of the largest value, as one generated kernel for the CPU and a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.shared.generated import Generator
from hetu_bn.backends.steps import Offer, Options, Step, plain, strides
from hetu_bn.core.devices import Call, open_device
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.base.described import per_channel
from hetu_bn.ops.math.reduction import ArgmaxOp

_BLOCK = 4096


def argmax(generator: Generator, op: ArgmaxOp, step: Step, options: Options) -> Offer:
    """One pass finds the maximum, and another its first position. As in NumPy, NaN wins.

    A kernel has no indices, so it reads them from tables. To keep those short, the axis is cut into
    blocks, and a position is a block's start plus a place in it. To end together with the axis, the
    blocks overlap a little, which changes no maximum or minimum.
    """
    (x,), (out,) = step.inputs, step.outputs
    axis, rank = op.dim % len(x.shape), len(x.shape)
    size = x.shape[axis]
    apart = min(range(min(size, _BLOCK), min(size, 2 * _BLOCK) + 1), key=size.__mod__)
    starts, places = np.arange(size // apart) * apart, np.arange(apart + size % apart)

    value = ir.load(0, x.dtype.name).astype(ir.arithmetic_type(x.dtype.name))
    is_top = value.eq(ir.reduce("max", value)) | value.ne(value)
    first = ir.reduce("min", ir.select(is_top, ir.load(2, "int64") + ir.load(3, "int64"), 2**62))
    program = Program([Store(1, first.astype(out.dtype.name), ir.Level.CHANNEL)])

    # The blocks are one more axis, which is listed last and lies just outside the reduced one.
    source = strides(x.shape, x.order, x.dtype.itemsize)
    kept = strides(per_channel(x.shape, [axis]), plain(x.shape), out.dtype.itemsize)
    steps = (
        (*source, source[axis] * apart),
        (*(0 if i == axis else stride for i, stride in enumerate(kept)), 0),
        (*[0] * rank, 8),
        tuple(8 if i == axis else 0 for i in range(rank + 1)),
    )
    shape = (*x.shape[:axis], places.size, *x.shape[axis + 1 :], starts.size)
    at = x.order.index(axis)
    order = (*x.order[:at], rank, *x.order[at:])
    task = Task(shape, (axis, rank), order, [*map(Operand, range(4), steps)])
    layouts = {"input_layouts": {0: x.order}, "output_layouts": {0: plain(out.shape)}}
    kernel = generator.kernel(step, [(program, [task])], options, **layouts)
    tables = [open_device(step.device).accept(t, np.dtype(np.int64)) for t in (starts, places)]

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return kernel.bind(inputs, [*outputs, *tables], scratch)

    return dataclasses.replace(kernel, bind=bind)
