"""The three passes of a 1-D to 3-D convolution. The primitive chooses the filter's format."""

from collections.abc import Sequence

from cpu_links.onednn.library import Algorithm, Arg, Handle, Prop, load
from cpu_links.onednn.memory import Desc, any_format, dense, dims
from cpu_links.onednn.primitive import Primitive, attributes, describe, implementation_of
from hetu_bn.kernels.convolution import Convolution

_DIRECT = Algorithm.CONVOLUTION_DIRECT


def _image(shape: Sequence[int], dtype: str) -> Desc:
    return dense(shape, (0, *range(2, len(shape)), 1), dtype)


def grouped_shape(problem: Convolution) -> tuple[int, ...]:
    """The filter's shape to oneDNN, which gives the groups an axis of their own."""
    filters, *rest = problem.weight_shape
    groups = problem.groups
    return problem.weight_shape if groups == 1 else (groups, filters // groups, *rest)


def primitive(
    problem: Convolution,
    dtype: str,
    reference_filter: Desc | None = None,
    bias: bool = False,
    accumulate: bool = False,
    slope: float | None = None,
) -> Primitive:
    """Binds the pass's two inputs, any bias, and its output. Images are channels-last.

    With a `reference_filter`, it is oneDNN's slow reference kernel, on a filter in that format.
    The last three arguments are for the forward pass: see `attributes`.
    """
    x, y = _image(problem.x_shape, dtype), _image(problem.y_shape, dtype)
    weight = reference_filter or any_format(grouped_shape(problem), dtype)
    rows = ((axis.stride, axis.dilation - 1, axis.low, axis.high) for axis in problem.axes)
    window = list(map(dims, zip(*rows, strict=True)))

    def first_sound(kind: str, *args: object, attrs: Handle | None = None) -> Handle:
        descriptor = describe(f"convolution_{kind}", *args, attrs=attrs)
        while not _is_wanted(problem, kind, implementation_of(descriptor), bool(reference_filter)):
            load().dnnl_primitive_desc_next_impl(descriptor)  # reads `args` again
        return descriptor

    if problem.direction == "forward":
        descs = x, weight, dense([problem.filters], None, dtype) if bias else None, y
        attrs = attributes(accumulate, slope)
        found = first_sound(
            "forward", Prop.FORWARD_INFERENCE, _DIRECT, *descs, *window, attrs=attrs
        )
        return Primitive(found, [Arg.SRC, Arg.WEIGHTS, *([Arg.BIAS] if bias else []), Arg.DST])
    hint = first_sound("forward", Prop.FORWARD_TRAINING, _DIRECT, x, weight, None, y, *window)
    if problem.direction == "data":
        found = first_sound("backward_data", _DIRECT, x, weight, y, *window, hint)
        return Primitive(found, [Arg.DIFF_DST, Arg.WEIGHTS, Arg.DIFF_SRC])
    found = first_sound("backward_weights", _DIRECT, x, weight, None, y, *window, hint)
    return Primitive(found, [Arg.SRC, Arg.DIFF_DST, Arg.DIFF_WEIGHTS])


def _is_wanted(problem: Convolution, kind: str, implementation: str, reference: bool) -> bool:
    """Whether to take this implementation, or to go on to oneDNN's next one."""
    if reference:
        return implementation.startswith("ref")
    if problem.is_depthwise and implementation.startswith("brgconv_strided"):
        return False  # it makes a matmul of each channel, and is some 20 times slower
    if kind == "backward_weights" and len(problem.axes) == 3 and "avx512" in implementation:
        # With such padding of the depth, these give wrong sums and write out of bounds.
        depth = problem.axes[0]
        if 1 < depth.stride < depth.low or 0 < depth.high < depth.low:
            return False
    # With a stride, and fewer channels than a vector holds, the `jit_1x1` kernels write past
    # their scratch: https://github.com/uxlfoundation/oneDNN/issues/6035
    is_narrow = max(problem.stride) > 1 and problem.weight_shape[1] < 16
    return not (is_narrow and "jit_1x1" in implementation)
