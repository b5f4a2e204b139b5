"""A program and its tasks, as launches on CuPy arrays."""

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
    addresses: Sequence[int]


class Launch:
    """Runs a program over tasks that do not depend on each other.

    Tasks without reductions share a launch, as far as they can share the rendered code.
    """

    def __init__(self, program: Program, tasks: Sequence[Task]) -> None:
        self._program, self.scratch_bytes = program, 0
        nests = ((task, loops.nest(task)) for task in tasks)
        self._tasks = [(task, nest) for task, nest in nests if nest.batch_size * nest.channels.size]
        for _, nest in self._tasks if program.reductions else ():
            parts = max(_grid(nest, width).parts for width in {1, _widest(nest)})
            rows = len(program.saved) + len(program.reductions) * parts
            nbytes = 8 * nest.batch_size * nest.channels.size * rows
            self.scratch_bytes = max(self.scratch_bytes, nbytes)

    @property
    def implementation(self) -> str:
        return "planes" if all(nest.planes for _, nest in self._tasks) else "columns"

    def mover(self, array: int) -> None:
        """A launch has its own copy of the addresses, so it is bound again instead."""

    def bind(self, arrays: Sequence[Any], scratch: Any) -> list[Call]:
        """The launches, in order. The arrays must be as large as the tasks say."""
        zeros = None if all(n.size for _, n in self._tasks) else cuda.cupy().asarray(np.zeros(2))
        starts, shared = list(map(cuda.address, arrays)), defaultdict(list)
        for index, (task, nest) in enumerate(self._tasks):
            job = _Job(nest, task.addresses(starts, cuda.address(zeros)))
            shared[self._variant(job), index if self._program.reductions else 0].append(job)
        return [
            call
            for (variant, _), jobs in shared.items()
            for call in self._launches(variant, jobs, scratch, keep=(arrays, scratch, zeros))
        ]

    def _variant(self, job: _Job) -> Variant:
        nest = job.nest
        accesses = loops.accesses(self._program, nest.inner if nest.planes else nest.channels)
        others = [*nest.batch, *nest.outer, nest.rows, *[nest.channels] * nest.planes]

        def is_aligned(operand: int) -> bool:
            alignment = min(16, PACK * ir.size_of(self._program.types[operand]))
            steps = [job.addresses[operand], *(loop.strides[operand] for loop in others)]
            return not any(step % alignment for step in steps)

        width = _widest(nest) if all(is_aligned(i) for i, how in accesses if how == "dense") else 1
        return Variant(nest.planes, accesses, len(nest.batch), len(nest.outer), width)

    def _launches(
        self, variant: Variant, jobs: Sequence[_Job], scratch: Any, keep: object
    ) -> list[Call]:
        program, blocks, words = self._program, 0, list[int]()
        for nest, addresses in jobs:
            grid = _grid(nest, variant.width)
            words += [blocks, *grid, cuda.address(scratch), *addresses]
            words += [word for loop in nest.loops for word in (loop.size, *loop.strides)]
            blocks += grid.groups * grid.parts
        if len(jobs) > 1 or len(words) + len(program.parameters) > _MOST_WORDS:
            table = cuda.cupy().asarray(np.array(words, np.int64))
            variant, keep = variant._replace(table=True), (keep, table)
            words = [cuda.address(table), len(jobs)]
        if (program.key, variant) not in _sources:
            _sources[program.key, variant] = render(program, variant)
        source = _sources[program.key, variant]

        # Blocks cannot wait for each other, so where they share a channel each phase is a launch.
        needed = phases(program)
        spans = [(needed[0], needed[-1], blocks)]
        if program.reductions and grid.parts > 1:
            spans = [(phase, phase, grid.groups if phase % 2 else blocks) for phase in needed]
        numbers = [node.data for node in program.parameters]
        return [
            compiler.launch(source, count, [first, last, *numbers, *words], keep)
            for first, last, count in spans
        ]


def _widest(nest: Nest) -> int:
    """The pack that the sizes allow."""
    return 1 if (nest.inner if nest.planes else nest.channels).size % PACK else PACK
