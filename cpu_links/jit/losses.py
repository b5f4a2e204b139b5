"""Softmax cross-entropy, its gradient and one-hot labels, on rows of float32 or float64."""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any

from cpu_links.calls import Array, Call
from cpu_links.jit.launch import (
    Launcher,
    device_function,
    inlined,
    job_type,
    keep_small,
    read,
    share,
    tagged,
    team,
    team_size,
    write,
)
from cpu_links.jit.simd import pointer

ONE_HOT, LOSS, GRADIENT = range(3)
JOB = job_type("task rows classes logits labels grad out bad", "ignored")
_EXP_COST = 8  # in the elements that `team_size` counts


@device_function
def _one_hot(job: Any, row: int, start: int, end: int) -> None:
    label = read(job.labels, row, 0.0)
    for index in range(start, end):
        write(job.out, index, 0.0)
    if label != job.ignored:
        if 0 <= label < job.classes and label == int(label):
            write(job.out, start + int(label), 1.0)
        else:
            pointer(job.bad, 0)[0] = 1


@device_function
def _cross_entropy(job: Any, row: int, start: int, end: int) -> None:
    keep_small()
    logits, labels, out, top, weight = job.logits, job.labels, job.out, -math.inf, 0.0
    for index in range(start, end):
        logit = read(logits, index, 0.0)
        top = logit if logit > top or logit != logit else top
        weight += read(labels, index, 0.0)
    # The sum less the top class's 1, or a loss near 0 would round to 0.
    others, ties = 0.0, -1.0
    for index in range(start, end):
        shifted = read(logits, index, 0.0) - top
        power = math.exp(shifted)
        others, ties = (others, ties + 1) if shifted == 0 else (others + power, ties)
        if job.task == GRADIENT:
            write(out, index, power)
    if job.task == GRADIENT:
        factor, grad = weight / (1 + others + ties), read(job.grad, row, 0.0)
        for index in range(start, end):
            write(out, index, (read(out, index, 0.0) * factor - read(labels, index, 0.0)) * grad)
    else:
        loss, log_sum = 0.0, math.log1p(others + ties)
        for index in range(start, end):
            label = read(labels, index, 0.0)
            if label != 0:  # a class masked out with a logit of -inf must not make NaN
                loss += label * (log_sum - (read(logits, index, 0.0) - top))
        write(out, row, loss)


@inlined
def run(job: Any, like: Any) -> None:
    thread, threads = team(job)
    first, last = share(job.rows, thread, threads)
    for row in range(first, last):
        if job.task == ONE_HOT:
            _one_hot(job, row, row * job.classes, (row + 1) * job.classes)
        else:
            _cross_entropy(job, row, row * job.classes, (row + 1) * job.classes)


def _launcher(task: int, table: Array, threads: int, **arrays: tuple[Array, int]) -> Launcher:
    """`table` has a row of classes for each sample. Each array comes with the size it must have."""
    for name, (array, size) in arrays.items():
        if array.size != size:
            raise ValueError(f"{name} must have {size} elements, got shape {array.shape}")
    fields = {name: tagged(array) for name, (array, _) in arrays.items()}
    threads = team_size(table.size * (1 if task == ONE_HOT else _EXP_COST), threads)
    sizes = {"rows": math.prod(table.shape[:-1]), "classes": table.shape[-1]}
    return Launcher(sys.modules[__name__], "float64", threads, task=task, **sizes, **fields)


def one_hot(labels: Array, out: Array, ignored: int | None, threads: int) -> Callable[[], bool]:
    """The call tells whether every label was a class's index, or `ignored`."""
    rows = math.prod(out.shape[:-1])
    launcher = _launcher(ONE_HOT, out, threads, labels=(labels, rows), out=(out, out.size))
    bad = ctypes.c_int64()
    launch = launcher.bind(
        bad=ctypes.addressof(bad), ignored=math.nan if ignored is None else ignored
    )

    def encode() -> bool:
        bad.value = 0
        launch()
        return not bad.value

    return encode


def cross_entropy(logits: Array, labels: Array, out: Array, threads: int) -> Call:
    size, rows = logits.size, math.prod(logits.shape[:-1])
    arrays = {"logits": (logits, size), "labels": (labels, size), "out": (out, rows)}
    return _launcher(LOSS, logits, threads, **arrays).bind()


def cross_entropy_gradient(
    logits: Array, labels: Array, grad: Array, out: Array, threads: int
) -> Call:
    size, rows = logits.size, math.prod(logits.shape[:-1])
    arrays = {"logits": (logits, size), "labels": (labels, size), "out": (out, size)}
    return _launcher(GRADIENT, logits, threads, grad=(grad, rows), **arrays).bind()
