"""Shapes, with axes whose size is still free when the graph is defined."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.core.errors import ShapeError

Shape = tuple[int, ...]


class _Free:
    """A size that only a feed will tell, so that one shape rule serves definition and planning.

    Arithmetic on it stays free, and it passes any check written as `if a != b` or `if a < b`.
    """

    def _stay_free(self, _: object) -> "_Free":
        return self

    def _false(self, _: object) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _stay_free
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _stay_free
    __ne__ = __lt__ = __gt__ = __le__ = __ge__ = _false

    def __eq__(self, _: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "None"


FREE: Any = _Free()


def is_known(shape: Shape | None) -> bool:
    """Whether the rank and every size are known."""
    return shape is not None and all(size is not FREE for size in shape)


def is_one(size: int) -> bool:
    """Whether the size is known to be 1. A free size equals any number."""
    return size is not FREE and size == 1


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        known = {size for size in sizes if size is not FREE and size != 1}
        if len(known) > 1:
            raise ShapeError(
                f"expected shapes that broadcast, got {' and '.join(map(str, shapes))}"
            )
        result.append(known.pop() if known else 1 if all(map(is_one, sizes)) else FREE)
    return tuple(result)


def require_broadcasts_to(shape: Shape, target: Shape, what: str) -> None:
    """Raises ShapeError, about `what`, unless `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != full for size, full in pairs):
        raise ShapeError(f"{what} must broadcast to {target}, got {shape}")


def require_rank(shape: Shape, rank: int, what: str) -> None:
    """Raises ShapeError, about `what`, unless the shape has this many axes."""
    if len(shape) != rank:
        raise ShapeError(f"{what} must have rank {rank}, got shape {shape}")


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front. One that is out of range raises ShapeError."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """`axis_index` for several axes, which must not repeat."""
    indices = tuple(axis_index(axis, rank) for axis in axes)
    if len(set(indices)) != len(indices):
        raise ShapeError(f"axes must not repeat, got {list(axes)}")
    return indices
