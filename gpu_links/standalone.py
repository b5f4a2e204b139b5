"""Batch norm on channels-first GPU arrays of rank 2 to 5. Outputs are written in place.

cuDNN runs what it can and our own kernels the rest. Nothing here waits for the device.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.cudnn import library
from gpu_links.cudnn.batch_norm import BatchNorm
from gpu_links.kernels.launch import Launch
from hetu_bn.kernels import standalone
from hetu_bn.kernels.ir import FLOATS, HALVES
from hetu_bn.kernels.loops import Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program

ELEMENTS = (*HALVES, *FLOATS)


def _run(program: Program, task: Task, arrays: Sequence[Any]) -> None:
    launch = Launch(program, [task])
    chain(launch.bind(arrays, cuda.cupy().empty(launch.scratch_bytes, np.uint8)))()


class _Operands:
    """Checks arguments against the input, and stands in for those that a kernel cannot use."""

    def __init__(self, name: str, x: Any) -> None:
        self.device_id = cuda.current_device()
        x = self._checked(name, x)
        if not 2 <= x.ndim <= 5 or not x.shape[1]:
            raise ValueError(f"{name} must have rank 2 to 5 and a channel, got shape {x.shape}")
        self.x = cuda.dense(x, x.dtype)
        sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self.cudnn = _cudnn(sizes, x.dtype.name) if x.ndim > 2 else None
        self.scratch = cuda.cupy().empty(self.cudnn.scratch_bytes if self.cudnn else 0, np.uint8)
        self.stats = cuda.cupy().empty((3, x.shape[1]), np.float64)
        self.stand_ins: list[tuple[Any, Any]] = []
        self._inputs = [self.x]

    def _checked(self, name: str, value: Any) -> Any:
        array = _on_gpu(name, value)
        if array.device.id != self.device_id:
            raise ValueError(f"{name} must be on GPU {self.device_id}, got {array.device.id}")
        if array.dtype.name not in ELEMENTS:
            raise TypeError(f"{name} must have one of the types {ELEMENTS}, got {array.dtype}")
        return array

    def _full_size(self, name: str, value: Any) -> Any:
        array = self._checked(name, value)
        if array.shape != self.x.shape:
            raise ValueError(
                f"{name} must have the input's shape {self.x.shape}, got {array.shape}"
            )
        return array

    def read(self, name: str, value: Any) -> Any:
        self._inputs.append(cuda.dense(self._full_size(name, value), self.x.dtype))
        return self._inputs[-1]

    def write(self, name: str, value: Any) -> Any:
        target = self._full_size(name, value)
        work = cuda.dense(target, self.x.dtype)
        if any(cuda.cupy().may_share_memory(work, given) for given in self._inputs):
            work = work.copy()
        if work is not target:
            self.stand_ins.append((target, work))
        return work

    def vector(self, name: str, value: Any, written: bool = False) -> Any:
        target, channels = self._checked(name, value), self.x.shape[1]
        if target.size != channels or channels not in (*target.shape, 1):
            raise ValueError(f"{name} must have shape ({channels},), got {target.shape}")
        work = cuda.dense(target, np.float64 if target.dtype == np.float64 else np.float32)
        if written and work is not target:
            self.stand_ins.append((target, work))
        return work.reshape(-1)

    def own(self, eps: float) -> standalone.BatchNorm:
        return standalone.BatchNorm(self.x, eps, _run)

    def parameter(self, name: str, value: Any) -> Any:
        return None if value is None else self.vector(name, value)


def _on_gpu(name: str, value: Any) -> Any:
    array = cuda.as_device_array(value)
    if array is None:
        raise TypeError(f"{name} must be an array on a GPU, got {type(value).__name__}")
    return array


def _cudnn(sizes: tuple[int, int, int], element: str) -> BatchNorm | None:
    if element == "bfloat16" and not cuda.libraries_take_bfloat16():
        return None
    try:
        return BatchNorm(*sizes, element, channels_last=False)
    except ImportError as error:
        warnings.warn(f"Running on CuPy alone. {error}", RuntimeWarning, stacklevel=6)
    except library.Unsupported:
        pass
    return None


@contextlib.contextmanager
def _operands(name: str, x: Any, stream: Any) -> Iterator[_Operands]:
    if stream is not None and not (hasattr(stream, "ptr") and hasattr(stream, "__enter__")):
        raise TypeError(f"stream must be a CuPy stream or None, got {type(stream).__name__}")
    with _on_gpu(name, x).device, contextlib.nullcontext() if stream is None else stream:
        operands = _Operands(name, x)
        yield operands
        for target, work in operands.stand_ins:
            target[...] = work


def _forward_arrays(given: _Operands, scale: Any, bias: Any, output: Any) -> dict[str, Any]:
    return {
        "x": given.x,
        "scale": given.parameter("bn_scale", scale),
        "bias": given.parameter("bn_bias", bias),
        "y": given.write("output", output),
    }


def _affine(arrays: dict[str, Any]) -> tuple[Any, Any, Any]:
    return arrays["scale"], arrays["bias"], arrays["y"]


def CuDNN_Batch_Normalization(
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
    stream: Any = None,
) -> None:
    """Batch norm in training mode, on GPU arrays. It queues the work and returns.

    Args:
        input: Of shape (N, C, ...), with rank 2 to 5 and any floating-point type.
        bn_scale: C factors, or None for ones.
        bn_bias: C offsets, or None for zeros.
        output: Gets the result. It has the input's shape, and may be the input.
        running_mean: C values, moved towards the batch's mean.
        running_var: C values, moved towards the batch's unbiased variance.
        save_mean: Gets the batch's mean, for the gradient call.
        save_var: Gets the batch's biased variance, for the gradient call.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.
        stream: A CuPy stream; by default the current one.
    """
    momentum, eps = standalone.amount("momentum", momentum, 1), standalone.amount("eps", eps)
    with _operands("input", input, stream) as given:
        arrays = {**_forward_arrays(given, bn_scale, bn_bias, output), "stats": given.stats}
        names = "running_mean", "running_var", "save_mean", "save_var"
        values = running_mean, running_var, save_mean, save_var
        *running, mean, var = map(given.vector, names, values, [True] * len(names))
        if given.cudnn:
            given.cudnn.training(arrays, given.scratch, eps)()
        else:
            given.own(eps).forward(*_affine(arrays), list(given.stats), measures=True)
        mean[...], var[...] = given.stats[0], standalone.saved_variance(given.stats[1])
        given.own(eps).blend(running, list(given.stats), momentum, None)


def CuDNN_Batch_Normalization_inference(
    input: Any,
    bn_scale: Any,
    bn_bias: Any,
    output: Any,
    mean: Any,
    var: Any,
    eps: float = 1e-5,
    stream: Any = None,
) -> None:
    """Batch norm with given statistics, on GPU arrays. It queues the work and returns.

    `mean` and `var` hold C values each, usually the running statistics. The other arguments are
    those of `CuDNN_Batch_Normalization`.
    """
    eps = standalone.amount("eps", eps)
    with _operands("input", input, stream) as given:
        arrays = _forward_arrays(given, bn_scale, bn_bias, output)
        arrays.update(mean=given.vector("mean", mean), var=given.vector("var", var))
        if given.cudnn:
            given.cudnn.inference(arrays, given.scratch, eps)()
        else:
            stats = arrays["mean"], arrays["var"]
            given.own(eps).forward(*_affine(arrays), stats, measures=False)


def CuDNN_Batch_Normalization_gradient(
    gradient_Y: Any,
    input_X: Any,
    bn_scale: Any,
    gradient_X: Any,
    gradient_bn_scale: Any,
    gradient_bn_bias: Any,
    mean: Any,
    var: Any,
    eps: float = 1e-5,
    stream: Any = None,
) -> None:
    """The gradients of `CuDNN_Batch_Normalization`. It queues the work and returns.

    Args:
        gradient_Y: The gradient of the forward call's output.
        input_X: The forward call's input.
        bn_scale: Its scale, or None.
        gradient_X: Gets the input's gradient.
        gradient_bn_scale: Gets the scale's gradient: C values.
        gradient_bn_bias: Gets the bias's gradient: C values.
        mean: The forward call's `save_mean`.
        var: Its `save_var`.
        eps: Its `eps`.
        stream: A CuPy stream; by default the current one.
    """
    eps = standalone.amount("eps", eps)
    with _operands("input_X", input_X, stream) as given:
        stats = given.stats
        stats[0], stats[1] = given.vector("mean", mean), given.vector("var", var)
        stats[2] = given.x.size // given.x.shape[1]
        arrays = {
            "x": given.x,
            "stats": stats,
            "dy": given.read("gradient_Y", gradient_Y),
            "scale": given.parameter("bn_scale", bn_scale),
            "dx": given.write("gradient_X", gradient_X),
            "dscale": given.vector("gradient_bn_scale", gradient_bn_scale, written=True),
            "dbias": given.vector("gradient_bn_bias", gradient_bn_bias, written=True),
        }
        if given.cudnn:
            given.cudnn.backward(arrays, given.scratch, eps)()
        else:
            given.own(eps).recover(stats)  # always: to ask if it is needed would mean waiting
            del arrays["x"]
            given.own(eps).backward(**arrays)
