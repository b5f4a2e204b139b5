"""Resizing one axis after the other, with PyTorch's or ONNX's conventions for the coordinates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.core.dtypes import Array, DType, floating
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import FREE, Shape, require_rank
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument, choice, flag, number
from hetu_bn.ops.base.basic import cast_op
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.nn.window import Sizes, per_axis, sizes, spatial_axes
from hetu_bn.ops.shape.sized import SizedOp
from hetu_bn.ops.shape.take import take

# The rank of the input that each mode takes; None for any.
_RANKS = {"nearest": None, "linear": 3, "bilinear": 4, "trilinear": 5, "bicubic": 4}
CUBIC_A = -0.75  # the slope of PyTorch's cubic kernel at distance 1
# For each output along an axis: the inputs that it reads, and their weights unless it reads one.
Table = tuple[Array, Array | None]


def _cubic(d: Array, a: float) -> Any:
    """Keys' cubic convolution kernel with the slope `a`, at the distances `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, far * (d < 2))


def _resized(x: Op, old: Shape, new: Shape, tables: Mapping[int, Table | None]) -> Op:
    # The last axis has the shortest runs in memory, so it goes while the tensor is smallest.
    for axis in sorted(tables, reverse=math.prod(new) > math.prod(old)):
        if table := tables[axis]:
            x = take(x, axis, *table)
    return x


class InterpolateOp(CompositeOp):
    """PyTorch's `interpolate`, to `size`, by `factors`, or else to the size of a second input."""

    is_linear = True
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

    def table(self, axis: int, old: int, new: int) -> Table | None:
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
        return places.clip(0, old - 1), _cubic(distances, CUBIC_A) if is_cubic else 1 - distances

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        old = input_shapes[0]
        tables = {axis: self.table(axis, old[axis], shape[axis]) for axis in range(2, len(shape))}
        return _resized(cast_op(self.inputs[0], self.dtype), old, shape, tables)


# Where output `i` lies in the input, given the factor and the old and new lengths.
COORDINATES: dict[str, Any] = {
    "asymmetric": lambda i, factor, old, new: i / factor,
    "half_pixel": lambda i, factor, old, new: (i + 0.5) / factor - 0.5,
    "pytorch_half_pixel": lambda i, factor, old, new: ((i + 0.5) / factor - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda i, factor, old, new: (
        (i + 0.5 - new / 2) / factor + old / 2 - 0.5
    ),
    "align_corners": lambda i, factor, old, new: i * (old - 1) / max(new - 1, 1),
}
ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
}


class Method(NamedTuple):
    """The attributes of ONNX's `Resize`, with its defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    keep_aspect_ratio_policy: str = "stretch"

    def table(self, factor: float, old: int, new: int) -> Table:
        """The positions and weights for `take`."""
        centres = COORDINATES[self.coordinate_transformation_mode](np.arange(new), factor, old, new)
        if self.mode == "nearest":  # a tie must not turn on the division's rounding
            return ROUNDINGS[self.nearest_mode](centres.round(9)).clip(0, old - 1), None
        squeeze, a = min(factor, 1) if self.antialias else 1, self.cubic_coeff_a
        reach = math.ceil((2 if self.mode == "cubic" else 1) / squeeze)
        places = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
        d = np.abs(places - centres[:, None]) * squeeze
        weights = _cubic(d, a) if self.mode == "cubic" else np.maximum(1 - d, 0)
        if self.exclude_outside:
            weights *= (places >= 0) & (places < old)
        return places.clip(0, old - 1), weights / weights.sum(1, keepdims=True)


class ResampleOp(SizedOp):
    """ONNX's `Resize`. `sizes` has a new length, or a factor, for each of the axes `along`."""

    is_linear = True
    along: tuple[int, ...]
    by_factors: bool
    method: Method

    def _changes(self, input_shapes: Sequence[Shape]) -> list[tuple[Any, int]]:
        """The factor and the new length of each axis."""
        pairs = list(
            zip(self.numbers(input_shapes), (input_shapes[0][a] for a in self.along), strict=True)
        )
        if not all(n is FREE or 0 < n < 2**40 for pair in pairs for n in pair):
            raise ShapeError(f"cannot resize {input_shapes[0]} by {self.numbers(input_shapes)}")
        factors = [
            FREE if n is FREE or old is FREE else n if self.by_factors else n / old
            for n, old in pairs
        ]
        policy, rounding = self.method.keep_aspect_ratio_policy, 0.0
        if not self.by_factors:
            if policy == "stretch":
                return [
                    (factor, n if n is FREE else int(n))
                    for factor, (n, _) in zip(factors, pairs, strict=True)
                ]
            is_free = any(factor is FREE for factor in factors)
            common = FREE if is_free else (min if policy == "not_larger" else max)(factors)
            factors, rounding = [common] * len(pairs), 0.5
        return [
            # In float32, as runtimes do: 10 times the float32 nearest to 0.7 is then 7.
            (factor, FREE if factor is FREE else int(np.float32(factor * old) + rounding))
            for factor, (_, old) in zip(factors, pairs, strict=True)
        ]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        new = dict(
            zip(self.along, (length for _, length in self._changes(input_shapes)), strict=True)
        )
        return tuple(new.get(axis, size) for axis, size in enumerate(input_shapes[0]))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        old, changes = input_shapes[0], zip(self.along, self._changes(input_shapes), strict=True)
        tables = {
            axis: self.method.table(factor, old[axis], new)
            for axis, (factor, new) in changes
            if factor != 1
        }
        return _resized(self.inputs[0], old, shape, tables)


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
    if (size is None) == (scale_factor is None):
        raise bad_argument("exactly one of size and scale_factor", "given", (size, scale_factor))
    if flag("align_corners", align_corners) and mode == "nearest":
        raise bad_argument("align_corners", "False for mode 'nearest'", align_corners)
    return InterpolateOp(
        input,
        *([size] if isinstance(size, Op) else []),
        size=None if size is None or isinstance(size, Op) else sizes("size", size),
        factors=None if scale_factor is None else _factors(scale_factor),
        mode=choice("mode", mode, _RANKS),
        align_corners=bool(align_corners),
        ctx=ctx,
    )
