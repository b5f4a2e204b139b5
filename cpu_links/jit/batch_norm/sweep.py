"""The walk that all batch norm kernels share: prepare, reduce, finish, apply. See `tiling`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cpu_links.jit.batch_norm.tiling import COEFFICIENTS, SUMS, Tiling
from cpu_links.jit.launch import barrier, device_function, job_type, share, team
from cpu_links.jit.simd import LANES, load, pointer, splat, store, total, widen


def sweep_job(integers: str, floats: str = "") -> Any:
    geometry = " ".join(field.name for field in dataclasses.fields(Tiling))
    # `rounds` of reducing may be 0, and `applies` may be false.
    return job_type(f"{geometry} scratch rounds applies x mask scale {integers}", f"eps {floats}")


@device_function
def fetch(address: int, index: int, count: int, like: Any) -> Any:
    return widen(load(address, index, count, like))


@device_function
def coefficient(job: Any, which: int, group: int) -> Any:
    if job.planes:
        return splat(pointer(job.scratch, 0.0)[which * job.slots + group])
    return load(job.scratch, which * job.slots + group * LANES, LANES, 0.0)


@device_function
def get_coefficient(job: Any, which: int, channel: int) -> Any:
    return pointer(job.scratch, 0.0)[which * job.slots + channel * job.spread]


@device_function
def set_coefficient(job: Any, which: int, channel: int, value: float) -> None:
    table = pointer(job.scratch, 0.0)
    slot, end = channel * job.spread, job.copies * job.channels * job.spread
    while slot < end:
        for i in range(job.spread):
            table[which * job.slots + slot + i] = value
        slot += job.channels * job.spread


@device_function
def add_sum(job: Any, part: int, which: int, group: int, lanes: Any) -> None:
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
    for which in range(SUMS):
        row = (COEFFICIENTS + part * SUMS + which) * job.slots
        for slot in range(first * scale, last * scale):
            table[row + slot] = 0.0


def sweep(
    prepare: Callable[..., None],
    reduce: Callable[..., None],
    finish: Callable[..., None],
    apply: Callable[..., None],
) -> Callable[[Any, Any], None]:
    """A kernel's `run` from its four stages.

    `prepare(job, like, channel)` and `finish(job, channel)` set coefficients, before and after the
    sums. `reduce` and `apply` take `(job, like, part, group, start, rows, length)`: a block.
    """

    @device_function
    def blocks(job: Any, like: Any, applying: bool, part: int, first: int, last: int) -> None:
        row, end = share(job.rows, part, job.parts)
        if not applying:
            _clear_sums(job, part, first, last)
        while row < end:
            rows = min(job.tile, end - row)
            for group in range(first, last):
                column = group * job.length
                start, length = row * job.width + column, min(job.length, job.width - column)
                if applying:
                    apply(job, like, part, group, start, rows, length)
                else:
                    reduce(job, like, part, group, start, rows, length)
            row += rows

    @device_function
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
                        finish(job, channel)
            group = last

    return run
