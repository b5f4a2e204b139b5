"""Ops that apply one formula to many tensors, such as all of a model's weights, in one launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hetu_bn.core.dtypes import DType
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate
from hetu_bn.kernels.ir import Expr


class Job(NamedTuple):
    """One use of a formula. The entries are positions among the op's inputs or outputs."""

    tensors: Sequence[int]  # inputs of one shape
    scalars: Sequence[int | tuple[int, int]]  # inputs of one number, or (vector, element)
    outputs: Sequence[int]  # of the tensors' shape, unless `element` is given
    element: int | None = None  # the formula gives sums, for this element of each output

    @property
    def numbers(self) -> list[tuple[int, int]]:
        """For each of the scalars, its input and its element there."""
        return [each if isinstance(each, tuple) else (each, 0) for each in self.scalars]


class Pass(NamedTuple):
    """A formula, from a job's tensors and then its scalars to its outputs, and its jobs."""

    formula: Callable[[Sequence[Expr]], Sequence[Expr]]
    jobs: Sequence[Job]


def counting(counter: int) -> Pass:
    """Adds 1 to the input at this position, for the output at the same position."""
    return Pass(lambda operands: [operands[0] + 1], [Job([counter], [], [counter])])


class ForEachOp(Builtin):
    """An op that is described by `passes`. Its outputs are the variables that it writes, if any."""

    @property
    def implementation(self) -> str:
        """The name of the kernel, as plans show it."""
        return "map" if self.writes else "sums"

    def passes(self) -> Sequence[Pass]:
        """In the order in which they run. An output may overwrite the variable that it is for."""
        raise NotImplementedError

    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(self.inputs[i].dtype for i in self.writes)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return tuple(input_shapes[i] for i in self.writes)

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        for formula, jobs in self.passes():
            for job in jobs:
                arrays = [inputs[i] for i in job.tensors]
                arrays += [inputs[i].reshape(-1)[at, ...] for i, at in job.numbers]
                loads = [ir.load(i, array.dtype.name) for i, array in enumerate(arrays)]
                shape = arrays[0].shape
                values = evaluate(formula(loads), arrays, shape, tuple(range(len(shape))))
                for index, value in zip(job.outputs, values, strict=True):
                    if job.element is None:
                        outputs[index][...] = value
                    else:
                        outputs[index][job.element] = value.reshape(())
