"""Resizing with any of ONNX's conventions. `resize.py` has PyTorch's, on the same kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.errors import ShapeError
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape
from hetu_bn.ops.linear_map import LinearMapOp
from hetu_bn.ops.sized import SizedOp
from hetu_bn.ops.take import take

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

    def table(self, factor: float, old: int, new: int) -> tuple[Array, Array | None]:
        """The positions and weights for `take`."""
        centres = COORDINATES[self.coordinate_transformation_mode](np.arange(new), factor, old, new)
        if self.mode == "nearest":  # a tie must not turn on the division's rounding
            return ROUNDINGS[self.nearest_mode](centres.round(9)).clip(0, old - 1), None
        squeeze, a = min(factor, 1) if self.antialias else 1, self.cubic_coeff_a
        reach = math.ceil((2 if self.mode == "cubic" else 1) / squeeze)
        places = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
        d = np.abs(places - centres[:, None]) * squeeze
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
            weights = np.where(d <= 1, near, far * (d < 2))
        if self.exclude_outside:
            weights *= (places >= 0) & (places < old)
        return places.clip(0, old - 1), weights / weights.sum(1, keepdims=True)


class ResampleOp(SizedOp, LinearMapOp):
    """`sizes` has a new length, or a factor, for each of the axes `along`."""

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
        x, old = self.inputs[0], input_shapes[0]
        changes = sorted(zip(self.along, self._changes(input_shapes), strict=True))
        # The last axis has the shortest runs in memory, so it goes while the tensor is smallest.
        for axis, (factor, new) in changes[:: -1 if math.prod(shape) > math.prod(old) else 1]:
            if factor != 1:
                x = take(x, axis, *self.method.table(factor, old[axis], new))
        return x
