"""Ops whose arguments may be Sizes. Each becomes a plain op once the feeds have told them."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from hetu_bn.core.dtypes import DType
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import FREE, Shape, broadcast
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size, evaluate, terms
from hetu_bn.graph.variables import PlaceholderOp
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.views import ReshapeLikeOp, ReshapeOp, reshaped_shape
from hetu_bn.ops.math.reduction import BroadcastToOp, SumToOp
from hetu_bn.ops.shape.indexing import index


class InputOp(PlaceholderOp):
    """An imported model's input. Its nodes rely on each size that it declares, the batch too."""


class SizedOp(CompositeOp):
    """`sizes` holds numbers and Sizes. Each of their `axes` has an input, read for its shape."""

    sizes: tuple[Any, ...]
    axes: tuple[Size, ...]

    @classmethod
    def of(cls, sizes: Sequence[Any], /, *inputs: Op, **attributes: Any) -> Self:
        """A node with these sizes, and these inputs before those that tell the sizes."""
        models = {term: term.node for term in terms(sizes) if term.node is not None}
        places = tuple(range(len(inputs), len(inputs) + len(models)))
        attributes.update(sizes=tuple(sizes), axes=tuple(models), shape_inputs=places)
        return cls(*inputs, *models.values(), **attributes)

    def numbers(self, input_shapes: Sequence[Shape]) -> tuple[Any, ...]:
        """What `sizes` stand for, with FREE for each that a feed has yet to tell."""
        pairs = zip(self.axes, self.shape_inputs, strict=True)
        lengths = {size: input_shapes[place][size.axis] for size, place in pairs}
        free = {size for size, length in lengths.items() if length is FREE}
        try:
            return tuple(
                evaluate(size, lengths) if free.isdisjoint(terms([size])) else FREE
                for size in self.sizes
            )
        except (ArithmeticError, ValueError) as error:
            raise ShapeError(f"its sizes cannot be computed: {error}") from None

    def integers(self, input_shapes: Sequence[Shape]) -> Shape:
        """`numbers`, for sizes that are whole."""
        return tuple(n if n is FREE else int(n) for n in self.numbers(input_shapes))


class ReshapeBySizesOp(SizedOp):
    """The first input in the shape `sizes`, of which one may be -1."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        to = self.integers(input_shapes)
        if any(size is FREE for size in to):
            return tuple(FREE if size == -1 else size for size in to)
        return reshaped_shape(input_shapes[0], to)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [ReshapeLikeOp(output_grad, self.inputs[0]), *[None] * len(self.axes)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return ReshapeOp(self.inputs[0], to=shape)


class ExpandOp(SizedOp):
    """The first input, repeated as if it were broadcast with an array of the shape `sizes`."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        sizes = self.integers(input_shapes)
        if any(size < 0 for size in sizes):
            raise ShapeError(f"no size may be negative, got {sizes}")
        return broadcast(input_shapes[0], sizes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [SumToOp(output_grad, self.inputs[0]), *[None] * len(self.axes)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return BroadcastToOp(self.inputs[0], ConstantOp(value=np.broadcast_to(False, shape)))


class SliceBySizesOp(SizedOp):
    """Python's slice of one axis of the first input. `sizes` are its start and stop."""

    is_linear = True
    axis: int
    step: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        shape, (start, stop) = list(input_shapes[0]), self.integers(input_shapes)
        is_free = any(size is FREE for size in (shape[self.axis], start, stop))
        shape[self.axis] = (
            FREE if is_free else len(range(shape[self.axis])[start : stop : self.step])
        )
        return tuple(shape)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        start, stop = self.integers(input_shapes)
        return index(self.inputs[0], (*[slice(None)] * self.axis, slice(start, stop, self.step)))


class SizesOp(SizedOp):
    """The numbers in `sizes` themselves, as a vector."""

    element_type: DType

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return (len(self.sizes),)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return ConstantOp(value=np.array(self.numbers(input_shapes)).astype(self.dtype))


class RangeOp(SizesOp):
    """NumPy's `arange`. `sizes` are its start, stop and step."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        start, stop, step = numbers = self.numbers(input_shapes)
        if any(number is FREE for number in numbers):
            return (FREE,)
        if not step or not math.isfinite((stop - start) / step):
            raise ShapeError(f"the range from {start} to {stop} in steps of {step} has no end")
        return (max(math.ceil((stop - start) / step), 0),)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        start, _, step = self.numbers(input_shapes)
        return ConstantOp(value=(start + step * np.arange(shape[0])).astype(self.dtype))


class AssumeOp(SizedOp):
    """The first input. Planning a run of this mode fails with `problem` if the one size is 0."""

    problem: str
    training: bool

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]

    def around(self, node: Op) -> Op:
        """The same check, on the way of another node."""
        return type(self)(node, *self.inputs[1:], **self.attributes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.around(output_grad), *[None] * len(self.axes)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if training == self.training and not all(self.numbers(input_shapes)):
            shapes = dict(zip(self.inputs[1:], input_shapes[1:], strict=True))
            got = " and ".join(f"{shape} for {name_of(node)}" for node, shape in shapes.items())
            raise self.error(ShapeError, f"{self.problem}; got shape {got}")
        return self.inputs[0]
