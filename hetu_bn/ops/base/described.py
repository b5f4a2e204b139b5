"""Ops that are written in the kernel language, and so run, and fuse, on every device."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate

_T = TypeVar("_T")


class Domain(NamedTuple):
    """The space that an op's kernel runs over.

    A form is a value's shape with axes of size 1 added or dropped, so that it broadcasts to the
    space. With one axis more in front, it is several such values, which `describe` has as a list.
    """

    shape: Shape
    reduced: Shape | None  # axes; None for an op that has no channels
    inputs: Sequence[Shape]  # forms
    outputs: Sequence[Shape]
    box: tuple[slice, ...] | None = None  # the part that is read of the one input
    repeats: int = 1  # without channels: how many elements share one value of the input

    @property
    def channel_size(self) -> int:
        """How many elements each reduction combines."""
        return self.repeats * math.prod(self.shape[axis] for axis in self.reduced or ())


def per_channel(shape: Shape, reduced: Sequence[int]) -> Shape:
    """The shape with size 1 on the `reduced` axes."""
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


class DescribedOp(Builtin):
    """An op whose `describe` gives its formula, from which every back end makes its kernel."""

    # A fused step holds at most one such op, and goes by its name.
    leads: ClassVar[bool] = False
    reduces: ClassVar[bool] = False

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        """From the shapes, without shape-only inputs. By default, NumPy's broadcasting."""
        shape = outputs[0]
        return Domain(shape, None, [(1,) * (len(shape) - len(s)) + s for s in inputs], outputs)

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        """The outputs, in any type. The first is stored as `dtype`; a channel has `size` values."""
        raise NotImplementedError

    def replay(self, inputs: Sequence[_T], outputs: Sequence[_T]) -> tuple[Op, list[_T]] | None:
        """An op without reductions, and its inputs, that gives the first output once more."""
        return None if self.reduces else (self, list(inputs))

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        domain = self.domain(
            [x.shape for x in inputs], [() if y is None else y.shape for y in outputs]
        )
        rank, arrays = len(domain.shape), list[Any]()

        def load(array: Any) -> Any:
            arrays.append(array)
            return ir.load(len(arrays) - 1, array.dtype.name)

        given = [x[domain.box] if domain.box else x for x in inputs]
        shaped = [x.reshape(form) for x, form in zip(given, domain.inputs, strict=True)]
        loads = [list(map(load, x)) if x.ndim > rank else load(x) for x in shaped]
        dtype = self.dtype if outputs[0] is None else outputs[0].dtype
        results = self.describe(loads, dtype.name, domain.channel_size)
        needed = [i for i, out in enumerate(outputs) if out is not None]
        roots = [results[i].astype(outputs[i].dtype.name) for i in needed]
        values = evaluate(roots, arrays, domain.shape, domain.reduced or ())
        for i, value in zip(needed, values, strict=True):
            outputs[i][...] = np.broadcast_to(value, domain.outputs[i]).reshape(outputs[i].shape)
