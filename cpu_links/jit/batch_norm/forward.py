"""y = relu((x - mean) * gain + bias + residual), with the batch's statistics or given ones."""

import math
from typing import Any

from cpu_links.jit.batch_norm.loops import Site
from cpu_links.jit.batch_norm.sweep import (
    CENTER,
    affine,
    get_coefficient,
    get_sum,
    set_affine,
    set_coefficient,
    sweep,
    sweep_job,
)
from cpu_links.jit.batch_norm.tiling import LINE
from cpu_links.jit.launch import device_function, keep_small, read, write
from cpu_links.jit.simd import element_at

JOB = sweep_job("bias mean var count residual y stats", "slope")
WIDTH, STREAMED = LINE, ("y",)
DEVIATIONS, SQUARES, COUNT = range(3)


@device_function
def _use(job: Any, channel: int, mean: float, var: float, count: float) -> None:
    write(job.stats, channel, mean)
    write(job.stats, job.channels + channel, var)
    write(job.stats, 2 * job.channels + channel, count)
    set_coefficient(job, CENTER, channel, mean)
    gain = read(job.scale, channel, 1.0) / math.sqrt(var + job.eps)
    set_affine(job, channel, mean, gain, read(job.bias, channel, 0.0))


@device_function
def _first_value(job: Any, channel: int) -> Any:
    keep_small()
    for row in range(job.outer):
        start = (row * job.channels + channel) * job.inner
        for index in range(start, start + job.inner):
            if job.mask == 0 or element_at(job.mask, index, job.data_type) != 0:
                return element_at(job.x, index, job.data_type)
    return 0.0


@device_function
def prepare(job: Any, channel: int) -> None:
    if job.rounds:
        # Sums about one of the channel's own values: a large mean cancels before it is squared.
        set_coefficient(job, CENTER, channel, _first_value(job, channel))
    else:
        mean, var = read(job.mean, channel, 0.0), read(job.var, channel, 1.0)
        _use(job, channel, mean, var, read(job.count, channel, 0.0))


def reduce(at: Site) -> None:
    deviation = at.load("x").wide() - at.coefficient(CENTER)
    if at.has("mask"):
        kept = at.load("mask").wide()
        deviation = kept.if_nonzero(deviation, 0)
        at.add(COUNT, kept)
    at.add(DEVIATIONS, deviation)
    at.add(SQUARES, deviation, deviation)


@device_function
def finish(job: Any, channel: int) -> None:
    count = get_sum(job, COUNT, channel) if job.mask else float(job.outer * job.inner)
    drift = get_sum(job, DEVIATIONS, channel) / max(count, 1.0)
    var = get_sum(job, SQUARES, channel) / max(count, 1.0) - drift * drift
    mean = get_coefficient(job, CENTER, channel) + drift
    _use(job, channel, mean, 0.0 if var < 0 else var, count)


def apply(at: Site) -> None:
    y = affine(at, at.load("x"))
    if at.has("residual"):
        y += at.load("residual")
    if at.has("relu"):
        y = y.if_positive(y, y * at.number("slope")) if at.has("leaky") else y.maximum(0)
    at.store("y", y)


run = sweep(prepare, finish)
