"""Max pooling as generated kernels, for what no library has. It is the same for the CPU and a GPU.

There is one pass for each tap of the window, over the outputs for which that tap meets the image.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpu_links.calls import aligned
from hetu_bn.backends.shared.generated import Generator
from hetu_bn.backends.steps import Offer, Options, Step, plain, strides
from hetu_bn.core.devices import Call
from hetu_bn.core.shapes import Shape
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.nn.pooling import MaxPool2dGatherOp, MaxPool2dGradientOp, MaxPoolingPass
from hetu_bn.ops.nn.window import Index, taps

_WHOLE = (...,)


class _Tensor(NamedTuple):
    """One of the step's inputs or outputs, or a part of its scratch."""

    array: int
    shape: Shape
    dtype: str


class _Passes:
    """Collects maps over slices of tensors, which all lie in memory like the step's first input."""

    def __init__(self, op: MaxPoolingPass, step: Step) -> None:
        self._step, self._order = step, step.inputs[0].order
        self._work: list[tuple[Program, list[Task]]] = []
        self._operands: list[Operand] = []
        self._shape: Shape = ()
        values = enumerate(step.inputs + step.outputs)
        self.tensors = [_Tensor(i, value.shape, value.dtype.name) for i, value in values]
        self._axes = op.axes(step.inputs[0].shape)

    def scratch(self, shape: Shape, dtype: str) -> _Tensor:
        self.tensors.append(_Tensor(len(self.tensors), shape, dtype))
        return self.tensors[-1]

    def taps(self) -> Iterator[tuple[int, tuple[Index, Index, Index]]]:
        """Each tap's number, with its index into the kernel, the outputs and the pixels."""
        return enumerate(taps(self._axes))

    def _operand(self, tensor: _Tensor, index: Index) -> int:
        slices = [*[slice(None)] * (len(tensor.shape) + 1 - len(index)), *index[1:]]
        spans = [range(size)[part] for size, part in zip(tensor.shape, slices, strict=True)]
        steps = strides(tensor.shape, self._order, ir.size_of(tensor.dtype))
        pairs = list(zip(spans, steps, strict=True))
        offset = sum(span.start * step for span, step in pairs)
        self._operands.append(Operand(tensor.array, tuple(s.step * n for s, n in pairs), offset))
        self._shape = tuple(map(len, spans))
        return len(self._operands) - 1

    def load(self, tensor: _Tensor, index: Index = _WHOLE) -> Expr:
        """`tensor[index]`, for the next `store`."""
        value = ir.load(self._operand(tensor, index), tensor.dtype)
        return value.astype(ir.arithmetic_type(tensor.dtype))

    def store(self, values: dict[_Tensor, Expr], index: Index = _WHOLE) -> None:
        """Adds a pass that sets `tensor[index]` for each of these."""
        stores = [Store(self._operand(t, index), v.astype(t.dtype)) for t, v in values.items()]
        task = Task(self._shape, plain(self._shape), self._order, self._operands)
        self._work.append((Program(stores), [task]))
        self._operands = []

    def kernel(self, generator: Generator, options: Options) -> Offer:
        step, order = self._step, self._order
        layouts = {
            "input_layouts": dict.fromkeys(range(len(step.inputs)), order),
            "output_layouts": {0: order},
        }
        kernel = generator.kernel(step, self._work, options, implementation="taps", **layouts)
        own = self.tensors[len(step.inputs) + 1 :]
        sizes = (aligned(math.prod(tensor.shape) * ir.size_of(tensor.dtype)) for tensor in own)
        *starts, end = itertools.accumulate(sizes, initial=0)

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            parts = [scratch[start:] if end else None for start in starts]
            return kernel.bind(inputs, [*outputs, *parts], None)  # maps need no scratch themselves

        return dataclasses.replace(kernel, bind=bind, scratch_bytes=end)


def _at_maxima(passes: _Passes, chosen: _Tensor, values: _Tensor | None) -> None:
    """Stores `values` where each window has its maximum or, without them, that tap's number."""
    x = passes.tensors[0]
    maxima = passes.scratch(chosen.shape, "float64" if x.dtype == "float64" else "float32")
    empty = -math.inf if values is x else 0  # for a window that meets only padding
    passes.store({maxima: ir.parameter(-math.inf), chosen: ir.parameter(empty)})
    for number, (_, outputs, pixels) in reversed(list(passes.taps())):
        candidate, best = passes.load(x, pixels).real, passes.load(maxima, outputs)
        # The last NaN wins, or else the first of the largest values.
        wins = (candidate >= best) | (candidate.ne(candidate) & best.eq(best))
        old = passes.load(chosen, outputs)
        new = (passes.load(values, pixels) if values else ir.parameter(number)).astype(old.dtype)
        choices = {maxima: ir.select(wins, candidate, best), chosen: ir.select(wins, new, old)}
        passes.store(choices, outputs)


def max_pooling(generator: Generator, op: MaxPoolingPass, step: Step, options: Options) -> Offer:
    """The rule for max pooling and for each of its derivatives."""
    passes = _Passes(op, step)
    x, *others, out = passes.tensors
    if not isinstance(op, MaxPool2dGradientOp):
        _at_maxima(passes, out, others[0] if isinstance(op, MaxPool2dGatherOp) else x)
        return passes.kernel(generator, options)
    (dy,) = others
    winners, sums = passes.scratch(dy.shape, "int32"), passes.scratch(x.shape, "float64")
    _at_maxima(passes, winners, None)
    passes.store({sums: ir.parameter(0)})
    for number, (_, outputs, pixels) in passes.taps():
        wins = passes.load(winners, outputs).eq(ir.parameter(number).astype("int32"))
        share = ir.select(wins, passes.load(dy, outputs).wide, 0)
        passes.store({sums: passes.load(sums, pixels) + share}, pixels)
    passes.store({out: passes.load(sums)})
    return passes.kernel(generator, options)
