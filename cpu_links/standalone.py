"""Batch norm on plain channels-first arrays of rank 2 to 5. Outputs are written in place."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links import openmp
from cpu_links.calls import Array
from hetu_bn.kernels.loops import Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program
from hetu_bn.kernels.standalone import BatchNorm, amount, saved_variance

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _run(program: Program, task: Task, arrays: Sequence[Array]) -> None:
    # Here and not above, so that importing cpu_links needs no LLVM.
    from cpu_links.jit.launch import Launch

    launch = Launch(program, [task], openmp.usable_threads())
    scratch = np.empty(launch.scratch_bytes, np.uint8)  # must outlive the calls
    chain(launch.bind(arrays, scratch))()


class _Problem:
    """Checks the arguments against the input, and runs one kernel on contiguous copies."""

    def __init__(self, name: str, x: Any, eps: float) -> None:
        self.x = np.require(_floats(name, x), requirements=("C", "A"))
        shape = self.x.shape
        if not 2 <= len(shape) <= 5 or not shape[1]:
            raise ValueError(f"{name} must have rank 2 to 5 and a channel, got shape {shape}")
        self.eps = amount("eps", eps)
        self.kernels = BatchNorm(self.x, self.eps, _run)
        self._pending: list[tuple[Array, Array]] = []

    def data(self, name: str, value: Any) -> Array:
        array = _floats(name, value)
        if array.shape != self.x.shape:
            raise ValueError(f"{name} must have shape {self.x.shape}, got {array.shape}")
        return np.require(array, self.x.dtype, ("C", "A"))

    def vector(self, name: str, value: Any) -> Array:
        array, channels = _floats(name, value), self.x.shape[1]
        if array.size != channels or max(array.shape, default=1) != channels:
            raise ValueError(f"{name} must have shape ({channels},), got {array.shape}")
        return array.astype(np.float64).ravel()

    def optional(self, name: str, value: Any) -> Array | None:
        return None if value is None else self.vector(name, value)

    def output(self, name: str, value: Any, full_size: bool = False) -> Array:
        """An array for the kernel to write; `finish` copies it to `value` if it is another."""
        target = np.asarray(value)
        if isinstance(value, list | tuple) or not target.flags.writeable:
            raise ValueError(f"{name} must be a writable array")
        work = self.data(name, target) if full_size else self.vector(name, target)
        if work is not target:
            self._pending.append((target, work))
        return work

    def finish(self) -> None:
        for target, work in self._pending:
            target[...] = work.reshape(target.shape)


def _floats(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.name not in _FLOATS or not array.dtype.isnative:
        raise TypeError(f"{name} must be an array of {', '.join(_FLOATS)}, got {array.dtype}")
    return array


def batch_norm(
    input: Any,
    bn_scale: Any,
    bn_bias: Any,
    output: Any,
    running_mean: Any,
    running_var: Any,
    save_mean: Any,
    save_var: Any,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    """Training. `momentum` weighs the new batch; `save_var` is biased and `running_var` is not."""
    problem = _Problem("input", input, eps)
    scale, bias = problem.optional("bn_scale", bn_scale), problem.optional("bn_bias", bn_bias)
    y = problem.output("output", output, full_size=True)
    running = [
        problem.output("running_mean", running_mean),
        problem.output("running_var", running_var),
    ]
    mean, var = problem.output("save_mean", save_mean), problem.output("save_var", save_var)
    weight = amount("momentum", momentum, 1)
    stats, skipped = np.empty((3, len(mean))), np.empty(len(mean), np.uint8)
    problem.kernels.forward(scale, bias, y, list(stats), measures=True)
    mean[:], var[:] = stats[0], saved_variance(stats[1])
    problem.kernels.blend(running, stats, weight, skipped)
    problem.finish()
    if skipped.any():
        channels = np.flatnonzero(skipped)[:8].tolist()
        cause = "have one value each, or hold inf or NaN: running statistics skip this batch"
        warnings.warn(f"channels {channels} {cause}", RuntimeWarning, stacklevel=2)


def batch_norm_inference(
    input: Any, bn_scale: Any, bn_bias: Any, output: Any, mean: Any, var: Any, eps: float = 1e-5
) -> None:
    """Writes to `output` the input normalised by a given mean and variance for each channel."""
    problem = _Problem("input", input, eps)
    scale, bias = problem.optional("bn_scale", bn_scale), problem.optional("bn_bias", bn_bias)
    stats = problem.vector("mean", mean), problem.vector("var", var)
    y = problem.output("output", output, full_size=True)
    problem.kernels.forward(scale, bias, y, stats, measures=False)
    problem.finish()


def batch_norm_gradient(
    gradient_Y: Any,
    input_X: Any,
    bn_scale: Any,
    gradient_X: Any,
    gradient_bn_scale: Any,
    gradient_bn_bias: Any,
    mean: Any,
    var: Any,
    eps: float = 1e-5,
) -> None:
    """The gradients of training, from the `save_mean` and `save_var` of `batch_norm`."""
    problem = _Problem("input_X", input_X, eps)
    channels = problem.x.shape[1]
    count = np.full(channels, problem.x.size // channels)
    stats = np.stack([problem.vector("mean", mean), problem.vector("var", var), count])
    arrays = {
        "dy": problem.data("gradient_Y", gradient_Y),
        "scale": problem.optional("bn_scale", bn_scale),
        "dx": problem.output("gradient_X", gradient_X, full_size=True),
        "dscale": problem.output("gradient_bn_scale", gradient_bn_scale),
        "dbias": problem.output("gradient_bn_bias", gradient_bn_bias),
    }
    if (np.abs(stats[0]) > 16 * np.sqrt(stats[1])).any() or np.isinf(stats[1]).any():
        problem.kernels.recover(stats)
    problem.kernels.backward(stats=stats, **arrays)
    problem.finish()
