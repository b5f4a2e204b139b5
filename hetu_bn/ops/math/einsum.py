"""Einstein summation, as matrix products."""

import math
from typing import Any

from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.math.functions import product
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import rank_of, reshaped, sizes_of

# A tensor with a label for each axis: a letter, or for those of "..." their place from its end.
Labelled = tuple[Op, list[Any]]


def einsum(equation: str, *operands: Op) -> Op:
    """NumPy's `einsum`. Operands are multiplied from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    given = [
        (x, _labels(term, rank_of(x))) for term, x in zip(left.split(","), operands, strict=True)
    ]
    spare = max(sum(isinstance(label, int) for label in labels) for _, labels in given)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + spare * ("..." in right))
    result, *rest = map(_without_repeats, given)
    while rest:
        other = rest.pop(0)
        kept = set(wanted).union(*(labels for _, labels in rest))
        result = _multiplied(result, other, kept)
    return shapes.as_type(_arranged(result, wanted), operands[0].dtype)


def _labels(term: str, rank: int) -> list[Any]:
    before, dots, after = term.partition("...")
    labels = [*before, *range(len(before + after) - rank if dots else 0, 0), *after]
    require(len(labels) == rank, f"{term!r} does not fit a tensor of rank {rank}")
    return labels


def _without_repeats(operand: Labelled) -> Labelled:
    """A label that a tensor has twice picks a diagonal."""
    x, labels = operand
    sizes = dict(zip(labels, sizes_of(x), strict=True))
    if len(sizes) == len(labels):
        return operand
    places = {
        label: shapes.along(shapes.arange(0, size), axis, len(sizes))
        for axis, (label, size) in enumerate(sizes.items())
    }
    return shapes.picked(x, [places[label] for label in labels]), list(sizes)


def _arranged(operand: Labelled, wanted: list[Any]) -> Op:
    """The wanted axes in their order, summed over the others."""
    x, labels = operand
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x, labels = (
            shapes.as_type(x.sum(summed), x.dtype),
            [each for each in labels if each in wanted],
        )
    return x.transpose([labels.index(label) for label in wanted])


def _multiplied(a: Labelled, b: Labelled, kept: set[Any]) -> Labelled:
    shared = [label for label in a[1] if label in b[1]]
    batch, inner = ([each for each in shared if (each in kept) == keeps] for keeps in (True, False))
    rows, columns = ([each for each in x[1] if each in kept and each not in shared] for x in (a, b))

    def matrices(operand: Labelled, outer: list[Any]) -> tuple[Op, list[Any]]:
        x = _arranged(operand, batch + outer + inner)
        sizes, start, end = sizes_of(x), len(batch), len(batch + outer)
        merged = [*sizes[:start], math.prod(sizes[start:end]), math.prod(sizes[end:])]
        return reshaped(x, merged), sizes[start:end]

    (left, heights), (right, widths) = matrices(a, rows), matrices(b, columns)
    y = product(left, right, flip_b=True)
    return reshaped(y, [*sizes_of(y)[:-2], *heights, *widths]), batch + rows + columns
