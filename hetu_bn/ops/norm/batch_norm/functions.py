"""The public batch norm functions, and the checks on their arguments."""

import dataclasses
import math

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, FLOATS, widened
from hetu_bn.core.placement import Ctx, context, get_current_context
from hetu_bn.core.shapes import is_known
from hetu_bn.graph.builtin import present
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.base.arguments import amount, bad_argument, integer, number
from hetu_bn.ops.norm.batch_norm import nodes, running
from hetu_bn.ops.norm.batch_norm.settings import FORMATS, Settings
from hetu_bn.ops.shape.functions import as_type


def _node(name: str, value: object) -> Op:
    if not isinstance(value, Op) or not value.dtypes:
        raise bad_argument(name, "a node with a value", value, wrong_type=True)
    return value


def _parameter(name: str, value: object) -> Op | None:
    if value is None:
        return None
    node = _node(name, value)
    return as_type(node, widened(node.dtype))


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
    virtual_batch_size: int | None = None,
    name: str | None = None,
) -> nodes.BatchNormOp:
    """Normalizes each channel to mean 0 and variance 1, then scales and shifts it.

    A training run uses the batch's statistics, and moves the running ones towards them. An
    inference run uses the running ones. docs/batch-norm.md has the formulas and the details.

    Args:
        node_in: Floats of rank 2 to 5.
        bn_scale, bn_bias: One value for each channel, or None for 1 and 0.
        momentum: The batch's weight in the running statistics. None averages all batches equally.
        eps: Added to the variance.
        data_format: "NCHW" has the channels on axis 1 and "NHWC" on the last, in any rank.
        training: True or False fixes the mode; None follows the run.
        running_mean, running_var: Variables to use in place of new ones.
        unbiased_running_var: Whether the running variance divides by n - 1, or by n.
        inplace: Saves memory: the backward pass recovers the input from the output.
        mask: Broadcasts to the input. Elements where it is 0 are left out of the statistics.
        sync: Takes the statistics over all ranks of a data-parallel job.
        virtual_batch_size: Ghost batch norm. In training, each run of this many samples has its
            own statistics, and the running ones move once, by their average. It must divide the
            batch, and does not go with `mask` or `sync`.
        name: The node's. The running statistics are `<name>_running_mean` and `_running_var`.

    >>> y = ht.batch_normalization_op(ht.Variable("x", [[1], [3]]), None, None, eps=0)
    >>> ht.Executor([y]).run(inference=False)[0].asnumpy().ravel()
    array([-1.,  1.], dtype=float32)
    """
    x = _node("node_in", node_in)
    if x.dtype not in FLOATS:
        raise bad_argument("node_in", "of a floating-point type", x.dtype, wrong_type=True)
    if not isinstance(data_format, str) or data_format.upper() not in FORMATS:
        raise bad_argument("data_format", f"one of {', '.join(FORMATS)}", data_format)
    if training not in (None, True, False):
        raise bad_argument("training", "None, True or False", training)
    mode = None if training is None else bool(training)
    if virtual_batch_size is not None:
        virtual_batch_size = integer("virtual_batch_size", virtual_batch_size, 1)
        if sync or mask is not None:
            raise bad_argument("virtual_batch_size", "None with a mask or sync", virtual_batch_size)
    settings = Settings(
        data_format.upper(), amount("eps", eps), mode, bool(sync), virtual_batch_size
    )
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
    """Batch norm's three gradients in one node. `ht.gradients` builds it for you.

    Pick each one with `batch_normalization_gradient_of_data_op`, `..._of_scale_op` or
    `..._of_bias_op`.

    Args:
        out_gradient: The gradient of the output.
        in_node, bn_scale, eps: As given to `batch_normalization_op`.
        forward_node: Its result, whose statistics are used.
    """
    if not isinstance(forward_node, nodes.BatchNormOp):
        raise bad_argument("forward_node", "a BatchNormOp", forward_node, wrong_type=True)
    settings = dataclasses.replace(forward_node.settings, eps=amount("eps", eps))
    with context(ctx or get_current_context()):
        dy = as_type(_node("out_gradient", out_gradient), forward_node.dtype)
        x = as_type(_node("in_node", in_node), forward_node.dtype)
        return nodes.gradient_node(forward_node, dy, x, _parameter("bn_scale", bn_scale), settings)


def _fused(bn_gradient: Op) -> Op:
    if not isinstance(bn_gradient, nodes.BatchNormGradientOp):
        raise bad_argument("bn_gradient", "a BatchNormGradientOp", bn_gradient, wrong_type=True)
    return bn_gradient


def batch_normalization_gradient_of_data_op(bn_gradient: Op, in_arr: Op, ctx: Ctx = None) -> Op:
    """From a fused gradient node, the gradient of the input `in_arr`."""
    return nodes.BatchNormGradientOfDataOp(_fused(bn_gradient), in_arr, ctx=ctx)


def batch_normalization_gradient_of_scale_op(bn_gradient: Op, in_scale: Op, ctx: Ctx = None) -> Op:
    """From a fused gradient node, the gradient of the scale, in the shape of `in_scale`."""
    return nodes.BatchNormGradientOfScaleOp(_fused(bn_gradient), in_scale, ctx=ctx)


def batch_normalization_gradient_of_bias_op(bn_gradient: Op, in_bias: Op, ctx: Ctx = None) -> Op:
    """From a fused gradient node, the gradient of the bias, in the shape of `in_bias`."""
    return nodes.BatchNormGradientOfBiasOp(_fused(bn_gradient), in_bias, ctx=ctx)
