"""Layer, instance and RMS norm, and batch norm that has no running statistics of its own."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, floating, promote, widened
from hetu_bn.core.placement import Ctx, context, get_current_context
from hetu_bn.core.shapes import Shape, axis_indices
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.kernels import normalization
from hetu_bn.kernels.ir import Expr, parameter, real_type
from hetu_bn.ops.base.arguments import number
from hetu_bn.ops.base.basic import cast_op
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.ops.math.reduction import reduce_mean_op
from hetu_bn.ops.math.unary import rsqrt_op
from hetu_bn.ops.norm.blocks import unit_for
from hetu_bn.ops.shape.functions import along, as_type, rank_of


class _NormalizationPass(DescribedOp):
    leads = reduces = True
    axes: tuple[int, ...]
    eps: float

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        axis_indices(self.axes, len(input_shapes[0]))
        return input_shapes[0]

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        return Domain(inputs[0], axis_indices(self.axes, len(inputs[0])), inputs, outputs)

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        (x, *dy), eps = inputs, parameter(self.eps)
        stats = normalization.measure(x, size)
        if not dy:
            return [normalization.normalize(x, stats, eps)]
        return normalization.gradient(x, dy[0], stats, eps)[:1]


class NormalizeOp(_NormalizationPass):
    """(x - mean) / sqrt(variance + eps), with the statistics taken over `axes`."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [NormalizeGradientOp(self.inputs[0], output_grad, **self.attributes)]


class NormalizeGradientOp(_NormalizationPass):
    """Inputs: x, dy."""

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        def mean(node: Op) -> Op:
            return reduce_mean_op(node, self.axes, keepdims=True)

        def moments(x: Op) -> tuple[Op, Op]:
            return (center := mean(x)), mean((x - center) ** 2)

        def plain(inputs: list[Op]) -> list[Op]:
            x, dy = (cast_op(node, FLOAT64) for node in inputs)
            unit = unit_for(inputs[0], moments)
            center, var = moments(x := x * unit)
            r = rsqrt_op(var + self.eps * unit * unit)
            xhat = (x - center) * r
            return [r * unit * (dy - mean(dy) - xhat * mean(dy * xhat))]

        return pull_back_through(plain, self.inputs, grads, wanted)


def _affine(y: Op, scale: Op | None, bias: Op | None) -> Op:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def layer_norm(x: Op, axes: Sequence[int], scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Mean 0 and variance 1 over some axes, then a scale and a bias that broadcast."""
    wide = as_type(x, np.dtype(real_type(x.dtype.name)))
    y = NormalizeOp(wide, axes=tuple(axes), eps=float(eps))
    return as_type(_affine(y, scale, bias), floating(x.dtype))


def rms_norm(x: Op, axes: Sequence[int], scale: Op | None, eps: float) -> Op:
    """A root mean square of 1 over some axes, then a scale that broadcasts."""
    wide = as_type(x, widened(x.dtype))
    y = wide * rsqrt_op((wide * wide).mean(axes, True) + eps)
    return as_type(_affine(y, scale, None), x.dtype)


def instance_norm(x: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Each channel of each sample on its own, with a scale and a bias per channel."""
    return layer_norm(x, range(2, rank_of(x)), *_along_channels(x, scale, bias), eps)


def with_batch_statistics(x: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Batch norm that keeps no running statistics."""
    return layer_norm(x, [0, *range(2, rank_of(x))], *_along_channels(x, scale, bias), eps)


def with_statistics(x: Op, mean: Op, var: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Batch norm over statistics that are given for each channel, and never updated."""
    scale, bias = _along_channels(x, scale, bias)
    mean, var = (along(vector, 1, rank_of(x)) for vector in (mean, var))
    return batch_norm_with_stats_op(x, mean, var, bias, scale, eps)


def _along_channels(x: Op, scale: Op | None, bias: Op | None) -> tuple[Op | None, Op | None]:
    scale, bias = (v if v is None else along(v, 1, rank_of(x)) for v in (scale, bias))
    return scale, bias


def layer_normalization_op(
    node_in: Op, ln_scale: Op, ln_bias: Op, eps: float = 0.01, ctx: Ctx = None
) -> Op:
    """Gives each row along the last axis mean 0 and variance 1, then scales and shifts it.

    `ln_scale` and `ln_bias` have one value for each place on that axis. `eps` is added to the
    variance; its default is Hetu's, where PyTorch has 1e-5.
    """
    as_nodes([node_in, ln_scale, ln_bias], "the first three arguments")
    with context(ctx or get_current_context()):
        return layer_norm(node_in, [-1], ln_scale, ln_bias, number("eps", eps, low=0))


def instance_normalization2d_op(node_in: Op, eps: float = 0.01, ctx: Ctx = None) -> Op:
    """Gives each channel of each image (N, C, H, W) mean 0 and variance 1.

    `eps` is added to the variance; its default is Hetu's, where PyTorch has 1e-5. For other ranks,
    or for a scale and a bias, use `group_normalization_op` with C groups.
    """
    as_nodes(node_in, "node_in")
    with context(ctx or get_current_context()):
        return layer_norm(node_in, [2, 3], None, None, number("eps", eps, low=0))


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
