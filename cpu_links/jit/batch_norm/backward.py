"""dx, dscale and dbias, with the sum of two gradients and a ReLU's gradient fused in front."""

import math
from typing import Any

from cpu_links.jit.batch_norm.sweep import (
    CENTER,
    LEAKY,
    affine,
    coefficient,
    emit,
    fetch,
    get_sum,
    set_affine,
    set_coefficient,
    sweep,
    sweep_job,
)
from cpu_links.jit.launch import device_function, read, write
from cpu_links.jit.simd import fma, if_nonzero, if_positive, load, splat, widen

# With `inverted`, x holds the forward output. `gated` receives dy as the ReLU passed it on.
JOB = sweep_job(
    "bias stats given_sums dy dy2 y training rectifies inverted dx dscale dbias gated sums", "slope"
)
WIDE_GAIN, MEAN_DY, PULL = range(CENTER + 1, CENTER + 4)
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
    mean, bias = read(job.stats, channel, 0.0), read(job.bias, channel, 0.0)
    gain = _scales(job, channel)[1]
    set_coefficient(job, CENTER, channel, bias if job.inverted else mean)
    set_coefficient(job, WIDE_GAIN, channel, gain)
    if job.rectifies:
        set_affine(job, like, channel, mean, gain, bias)
    if job.rounds == 0:
        _use(job, channel, 0.0, 0.0)


@device_function
def _sources(job: Any, like: Any, group: int, gated: int) -> Any:
    """What `_operands` needs. Once `gated` is written, it stands for dy, dy2 and the ReLU."""
    gradients = (gated, 0, 0) if gated else (job.dy, job.dy2, job.rectifies)
    center = coefficient(job, CENTER, group, 0.0)
    # Only a ReLU sets these coefficients, and only a ReLU uses them.
    return (
        gradients,
        (job.x, job.y, job.ahead, job.inverted),
        job.slope,
        center,
        affine(job, like, group),
    )


@device_function
def _operands(sources: Any, like: Any, index: int, count: int) -> Any:
    """The centered input, and the gradient that reaches the batch norm."""
    (dy, dy2, rectifies), (x, y, ahead, inverted), slope, center, (high, gain, offset) = sources
    source = fetch((x, ahead), index, count, like)
    if inverted == LEAKY:
        source = if_positive(source, source, source / slope)
    grad = fetch((dy, ahead), index, count, like)
    if dy2:
        grad += fetch((dy2, ahead), index, count, like)
    if rectifies:
        if y:
            sign = fetch((y, ahead), index, count, like)
        else:  # just as the forward kernel computed it
            sign = source if inverted else fma(source - high, gain, offset)
        if rectifies == LEAKY:
            grad = if_positive(sign, grad, grad * slope)
        else:
            grad = if_positive(sign, grad, 0.0)
    return widen(source) - center, grad


@device_function
def start_reducing(job: Any, like: Any, group: int) -> Any:
    return (_sources(job, like, group, 0), job.mask, (job.gated, job.ahead)), (
        splat(0.0),
        splat(0.0),
    )


@device_function
def reduce(constants: Any, sums: Any, like: Any, index: int, count: int) -> Any:
    sources, mask, gated = constants
    centered, narrow = _operands(sources, like, index, count)
    if gated[0]:
        emit(gated, index, count, like, narrow)
    grad = widen(narrow)
    if mask:  # padding that holds NaN and has no gradient counts for nothing
        centered = if_nonzero(grad, centered, 0.0)
    return sums[DY] + grad, fma(grad, centered, sums[DY_CENTERED])


@device_function
def finish(job: Any, like: Any, channel: int) -> None:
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
def start_applying(job: Any, like: Any, group: int) -> Any:
    gain, mean_dy = coefficient(job, WIDE_GAIN, group, 0.0), coefficient(job, MEAN_DY, group, 0.0)
    coefficients = gain, mean_dy, coefficient(job, PULL, group, 0.0)
    sources = _sources(job, like, group, job.gated)
    return sources, coefficients, job.training, job.mask, (job.dx, job.ahead)


@device_function
def apply(constants: Any, like: Any, index: int, count: int) -> None:
    # In float64, since dx is a difference that can be far smaller than its terms.
    sources, (gain, mean_dy, pull), training, mask, dx = constants
    centered, narrow = _operands(sources, like, index, count)
    grad = widen(narrow)
    if training:
        value = fma(centered, pull, (grad - mean_dy) * gain)
        if mask:
            value = if_nonzero(widen(load(mask, index, count, like)), value, grad * gain)
    else:
        value = grad * gain
    emit(dx, index, count, like, value)


run = sweep(prepare, start_reducing, reduce, finish, start_applying, apply)
