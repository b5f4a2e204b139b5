"""Copies in a step's scratch memory, for libraries that cannot take an operand as it is."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_links.kernels.launch import Launch
from hetu_bn.backends.base import Rule
from hetu_bn.backends.steps import Offer, Opaque, Options, Order, Step, Value, plain
from hetu_bn.core.devices import Call, aligned
from hetu_bn.core.dtypes import DType
from hetu_bn.core.shapes import Shape
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store


def array_in(scratch: Any, shape: Shape, dtype: DType, order: Order) -> Any:
    """An array at the start of the scratch memory, whose axes lie in this order."""
    flat = scratch[: math.prod(shape) * dtype.itemsize].view(dtype)
    return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def copy(target: Any, source: Any, order: Order) -> list[Call]:
    """One launch that casts and broadcasts. `order` is that of the target's axes in memory."""
    steps = [step * (size > 1) for size, step in zip(source.shape, source.strides, strict=True)]
    spread = (*[0] * (target.ndim - source.ndim), *steps)
    program = Program([Store(1, ir.load(0, source.dtype.name).astype(target.dtype.name))])
    operands = [Operand(0, spread), Operand(1, target.strides)]
    task = Task(target.shape, plain(target.shape), order, operands)
    return Launch(program, [task]).bind([source, target], None)


def on_copies(rule: Rule, wanted: Sequence[Value], step: Step, options: Options) -> Offer:
    """The rule's kernel for `wanted` inputs. Each that is not the step's own is a copy of that."""
    kernel = rule(step.op, dataclasses.replace(step, inputs=list(wanted)), options)
    copied = [i for i, value in enumerate(wanted) if value is not step.inputs[i]]
    if not copied:
        return kernel
    *starts, end = itertools.accumulate((aligned(wanted[i].nbytes) for i in copied), initial=0)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        arrays, calls = list(inputs), []
        for i, start in zip(copied, starts, strict=True):
            order = kernel.input_layouts.get(i, wanted[i].order)
            assert not isinstance(order, Opaque)
            arrays[i] = array_in(scratch[start:], wanted[i].shape, wanted[i].dtype, order)
            calls += copy(arrays[i], inputs[i], order)
        return chain([*calls, kernel.bind(arrays, outputs, scratch[end:])])

    layouts = {
        i: step.inputs[i].order if i in copied else layout
        for i, layout in kernel.input_layouts.items()
    }
    nbytes = end + kernel.scratch_bytes
    return Offer(bind, kernel.implementation, layouts, kernel.output_layouts, nbytes)
