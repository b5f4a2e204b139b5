"""What the oneDNN rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from cpu_links.onednn import memory
from cpu_links.onednn.library import OneDNNError
from cpu_links.onednn.memory import MAX_RANK, Desc, dense
from hetu_bn.backends.base import Backend, Declined, Rule, require
from hetu_bn.backends.steps import Offer, Options, Order, Step, Value
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOAT32, HALVES, Array, is_bfloat16
from hetu_bn.graph.builtin import Builtin

BACKEND = Backend("onednn")


class Bindable(Protocol):
    implementation: str
    scratch_bytes: int

    def bind(self, arrays: Sequence[Any], scratch: Any) -> Call: ...


def require_usable(value: Value, halves: bool = False) -> None:
    require(
        value.dtype == FLOAT32 or (halves and value.dtype in HALVES),
        f"{value.dtype} is not supported",
    )
    require(value.size, "the tensor is empty")
    require(value.size < 2**31 and 0 < len(value.shape) <= MAX_RANK, f"shape {value.shape}")


def require_multipliable(step: Step) -> None:
    """For a convolution or a matmul: all float32, or all bfloat16 on a CPU that has it."""
    call = step.unfused[0]
    values = (*call.inputs, *call.outputs)
    narrow = all(is_bfloat16(value.dtype) for value in values) and memory.has_bfloat16()
    for value in (*step.inputs, *step.outputs):
        require_usable(value, halves=narrow)


def rule(*op_classes: type, checks_types: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule that declines whatever oneDNN cannot describe."""

    def register(function: Rule) -> Rule:
        @functools.wraps(function)
        def guarded(op: Any, step: Step, options: Options) -> Offer:
            if not checks_types:
                for value in (*step.inputs, *step.outputs):
                    require_usable(value)
            try:
                return function(op, step, options)
            except OneDNNError as error:
                raise Declined(str(error)) from None

        return BACKEND.rule(*op_classes)(guarded)

    return register


def described(value: Value, order: Order | None = None) -> Desc:
    return dense(value.shape, order or value.order, value.dtype.name)


def kernel(primitive: Bindable, **details: Any) -> Offer:
    """For a primitive that binds the step's inputs and then its output."""

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return primitive.bind([*inputs, *outputs], scratch)

    return Offer(bind, primitive.implementation, scratch_bytes=primitive.scratch_bytes, **details)


class Extreme(Exception):
    """A call met values that oneDNN would get wrong. It has overwritten no input yet."""


def require_within(limit: float, *arrays: Array) -> None:
    """Raises Extreme for NaN, or for a magnitude above `limit`."""
    for array in arrays:
        if not (np.float64(array.min()) >= -limit and np.float64(array.max()) <= limit):
            raise Extreme


def or_reference(call: Call, op: Builtin, inputs: Sequence[Any], outputs: Sequence[Any]) -> Call:
    """Runs `call`, and the op's NumPy reference instead whenever that raises Extreme."""

    def run() -> None:
        try:
            call()
        except Extreme:
            op.evaluate_all(outputs, inputs)

    return run


def require_fast(primitive: Bindable) -> None:
    name = primitive.implementation
    require(not name.startswith("ref"), f"only its slow reference kernel ({name}) applies")
