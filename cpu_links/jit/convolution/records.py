"""What the convolution kernels share: a record of named integers, and the epilogue."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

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

_AHEAD = 16  # pixels
_SHORT = 12  # operations, as in a bias, a residual and a clamp
_STREAM_BYTES = 1 << 23  # a smaller result is still in cache for its reader
_Variant = TypeVar("_Variant", bound=Hashable)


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
        return self.program.key, self.moves

    @property
    def moves(self) -> tuple[tuple[bool, str], ...]:
        """For each operand: whether it moves with the pixel, and how with the channel."""
        accesses = (loops.access(self.program, i, self.channels) for i in self.operands)
        by_pixel = (self.pixels.size == 1 or self.pixels.strides[i] != 0 for i in self.operands)
        return tuple(zip(by_pixel, accesses, strict=True))

    @property
    def operands(self) -> list[int]:
        return sorted(self.program.types)

    def words(self, arrays: Sequence[Array | None]) -> list[int]:
        words: list[int] = np.array([p.data for p in self.program.parameters]).view(int).tolist()
        for i in self.operands:
            array, _, offset = self.task.operands[i]
            words += [
                address(arrays[array]) + offset,
                self.pixels.strides[i],
                self.channels.strides[i],
            ]
        return words

    def streams(self, arrays: Sequence[Array | None]) -> bool:
        """Whether the result is best written past the cache: it is huge, and in whole lines."""
        (store,) = self.program.stages[0].stores
        starts = self.task.addresses(list(map(address, arrays)), 0)
        start, step = starts[store.operand], self.pixels.strides[store.operand]
        is_huge = self.pixels.size * step >= _STREAM_BYTES
        return is_huge and not (start | step) % 64 and starts.count(start) == 1


class Writer:
    """An epilogue inside a kernel, whose words are at the given address."""

    def __init__(self, code: Emitter, epilogue: Epilogue, words: Expr) -> None:
        self._code, self._program = code, epilogue.program
        for index, node in enumerate(self._program.parameters):
            code.bind(node, code.load(words + 8 * index, "float64"))
        for node in self._program.nodes:
            if node.level == ir.Level.UNIFORM:
                code.let(node)
        self._moves = dict(zip(epilogue.operands, epilogue.moves, strict=True))
        words += 8 * len(self._program.parameters)
        self._places = {
            operand: [code.load(words + 8 * (3 * index + k)) for k in range(3)]
            for index, operand in enumerate(epilogue.operands)
        }

    @property
    def images(self) -> list[Sequence[Expr]]:
        """The address, and bytes for each pixel, of all that lies like the result."""
        return [self._places[i][:2] for i, move in self._moves.items() if move == (True, "dense")]

    @property
    def is_short(self) -> bool:
        """Whether its code can be repeated, and leaves most registers free."""
        nodes = [node for node in self._program.nodes if node.level == ir.Level.ELEMENT]
        return len(nodes) <= _SHORT and not any(node.op in ir.TRANSCENDENTAL for node in nodes)

    def finish(
        self, rows: Sequence[tuple[Expr, Expr]], channel: Expr, streamed: Expr | None = None
    ) -> None:
        """Maps and stores each row's vector of results, at its pixel. A row may repeat.

        Told whether to stream, it prefetches too.
        """
        code, program, width = self._code, self._program, self._code.width_of(rows[0][0])
        (store,) = program.stages[0].stores
        loads = [node for node in program.nodes if node.op == "load"]

        def place(operand: int, pixel: Expr) -> Expr:
            (start, per_pixel, step), (moving, access) = self._places[operand], self._moves[operand]
            start += channel * (ir.size_of(program.types[operand]) if access == "dense" else step)
            return code.let(start + pixel * per_pixel if moving else start)

        def read(pixel: Expr, moving: bool) -> None:
            for node in (node for node in loads if self._moves[node.data][0] == moving):
                (_, per_pixel, stride), access = self._places[node.data], self._moves[node.data][1]
                at = place(node.data, pixel)
                if streamed and moving and access == "dense":
                    code.prefetch(at + per_pixel * _AHEAD, 2)
                code.bind(node, code.read(at, node.dtype, width, access, stride))

        with code.block():
            read(rows[0][1], moving=False)
            results = []  # all are computed before any is stored, which may be over an operand
            for vector, pixel in rows:
                with code.block():
                    code.bind(RESULT, vector)
                    read(pixel, moving=True)
                    results.append((place(store.operand, pixel), code.let(store.value, width)))
            if streamed and width == 16:
                with code.when(streamed):
                    for target, value in results:
                        code.store(target, value, streamed=True)
            with code.when(~streamed) if streamed and width == 16 else code.block():
                for target, value in results:
                    if streamed:
                        code.prefetch(target + self._places[store.operand][1] * _AHEAD, 2)
                    code.store(target, value)


_functions: dict[Hashable, int] = {}


def bind(
    body: Callable[[Emitter, Team, Any, _Variant], None],
    variant: _Variant,
    fields: Mapping[str, int],
    threads: int,
    epilogue: Epilogue | None = None,
    arrays: Sequence[Array | None] = (),
    table: Sequence[int] = (),
) -> Call:
    """A launch of `body(code, team, job, variant)`, which is compiled once for each variant.

    The job has the fields, the epilogue's `writer`, and the address of the `table`.
    """
    key = body, variant, tuple(fields), epilogue and epilogue.key
    words = [*fields.values(), *(epilogue.words(arrays) if epilogue else ())]
    if key not in _functions:
        code = Emitter()
        own = Team(code)
        job = SimpleNamespace(
            **{name: code.load(own.words + 8 * i) for i, name in enumerate(fields)}
        )
        job.writer = epilogue and Writer(code, epilogue, own.words + 8 * len(fields))
        job.table = own.words + 8 * len(words)
        body(code, own, job, variant)
        own.finish()
        _functions[key] = compiler.compile_function(code.source(), reduce_strength=not table)
    return team.launch(_functions[key], team.record([*words, *table], threads), threads)


def workers(code: Emitter, team: Team, job: Any) -> Iterator[Expr]:
    """Yields in a loop: the workers whose pieces this thread may take, its own first."""
    for owner in team.owners():
        with code.loop(owner, job.workers, team.threads) as worker:
            yield worker.index


def lanes_for(channels: int) -> int:
    """The last vector of a pixel overlaps the one before it, so none may be longer than a pixel."""
    return min(compiler.LANES, 1 << channels.bit_length() - 1)


def vectors(code: Emitter, count: Expr, lanes: int) -> Iterator[Expr]:
    """Yields in a loop: the first channel of each vector of a pixel."""
    with code.loop(0, count, lanes) as channel:
        yield code.let(ir.minimum(channel.index, count - lanes))


def within(index: Expr, size: Expr) -> Expr:
    """Whether 0 <= index < size."""
    return index.bitcast("uint64") < size.bitcast("uint64")


def fetch(code: Emitter, start: Expr, nbytes: Expr) -> None:
    """Prefetches a range of bytes."""
    with code.loop(start, start + nbytes, 64) as line:
        code.prefetch(line.index, 2)


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple
