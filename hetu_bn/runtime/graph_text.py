"""Describes a graph as text, so that the ranks of a job can check that they built the same one."""

import dataclasses
import hashlib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import DrawnOp, PlaceholderOp, VariableOp
from hetu_bn.runtime.dataloader import Dataloader


def graph_text(order: Iterable[Op], groups: Mapping[str, Iterable[Op]]) -> list[str]:
    """A line for each node and each named list.

    It leaves out what may differ by rank: devices, feeds' shapes, initial values and node names.
    """
    index = {node: i for i, node in enumerate(sorted(order, key=lambda node: node.id))}
    lines = [f"use node {i}: {_node(node, index)}" for node, i in index.items()]
    return lines + [
        f"call {_value(tuple(groups[name]), index)} {name!r}" for name in sorted(groups)
    ]


def _node(node: Op, index: Mapping[Op, int]) -> str:
    details = dict(node.attributes) if isinstance(node, Builtin) else {}
    if isinstance(node, PlaceholderOp):
        del details["declared_shape"]
    elif isinstance(node, VariableOp):
        details["name"] = node.name
        details.pop("sample")
    elif isinstance(node, DrawnOp):
        details = dict(node.settings)
    parts = [_value(source, index) for source in node.inputs]
    parts += [f"{key}={_value(value, index)}" for key, value in details.items()]
    return f"{node.op_type}({', '.join(parts)})"


def _value(value: Any, index: Mapping[Op, int]) -> str:
    if isinstance(value, Op):
        return f"node {index.get(value, value.op_type)}"
    if isinstance(value, np.ndarray):
        return f"array{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if isinstance(value, Dataloader):
        batches = f"batch_size={value.batch_size}, drop_last={value.drop_last}"
        return f"Dataloader({len(value.raw_data)} samples, {batches}, shuffle={value.shuffle})"
    if isinstance(value, dict):
        return _value(sorted(value.items()), index)
    if isinstance(value, tuple | list):
        return f"({', '.join(_value(item, index) for item in value)})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _value(vars(value), index)
    if value is None or isinstance(value, numbers.Number | str | np.dtype):
        return str(value)
    return type(value).__name__
