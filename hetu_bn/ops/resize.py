"""Resizing in 1 to 3 spatial axes, one axis after the other, with PyTorch's coordinates."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType, floating
from hetu_bn.errors import ShapeError
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape, require_rank
from hetu_bn.ops.arguments import bad_argument, flag, number
from hetu_bn.ops.basic import cast_op
from hetu_bn.ops.linear_map import LinearMapOp
from hetu_bn.ops.take import take
from hetu_bn.ops.window import Sizes, per_axis, sizes, spatial_axes
from hetu_bn.placement import Ctx

# The rank of the input that each mode takes; None for any.
_RANKS = {"nearest": None, "linear": 3, "bilinear": 4, "trilinear": 5, "bicubic": 4}
CUBIC_A = -0.75  # the slope of the cubic kernel at distance 1


def _cubic(distance: Array) -> Any:
    near = ((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance**2 + 1
    far = CUBIC_A * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far)


class InterpolateOp(LinearMapOp):
    """The new size is `size`, or follows from `factors`, or else is that of a second input."""

    shape_inputs = (1,)
    size: Shape | None
    factors: tuple[float, ...] | None
    mode: str
    align_corners: bool

    def output_dtypes(self) -> tuple[DType, ...]:
        dtype = self.inputs[0].dtype
        return (dtype if self.mode == "nearest" else floating(dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x = input_shapes[0]
        if rank := _RANKS[self.mode]:
            require_rank(x, rank, f"for mode {self.mode!r}, the input")
        count = spatial_axes(x, 1)
        given = self.size or self.factors
        if given and len(given) not in (1, count):
            name = "size" if self.size else "scale_factor"
            raise ShapeError(f"{name} must have an entry for each spatial axis of {x}, got {given}")
        if self.factors:
            pairs = zip(x[2:], per_axis(self.factors, count), strict=True)
            new = tuple(FREE if old is FREE else math.floor(old * factor) for old, factor in pairs)
        elif self.size:
            new = per_axis(self.size, count)
        else:
            require_rank(input_shapes[1], len(x), "the node that gives the size")
            new = input_shapes[1][2:]
        if any(size < 1 for size in (*x[2:], *new)):
            raise ShapeError(f"no spatial axis may be empty, got {x[2:]} resized to {new}")
        return (*x[:2], *new)

    def spacing(self, axis: int, old: int, new: int) -> float:
        """How far apart two outputs lie on this axis, in elements of the input."""
        if self.align_corners:
            return (old - 1) / max(new - 1, 1)
        return 1 / self.factors[(axis - 2) % len(self.factors)] if self.factors else old / new

    def table(self, axis: int, old: int, new: int) -> tuple[Array, Array | None] | None:
        """The positions and weights for `take`; None if the axis stays as it is."""
        spacing, outputs = self.spacing(axis, old, new), np.arange(new)
        if old == new and (spacing == 1 or self.mode.endswith("linear")):
            return None
        if self.mode == "nearest":  # in float32, so that ties fall as in PyTorch
            places = outputs.astype(np.float32) * np.float32(spacing)
            return np.minimum(places.astype(np.int64), old - 1), None
        centres = outputs * spacing if self.align_corners else (outputs + 0.5) * spacing - 0.5
        is_cubic = self.mode == "bicubic"
        centres = (centres if is_cubic else np.maximum(centres, 0))[:, None]
        places = np.floor(centres) + ([-1, 0, 1, 2] if is_cubic else [0, 1])
        distances = np.abs(places - centres)
        return places.clip(0, old - 1), _cubic(distances) if is_cubic else 1 - distances

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        x, old = self.inputs[0], input_shapes[0]
        if x.dtype != self.dtype:
            x = cast_op(x, self.dtype)
        # The last axis has the shortest runs in memory, so it goes while the tensor is smallest.
        axes = range(2, len(shape))
        for axis in reversed(axes) if math.prod(shape) > math.prod(old) else axes:
            if table := self.table(axis, old[axis], shape[axis]):
                x = take(x, axis, *table)
        return x


def _factors(value: Any) -> tuple[float, ...]:
    given = value if isinstance(value, Iterable) and not isinstance(value, Op) else [value]
    factors = tuple(number("scale_factor", factor) for factor in given)
    if not factors or not all(0 < factor < math.inf for factor in factors):
        raise bad_argument("scale_factor", "a positive number, or one for each spatial axis", value)
    return factors


def interpolate_op(
    input: Op,
    size: Sizes | Op | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "bicubic",
    align_corners: bool = False,
    ctx: Ctx = None,
) -> Op:
    """Resizes the spatial axes, like PyTorch's `interpolate`. Give `size` or `scale_factor`.

    Args:
        input: (N, C, ...), with 1 to 3 spatial axes.
        size: One integer, one for each spatial axis, or a node whose spatial shape is taken.
        scale_factor: One number, or one for each spatial axis. Sizes are rounded down.
        mode: "nearest" for any rank and type; "linear", "bilinear" or "trilinear" for 1, 2 or 3
            spatial axes; "bicubic" for 2.
        align_corners: Whether the centres of the corner pixels stay in place, rather than the
            edges of the image. Not for "nearest".

    Example:
        >>> x = ht.Variable("x", value=[[[0.0, 4.0]]])
        >>> doubled = ht.interpolate_op(x, scale_factor=2, mode="linear")
        >>> ht.Executor([doubled]).run()[0].asnumpy().tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    if not isinstance(mode, str) or mode not in _RANKS:
        raise bad_argument("mode", f"one of {', '.join(map(repr, _RANKS))}", mode)
    if (size is None) == (scale_factor is None):
        raise bad_argument("exactly one of size and scale_factor", "given", (size, scale_factor))
    if flag("align_corners", align_corners) and mode == "nearest":
        raise bad_argument("align_corners", "False for mode 'nearest'", align_corners)
    return InterpolateOp(
        input,
        *([size] if isinstance(size, Op) else []),
        size=None if size is None or isinstance(size, Op) else sizes("size", size),
        factors=None if scale_factor is None else _factors(scale_factor),
        mode=mode,
        align_corners=bool(align_corners),
        ctx=ctx,
    )
