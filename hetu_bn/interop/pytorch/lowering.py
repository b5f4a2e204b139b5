"""Applies the table's rule to one call, with PyTorch's types, and checks its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from hetu_bn.core.dtypes import FLOAT32, FLOATS, HALVES
from hetu_bn.core.shapes import FREE
from hetu_bn.graph.builtin import input_filter
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size
from hetu_bn.interop.pytorch.aten import ELEMENTWISE, RULES
from hetu_bn.interop.pytorch.aten.rules import Result, applied
from hetu_bn.interop.pytorch.calls import TracedCall, TracedTensor
from hetu_bn.interop.pytorch.model import numpy_type
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import as_type, scalar, shape_of, sizes_of

# Arguments that say where or how PyTorch computes, and in which type: the result's tells us that.
_IGNORED = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"),
    *("cudnn_enabled", "cudnn_enable"),
}
_OPERANDS = {"self", "other", "exponent", "min", "max", "end", "weight"}


def lower(call: TracedCall, arguments: dict[str, Any], wanted: Sequence[Result]) -> list[Op]:
    """The nodes for a call whose arguments are nodes and sizes by now. Some may lack at the end."""
    if call.op == "put":
        return [_put(**arguments)]
    if all(0 in result.sizes for result in wanted):
        return [shapes.filled(result.sizes, 0, result.dtype) for result in wanted]
    _promote(call, arguments, wanted[0])
    if call.op in ("clamp", "clip", "clamp_min", "clamp_max"):
        arguments["shares_ties"] = torch.__version__ >= (2, 14)  # which changed their gradient
    found = _apply(call.op, arguments, wanted)
    return [_checked(node, result) for node, result in zip(found, wanted, strict=False)]


def _promote(call: TracedCall, arguments: dict[str, Any], result: Result) -> None:
    """Casts the operands to the type that PyTorch computes in."""
    if call.op in ELEMENTWISE:
        dtype = result.dtype
        if dtype.kind == "b" and not call.op.startswith("logical"):
            examples = [_example(x) for name, x in call.arguments.items() if name in _OPERANDS]
            dtype = numpy_type(torch.result_type(examples[0], examples[-1]))
        for name, given in call.arguments.items():
            if isinstance(given, TracedTensor):
                if numpy_type(given.spec.dtype) != dtype:  # else leave it as `autocast` made it
                    arguments[name] = as_type(arguments[name], dtype)
            elif (
                name in _OPERANDS
                and given is not None
                and (dtype not in FLOATS or isinstance(arguments[name], Size))
            ):
                arguments[name] = scalar(arguments[name], dtype)
    elif call.arguments.get("dtype") is not None and "self" in arguments:
        arguments["self"] = as_type(arguments["self"], result.dtype)


def _example(operand: Any) -> Any:
    """What promotes as the operand does."""
    if isinstance(operand, TracedTensor):
        return torch.empty(((1,) if operand.spec.shape else ()), dtype=operand.spec.dtype)
    if isinstance(operand, sympy.Basic):
        return 1 if operand.is_integer else 1.0
    return operand


def _apply(name: str, arguments: Mapping[str, Any], results: Sequence[Result]) -> Sequence[Op]:
    return applied(RULES[name], results, [x for key, x in arguments.items() if key not in _IGNORED])


def _put(old: Op, new: Op, view: str, how: dict[str, Any], part: int, parts: Any) -> Op:
    """`old` after a write to a view of it."""
    results = [Result(sizes, old.dtype) for sizes in parts]
    new = as_type(new, old.dtype)
    if RULES[view] is RULES["reshape"] or _apply(view, {"": old, **how}, results)[part] is old:
        return shapes.reshaped(new, sizes_of(old))
    if view in ("slice", "select") and not shapes.is_free(
        [*how.values(), sizes_of(old)[how["dim"]]]
    ):
        axis, places = how["dim"], range(shapes.fixed_size(old, how["dim"]))
        if view == "select":
            start = places[how["index"]]
            return shapes.replaced(old, axis, start, start + 1, shapes.unsqueezed(new, [axis]))
        if how["step"] == 1 and (span := places[how["start"] : how["end"]]):
            return shapes.replaced(old, axis, span.start, span.stop, new)
    return shapes.written(old, new, lambda whole: _apply(view, {"": whole, **how}, results)[part])


def _checked(node: Op, result: Result) -> Op:
    """The node with the type of PyTorch's result, and with every size that PyTorch knows."""
    wanted = tuple(FREE if isinstance(size, Size) else size for size in result.sizes)
    require(shape_of(node) == wanted, f"it gives shape {shape_of(node)}, and in PyTorch {wanted}")
    if sum(size is FREE for size in shape_of(node)) > sum(size is FREE for size in wanted):
        node = shapes.reshaped(node, result.sizes)
    is_autocast = input_filter.get() and node.dtype in HALVES and result.dtype == FLOAT32
    return node if is_autocast else as_type(node, result.dtype)
