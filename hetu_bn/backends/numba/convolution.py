"""The convolutions that our own kernels run faster than oneDNN's, and copies between layouts."""

from collections.abc import Sequence
from typing import Any

from cpu_links.jit.convolution import winograd
from cpu_links.jit.convolution.records import RESULT, Epilogue
from hetu_bn.backends import registry
from hetu_bn.backends.base import NO_KERNEL, Declined, require
from hetu_bn.backends.compose import epilogue
from hetu_bn.backends.generated import overwrites
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT32
from hetu_bn.graph.node import Op
from hetu_bn.ir import Kernel, Layout, Opaque, Options, Step
from hetu_bn.ops.convolution import Conv2dGradientOfFilterOp, Conv2dOp, ConvolutionPass
from hetu_bn.ops.planned import ReorderOp
from hetu_bn.ops.window import channels_last


def fused(op: Op, step: Step, options: Options) -> Kernel:
    rule = convolve if isinstance(op, ConvolutionPass) else GENERATOR.described
    return rule(op, step, options)


BACKEND.fused = fused


def _winograd(op: ConvolutionPass, step: Step) -> winograd.Problem:
    """Of the forward convolution."""
    (first, second, *_), out = step.unfused[0].inputs, step.outputs[0]
    x, weight, y = first, second, out
    if isinstance(op, Conv2dGradientOfFilterOp):
        weight, y = out, second
    elif not isinstance(op, Conv2dOp):
        x, y = out, first
    require({x.dtype, weight.dtype, y.dtype} == {FLOAT32}, NO_KERNEL)
    require(weight.shape[2:] == (3, 3) and op.groups == 1, NO_KERNEL)
    axes = op.window.resolve(x.shape, (3, 3))
    require(all(a.stride == a.dilation == 1 and max(a.low, a.high) <= 2 for a in axes), NO_KERNEL)
    sizes = *x.shape[2:], x.shape[1], *y.shape[2:], y.shape[1], *(axis.low for axis in axes)
    return winograd.Problem(x.shape[0], *sizes)


@BACKEND.rule(ConvolutionPass)
def convolve(op: Any, step: Step, options: Options) -> Kernel:
    require(options.optimize, NO_KERNEL)
    problem, images = _winograd(op, step), channels_last(4)
    if isinstance(op, Conv2dGradientOfFilterOp):
        require(problem.pays(options.threads, gradient=True), NO_KERNEL)
        return _kernel(winograd.FilterGradient(problem, options.threads), {0: images, 1: images})
    for_data = not isinstance(op, Conv2dOp)
    problem = problem.transposed() if for_data else problem
    require(problem.pays(options.threads), NO_KERNEL)
    composer = epilogue(step, images, images, RESULT)
    program, task = composer.program()
    if (finish := Epilogue.of(program, task)) is None:
        return GENERATOR.after(convolve, step, options)
    weights = winograd.TransformedFilter(problem.channels, problem.filters, for_data)
    layouts = {**composer.layouts_of(step.inputs), 1: Opaque("winograd", weights.nbytes, weights)}
    kernel = _kernel(winograd.Convolve(problem, options.threads, finish), layouts)
    kernel.output_layouts = {0: images}
    if problem.filters % problem.lanes == 0:  # or the last vector of a pixel is written twice
        # The source is read around each pixel too.
        kernel.overwrites = {0: [i for i in overwrites(step, program, task)[0] if i > 1]}
    return kernel


def _kernel(own: Any, input_layouts: dict[int, Layout]) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        call: Call = own.bind([*inputs, *outputs], scratch)
        return call

    return Kernel(bind, own.implementation, input_layouts, scratch_bytes=own.scratch_bytes)


@BACKEND.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Kernel:
    (x,), (out,) = step.inputs, step.outputs
    if isinstance(out.layout, Opaque):
        packed = out.layout.details
        if not isinstance(packed, winograd.TransformedFilter):
            raise Declined(NO_KERNEL)
        return Kernel(lambda i, o, _: packed.bind(i[0], o[0], options.threads), out.layout.name)
    # oneDNN transposes in blocks, and knows its own formats.
    has_onednn = "onednn" in options.backends and registry.is_loaded("onednn")
    require(not isinstance(x.layout, Opaque) and not (has_onednn and x.dtype == FLOAT32), NO_KERNEL)
    return GENERATOR.copy(op, step, options)
