"""The stages that all batch norm kernels share: prepare, reduce, finish, apply. See `tiling`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_links.jit.batch_norm.loops import Site
from cpu_links.jit.batch_norm.tiling import COEFFICIENTS, SUMS, Tiling
from cpu_links.jit.lanes import Lanes
from cpu_links.jit.launch import (
    barrier,
    call_c,
    device_function,
    inlined,
    job_type,
    keep_small,
    share,
    team,
)
from cpu_links.jit.simd import ELEMENTS, pointer

HIGH, GAIN, OFFSET, CENTER = range(4)  # the coefficients that kernels have in common
_FLOAT64 = ELEMENTS.index("float64")


def sweep_job(integers: str, floats: str = "") -> Any:
    geometry = " ".join(field.name for field in dataclasses.fields(Tiling))
    # `rounds` of reducing may be 0, and `applies` may be false.
    common = "loops data_type scratch rounds applies sum_count x mask scale"
    return job_type(f"{geometry} {common} {integers}", f"eps {floats}")


@device_function
def get_coefficient(job: Any, which: int, channel: int) -> Any:
    return pointer(job.scratch, 0.0)[which * job.slots + channel * job.spread]


@device_function
def _repeat(job: Any, row: Any, channel: int) -> None:
    keep_small()
    for copy in range(job.copies):
        for i in range(job.spread):
            row[(copy * job.channels + channel) * job.spread + i] = row[channel * job.spread]


@device_function
def set_coefficient(job: Any, which: int, channel: int, value: Any) -> None:
    row = pointer(job.scratch + 8 * which * job.slots, value)
    row[channel * job.spread] = value
    if job.copies * job.spread > 1:
        _repeat(job, row, channel)


@device_function
def set_affine(job: Any, channel: int, mean: float, gain: float, bias: float) -> None:
    """For y = (x - HIGH) * GAIN + OFFSET in the data's own precision.

    HIGH is as much of the mean as that holds, and the rest goes into OFFSET.
    """
    high = mean if job.data_type == _FLOAT64 else np.float64(np.float32(mean))
    offset = bias if high == mean else bias - (mean - high) * gain
    for which, value in (HIGH, high), (GAIN, gain), (OFFSET, offset):
        if job.data_type == _FLOAT64:
            set_coefficient(job, which, channel, value)
        else:
            set_coefficient(job, which, channel, np.float32(value))


def affine(at: Site, x: Lanes) -> Lanes:
    high, gain, offset = (at.coefficient(which, wide=False) for which in (HIGH, GAIN, OFFSET))
    return (x - high).fma(gain, offset)


@device_function
def _sums(job: Any, part: int, which: int) -> Any:
    return pointer(job.scratch + 8 * (COEFFICIENTS + part * SUMS + which) * job.slots, 0.0)


@device_function
def _add_repeats(job: Any, row: Any, channel: int) -> float:
    keep_small()
    total = 0.0
    for copy in range(job.copies):
        for i in range(job.spread):
            total += row[(copy * job.channels + channel) * job.spread + i]
    return total


@device_function
def get_sum(job: Any, which: int, channel: int) -> float:
    total = 0.0
    for part in range(job.parts):
        row = _sums(job, part, which)
        total += row[channel] if job.copies * job.spread == 1 else _add_repeats(job, row, channel)
    return total


@device_function
def _clear_sums(job: Any, part: int, first: int, last: int) -> None:
    for which in range(job.sum_count):
        row = _sums(job, part, which)
        for slot in range(first, last):
            row[slot] = 0.0


def sweep(prepare: Callable[..., None], finish: Callable[..., None]) -> Callable[[Any, Any], None]:
    """A kernel's `run`, around the compiled loops that `job.loops` points to.

    `prepare` and `finish` take `(job, channel)` and set coefficients, around the sums.
    """

    @inlined
    def run(job: Any, like: Any) -> None:
        thread, threads = team(job)
        together = job.chunk == 0
        low, end = share(job.channels, thread, threads)
        while True:
            high = end if together else min(end, low + job.chunk)
            if job.planes and not together:
                first, last = low, high
            else:
                first, last = 0, job.channels if job.planes else job.width
            for channel in range(low, high):
                prepare(job, channel)
            # Stages 0 to rounds - 1 reduce. With no such stage, `prepare` has said it all.
            for stage in range(job.rounds + job.applies):
                applying = stage == job.rounds
                if together:
                    barrier(job)
                part = thread if together else 0
                while part < job.parts:
                    if not applying:
                        _clear_sums(job, part, first, last)
                    row, stop = share(job.rows, part, job.parts)
                    call_c(job.loops, (job.address, applying, part, row, stop, first, last))
                    part += threads
                if not applying:
                    if together:
                        barrier(job)
                    for channel in range(low, high):
                        finish(job, channel)
            if high == end:
                break
            low = high

    return run
