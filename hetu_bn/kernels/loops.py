"""Where a kernel's operands lie, and the loops that cover its space in the order of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetu_bn.kernels import ir
from hetu_bn.kernels.program import Program

Shape = tuple[int, ...]


class Operand(NamedTuple):
    array: int  # its position among the arrays that the kernel is bound to
    strides: Shape  # in bytes, for each axis of the space; 0 where it broadcasts
    offset: int = 0


@dataclass(frozen=True)
class Task:
    """One space for a program to run over."""

    shape: Shape
    reduced: Shape  # axes; for a program without channels, all of them
    order: Shape  # the axes as the largest operands lie in memory, outermost first
    operands: Sequence[Operand]

    def is_empty(self, operand: Operand) -> bool:
        return any(
            step and not size for size, step in zip(self.shape, operand.strides, strict=True)
        )

    def addresses(self, starts: Sequence[int], zeros: int) -> list[int]:
        """From those of the arrays. An operand without elements reads its first one at `zeros`."""
        return [zeros if self.is_empty(x) else starts[x.array] + x.offset for x in self.operands]


class Loop(NamedTuple):
    size: int
    strides: Shape  # by operand

    def joined(self, inner: "Loop", operands: Sequence[int]) -> "Loop | None":
        """The two as one loop, if that suits these operands."""
        fits = all(self.strides[i] == inner.strides[i] * inner.size for i in operands)
        return Loop(self.size * inner.size, inner.strides) if fits else None


@dataclass(frozen=True)
class Nest:
    """`batch` and `channels` run over the channels, and the others over a channel's elements."""

    batch: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    rows: Loop
    channels: Loop
    inner: Loop
    # Whether neighbours in memory are along `inner`. If not, they are along `channels`.
    planes: bool

    @property
    def loops(self) -> tuple[Loop, ...]:
        return *self.batch, *self.outer, self.rows, self.channels, self.inner

    @property
    def batch_size(self) -> int:
        return math.prod(loop.size for loop in self.batch)

    @property
    def row_count(self) -> int:
        return math.prod(loop.size for loop in (*self.outer, self.rows))

    @property
    def size(self) -> int:
        return math.prod(loop.size for loop in self.loops)


def nest(task: Task) -> Nest:
    """Neighbouring axes of one kind become one loop wherever every operand allows it."""
    everyone, once = range(len(task.operands)), Loop(1, (0,) * len(task.operands))
    kept: list[Loop] = []
    reduced: list[Loop] = []
    latest, strides = reduced, [each.strides for each in task.operands]
    if 0 in task.shape:
        strides = [(0,) * len(task.shape) if task.is_empty(x) else x.strides for x in task.operands]
    for axis in task.order:
        if task.shape[axis] != 1:
            loop = Loop(task.shape[axis], tuple(each[axis] for each in strides))
            latest = reduced if axis in task.reduced else kept
            if latest and (both := latest[-1].joined(loop, everyone)):
                latest[-1] = both
            else:
                latest.append(loop)
    planes = latest is reduced
    inner = reduced.pop() if planes and reduced else once
    rows, channels = reduced.pop() if reduced else once, kept.pop() if kept else once
    if not math.prod(loop.size for loop in (*reduced, rows, inner)):
        reduced, rows, inner = [], once._replace(size=0), once
    return Nest((*kept,) or (once,), (*reduced,) or (once,), rows, channels, inner, planes)


def access(program: Program, operand: int, along: Loop) -> str:
    """How the operand moves along a vector: "dense", "same" or "strided"."""
    stride = along.strides[operand]
    if along.size <= 1 or stride == ir.size_of(program.types[operand]):
        return "dense"
    return "strided" if stride else "same"


def accesses(program: Program, along: Loop) -> tuple[tuple[int, str], ...]:
    return tuple((i, access(program, i, along)) for i in program.element_operands)
