"""What the convolution kernels share: a record of named integers, and the epilogue."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, address
from cpu_links.jit import compiler, team
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.team import Team
from hetu_bn.kernels import ir, loops
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.loops import Loop, Task
from hetu_bn.kernels.program import Program

# In an epilogue's program: the convolution's own result.
RESULT = Expr("result", "float32", level=ir.Level.ELEMENT)


class Epilogue(NamedTuple):
    """A program with one store, over pixels and channels."""

    program: Program
    task: Task
    pixels: Loop
    channels: Loop

    @classmethod
    def of(cls, program: Program, task: Task) -> "Epilogue | None":
        """None unless each operand moves evenly from pixel to pixel."""
        nest = loops.nest(Task(task.shape, (1,), task.order, task.operands))
        if nest.batch_size > 1:
            return None
        return cls(program, task, nest.channels, nest.inner)

    @property
    def key(self) -> Hashable:
        return self.program.key, self._moves()

    def _moves(self) -> tuple[tuple[bool, str], ...]:
        """For each operand: whether it moves with the pixel, and how with the channel."""
        accesses = (loops.access(self.program, i, self.channels) for i in self._operands)
        by_pixel = (self.pixels.size == 1 or self.pixels.strides[i] != 0 for i in self._operands)
        return tuple(zip(by_pixel, accesses, strict=True))

    @property
    def _operands(self) -> list[int]:
        return sorted(self.program.types)

    def words(self, arrays: Sequence[Array | None]) -> list[int]:
        words: list[int] = np.array([p.data for p in self.program.parameters]).view(int).tolist()
        for i in self._operands:
            array, _, offset = self.task.operands[i]
            words += [
                address(arrays[array]) + offset,
                self.pixels.strides[i],
                self.channels.strides[i],
            ]
        return words

    def writer(self, code: Emitter, words: Expr) -> Callable[[Expr, Expr, Expr], None]:
        """Gives `finish(vector, pixel, channel)`, which maps a vector of results and stores it."""
        program, count = self.program, len(self.program.parameters)
        for index, node in enumerate(program.parameters):
            code.bind(node, code.load(words + 8 * index, "float64"))
        for node in program.nodes:
            if node.level == ir.Level.UNIFORM:
                code.let(node)
        moves = dict(zip(self._operands, self._moves(), strict=True))
        places = {
            operand: [code.load(words + 8 * (count + 3 * index + k)) for k in range(3)]
            for index, operand in enumerate(self._operands)
        }
        (store,) = program.stages[0].stores

        def finish(vector: Expr, pixel: Expr, channel: Expr) -> None:
            def at(operand: int) -> Expr:
                (start, per_pixel, per_channel), (moving, access) = places[operand], moves[operand]
                step = ir.size_of(program.types[operand]) if access == "dense" else per_channel
                return (start + pixel * per_pixel if moving else start) + channel * step

            width = code.width_of(vector)
            with code.block():
                code.bind(RESULT, vector)
                for node in (node for node in program.nodes if node.op == "load"):
                    stride, access = places[node.data][2], moves[node.data][1]
                    code.bind(node, code.read(at(node.data), node.dtype, width, access, stride))
                code.store(at(store.operand), store.value, width)

        return finish


Body = Callable[[Emitter, Team, Any], None]
_functions: dict[Hashable, int] = {}


def bind(
    body: Body,
    lanes: int,
    fields: Mapping[str, int],
    threads: int,
    epilogue: Epilogue | None = None,
    arrays: Sequence[Array | None] = (),
) -> Call:
    """A launch of `body(code, team, job)`. The job has the fields, `lanes` and `finish`."""
    key = body, lanes, tuple(fields), epilogue and epilogue.key
    if key not in _functions:
        code = Emitter()
        own = Team(code)
        job = SimpleNamespace(
            **{name: code.load(own.words + 8 * i) for i, name in enumerate(fields)}
        )
        job.lanes, job.finish = (
            lanes,
            epilogue and epilogue.writer(code, own.words + 8 * len(fields)),
        )
        body(code, own, job)
        _functions[key] = compiler.compile_function(code.source(), reduce_strength=True)
    record = team.record([*fields.values(), *(epilogue.words(arrays) if epilogue else ())])
    return team.launch(_functions[key], record, threads)


def lanes_for(*channels: int) -> int:
    """The last vector of a pixel overlaps the one before it, so none may be longer than a pixel."""
    return compiler.LANES if min(channels) >= compiler.LANES else 8


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple
