"""Normalization with one mean and variance for each block of samples and channels.

Group norm's block is some channels of one sample; ghost batch norm's is one channel of some
samples. The passes over the data treat each channel of each sample, a "plane", as batch norm
treats a channel. So the data is never reshaped, keeps its layout, and fuses with its neighbours.
The planes of a block are combined in small float64 arrays between the passes.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, DType
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.graph.node import Op
from hetu_bn.kernels import normalization
from hetu_bn.kernels.ir import Expr, parameter, select
from hetu_bn.kernels.normalization import SMALL_UNIT, Statistics
from hetu_bn.ops.base.basic import ConstantOp, FillOp, cast_op, oneslike_op
from hetu_bn.ops.base.described import DescribedOp, Domain, per_channel
from hetu_bn.ops.base.structure import SecondOutputOp
from hetu_bn.ops.base.views import ReshapeLikeOp, ReshapeOp
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.reduction import SumToOp, broadcastto_op
from hetu_bn.ops.shape.reshaping import AlongAxisOp


@dataclass(frozen=True)
class Blocks:
    """How the planes of an array are grouped."""

    axis: int  # of the channels
    samples: int = 1  # in a block
    groups: int | None = None  # of channels; None for one group each

    def spatial_axes(self, rank: int) -> Shape:
        """The axes within a plane."""
        return tuple(axis for axis in range(1, rank) if axis != self.axis % rank)


class SplitPlanesOp(ReshapeOp):
    """One value for each plane, as (runs of samples, samples, groups, channels)."""

    blocks: Blocks

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        batch, channels = shape[0], shape[self.blocks.axis]
        # Inference takes any batch, and its plan drops this node. Training has checked the size.
        samples = 1 if batch % self.blocks.samples != 0 else self.blocks.samples
        groups = self.blocks.groups
        by_group = (channels, 1) if groups is None else (groups, channels // groups)
        return batch // samples, samples, *by_group


class PlaneSizeOp(Builtin):
    """For each plane of the input, the number of its elements, in float64."""

    element_type = FLOAT64
    shape_inputs = (0,)
    blocks: Blocks

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (x,) = input_shapes
        return per_channel(x, self.blocks.spatial_axes(len(x)))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        size = math.prod(input_shapes[0][axis] for axis in self.blocks.spatial_axes(len(shape)))
        return ConstantOp(value=np.full(shape, size, FLOAT64))


class _PlanePass(DescribedOp):
    """The first input is the data. The others have its shape, or one value per plane or channel."""

    leads = True
    blocks: Blocks

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        return Domain(inputs[0], self.blocks.spatial_axes(len(inputs[0])), inputs, outputs)


class _PlaneReduction(_PlanePass):
    reduces = True

    def output_dtypes(self) -> tuple[DType, ...]:
        return FLOAT64, FLOAT64

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        x = input_shapes[0]
        return (per_channel(x, self.blocks.spatial_axes(len(x))),) * 2


class _PlaneMap(_PlanePass):
    eps: float

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]


def _as_statistics(mean: Expr, var: Expr, size: int) -> Statistics:
    return Statistics(mean, var, parameter(size))


class PlaneMomentsOp(_PlaneReduction):
    """Outputs: the mean and the biased variance of each plane."""

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        mean, var, _ = normalization.measure(inputs[0], size)
        return select(var.ne(var), var, mean), var  # with an infinity, NaN in every type


class PlaneNormalizeOp(_PlaneMap):
    """Inputs: x, mean, variance and, optionally, scale and bias."""

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        given: dict[str, Any] = self.by_role(inputs)
        stats = _as_statistics(given.pop("mean"), given.pop("var"), size)
        return [normalization.normalize(stats=stats, eps=parameter(self.eps), **given)]


class PlaneSumsOp(_PlaneReduction):
    """From x, dy, mean and variance: each plane's sums of dy, and of dy times the normalized x."""

    eps: float

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        x, dy, mean, var = inputs
        stats = _as_statistics(mean, var, size)
        return normalization.gradient(x, dy, stats, parameter(self.eps))[1]


class PlaneGradientOp(_PlaneMap):
    """dx, from x, dy, mean, variance, the block's means of the two scaled sums, and any scale."""

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        x, dy, mean, var, s1, s2, *scale = inputs
        stats, grad = _as_statistics(mean, var, size), dy.wide * scale[0] if scale else dy
        return normalization.gradient(x, grad, stats, parameter(self.eps), sums=(s1, s2))[:1]


def _block_mean(split: Op) -> Op:
    return broadcastto_op(split.mean((1, 3), keepdims=True), split)


def average(values: Op, blocks: Blocks) -> Op:
    """From one value for each plane, its block's mean, in the same shape."""
    return ReshapeLikeOp(_block_mean(SplitPlanesOp(values, blocks=blocks)), values)


def _joined(own_mean: Op, own_var: Op, refines: bool) -> tuple[Op, Op]:
    """From each plane's mean and variance to its block's."""
    mean = _block_mean(own_mean)
    if refines:  # exact for a constant block
        mean += _block_mean(own_mean - mean)
    return mean, _block_mean(own_var + (own_mean - mean) ** 2)


def _kept_statistics(moments: PlaneMomentsOp) -> tuple[Op, Op]:
    """For each plane, the mean and the variance of its block, as `Statistics` keeps them."""
    own_mean, own_var = (
        SplitPlanesOp(node, blocks=moments.blocks) for node in (moments, SecondOutputOp(moments))
    )
    is_wide = moments.inputs[0].dtype == FLOAT64
    mean, var = _joined(own_mean, plain_variance(own_var) if is_wide else own_var, is_wide)
    if is_wide:  # as in `normalization.measure`
        shrunk = where_op(own_var < 0, -own_var, own_var * SMALL_UNIT * SMALL_UNIT)
        small_mean, small_var = _joined(own_mean * SMALL_UNIT, shrunk, True)
        restored, fits = small_var / SMALL_UNIT / SMALL_UNIT, var <= sys.float_info.max
        mean = where_op(fits, mean, small_mean / SMALL_UNIT)
        var = where_op(fits, var, where_op(restored <= sys.float_info.max, restored, -small_var))
    return ReshapeLikeOp(mean, moments), ReshapeLikeOp(var, moments)


def _unit_where(is_huge: Op, like: Op) -> Op:
    return where_op(is_huge, FillOp(like, value=SMALL_UNIT), oneslike_op(like))


def plain_variance(kept: Op) -> Op:
    """From a variance as `Statistics` keeps it: infinite where it has overflowed."""
    unit = _unit_where(kept < 0, kept)
    return abs(kept) / unit / unit


def statistics(moments: PlaneMomentsOp) -> tuple[Op, Op]:
    """For each plane, the mean and the biased variance of its block."""
    mean, var = _kept_statistics(moments)
    return mean, plain_variance(var) if moments.inputs[0].dtype == FLOAT64 else var


def unit_for(x: Op, moments: Callable[[Op], tuple[Op, Op]]) -> Op | float:
    """What to multiply x by, so that `moments` of it, a mean and a variance, fit in float64."""
    if x.dtype != FLOAT64:
        return 1.0
    small = x * SMALL_UNIT
    spread, _ = moments(abs(small - moments(small)[0]))  # squares would be slow subnormals
    return _unit_where(spread > 2.0**-100, spread)


def differentiable_statistics(x: Op, blocks: Blocks) -> tuple[Op, Op]:
    """`statistics` for float64 data, in ops that have derivatives of any order."""
    size = PlaneSizeOp(x, blocks=blocks)

    def mean_of(values: Op) -> Op:
        return average(SumToOp(values, size) / size, blocks)

    mean = mean_of(x)
    return mean, mean_of((x - mean) ** 2)


def per_channel_values(node: Op | None, x: Op, blocks: Blocks) -> Op | None:
    """A scale or a bias in float64, shaped to broadcast along the channels of x."""
    return None if node is None else cast_op(AlongAxisOp(node, x, axis=blocks.axis), FLOAT64)


def forward(moments: PlaneMomentsOp, x: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """y, given the moments of x."""
    blocks, (mean, var) = moments.blocks, _kept_statistics(moments)
    scale, bias = (per_channel_values(node, x, blocks) for node in (scale, bias))
    given = present(x=x, mean=mean, var=var, scale=scale, bias=bias)
    return PlaneNormalizeOp(*given.values(), roles=tuple(given), blocks=blocks, eps=eps)


def backward(moments: PlaneMomentsOp, x: Op, dy: Op, scale: Op | None, eps: float) -> list[Op]:
    """dx, and the gradients of the scale and the bias as float64 vectors."""
    blocks, stats = moments.blocks, _kept_statistics(moments)
    s1 = PlaneSumsOp(x, dy, *stats, blocks=blocks, eps=eps)
    s2, scale = SecondOutputOp(s1), per_channel_values(scale, x, blocks)
    means = [average(each if scale is None else each * scale, blocks) for each in (s1, s2)]
    optional = [] if scale is None else [scale]
    dx = PlaneGradientOp(x, dy, *stats, *means, *optional, blocks=blocks, eps=eps)
    return [dx, *(each.sum(0).reshape(-1) for each in (s2, s1))]
