"""A convolution's pixels, in patches within which every pixel meets the same taps of the filter.

So no kernel tests for padding or multiplies by it, and one kernel serves every stride, dilation
and number of axes, forward and transposed. A patch is two boxes, of pixels and of taps. Each point
of a box has an offset in the source, in bytes, and one in the target: a pixel, or a filter's row.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpu_links.jit.emitter import Emitter
from cpu_links.jit.records import round_up
from cpu_links.jit.sharing import share
from hetu_bn.kernels.convolution import Axis, Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum

_LOOPS = 4
_BOX_WORDS = 4 + 3 * _LOOPS
# After its boxes, a patch has its pixels in each sample, and the work for one of them.
_PATCH_WORDS = 2 * _BOX_WORDS + 2
_PIXEL_WORK = 8  # beside its taps
POINT_BYTES = 16


class Run(NamedTuple):
    """One loop of a box."""

    size: int
    source_step: int
    target_step: int
    source: int = 0
    target: int = 0

    def scaled(self, source: int, target: int) -> "Run":
        steps = self.source_step * source, self.target_step * target
        return Run(self.size, *steps, self.source * source, self.target * target)


def _segments(axis: Axis, transposed: bool) -> Iterator[tuple[Run, Run]]:
    """Runs of the result's pixels along one axis, each with the run of taps that they meet."""
    targets = axis.size if transposed else axis.output
    source_step, step = (1, axis.stride) if transposed else (axis.stride, 1)
    # For each remainder of a target by the step: the taps, each with its sources and targets.
    phases: list[list[tuple[int, range, range]]] = [[] for _ in range(min(step, targets))]
    for tap, outputs, inputs in axis.taps():
        in_x, in_y = range(axis.size)[inputs], range(axis.output)[outputs]
        at, to = (in_y, in_x) if transposed else (in_x, in_y)
        phases[to.start % step].append((tap, at, to))
    for phase, taps in enumerate(phases):
        # From tap to tap the targets move one way, so those that a pixel meets are neighbours.
        spans = [(to[0], to[-1]) for _, _, to in taps]
        falls = spans[:1] > spans[-1:]
        firsts, lasts = (sorted(span[end] for span in spans) for end in (0, 1))
        spans.append((phase, range(phase, targets, step)[-1]))
        cuts = sorted({end for first, last in spans for end in (first, last + step)})
        for first, stop in itertools.pairwise(cuts):
            low, high = bisect.bisect_left(lasts, first), bisect.bisect_right(firsts, first)
            if falls:
                low, high = len(taps) - high, len(taps) - low
            met = [(at[to.index(first)], tap) for tap, at, to in taps[low : min(low + 2, high)]]
            (source, tap), (next_source, next_tap) = [*met, (0, 0), (0, 0)][:2]
            pixels = Run((stop - first) // step, source_step, step, 0, first)
            yield pixels, Run(high - low, next_source - source, next_tap - tap, source, tap)


def _box(runs: Sequence[Run], has_depth: bool = False) -> list[int]:
    """A box as words: its count of points, its depth, its first two offsets, and its loops.

    Loops that continue each other are merged. With `has_depth`, the innermost one is not listed as
    points: the kernel runs through it itself.
    """
    *outer, last = runs
    loops = [last]
    for run in reversed([run for run in outer if run.size != 1]):
        size, source_step, target_step, *_ = loops[0]
        if run[1:3] == (size * source_step, size * target_step):
            loops[0] = loops[0]._replace(size=size * run.size)
        elif size == 1 and not (has_depth and len(loops) == 1):
            loops[0] = run
        else:
            loops.insert(0, run)
    depth = loops.pop().size if has_depth else 1
    loops = [Run(1, 0, 0)] * (_LOOPS - len(loops)) + loops
    starts = sum(run.source for run in runs), sum(run.target for run in runs)
    sizes = math.prod(run.size for run in loops), depth
    return [*sizes, *starts, *(word for n, *steps in loops for word in (max(n, 1), *steps[:2]))]


@functools.lru_cache(256)
def table(problem: Convolution, channels: Run, tap_step: int, dense: bool) -> tuple[int, ...]:
    """The patches' words. `channels` is the loop within each tap, and with `dense` its depth."""
    per_axis: list[list[tuple[Run, Run]]] = []
    source, target = 4 * problem.source_shape[1], 1
    for index, axis in reversed(list(enumerate(problem.axes, 2))):
        segments = _segments(axis, transposed=problem.direction == "data")
        per_axis.insert(
            0, [(p.scaled(source, target), t.scaled(source, tap_step)) for p, t in segments]
        )
        source *= problem.source_shape[index]
        target *= problem.result_shape[index]
        tap_step *= axis.kernel
    samples = Run(problem.batch, source, target)
    words = []
    for parts in itertools.product(*per_axis):
        words += _box([samples, *(pixels for pixels, _ in parts)])
        words += _box([*(taps for _, taps in parts), channels], dense)
        count, met = (math.prod(run.size for run in runs) for runs in zip(*parts, strict=True))
        words += [count, met * channels.size + _PIXEL_WORK]
    return tuple(words)


def fields(words: Sequence[int]) -> dict[str, int]:
    """What `each` needs to know of a table."""
    ends = range(_PATCH_WORDS, len(words) + 1, _PATCH_WORDS)
    return {"patches": len(ends), "sample_work": sum(words[i - 2] * words[i - 1] for i in ends)}


class Box:
    """Inside a kernel: the pixels (0) or the taps (1) of the patch at an address."""

    def __init__(self, code: Emitter, patch: Expr, which: int) -> None:
        self._code, self._at = code, code.let(patch + 8 * _BOX_WORDS * which)
        self.count, self.depth = code.load(self._at), code.load(self._at + 8)

    def list_points(self, first: Expr, last: Expr, start: Expr, points: Expr) -> None:
        """Writes at `points` the offsets of each point in a range, the source's from `start`."""
        code = self._code
        source, target, *words = (code.load(self._at + 8 * i) for i in range(2, _BOX_WORDS))
        *outer, (size, source_step, target_step) = zip(*[iter(words)] * 3, strict=True)
        with code.loop(first // size, (last + size - 1) // size) as row:
            rest, source = row.index, source + start
            for loop in reversed(outer):
                index, rest = rest if loop is outer[0] else rest % loop[0], rest // loop[0]
                source, target = source + index * loop[1], target + index * loop[2]
            source, target, before = map(code.let, (source, target, row.index * size - first))
            with code.loop(maximum(-before, 0), minimum(last - first - before, size)) as each:
                at = points + (before + each.index) * POINT_BYTES
                code.store(at, source + each.index * source_step)
                code.store(at + 8, target + each.index * target_step)


def each(code: Emitter, job: Any, part: Expr, height: int) -> Iterator[tuple[Box, Box, Expr, Expr]]:
    """Yields in a loop over patches: the pixels, the taps, and this part's range of the pixels.

    The work goes by groups of `job.samples`, then by patch, and is cut into `job.parts` even parts.
    A cut within a patch leaves a multiple of `height` pixels before it.
    """
    low, high = map(code.let, share(job.batch * job.sample_work, part, job.parts))
    group_work, step = code.let(job.samples * job.sample_work), 8 * _PATCH_WORDS
    with code.loop(low // group_work, (high + group_work - 1) // group_work) as group:
        first = code.let(group.index * job.samples)
        samples = code.let(minimum(job.batch - first, job.samples))
        end = job.table + job.patches * step
        with code.loop(job.table, end, step, [first * job.sample_work]) as patch:
            pixels, work = (code.load(patch.index + (step - back)) for back in (16, 8))
            (start,), count = patch.carried, code.let(pixels * samples)
            patch.carried = [code.let(start + count * work)]
            with code.when((start < high) & (patch.carried[0] > low)):
                ends = ((maximum(cut - start, 0) + work - 1) // work for cut in (low, high))
                top, bottom = (first * pixels + minimum(round_up(n, height), count) for n in ends)
                with code.when(top < bottom):
                    boxes = Box(code, patch.index, 0), Box(code, patch.index, 1)
                    yield *boxes, code.let(top), code.let(bottom)
