"""The gradients of x, scale and dy, from those of dx (u), dscale (v) and dbias (w).

docs/batch-norm.md derives the formulas, with the same letters.
"""

import math
from typing import Any

from cpu_links.jit.batch_norm.sweep import (
    CENTER,
    coefficient,
    emit,
    fetch,
    get_sum,
    set_coefficient,
    sweep,
    sweep_job,
)
from cpu_links.jit.launch import device_function, read, write
from cpu_links.jit.simd import fma, if_nonzero, load, splat, widen

JOB = sweep_job("stats given_sums dy ddx ddscale ddbias training grad_x grad_scale grad_dy sums")
# grad_x = X_DY * dy + mask * (X_U * u + X_CENTERED * centered + X_ONE)
# grad_dy = DY_U * u + X_DY * centered + DY_ONE
X_DY, X_U, X_CENTERED, X_ONE, DY_U, DY_ONE = range(CENTER + 1, CENTER + 7)
S1, S2, U1, U2, P = range(5)


@device_function
def _use(job: Any, channel: int, own: Any) -> None:
    channels, given = job.channels, job.given_sums
    r = 1 / math.sqrt(read(job.stats, channels + channel, 1.0) + job.eps)
    gain = read(job.scale, channel, 1.0) * r
    v, w = read(job.ddscale, channel, 0.0), read(job.ddbias, channel, 0.0)
    s1 = s2 = u1 = u2 = p = share = 0.0
    if job.training:
        share = 1 / max(read(job.stats, 2 * channels + channel, 0.0), 1.0)
        s1, s2 = read(given, channel, own[S1]), read(given, channels + channel, own[S2])
        u1 = read(given, 2 * channels + channel, own[U1])
        u2 = read(given, 3 * channels + channel, own[U2])
        p = read(given, 4 * channels + channel, own[P])
    own_q = own[P] - (own[U1] * s1 + own[U2] * s2) * share if job.training else own[P]
    write(job.grad_scale, channel, r * own_q)
    q = p - (u1 * s1 + u2 * s2) * share
    alpha, beta = v - gain * u2 * share, -gain * s2 * share
    h1, h2 = alpha * s1 + beta * u1, alpha * s2 + beta * u2
    set_coefficient(job, X_DY, channel, r * alpha)
    set_coefficient(job, X_U, channel, r * beta)
    set_coefficient(job, X_CENTERED, channel, -r * r * (h2 + gain * q) * share)
    set_coefficient(job, X_ONE, channel, -r * h1 * share)
    set_coefficient(job, DY_U, channel, gain)
    set_coefficient(job, DY_ONE, channel, w - gain * u1 * share)


@device_function
def prepare(job: Any, like: Any, channel: int) -> None:
    set_coefficient(job, CENTER, channel, read(job.stats, channel, 0.0))
    if job.rounds == 0:
        _use(job, channel, (0.0, 0.0, 0.0, 0.0, 0.0))


@device_function
def start_reducing(job: Any, like: Any, group: int) -> Any:
    streams, zero = (job.x, job.dy, job.ddx, job.mask, job.ahead), splat(0.0)
    return (streams, coefficient(job, CENTER, group, 0.0)), (zero, zero, zero, zero, zero)


@device_function
def reduce(constants: Any, sums: Any, like: Any, index: int, count: int) -> Any:
    (x, dy, ddx, mask, ahead), center = constants
    s1, s2, u1, u2, p = sums
    centered = widen(fetch((x, ahead), index, count, like)) - center
    grad = widen(fetch((dy, ahead), index, count, like))
    s2 = fma(grad, if_nonzero(grad, centered, 0.0) if mask else centered, s2)
    if ddx:
        u = widen(fetch((ddx, ahead), index, count, like))
        p = fma(u, grad, p)
        if mask:
            kept = widen(load(mask, index, count, like))
            u, centered = if_nonzero(kept, u, 0.0), if_nonzero(kept, centered, 0.0)
        u1, u2 = u1 + u, fma(u, centered, u2)
    return s1 + grad, s2, u1, u2, p


@device_function
def finish(job: Any, like: Any, channel: int) -> None:
    r = 1 / math.sqrt(read(job.stats, job.channels + channel, 1.0) + job.eps)
    s1, s2 = get_sum(job, S1, channel), r * get_sum(job, S2, channel)
    u1, u2 = get_sum(job, U1, channel), r * get_sum(job, U2, channel)
    own = s1, s2, u1, u2, get_sum(job, P, channel)
    for which in range(5):
        write(job.sums, which * job.channels + channel, own[which])
    _use(job, channel, own)


@device_function
def start_applying(job: Any, like: Any, group: int) -> Any:
    streams = job.x, job.dy, job.ddx, job.mask, job.grad_x, job.grad_dy, job.ahead, job.training
    return streams, (
        coefficient(job, CENTER, group, 0.0),
        coefficient(job, X_DY, group, 0.0),
        coefficient(job, X_U, group, 0.0),
        coefficient(job, X_CENTERED, group, 0.0),
        coefficient(job, X_ONE, group, 0.0),
        coefficient(job, DY_U, group, 0.0),
        coefficient(job, DY_ONE, group, 0.0),
    )


@device_function
def apply(constants: Any, like: Any, index: int, count: int) -> None:
    x, dy, ddx, mask, grad_x, grad_dy, ahead, training = constants[0]
    center, x_dy, x_u, x_centered, x_one, dy_u, dy_one = constants[1]
    centered = widen(fetch((x, ahead), index, count, like)) - center
    u = widen(fetch((ddx, ahead), index, count, like)) if ddx else splat(0.0)
    if grad_x:
        value = widen(fetch((dy, ahead), index, count, like)) * x_dy
        if training:
            pull = fma(u, x_u, fma(centered, x_centered, x_one))
            value += if_nonzero(widen(load(mask, index, count, like)), pull, 0.0) if mask else pull
        emit((grad_x, ahead), index, count, like, value)
    if grad_dy:
        emit((grad_dy, ahead), index, count, like, fma(u, dy_u, fma(centered, x_dy, dy_one)))


run = sweep(prepare, start_reducing, reduce, finish, start_applying, apply)
