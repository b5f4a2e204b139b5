"""Convolution, normalisation, dropout and attention, in the forms that other frameworks have."""

import math
from collections.abc import Sequence

import numpy as np

from hetu_bn.convert.arithmetic import product
from hetu_bn.convert.shapes import (
    along,
    as_type,
    filled,
    rank_of,
    scalar,
    shape_of,
    sizes_of,
    triangle,
)
from hetu_bn.dtypes import FLOAT32, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import is_known
from hetu_bn.ops.arithmetic import where_op
from hetu_bn.ops.convolution import convolve
from hetu_bn.ops.dropout import dropout_op
from hetu_bn.ops.losses import softmax_op
from hetu_bn.ops.modes import BranchOp
from hetu_bn.ops.normalization import NormalizeOp, batch_norm_with_stats_op
from hetu_bn.ops.slicing import PadOp
from hetu_bn.ops.unary import rsqrt_op
from hetu_bn.ops.window import Window, make_window, per_axis


def convolution(x: Op, weight: Op, bias: Op | None, window: Window, groups: int) -> Op:
    """A convolution that takes over zeros which were put around its input, to spare that copy."""
    if type(x) is PadOp and x.fill == 0 and not isinstance(window.padding, str) and weight.shape:
        rank, kernel = rank_of(x), shape_of(weight)[2:]
        margins = [(0, 0)] * (rank - len(x.begin)) + list(zip(x.begin, x.end, strict=True))
        sums = np.add(margins[2:], per_axis(window.padding, rank - 2))
        if not np.any(margins[:2]) and is_known(kernel) and (sums.max(1) < kernel).all():
            x, window = x.inputs[0], make_window(sums.tolist(), window.stride, window.dilation)
    return convolve(x, weight, bias, window, groups)


def _affine(y: Op, scale: Op | None, bias: Op | None) -> Op:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def layer_norm(x: Op, axes: Sequence[int], scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Mean 0 and variance 1 over some axes, then a scale and a bias that broadcast."""
    y = NormalizeOp(as_type(x, widened(x.dtype)), axes=tuple(axes), eps=float(eps))
    return as_type(_affine(y, scale, bias), x.dtype)


def rms_norm(x: Op, axes: Sequence[int], scale: Op | None, eps: float) -> Op:
    """A root mean square of 1 over some axes, then a scale that broadcasts."""
    wide = as_type(x, widened(x.dtype))
    y = wide * rsqrt_op((wide * wide).mean(axes, True) + eps)
    return as_type(_affine(y, scale, None), x.dtype)


def instance_norm(x: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Each channel of each sample on its own, with a scale and a bias per channel."""
    scale, bias = (v if v is None else along(v, 1, rank_of(x)) for v in (scale, bias))
    return layer_norm(x, range(2, rank_of(x)), scale, bias, eps)


def with_statistics(x: Op, mean: Op, var: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Batch norm over statistics that are given for each channel, and never updated."""
    scale, bias = (v if v is None else along(v, 1, rank_of(x)) for v in (scale, bias))
    mean, var = (along(vector, 1, rank_of(x)) for vector in (mean, var))
    return batch_norm_with_stats_op(x, mean, var, bias, scale, eps)


def with_batch_statistics(x: Op, scale: Op | None, bias: Op | None, eps: float) -> Op:
    """Batch norm that keeps no running statistics."""
    scale, bias = (v if v is None else along(v, 1, rank_of(x)) for v in (scale, bias))
    return layer_norm(x, [0, *range(2, rank_of(x))], scale, bias, eps)


def dropout(x: Op, share: float, shared_axes: Sequence[int] = (), always: bool = False) -> Op:
    """Drops this share of the elements: in training runs, or `always`."""
    if share == 1:
        return x * 0 if always else BranchOp(x * 0, x)
    y = dropout_op(x, 1 - share, shared_axes=tuple(shared_axes))
    return x * y.inputs[1] if always else y


def attention(
    query: Op, key: Op, value: Op, mask: Op | None, drop: float, causal: bool, scale: float
) -> Op:
    """softmax(query @ key.T * scale + mask) @ value. A boolean mask says which keys count."""
    if query.dtype == np.float16:  # which the scores could overflow
        query, key = as_type(query, FLOAT32), as_type(key, FLOAT32)
    scores = product(query, key, flip_b=True) * scale
    hidden, zero = scalar(-math.inf, scores.dtype), scalar(0, scores.dtype)
    if causal:
        everything = filled([sizes_of(query)[-2], sizes_of(key)[-2]], 1, scores.dtype)
        scores = where_op(triangle(everything, 0, upper=False), scores, hidden)
    if mask is None:
        weights = softmax_op(scores)
    else:
        # A query that may see no key gives zeros, where softmax would give NaN.
        mask = where_op(mask, zero, hidden) if mask.dtype == bool else mask
        is_blind = mask.max(-1, True) == -math.inf
        weights = where_op(is_blind, zero, softmax_op(scores + where_op(is_blind, zero, mask)))
    return product(dropout(weights, drop, always=True) if drop else weights, value)
