"""The three passes of a 1-D to 3-D convolution. The primitive chooses the filter's format."""

from collections.abc import Sequence
from dataclasses import dataclass

from cpu_links.onednn.library import Algorithm, Arg, Handle, Prop, load
from cpu_links.onednn.memory import Desc, any_format, dense, dims
from cpu_links.onednn.primitive import Primitive, attributes, describe, implementation_of

_DIRECT = Algorithm.CONVOLUTION_DIRECT


def _image(shape: Sequence[int], dtype: str) -> Desc:
    return dense(shape, (0, *range(2, len(shape)), 1), dtype)


@dataclass(frozen=True)
class Convolution:
    """Its images are channels-last."""

    source_shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    stride: Sequence[int]
    dilation: Sequence[int]
    low: Sequence[int]  # padding
    high: Sequence[int]
    groups: int = 1
    dtype: str = "float32"
    # Asks for oneDNN's slow reference kernel, on a filter in this format.
    reference_filter: Desc | None = None

    def forward(
        self, bias: bool = False, accumulate: bool = False, slope: float | None = None
    ) -> Primitive:
        """Binds source, filter, bias if there is one, result."""
        attrs = attributes(accumulate, slope)
        descriptor = self._describe_forward(Prop.FORWARD_INFERENCE, bias, attrs)
        return Primitive(descriptor, [Arg.SRC, Arg.WEIGHTS, *[Arg.BIAS] * bias, Arg.DST])

    def backward_data(self) -> Primitive:
        """Binds the result's gradient, filter, the source's gradient."""
        descs = self._source(), self._filter(), self._result()
        descriptor = self._describe("backward_data", _DIRECT, *descs, *self._backward())
        return Primitive(descriptor, [Arg.DIFF_DST, Arg.WEIGHTS, Arg.DIFF_SRC])

    def backward_filter(self) -> Primitive:
        """Binds source, the result's gradient, the filter's gradient."""
        descs = self._source(), self._filter(), None, self._result()
        descriptor = self._describe("backward_weights", _DIRECT, *descs, *self._backward())
        return Primitive(descriptor, [Arg.SRC, Arg.DIFF_DST, Arg.DIFF_WEIGHTS])

    @property
    def grouped_filter_shape(self) -> tuple[int, ...]:
        """oneDNN gives a grouped filter a leading axis."""
        filters, *rest = self.filter_shape
        if self.groups == 1:
            return self.filter_shape
        return (self.groups, filters // self.groups, *rest)

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each from one channel to one channel."""
        return self.groups > 1 and self.filter_shape[:2] == (self.groups, 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of the result comes from the same pixel of the source alone."""
        return max(*self.filter_shape[2:], *self.stride) == 1 and not any((*self.low, *self.high))

    def _source(self) -> Desc:
        return _image(self.source_shape, self.dtype)

    def _result(self) -> Desc:
        return _image(self.result_shape, self.dtype)

    def _filter(self) -> Desc:
        return self.reference_filter or any_format(self.grouped_filter_shape, self.dtype)

    def _window(self) -> tuple[object, ...]:
        gaps = [step - 1 for step in self.dilation]
        return dims(self.stride), dims(gaps), dims(self.low), dims(self.high)

    def _backward(self) -> tuple[object, ...]:
        return *self._window(), self._describe_forward(Prop.FORWARD_TRAINING, False, None)

    def _describe_forward(self, prop: Prop, bias: bool, attrs: Handle | None) -> Handle:
        bias_desc = dense(self.filter_shape[:1], None, self.dtype) if bias else None
        descs = self._source(), self._filter(), bias_desc, self._result()
        return self._describe("forward", prop, _DIRECT, *descs, *self._window(), attrs=attrs)

    def _describe(self, kind: str, *args: object, attrs: Handle | None = None) -> Handle:
        descriptor = describe(f"convolution_{kind}", *args, attrs=attrs)
        while self._passes_over(kind, implementation_of(descriptor)):
            load().dnnl_primitive_desc_next_impl(descriptor)  # reads `args` again
        return descriptor

    def _passes_over(self, kind: str, implementation: str) -> bool:
        if self.reference_filter:
            return not implementation.startswith("ref")
        if self.is_depthwise and implementation.startswith("brgconv_strided"):
            return True  # it makes a matmul of each channel, and is some 20 times slower
        if kind == "backward_weights" and len(self.stride) == 3 and "avx512" in implementation:
            # These lose their place in such padding of the depth: wrong sums, and stray writes.
            low = self.low[0]
            if 1 < self.stride[0] < low or 0 < self.high[0] < low:
                return True
        # With a stride, and fewer channels than a vector holds, the `jit_1x1` kernels write past
        # their scratch: https://github.com/uxlfoundation/oneDNN/issues/6035
        return "jit_1x1" in implementation and max(self.stride) > 1 and self.filter_shape[1] < 16
