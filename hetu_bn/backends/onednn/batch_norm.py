"""Batch norm, always channels-last: oneDNN's channels-first kernels are several times slower."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_links.onednn.batch_norm import BatchNorm
from cpu_links.onednn.elementwise import Widened
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import (
    Extreme,
    or_reference,
    require_usable,
    require_within,
    rule,
)
from hetu_bn.backends.shared.channels import alike_layouts, full_size_inputs
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import HALVES, Array
from hetu_bn.kernels.native import chain
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormGradientOp, BatchNormOp, BatchNormPass
from hetu_bn.ops.norm.batch_norm.settings import FULL_SIZE_ROLES

_ROLES = {"x", "dy", "scale", "bias", "mean", "var", "stats", "sums"}
_Body = Callable[[BatchNorm, dict[str, Array], Any, Sequence[Any], Array], None]

# Products of two such values, summed over a block of rows, still fit in float32.
_LIMIT = 1e15


def _kernel(op: BatchNormPass, step: Step, body: _Body, overwritten: str) -> Offer:
    x = step.inputs[0]
    require_usable(x, halves=True)
    unknown = sorted(set(op.roles) - _ROLES)
    require(not unknown, f"it has no input for {', '.join(unknown)}")
    require(not getattr(op, "inverted", False), "it cannot recover x from y")
    axis = op.settings.axis % len(x.shape)
    channels = x.shape[axis]
    order = (*(other for other in x.order if other != axis), axis)
    primitives = BatchNorm(x.size // channels, channels)

    # Half precision goes through float32 copies, since the primitives must center it unrounded.
    operands = len(full_size_inputs(op)) + 1
    wide = [Widened(x.size, x.dtype.name) for _ in range(operands if x.dtype in HALVES else 0)]
    ends = list(itertools.accumulate(copy.scratch_bytes for copy in wide))

    def matrix(array: Array) -> Array:
        return array.transpose(order).reshape(-1, channels)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        given = {
            role: matrix(array) if role in FULL_SIZE_ROLES else array.reshape(-1, channels)
            for role, array in op.by_role(inputs).items()
        }
        first = None if outputs[0] is None else matrix(outputs[0])
        *rooms, rest = np.split(scratch, ends)
        before, after = [], []
        for role, copy, room in zip(full_size_inputs(op), wide, rooms, strict=False):
            given[role], call = copy.reading(given[role], room)
            before.append(call)
        if wide and first is not None:
            first, call = wide[-1].writing(first, rooms[-1])
            after.append(call)
        run = functools.partial(body, primitives, given, first, outputs[1:], rest)
        return or_reference(chain([*before, run, *after]), op, inputs, outputs)

    layouts = alike_layouts(op, step, order)
    scratch_bytes = max(ends, default=0) + primitives.scratch_bytes
    overwrites = {0: [op.roles.index(overwritten)]}
    return Offer(bind, primitives.implementation, *layouts, scratch_bytes, overwrites)


def _vector(given: dict[str, Array], role: str, default: float) -> Array:
    values = given[role][0] if role in given else np.full(given["x"].shape[1], default)
    return values.astype(np.float64)


def _inverse_deviation(mean: Array, var: Array, eps: float) -> Array:
    """1 / sqrt(var + eps), for statistics whose squares neither overflow nor vanish in float32."""
    r: Array = 1 / np.sqrt(var + eps)
    require_within(_LIMIT, mean, np.sqrt(var), r * r)
    return r


def _require_factors(*factors: Array) -> None:
    """Each must keep its precision when it is rounded to float32."""
    sizes = np.abs(factors)
    require_within(_LIMIT, sizes)
    if ((sizes > 0) & (sizes < np.finfo(np.float32).tiny)).any():
        raise Extreme


def _store(outputs: Sequence[Any], *values: Any) -> None:
    for out, value in zip(outputs, values, strict=True):
        if out is not None:
            out[...] = value


@rule(BatchNormOp, checks_types=True)
def forward(op: BatchNormOp, step: Step, options: Options) -> Offer:
    def body(
        primitives: BatchNorm, given: dict[str, Array], y: Any, rest: Sequence[Any], scratch: Array
    ) -> None:
        x = given["x"]
        if "stats" in given:
            mean, var, count = given["stats"]
        elif op.settings.training:
            (mean, var), count = primitives.moments(x, scratch), np.full(x.shape[1], len(x))
        else:
            mean, var, count = (_vector(given, role, 0) for role in ("mean", "var", "count"))
        gain = _vector(given, "scale", 1) * _inverse_deviation(mean, var, op.eps)
        _store(rest, [mean, var, count])
        if y is not None:
            bias = _vector(given, "bias", 0) + 0.0  # never -0, like the reference
            _require_factors(gain, bias)
            if not op.settings.training:  # in training, the check of the statistics has covered x
                require_within(_LIMIT, x)
            primitives.affine(x, y, mean, gain, bias, scratch)

    return _kernel(op, step, body, overwritten="x")


@rule(BatchNormGradientOp, checks_types=True)
def backward(op: BatchNormGradientOp, step: Step, options: Options) -> Offer:
    def body(
        primitives: BatchNorm, given: dict[str, Array], dx: Any, rest: Sequence[Any], scratch: Array
    ) -> None:
        x, dy, (mean, var, count) = given["x"], given["dy"], given["stats"]
        r, zeros = _inverse_deviation(mean, var, op.settings.eps), np.zeros_like(mean)
        require_within(_LIMIT, *([dy] if op.settings.training else [dy, x]))
        is_mean = bool(op.settings.training) and not op.settings.sync
        sum_dy, sum_dy_centered = primitives.sums(x, dy, mean, scratch, is_mean)
        sums = [sum_dy, sum_dy_centered * r]
        _store(rest, sums[1], sums[0], None, sums)
        if dx is None:
            return
        gain = _vector(given, "scale", 1) * r
        if not op.settings.training:
            _require_factors(gain)
            primitives.affine(dy, dx, zeros, gain, -zeros, scratch)  # adding -0 keeps every sign
            return
        mean_dy, mean_dy_xhat = np.asarray(given.get("sums", sums)) / count
        x_gain = -gain * r * mean_dy_xhat
        _require_factors(gain, x_gain, mean_dy)
        primitives.affine(dy, dx, mean_dy, gain, zeros, scratch)
        primitives.affine(x, dx, mean, x_gain, zeros, scratch, accumulate=True)

    return _kernel(op, step, body, overwritten="dy")
