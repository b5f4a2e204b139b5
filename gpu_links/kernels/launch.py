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
    packed: bool


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _grid(nest: Nest, packed: bool) -> _Grid:
    width, slots = PACK if packed else 1, nest.batch_size * nest.channels.size
    if nest.planes:
        packs = nest.row_count * nest.inner.size // width
        team = min(THREADS, _power_of_two(packs / 2))
    else:
        packs, slots = nest.row_count, slots // width
        team = min(THREADS // min(32, _power_of_two(slots)), _power_of_two(packs))
    groups = math.ceil(slots * team / THREADS)
    parts = min(math.ceil(packs / (team * _PACKS_PER_THREAD)), _BLOCKS // groups)
    return _Grid(groups, max(parts, 1), team, packed)


class Launch:
    """The tasks must not depend on each other."""

    def __init__(self, program: Program, tasks: Sequence[Task]) -> None:
        self._program, self.scratch_bytes = program, 0
        self._jobs: defaultdict[tuple[Variant, int], list[tuple[Task, Nest]]] = defaultdict(list)
        for index, task in enumerate(tasks):
            nest = loops.nest(task)
            if channels := nest.batch_size * nest.channels.size:
                accesses = loops.accesses(program, nest.inner if nest.planes else nest.channels)
                variant = Variant(nest.planes, accesses, len(nest.batch), len(nest.outer))
                # Maps share a launch.
                self._jobs[variant, index if program.reductions else 0].append((task, nest))
                if program.reductions:
                    parts = max(_grid(nest, packed).parts for packed in {False, _is_even(nest)})
                    rows = len(program.saved) + len(program.reductions) * parts
                    self.scratch_bytes = max(self.scratch_bytes, 8 * channels * rows)

    @property
    def implementation(self) -> str:
        return "planes" if all(variant.planes for variant, _ in self._jobs) else "columns"

    def mover(self, array: int) -> None:
        """A launch has its own copy of the addresses, so it is bound again instead."""

    def bind(self, arrays: Sequence[Any], scratch: Any) -> list[Call]:
        """The arrays must be as large as the tasks say."""
        return [
            call
            for (variant, _), jobs in self._jobs.items()
            for call in self._launches(variant, jobs, arrays, scratch)
        ]

    def _launches(
        self,
        variant: Variant,
        jobs: Sequence[tuple[Task, Nest]],
        arrays: Sequence[Any],
        scratch: Any,
    ) -> list[Call]:
        program, blocks, words, table = self._program, 0, list[int](), None
        zeros = None if all(nest.size for _, nest in jobs) else cuda.cupy().asarray(np.zeros(2))
        starts = list(map(cuda.address, arrays))
        for task, nest in jobs:
            addresses = task.addresses(starts, cuda.address(zeros))
            grid = _grid(nest, self._can_pack(variant, nest, addresses))
            words += [blocks, *grid, cuda.address(scratch), *addresses]
            words += [word for loop in nest.loops for word in (loop.size, *loop.strides)]
            blocks += grid.groups * grid.parts
        if len(jobs) > 1 or len(words) + len(program.parameters) > _MOST_WORDS:
            variant, table = (
                variant._replace(table=True),
                cuda.cupy().asarray(np.array(words, np.int64)),
            )
            words = [cuda.address(table), len(jobs)]
        if (program.key, variant) not in _sources:
            _sources[program.key, variant] = render(program, variant)
        source, keep = _sources[program.key, variant], (arrays, scratch, table, zeros)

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

    def _can_pack(self, variant: Variant, nest: Nest, addresses: Sequence[int]) -> bool:
        others = [*nest.batch, *nest.outer, nest.rows, *[nest.channels] * nest.planes]

        def is_aligned(operand: int) -> bool:
            alignment = min(16, PACK * ir.size_of(self._program.types[operand]))
            steps = [addresses[operand], *(loop.strides[operand] for loop in others)]
            return not any(step % alignment for step in steps)

        return _is_even(nest) and all(
            is_aligned(i) for i, how in variant.accesses if how == "dense"
        )


def _is_even(nest: Nest) -> bool:
    return (nest.inner if nest.planes else nest.channels).size % PACK == 0
