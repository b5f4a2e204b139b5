"""Runs a step's kernel on memory of its own, with guard bytes on both sides of each array."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import ALIGNMENT, BYTE, open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.graph.names import name_of

_GUARD = 16 * ALIGNMENT
# For each run in turn, the byte around the inputs and within outputs and scratch, and the one
# around the outputs. 0xFF makes NaN. 0x7B makes a huge number, for a kernel that skips NaN.
_FILLS = [(0xFF, 0x3B), (0x7B, 0x3C)]


def _place(value: Value) -> Hashable:
    """Equal for the values of a step that share their memory, as in a kernel that runs in place."""
    root = value.root
    return (root.device, root.offset) if root.storage == "arena" and root.nbytes else root


class Guarded:
    """One step's arrays. They keep their addresses from run to run, as a plan's mostly do."""

    def __init__(self, step: Step) -> None:
        self._step, self._runs = step, 0
        self._scratch = [step.scratch] if step.scratch else []
        self._values = {_place(v): v for v in (*step.results, *self._scratch, *step.inputs)}
        self._buffers = {
            place: open_device(value.device).allocate(value.nbytes + 2 * _GUARD)
            for place, value in self._values.items()
        }

    def _array(self, value: Value) -> Any:
        return open_device(value.device).view(self._buffers[_place(value)], _GUARD, *value.form)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> str | None:
        """Computes `outputs` from `inputs`, and says what else the kernel wrote to, if anything."""
        step, (poison, fence) = self._step, _FILLS[self._runs % len(_FILLS)]
        assert step.kernel is not None
        self._runs += 1
        written = {_place(value) for value in (*step.results, *self._scratch)}
        given = {_place(value): x for value, x in zip(step.inputs, inputs, strict=True)}
        before: dict[Hashable, Array] = {}
        for place, value in self._values.items():
            image = np.full(value.nbytes + 2 * _GUARD, fence if place in written else poison, BYTE)
            image[_GUARD:-_GUARD] = 1 if value.dtype.kind == "b" else poison
            device = open_device(value.device)
            if place in given:
                shape, dtype, steps = value.form
                np.ndarray(shape, dtype, image, _GUARD, steps)[...] = device.to_host(given[place])
            device.from_host(self._buffers[place], image)
            before[place] = image
        pairs = zip(step.outputs, step.needed, strict=True)
        results = [self._array(value) if needed else None for value, needed in pairs]
        scratch = step.scratch and self._array(step.scratch)
        step.kernel.bind([*map(self._array, step.inputs)], results, scratch)()
        for value, result, out in zip(step.outputs, results, outputs, strict=True):
            if out is not None:
                open_device(value.device).copy(out, result)
        for place, value in self._values.items():
            changed = open_device(value.device).to_host(self._buffers[place]) != before[place]
            if place in written:
                changed[_GUARD:-_GUARD] = False
            if changed.any():
                return self._describe(value, np.flatnonzero(changed) - _GUARD, place in written)
        return None

    def _describe(self, value: Value, offsets: Array, is_written: bool) -> str:
        step = self._step
        if value is step.scratch:
            name = "its scratch memory"
        elif is_written and value in step.outputs:
            name = f"its output {step.outputs.index(value)}"
        else:
            name = f"its input {name_of(value.node)}"
        if offsets[-1] >= value.nbytes:
            return f"wrote up to {offsets[-1] + 1 - value.nbytes} bytes past the end of {name}"
        if offsets[0] < 0:
            return f"wrote up to {-offsets[0]} bytes before the start of {name}"
        return f"wrote into {name}"
