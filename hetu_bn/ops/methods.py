"""What the methods of a node build. Unlike Hetu's `*_op` functions, they have NumPy's meaning."""

import functools
from typing import Any

from hetu_bn.graph.node import Op, builders
from hetu_bn.ops.base.arguments import bad_argument, flag, integer, integers
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.ops.math import reduction
from hetu_bn.ops.math.cumulative import CumSumOp
from hetu_bn.ops.shape.indexing import index


def _reduce(kind: type[reduction.Reduction], node: Op, axis: Any, keepdims: bool) -> Op:
    axes = None if axis is None else integers("axis", axis)
    return kind(node, axes=axes, keepdims=flag("keepdims", keepdims))


def _argmax(node: Op, axis: int | None) -> Op:
    if axis is None:
        node, axis = node.reshape(-1), 0
    return reduction.ArgmaxOp(node, dim=integer("axis", axis))


def _cumsum(node: Op, axis: int | None) -> Op:
    if axis is None:
        node, axis = node.reshape(-1), 0
    return CumSumOp(node, axis=integer("axis", axis))


def _reshape(node: Op, *sizes: Any) -> Op:
    given = sizes[0] if len(sizes) == 1 else sizes
    if isinstance(given, tuple | list) and any(size is None for size in given):
        raise bad_argument("shape", "integers; write -1 for a size that only a feed tells", given)
    shape = integers("shape", given, low=-1)
    if shape.count(-1) > 1:
        raise bad_argument("shape", "a shape with at most one -1", given)
    return ReshapeOp(node, to=shape)


def _transpose(node: Op, *axes: Any) -> Op:
    given = axes[0] if len(axes) == 1 else axes or None
    return TransposeOp(node, perm=None if given is None else integers("axes", given))


builders.update(
    index=index,
    sum=functools.partial(_reduce, reduction.ReduceSumOp),
    mean=functools.partial(_reduce, reduction.ReduceMeanOp),
    max=functools.partial(_reduce, reduction.ReduceMaxOp),
    min=functools.partial(_reduce, reduction.ReduceMinOp),
    argmax=_argmax,
    cumsum=_cumsum,
    reshape=_reshape,
    transpose=_transpose,
)
