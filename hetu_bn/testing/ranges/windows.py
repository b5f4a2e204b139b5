"""Ranges for convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

import hetu_bn as ht
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.testing.draws import Drawing, Signature
from hetu_bn.testing.ranges.common import FLAG, Cases, optional


def _spatial_axes(d: Drawing) -> int:
    return d.pick("spatial axes", [2, 1, 3])


def per_axis(
    name: str, values: Sequence[Any], rare: Sequence[Any] = ()
) -> Callable[[Drawing], Any]:
    """One value for all spatial axes, or another one on some of them."""

    def make(d: Drawing) -> Any:
        common = d.pick(name, values, rare)
        if not d.pick(f"{name} by axis", FLAG):
            return common
        return [
            d.pick(f"{name} {i}", [*values[i + 1 :], *values[: i + 1]])
            for i in range(_spatial_axes(d))
        ]

    return make


def _listed(d: Drawing, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * _spatial_axes(d)


_KERNEL = per_axis("kernel", [3, 2, 1, 4, 5], [7, 11])
_STRIDE = per_axis("stride", [1, 2, 3], [4, 7])
_DILATION = per_axis("dilation", [1, 2], [3, 5])


def _padding(d: Drawing) -> Any:
    kind = d.pick("padding kind", ["even", "valid", "same", "uneven"])
    if kind == "uneven":
        pairs = [(0, 1), (2, 0), (1, 2), (1, 1)]
        return [d.pick(f"sides {i}", pairs) for i in range(_spatial_axes(d))]
    return per_axis("padding", [1, 0, 2], [3, 6])(d) if kind == "even" else kind


def _image(d: Drawing, channels: int, dtype: Any = None) -> Op:
    sizes = [d.size(f"size {i}", (7, 6, 5)[i], least=1) for i in range(_spatial_axes(d))]
    return d.tensor((d.size("batch", 2), channels, *sizes), dtype)


def images(d: Drawing) -> Op:
    """(N, C, ...) with 1 to 3 spatial axes."""
    return _image(d, d.size("channels", 3), d.element_type())


def _groups(d: Drawing) -> int:
    return d.pick("groups", [1, 2, 3, 16])


def _per_group(d: Drawing) -> tuple[int, int]:
    """The input and output channels of one group."""
    if d.pick("depthwise", FLAG):
        return 1, d.pick("multiplier", [1, 2])
    return d.size("channels", 3, least=1), d.size("filters", 4, least=1)


def _convolved(d: Drawing) -> Op:
    return _image(d, _groups(d) * _per_group(d)[0], d.element_type())


def _filter(d: Drawing) -> Op:
    channels, filters = _per_group(d)
    return d.tensor((_groups(d) * filters, channels, *_listed(d, _KERNEL(d))), d.element_type())


def _transposed_filter(d: Drawing) -> Op:
    channels, filters = _per_group(d)
    return d.tensor((_groups(d) * channels, filters, *_listed(d, _KERNEL(d))), d.element_type())


def _output_padding(d: Drawing) -> list[int]:
    limits = map(max, _listed(d, _STRIDE(d)), _listed(d, _DILATION(d)))
    wanted = _listed(d, per_axis("output_padding", [0, 1, 2])(d))
    is_same = _padding(d) == "same"
    return [0 if is_same else min(n, limit - 1) for n, limit in zip(wanted, limits, strict=True)]


def layer_shapes(d: Drawing) -> tuple[Shape, Shape]:
    """The input and filter of a layer as networks have them, for which fast kernels are written."""
    d.allow_more()
    channels = d.size("channels", 8, among=(3, 16, 24, 32, 64, 128))
    filters = d.size("filters", 8, among=(16, 20, 32, 64, 128))
    side = d.size("side", 8, among=(4, 7, 14, 16, 28, 32))
    kernel = d.pick("kernel", [3, 1], [5, 7])
    sizes = (side, side) if d.pick("spatial axes", [2], [1]) == 2 else (side * side,)
    weight = (channels, 1) if d.pick("depthwise", [False], [True]) else (filters, channels)
    batch = d.size("batch", 2, among=(1, 4, 8, 16))
    return (batch, channels, *sizes), (*weight, *[kernel] * len(sizes))


def layer(weights: Callable[[Drawing, Shape], Op]) -> Signature:
    """A convolution of `layer_shapes`, whose filter and bias come from `weights`."""
    return Signature(
        ht.conv_op,
        x=lambda d: d.tensor(layer_shapes(d)[0]),
        weight=lambda d: weights(d, layer_shapes(d)[1]),
        bias=optional(lambda d: weights(d, layer_shapes(d)[1][:1]), "bias"),
        stride=[1, 2],
        padding=lambda d: d.pick("padded", [True, False]) * (layer_shapes(d)[1][-1] // 2),
        dilation=[1],
        groups=lambda d: layer_shapes(d)[0][1] // layer_shapes(d)[1][1],
    )


def _mode(d: Drawing) -> str:
    linear = ["linear", "bilinear", "trilinear"][_spatial_axes(d) - 1]
    return d.pick("mode", [linear, "nearest", *(["bicubic"] if _spatial_axes(d) == 2 else [])])


_CONVOLUTION = {
    "bias": optional(
        lambda d: d.tensor((_groups(d) * _per_group(d)[1],), d.element_type()), "bias"
    ),
    "stride": _STRIDE,
    "padding": _padding,
    "dilation": _DILATION,
    "groups": _groups,
}
_POOLING = {
    "x": images,
    "kernel_size": _KERNEL,
    "stride": per_axis("stride", [2, 1, 3], [None, 7]),
    "padding": _padding,
    "ceil_mode": FLAG,
}
_NEW_SIZE = per_axis("new size", [3, 1, 2, 7, 16])
_FACTOR = per_axis("factor", [2, 0.5, 1, 1.7, 3])

CASES: Cases = {
    "conv": Signature(ht.conv_op, x=_convolved, weight=_filter, **_CONVOLUTION),
    "conv_layer": layer(Drawing.tensor),
    "conv_transpose": Signature(
        ht.conv_transpose_op,
        x=_convolved,
        weight=_transposed_filter,
        output_padding=_output_padding,
        **_CONVOLUTION,
    ),
    "max_pool": Signature(ht.max_pool_op, dilation=_DILATION, **_POOLING),
    "avg_pool": Signature(ht.avg_pool_op, count_include_pad=[True, False], **_POOLING),
    "adaptive_avg_pool": Signature(ht.adaptive_avg_pool_op, x=images, output_size=_NEW_SIZE),
    "resize": Signature(
        ht.interpolate_op,
        input=images,
        size=lambda d: None if d.pick("by factor", FLAG) else _NEW_SIZE(d),
        scale_factor=lambda d: _FACTOR(d) if d.pick("by factor", FLAG) else None,
        mode=_mode,
        align_corners=lambda d: _mode(d) != "nearest" and d.pick("align_corners", FLAG),
    ),
}
