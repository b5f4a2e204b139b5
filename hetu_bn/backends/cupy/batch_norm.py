"""Batch norm on our own kernels: every rank, layout, type and fusion."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_links.cuda import chain, nothing
from gpu_links.kernels import batch_norm as kernels
from gpu_links.kernels.batch_norm import Tiling
from hetu_bn.backends.base import require
from hetu_bn.backends.channels import alike_layouts, around_axes, full_size_inputs
from hetu_bn.backends.cupy.common import BACKEND, plain_inputs
from hetu_bn.devices import Call, open_device
from hetu_bn.dtypes import FLOAT32, FLOAT64, FLOATS
from hetu_bn.ir import Kernel, Options, Step, Value
from hetu_bn.ops.batch_norm.inplace import CheckInvertibleOp
from hetu_bn.ops.batch_norm.nodes import (
    BatchNormDoubleGradientOp,
    BatchNormGradientOp,
    BatchNormOp,
    BatchNormPass,
)
from hetu_bn.ops.batch_norm.running import RunningStatisticsOp
from hetu_bn.ops.reduction import ReduceSumOp


def tiling_of(x: Value, axes: Sequence[int]) -> Tiling:
    require(x.dtype in FLOATS, f"{x.dtype} is not supported")
    return kernels.tile(*around_axes(x, axes), x.dtype.name)


def _kernel(
    op: BatchNormPass,
    step: Step,
    bind_pass: Callable[..., Call],
    outputs: Mapping[str, Sequence[str]],
    **settings: Any,
) -> Kernel:
    """`outputs` names each output in order, with the roles whose memory it may take."""
    x, positions = step.inputs[0], full_size_inputs(op)
    for index, value in enumerate(step.inputs):
        allowed = [x.dtype] if index in positions.values() else [FLOAT32, FLOAT64]
        require(value.dtype in allowed, f"{op.roles[index]} is {value.dtype} and x is {x.dtype}")
    tiling = tiling_of(x, [op.settings.axis % len(x.shape)])

    def bind(inputs: Sequence[Any], results: Sequence[Any], scratch: Any) -> Call:
        arrays = {{"sums": "given_sums"}.get(k, k): v for k, v in op.by_role(inputs).items()}
        if isinstance(op, BatchNormOp) and "stats" in arrays:
            arrays.update(zip(("mean", "var", "count"), arrays["stats"], strict=True))
        arrays.update(zip(outputs, results, strict=True))
        return bind_pass(tiling, arrays, scratch, op.settings.eps, **settings)

    overwrites = {
        index: [positions[role] for role in roles if role in positions]
        for index, roles in enumerate(outputs.values())
    }
    layouts = alike_layouts(op, step, x.order)
    implementation = "planes" if tiling.planes else "columns"
    return Kernel(bind, implementation, *layouts, tiling.scratch_bytes, overwrites)


@BACKEND.rule(BatchNormOp)
def forward(op: BatchNormOp, step: Step, options: Options) -> Kernel:
    measures = bool(op.settings.training) and "stats" not in op.roles
    outputs = {"y": ("x", "residual"), "stats": ()}
    return _kernel(op, step, kernels.normalize, outputs, measures=measures, slope=op.slope)


@BACKEND.rule(BatchNormGradientOp)
def backward(op: BatchNormGradientOp, step: Step, options: Options) -> Kernel:
    # The first pass writes `gated`, and the second still reads x.
    gated = ("dy2", "y", "dy")
    outputs = {"dx": ("dy", "dy2", "x", "y"), "dscale": (), "dbias": (), "gated": gated, "sums": ()}
    settings = {"training": bool(op.settings.training), "slope": op.slope, "inverted": op.inverted}
    return _kernel(op, step, kernels.gradient, outputs, **settings)


@BACKEND.rule(BatchNormDoubleGradientOp)
def double_backward(op: BatchNormDoubleGradientOp, step: Step, options: Options) -> Kernel:
    donors = ("ddx", "dy", "x")
    outputs = {"grad_x": donors, "grad_scale": (), "grad_dy": donors, "sums": ()}
    return _kernel(op, step, kernels.double_gradient, outputs, training=bool(op.settings.training))


@BACKEND.rule(RunningStatisticsOp)
def running(op: RunningStatisticsOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        arrays = inputs[:-1], outputs[:-1], inputs[-1], outputs[-1]
        return kernels.update_running(*arrays, op.momentum, op.unbiased)

    return Kernel(bind, input_layouts=plain_inputs(step))


@BACKEND.rule(CheckInvertibleOp)
def check_invertible(op: CheckInvertibleOp, step: Step, options: Options) -> Kernel:
    """The host judges a copy of the parameters, once the rest of the run is under way."""
    judge = functools.partial(op.evaluate_all, [])

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        device = open_device(step.device)
        check = functools.partial(device.check, inputs, judge) if inputs else nothing
        # Among ranks a run may start again only before its first collective.
        return check if options.ranks == 1 else chain([check, device.finish_checks])

    return Kernel(bind, "checked on the host", plain_inputs(step))


@BACKEND.rule(ReduceSumOp)
def long_sums(op: ReduceSumOp, step: Step, options: Options) -> Kernel:
    """A few long sums, such as a bias's gradient, where CuPy would leave most of a chip idle."""
    x, out = step.inputs[0], step.outputs[0]
    require(x.size and x.size >= 1024 * out.size, "the sums are short")
    reduced = op.reduced_axes(len(x.shape))
    tiling = tiling_of(x, [axis for axis in range(len(x.shape)) if axis not in reduced])
    vector_bytes = 8 * out.size

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        sums = scratch[:vector_bytes].view(np.float64)
        arrays = {"x": inputs[0], "dy": inputs[0], "dbias": sums}
        add_up = kernels.gradient(tiling, arrays, scratch[vector_bytes:], 0.0, training=False)
        count, result = op.count(x.shape) if op.mean else 1, outputs[0].reshape(-1)

        def finish() -> None:
            result[...] = sums / count

        return chain([add_up, finish])

    return Kernel(bind, "channel sums", scratch_bytes=vector_bytes + tiling.scratch_bytes)
