"""The sliding window that convolution and pooling share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.errors import ShapeError
from hetu_bn.graph.shapes import Shape

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    padding: Pair
    stride: Pair
    dilation: Pair = (1, 1)

    def output_size(self, image: Shape, kernel: Sequence[int]) -> Shape:
        sizes = []
        for axis in range(2):
            padded = image[2 + axis] + 2 * self.padding[axis]
            reach = (kernel[axis] - 1) * self.dilation[axis] + 1
            if padded < reach or kernel[axis] < 1:
                raise ShapeError(
                    f"the {kernel[0]}x{kernel[1]} window must fit in the input, "
                    f"got {image} with padding {self.padding}"
                )
            sizes.append((padded - reach) // self.stride[axis] + 1)
        return tuple(sizes)

    def blank(self, like: Array, fill: float = 0) -> tuple[Array, Array]:
        """A padded image, and the view of it without the padding."""
        n, c, h, w = like.shape
        top, left = self.padding
        whole = np.full_like(like, fill, shape=(n, c, h + 2 * top, w + 2 * left), order="C")
        return whole, whole[:, :, top : top + h, left : left + w]

    def padded(self, image: Array, fill: float = 0) -> Array:
        whole, inside = self.blank(image, fill)
        inside[...] = image
        return whole

    def taps(self, kernel: Sequence[int], output: Shape) -> Iterator[tuple[int, int, Any]]:
        """Each position in the window, with the index of all that it meets in the padded image."""
        for i, j in itertools.product(range(kernel[0]), range(kernel[1])):
            spans = zip((i, j), self.dilation, self.stride, output[2:], strict=True)
            index = (
                slice(k * gap, k * gap + (n - 1) * step + 1, step) for k, gap, step, n in spans
            )
            yield i, j, (..., *index)
