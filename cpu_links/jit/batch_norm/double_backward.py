"""The gradients of x, scale and dy, from those of dx (u), dscale (v) and dbias (w).

docs/batch-norm.md derives the formulas, with the same letters.
"""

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
from cpu_links.jit.simd import LANES, fma, if_nonzero, splat, store

JOB = sweep_job("stats given_sums dy ddx ddscale ddbias training grad_x grad_scale grad_dy sums")
# grad_x = X_DY * dy + mask * (X_U * u + X_CENTERED * centered + X_ONE), and grad_dy likewise.
CENTER, X_DY, X_U, X_CENTERED, X_ONE, DY_U, DY_CENTERED, DY_ONE = range(8)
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
    set_coefficient(job, DY_CENTERED, channel, r * alpha)
    set_coefficient(job, DY_ONE, channel, w - gain * u1 * share)


@device_function
def prepare(job: Any, like: Any, channel: int) -> None:
    set_coefficient(job, CENTER, channel, read(job.stats, channel, 0.0))
    if job.rounds == 0:
        _use(job, channel, (0.0, 0.0, 0.0, 0.0, 0.0))


@device_function
def reduce(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    x, dy, ddx, mask, width = job.x, job.dy, job.ddx, job.mask, job.width
    center = coefficient(job, CENTER, group)
    s1 = s2 = u1 = u2 = p = splat(0.0)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            centered = fetch(x, index, count, like) - center
            grad = fetch(dy, index, count, like)
            s1 += grad
            s2 = fma(grad, if_nonzero(grad, centered, 0.0) if mask else centered, s2)
            if ddx:
                u = fetch(ddx, index, count, like)
                p = fma(u, grad, p)
                if mask:
                    kept = fetch(mask, index, count, like)
                    u, centered = if_nonzero(kept, u, 0.0), if_nonzero(kept, centered, 0.0)
                u1 += u
                u2 = fma(u, centered, u2)
            index, count = index + LANES, count - LANES
    add_sum(job, part, S1, group, s1)
    add_sum(job, part, S2, group, s2)
    add_sum(job, part, U1, group, u1)
    add_sum(job, part, U2, group, u2)
    add_sum(job, part, P, group, p)


@device_function
def finish(job: Any, channel: int) -> None:
    r = 1 / math.sqrt(read(job.stats, job.channels + channel, 1.0) + job.eps)
    s1, s2 = get_sum(job, S1, channel), r * get_sum(job, S2, channel)
    u1, u2 = get_sum(job, U1, channel), r * get_sum(job, U2, channel)
    own = s1, s2, u1, u2, get_sum(job, P, channel)
    for which in range(5):
        write(job.sums, which * job.channels + channel, own[which])
    _use(job, channel, own)


@device_function
def apply(job: Any, like: Any, part: int, group: int, start: int, rows: int, length: int) -> None:
    x, dy, ddx, mask, width = job.x, job.dy, job.ddx, job.mask, job.width
    grad_x, grad_dy, training = job.grad_x, job.grad_dy, job.training
    center, x_one = coefficient(job, CENTER, group), coefficient(job, X_ONE, group)
    x_dy, x_u = coefficient(job, X_DY, group), coefficient(job, X_U, group)
    x_centered, dy_u = coefficient(job, X_CENTERED, group), coefficient(job, DY_U, group)
    dy_centered, dy_one = coefficient(job, DY_CENTERED, group), coefficient(job, DY_ONE, group)
    for row in range(rows):
        index, count = start + row * width, length
        while count > 0:
            centered = fetch(x, index, count, like) - center
            u = fetch(ddx, index, count, like) if ddx else splat(0.0)
            if grad_x:
                value = fetch(dy, index, count, like) * x_dy
                if training:
                    pull = fma(u, x_u, fma(centered, x_centered, x_one))
                    value += (
                        if_nonzero(fetch(mask, index, count, like), pull, 0.0) if mask else pull
                    )
                store(grad_x, index, count, like, value)
            if grad_dy:
                store(grad_dy, index, count, like, fma(u, dy_u, fma(centered, dy_centered, dy_one)))
            index, count = index + LANES, count - LANES


run = sweep(prepare, reduce, finish, apply)
