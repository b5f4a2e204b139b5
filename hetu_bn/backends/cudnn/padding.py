"""cuDNN pads both ends of an axis alike. Whatever is uneven goes into a copy of the image."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from hetu_bn.backends.cupy.scratch import array_in
from hetu_bn.backends.steps import Order, Value
from hetu_bn.core.devices import Call, aligned
from hetu_bn.kernels.convolution import Axis


class EvenImage:
    """What cuDNN sees of an image: `shape`, and `axes` that are padded alike at both ends.

    If that takes a copy, it lies in the first `scratch_bytes` of the scratch memory.
    """

    def __init__(self, image: Value, axes: Sequence[Axis], order: Order) -> None:
        evened, ours, theirs = [], [], []
        for axis in axes:
            even = axis.low if axis.is_even else max(min(axis.low, axis.end), 0)
            before, after = (0, 0) if axis.is_even else (axis.low - even, axis.end - even)
            shared = max(axis.size + min(after, 0), 0)  # a negative padding crops
            size = before + axis.size + after
            evened.append(dataclasses.replace(axis, size=size, low=even, high=even, slack=0))
            ours.append(slice(shared))
            theirs.append(slice(before, before + shared))
        self.axes = tuple(evened)
        self.shape = (*image.shape[:2], *(axis.size for axis in evened))
        self.is_copy = not all(axis.is_even for axis in axes)
        self.scratch_bytes = (
            aligned(math.prod(self.shape) * image.dtype.itemsize) if self.is_copy else 0
        )
        self._order, self._ours, self._theirs = order, (..., *ours), (..., *theirs)

    def reading(self, image: Any, scratch: Any, fill: float = 0) -> tuple[Any, list[Call]]:
        """The array for cuDNN to read, and the calls to make before it does."""
        if not self.is_copy:
            return image, []
        copy = array_in(scratch, self.shape, image.dtype, self._order)

        def pad() -> None:
            copy[...] = fill
            copy[self._theirs] = image[self._ours]

        return copy, [pad]

    def writing(self, image: Any, scratch: Any) -> tuple[Any, list[Call]]:
        """The array for cuDNN to write, and the calls to make after it has."""
        if not self.is_copy:
            return image, []
        copy = array_in(scratch, self.shape, image.dtype, self._order)
        covered = image[self._ours]

        def crop() -> None:
            if covered.shape != image.shape:
                image[...] = 0
            covered[...] = copy[self._theirs]

        return copy, [crop]
