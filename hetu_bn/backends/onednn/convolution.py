"""Convolution, and the copies to and from the filter formats that it chooses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpu_links.calls import address, chain
from cpu_links.onednn.convolution import Convolution
from cpu_links.onednn.elementwise import reorder
from cpu_links.onednn.library import Arg
from cpu_links.onednn.memory import Desc, dense
from cpu_links.onednn.primitive import Primitive
from hetu_bn.backends import registry
from hetu_bn.backends.onednn.common import described, kernel, rule
from hetu_bn.devices import Call, Host
from hetu_bn.ir import CHANNELS_LAST, Kernel, Layout, Opaque, Options, Step, Value
from hetu_bn.ops.convolution import (
    Conv2dGradientOfDataOp,
    Conv2dGradientOfFilterOp,
    Conv2dOp,
    ConvolutionPass,
)
from hetu_bn.ops.planned import ReorderOp


def _problem(op: ConvolutionPass, x: Value, weight: Value, y: Value) -> Convolution:
    source, result = described(x, CHANNELS_LAST), described(y, CHANNELS_LAST)
    window = op.window.stride, op.window.padding, op.window.dilation
    return Convolution(source, result, weight.shape, *window, op.groups)


def _winograd(op: ConvolutionPass, options: Options, x: Value, weight: Value) -> Kernel | None:
    if not options.optimize or "numba" not in options.backends:
        return None
    if isinstance(registry.load("numba"), ImportError):
        return None
    from hetu_bn.backends.onednn import winograd

    return winograd.offer(op, options, x, weight)


def _filter_layout(problem: Convolution, primitive: Primitive, arg: Arg) -> Layout:
    desc = primitive.desc(arg)
    return Opaque("blocked", desc.nbytes, (desc, problem.grouped_filter_shape))


@rule(Conv2dOp)
def forward(op: Conv2dOp, step: Step, options: Options) -> Kernel:
    if faster := _winograd(op, options, step.inputs[0], step.inputs[1]):
        return faster
    problem = _problem(op, step.inputs[0], step.inputs[1], step.outputs[0])
    adds = "residual" in op.roles
    primitive = problem.forward("bias" in op.roles, adds, op.slope)
    layouts = {0: CHANNELS_LAST, 1: _filter_layout(problem, primitive, Arg.WEIGHTS)}
    result = kernel(primitive, input_layouts=layouts, output_layouts={0: CHANNELS_LAST})
    if not adds:
        return result

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # The primitive adds to what its output holds, which at best is the residual's own memory.
        *operands, residual = inputs
        convolve = primitive.bind([*operands, *outputs], scratch)
        if address(residual) == address(outputs[0]):
            return convolve
        return chain([Host().copier(outputs[0], residual), convolve])

    layouts[len(step.inputs) - 1] = CHANNELS_LAST
    return dataclasses.replace(result, bind=bind, overwrites={0: [len(step.inputs) - 1]}, movers={})


@rule(Conv2dGradientOfDataOp)
def backward_data(op: Conv2dGradientOfDataOp, step: Step, options: Options) -> Kernel:
    grad, weight = step.inputs
    if faster := _winograd(op, options, step.outputs[0], weight):
        return faster
    problem = _problem(op, step.outputs[0], weight, grad)
    primitive = problem.backward_data()
    layouts = {0: CHANNELS_LAST, 1: _filter_layout(problem, primitive, Arg.WEIGHTS)}
    return kernel(primitive, input_layouts=layouts, output_layouts={0: CHANNELS_LAST})


@rule(Conv2dGradientOfFilterOp)
def backward_filter(op: Conv2dGradientOfFilterOp, step: Step, options: Options) -> Kernel:
    x, grad = step.inputs
    if faster := _winograd(op, options, x, step.outputs[0]):
        return faster
    problem = _problem(op, x, step.outputs[0], grad)
    primitive = problem.backward_filter()
    return kernel(
        primitive,
        input_layouts={0: CHANNELS_LAST, 1: CHANNELS_LAST},
        output_layouts={0: _filter_layout(problem, primitive, Arg.DIFF_WEIGHTS)},
    )


def _described_like(value: Value, other: Value) -> Desc:
    if isinstance(value.layout, Opaque):
        desc: Desc = value.layout.details[0]
        return desc
    shape = other.layout.details[1] if isinstance(other.layout, Opaque) else value.shape
    if shape == value.shape:
        return described(value)
    # A grouped filter: axis 0 is two axes to oneDNN.
    return dense(shape, [new for axis in value.order for new in ((axis + 1,) if axis else (0, 1))])


@rule(ReorderOp)
def copy(op: ReorderOp, step: Step, options: Options) -> Kernel:
    source, result = step.inputs[0], step.outputs[0]
    if isinstance(result.layout, Opaque) and result.layout.name == "winograd":
        from hetu_bn.backends.onednn import winograd

        return winograd.transform_filter(source, result.layout.details, options)
    return kernel(reorder(_described_like(source, result), _described_like(result, source)))
