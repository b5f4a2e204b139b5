"""A program and its tasks, as calls on arrays."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, PointerSetter, address, aligned
from cpu_links.jit import compiler, team, tiling
from cpu_links.jit.render import JOB, Variant, render, vector_width
from hetu_bn.kernels import ir, loops
from hetu_bn.kernels.loops import Loop, Nest, Task
from hetu_bn.kernels.program import Program

# A result this large outgrows a core's own cache, and would push its inputs out of the shared one.
STREAM_BYTES = 1 << 22

_functions: dict[tuple[str, Variant], int] = {}
_ZEROS = np.zeros(1)


def compiled(program: Program, variant: Variant) -> int:
    key = program.key, variant
    if key not in _functions:
        _functions[key] = compiler.compile_function(render(program, variant))
    return _functions[key]


def _variant(program: Program, nest: Nest, columns: Loop | None) -> Variant:
    accesses = loops.accesses(program, columns or nest.inner)
    return Variant(columns is None, accesses, len(nest.batch), len(nest.outer))


class _Job(NamedTuple):
    task: Task
    nest: Nest
    columns: Loop | None
    tiling: tiling.Tiling
    scratch: int  # its offset there


class Launch:
    """Runs a program over tasks that do not depend on each other."""

    def __init__(self, program: Program, tasks: Sequence[Task], threads: int) -> None:
        nests = [(task, loops.nest(task)) for task in tasks]
        self._program, self.scratch_bytes = program, 0
        self._threads = tiling.threads_for(program, sum(n.size for _, n in nests), threads)
        self._jobs: defaultdict[Variant, list[_Job]] = defaultdict(list)
        self._siblings: set[Variant] = (
            set()
        )  # that other sizes would use; compiled now, not mid-run
        self._places: defaultdict[int, list[tuple[Array, int, int]]] = defaultdict(list)
        for task, nest in nests:
            if not nest.batch_size * nest.channels.size:
                continue
            columns = tiling.as_columns(program, nest)
            if nest.planes and columns:
                self._siblings |= {_variant(program, nest, form) for form in (columns, None)}
                columns = columns if nest.inner.size < tiling.LINE else None
            cut = tiling.tile(program, nest, columns, self._threads)
            job = _Job(task, nest, columns, cut, self.scratch_bytes)
            self._jobs[_variant(program, nest, columns)].append(job)
            self.scratch_bytes += aligned(
                cut.scratch_bytes * (self._threads if cut.parts == 1 else 1)
            )

    @property
    def implementation(self) -> str:
        return "planes" if all(variant.planes for variant in self._jobs) else "columns"

    def bind(self, arrays: Sequence[Array | None], scratch: Array | None) -> list[Call]:
        """The caller keeps the arrays alive. They must be as large as the tasks say."""
        program, calls = self._program, []
        parameters = np.array([node.data for node in program.parameters]).view(np.int64).tolist()
        starts = list(map(address, arrays))
        self._places.clear()
        for variant in self._siblings:
            compiled(program, variant)
        for variant, jobs in self._jobs.items():
            words, places = [len(jobs), *parameters], []
            for job in jobs:
                for index, operand in enumerate(job.task.operands, len(words) + len(JOB)):
                    if not job.task.is_empty(operand):
                        places.append((operand, team.HEADER_WORDS + index))
                words += self._words(job, starts, address(scratch))
            record = team.record(words, self._threads)
            for operand, index in places:
                self._places[operand.array].append((record, index, operand.offset))
            calls.append(team.launch(compiled(program, variant), record, self._threads))
        return calls

    def pointer_setter(self, array: int) -> PointerSetter:
        """A new output must be aligned like the first, and apart from the inputs."""
        return functools.partial(_move, self._places, array)

    def _words(self, job: _Job, starts: Sequence[int], scratch: int) -> list[int]:
        nest, cut = job.nest, job.tiling
        addresses = job.task.addresses(starts, address(_ZEROS))
        rows = Loop(nest.rows.size // cut.copies, tuple(s * cut.copies for s in nest.rows.strides))
        inner = nest.inner if job.columns is None else job.columns._replace(size=1)
        streamed = 0
        for bit, store in enumerate(self._program.stages[-1].stores):
            if self._streams(job, store.operand, addresses):
                streamed |= 1 << bit
                if job.columns or nest.row_count > 1:
                    height = tiling.streamed_rows(cut, rows.strides[store.operand])
                    cut = cut._replace(apply_rows=height)
        words = [*cut, scratch + job.scratch, streamed, *addresses]
        for loop in (*nest.batch, *nest.outer, rows, nest.channels, inner):
            words += [loop.size, *loop.strides]
        return words

    def _streams(self, job: _Job, operand: int, addresses: Sequence[int]) -> bool:
        """A store past the cache need not read its line first, but must fill all of it."""
        program, nest, cut = self._program, job.nest, job.tiling
        size, width = ir.size_of(program.types[operand]), vector_width(program)
        if not compiler.IS_X86 or nest.size * size < STREAM_BYTES or width * size < 64:
            return False
        steps = [loop.strides[operand] for loop in (*nest.batch, *nest.outer)]
        steps += [nest.rows.strides[operand] * cut.copies, addresses[operand]]
        if job.columns is None or cut.chunks > 1:
            steps.append(nest.channels.strides[operand])
        # In place, or after an earlier pass, its lines have just been in use.
        written = any(s.operand == operand for stage in program.stages[:-1] for s in stage.stores)
        in_use = written or operator.countOf(addresses, addresses[operand]) > 1
        return not in_use and not any(step % 64 for step in steps)


def _move(places: dict[int, list[tuple[Array, int, int]]], array: int, start: int) -> None:
    for record, index, offset in places[array]:
        record[index] = start + offset
