"""ATen's reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hetu_bn.convert import arithmetic, shapes
from hetu_bn.convert.arithmetic import clip, reduced_axes
from hetu_bn.convert.shapes import as_type, reshaped, scalar, sizes_of
from hetu_bn.graph.node import Op
from hetu_bn.ops.indexing import gather_op
from hetu_bn.pytorch.aten.rules import Result, Rule, WithResults, shaped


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

    return rule


def _arg_extreme(largest: bool) -> WithResults:
    def rule(out: Result, x: Op, axis: int | None, keepdims: bool) -> Op:
        if axis is None:
            return reshaped(arithmetic.arg_extreme(x.reshape(-1), 0, False, largest), out.sizes)
        return arithmetic.arg_extreme(x, axis, keepdims, largest)

    return shaped(rule)


def _extreme_and_index(largest: bool) -> Rule:
    def rule(x: Op, axis: int, keepdims: bool) -> list[Op]:
        index = arithmetic.arg_extreme(x, axis, True, largest)
        both = [gather_op(x, axis, index), index]  # of equal values, one gets the gradient
        return both if keepdims else [shapes.squeezed(each, [axis]) for each in both]

    return rule


def _norm(x: Op, order: Any = 2, axes: Any = None, keepdims: bool = False) -> Op:
    return arithmetic.norm(x, 2 if order is None else order, reduced_axes(x, axes), keepdims)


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
    "std": _spread(lambda variance, mean: arithmetic.root(variance, 2)),
    "var_mean": _spread(lambda variance, mean: [variance, mean]),
    "std_mean": _spread(lambda variance, mean: [arithmetic.root(variance, 2), mean]),
    "linalg_vector_norm norm": _norm,
    "argmax": _arg_extreme(True),
    "argmin": _arg_extreme(False),
    "max.dim": _extreme_and_index(True),
    "min.dim": _extreme_and_index(False),
    "cumsum": shaped(lambda out, x, axis: arithmetic.cumulative_sum(as_type(x, out.dtype), axis)),
}
