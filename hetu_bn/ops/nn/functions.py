"""Convolution, dropout and attention, in the forms that other frameworks have."""

import math
from collections.abc import Sequence

import numpy as np

from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.core.shapes import is_known
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.modes import BranchOp
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.functions import product
from hetu_bn.ops.nn.convolution import convolve
from hetu_bn.ops.nn.dropout import dropout_op
from hetu_bn.ops.nn.losses import softmax_op
from hetu_bn.ops.nn.window import Window, make_window, per_axis
from hetu_bn.ops.shape.functions import (
    as_type,
    filled,
    rank_of,
    scalar,
    shape_of,
    sizes_of,
    triangle,
)
from hetu_bn.ops.shape.slicing import PadOp


def convolution(x: Op, weight: Op, bias: Op | None, window: Window, groups: int) -> Op:
    """A convolution that takes over zeros which were put around its input, to spare that copy."""
    if type(x) is PadOp and x.fill == 0 and not isinstance(window.padding, str) and weight.shape:
        rank, kernel = rank_of(x), shape_of(weight)[2:]
        margins = [(0, 0)] * (rank - len(x.begin)) + list(zip(x.begin, x.end, strict=True))
        sums = np.add(margins[2:], per_axis(window.padding, rank - 2))
        if not np.any(margins[:2]) and is_known(kernel) and (sums.max(1) < kernel).all():
            x, window = x.inputs[0], make_window(sums.tolist(), window.stride, window.dilation)
    return convolve(x, weight, bias, window, groups)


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
