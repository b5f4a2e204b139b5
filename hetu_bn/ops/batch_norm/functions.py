"""The public batch norm functions, and the checks on their arguments."""

import dataclasses
import math
import sys

from hetu_bn.dtypes import FLOAT32, FLOAT64, FLOATS, DType, widened
from hetu_bn.graph.builtin import present
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import is_known
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.arguments import bad_argument, number
from hetu_bn.ops.basic import cast_op
from hetu_bn.ops.batch_norm import nodes, running
from hetu_bn.ops.batch_norm.settings import FORMATS, Settings
from hetu_bn.placement import Ctx, context, get_current_context


def _node(name: str, value: object) -> Op:
    if not isinstance(value, Op) or not value.dtypes:
        raise bad_argument(name, "a node with a value", value, wrong_type=True)
    return value


def _as_type(node: Op, dtype: DType) -> Op:
    return node if node.dtype == dtype else cast_op(node, dtype)


def _parameter(name: str, value: object) -> Op | None:
    if value is None:
        return None
    node = _node(name, value)
    return _as_type(node, widened(node.dtype))


def _eps(eps: float) -> float:
    return number("eps", eps, 0, sys.float_info.max)


def _running(name: str, value: object) -> VariableOp | None:
    if value is None or (isinstance(value, VariableOp) and value.dtype in (FLOAT32, FLOAT64)):
        return value
    raise bad_argument(name, "a float32 or float64 variable with a value", value, wrong_type=True)


def _channel_count(*per_channel: Op | None) -> int | None:
    for node in per_channel:
        if node is not None and node.static_shapes and is_known(node.static_shapes[0]):
            return math.prod(node.static_shapes[0])
    return None


def batch_normalization_op(
    node_in: Op,
    bn_scale: Op | None,
    bn_bias: Op | None,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    ctx: Ctx = None,
    *,
    data_format: str = "NCHW",
    training: bool | None = None,
    running_mean: Op | None = None,
    running_var: Op | None = None,
    unbiased_running_var: bool = True,
    inplace: bool = False,
    mask: Op | None = None,
    sync: bool = False,
    name: str | None = None,
) -> nodes.BatchNormOp:
    """Batch norm over every axis but the channels. docs/batch-norm.md explains each argument."""
    x = _node("node_in", node_in)
    if x.dtype not in FLOATS:
        raise bad_argument("node_in", "of a floating-point type", x.dtype, wrong_type=True)
    if not isinstance(data_format, str) or data_format.upper() not in FORMATS:
        raise bad_argument("data_format", f"one of {', '.join(FORMATS)}", data_format)
    if training not in (None, True, False):
        raise bad_argument("training", "None, True or False", training)
    mode = None if training is None else bool(training)
    settings = Settings(data_format.upper(), _eps(eps), mode, bool(sync))
    weight = None if momentum is None else number("momentum", momentum, 0, 1)
    mean, var = _running("running_mean", running_mean), _running("running_var", running_var)
    if mean is not None and mean is var:
        raise bad_argument("running_var", "another variable than running_mean", var)

    with context(ctx or get_current_context()):
        scale, bias = _parameter("bn_scale", bn_scale), _parameter("bn_bias", bn_bias)
        channels = _channel_count(scale, bias, mean, var)

        def fresh(suffix: str, start: float) -> VariableOp:
            label = f"{name or 'batchnorm'}_running_{suffix}"
            return running.statistic(
                x, settings.axis, channels, start, name=label, element_type=widened(x.dtype)
            )

        mean = fresh("mean", 0) if mean is None else mean
        var = fresh("var", 1) if var is None else var
        given = present(x=x, scale=scale, bias=bias, mean=mean, var=var)
        if weight is None:
            given["mean_batches"] = running.batch_counter(mean, x, settings.axis)
            given["var_batches"] = running.batch_counter(var, x, settings.axis)
        if mask is not None:
            given["mask"] = nodes.BatchNormMaskOp(_node("mask", mask), x)
        return nodes.BatchNormOp(
            given,
            name=name,
            settings=settings,
            momentum=weight,
            unbiased_running_var=bool(unbiased_running_var),
            inplace=bool(inplace),
            state_inputs=tuple(i for i, role in enumerate(given) if role in ("mean", "var")),
        )


def batch_normalization_gradient_op(
    out_gradient: Op,
    in_node: Op,
    bn_scale: Op | None,
    forward_node: Op,
    eps: float,
    ctx: Ctx = None,
) -> nodes.BatchNormGradientOp:
    """One kernel for all three gradients; the three functions below pick one each."""
    if not isinstance(forward_node, nodes.BatchNormOp):
        raise bad_argument("forward_node", "a BatchNormOp", forward_node, wrong_type=True)
    settings = dataclasses.replace(forward_node.settings, eps=_eps(eps))
    with context(ctx or get_current_context()):
        dy = _as_type(_node("out_gradient", out_gradient), forward_node.dtype)
        x = _as_type(_node("in_node", in_node), forward_node.dtype)
        return nodes.gradient_node(forward_node, dy, x, _parameter("bn_scale", bn_scale), settings)


def _fused(bn_gradient: Op) -> Op:
    if not isinstance(bn_gradient, nodes.BatchNormGradientOp):
        raise bad_argument("bn_gradient", "a BatchNormGradientOp", bn_gradient, wrong_type=True)
    return bn_gradient


def batch_normalization_gradient_of_data_op(bn_gradient: Op, in_arr: Op, ctx: Ctx = None) -> Op:
    return nodes.BatchNormGradientOfDataOp(_fused(bn_gradient), in_arr, ctx=ctx)


def batch_normalization_gradient_of_scale_op(bn_gradient: Op, in_scale: Op, ctx: Ctx = None) -> Op:
    return nodes.BatchNormGradientOfScaleOp(_fused(bn_gradient), in_scale, ctx=ctx)


def batch_normalization_gradient_of_bias_op(bn_gradient: Op, in_bias: Op, ctx: Ctx = None) -> Op:
    return nodes.BatchNormGradientOfBiasOp(_fused(bn_gradient), in_bias, ctx=ctx)
