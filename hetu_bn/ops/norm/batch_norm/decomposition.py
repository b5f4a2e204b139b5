"""Batch norm and its derivatives in simpler ops, in float64: the source of every higher order.

Inputs come by role. Each function returns its op's outputs, in order.
"""

from collections.abc import Mapping

from hetu_bn.core.dtypes import FLOAT64
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import ModeSwitchOp, cast_op, oneslike_op, zeroslike_op
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.reduction import SumToOp, broadcastto_op
from hetu_bn.ops.math.unary import clamp_op, rsqrt_op
from hetu_bn.ops.norm import blocks
from hetu_bn.ops.norm.batch_norm.settings import Settings
from hetu_bn.ops.shape.reshaping import AlongAxisOp, array_reshape_op
from hetu_bn.ops.shape.slicing import concatenate_op
from hetu_bn.ops.state.collective import all_reduce_op


def forward(settings: Settings, given: Mapping[str, Op]) -> list[Op | None]:
    """y, and the rows of mean, variance and count."""
    x = cast_op(given["x"], FLOAT64)

    def per_channel(role: str) -> Op:
        return AlongAxisOp(cast_op(given[role], FLOAT64), x, axis=settings.axis)

    running_mean, running_var = per_channel("mean"), per_channel("var")

    def masked(values: Op) -> Op:
        return where_op(given["mask"], values, zeroslike_op(x)) if "mask" in given else values

    def total(values: Op) -> Op:
        own = SumToOp(values, running_mean)
        return all_reduce_op(own) if settings.sync and settings.training is not False else own

    count = total(masked(oneslike_op(x)))
    share = 1 / clamp_op(count, min=1)

    def moments(x: Op) -> tuple[Op, Op]:
        if settings.virtual_batch_size:
            return blocks.differentiable_statistics(x, settings.blocks)
        mean = total(masked(x)) * share
        deviation = masked(x - mean)
        return mean, total(deviation * deviation) * share

    if isinstance(unit := blocks.unit_for(given["x"], moments), Op):
        unit = ModeSwitchOp(unit, oneslike_op(unit), training=settings.training)
    batch_mean, batch_var = moments(scaled := x * unit)
    if settings.virtual_batch_size:
        running_mean, running_var = (
            broadcastto_op(v, batch_mean) for v in (running_mean, running_var)
        )
    mean: Op = ModeSwitchOp(batch_mean, running_mean, training=settings.training)
    var: Op = ModeSwitchOp(batch_var, running_var, training=settings.training)
    y = (scaled - mean) * rsqrt_op(var + settings.eps * unit * unit)
    mean, var = mean * (1 / unit), var * (1 / unit) * (1 / unit)
    if "scale" in given:
        y = y * per_channel("scale")
    if "bias" in given:
        y = y + per_channel("bias")
    if settings.virtual_batch_size:
        mean, var = mean.mean(0), var.mean(0)
    return [y, concatenate_op([array_reshape_op(row, (1, -1)) for row in (mean, var, count)])]


def _flat(node: Op | None) -> Op | None:
    return None if node is None else array_reshape_op(node, (-1,))


def backward(settings: Settings, given: Mapping[str, Op]) -> list[Op | None]:
    """The gradients of x, scale and bias."""

    def y(inputs: list[Op]) -> list[Op | None]:
        return forward(settings, {**given, "x": inputs[0], "scale": inputs[1], "bias": inputs[2]})

    scale = given["scale"] if "scale" in given else oneslike_op(given["mean"])
    inputs = [given["x"], scale, zeroslike_op(scale)]
    dx, dscale, dbias = pull_back_through(y, inputs, [given["dy"]], [True] * 3)
    return [dx, _flat(dscale), _flat(dbias)]


def double_backward(settings: Settings, given: Mapping[str, Op]) -> list[Op | None]:
    """The gradients of x, scale and dy, from those of `backward`'s outputs."""

    def first_order(inputs: list[Op]) -> list[Op | None]:
        return backward(settings, {**given, "x": inputs[0], "scale": inputs[1], "dy": inputs[2]})

    scale = given["scale"] if "scale" in given else oneslike_op(given["mean"])
    inputs = [given["x"], scale, given["dy"]]
    seeds = [given.get(role) for role in ("ddx", "ddscale", "ddbias")]
    grad_x, grad_scale, grad_dy = pull_back_through(first_order, inputs, seeds, [True] * 3)
    return [grad_x, _flat(grad_scale), grad_dy]
