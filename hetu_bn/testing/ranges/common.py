"""Ranges that many ops share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.testing.draws import INTEGERS, Drawing, Fill

Cases = dict[str, Callable[[Drawing], Any]]
FLAG = [False, True]
NUMBER = [2.5, 0, 1, -1, -0.3, 41, 1e-3, 1e4]
EPS = [1e-5, 0.5, 1e-3, 1e-12]
_USUAL = (5, 7, 2, 3, 2)


def shape(d: Drawing, ranks: Sequence[int] = (2, 1, 3, 4, 5, 0), least: int = 0) -> Shape:
    """The shape of the case's main input."""
    return tuple(d.size(f"axis {i}", _USUAL[i], least) for i in range(d.pick("rank", ranks)))


def anything(d: Drawing) -> Op:
    """A tensor of any rank and type."""
    return d.tensor(shape(d), d.element_type())


def with_axes(d: Drawing) -> Op:
    """A tensor of any type that has an axis."""
    return d.tensor(shape(d, (2, 1, 3, 4, 5)), d.element_type())


def floats(d: Drawing) -> Op:
    """A tensor that has an axis, in the type that is being checked."""
    return d.tensor(shape(d, (2, 1, 3, 4, 5)))


def _smaller(full: Shape) -> dict[str, Shape]:
    def keeping(*axes: int) -> Shape:
        return tuple(size if i in axes else 1 for i, size in enumerate(full))

    return {
        "none": full,
        "last axis": full[-1:],
        "first axis": keeping(0),
        "channels": keeping(1),
        "all but the first axis": full[1:],
        "every other axis": keeping(0, 2, 4),
        "one value": keeping(),
        "scalar": (),
    }


def broadcasting(d: Drawing, full: Shape, name: str = "broadcast") -> Shape:
    """A shape that broadcasts to this one."""
    return _smaller(full)[d.pick(name, list(_smaller(full)))]


def side_by_side(d: Drawing, full: Shape) -> list[Shape]:
    """Two shapes that broadcast to this one together."""
    shapes = _smaller(full)
    pairs = [("none", "none"), ("first axis", "last axis"), ("channels", "every other axis")]
    pairs += [("none", kind) for kind in shapes]
    both_ways = [*dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)])]
    return [shapes[kind] for kind in d.pick("broadcast", both_ways)]


def operand(position: int) -> Callable[[Drawing], Op]:
    """One of several tensors that broadcast together, and whose types may differ."""

    def make(d: Drawing) -> Op:
        dtype: Any = d.element_type()
        if position:
            others = ("float16", "float32", "float64", *INTEGERS[::2])
            dtype = d.pick("other type", [None], others) or dtype
        return d.tensor(side_by_side(d, shape(d))[position], dtype)

    return make


def rank(d: Drawing) -> int:
    """That of the main input."""
    return int(d.picked["rank"])


def axis(d: Drawing) -> int:
    """An axis of the main input, counted from either end."""
    return d.pick("axis", [-1, *range(rank(d)), *range(-rank(d), -1)])


def axes(d: Drawing) -> Any:
    """Some axes of the main input, in every spelling."""
    counts = range(2, rank(d) + 1)
    several = [list(c) for n in counts for c in itertools.combinations(range(rank(d)), n)]
    return d.pick(
        "axes", [-1, None, *range(rank(d)), *several, *([[-1, 0]] if rank(d) > 1 else [])]
    )


def optional(make: Callable[[Drawing], Op], name: str) -> Callable[[Drawing], Op | None]:
    """An input that is there or not."""
    return lambda d: make(d) if d.pick(name, FLAG) else None


def whole(low: int, high: int) -> Fill:
    """Whole numbers from `low` to before `high`, with both ends and with repeats."""

    def fill(rng: np.random.Generator, shape: Shape) -> Any:
        ends = rng.choice([low, high - 1], shape)
        return np.where(rng.random(shape) < 0.3, ends, rng.integers(low, high, shape))

    return fill


def between(low: float, high: float) -> Fill:
    """Numbers that are spread evenly."""
    return lambda rng, shape: rng.uniform(low, high, shape)


def indices(d: Drawing, shape: Sequence[int], fill: Fill) -> Op:
    """Labels or positions, which may be floats."""
    return d.tensor(shape, d.pick("index type", ["int64", "float32", "int32"]), fill)
