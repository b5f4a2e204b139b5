"""The ops that Hetu's scripts need beyond the core, each spelled in the core's ops.

Masks and indices may be floats, and a reduction that leaves no axis has shape (1,).
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, INT64, DType, floating, widened
from hetu_bn.core.placement import Ctx, context, get_current_context
from hetu_bn.core.shapes import axis_indices
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument, flag, integer, integers, number
from hetu_bn.ops.base.basic import (
    ConstantOp,
    FullOp,
    cast_op,
    oneslike_op,
    stop_gradient_op,
    zeroslike_op,
)
from hetu_bn.ops.base.constants import filled_like, held, is_integral
from hetu_bn.ops.base.views import ReshapeLikeOp, ReshapeOp
from hetu_bn.ops.math import unary
from hetu_bn.ops.math.arithmetic import MaximumOp, MinimumOp, where_op
from hetu_bn.ops.math.functions import norm
from hetu_bn.ops.math.matmul import batch_matmul_op, matmul_op
from hetu_bn.ops.math.product import ReduceMulOp
from hetu_bn.ops.math.reduction import (
    Axes,
    KeepDims,
    ReduceMaxOp,
    ReduceMinOp,
    ReduceSumOp,
    broadcastto_op,
    hetu_reduction,
    reduce_mean_op,
    reduce_sum_op,
)
from hetu_bn.ops.nn.losses import SparseLabelsOp, one_hot_op
from hetu_bn.ops.shape.rearranging import RollOp, SplitOp, TileOp
from hetu_bn.ops.shape.reshaping import MatchTargetOp
from hetu_bn.ops.state.sampling import uniform_sample_op

_P = ParamSpec("_P")


def _spelling(function: Callable[_P, Op]) -> Callable[_P, Op]:
    """Checks the arguments that must be nodes, and puts every new node on the device `ctx`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> Op:
        given = signature.bind(*args, **kwargs).arguments
        for name, value in given.items():
            if signature.parameters[name].annotation is Op and not isinstance(value, Op):
                raise bad_argument(name, "a node", value, wrong_type=True)
        ctx = given.get("ctx")
        with context(get_current_context() if ctx is None else ctx):
            return function(*args, **kwargs)

    return checked


def _plain_number(name: str, value: float) -> float:
    """The argument, checked. An integer stays one."""
    checked = number(name, value)
    return int(value) if is_integral(value) else checked


# Functions of each element.


def sign_op(node: Op, ctx: Ctx = None) -> Op:
    """-1, 0 or 1, by the sign of each element. NaN stays NaN."""
    return unary.SignOp(node, ctx=ctx)


def sin_op(node: Op, ctx: Ctx = None) -> Op:
    """The sine, of angles in radians."""
    return unary.SinOp(node, ctx=ctx)


def cos_op(node: Op, ctx: Ctx = None) -> Op:
    """The cosine, of angles in radians."""
    return unary.CosOp(node, ctx=ctx)


def floor_op(node: Op, ctx: Ctx = None) -> Op:
    """Each element rounded down to a whole number, in its own type."""
    return node if is_integral(node) else unary.FloorOp(node, ctx=ctx)


def pow_op(node: Op, eps: float, ctx: Ctx = None) -> Op:
    """`node ** eps`, for a number."""
    return unary.power_op(node, _plain_number("eps", eps), ctx)


@_spelling
def const_pow_op(node: Op, val: float, ctx: Ctx = None) -> Op:
    """`val ** node`, for a number."""
    if is_integral(node):
        return _plain_number("val", val) ** node
    base = ConstantOp(value=np.array(number("val", val), widened(node.dtype)))
    return cast_op(unary.PowOp(base, node), floating(node.dtype))


@_spelling
def bool_op(
    node: Op, input: Op | None = None, val: float | None = None, cond: int = 0, ctx: Ctx = None
) -> Op:
    """A comparison, as floats that are 1 or 0. With `node` alone, it is `node > 0`.

    Args:
        input, val: The other side, as a node or as a number.
        cond: 0 to 4 mean `==`, `<`, `>`, `<=` and `>=`.
    """
    relations = operator.eq, operator.lt, operator.gt, operator.le, operator.ge
    if integer("cond", cond, 0) >= len(relations):
        raise bad_argument("cond", "from 0 to 4, for ==, <, >, <= and >=", cond)
    if input is None and val is None:
        return cast_op(node > 0, floating(node.dtype))
    other = _plain_number("val", val or 0) if input is None else input
    return cast_op(relations[cond](node, other), floating(node.dtype))


@_spelling
def mask_op(input: Op, mask: Op, ctx: Ctx = None) -> Op:
    """The input, with 0 where the mask is 0, even if the input is NaN there."""
    return where_op(mask, input, zeroslike_op(input))


@_spelling
def masked_fill_op(input: Op, mask: Op, val: float, ctx: Ctx = None) -> Op:
    """The input, with the number `val` where the mask is 1."""
    return where_op(mask == 1, filled_like(input, "val", val), input)


@_spelling
def where_const_op(cond: Op, node_A: Op, const_attr: float, ctx: Ctx = None) -> Op:
    """A, with the number `const_attr` where `cond` is 0."""
    return where_op(cond, node_A, filled_like(node_A, "const_attr", const_attr))


@_spelling
def div_handle_zero_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A / B, and A itself where B is 0."""
    return node_A / where_op(node_B, node_B, oneslike_op(node_B))


# Reductions.


def reduce_mul_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The product over some axes, with the arguments of `reduce_sum_op`."""
    return hetu_reduction(ReduceMulOp, node, axes, keepdims, ctx)


def reduce_min_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The smallest value over some axes, with the arguments of `reduce_sum_op`."""
    return hetu_reduction(ReduceMinOp, node, axes, keepdims, ctx)


@_spelling
def norm_op(node: Op, axis: Axes, p: float = 2, keepdims: KeepDims = True, ctx: Ctx = None) -> Op:
    """`sum(abs(x) ** p) ** (1 / p)` along an axis. Where that is 0, so is its gradient.

    `p` is above 0. `math.inf` gives the largest absolute value.
    """
    if not number("p", p, low=0):
        raise bad_argument("p", "above 0", p)
    if is_integral(node):  # abs() of a type's lowest integer would overflow
        return cast_op(norm_op(cast_op(node, FLOAT64), axis, p, keepdims), FLOAT32)
    over = hetu_reduction(ReduceSumOp, node, axis, keepdims, ctx).attributes
    if p in (1, math.inf):
        return cast_op(norm(node, p, **over), node.dtype)
    x = cast_op(node, FLOAT64)
    if p <= 2 and node.dtype != FLOAT64:  # the squares of any float32 fit
        return cast_op(norm(x, p, **over), node.dtype)
    # In units of the largest element, no power overflows and not all of them vanish.
    top = ReduceMaxOp(abs(stop_gradient_op(x)), axes=over["axes"], keepdims=True, may_be_empty=True)
    unit = where_op((top > 0) & (top <= np.finfo(FLOAT64).max), top, oneslike_op(top))
    result = norm(x / unit, p, **over)
    return cast_op(result * reshape_to_op(unit, result), node.dtype)


def reduce_norm1_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The sum of absolute values over some axes, with the arguments of `reduce_sum_op`."""
    return norm_op(node, axes, 1, keepdims, ctx)


def reduce_norm2_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The Euclidean length over some axes, with the arguments of `reduce_sum_op`."""
    return norm_op(node, axes, 2, keepdims, ctx)


def reducesumaxiszero_op(node: Op, ctx: Ctx = None) -> Op:
    """The sum over the first axis."""
    return reduce_sum_op(node, 0, ctx=ctx)


def conv2d_reducesum_op(node: Op, ctx: Ctx = None) -> Op:
    """The sum of each channel of images: from (N, C, H, W) to (C,)."""
    return reduce_sum_op(node, (0, 2, 3), ctx=ctx)


def max_op(
    node_A: Op, node_B: Op | None = None, dim: int = 0, keepdim: bool = False, ctx: Ctx = None
) -> Op:
    """The larger of A and B for each element or, without B, the largest of A along `dim`.

    NaN wins, and ties share the gradient equally.
    """
    if node_B is not None:
        return MaximumOp(node_A, node_B, ctx=ctx)
    return hetu_reduction(ReduceMaxOp, node_A, integer("dim", dim), flag("keepdim", keepdim), ctx)


def min_op(
    node_A: Op, node_B: Op | None = None, dim: int = 0, keepdim: bool = False, ctx: Ctx = None
) -> Op:
    """Like `max_op`, for the smaller or the smallest."""
    if node_B is not None:
        return MinimumOp(node_A, node_B, ctx=ctx)
    return reduce_min_op(node_A, integer("dim", dim), flag("keepdim", keepdim), ctx)


# Shapes.


@_spelling
def broadcast_shape_op(
    node_A: Op, shape: Sequence[int], add_axes: Sequence[int] = (), ctx: Ctx = None
) -> Op:
    """A repeated to this shape. `add_axes` are the axes that A lacks; by default, the first ones.

    >>> ht.broadcast_shape_op(ht.placeholder_op("x", shape=(2, 3)), (2, 5, 3), [1]).shape
    (2, 5, 3)
    """
    sizes, listed = integers("shape", shape, 0), integers("add_axes", add_axes)
    if any(not -len(sizes) <= axis < len(sizes) for axis in listed):
        raise bad_argument("add_axes", f"axes of the shape {sizes}", add_axes)
    added = axis_indices(listed, len(sizes))
    if 0 < len(added) < len(sizes):
        node_A = node_A[tuple(None if i in added else slice(None) for i in range(len(sizes)))]
    return broadcastto_op(node_A, full_op(sizes, 0))


@_spelling
def split_op(
    node: Op, axes: Sequence[int], indices: Sequence[int], splits: Sequence[int], ctx: Ctx = None
) -> Op:
    """One part of the node: on axis `axes[i]`, part number `indices[i]` of `splits[i]` parts.

    The parts are equal, except that the last also takes the remainder.

    >>> ht.split_op(ht.placeholder_op("x", shape=(4, 7)), [1], [2], [3]).shape
    (4, 3)
    """
    lists = integers("axes", axes), integers("indices", indices, 0), integers("splits", splits, 1)
    if len(set(map(len, lists))) > 1:
        raise bad_argument("axes, indices and splits", "equally long", lists)
    for axis, index, parts in zip(*lists, strict=True):
        if index >= parts:
            raise bad_argument("indices", f"below the splits {splits}", indices)
        node = SplitOp(node, axis=axis, index=index, parts=parts)
    return node


def tile_op(node: Op, reps: int | Sequence[int], ctx: Ctx = None) -> Op:
    """The whole node repeated `reps[i]` times along each of the last axes, as by `np.tile`."""
    return TileOp.of(integers("reps", reps, 0), node, ctx=ctx)


def repeat_op(node: Op, reps: int | Sequence[int], ctx: Ctx = None) -> Op:
    """The same as `tile_op`, like PyTorch's `repeat` and unlike NumPy's."""
    return tile_op(node, reps, ctx)


@_spelling
def roll_op(node: Op, shift: int | Sequence[int] = 0, axis: Axes = None, ctx: Ctx = None) -> Op:
    """The elements moved on by `shift` along `axis`, where the last come round to the front.

    As in `np.roll`, both may be lists, and without an axis the flattened node is rolled.
    """
    if axis is None:
        return reshape_to_op(roll_op(ReshapeOp(node, to=(-1,)), shift, 0), node)
    shifts, axes = integers("shift", shift), integers("axis", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise bad_argument("shift", f"an integer, or one for each of the axes {axes}", shift)
    for distance, along in np.broadcast(shifts, axes):
        node = RollOp.of([int(distance)], node, axis=int(along))
    return node


def reshape_to_op(node: Op, target: Op, ctx: Ctx = None) -> Op:
    """The same values in the shape of `target`, whose values are not used."""
    return ReshapeLikeOp(node, target, ctx=ctx)


# Matrix products.


def _weighted_sum(addend: Op, product: Op, alpha: float, beta: float) -> Op:
    scaled = broadcastto_op(addend, product) * _plain_number("beta", beta)
    return scaled + product * _plain_number("alpha", alpha)


@_spelling
def addmm_op(
    node_A: Op, node_B: Op, node_C: Op, alpha: float = 1, beta: float = 1, ctx: Ctx = None
) -> Op:
    """`beta * A + alpha * B @ C`, for matrices B and C. A broadcasts to their product."""
    return _weighted_sum(node_A, matmul_op(node_B, node_C), alpha, beta)


@_spelling
def baddbmm_op(
    node_A: Op, node_B: Op, node_C: Op, alpha: float = 1, beta: float = 1, ctx: Ctx = None
) -> Op:
    """`addmm_op` for batches of matrices."""
    return _weighted_sum(node_A, batch_matmul_op(node_B, node_C), alpha, beta)


# Values from nothing.


def _type_for(*values: float) -> DType:
    """Hetu's float32, but int64 for ints so large that it may round them."""
    return INT64 if is_integral(*values) and max(map(abs, values)) > 2**24 else FLOAT32


def arange_op(start: float, end: float, step: float = 1, ctx: Ctx = None) -> Op:
    """A vector from `start` to before `end`, in steps of `step`, typed as by `full_op`."""
    ends = _plain_number("start", start), _plain_number("end", end), _plain_number("step", step)
    if not step or not all(map(math.isfinite, ends)):
        raise bad_argument("start, end and step", "finite, with a step other than 0", ends)
    if (dtype := _type_for(*ends)) == FLOAT32:
        return ConstantOp(value=np.arange(*ends).astype(dtype), ctx=ctx)
    # NumPy's `arange` would count the steps in float64.
    whole = range(*(held("start, end and step", each, dtype) for each in ends))
    return ConstantOp(value=whole.start + whole.step * np.arange(len(whole)), ctx=ctx)


def full_op(size: Sequence[int], fill_value: float, ctx: Ctx = None) -> Op:
    """One number in the shape `size`: float32, or int64 for an int beyond 2**24."""
    value = number("fill_value", fill_value)
    if (dtype := _type_for(fill_value)) == INT64:
        value = held("fill_value", fill_value, dtype)
    return FullOp(size=integers("size", size, 0), value=value, element_type=dtype, ctx=ctx)


@_spelling
def full_like_op(node: Op, fill_value: float, ctx: Ctx = None) -> Op:
    """One number, in the node's shape and type. A float beside integers gives float32."""
    return filled_like(node, "fill_value", fill_value)


def rand_op(size: Sequence[int] | Op, ctx: Ctx = None) -> Op:
    """`uniform_sample_op(size, 0, 1)`."""
    return uniform_sample_op(size, 0, 1, ctx)


# Losses on probabilities. Those on logits, such as `cross_entropy_op`, are more accurate.


def _widened(node: Op) -> Op:
    return cast_op(node, widened(node.dtype))


@_spelling
def binarycrossentropy_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """`-B log(A + 1e-12) - (1 - B) log(1 - A + 1e-12)`, for probabilities A and targets B."""
    a, b = _widened(node_A), MatchTargetOp(node_B, node_A)
    loss = -(b * unary.LogOp(a + 1e-12) + (1 - _widened(b)) * unary.LogOp(1 - a + 1e-12))
    return cast_op(loss, floating(node_A.dtype))


@_spelling
def crossentropy_op(node_y: Op, node_y_: Op, ctx: Ctx = None) -> Op:
    """`-sum(y_ * log(y))` over the last axis, for probabilities y and targets y_ of one shape.

    A class whose probability and target are both 0 adds nothing.
    """
    y, target = _widened(node_y), MatchTargetOp(node_y_, node_y)
    logs = unary.LogOp(where_op((y == 0) & (target == 0), oneslike_op(y), y))
    return cast_op(reduce_sum_op(-(target * logs), -1), floating(node_y.dtype))


@_spelling
def crossentropy_sparse_op(node_y: Op, node_y_: Op, ignored_index: int = -1, ctx: Ctx = None) -> Op:
    """`crossentropy_op` for class indices y_, as `softmaxcrossentropy_sparse_op` takes them."""
    labels = SparseLabelsOp(node_y_, node_y, ignored_index=integer("ignored_index", ignored_index))
    return reduce_sum_op(-unary.LogOp(where_op(labels, node_y, oneslike_op(node_y))), -1)


@_spelling
def nll_loss_op(input: Op, target: Op, cols: int, ctx: Ctx = None) -> Op:
    """Minus the mean of `input[i, target[i]]`, with shape (1,), for an input (N, cols) of logs."""
    labels = MatchTargetOp(one_hot_op(target, integer("cols", cols, 1)), input)
    return -reduce_mean_op(reduce_sum_op(mask_op(input, labels), -1), None)
