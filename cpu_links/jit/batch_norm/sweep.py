"""The walk that all batch norm kernels share: prepare, reduce, finish, apply. See `tiling`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cpu_links.jit.batch_norm.tiling import COEFFICIENTS, SUMS, Tiling
from cpu_links.jit.launch import barrier, device_function, inlined, job_type, share, team
from cpu_links.jit.simd import (
    LANES,
    as_loaded,
    load,
    pointer,
    prefetch,
    size_of,
    splat,
    store,
    total,
)

HIGH, GAIN, OFFSET, CENTER = range(4)  # the coefficients that kernels have in common
LEAKY = 2  # for `rectifies` and `inverted`: true, and the ReLU's slope is not 0


def sweep_job(integers: str, floats: str = "") -> Any:
    geometry = " ".join(field.name for field in dataclasses.fields(Tiling))
    # `rounds` of reducing may be 0, and `applies` may be false.
    common = "scratch rounds applies sum_count x mask scale"
    return job_type(f"{geometry} {common} {integers}", f"eps {floats}")


@device_function
def fetch(stream: Any, index: int, count: int, like: Any) -> Any:
    """A stream is an address, and how many bytes further on to start fetching meanwhile."""
    address, ahead = stream
    prefetch(address + index * size_of(like) + ahead)
    return load(address, index, count, like)


@device_function
def emit(stream: Any, index: int, count: int, like: Any, value: Any) -> None:
    address, ahead = stream
    prefetch(address + index * size_of(like) + ahead)
    store(address, index, count, like, value)


@device_function
def coefficient(job: Any, which: int, group: int, kind: Any) -> Any:
    """`kind` is a number of the type in which the coefficient was set."""
    row = job.scratch + 8 * which * job.slots
    return splat(pointer(row, kind)[group]) if job.planes else load(row, group * LANES, LANES, kind)


@device_function
def get_coefficient(job: Any, which: int, channel: int) -> Any:
    return pointer(job.scratch, 0.0)[which * job.slots + channel * job.spread]


@device_function
def set_coefficient(job: Any, which: int, channel: int, value: Any) -> None:
    row = pointer(job.scratch + 8 * which * job.slots, value)
    row[channel * job.spread] = value
    if job.copies * job.spread > 1:
        slot, end = channel * job.spread, job.copies * job.channels * job.spread
        while slot < end:
            for i in range(job.spread):
                row[slot + i] = value
            slot += job.channels * job.spread


@device_function
def set_affine(job: Any, like: Any, channel: int, mean: float, gain: float, bias: float) -> None:
    """For y = (x - HIGH) * GAIN + OFFSET in the data's own precision.

    HIGH is as much of the mean as that holds, and the rest goes into OFFSET.
    """
    high = as_loaded(mean, like)
    offset = bias if high == mean else bias - (mean - high) * gain
    set_coefficient(job, HIGH, channel, high)
    set_coefficient(job, GAIN, channel, as_loaded(gain, like))
    set_coefficient(job, OFFSET, channel, as_loaded(offset, like))


@device_function
def affine(job: Any, like: Any, group: int) -> Any:
    kind = as_loaded(0.0, like)
    high, gain = coefficient(job, HIGH, group, kind), coefficient(job, GAIN, group, kind)
    return high, gain, coefficient(job, OFFSET, group, kind)


@device_function
def _add_sum(job: Any, part: int, which: int, group: int, lanes: Any) -> None:
    row = (COEFFICIENTS + part * SUMS + which) * job.slots
    if job.planes:
        pointer(job.scratch, 0.0)[row + group] += total(lanes)
    else:
        index = row + group * LANES
        store(job.scratch, index, LANES, 0.0, load(job.scratch, index, LANES, 0.0) + lanes)


@device_function
def get_sum(job: Any, which: int, channel: int) -> Any:
    table, result = pointer(job.scratch, 0.0), 0.0
    for part in range(job.parts):
        row = (COEFFICIENTS + part * SUMS + which) * job.slots
        for copy in range(job.copies):
            for i in range(job.spread):
                result += table[row + (copy * job.channels + channel) * job.spread + i]
    return result


@device_function
def _clear_sums(job: Any, part: int, first: int, last: int) -> None:
    table, scale = pointer(job.scratch, 0.0), 1 if job.planes else LANES
    for which in range(job.sum_count):
        row = (COEFFICIENTS + part * SUMS + which) * job.slots
        for slot in range(first * scale, last * scale):
            table[row + slot] = 0.0


@device_function
def _walk(job: Any, row: int, rows: int, group: int) -> Any:
    """A block as runs of whole vectors, along planes or down columns, and each row's `tail`."""
    column = group * job.length
    length = min(job.length, job.width - column)
    start, tail = row * job.width + column, length & (LANES - 1)
    if job.planes:
        runs, steps, stride = rows, length // LANES, LANES
    else:
        runs, steps, stride = 1, 0 if tail else rows, job.width
    return start, job.width, runs, steps, stride, start + length - tail, tail


def sweep(
    prepare: Callable[..., None],
    start_reducing: Callable[..., Any],
    reduce: Callable[..., Any],
    finish: Callable[..., None],
    start_applying: Callable[..., Any],
    apply: Callable[..., None],
) -> Callable[[Any, Any], None]:
    """A kernel's `run` from its stages.

    `prepare` and `finish` take `(job, like, channel)` and set coefficients, before and after the
    sums. The `start_` functions take `(job, like, group)` and load a block's constants, and for
    reducing its zeroed sums too. `reduce` and `apply` handle one vector of `count` elements.
    """

    @device_function
    def reduce_tile(job: Any, like: Any, part: int, row: int, rows: int, groups: Any) -> None:
        for group in range(groups[0], groups[1]):
            start, width, runs, steps, stride, rest, tail = _walk(job, row, rows, group)
            constants, sums = start_reducing(job, like, group)
            for run in range(runs):
                for step in range(steps):
                    sums = reduce(constants, sums, like, start + run * width + step * stride, LANES)
            for run in range(rows if tail else 0):
                sums = reduce(constants, sums, like, rest + run * width, tail)
            for which in range(len(sums)):
                if which < job.sum_count:
                    _add_sum(job, part, which, group, sums[which])

    @device_function
    def apply_tile(job: Any, like: Any, row: int, rows: int, groups: Any) -> None:
        for group in range(groups[0], groups[1]):
            start, width, runs, steps, stride, rest, tail = _walk(job, row, rows, group)
            constants = start_applying(job, like, group)
            for run in range(runs):
                for step in range(steps):
                    apply(constants, like, start + run * width + step * stride, LANES)
            for run in range(rows if tail else 0):
                apply(constants, like, rest + run * width, tail)

    @inlined
    def blocks(job: Any, like: Any, applying: bool, part: int, first: int, last: int) -> None:
        row, end = share(job.rows, part, job.parts)
        if not applying:
            _clear_sums(job, part, first, last)
        while row < end:
            rows = min(job.tile, end - row)
            if applying:
                apply_tile(job, like, row, rows, (first, last))
            else:
                reduce_tile(job, like, part, row, rows, (first, last))
            row += rows

    @inlined
    def run(job: Any, like: Any) -> None:
        thread, threads = team(job)
        together = job.chunk == 0
        group, end = (0, job.groups) if together else share(job.groups, thread, threads)
        while group < end:
            last = end if together else min(end, group + job.chunk)
            if job.planes and not together:
                low, high = group, last
            else:
                low, high = share(job.channels, thread, threads)
            for channel in range(low, high):
                prepare(job, like, channel)
            # Stages 0 to rounds - 1 reduce. With no such stage, `prepare` has said it all.
            for stage in range(job.rounds + job.applies):
                applying = stage == job.rounds
                if together:
                    barrier(job)
                part = thread if together else 0
                while part < job.parts:
                    blocks(job, like, applying, part, group, last)
                    part += threads
                if not applying:
                    if together:
                        barrier(job)
                    for channel in range(low, high):
                        finish(job, like, channel)
            group = last

    return run
