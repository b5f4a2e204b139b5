"""One-hot labels, checked in the same pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import chain
from cpu_links.jit.launch import Launch
from hetu_bn.backends.numba.common import BACKEND
from hetu_bn.backends.steps import Offer, Options, Step, plain
from hetu_bn.core.devices import Call
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.losses import one_hot
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.nn.losses import OneHotOp


@BACKEND.rule(OneHotOp)
def encode(op: OneHotOp, step: Step, options: Options) -> Offer:
    (labels,), (out,) = step.inputs, step.outputs
    classes, valid = np.arange(out.shape[-1], dtype=np.float64), np.ones(1, np.uint8)
    label, size = ir.load(0, labels.dtype.name).wide, out.dtype.itemsize
    hit, known = one_hot(label, ir.load(1, "float64"), len(classes), op.ignored_index)
    all_known = ir.reduce("min", known.astype("uint8"))
    program = Program([Store(2, hit.astype(out.dtype.name)), Store(3, all_known, ir.Level.CHANNEL)])
    steps = (labels.dtype.itemsize, 0), (0, 8), (len(classes) * size, size), (0, 0)
    task = Task((labels.size, len(classes)), (0, 1), (0, 1), [*map(Operand, range(4), steps)])
    launch = Launch(program, [task], options.threads)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        fill = chain(launch.bind([*inputs, classes, *outputs, valid], scratch))

        def run() -> None:
            fill()
            if not valid[0]:
                op.check(inputs[0], len(classes))  # raises, naming the label

        return run

    return Offer(bind, input_layouts={0: plain(labels.shape)}, scratch_bytes=launch.scratch_bytes)
