"""The observer behind `check_numerics=True`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Opaque, Step, Value
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOATS, Array
from hetu_bn.core.errors import NumericsError
from hetu_bn.core.placement import HOST
from hetu_bn.core.tables import printable
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.planner.table import fused_nodes, subject
from hetu_bn.runtime.replay import each_part, host_copy, keep_original, overwritten
from hetu_bn.runtime.store import VariableStore


class NumericsCheck:
    """Checks each step, but for those of a scaled loss's backward pass while its scale is above 1.

    An overflow there skips the update and lowers the scale, which an error would prevent. A fault
    that is no overflow takes the scale down to 1, and is then reported.
    """

    def __init__(self, store: VariableStore) -> None:
        self._store = store
        self._scales: dict[int, VariableOp] = {}  # by the id of each node that depends on one

    def learn(self, order: Sequence[Op]) -> None:
        """Takes note of the scaled losses among nodes that are about to run."""
        scales = self._scales
        scales.update((n.id, n) for n in order if isinstance(n, VariableOp) and n.scales_loss)
        for node in order:
            found = (scales[source.id] for source in node.value_inputs if source.id in scales)
            if (scale := next(found, None)) is not None:
                scales[node.id] = scale
                # A sum of gradients that it adds to keeps an overflow until the update.
                sums = (n for n in node.inputs if isinstance(n, VariableOp) and n.terms is not None)
                scales.update((each.id, scale) for each in sums)

    def __call__(
        self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call
    ) -> None:
        """Runs one step."""
        ids = {value.node.id for value in (*step.inputs, *step.outputs)} & self._scales.keys()
        if any(self._store.to_host(scale).item() > 1 for scale in {self._scales[i] for i in ids}):
            call()
        else:
            _check(step, inputs, outputs, call)


def _check(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call) -> None:
    """Runs one step, and raises `NumericsError` if it reads or writes NaN or infinity."""
    keep_original(step, inputs)
    # Every other input was checked as some step's output.
    for value, array in zip(step.inputs, inputs, strict=True):
        if value.producer is None and not _is_finite(value, array):
            raise _bad_leaf(value.root.node, host_copy(value, array), step)
    kept = range(len(inputs)) if step.parts else overwritten(step)
    saved = {index: host_copy(step.inputs[index], inputs[index]) for index in kept}
    call()
    # A fused kernel shows neither where a bad value arose, nor one that a later op absorbed.
    for part, given, results in each_part(step, list(saved.values())) if step.parts else ():
        for index, (value, array) in enumerate(zip(part.outputs, results, strict=True)):
            if array is not None and value.dtype in FLOATS and not np.isfinite(array).all():
                raise _bad_output(step, part, index, given, array)
    for index, (value, array) in enumerate(zip(step.outputs, outputs, strict=True)):
        if array is not None and not _is_finite(value, array):
            given = [
                saved[i] if i in saved else host_copy(source, inputs[i])
                for i, source in enumerate(step.inputs)
            ]
            raise _bad_output(step, step, index, given, host_copy(value, array))


def _is_finite(value: Value, array: Any) -> bool:
    if value.dtype not in FLOATS:
        return True
    if value.device != HOST or isinstance(value.layout, Opaque):
        array = host_copy(value, array)
    return bool(np.isfinite(array).all())


def _bad_leaf(leaf: Op, array: Array, reader: Step) -> NumericsError:
    what = "its stored value" if isinstance(leaf, VariableOp) else "the value fed to it"
    error = leaf.error(NumericsError, f"{what} is not finite: {_describe(array)}")
    if (node := subject(reader)) is not leaf:
        return NumericsError(f"{error}\n  first read by {_name(node)}, {node.origin}")
    return error


def _bad_output(
    step: Step, part: Step, index: int, inputs: list[Array], output: Array
) -> NumericsError:
    """`part` is the step itself, or the one at fault among those that it stands for."""
    node, what = subject(part), "its output"
    operands = [(v.node, x) for v, x in zip(part.inputs, inputs, strict=True)]
    if index < len(step.writes):
        what = f"the new value of {_name(step.inputs[step.writes[index]].node)}"
        # An optimizer reads every weight and gradient of the model.
        operands = [(n, x) for n, x in operands if x.shape == output.shape or x.size == 1]
    lines = [str(node.error(NumericsError, f"{what} is not finite: {_describe(output)}"))]
    lines += [f"  input {_name(source)}: {_describe(x)}" for source, x in operands]
    if fused := fused_nodes(step):
        names = ", ".join(map(_name, (subject(step), *fused)))
        lines.append(f"  one {step.backend} kernel computes {names}")
    return NumericsError("\n".join(lines))


def _name(node: Op) -> str:
    return printable(name_of(node))


def _describe(array: Array) -> str:
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    counts = {"NaN": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    facts = [f"{count} {kind}" for kind, count in counts.items() if count]
    if finite.size:
        facts.append(f"{'the rest ' if facts else ''}from {finite.min():.6g} to {finite.max():.6g}")
    return ", ".join([f"{array.dtype} {array.shape}", *facts])
