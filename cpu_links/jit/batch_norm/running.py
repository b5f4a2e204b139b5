"""Blends a batch's statistics into the running ones."""

import math
from typing import Any

import numpy as np

from cpu_links.jit.launch import device_function, inlined, job_type, read, write
from cpu_links.jit.simd import pointer

# With counters, `momentum` is unused and the result is the plain average of the batches.
JOB = job_type(
    "channels unbiased stats skipped mean var mean_batches var_batches "
    "new_mean new_var new_mean_batches new_var_batches",
    "momentum",
)
SINGLE_VALUE, NOT_FINITE = 1, 2


@device_function
def _fits(vector: int, value: float) -> bool:
    return math.isfinite(value) if vector & 1 else math.isfinite(np.float32(value))


@device_function
def _blend(job: Any, vectors: Any, channel: int, batch: float, counts: bool) -> None:
    old, new, batches, new_batches = vectors
    value, weight = read(old, channel, 0.0), job.momentum
    if batches:
        seen = read(batches, channel, 0.0) + counts
        write(new_batches, channel, seen)
        weight = 1 / max(seen, 1.0)
    write(new, channel, value * (1 - weight) + batch * weight if counts else value)


@inlined
def run(job: Any, like: Any) -> None:
    means = job.mean, job.new_mean, job.mean_batches, job.new_mean_batches
    variances = job.var, job.new_var, job.var_batches, job.new_var_batches
    for channel in range(job.channels):
        mean, var = read(job.stats, channel, 0.0), read(job.stats, job.channels + channel, 0.0)
        count = read(job.stats, 2 * job.channels + channel, 0.0)
        if job.unbiased:
            var *= count / max(count - 1, 1.0)
        finite = _fits(job.mean, mean) and _fits(job.var, var)
        _blend(job, means, channel, mean, finite and count > 0)
        _blend(job, variances, channel, var, finite and count > 1)
        reason = (SINGLE_VALUE if count == 1 else 0) if finite else NOT_FINITE
        pointer(job.skipped, np.uint8(0))[channel] = reason
