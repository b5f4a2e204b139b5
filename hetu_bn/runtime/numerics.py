"""The observer behind `check_numerics=True`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOATS, Array
from hetu_bn.errors import NumericsError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ir import Opaque, Step, Value
from hetu_bn.ops.arithmetic import AddOp
from hetu_bn.ops.unary import ReluOp
from hetu_bn.placement import HOST
from hetu_bn.planner.rewrite import writes_of
from hetu_bn.planner.table import fused_nodes, printable, subject
from hetu_bn.runtime.replay import host_copy, keep_original, overwritten, reference

Operands = Sequence[tuple[Op, Array]]


def guard(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call) -> None:
    keep_original(step, inputs)
    # Every other input was checked as some step's output.
    for value, array in zip(step.inputs, inputs, strict=True):
        if value.producer is None and not _is_finite(value, array):
            raise _bad_leaf(value.root.node, host_copy(value, array), step)
    saved = {index: host_copy(step.inputs[index], inputs[index]) for index in overwritten(step)}
    call()
    for index, (value, array) in enumerate(zip(step.outputs, outputs, strict=True)):
        if array is not None and not _is_finite(value, array):
            given = [
                saved[i] if i in saved else host_copy(source, inputs[i])
                for i, source in enumerate(step.inputs)
            ]
            raise _bad_output(step, index, given, host_copy(value, array))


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
        return NumericsError(f"{error}\n  first read by {printable(node.name)}, {node.origin}")
    return error


def _bad_output(step: Step, index: int, inputs: list[Array], output: Array) -> NumericsError:
    node, what = subject(step), "its output"
    operands: Operands = [(v.node, x) for v, x in zip(step.inputs, inputs, strict=True)]
    if index < len(writes_of(step)):
        what = f"the new value of {_full_name(step.inputs[writes_of(step)[index]].node)}"
        # An optimizer reads every weight and gradient of the model.
        operands = [(n, x) for n, x in operands if x.shape == output.shape or x.size == 1]
    elif fused_nodes(step):
        node, operands, output = _within_fusion(step, operands, output)
    lines = [str(node.error(NumericsError, f"{what} is not finite: {_describe(output)}"))]
    lines += [f"  input {_full_name(source)}: {_describe(x)}" for source, x in operands]
    if fused := fused_nodes(step):
        names = ", ".join(printable(member.name) for member in (subject(step), *fused))
        lines.append(f"  one {step.backend} kernel computes {names}")
    return NumericsError("\n".join(lines))


def _within_fusion(step: Step, operands: Operands, output: Array) -> tuple[Op, Operands, Array]:
    """The first of the fused nodes whose own output is not finite, with its inputs and output."""
    op, node = step.op, subject(step)
    add = next((n for n in fused_nodes(step) if isinstance(n, AddOp)), None)
    relu = next((n for n in fused_nodes(step) if isinstance(n, ReluOp)), None)
    if not isinstance(op, Builtin) or not op.roles:
        return node, operands, output
    given = op.by_role(operands)
    if add is not None and "dy2" in given:
        total = given["dy"][1] + given["dy2"][1]
        if not np.isfinite(total).all():
            return add, [given["dy"], given["dy2"]], total
    residual = given.pop("residual", None)
    if (residual is None and relu is None) or not step.needed[0]:
        return node, operands, output
    values = [value for role, value in op.by_role(step.inputs).items() if role in given]
    alone = dataclasses.replace(step, op=op.variant(roles=tuple(given), slope=None), inputs=values)
    own = list(given.values())
    result = reference(alone, [x for _, x in own])[0].astype(step.outputs[0].dtype)
    if not np.isfinite(result).all():
        return node, own, result
    if add is not None and residual is not None:
        total = result + residual[1]
        if not np.isfinite(total).all():
            return add, [(node, result), residual], total
        result = total
    if relu is not None and not np.isfinite(np.minimum(result, 0) * relu.slope).all():
        return relu, [(relu.inputs[0], result)], output
    return node, operands, output


def _full_name(node: Op) -> str:
    owner = node.owner if isinstance(node, VariableOp) else None
    return printable(node.name if owner is None else f"{owner.name}/{node.name}")


def _describe(array: Array) -> str:
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    counts = {"NaN": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    facts = [f"{count} {kind}" for kind, count in counts.items() if count]
    if finite.size:
        facts.append(f"{'the rest ' if facts else ''}from {finite.min():.6g} to {finite.max():.6g}")
    return ", ".join([f"{array.dtype} {array.shape}", *facts])
