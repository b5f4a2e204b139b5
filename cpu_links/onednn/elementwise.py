"""Unary and binary maps, and copies between formats."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from cpu_links.calls import Array, Call, aligned
from cpu_links.onednn.library import Algorithm, Arg, Handle, Prop, engine
from cpu_links.onednn.memory import Desc, dense
from cpu_links.onednn.primitive import Primitive, attributes, describe


def unary(algorithm: Algorithm, desc: Desc, alpha: float = 0.0, beta: float = 0.0) -> Primitive:
    """Binds source, result."""
    descriptor = describe(
        "eltwise_forward", Prop.FORWARD_TRAINING, algorithm, desc, desc, alpha, beta
    )
    return Primitive(descriptor, [Arg.SRC, Arg.DST])


def unary_backward(algorithm: Algorithm, desc: Desc, alpha: float = 0.0) -> Primitive:
    """Binds the forward source, the result's gradient, the source's gradient."""
    hint = unary(algorithm, desc, alpha).descriptor
    descriptor = describe("eltwise_backward", algorithm, desc, desc, desc, alpha, 0.0, hint)
    return Primitive(descriptor, [Arg.SRC, Arg.DIFF_DST, Arg.DIFF_SRC])


def binary(algorithm: Algorithm, left: Desc, right: Desc) -> Primitive:
    """Binds left, right (which may broadcast), and a result in the left's format."""
    return Primitive(
        describe("binary", algorithm, left, right, left), [Arg.SRC, Arg.SRC_1, Arg.DST]
    )


def broadcasting(algorithm: Algorithm, left: Sequence[int], right: Sequence[int]) -> Primitive:
    """`binary` for two row-major arrays of these shapes; `right` has 1 where it broadcasts."""
    # The kernel guesses its loop from the strides, so it gets no axis that it can do without.
    axes = [(size, other) for size, other in zip(left, right, strict=True) if size != 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda sizes: sizes[1] == 1)]
    shapes = ([math.prod(sizes[side] for sizes in run) for run in runs] for side in (0, 1))
    return binary(algorithm, *(dense(shape or [1]) for shape in shapes))


def relu(desc: Desc, slope: float) -> Primitive:
    """Binds the source twice, then the result."""
    # max(x, x) only carries the post-ops, which an eltwise primitive does not take.
    attrs = attributes(slope=slope)
    descriptor = describe("binary", Algorithm.BINARY_MAX, desc, desc, desc, attrs=attrs)
    return Primitive(descriptor, [Arg.SRC, Arg.SRC_1, Arg.DST])


def reorder(source: Desc, result: Desc) -> Primitive:
    """Binds source, result."""
    args = source, engine(), result, engine(), attributes()
    descriptor = Handle("primitive_desc", "reorder_primitive_desc_create", *args)
    return Primitive(descriptor, [Arg.SRC, Arg.DST])


class Widened:
    """A float32 stand-in, kept in scratch memory, for a contiguous half-precision array."""

    def __init__(self, size: int, dtype: str) -> None:
        narrow, wide = dense([size], dtype=dtype), dense([size])
        self._widen, self._narrow = reorder(narrow, wide), reorder(wide, narrow)
        self._end = aligned(wide.nbytes)
        extra = max(self._widen.scratch_bytes, self._narrow.scratch_bytes)
        self.scratch_bytes = self._end + aligned(extra)

    def reading(self, array: Array, scratch: Array) -> tuple[Array, Call]:
        """The stand-in, and the call that fills it."""
        wide = np.ndarray(array.shape, np.float32, scratch)
        return wide, self._widen.bind([array, wide], scratch[self._end :])

    def writing(self, array: Array, scratch: Array) -> tuple[Array, Call]:
        """The stand-in, and the call that rounds it into `array`."""
        wide = np.ndarray(array.shape, np.float32, scratch)
        return wide, self._narrow.bind([wide, array], scratch[self._end :])
