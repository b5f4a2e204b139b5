"""Convolution, and the copies to and from the filter formats that it chooses."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import address
from cpu_links.onednn import convolution, library
from cpu_links.onednn.elementwise import binary, reorder
from cpu_links.onednn.library import Algorithm, Arg
from cpu_links.onednn.memory import Desc, dense
from hetu_bn.backends import registry
from hetu_bn.backends.base import Declined, require
from hetu_bn.backends.onednn import bfloat16
from hetu_bn.backends.onednn.common import (
    BACKEND,
    described,
    kernel,
    require_multipliable,
    require_usable,
    rule,
)
from hetu_bn.backends.shared.convolution import convolution_of
from hetu_bn.backends.steps import NO_KERNEL, Layout, Offer, Opaque, Options, Order, Step, Value
from hetu_bn.core.devices import Call, Host
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.kernels.native import chain
from hetu_bn.ops.base.planned import ReorderOp
from hetu_bn.ops.math.arithmetic import AddOp
from hetu_bn.ops.math.unary import LeakyReluOp, ReluOp
from hetu_bn.ops.nn.convolution import (
    Conv2dGradientOfDataOp,
    Conv2dGradientOfFilterOp,
    Conv2dOp,
    ConvolutionPass,
    ConvTransposeOp,
)
from hetu_bn.ops.nn.window import channels_last

_NO_POST_OPS = "it has no post-ops for this epilogue"


def _images(x: Value) -> Order:
    return channels_last(len(x.shape))


def _multiplies_padding(problem: Convolution, implementation: str) -> bool:
    if "brg" in implementation:  # after release 3.2, these also fill the gaps between strides
        return library.version() >= (3, 3) and (problem.is_padded or max(problem.stride) > 1)
    return problem.is_padded and "gemm" in implementation


def _kernel(problem: Convolution, dtype: str, **post_ops: Any) -> tuple[Offer, Opaque]:
    """The kernel of this pass, and the layout that oneDNN chose for its filter."""
    require(all(a.high >= 0 for a in problem.axes), "output_padding exceeds stride and padding")
    primitive = convolution.primitive(problem, dtype, **post_ops)
    desc = primitive.desc(Arg.DIFF_WEIGHTS if problem.direction == "filter" else Arg.WEIGHTS)
    layout = Opaque("blocked", desc.nbytes, (desc, convolution.grouped_shape(problem)))
    if dtype != "float32":
        in_float32 = functools.partial(_kernel, problem, "float32", **post_ops)
        return bfloat16.convolution(problem, primitive, in_float32), layout
    result = kernel(primitive)
    if not _multiplies_padding(problem, primitive.implementation):
        return result, layout
    # Zeros of padding times inf or NaN would give NaN, where other kernels skip the padding.
    careful = kernel(convolution.primitive(problem, dtype, reference_filter=desc, **post_ops))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        fast, factor = result.bind(inputs, outputs, scratch), inputs[1].view(FLOAT32)

        def run() -> None:
            finite = np.isfinite(factor.min()) and np.isfinite(factor.max())
            (fast if finite else careful.bind(inputs, outputs, scratch))()

        return run

    scratch_bytes = max(result.scratch_bytes, careful.scratch_bytes)
    return Offer(bind, result.implementation, scratch_bytes=scratch_bytes), layout


def _post_ops(step: Step) -> tuple[Value | None, float | None]:
    """The epilogue as oneDNN's post-ops: a tensor to add, and then a ReLU's slope below zero."""
    (call, *maps), residual, slope = step.unfused, None, None
    (result,) = call.outputs
    if maps and isinstance(maps[0].op, AddOp):
        add, *maps = maps
        residual = next((value for value in add.inputs if value is not result), None)
        require(residual is not None and residual.shape == result.shape, _NO_POST_OPS)
        (result,) = add.outputs
    if maps and isinstance(maps[0].op, ReluOp | LeakyReluOp) and maps[0].inputs == [result]:
        slope, maps = maps[0].op.attributes["slope"], maps[1:]
    require(
        not maps and all(y.dtype == FLOAT32 for p in step.parts for y in p.outputs), _NO_POST_OPS
    )
    return residual, slope


def fused(op: ConvolutionPass, step: Step, options: Options) -> Offer:
    """What post-ops cannot do is one generated pass over the result."""
    require(isinstance(op, ConvolutionPass), NO_KERNEL)
    bare = forward if isinstance(op, Conv2dOp) else backward_data
    try:
        require(bare is forward, _NO_POST_OPS)
        return forward(op, step, options)
    except Declined:
        if "numba" not in options.backends or not registry.is_loaded("numba"):
            raise
    from hetu_bn.backends.numba.common import GENERATOR

    return GENERATOR.after(bare, step, options)


BACKEND.fused = fused


@rule(Conv2dOp, checks_types=True)
def forward(op: Conv2dOp, step: Step, options: Options) -> Offer:
    require_multipliable(step)
    (residual, slope), images = _post_ops(step), _images(step.outputs[0])
    post_ops = {"bias": "bias" in op.roles, "accumulate": residual is not None, "slope": slope}
    result, blocked = _kernel(convolution_of(step), step.inputs[0].dtype.name, **post_ops)
    layouts: dict[int, Layout] = {0: images, 1: blocked}
    result.input_layouts, result.output_layouts = layouts, {0: images}
    if residual is None:
        return result
    position = step.inputs.index(residual)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # The primitive adds to what its output holds, which at best is the residual's own memory.
        convolve = result.bind(inputs[: len(op.roles)], outputs, scratch)
        if address(inputs[position]) == address(outputs[0]):
            return convolve
        return chain([Host().copier(outputs[0], inputs[position]), convolve])

    layouts[position] = images
    donors = [position] if position else []  # never x, which later windows still read
    return dataclasses.replace(result, bind=bind, overwrites={0: donors})


@rule(Conv2dGradientOfDataOp, ConvTransposeOp, checks_types=True)
def backward_data(op: ConvolutionPass, step: Step, options: Options) -> Offer:
    require_multipliable(step)
    bias, out = step.inputs[2:], step.outputs[0]
    if isinstance(op, ConvTransposeOp):
        require(out.dtype == FLOAT32, "it would round to bfloat16 before adding a bias")
    result, blocked = _kernel(convolution_of(step), out.dtype.name)
    result.input_layouts, result.output_layouts = {0: _images(out), 1: blocked}, {0: _images(out)}
    if not bias:
        return result
    channels, dtype = out.shape[1], out.dtype.name
    rows = dense((out.size // channels, channels), None, dtype)
    add = binary(Algorithm.BINARY_ADD, rows, dense((1, channels), None, dtype))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        convolve = result.bind(inputs[:2], outputs, scratch)
        return chain([convolve, add.bind([outputs[0], inputs[2], outputs[0]], scratch)])

    scratch_bytes = max(result.scratch_bytes, add.scratch_bytes)
    return dataclasses.replace(result, bind=bind, scratch_bytes=scratch_bytes)


@rule(Conv2dGradientOfFilterOp, checks_types=True)
def backward_filter(op: Conv2dGradientOfFilterOp, step: Step, options: Options) -> Offer:
    require_multipliable(step)
    x, problem = step.inputs[0], convolution_of(step)
    if x.dtype != FLOAT32:
        bfloat16.require_filter_gradient(problem)
    result, blocked = _kernel(problem, x.dtype.name)
    result.input_layouts, result.output_layouts = {0: _images(x), 1: _images(x)}, {0: blocked}
    return result


def _described_like(value: Value, other: Value) -> Desc:
    if isinstance(value.layout, Opaque):
        desc: Desc = value.layout.details[0]
        return desc
    shape = other.layout.details[1] if isinstance(other.layout, Opaque) else value.shape
    if shape == value.shape:
        return described(value)
    # A grouped filter: axis 0 is two axes to oneDNN.
    order = [new for axis in value.order for new in ((axis + 1,) if axis else (0, 1))]
    return dense(shape, order, value.dtype.name)


@rule(ReorderOp, checks_types=True)
def copy(op: ReorderOp, step: Step, options: Options) -> Offer:
    source, result = step.inputs[0], step.outputs[0]
    is_filter = any(isinstance(value.layout, Opaque) for value in (source, result))
    require_usable(source, halves=is_filter)
    require(is_filter or source.nbytes < 2**31, "it copies 2 GiB or more element by element")
    return kernel(reorder(_described_like(source, result), _described_like(result, source)))
