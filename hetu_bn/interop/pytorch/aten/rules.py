"""What the rules of the table share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hetu_bn.core.dtypes import FLOAT32, FLOATS, HALVES, DType
from hetu_bn.graph.node import Op
from hetu_bn.ops.shape.functions import as_type, rank_of, reshaped, scalar, squeezed, unsqueezed

Rule = Callable[..., Any]


class Result(NamedTuple):
    """The sizes and the type that PyTorch gives a result."""

    sizes: list[Any]
    dtype: DType


class WithResults(NamedTuple):
    """A rule that gets the op's results before its arguments."""

    rule: Rule


def shaped(rule: Rule) -> WithResults:
    """For an op with one result."""
    return WithResults(lambda results, *args: rule(results[0], *args))


def along_axis(inner: Rule | WithResults) -> WithResults:
    """For an op that takes an axis. To PyTorch, a tensor of rank 0 has one of length 1."""

    def rule(results: Sequence[Result], *args: Any) -> Any:
        if rank_of(args[0]):
            return applied(inner, results, args)
        vectors = [x.reshape(-1) if isinstance(x, Op) else x for x in args]
        found = applied(inner, results, vectors)
        return [reshaped(y, result.sizes) for y, result in zip(found, results, strict=True)]

    return WithResults(rule)


def batched(inner: Rule, axes: int) -> Rule:
    """PyTorch also takes one sample without a batch axis."""

    def rule(x: Op, *args: Any) -> Any:
        if rank_of(x) == axes + 2:
            return inner(x, *args)
        return squeezed(inner(unsqueezed(x, [0]), *args), [0])

    return rule


def in_float32(inner: Rule) -> Rule:
    """For a rule of several steps, between which half precision would round or overflow."""
    return lambda *args: inner(
        *(as_type(x, FLOAT32) if isinstance(x, Op) and x.dtype in HALVES else x for x in args)
    )


def applied(rule: Rule | WithResults, results: Sequence[Result], args: Sequence[Any]) -> list[Op]:
    """The nodes that a rule gives."""
    found = rule.rule(results, *args) if isinstance(rule, WithResults) else rule(*args)
    return [found] if isinstance(found, Op) else list(found)


def scaled(x: Any, factor: Any) -> Any:
    """x times the `alpha` of an op, which is 1 as a rule."""
    if isinstance(x, Op) and (isinstance(factor, Op) or factor != 1):
        return x * (factor if x.dtype in FLOATS else scalar(factor, x.dtype))
    return x if factor == 1 else x * factor
