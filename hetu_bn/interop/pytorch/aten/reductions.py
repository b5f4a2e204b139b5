"""ATen's reductions, distances and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOAT64
from hetu_bn.graph.node import Op
from hetu_bn.interop.pytorch.aten.rules import (
    Result,
    Rule,
    WithResults,
    along_axis,
    in_float32,
    shaped,
)
from hetu_bn.ops.base.modes import OverwriteOp
from hetu_bn.ops.math import functions as arithmetic
from hetu_bn.ops.math.functions import clip, reduced_axes
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import as_type, reshaped, scalar, sizes_of
from hetu_bn.ops.shape.indexing import gather_op

_FEW_FEATURES = 16  # up to here, distances come from differences


def _reduction(function: Rule) -> Rule:
    def rule(x: Op, axes: Any = None, keepdims: bool = False) -> Any:
        return function(x, reduced_axes(x, [axes] if isinstance(axes, int) else axes), keepdims)

    return rule


def _variance(x: Op, axes: Sequence[int], keepdims: bool, correction: float) -> Op:
    centred = x - x.mean(axes, True)
    count = math.prod(sizes_of(x)[axis] for axis in axes)
    return (centred * centred).sum(axes, keepdims) / clip(
        scalar(count - correction, x.dtype), 0, None
    )


def _spread(finish: Callable[[Op, Op], Any]) -> Rule:
    """The overloads are (x, unbiased), and (x, axes, unbiased or correction, keepdims)."""

    def rule(x: Op, *settings: Any) -> Any:
        settings = settings if settings[1:] else (None, *settings, False)
        given, correction, keepdims = settings
        axes = reduced_axes(x, given)
        variance = _variance(x, axes, keepdims, 1 if correction is None else correction)
        return finish(variance, x.mean(axes, keepdims))

    return in_float32(rule)


def _arg_extreme(largest: bool) -> WithResults:
    def rule(out: Result, x: Op, axis: int | None, keepdims: bool) -> Op:
        if axis is None:
            return reshaped(arithmetic.arg_extreme(x.reshape(-1), 0, False, largest), out.sizes)
        return arithmetic.arg_extreme(x, axis, keepdims, largest)

    return along_axis(shaped(rule))


def _extreme_and_index(largest: bool) -> WithResults:
    def rule(x: Op, axis: int, keepdims: bool) -> list[Op]:
        index = arithmetic.arg_extreme(x, axis, True, largest)
        both = [gather_op(x, axis, index), index]  # of equal values, one gets the gradient
        return both if keepdims else [shapes.squeezed(each, [axis]) for each in both]

    return along_axis(rule)


def _norm(x: Op, order: Any = 2, axes: Any = None, keepdims: bool = False) -> Op:
    return arithmetic.norm(x, 2 if order is None else order, reduced_axes(x, axes), keepdims)


def _distances(a: Op, b: Op, order: float, mode: int | None) -> Op:
    """Between each row of a and each row of b. `mode` 2 forbids a matrix product."""
    features = shapes.fixed_size(a, -1)
    if order == 2 and mode != 2 and features > _FEW_FEATURES and a.dtype != FLOAT64:
        # The differences would be large. In float64, close rows do not cancel each other out.
        a, b = as_type(a, FLOAT64), as_type(b, FLOAT64)
        squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :]
        squares -= 2 * arithmetic.product(a, b, flip_b=True)
        return arithmetic.flat_at_zero(clip(squares, 0, None), 0.5)
    differences = a[..., None, :] - b[..., None, :, :]
    if order != math.inf or not features:
        return arithmetic.norm(differences, order if features else 1, [-1], False)
    # Unlike in a norm, each of several largest differences gets the whole gradient.
    sizes = abs(differences)
    return OverwriteOp(sizes.max(-1), (sizes * (sizes == sizes.max(-1, True))).sum(-1))


def _sort(x: Op, *settings: Any) -> list[Op]:
    """Some overloads start with `stable`, which ours always is."""
    *_, axis, descending = settings
    return shapes.top(x, axis, shapes.END, descending)


RULES: dict[str, Rule | WithResults] = {
    "sum": _reduction(Op.sum),
    "mean": _reduction(Op.mean),
    "amax max.default": _reduction(Op.max),
    "amin min.default": _reduction(Op.min),
    "any": _reduction(lambda x, axes, keepdims: (x != 0).sum(axes, keepdims) > 0),
    "all": _reduction(lambda x, axes, keepdims: (x == 0).sum(axes, keepdims) == 0),
    "prod": _reduction(arithmetic.multiplied),
    "logsumexp": _reduction(arithmetic.log_sum_exp),
    "var": _spread(lambda variance, mean: variance),
    "std": _spread(lambda variance, mean: arithmetic.flat_at_zero(variance, 0.5)),
    "var_mean": _spread(lambda variance, mean: [variance, mean]),
    "std_mean": _spread(lambda variance, mean: [arithmetic.flat_at_zero(variance, 0.5), mean]),
    "linalg_vector_norm norm": _norm,
    "argmax": _arg_extreme(True),
    "argmin": _arg_extreme(False),
    "max.dim": _extreme_and_index(True),
    "min.dim": _extreme_and_index(False),
    "cumsum": along_axis(Op.cumsum),
    "cdist _cdist_forward": _distances,
    "_euclidean_dist": lambda a, b: _distances(a, b, 2, None),
    "topk": along_axis(lambda x, count, axis, largest, _: shapes.top(x, axis, count, largest)),
    "sort": along_axis(_sort),
    "argsort": along_axis(lambda *args: _sort(*args)[1]),
}
