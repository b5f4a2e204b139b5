"""One pass of a convolution whose sizes are known, as every back end gets it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

Shape = tuple[int, ...]
# What a pass computes: y, or the gradient of x or of the weight. "data" is also the transposed
# convolution.
Direction = Literal["forward", "data", "filter"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Axis:
    """A window along one axis of an image whose size is known."""

    size: int
    kernel: int
    stride: int
    dilation: int
    low: int
    high: int
    slack: int = 0  # how far beyond the padding a last window may reach, in ceil mode

    @property
    def reach(self) -> int:
        """How many input positions a window spans, with its dilation."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def output(self) -> int:
        """The number of windows."""
        return (self.low + self.size + self.high + self.slack - self.reach) // self.stride + 1

    @property
    def end(self) -> int:
        """The high padding that gives the same output without ceil mode."""
        return max(self.high, (self.output - 1) * self.stride + self.reach - self.low - self.size)

    @property
    def is_even(self) -> bool:
        """Whether the low padding, put on both sides, gives the same output."""
        return (self.size + 2 * self.low - self.reach) // self.stride + 1 == self.output

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each place in the kernel, the outputs for which it meets the image, and where it does."""
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.low
            first = max(-(offset // self.stride), 0)
            last = min((self.size - 1 - offset) // self.stride, self.output - 1)
            if first <= last:
                start, stop = first * self.stride + offset, last * self.stride + offset + 1
                yield tap, slice(first, last + 1), slice(start, stop, self.stride)


def forward_roles(direction: Direction, first: _T, second: _T, out: _T) -> tuple[_T, _T, _T]:
    """Which of a pass's two inputs and its output stand for x, the weight and y."""
    if direction == "forward":
        return first, second, out
    return (out, second, first) if direction == "data" else (first, out, second)


@dataclass(frozen=True)
class Convolution:
    """In every direction, the sizes are those of the forward pass `y = convolve(x, weight)`."""

    direction: Direction
    batch: int
    channels: int  # of x
    filters: int  # the channels of y
    groups: int
    axes: tuple[Axis, ...]

    @property
    def x_shape(self) -> Shape:
        return self.batch, self.channels, *(axis.size for axis in self.axes)

    @property
    def weight_shape(self) -> Shape:
        return self.filters, self.channels // self.groups, *self.kernel

    @property
    def y_shape(self) -> Shape:
        return self.batch, self.filters, *(axis.output for axis in self.axes)

    @property
    def source_shape(self) -> Shape:
        """Of the image that the window slides over, which for the data's gradient is y."""
        return self.y_shape if self.direction == "data" else self.x_shape

    @property
    def result_shape(self) -> Shape:
        """Of the other image."""
        return self.x_shape if self.direction == "data" else self.y_shape

    @property
    def kernel(self) -> Shape:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def stride(self) -> Shape:
        return tuple(axis.stride for axis in self.axes)

    @property
    def dilation(self) -> Shape:
        return tuple(axis.dilation for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        return any(axis.low or axis.high for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each from one channel to one channel."""
        return self.groups == self.channels == self.filters > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of y comes from the same pixel of x alone."""
        return max(*self.kernel, *self.stride) == 1 and not self.is_padded

    @property
    def flops(self) -> int:
        """Multiplications and additions, which are as many in each direction."""
        return 2 * math.prod(self.y_shape) * math.prod(self.weight_shape[1:])
