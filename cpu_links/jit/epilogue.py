"""An epilogue: the bias and the elementwise ops that a convolution applies as it stores.

For a matrix product, the pixels are its rows and the channels its columns.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cpu_links.calls import Array, address
from cpu_links.jit import target
from cpu_links.jit.emitter import Emitter
from hetu_bn.kernels import ir, loops
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.loops import Loop, Task
from hetu_bn.kernels.program import Program

# In an epilogue's program: the result of the convolution or the product.
RESULT = Expr("result", "float32", level=ir.Level.ELEMENT)

_AHEAD = 16  # how many pixels ahead its operands are prefetched
_SHORT = 12  # operations, as in a bias, a residual and a clamp
_STREAM_BYTES = 1 << 23  # a smaller result is still in cache for its reader


class Epilogue(NamedTuple):
    """A program with one store, over pixels and channels."""

    program: Program
    task: Task
    pixels: Loop
    channels: Loop

    @classmethod
    def of(cls, program: Program, task: Task, channel_axis: int) -> "Epilogue | None":
        """None unless each operand moves evenly from pixel to pixel."""
        nest = loops.nest(Task(task.shape, (channel_axis,), task.order, task.operands))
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
        """Its part of a kernel's record: the parameters, and each operand's address and strides."""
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
        return (
            target.current.streams
            and is_huge
            and not (start | step) % 64
            and starts.count(start) == 1
        )


class EpilogueCode:
    """Writes an epilogue into a kernel. `words` is where the record has `Epilogue.words`."""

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
        """Whether it is short enough to write out for each vector of a tile in registers."""
        nodes = [node for node in self._program.nodes if node.level == ir.Level.ELEMENT]
        return len(nodes) <= _SHORT and not any(node.op in ir.TRANSCENDENTAL for node in nodes)

    def finish(
        self, rows: Sequence[tuple[Expr, Expr]], channel: Expr, streamed: Expr | None = None
    ) -> None:
        """Applies the epilogue to vectors of results, and stores them.

        Each of `rows` is a vector and its pixel, which may be listed twice. `streamed` says at run
        time whether to store past the cache. If it is given, later pixels are prefetched too.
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
                    for at, value in results:
                        code.store(at, value, streamed=True)
            with code.when(~streamed) if streamed and width == 16 else code.block():
                for at, value in results:
                    if streamed:
                        code.prefetch(at + self._places[store.operand][1] * _AHEAD, 2)
                    code.store(at, value)
