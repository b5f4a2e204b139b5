"""Every parameter's update in one launch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import Array, Call, address
from cpu_links.jit.launch import (
    Launcher,
    barrier,
    inlined,
    job_type,
    share,
    team,
    team_size,
)
from cpu_links.jit.simd import LANES, fma, load, maximum, pointer, sqrt, store

KINDS = ("sgd", "momentum", "nesterov", "adagrad", "adam", "amsgrad")
SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM, AMSGRAD = range(len(KINDS))
# The table has a row per parameter: size, gradient, then old and new for it and up to three slots.
_COLUMNS = 10
JOB = job_type("kind count table rate steps new_steps", "l2reg beta1 beta2 eps weight_decay")


@inlined
def _update(job: Any, like: Any, row: Any, first: int, last: int, step: float) -> None:
    kind, rate, l2reg, eps = job.kind, pointer(job.rate, 0.0)[0], job.l2reg, job.eps
    beta1, beta2, weight_decay = job.beta1, job.beta2, job.weight_decay
    unbias1, unbias2 = 1 / (1 - beta1**step), 1 / (1 - beta2**step)
    grad, old, new, old1, new1, old2, new2 = row[1], row[2], row[3], row[4], row[5], row[6], row[7]
    for i in range(first, last, LANES):
        n = last - i
        p, g = load(old, i, n, like), load(grad, i, n, like)
        if l2reg:
            g = fma(p, l2reg, g)
        if kind == SGD:
            p -= rate * g
        elif kind == MOMENTUM:
            v = beta1 * load(old1, i, n, like) - rate * g
            store(new1, i, n, v)
            p += v
        elif kind == NESTEROV:
            v = beta1 * (load(old1, i, n, like) - rate * g)
            store(new1, i, n, v)
            p += v - rate * g
        elif kind == ADAGRAD:
            v = fma(g, g, load(old1, i, n, like))
            store(new1, i, n, v)
            p -= rate * g / (sqrt(v) + eps)
        else:
            m = beta1 * load(old1, i, n, like) + (1 - beta1) * g
            v = beta2 * load(old2, i, n, like) + (1 - beta2) * g * g
            store(new1, i, n, m)
            store(new2, i, n, v)
            if kind == AMSGRAD:
                v = maximum(v, load(row[8], i, n, like))
                store(row[9], i, n, v)
            p -= rate * fma(p, weight_decay, m * unbias1 / (sqrt(v * unbias2) + eps))
        store(new, i, n, p)


@inlined
def run(job: Any, like: Any) -> None:
    thread, threads = team(job)
    step = pointer(job.steps, 0.0)[0] + 1 if job.steps else 1.0
    for parameter in range(job.count):
        row = pointer(job.table + 8 * _COLUMNS * parameter, 0)
        first, last = share((row[0] + LANES - 1) // LANES, thread, threads)
        _update(job, like, row, first * LANES, min(last * LANES, row[0]), step)
    if job.steps:
        barrier(job)  # the new count may overwrite the old one
        if thread == 0:
            pointer(job.new_steps, 0.0)[0] = step


def update(
    kind: str,
    old: Sequence[Sequence[Array]],
    new: Sequence[Sequence[Array]],
    grads: Sequence[Array],
    rate: Array,
    steps: tuple[Array, Array] | None,
    threads: int,
    **constants: float,
) -> Call:
    """`old` and `new` list each parameter with its slots, and may be the same arrays."""
    table = np.zeros((len(grads), _COLUMNS), np.int64)
    for row, grad, before, after in zip(table, grads, old, new, strict=True):
        arrays = [grad, *(array for pair in zip(before, after, strict=True) for array in pair)]
        if any((array.size, array.dtype) != (grad.size, grads[0].dtype) for array in arrays):
            raise ValueError("a parameter, its gradient and its slots must agree in size and type")
        row[: 1 + len(arrays)] = [grad.size, *map(address, arrays)]
    threads = team_size(sum(grad.size for grad in grads), threads)
    launcher = Launcher(sys.modules[__name__], grads[0].dtype.name, threads, **constants)
    old_steps, new_steps = steps or (None, None)
    call = launcher.bind(
        kind=KINDS.index(kind),
        count=len(grads),
        table=address(table),
        rate=address(rate),
        steps=address(old_steps),
        new_steps=address(new_steps),
    )
    call.__dict__["table"] = table
    return call
