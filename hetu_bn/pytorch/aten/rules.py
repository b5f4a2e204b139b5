"""What the rules of the table share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hetu_bn.convert.shapes import scalar
from hetu_bn.dtypes import FLOATS, DType
from hetu_bn.graph.node import Op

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


def scaled(x: Any, factor: Any) -> Any:
    """x times the `alpha` of an op, which is 1 as a rule."""
    if isinstance(x, Op) and (isinstance(factor, Op) or factor != 1):
        return x * (factor if x.dtype in FLOATS else scalar(factor, x.dtype))
    return x if factor == 1 else x * factor
