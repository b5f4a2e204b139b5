"""For observers: reading a step's values, and computing a step again with NumPy."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.registry import choose
from hetu_bn.backends.steps import Opaque, Options, Step, Value, plain
from hetu_bn.core.devices import open_device
from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, DType
from hetu_bn.core.placement import HOST
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import ReorderOp, TransferOp

# By the op of the step that made the copy, so that an entry lasts as long as its plan.
_originals: weakref.WeakKeyDictionary[Op, Array] = weakref.WeakKeyDictionary()


def keep_original(step: Step, inputs: Sequence[Any]) -> None:
    """Every observer calls this first: a copy into a library's format may have no way back.

    Such a copy can outlast the run and its observer, when it is made of a weight in inference.
    """
    if isinstance(step.op, ReorderOp) and isinstance(step.outputs[0].layout, Opaque):
        _originals[step.op] = host_copy(step.inputs[0], inputs[0])


def host_copy(value: Value, array: Any) -> Array:
    """A NumPy copy in the value's own shape, whatever its device and layout."""
    if isinstance(value.layout, Opaque):
        assert value.producer is not None
        if isinstance(value.producer.op, ReorderOp):
            return _originals[value.producer.op].copy()
        with value.node.deriving():
            step = Step(ReorderOp(), [value], [value.sibling(value.order)], value.device, [])
        (array,) = _run_once(step, [value.producer.backend], [array])
    return open_device(value.device).to_host(array)


def host_copies(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    """None stays None."""
    pairs = zip(values, arrays, strict=True)
    return [None if array is None else host_copy(value, array) for value, array in pairs]


def overwritten(step: Step) -> set[int]:
    """The inputs whose memory may hold an output once the step has run."""
    assert step.kernel is not None
    return {index for indices in step.kernel.overwrites.values() for index in indices}


def widest(dtype: DType) -> DType:
    """float64 for any float type; other types stay."""
    return FLOAT64 if dtype in FLOATS else dtype


def reference(step: Step, inputs: Sequence[Array]) -> list[Any]:
    """What the NumPy back end makes of these host inputs, with every float as float64."""
    if isinstance(step.op, ReorderOp | TransferOp):
        return list(inputs)

    wide = _on_host(step, widest)
    with np.errstate(all="ignore"):
        return _run_once(wide, ["numpy"], [x.astype(widest(x.dtype)) for x in inputs])


def each_part(step: Step, inputs: Sequence[Array]) -> Iterator[tuple[Step, list[Any], list[Any]]]:
    """Runs the steps that a fused one stands for on these host inputs, one after the other."""
    arrays = dict(zip(step.inputs, inputs, strict=True))
    backends = ["numba", "numpy"] if step.backend == "numba" else ["numpy"]
    for part in step.parts:
        given, alone = [arrays[x] for x in part.inputs], _on_host(part, lambda dtype: dtype)
        results = _run_once(alone, backends, given)
        arrays.update(zip(part.outputs, results, strict=True))
        yield part, given, results


def _on_host(step: Step, retyped: Callable[[DType], DType]) -> Step:
    """A copy of the step and of its parts, whose values are plain."""

    @functools.cache
    def twin(value: Value) -> Value:
        return Value(value.shape, retyped(value.dtype), HOST, value.node, plain(value.shape))

    def copy(old: Step) -> Step:
        inputs, outputs = list(map(twin, old.inputs)), list(map(twin, old.outputs))
        changes: dict[str, Any] = {
            "device": HOST,
            "like": None,
            "parts": list(map(copy, old.parts)),
        }
        return dataclasses.replace(old, inputs=inputs, outputs=outputs, **changes)

    return copy(step)


def _run_once(step: Step, backends: Sequence[str], inputs: Sequence[Any]) -> list[Any]:
    kernel, _, _ = choose(step, Options(step.device, tuple(backends), threads=1, optimize=False))
    device = open_device(step.device)

    def blank(value: Value) -> Any:
        return device.view(device.allocate(value.nbytes), 0, *value.form)

    pairs = zip(step.outputs, step.needed, strict=True)
    outputs = [blank(value) if needed else None for value, needed in pairs]
    scratch = device.allocate(kernel.scratch_bytes) if kernel.scratch_bytes else None
    kernel.bind(inputs, outputs, scratch)()
    return outputs
