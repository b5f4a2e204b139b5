"""Normalizations that are written in simpler ops."""

from collections.abc import Sequence

from hetu_bn.dtypes import FLOAT64, floating, promote, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.ops.arguments import number
from hetu_bn.ops.basic import cast_op
from hetu_bn.ops.reduction import reduce_mean_op
from hetu_bn.ops.unary import rsqrt_op
from hetu_bn.placement import Ctx, context, get_current_context


def _standardized(x: Op, axes: Sequence[int], eps: float) -> Op:
    x = cast_op(x, widened(x.dtype))
    centered = x - reduce_mean_op(x, axes, keepdims=True)
    variance = reduce_mean_op(centered * centered, axes, keepdims=True)
    return centered * rsqrt_op(variance + number("eps", eps, low=0))


def layer_normalization_op(
    node_in: Op, ln_scale: Op, ln_bias: Op, eps: float = 0.01, ctx: Ctx = None
) -> Op:
    as_nodes([node_in, ln_scale, ln_bias], "the first three arguments")
    with context(ctx or get_current_context()):
        y = _standardized(node_in, [-1], eps) * ln_scale + ln_bias
        return cast_op(y, floating(node_in.dtype))


def instance_normalization2d_op(node_in: Op, eps: float = 0.01, ctx: Ctx = None) -> Op:
    as_nodes(node_in, "node_in")
    with context(ctx or get_current_context()):
        return cast_op(_standardized(node_in, [2, 3], eps), floating(node_in.dtype))


def batch_norm_with_stats_op(
    x: Op,
    mean: Op,
    variance: Op,
    offset: Op | None = None,
    scale: Op | None = None,
    eps: float = 1e-5,
    ctx: Ctx = None,
) -> Op:
    """(x - mean) / sqrt(variance + eps) * scale + offset, under NumPy broadcasting."""
    optional = [node for node in (offset, scale) if node is not None]
    nodes = as_nodes([x, mean, variance, *optional], "x, mean, variance, offset and scale")
    wide = widened(promote(node.dtype for node in nodes))
    with context(ctx or get_current_context()):
        gain = rsqrt_op(cast_op(variance, FLOAT64) + number("eps", eps, low=0))
        if scale is not None:
            gain = gain * scale
        # Subtracting first keeps a large mean from swamping the result.
        y = (cast_op(x, wide) - cast_op(mean, wide)) * cast_op(gain, wide)
        return cast_op(y if offset is None else y + cast_op(offset, wide), floating(x.dtype))
