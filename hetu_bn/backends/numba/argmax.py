"""The position of the largest value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import chain
from cpu_links.jit.launch import Launch
from hetu_bn.backends.numba.common import BACKEND
from hetu_bn.devices import Call
from hetu_bn.ir import Kernel, Options, Step, plain, strides
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.described import per_channel
from hetu_bn.ops.reduction import ArgmaxOp


@BACKEND.rule(ArgmaxOp)
def argmax(op: ArgmaxOp, step: Step, options: Options) -> Kernel:
    """One pass finds the maximum, and another its first position. As in NumPy, NaN wins."""
    (x,), (out,) = step.inputs, step.outputs
    axis, axes = op.dim % len(x.shape), plain(x.shape)
    places = np.arange(x.shape[axis], dtype=np.int64)
    value = ir.load(0, x.dtype.name).astype(ir.arithmetic_type(x.dtype.name))
    is_top = value.eq(ir.reduce("max", value)) | value.ne(value)
    first = ir.reduce("min", ir.select(is_top, ir.load(1, "int64"), 2**62))
    program = Program([Store(2, first.astype(out.dtype.name), ir.Level.CHANNEL)])
    kept = strides(per_channel(x.shape, [axis]), axes, out.dtype.itemsize)
    steps = (
        strides(x.shape, x.order, x.dtype.itemsize),
        tuple(places.itemsize * (i == axis) for i in axes),
        tuple(stride * (i != axis) for i, stride in enumerate(kept)),
    )
    task = Task(x.shape, (axis,), x.order, [*map(Operand, range(3), steps)])
    launch = Launch(program, [task], options.threads)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return chain(launch.bind([*inputs, places, *outputs], scratch))

    return Kernel(bind, "", {0: x.order}, {0: plain(out.shape)}, launch.scratch_bytes)
