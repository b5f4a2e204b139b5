"""The sliding window that convolution and pooling share, in 1 to 3 spatial axes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, require_rank
from hetu_bn.kernels.convolution import Axis
from hetu_bn.ops.base.arguments import bad_argument, integers

Pair = tuple[int, int]
Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Index = tuple[Any, ...]

_AXES = {1: "(N, C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


class _Sides(NamedTuple):
    """The padding of one axis, which summaries and errors show as a user would write it."""

    low: int
    high: int

    def __repr__(self) -> str:
        return repr(self.low if self.low == self.high else tuple(self))


def channels_last(rank: int) -> tuple[int, ...]:
    """The order in memory of a tensor (N, C, ...) whose channels lie side by side."""
    return (0, *range(2, rank), 1)


def per_axis(values: tuple[Any, ...], axes: int) -> tuple[Any, ...]:
    """A single entry stands for all axes."""
    return values * axes if len(values) == 1 else values


def spatial_axes(x: Shape, entries: int) -> int:
    """How many of them x has, which must suit arguments with this many entries."""
    if entries > 1:
        require_rank(x, entries + 2, f"for a {entries}-D window, the input {_AXES[entries]}")
    if len(x) - 2 not in _AXES:
        raise ShapeError(f"the input must be {' or '.join(_AXES.values())}, got shape {x}")
    return len(x) - 2


def taps(axes: Sequence[Axis]) -> Iterator[tuple[Index, Index, Index]]:
    """`Axis.taps` over all axes, as indices into the filter, the output and the image."""
    for parts in itertools.product(*(axis.taps() for axis in axes)):
        tap, outputs, pixels = ((..., *part) for part in zip(*parts, strict=True))
        yield tap, outputs, pixels


@dataclass(frozen=True)
class Window:
    """The tuples have one entry for each spatial axis, or a single one for all of them."""

    # (low, high) pairs; or "same", which gives ceil(size / stride) outputs and puts an odd
    # element of padding at the high end; or "same_lower", which puts it at the low end.
    padding: tuple[Pair, ...] | str
    stride: Shape
    dilation: Shape
    ceil_mode: bool = False

    def resolve(self, x: Shape, kernel: Shape) -> list[Axis]:
        """The window over an input of shape (N, C, ...). `kernel` has only the spatial sizes."""
        count = spatial_axes(x, len(self.stride))
        spans = (per_axis(values, count) for values in (kernel, self.stride, self.dilation))
        axes = [self._axis(i, *span) for i, span in enumerate(zip(x[2:], *spans, strict=True))]
        if any(axis.output < 1 or axis.kernel < 1 for axis in axes):
            size = "x".join(str(axis.kernel) for axis in axes)
            dilated = f" with dilation {self.dilation}" if max(self.dilation) > 1 else ""
            raise ShapeError(
                f"the {size} window{dilated} must fit in the input, "
                f"got {x} with padding {self.padding}"
            )
        return axes

    def spelled_out(self, x: Shape, kernel: Shape) -> "Window":
        """The one spelling that back ends get: numbers for each axis, and no idle ceil mode."""
        axes = self.resolve(x, kernel)
        padding = tuple(_Sides(axis.low, axis.high) for axis in axes)
        stride, dilation = zip(*((axis.stride, axis.dilation) for axis in axes), strict=True)
        overhangs = any(axis.end > axis.high for axis in axes)
        return Window(padding, stride, dilation, self.ceil_mode and overhangs)

    def _axis(self, index: int, size: int, kernel: int, stride: int, dilation: int) -> Axis:
        reach = (kernel - 1) * dilation + 1
        if isinstance(self.padding, str):
            total = max(reach - 1 - ((size - 1) % stride if stride > 1 else 0), 0)
            low = total // 2 if self.padding == "same" else (total + 1) // 2
            return Axis(size, kernel, stride, dilation, low, total - low)
        low, high = self.padding[index % len(self.padding)]
        # No window may start past the image.
        slack = min(stride - 1, reach - 1 - high) if self.ceil_mode else 0
        return Axis(size, kernel, stride, dilation, low, high, slack)


def sizes(name: str, value: Any, low: int = 1) -> Shape:
    """An argument that is one integer, or one for each spatial axis."""
    expected = "an integer, or one for each of 1 to 3 spatial axes"
    if isinstance(value, str):
        raise bad_argument(name, expected, value, wrong_type=True)
    values = integers(name, value, low)
    if len(values) not in _AXES:
        raise bad_argument(name, expected, value)
    return values


def _pairs(padding: Any) -> tuple[Pair, ...]:
    expected = '"same", "valid", an integer, or an integer or (low, high) for each of 1 to 3 axes'
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise bad_argument("padding", expected, padding)
        return (_Sides(0, 0),)
    entries = padding if isinstance(padding, Iterable) else [padding]
    sides = [integers("padding", entry, 0) for entry in entries]
    if len(sides) not in _AXES or any(len(side) not in (1, 2) for side in sides):
        raise bad_argument("padding", expected, padding)
    return tuple(_Sides(side[0], side[-1]) for side in sides)


def make_window(
    padding: Padding,
    stride: Sizes,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    axes: int = 1,
) -> Window:
    """From a user's arguments. `axes` above 1 is the number of spatial axes, if that is known."""
    given: dict[str, tuple[Any, ...]] = {
        "padding": _pairs(padding),
        "stride": sizes("stride", stride),
        "dilation": sizes("dilation", dilation),
    }
    count = axes if axes > 1 else max(map(len, given.values()))
    for (name, values), value in zip(given.items(), (padding, stride, dilation), strict=True):
        if len(values) not in (1, count):
            raise bad_argument(name, f"one value, or one for each of {count} spatial axes", value)
    pairs, steps, gaps = (per_axis(values, count) for values in given.values())
    is_same = isinstance(padding, str) and padding == "same"
    return Window("same" if is_same else pairs, steps, gaps, ceil_mode)
