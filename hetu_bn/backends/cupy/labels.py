"""Class indices as one-hot rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.kernels.launch import Launch
from hetu_bn.backends.cupy.common import BACKEND, plain_inputs
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import Array
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.nn.losses import OneHotOp


@BACKEND.rule(OneHotOp)
def one_hot(op: OneHotOp, step: Step, options: Options) -> Offer:
    """A bad label gives a row of zeros, and the host finds it in a copy of the labels."""
    (labels,), (out,) = step.inputs, step.outputs
    classes, size = out.shape[-1], out.dtype.itemsize
    numbers = np.arange(classes, dtype=np.float64)
    numbers[numbers == op.ignored_index] = np.nan  # which equals no label
    hit = ir.load(0, labels.dtype.name).wide.eq(ir.load(2, "float64"))
    strides = [(labels.dtype.itemsize, 0), (classes * size, size), (0, numbers.itemsize)]
    task = Task((labels.size, classes), (0, 1), (0, 1), [*map(Operand, range(3), strides)])
    launch = Launch(Program([Store(1, hit.astype(out.dtype.name))]), [task])

    def judge(arrays: Sequence[Array]) -> None:
        op.check(arrays[0], classes)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return chain(launch.bind([*inputs, *outputs, cuda.cupy().asarray(numbers)], None))

    return Offer(bind, "one-hot", plain_inputs(step), input_check=judge)
