"""The convolutions that our own kernels run faster than oneDNN's, and copies between layouts."""

from collections.abc import Sequence
from typing import Any

from cpu_links.jit.convolution import (
    direct,
    direct_gradient,
    panels,
    patches,
    winograd,
    winograd_gradient,
)
from cpu_links.jit.convolution.records import RESULT, Epilogue
from hetu_bn.backends import registry
from hetu_bn.backends.base import NO_KERNEL, Declined, require
from hetu_bn.backends.compose import epilogue
from hetu_bn.backends.memo import once
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT32
from hetu_bn.graph.node import Op
from hetu_bn.ir import Kernel, Layout, Opaque, Options, Step
from hetu_bn.ops.convolution import Conv2dGradientOfFilterOp, Conv2dOp, ConvolutionPass
from hetu_bn.ops.planned import ReorderOp
from hetu_bn.ops.window import Axis, channels_last


def fused(op: Op, step: Step, options: Options) -> Kernel:
    rule = convolve if isinstance(op, ConvolutionPass) else GENERATOR.described
    return rule(op, step, options)


BACKEND.fused = fused


def _problems(
    op: ConvolutionPass, step: Step, options: Options
) -> tuple[direct.Problem, winograd.Problem | None]:
    """The pass as a direct convolution and, where that is faster, as Winograd's."""
    (first, second, *_), out = step.unfused[0].inputs, step.outputs[0]
    x, weight, y = first, second, out
    if gradient := isinstance(op, Conv2dGradientOfFilterOp):
        weight, y = out, second
    elif not isinstance(op, Conv2dOp):
        x, y = out, first
    for_data = not gradient and not isinstance(op, Conv2dOp)
    (batch, channels, *_), filters = x.shape, y.shape[1]
    depthwise = op.groups == channels == filters > 1
    require(options.optimize and (op.groups == 1 or depthwise), NO_KERNEL)
    require({x.dtype, weight.dtype, y.dtype} == {FLOAT32} and 0 not in (x.size, y.size), NO_KERNEL)
    axes = op.window.resolve(x.shape, weight.shape[2:])
    problem = direct.Problem(batch, tuple(map(_axis, axes)), channels, filters, depthwise)
    problem = problem.transposed() if for_data else problem
    kernel, is_line = weight.shape[2:], len(axes) == 1
    fits = all(a.stride == a.dilation == 1 and a.low < a.kernel > a.high >= 0 for a in axes)
    if (kernel == (3, 3) or is_line) and fits and not depthwise:
        rows, columns = [Axis(1, 1, 1, 1, 0, 0), *axes][-2:]
        sizes = rows.size, columns.size, channels, rows.output, columns.output, filters
        tiled = winograd.Problem(batch, *sizes, rows.low, columns.low, kernel)
        tiled = tiled.transposed() if for_data else tiled
        if tiled.pays(options.threads, gradient):
            return problem, tiled
    return problem, None


def _axis(axis: Axis) -> patches.Axis:
    taps = ((tap, range(axis.size)[at], range(axis.output)[to]) for tap, to, at in axis.taps())
    return patches.Axis(axis.size, axis.output, axis.kernel, tuple(taps))


@BACKEND.rule(ConvolutionPass)
def convolve(op: Op, step: Step, options: Options) -> Kernel:
    return once(_convolve, step, options) or GENERATOR.after(convolve, step, options)


def _convolve(step: Step, options: Options) -> Kernel | None:
    """None if the epilogue has to be a pass of its own."""
    op = step.op
    assert isinstance(op, ConvolutionPass)
    (problem, tiled), threads = _problems(op, step, options), options.threads
    images = channels_last(len(step.outputs[0].shape))
    if isinstance(op, Conv2dGradientOfFilterOp):
        plain = direct_gradient.FilterGradient(problem, threads)
        fastest = winograd_gradient.FilterGradient(tiled, threads, plain) if tiled else plain
        return _kernel(fastest, {0: images, 1: images})
    made = epilogue(step, images, images, RESULT)
    if (finish := Epilogue.of(made.program, made.task)) is None:
        return None
    own = (
        winograd.Convolve(tiled, threads, finish)
        if tiled
        else direct.Convolve(problem, threads, finish)
    )
    weights = (tiled or problem).filter(for_data=not isinstance(op, Conv2dOp))
    packed = Opaque(own.implementation, weights.nbytes, weights)
    kernel = _kernel(own, {**made.input_layouts, 1: packed})
    kernel.output_layouts = {0: images}
    if own.writes_once:
        # The source is read around each pixel too.
        kernel.overwrites = {0: [i for i in made.overwrites[0] if i > 1]}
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
        if not isinstance(packed, winograd.TransformedFilter | panels.PackedFilter):
            raise Declined(NO_KERNEL)
        return Kernel(lambda i, o, _: packed.bind(i[0], o[0], options.threads), out.layout.name)
    # oneDNN knows its own formats, and transposes in blocks as long as its offsets fit in 32 bits.
    has_onednn = "onednn" in options.backends and registry.is_loaded("onednn")
    is_onednns = has_onednn and x.dtype == FLOAT32 and x.nbytes < 2**31
    require(not isinstance(x.layout, Opaque) and not is_onednns, NO_KERNEL)
    return GENERATOR.copy(op, step, options)
