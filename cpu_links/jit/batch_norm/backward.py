"""dx, dscale and dbias, with the sum of two gradients and a ReLU's gradient fused in front."""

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
from cpu_links.jit.lanes import Lanes
from cpu_links.jit.launch import device_function, read, write

# With `inverted`, x holds the forward output. `gated` receives dy as the ReLU passed it on.
# `divisor` is 1 but for `channel_sums`.
JOB = sweep_job(
    "bias stats given_sums dy dy2 y relu inverted dx dscale dbias gated sums", "slope divisor"
)
WIDTH, STREAMED = LINE, ("dx",)
# TO_XHAT turns the centered input into xhat, and WIDE_GAIN xhat's gradient into x's.
TO_XHAT, WIDE_GAIN, MEAN_DY, PULL = range(CENTER + 1, CENTER + 5)
DY, DY_CENTERED = range(2)


@device_function
def _use(job: Any, channel: int, sum_dy: float, sum_dy_xhat: float) -> None:
    to_xhat, gain = get_coefficient(job, TO_XHAT, channel), get_coefficient(job, WIDE_GAIN, channel)
    count = max(read(job.stats, 2 * job.channels + channel, 0.0), 1.0)
    sum_dy = read(job.given_sums, channel, sum_dy)
    sum_dy_xhat = read(job.given_sums, job.channels + channel, sum_dy_xhat)
    set_coefficient(job, MEAN_DY, channel, sum_dy / count)
    set_coefficient(job, PULL, channel, -gain * to_xhat * sum_dy_xhat / count)


@device_function
def prepare(job: Any, channel: int) -> None:
    mean, bias = read(job.stats, channel, 0.0), read(job.bias, channel, 0.0)
    scale = read(job.scale, channel, 1.0)
    std = math.sqrt(read(job.stats, job.channels + channel, 1.0) + job.eps)
    gain = scale / std
    set_coefficient(job, TO_XHAT, channel, 1 / (scale if job.inverted else std))
    set_coefficient(job, CENTER, channel, bias if job.inverted else mean)
    set_coefficient(job, WIDE_GAIN, channel, gain)
    if job.relu:
        set_affine(job, channel, mean, gain, bias)
    if job.rounds == 0:
        _use(job, channel, 0.0, 0.0)


def _input(at: Site) -> Lanes:
    x = at.load("x")
    return x.if_positive(x, x / at.number("slope")) if at.has("inverted") and at.has("leaky") else x


def _gradient(at: Site, x: Lanes) -> Lanes:
    """What reaches the batch norm."""
    grad = at.load("dy") + at.load("dy2") if at.has("dy2") else at.load("dy")
    if not at.has("relu"):
        return grad
    # The forward result, or what the forward kernel made it from.
    sign = at.load("y") if at.has("y") else x if at.has("inverted") else affine(at, x)
    return sign.if_positive(grad, grad * at.number("slope") if at.has("leaky") else 0)


def reduce(at: Site) -> None:
    x = _input(at)
    centered, grad = x.wide() - at.coefficient(CENTER), _gradient(at, x)
    if at.has("gated"):
        at.store("gated", grad)
    grad = grad.wide()
    if at.has("mask"):  # padding that holds NaN and has no gradient counts for nothing
        centered = grad.if_nonzero(centered, 0)
    at.add(DY, grad)
    at.add(DY_CENTERED, grad, centered)


@device_function
def finish(job: Any, channel: int) -> None:
    sum_dy = get_sum(job, DY, channel)
    sum_dy_xhat = get_sum(job, DY_CENTERED, channel)
    if job.outer * job.inner:
        sum_dy_xhat *= get_coefficient(job, TO_XHAT, channel)
    write(job.dbias, channel, sum_dy / job.divisor)
    write(job.dscale, channel, sum_dy_xhat)
    write(job.sums, channel, sum_dy)
    write(job.sums, job.channels + channel, sum_dy_xhat)
    _use(job, channel, sum_dy, sum_dy_xhat)


def apply(at: Site) -> None:
    # In float64, since dx is a difference that can be far smaller than its terms.
    x, gain = _input(at), at.coefficient(WIDE_GAIN)
    grad = (at.load("gated") if at.has("gated") else _gradient(at, x)).wide()
    dx = frozen = grad * gain
    if at.has("training"):
        centered = x.wide() - at.coefficient(CENTER)
        dx = centered.fma(at.coefficient(PULL), (grad - at.coefficient(MEAN_DY)) * gain)
        if at.has("mask"):
            dx = at.load("mask").wide().if_nonzero(dx, frozen)
    at.store("dx", dx)


run = sweep(prepare, finish)
