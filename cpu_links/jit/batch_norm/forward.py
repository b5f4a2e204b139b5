"""y = relu((x - mean) * gain + bias + residual), with the batch's statistics or given ones."""

import math
from typing import Any

from cpu_links.jit.batch_norm.sweep import (
    CENTER,
    LEAKY,
    affine,
    coefficient,
    emit,
    fetch,
    get_coefficient,
    get_sum,
    set_affine,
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
    load,
    maximum,
    splat,
    widen,
)

JOB = sweep_job("bias mean var count residual y stats rectifies", "slope")
DEVIATIONS, SQUARES, COUNT = range(3)


@device_function
def _use(job: Any, like: Any, channel: int, mean: float, var: float, count: float) -> None:
    write(job.stats, channel, mean)
    write(job.stats, job.channels + channel, var)
    write(job.stats, 2 * job.channels + channel, count)
    set_coefficient(job, CENTER, channel, mean)
    gain = read(job.scale, channel, 1.0) / math.sqrt(var + job.eps)
    set_affine(job, like, channel, mean, gain, read(job.bias, channel, 0.0))


@device_function
def _first_value(job: Any, like: Any, channel: int) -> Any:
    for row in range(job.outer):
        start = (row * job.channels + channel) * job.inner
        for index in range(start, start + job.inner):
            if job.mask == 0 or lane_zero(load(job.mask, index, 1, like)) != 0:
                return lane_zero(widen(load(job.x, index, 1, like)))
    return 0.0


@device_function
def prepare(job: Any, like: Any, channel: int) -> None:
    if job.rounds:
        # Sums about one of the channel's own values: a large mean cancels before it is squared.
        set_coefficient(job, CENTER, channel, _first_value(job, like, channel))
    else:
        mean, var = read(job.mean, channel, 0.0), read(job.var, channel, 1.0)
        _use(job, like, channel, mean, var, read(job.count, channel, 0.0))


@device_function
def start_reducing(job: Any, like: Any, group: int) -> Any:
    zero = splat(0.0)
    return (job.x, job.mask, job.ahead, coefficient(job, CENTER, group, 0.0)), (zero, zero, zero)


@device_function
def reduce(constants: Any, sums: Any, like: Any, index: int, count: int) -> Any:
    x, mask, ahead, center = constants
    deviations, squares, counts = sums
    deviation = widen(fetch((x, ahead), index, count, like)) - center
    if mask:
        kept = widen(load(mask, index, count, like))
        deviation = if_nonzero(kept, deviation, 0.0)
        counts += kept
    elif count < LANES:
        deviation = first_lanes(deviation, count)
    return deviations + deviation, fma(deviation, deviation, squares), counts


@device_function
def finish(job: Any, like: Any, channel: int) -> None:
    count = get_sum(job, COUNT, channel) if job.mask else float(job.outer * job.inner)
    drift = get_sum(job, DEVIATIONS, channel) / max(count, 1.0)
    var = get_sum(job, SQUARES, channel) / max(count, 1.0) - drift * drift
    mean = get_coefficient(job, CENTER, channel) + drift
    _use(job, like, channel, mean, 0.0 if var < 0 else var, count)


@device_function
def start_applying(job: Any, like: Any, group: int) -> Any:
    streams = job.x, job.residual, job.y, job.ahead
    return streams, affine(job, like, group), job.rectifies, job.slope


@device_function
def apply(constants: Any, like: Any, index: int, count: int) -> None:
    (x, residual, y, ahead), (high, gain, offset), rectifies, slope = constants
    value = fma(fetch((x, ahead), index, count, like) - high, gain, offset)
    if residual:
        value += fetch((residual, ahead), index, count, like)
    if rectifies:
        value = (
            if_positive(value, value, value * slope) if rectifies == LEAKY else maximum(value, 0.0)
        )
    emit((y, ahead), index, count, like, value)


run = sweep(prepare, start_reducing, reduce, finish, start_applying, apply)
