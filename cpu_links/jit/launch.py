"""A program and its tasks, as launches on arrays."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cpu_links.calls import Array, Call, address, aligned
from cpu_links.jit import compiler, target, tiling
from cpu_links.jit.render import Variant, phase_of, render, vector_width
from cpu_links.jit.sharing import WHOLE, Split, split, team_size
from cpu_links.jit.table import Table
from hetu_bn.kernels import ir, loops
from hetu_bn.kernels.loops import Loop, Nest, Task
from hetu_bn.kernels.program import Program

# A result this large outgrows a core's own cache, and would push its inputs out of the shared one.
STREAM_BYTES = 1 << 22

_functions: dict[tuple[str, Variant, int], int] = {}
_ZEROS = np.zeros(1)
# What a channel's own values cost, and joining one part's sum, in elements of a pass.
_CHANNEL_WORK, _JOIN_WORK = 48, 8


def compiled(program: Program, variant: Variant) -> int:
    key = program.key, variant, vector_width(program)
    if key not in _functions:
        _functions[key] = compiler.compile_function(key, lambda: render(program, variant))
    return _functions[key]


def _variant(program: Program, nest: Nest, columns: Loop | None) -> Variant:
    accesses = loops.accesses(program, columns or nest.inner)
    return Variant(columns is None, accesses, len(nest.batch), len(nest.outer))


class _Job(NamedTuple):
    task: Task
    nest: Nest
    columns: Loop | None
    tiling: tiling.Tiling

    @property
    def chunks(self) -> int:
        return self.nest.batch_size * self.tiling.chunks

    @property
    def weight(self) -> int:
        """Its share of a launch. Even without elements, each unit has some."""
        return max(self.nest.size, 2 * self.chunks * self.tiling.parts)


class Launch:
    """Runs a program over tasks that do not depend on each other."""

    def __init__(self, program: Program, tasks: Sequence[Task], threads: int) -> None:
        self._program, self._threads = program, threads
        self._jobs: defaultdict[Variant, list[_Job]] = defaultdict(list)
        self._siblings = set[Variant]()  # that other sizes would use; compiled now, not mid-run
        for task in tasks:
            nest = loops.nest(task)
            if not nest.batch_size * nest.channels.size:
                continue
            columns = tiling.as_columns(program, nest)
            if nest.planes and columns:
                self._siblings |= {_variant(program, nest, form) for form in (columns, None)}
                columns = columns if nest.inner.size < tiling.LINE else None
            job = _Job(task, nest, columns, tiling.tile(program, nest, columns, threads))
            self._jobs[_variant(program, nest, columns)].append(job)
        self._splits = {variant: [*self._launches(jobs)] for variant, jobs in self._jobs.items()}
        self.scratch_bytes = max((sum(self._scratch(each)) for each in self._jobs), default=0)

    @property
    def implementation(self) -> str:
        return "planes" if all(variant.planes for variant in self._jobs) else "columns"

    def _launches(self, jobs: Sequence[_Job]) -> Iterator[Split]:
        program, threads = self._program, self._threads
        work = tiling.work(program, sum(job.nest.size for job in jobs))
        units = sum(job.chunks * job.tiling.parts for job in jobs)
        whole = split(work, units, threads)
        if all(job.tiling.parts == 1 for job in jobs):
            yield whole
            return
        for depth, stage in enumerate(program.stages):
            if stage.channel_roots:
                joined = len(program.stages[depth - 1].reductions) * _JOIN_WORK
                work = sum(
                    job.chunks * job.tiling.slots * (_CHANNEL_WORK + joined * job.tiling.parts)
                    for job in jobs
                )
                workers = min(team_size(work, threads), units)
                yield Split(workers, workers, phase_of(depth, False))
            if stage.pass_roots:
                yield whole._replace(phase=phase_of(depth, True))

    def _scratch(self, variant: Variant) -> Iterator[int]:
        """For each job: slots for each of its chunks or, if those go in one go, for each worker."""
        jobs, first = self._jobs[variant], self._splits[variant][0]
        for job in jobs:
            owners = first.workers if first.phase == WHOLE else job.chunks
            yield aligned(job.tiling.scratch_bytes * owners)

    def bind(self, arrays: Sequence[Array | None], scratch: Array | None) -> list[Call]:
        """The arrays must be as large as the tasks say."""
        program, tables = self._program, []
        parameters = np.array([node.data for node in program.parameters]).view(np.int64).tolist()
        starts = list(map(address, arrays))
        for variant in self._siblings:
            compiled(program, variant)
        for variant, jobs in self._jobs.items():
            words, start, own = [], 0, address(scratch)
            for job, nbytes in zip(jobs, self._scratch(variant), strict=True):
                words += [start, job.weight, *self._words(job, starts, own)]
                start, own = start + job.weight, own + nbytes
            words = [len(jobs), start, *parameters, *words]
            tables.append(Table.launching(compiled(program, variant), words, self._splits[variant]))
        return [Table.joined(tables)]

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
        words = [*cut, scratch, streamed, *addresses]
        for loop in (*nest.batch, *nest.outer, rows, nest.channels, inner):
            words += [loop.size, *loop.strides]
        return words

    def _streams(self, job: _Job, operand: int, addresses: Sequence[int]) -> bool:
        """A store past the cache need not read its line first, but must fill all of it."""
        program, nest, cut = self._program, job.nest, job.tiling
        size, width = ir.size_of(program.types[operand]), vector_width(program)
        if not target.current.streams or nest.size * size < STREAM_BYTES or width * size < 64:
            return False
        steps = [loop.strides[operand] for loop in (*nest.batch, *nest.outer)]
        steps += [nest.rows.strides[operand] * cut.copies, addresses[operand]]
        if job.columns is None or cut.chunks > 1:
            steps.append(nest.channels.strides[operand] * cut.grain)
        # In place, or after an earlier pass, its lines have just been in use.
        written = any(s.operand == operand for stage in program.stages[:-1] for s in stage.stores)
        in_use = written or operator.countOf(addresses, addresses[operand]) > 1
        return not in_use and not any(step % 64 for step in steps)
