"""Max and average pooling, forward and backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from cpu_links.calls import Array, Call, aligned
from cpu_links.onednn.library import Arg, Handle, Prop
from cpu_links.onednn.memory import Desc, dims
from cpu_links.onednn.primitive import Primitive, describe
from hetu_bn.kernels.native import chain


class Mode(IntEnum):
    """oneDNN's algorithms for pooling."""

    MAX = 511
    AVERAGE_WITH_PADDING = 767
    AVERAGE_WITHOUT_PADDING = 1023


@dataclass(frozen=True)
class Pooling:
    mode: Mode
    source: Desc
    result: Desc
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    low: Sequence[int]  # padding
    high: Sequence[int]

    def forward(self) -> Primitive:
        """Binds source, result."""
        return Primitive(self.describe_forward(Prop.FORWARD_INFERENCE), [Arg.SRC, Arg.DST])

    def backward(self, *extra: Arg) -> Primitive:
        """Binds the result's gradient, the source's gradient."""
        hint = self.describe_forward(Prop.FORWARD_TRAINING)
        descriptor = describe("pooling_backward", *self._arguments(), hint)
        return Primitive(descriptor, [Arg.DIFF_DST, Arg.DIFF_SRC, *extra])

    def describe_forward(self, prop: Prop) -> Handle:
        return describe("pooling_forward", prop, *self._arguments())

    def _arguments(self) -> tuple[object, ...]:
        gaps = [step - 1 for step in self.dilation]
        window = self.stride, self.kernel, gaps, self.low, self.high
        return self.mode, self.source, self.result, *map(dims, window)


class MaxPoolingBackward:
    """Finds the maxima again, so that the forward pass has nothing to hand over."""

    def __init__(self, pooling: Pooling) -> None:
        descriptor = pooling.describe_forward(Prop.FORWARD_TRAINING)
        self._find = Primitive(descriptor, [Arg.SRC, Arg.DST, Arg.WORKSPACE])
        self._spread = pooling.backward(Arg.WORKSPACE)
        self._maxima_end = aligned(pooling.result.nbytes)
        self._places_end = self._maxima_end + aligned(self._find.desc(Arg.WORKSPACE).nbytes)
        self.implementation = self._spread.implementation
        self.scratch_bytes = self._places_end + max(
            self._find.scratch_bytes, self._spread.scratch_bytes
        )

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """Binds source, the result's gradient, the source's gradient."""
        source, grad, out = arrays
        maxima, places = scratch[: self._maxima_end], scratch[self._maxima_end : self._places_end]
        rest = scratch[self._places_end :]
        find = self._find.bind([source, maxima, places], rest)
        return chain([find, self._spread.bind([grad, out, places], rest)])
