"""dx, dscale and dbias, with the sum of two gradients and a ReLU's gradient fused in front."""

import math
from typing import Any

from cpu_links.jit.batch_norm.sweep import (
    add_sum,
    coefficient,
    fetch,
    get_sum,
    set_coefficient,
    sweep,
    sweep_job,
)
from cpu_links.jit.launch import device_function, read, write
from cpu_links.jit.simd import LANES, fma, if_nonzero, if_positive, splat, store

# With `inverted`, x holds the forward output. `gated` receives dy as the ReLU passed it on.
JOB = sweep_job(
    "bias stats given_sums dy dy2 y training rectifies inverted dx dscale dbias gated sums", "slope"
)
CENTER, GAIN, OFFSET, MEAN_DY, PULL = range(5)
DY, DY_CENTERED = range(2)


@device_function
def _scales(job: Any, channel: int) -> tuple[float, float]:
    """What turns the centered input into xhat, and xhat's gradient into x's."""
    scale = read(job.scale, channel, 1.0)
    std = math.sqrt(read(job.stats, job.channels + channel, 1.0) + job.eps)
    return 1 / (scale if job.inverted else std), scale / std


@device_function
def _use(job: Any, channel: int, sum_dy: float, sum_dy_xhat: float) -> None:
    to_xhat, gain = _scales(job, channel)
    count = max(read(job.stats, 2 * job.channels + channel, 0.0), 1.0)
    sum_dy = read(job.given_sums, channel, sum_dy)
    sum_dy_xhat = read(job.given_sums, job.channels + channel, sum_dy_xhat)
    set_coefficient(job, MEAN_DY, channel, sum_dy / count)
    set_coefficient(job, PULL, channel, -gain * to_xhat * sum_dy_xhat / count)


@device_function
def prepare(job: Any, like: Any, channel: int) -> None:
    bias = read(job.bias, channel, 0.0)
    set_coefficient(job, CENTER, channel, bias if job.inverted else read(job.stats, channel, 0.0))
    set_coefficient(job, GAIN, channel, _scales(job, channel)[1])
    set_coefficient(job, OFFSET, channel, bias)
    if job.rounds == 0:
        _use(job, channel, 0.0, 0.0)


@device_function
def _operands(streams: Any, coefficients: Any, index: int, count: int, like: Any) -> Any:
    """The centered input, and the gradient that reaches the batch norm."""
    x, dy, dy2, y, rectifies, inverted, slope = streams
    center, gain, offset = coefficients
    source = fetch(x, index, count, like)
    if inverted and slope:
        source = if_positive(source, source, source * (1 / slope))
    centered = source - center
    grad = fetch(dy, index, count, like)
    if dy2:
        grad += fetch(dy2, index, count, like)
    if rectifies:
        if y:
            source = fetch(y, index, count, like)
        elif not inverted:
            source = fma(centered, gain, offset)
        grad = if_positive(source, grad, grad * slope) if slope else if_positive(source, grad, 0.0)
    return centered, grad


@device_function
def _coefficients(job: Any, group: int) -> Any:
    center = coefficient(job, CENTER, group)
    return center, coefficient(job, GAIN, group), coefficient(job, OFFSET, group)


@device_function
def reduce(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    streams = job.x, job.dy, job.dy2, job.y, job.rectifies, job.inverted, job.slope
    coefficients, mask, gated, width = _coefficients(job, group), job.mask, job.gated, job.width
    plain = weighted = splat(0.0)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            centered, grad = _operands(streams, coefficients, index, count, like)
            if gated:
                store(gated, index, count, like, grad)
            if mask:  # padding that holds NaN and has no gradient counts for nothing
                centered = if_nonzero(grad, centered, 0.0)
            plain += grad
            weighted = fma(grad, centered, weighted)
            index, count = index + LANES, count - LANES
    add_sum(job, part, DY, group, plain)
    add_sum(job, part, DY_CENTERED, group, weighted)


@device_function
def finish(job: Any, channel: int) -> None:
    sum_dy = get_sum(job, DY, channel)
    sum_dy_xhat = get_sum(job, DY_CENTERED, channel)
    if job.outer * job.inner:
        sum_dy_xhat *= _scales(job, channel)[0]
    write(job.dbias, channel, sum_dy)
    write(job.dscale, channel, sum_dy_xhat)
    write(job.sums, channel, sum_dy)
    write(job.sums, job.channels + channel, sum_dy_xhat)
    _use(job, channel, sum_dy, sum_dy_xhat)


@device_function
def apply(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    if job.gated:
        streams = job.x, job.gated, 0, 0, 0, job.inverted, job.slope
    else:
        streams = job.x, job.dy, job.dy2, job.y, job.rectifies, job.inverted, job.slope
    coefficients, mask, dx, width = _coefficients(job, group), job.mask, job.dx, job.width
    gain, training = coefficients[1], job.training
    mean_dy, pull = coefficient(job, MEAN_DY, group), coefficient(job, PULL, group)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            centered, grad = _operands(streams, coefficients, index, count, like)
            if training:
                value = fma(centered, pull, (grad - mean_dy) * gain)
                if mask:
                    value = if_nonzero(fetch(mask, index, count, like), value, grad * gain)
            else:
                value = grad * gain
            store(dx, index, count, like, value)
            index, count = index + LANES, count - LANES


run = sweep(prepare, reduce, finish, apply)
