"""Convolution in float32."""

from cpu_links.jit.convolution.direct import convolve as direct
from cpu_links.jit.convolution.direct import gradient as direct_gradient
from cpu_links.jit.convolution.winograd import convolve as winograd
from cpu_links.jit.convolution.winograd import gradient as winograd_gradient
from cpu_links.jit.convolution.winograd.blocks import pays
from cpu_links.jit.epilogue import RESULT, Epilogue
from hetu_bn.backends.base import require
from hetu_bn.backends.numba.common import BACKEND, GENERATOR, offer
from hetu_bn.backends.shared.compose import epilogue
from hetu_bn.backends.shared.convolution import convolution_of
from hetu_bn.backends.shared.memo import once
from hetu_bn.backends.steps import NO_KERNEL, Offer, Opaque, Options, Step, plain
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.graph.node import Op
from hetu_bn.ops.nn.convolution import ConvolutionPass
from hetu_bn.ops.nn.window import channels_last


@BACKEND.rule(ConvolutionPass)
def convolve(op: Op, step: Step, options: Options) -> Offer:
    return once(_convolve, step, options) or GENERATOR.after(convolve, step, options)


def _convolve(step: Step, options: Options) -> Offer | None:
    """None if the epilogue has to be a pass of its own."""
    problem, threads = convolution_of(step), options.threads
    tensors = *step.unfused[0].inputs[:2], step.outputs[0]
    require(options.optimize, NO_KERNEL)
    require(all(tensor.dtype == FLOAT32 and tensor.size for tensor in tensors), NO_KERNEL)
    images, is_tiled = channels_last(len(problem.x_shape)), pays(problem)
    if problem.direction == "filter":
        kind = (winograd_gradient if is_tiled else direct_gradient).FilterGradient
        return offer(kind(problem, threads), {0: images, 1: images}, plain(problem.x_shape))
    made = epilogue(step, images, {0: images}, RESULT)
    if (finish := Epilogue.of(made.program, made.task, 1)) is None:
        return None
    own = (winograd.Convolve if is_tiled else direct.Convolve)(problem, threads, finish)
    packed = Opaque(own.implementation, own.filter.nbytes, own.filter)
    return offer(own, {**made.input_layouts, 1: packed}, images, made.overwrites[0])
