"""One-hot labels, checked in the same pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.jit.launch import Launch
from cpu_links.jit.table import Table
from hetu_bn.backends.numba.common import BACKEND
from hetu_bn.backends.steps import Offer, Options, Step, plain
from hetu_bn.core.devices import Call
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.losses import one_hot
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.nn.losses import OneHotOp


@BACKEND.rule(OneHotOp)
def encode(op: OneHotOp, step: Step, options: Options) -> Offer:
    (labels,), (out,) = step.inputs, step.outputs
    classes = np.arange(out.shape[-1], dtype=np.float64)
    label, size = ir.load(0, labels.dtype.name).wide, out.dtype.itemsize
    hit, known = one_hot(label, ir.load(1, "float64"), len(classes), op.ignored_index)
    # Their maxima tell whether any label is bad, and the largest bad one.
    faults = (~known).wide, ir.select(known, -math.inf, label)
    report = [Store(i, ir.reduce("max", x), ir.Level.CHANNEL) for i, x in enumerate(faults, 3)]
    program = Program([Store(2, hit.astype(out.dtype.name)), *report])
    steps = (labels.dtype.itemsize, 0), (0, 8), (len(classes) * size, size), (0, 0)
    operands = [*map(Operand, range(4), steps), Operand(3, (0, 0), 8)]
    task = Task((labels.size, len(classes)), (0, 1), (0, 1), operands)
    launch = Launch(program, [task], options.threads)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        found = np.zeros(2)

        def judge() -> None:
            if found[0] > 0:
                raise op.bad_label(found[1], len(classes))

        fill = launch.bind([*inputs, classes, *outputs, found], scratch)
        return chain([*fill, Table.calling(judge, found)])

    return Offer(bind, input_layouts={0: plain(labels.shape)}, scratch_bytes=launch.scratch_bytes)
