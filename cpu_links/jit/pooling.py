"""Pooling of channels-last float32 images, and its gradients.

Every pass gathers: each pixel of the result reads a box of the source, whose sides a table for each
axis gives. So no two pieces write the same pixel, and padding is never read. The maximum's gradient
takes two passes: one notes which pixel won each window, and one collects what each pixel won.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cpu_links.calls import Array, address
from cpu_links.jit import records
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import split
from cpu_links.jit.table import Table
from hetu_bn.kernels.ir import Expr, constant, fma, maximum, minimum, select

Action = Literal["max", "mean", "winner", "won", "shares"]
_CACHED_BYTES = 1 << 24
_VECTORS = 4  # of other channels or samples, which go through a pixel's box together


class Spans(NamedTuple):
    """Along one axis: which positions of the source each position of the result reads."""

    size: int  # of the source
    first: Array
    counts: Array
    step: int
    divisors: Array  # of a mean, for each window

    def reversed(self, step: int) -> "Spans":
        """For each position of the source, the windows that hold it. They are `step` apart."""
        windows = np.repeat(np.arange(len(self.first)), self.counts)
        taps = np.arange(len(windows)) - (np.cumsum(self.counts) - self.counts)[windows]
        positions, first = self.first[windows] + taps * self.step, np.zeros(self.size, np.int64)
        first[positions[::-1]] = windows[::-1]  # of repeated positions, the last assignment stays
        counts = np.bincount(positions, minlength=self.size)
        return Spans(len(self.first), first, counts, step, self.divisors)


class Variant(NamedTuple):
    """All that the code depends on."""

    action: Action
    axes: int
    lanes: int
    vectors: int
    samples: int


def bind(action: Action, axes: Sequence[Spans], arrays: Sequence[Array], threads: int) -> Table:
    """`arrays` are the source and the result; for "won", also the winners, as int32."""
    batch, channels = arrays[0].shape[:2]
    fields = dict(zip(("source", "result", "winners"), [*map(address, arrays), 0], strict=False))
    table: list[int] = []
    for axis in axes:
        spans = np.stack([axis.first, axis.first + axis.counts * axis.step], 1).astype(np.int64)
        factors = 1 / axis.divisors.clip(1) if action == "shares" else axis.divisors
        table += [axis.size, len(spans), axis.step, address(spans), address(factors.astype("f4"))]
    lanes, pixels = records.lanes_for(channels), math.prod(len(axis.first) for axis in axes)
    count = math.ceil(channels / lanes)
    vectors = min(range(_VECTORS, 0, -1), key=lambda n: math.ceil(count / n) * (n + 1))
    vectors = min(vectors, channels // lanes)
    samples = min(batch, _VECTORS // vectors)
    fields |= {"batch": batch, "channels": channels, "pixels": pixels}
    # A large source is prefetched in the order in which it lies, a window's height ahead.
    sample_bytes = arrays[0].nbytes // batch
    fields["pace"] = sample_bytes // pixels if arrays[0].nbytes > _CACHED_BYTES else 0
    fields["lead"] = sample_bytes // axes[0].size * int(axes[0].counts.max()) + 1024
    fields["source_pixels"] = math.prod(axis.size for axis in axes)
    work = (math.prod(int(axis.counts.sum()) for axis in axes) + pixels) * batch * count * 8
    cut = split(work, math.ceil(batch / samples) * pixels, threads)
    variant = Variant(action, len(axes), lanes, vectors, samples)
    return records.bind(_pool, variant, fields, [cut], table=table)


class _Axis:
    """Inside the kernel: what `bind` has listed for one axis."""

    def __init__(self, code: Emitter, at: Expr) -> None:
        words = (code.load(at + 8 * i) for i in range(5))
        self._code, (self.size, self.count, self._step, self._spans, self._factors) = code, words

    def span(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        at = self._spans + position * 16
        return self._code.load(at), self._code.load(at + 8), self._step

    def factor(self, window: Expr) -> Expr:
        return self._code.load(self._factors + window * 4, "float32")


def _pool(code: Emitter, job: Any, variant: Variant) -> None:
    """The last samples and channels overlap those before them, and are written twice."""
    action, count, lanes, vectors, samples = variant
    *outer, inner = axes = [_Axis(code, job.table + 40 * i) for i in range(count)]
    first, last = records.own_range(code, job, (job.batch + (samples - 1)) // samples * job.pixels)
    pitch = code.let(job.channels * 4)
    with code.loop(first // inner.count, (last + inner.count - 1) // inner.count) as row:
        rest, places, before = row.index, list[Expr](), code.let(row.index * inner.count)
        for axis in reversed(outer):
            rest, places = rest // axis.count, [code.let(rest % axis.count), *places]
        sample = code.let(minimum(rest * samples, job.batch - samples))
        start = code.let(before - rest * job.pixels)
        sources, results = (
            [code.let((sample + i) * size * pitch) for i in range(samples)]
            for size in (job.source_pixels, job.pixels)
        )
        box = [axis.span(place) for axis, place in zip(outer, places, strict=True)]
        with code.loop(maximum(first - before, 0), minimum(last - before, inner.count)) as x:
            pixel, spans = code.let(start + x.index), [*box, inner.span(x.index)]
            with code.when(job.pace):
                for at in sources:
                    records.fetch(code, job.source + at + pixel * job.pace + job.lead, job.pace)
            if action == "mean":
                factors = map(_Axis.factor, axes, [*places, x.index])
                divisor = code.let(functools.reduce(operator.mul, factors))
            for channel in records.vectors(code, job.channels, lanes * vectors):
                offsets, targets = (
                    [
                        code.let(at + channel * 4) + 4 * lanes * j
                        for at in starts
                        for j in range(vectors)
                    ]
                    for starts in (sources, results)
                )
                window = _Window(code, job, variant, offsets, pixel)
                for at, value in zip(targets, window.gather(axes, spans), strict=True):
                    value = value / divisor if action == "mean" else value
                    code.store(job.result + pixel * pitch + at, value)


class _Window:
    """The box that one `pixel` reads, for vectors that start at these `offsets` in the source."""

    def __init__(
        self, code: Emitter, job: Any, variant: Variant, offsets: Sequence[Expr], pixel: Expr
    ) -> None:
        self._code, self._job, self._offsets, self._pixel = code, job, offsets, pixel
        self._action, self._lanes = variant.action, variant.lanes
        empty = constant(-math.inf if self._action in ("max", "winner") else 0, "float32")
        self._empty = [code.let(empty, self._lanes)] * len(offsets)

    def gather(self, axes: Sequence[_Axis], spans: Sequence[Sequence[Expr]]) -> Sequence[Expr]:
        sides, carried, corner = list(zip(axes, spans, strict=True)), self._empty, integer(0)
        if self._action == "winner":  # if all are -inf, the first one is
            for axis, span in sides:
                corner = corner * axis.size + span[0]
            carried = carried + [self._code.let(corner.astype("int32"), self._lanes)] * len(carried)
        return self._along(sides, integer(0), carried)[-len(self._offsets) :]

    def _along(
        self, sides: Sequence[tuple[_Axis, Sequence[Expr]]], line: Expr, carried: list[Expr]
    ) -> list[Expr]:
        """The loops over these sides of the box, within the source's `line`."""
        code, ((axis, (first, last, step)), *inner) = self._code, sides
        start, pitch = code.let(line * axis.size), self._job.channels * 4
        # The innermost loop counts in bytes.
        bounds = (
            (first, last, step)
            if inner
            else ((start + first) * pitch, (start + last) * pitch, step * pitch)
        )
        with code.loop(bounds[0], bounds[1], bounds[2], [first, *carried]) as loop:
            (position, *carried), place = loop.carried, start + loop.carried[0]
            if self._action in ("max", "winner"):
                carried = (
                    self._along(inner, place, carried)
                    if inner
                    else self._compare(loop.index, place, carried)
                )
            else:
                # Sums of rows drift less than one long sum.
                terms = self._along(inner, place, self._empty) if inner else self._terms(loop.index)
                factor = axis.factor(position) if self._action == "shares" else None
                pairs = zip(terms, carried, strict=True)
                carried = [
                    fma(term, factor, total) if factor else term + total for term, total in pairs
                ]
            loop.carried = [position + step, *carried]
        return loop.carried[1:]

    def _load(self, start: Expr, at: Expr, dtype: str = "float32") -> list[Expr]:
        return [
            self._code.load(start + at + offset, dtype, self._lanes) for offset in self._offsets
        ]

    def _terms(self, at: Expr) -> list[Expr]:
        values = self._load(self._job.source, at)
        if self._action != "won":
            return values
        winners, pixel = self._load(self._job.winners, at, "int32"), self._pixel.astype("int32")
        return [select(w.eq(pixel), value, 0) for w, value in zip(winners, values, strict=True)]

    def _compare(self, at: Expr, place: Expr, carried: list[Expr]) -> list[Expr]:
        """The last NaN wins, or else the first of the largest values."""
        pairs = list(zip(self._load(self._job.source, at), carried, strict=False))
        best = [select(new.ne(new), new, select(new > old, new, old)) for new, old in pairs]
        winners = zip(pairs, carried[len(pairs) :], strict=False)
        return best + [
            select((new > old) | new.ne(new), place.astype("int32"), winner)
            for (new, old), winner in winners
        ]
