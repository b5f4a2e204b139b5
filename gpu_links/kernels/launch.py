"""A program and its tasks, as launches on CuPy arrays."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.kernels import compiler
from gpu_links.kernels.compiler import THREADS
from gpu_links.kernels.render import PACK, Variant, phases, render
from hetu_bn.kernels import ir, loops
from hetu_bn.kernels.loops import Nest, Task
from hetu_bn.kernels.program import Program

# Enough blocks for a few waves on the largest chips, each with enough packs to repay its start.
_BLOCKS, _PACKS_PER_THREAD = 2048, 8
_MOST_WORDS = 500  # a kernel's argument may have 4 KiB

_sources: dict[tuple[str, Variant], str] = {}


class _Grid(NamedTuple):
    """See sweep.cuh. It depends on the shape alone, not on the chip."""

    groups: int
    parts: int
    team: int


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _grid(nest: Nest, width: int) -> _Grid:
    slots = nest.batch_size * nest.channels.size
    if nest.planes:
        packs = nest.row_count * nest.inner.size // width
        team = min(THREADS, _power_of_two(packs / 2))
    else:
        packs, slots = nest.row_count, slots // width
        team = min(THREADS // min(32, _power_of_two(slots)), _power_of_two(packs))
    groups = math.ceil(slots * team / THREADS)
    parts = min(math.ceil(packs / (team * _PACKS_PER_THREAD)), _BLOCKS // groups)
    return _Grid(groups, max(parts, 1), team)


class _Job(NamedTuple):
    nest: Nest
    scratch: int  # the address of its own part
    addresses: Sequence[int]


class Launch:
    """Runs a program over tasks that do not depend on each other.

    Tasks share a launch, as far as they can share the rendered code.
    """

    def __init__(self, program: Program, tasks: Sequence[Task]) -> None:
        self._program = program
        nests = ((task, loops.nest(task)) for task in tasks)
        self._tasks = [(task, nest) for task, nest in nests if nest.batch_size * nest.channels.size]
        sizes = (_scratch_bytes(program, nest) for _, nest in self._tasks)
        *self._offsets, self.scratch_bytes = itertools.accumulate(sizes, initial=0)

    @property
    def implementation(self) -> str:
        """Whether a thread's neighbours read the same channel, or the next ones."""
        return "planes" if all(nest.planes for _, nest in self._tasks) else "columns"

    def bind(self, arrays: Sequence[Any], scratch: Any) -> list[Call]:
        """The launches, in order. The arrays must be as large as the tasks say."""
        zeros = None if all(n.size for _, n in self._tasks) else cuda.cupy().asarray(np.zeros(2))
        starts, shared = list(map(cuda.address, arrays)), defaultdict(list)
        for offset, (task, nest) in zip(self._offsets, self._tasks, strict=True):
            addresses = task.addresses(starts, cuda.address(zeros))
            job = _Job(nest, cuda.address(scratch) + offset, addresses)
            shared[self._variant(job)].append(job)
        return [
            call
            for variant, jobs in shared.items()
            for call in self._launches(variant, jobs, keep=(arrays, scratch, zeros))
        ]

    def _variant(self, job: _Job) -> Variant:
        nest = job.nest
        accesses = loops.accesses(self._program, nest.inner if nest.planes else nest.channels)
        others = [*nest.batch, *nest.outer, nest.rows, *([nest.channels] if nest.planes else [])]

        def is_aligned(operand: int) -> bool:
            alignment = min(16, PACK * ir.size_of(self._program.types[operand]))
            steps = [job.addresses[operand], *(loop.strides[operand] for loop in others)]
            return not any(step % alignment for step in steps)

        width = _widest(nest) if all(is_aligned(i) for i, how in accesses if how == "dense") else 1
        return Variant(nest.planes, accesses, len(nest.batch), len(nest.outer), width)

    def _launches(self, variant: Variant, jobs: Sequence[_Job], keep: object) -> list[Call]:
        needed = phases(self._program)
        if self._program.reductions and any(_grid(j.nest, variant.width).parts > 1 for j in jobs):
            # Blocks cannot wait for each other, so if they share a channel, each phase is a launch.
            return [self._launch(variant, jobs, phase, phase, keep) for phase in needed]
        return [self._launch(variant, jobs, needed[0], needed[-1], keep)]

    def _launch(
        self, variant: Variant, jobs: Sequence[_Job], first: int, last: int, keep: object
    ) -> Call:
        """One launch, of the phases from `first` to `last`."""
        program, blocks, words = self._program, 0, list[int]()
        only_channels = first == last and first % 2
        for nest, scratch, addresses in jobs:
            grid = _grid(nest, variant.width)
            words += [blocks, *grid, scratch, *addresses]
            words += [word for loop in nest.loops for word in (loop.size, *loop.strides)]
            blocks += grid.groups if only_channels else grid.groups * grid.parts
        if len(jobs) > 1 or len(words) + len(program.parameters) > _MOST_WORDS:
            table = cuda.cupy().asarray(np.array(words, np.int64))
            variant, keep = variant._replace(table=True), (keep, table)
            words = [cuda.address(table), len(jobs)]
        if (program.key, variant) not in _sources:
            _sources[program.key, variant] = render(program, variant)
        numbers = [node.data for node in program.parameters]
        source = _sources[program.key, variant]
        return compiler.launch(source, blocks, [first, last, *numbers, *words], keep)


def _scratch_bytes(program: Program, nest: Nest) -> int:
    """Room for the saved values and the partial sums of each channel."""
    if not program.reductions:
        return 0
    parts = max(_grid(nest, width).parts for width in {1, _widest(nest)})
    rows = len(program.saved) + len(program.reductions) * parts
    return 8 * nest.batch_size * nest.channels.size * rows


def _widest(nest: Nest) -> int:
    """The pack that the sizes allow."""
    return 1 if (nest.inner if nest.planes else nest.channels).size % PACK else PACK
