"""Reads stored state whose names are not today's.

The ONNX importer once made one trained variable of each tensor. Such a tensor may now be several
variables, and some of those are not trained. And a variable whose name is None was once called
after a counter of all nodes.
"""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from hetu_bn.graph.variables import VariableOp

_T = TypeVar("_T")
_COUNTED = re.compile(r"VariableOp_\d+")


def migrated(
    stored: Mapping[str, _T], variables: Collection[VariableOp], names: Mapping[VariableOp, str]
) -> dict[str, _T]:
    """What is stored, under the names that these variables would store it under today."""

    def former_name(variable: VariableOp) -> str:
        if variable.owner is not None:
            return f"{former_name(variable.owner)}/{variable.name}"
        return names[variable if variable.split_from is None else variable.split_from]

    stored = _without_counters(stored, variables, names)
    if any(variable.split_from is not None and name in stored for variable, name in names.items()):
        return dict(stored)  # it is of today
    here = {names[variable]: variable for variable in variables}
    changed = {name for variable, name in names.items() if variable.is_migrated}
    spare = [n for n in stored if n not in here and {n, n.rpartition("/")[0]} & changed]
    result = {name: value for name, value in stored.items() if name not in spare}
    # An optimizer keeps its count of steps with the first variable that it trains.
    counts = (name for name in spare if name.endswith("/steps"))
    for name, variable in here.items():
        if name in stored:
            continue
        if variable.owner is not None and variable.name == "steps":
            source = next(counts, None)
        else:
            source = former_name(variable)
        if source is not None and source in stored:
            result[name] = stored[source]
    return result


def _without_counters(
    stored: Mapping[str, _T], variables: Collection[VariableOp], names: Mapping[VariableOp, str]
) -> Mapping[str, _T]:
    """Pairs "VariableOp_12" and the like with the variables that have no name, oldest first."""
    old = sorted(filter(_COUNTED.fullmatch, stored), key=lambda name: (len(name), name))
    nameless = sorted((v for v in variables if v.name == v.op_type), key=lambda v: v.id)
    if len(old) != len(nameless):
        return stored
    new = {name: names[variable] for name, variable in zip(old, nameless, strict=True)}
    parts = ((*name.partition("/"), value) for name, value in stored.items())
    return {new.get(owner, owner) + slash + slot: value for owner, slash, slot, value in parts}
