"""The convolutions that our own kernels run faster than oneDNN's, and copies between layouts."""

from collections.abc import Sequence
from typing import Any

from cpu_links.jit.convolution.direct import convolve as direct
from cpu_links.jit.convolution.direct import gradient as direct_gradient
from cpu_links.jit.convolution.direct.panels import PackedFilter
from cpu_links.jit.convolution.epilogue import RESULT, Epilogue
from cpu_links.jit.convolution.winograd import convolve as winograd
from cpu_links.jit.convolution.winograd import gradient as winograd_gradient
from hetu_bn.backends import registry
from hetu_bn.backends.base import Declined, require
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.backends.shared.compose import epilogue
from hetu_bn.backends.shared.convolution import convolution_of
from hetu_bn.backends.shared.memo import once
from hetu_bn.backends.steps import NO_KERNEL, Layout, Offer, Opaque, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import ReorderOp
from hetu_bn.ops.nn.convolution import ConvolutionPass
from hetu_bn.ops.nn.window import channels_last


def fused(op: Op, step: Step, options: Options) -> Offer:
    rule = convolve if isinstance(op, ConvolutionPass) else GENERATOR.described
    return rule(op, step, options)


BACKEND.fused = fused


@BACKEND.rule(ConvolutionPass)
def convolve(op: Op, step: Step, options: Options) -> Offer:
    return once(_convolve, step, options) or GENERATOR.after(convolve, step, options)


def _convolve(step: Step, options: Options) -> Offer | None:
    """None if the epilogue has to be a pass of its own."""
    problem, threads = convolution_of(step), options.threads
    tensors = *step.unfused[0].inputs[:2], step.outputs[0]
    require(options.optimize and (problem.groups == 1 or problem.is_depthwise), NO_KERNEL)
    require(all(tensor.dtype == FLOAT32 and tensor.size for tensor in tensors), NO_KERNEL)
    images, is_tiled = channels_last(len(problem.x_shape)), winograd.pays(problem, threads)
    if problem.direction == "filter":
        plain = direct_gradient.FilterGradient(problem, threads)
        fastest = winograd_gradient.FilterGradient(problem, threads, plain) if is_tiled else plain
        return _kernel(fastest, {0: images, 1: images})
    made = epilogue(step, images, images, RESULT)
    if (finish := Epilogue.of(made.program, made.task)) is None:
        return None
    own = (winograd.Convolve if is_tiled else direct.Convolve)(problem, threads, finish)
    packed = Opaque(own.implementation, own.filter.nbytes, own.filter)
    kernel = _kernel(own, {**made.input_layouts, 1: packed})
    kernel.output_layouts = {0: images}
    if own.writes_once:
        # Never the first two: later windows still read the image and the filter.
        kernel.overwrites = {0: [i for i in made.overwrites[0] if i > 1]}
    return kernel


def _kernel(own: Any, input_layouts: dict[int, Layout]) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        call: Call = own.bind([*inputs, *outputs], scratch)
        return call

    return Offer(bind, own.implementation, input_layouts, scratch_bytes=own.scratch_bytes)


@BACKEND.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Offer:
    (x,), (out,) = step.inputs, step.outputs
    if isinstance(out.layout, Opaque):
        packed = out.layout.details
        if not isinstance(packed, winograd.TransformedFilter | PackedFilter):
            raise Declined(NO_KERNEL)
        return Offer(lambda i, o, _: packed.bind(i[0], o[0], options.threads), out.layout.name)
    # oneDNN knows its own formats, and transposes in blocks as long as its offsets fit in 32 bits.
    has_onednn = "onednn" in options.backends and registry.is_loaded("onednn")
    is_onednns = has_onednn and x.dtype == FLOAT32 and x.nbytes < 2**31
    require(not isinstance(x.layout, Opaque) and not is_onednns, NO_KERNEL)
    return GENERATOR.copy(op, step, options)
