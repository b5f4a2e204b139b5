"""Harder inputs for a row of the case table: other sizes, and special and extreme values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType
from hetu_bn.errors import GraphError
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import Variable
from hetu_bn.testing.backends import largest_number
from hetu_bn.testing.cases import Case

_MANY_VALUES = 2**16  # more than any vector, tile or 16-bit index holds
_LONG_AXIS = 2**10  # the most threads in a block of a GPU
_MOST_VALUES = 2**20
Axis = tuple[int, int]  # an input's position, and one of its axes


def _resized(shapes: Sequence[Shape], axes: Sequence[Axis], size: int) -> list[Shape]:
    return [
        tuple(size if (i, axis) in axes else old for axis, old in enumerate(shape))
        for i, shape in enumerate(shapes)
    ]


def _accepts(case: Case, shapes: Sequence[Shape]) -> bool:
    try:
        node = case.build(*(Variable("input", shape=shape) for shape in shapes))
    except GraphError:
        return False
    sizes = [*shapes, *(node.static_shapes or ())]
    return all(math.prod(shape) <= _MOST_VALUES for shape in sizes)


def _with_size(case: Case, shapes: Sequence[Shape], axis: Axis, size: int) -> list[Shape]:
    """Resizes this axis, and as few of its equals as the op needs. If none will do, nothing."""
    old = shapes[axis[0]][axis[1]]
    equals = [(i, a) for i, shape in enumerate(shapes) for a, n in enumerate(shape) if n == old]
    equals.remove(axis)
    groups = (c for n in range(len(equals) + 1) for c in itertools.combinations(equals, n))
    # An axis of size 1 would broadcast against the others, so look for the group with a larger one.
    for group in itertools.islice(groups, 256):
        if _accepts(case, _resized(shapes, [axis, *group], max(size, 3 * old))):
            resized = _resized(shapes, [axis, *group], size)
            return resized if _accepts(case, resized) else list(shapes)
    return list(shapes)


def _odd(at_least: float) -> int:
    """Odd factors keep an axis divisible as it was, and leave a remainder for every vector."""
    return math.ceil(at_least) | 1


def other_sizes(case: Case) -> Iterator[tuple[str, list[Shape]]]:
    """Shapes for the case's inputs, found by asking the op's shape rule what it accepts."""
    shapes = [array.shape for array in case.arrays(np.float32)]
    first = max(range(len(shapes)), key=lambda i: math.prod(shapes[i]), default=None)
    if first is None or not math.prod(shapes[first]) or not shapes[first]:
        return
    rank, growth = len(shapes[first]), _MANY_VALUES / math.prod(shapes[first])
    large = shapes
    for i, shape in sorted(enumerate(shapes), key=lambda item: item[0] != first):
        # Of the other inputs only the leading axes grow: a filter's window would cost too much.
        for axis, size in list(enumerate(shape))[: rank if i == first else 2]:
            if size > 1 and large[i][axis] == size:
                large = _with_size(case, large, (i, axis), size * _odd(growth ** (1 / rank)))
    found = {"large": large}
    for axis in sorted({0, min(1, rank - 1), rank - 1}):
        size = shapes[first][axis]
        longer = size * _odd(max(growth, _LONG_AXIS / size))
        found[f"long axis {axis}"] = _with_size(case, shapes, (first, axis), longer)
    for label, size in [("one row", 1), ("empty", 0)]:
        found[label] = _with_size(case, shapes, (first, 0), size)
    seen = [shapes]
    for label, resized in found.items():
        if resized not in seen:
            seen.append(resized)
            yield label, resized


def filled(case: Case, shapes: Sequence[Shape], dtype: DType) -> list[Array]:
    """Inputs of these shapes. One with a range of its own, such as labels, keeps to its values."""
    rng = np.random.default_rng(2)
    return [
        (rng.choice(own.ravel(), shape) if callable(make) else rng.normal(size=shape)).astype(dtype)
        for make, own, shape in zip(case.inputs, case.arrays(np.float64), shapes, strict=True)
    ]


def free_inputs(case: Case) -> list[int]:
    """The inputs that may hold any number, unlike labels, indices and masks."""
    return [
        i
        for i, make in enumerate(case.inputs)
        if not callable(make) or case.wrt is None or i in case.wrt
    ]


def other_values(arrays: Sequence[Array], free: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
    """These inputs with special or extreme values in those at the positions `free`."""

    def changed(index: int, array: Any) -> list[Any]:
        return [np.asarray(array, x.dtype) if i == index else x for i, x in enumerate(arrays)]

    yield "zeros and ties", [np.round(x) if i in free else x for i, x in enumerate(arrays)]
    for index in free:
        x = arrays[index]
        # Few enough to leave finite outputs: one in the body of a vector loop, one in its tail.
        places = [x.size // 3, x.size - 1][: x.size]
        for special in (np.nan, np.inf, -np.inf):
            spoiled = x.copy()
            spoiled.flat[places] = special
            yield f"{special} in input {index}", changed(index, spoiled)
    for index in free[:1]:
        x = arrays[index].astype(np.float64)
        largest = largest_number(arrays[index].dtype)
        # The exponential overflows from 89 in float32 and 710 in float64; squares come next.
        for scale in (1e-3, 10, 1e3, largest**-0.55, largest**0.55):
            yield f"input {index} times {scale:.0e}", changed(index, x * scale)
        for shift in (-1e3, 1e3):
            yield f"input {index} plus {shift:g}", changed(index, x + shift)
