"""Batch norm with its fusions, and the sums that its kernels can take."""

from collections.abc import Sequence
from typing import Any

from cpu_links.jit.batch_norm import bindings
from cpu_links.jit.batch_norm.tiling import Tiling, tile
from cpu_links.jit.simd import ELEMENTS
from hetu_bn.backends.base import require
from hetu_bn.backends.channels import alike_layouts, around_axes, full_size_inputs
from hetu_bn.backends.numba.common import BACKEND
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT32, FLOAT64
from hetu_bn.ir import Kernel, Options, Step, Value
from hetu_bn.ops.batch_norm.nodes import (
    BatchNormDoubleGradientOp,
    BatchNormGradientOp,
    BatchNormOp,
    BatchNormPass,
)
from hetu_bn.ops.batch_norm.running import RunningStatisticsOp
from hetu_bn.ops.reduction import ReduceSumOp


def _tiling(x: Value, axes: Sequence[int], options: Options) -> Tiling:
    require(x.dtype.name in ELEMENTS, f"{x.dtype} is not supported on this CPU")
    outer, channels, inner = around_axes(x, axes)
    require(channels, "there are no channels")
    return tile(outer, channels, inner, x.dtype.itemsize, options.threads)


def _channel_tiling(op: BatchNormPass, step: Step, options: Options) -> Tiling:
    x = step.inputs[0]
    return _tiling(x, [op.settings.axis % len(x.shape)], options)


def _sweep_kernel(
    op: BatchNormPass,
    step: Step,
    sweep: bindings.Sweep,
    output_names: Sequence[str],
    overwrites: dict[int, Sequence[str]],
) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        arrays = op.by_role(inputs)
        if "sums" in arrays:
            arrays["given_sums"] = arrays.pop("sums")
        if isinstance(op, BatchNormOp) and "stats" in arrays:
            arrays["mean"], arrays["var"], arrays["count"] = arrays.pop("stats")
        return sweep.bind({**arrays, **dict(zip(output_names, outputs, strict=True))}, scratch)

    positions = full_size_inputs(op)
    movers = enumerate(map(sweep.mover, (*op.roles, *output_names)))
    return Kernel(
        bind,
        "planes" if sweep.tiling.planes else "columns",
        *alike_layouts(op, step, step.inputs[0].order),
        scratch_bytes=sweep.tiling.scratch_bytes,
        movers={position: mover for position, mover in movers if mover},
        overwrites={
            index: [positions[role] for role in roles if role in positions]
            for index, roles in overwrites.items()
        },
    )


@BACKEND.rule(BatchNormOp)
def batch_norm(op: BatchNormOp, step: Step, options: Options) -> Kernel:
    tiling, element = _channel_tiling(op, step, options), step.inputs[0].dtype.name
    measures = bool(op.settings.training) and "stats" not in op.roles
    sweep = bindings.normalize(tiling, element, op.eps, measures, step.needed[0], op.slope)
    return _sweep_kernel(op, step, sweep, ("y", "stats"), {0: ("x", "residual")})


@BACKEND.rule(BatchNormGradientOp)
def batch_norm_gradient(op: BatchNormGradientOp, step: Step, options: Options) -> Kernel:
    tiling, element = _channel_tiling(op, step, options), step.inputs[0].dtype.name
    training = bool(op.settings.training)
    reduces = any(step.needed[1:]) or (training and "sums" not in op.roles)
    sweep = bindings.gradient(
        tiling, element, op.settings.eps, training, reduces, step.needed[0], op.slope, op.inverted
    )
    # The first pass writes `gated`, and the second still reads x.
    overwrites: dict[int, Sequence[str]] = {0: ("dy", "dy2", "x", "y"), 3: ("dy2", "y", "dy")}
    return _sweep_kernel(op, step, sweep, ("dx", "dscale", "dbias", "gated", "sums"), overwrites)


@BACKEND.rule(BatchNormDoubleGradientOp)
def batch_norm_double_gradient(
    op: BatchNormDoubleGradientOp, step: Step, options: Options
) -> Kernel:
    tiling, element = _channel_tiling(op, step, options), step.inputs[0].dtype.name
    training = bool(op.settings.training)
    grad_x, grad_scale, grad_dy, sums = step.needed
    reduces = grad_scale or sums or (training and "sums" not in op.roles)
    sweep = bindings.double_gradient(
        tiling, element, op.settings.eps, training, reduces, grad_x or grad_dy
    )
    overwrites: dict[int, Sequence[str]] = dict.fromkeys((0, 2), ("ddx", "dy", "x"))
    return _sweep_kernel(op, step, sweep, ("grad_x", "grad_scale", "grad_dy", "sums"), overwrites)


@BACKEND.rule(RunningStatisticsOp)
def running_statistics(op: RunningStatisticsOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        *old, stats = inputs
        *new, skipped = outputs
        return bindings.update_running(old, new, stats, skipped, op.momentum, op.unbiased)

    return Kernel(bind)


@BACKEND.rule(ReduceSumOp)
def channel_sums(op: ReduceSumOp, step: Step, options: Options) -> Kernel:
    """Any sum that keeps neighbouring axes is what batch norm calls dbias."""
    x, out = step.inputs[0], step.outputs[0]
    require(x.dtype in (FLOAT32, FLOAT64) and x.size, f"{x.dtype} of shape {x.shape}")
    reduced = op.reduced_axes(len(x.shape))
    tiling = _tiling(x, [axis for axis in range(len(x.shape)) if axis not in reduced], options)
    require(x.size >= 16 * out.size, "too few values in each sum")
    sweep = bindings.channel_sums(tiling, x.dtype.name, op.count(x.shape) if op.mean else 1)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return sweep.bind({"x": inputs[0], "dy": inputs[0], "dbias": outputs[0]}, scratch)

    return Kernel(bind, "channel sums", scratch_bytes=tiling.scratch_bytes)
