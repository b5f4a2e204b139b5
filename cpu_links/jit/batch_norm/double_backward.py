"""The gradients of x, scale and dy, from those of dx (u), dscale (v) and dbias (w).

docs/batch-norm.md derives the formulas, with the same letters.
"""

import math
from typing import Any

from cpu_links.jit.batch_norm.loops import Site
from cpu_links.jit.batch_norm.sweep import CENTER, get_sum, set_coefficient, sweep, sweep_job
from cpu_links.jit.launch import device_function, read, write
from cpu_links.jit.simd import LANES

JOB = sweep_job("stats given_sums dy ddx ddscale ddbias training grad_x grad_scale grad_dy sums")
WIDTH = LANES  # any wider, and its five sums and seven coefficients would not fit the registers
STREAMED = ("grad_x", "grad_dy")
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
def prepare(job: Any, channel: int) -> None:
    set_coefficient(job, CENTER, channel, read(job.stats, channel, 0.0))
    if job.rounds == 0:
        _use(job, channel, (0.0, 0.0, 0.0, 0.0, 0.0))


def reduce(at: Site) -> None:
    centered, grad = at.load("x").wide() - at.coefficient(CENTER), at.load("dy").wide()
    at.add(S1, grad)
    at.add(S2, grad, grad.if_nonzero(centered, 0) if at.has("mask") else centered)
    if at.has("ddx"):
        u = at.load("ddx").wide()
        at.add(P, u, grad)
        if at.has("mask"):
            kept = at.load("mask").wide()
            u, centered = kept.if_nonzero(u, 0), kept.if_nonzero(centered, 0)
        at.add(U1, u)
        at.add(U2, u, centered)


@device_function
def finish(job: Any, channel: int) -> None:
    r = 1 / math.sqrt(read(job.stats, job.channels + channel, 1.0) + job.eps)
    s1, s2 = get_sum(job, S1, channel), r * get_sum(job, S2, channel)
    u1, u2 = get_sum(job, U1, channel), r * get_sum(job, U2, channel)
    own = s1, s2, u1, u2, get_sum(job, P, channel)
    for which in range(5):
        write(job.sums, which * job.channels + channel, own[which])
    _use(job, channel, own)


def apply(at: Site) -> None:
    centered = at.load("x").wide() - at.coefficient(CENTER)
    pull = centered.fma(at.coefficient(X_CENTERED), at.coefficient(X_ONE))
    grad_dy = centered.fma(at.coefficient(X_DY), at.coefficient(DY_ONE))
    if at.has("ddx"):
        u = at.load("ddx").wide()
        pull, grad_dy = u.fma(at.coefficient(X_U), pull), u.fma(at.coefficient(DY_U), grad_dy)
    if at.has("grad_x"):
        if at.has("mask"):
            pull = at.load("mask").wide().if_nonzero(pull, 0)
        dy, factor = at.load("dy").wide(), at.coefficient(X_DY)
        at.store("grad_x", dy.fma(factor, pull) if at.has("training") else dy * factor)
    if at.has("grad_dy"):
        at.store("grad_dy", grad_dy)


run = sweep(prepare, finish)
