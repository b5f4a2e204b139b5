"""y = relu((x - mean) * gain + bias + residual), with the batch's statistics or given ones."""

import math
from typing import Any

from cpu_links.jit.batch_norm.sweep import (
    add_sum,
    coefficient,
    fetch,
    get_coefficient,
    get_sum,
    set_coefficient,
    sweep,
    sweep_job,
)
from cpu_links.jit.launch import device_function, read, write
from cpu_links.jit.simd import (
    LANES,
    first_lanes,
    fma,
    if_nonzero,
    if_positive,
    lane_zero,
    maximum,
    splat,
    store,
)

JOB = sweep_job("bias mean var count residual y stats rectifies", "slope")
CENTER, GAIN, OFFSET = range(3)
DEVIATIONS, SQUARES, COUNT = range(3)


@device_function
def _use(job: Any, channel: int, mean: float, var: float, count: float) -> None:
    write(job.stats, channel, mean)
    write(job.stats, job.channels + channel, var)
    write(job.stats, 2 * job.channels + channel, count)
    set_coefficient(job, CENTER, channel, mean)
    set_coefficient(job, GAIN, channel, read(job.scale, channel, 1.0) / math.sqrt(var + job.eps))
    set_coefficient(job, OFFSET, channel, read(job.bias, channel, 0.0))


@device_function
def _first_value(job: Any, like: Any, channel: int) -> Any:
    for row in range(job.outer):
        start = (row * job.channels + channel) * job.inner
        for index in range(start, start + job.inner):
            if job.mask == 0 or lane_zero(fetch(job.mask, index, 1, like)) != 0:
                return lane_zero(fetch(job.x, index, 1, like))
    return 0.0


@device_function
def prepare(job: Any, like: Any, channel: int) -> None:
    if job.rounds:
        # Sums about one of the channel's own values: a large mean cancels before it is squared.
        set_coefficient(job, CENTER, channel, _first_value(job, like, channel))
    else:
        mean, var = read(job.mean, channel, 0.0), read(job.var, channel, 1.0)
        _use(job, channel, mean, var, read(job.count, channel, 0.0))


@device_function
def reduce(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    x, mask, width, center = job.x, job.mask, job.width, coefficient(job, CENTER, group)
    deviations = squares = counts = splat(0.0)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            deviation = fetch(x, index, count, like) - center
            if mask:
                kept = fetch(mask, index, count, like)
                deviation = if_nonzero(kept, deviation, 0.0)
                counts += kept
            elif count < LANES:
                deviation = first_lanes(deviation, count)
            deviations += deviation
            squares = fma(deviation, deviation, squares)
            index, count = index + LANES, count - LANES
    add_sum(job, part, DEVIATIONS, group, deviations)
    add_sum(job, part, SQUARES, group, squares)
    if mask:
        add_sum(job, part, COUNT, group, counts)


@device_function
def finish(job: Any, channel: int) -> None:
    count = get_sum(job, COUNT, channel) if job.mask else float(job.outer * job.inner)
    drift = get_sum(job, DEVIATIONS, channel) / max(count, 1.0)
    var = get_sum(job, SQUARES, channel) / max(count, 1.0) - drift * drift
    mean = get_coefficient(job, CENTER, channel) + drift
    _use(job, channel, mean, 0.0 if var < 0 else var, count)


@device_function
def apply(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    x, y, residual, width = job.x, job.y, job.residual, job.width
    rectifies, slope = job.rectifies, job.slope
    center, gain = coefficient(job, CENTER, group), coefficient(job, GAIN, group)
    offset = coefficient(job, OFFSET, group)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            value = fma(fetch(x, index, count, like) - center, gain, offset)
            if residual:
                value += fetch(residual, index, count, like)
            if rectifies:
                value = if_positive(value, value, value * slope) if slope else maximum(value, 0.0)
            store(y, index, count, like, value)
            index, count = index + LANES, count - LANES


run = sweep(prepare, reduce, finish, apply)
