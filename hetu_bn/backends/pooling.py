"""The pass of max pooling that no library has. It is the same for the CPU and a GPU."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from hetu_bn.backends.generated import Generator
from hetu_bn.devices import Call
from hetu_bn.graph.shapes import Shape
from hetu_bn.ir import Kernel, Options, Order, Step, plain, strides
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.pooling import MaxPool2dGatherOp
from hetu_bn.ops.window import Index, taps


def _part(array: int, shape: Shape, order: Order, dtype: str, index: Index = (...,)) -> Operand:
    """The operand for `array[index]`, where the index is `...` and a slice for each last axis."""
    slices = [*[slice(None)] * (len(shape) + 1 - len(index)), *index[1:]]
    pairs = list(zip(slices, strides(shape, order, ir.size_of(dtype)), strict=True))
    offset = sum((part.start or 0) * stride for part, stride in pairs)
    return Operand(array, tuple((part.step or 1) * stride for part, stride in pairs), offset)


def gather_at_maxima(
    generator: Generator, op: MaxPool2dGatherOp, step: Step, options: Options
) -> Kernel:
    """One pass for each tap of the window, from the last, with the maxima so far in scratch."""
    (x, values), (out,) = step.inputs, step.outputs
    order, dtype, candidate = x.order, out.dtype.name, ir.load(0, x.dtype.name).real
    best, kept = ir.load(2, candidate.dtype), ir.load(3, dtype).real
    # The last NaN wins, or else the first of the largest values.
    wins = (candidate >= best) | (candidate.ne(candidate) & best.eq(best))
    chosen = ir.select(wins, ir.load(1, values.dtype.name).astype(kept.dtype), kept)
    update = Program([Store(4, ir.select(wins, candidate, best)), Store(5, chosen.astype(dtype))])
    zero = ir.parameter(0).astype(dtype)
    clear = Program([Store(0, ir.parameter(-math.inf).astype(best.dtype)), Store(1, zero)])

    def state(*index: Index) -> list[Operand]:
        return [_part(i, out.shape, order, t, *index) for i, t in [(3, best.dtype), (2, dtype)]]

    work = [(clear, [Task(out.shape, plain(out.shape), order, state())])]
    for _, outputs, pixels in reversed(list(taps(op.axes(x.shape)))):
        shape = (*out.shape[:2], *(part.stop - part.start for part in outputs[1:]))
        read = [_part(i, x.shape, order, v.dtype.name, pixels) for i, v in enumerate(step.inputs)]
        work.append((update, [Task(shape, plain(shape), order, read + 2 * state(outputs))]))
    layouts = {"input_layouts": {0: order, 1: order}, "output_layouts": {0: order}}
    kernel = generator.kernel(step, work, options, implementation="taps", **layouts)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return kernel.bind(inputs, [*outputs, scratch], None)  # maps need no scratch of their own

    scratch_bytes = out.size * ir.size_of(best.dtype)
    return dataclasses.replace(kernel, bind=bind, scratch_bytes=scratch_bytes, pointer_setters={})
